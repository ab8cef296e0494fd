"""Spec bodies with different call signatures."""

WEIGHTED = "input x: node[1]\ninput w: edge = 1\naggregate a = sum(w * x[src])\noutput a"
POOLED = "input x: node[1]\naggregate a = sum(x[src])\nreadout y = sum(a)\noutput y"
BIPARTITE = """
  nodes source, target
  input x: source[1]
  input x_dst: target[1]
  input edges: source -> target
  input w: edge = 1
  aggregate a = sum(w * x[src])
  output y = a + x_dst
"""
RECOMMEND = """
  nodes user, item
  input xu: user[1]
  input xi: item[1]
  input buys: user -> item
  input queries: user -> item
  aggregate a over buys = mean(xu[src])
  update hi = xi + a
  message score over queries = dot(xu[src], hi[dst])
  output score
"""
