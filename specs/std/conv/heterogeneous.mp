# Layers with a node set for each type. `metadata` lists the node types, and the edge types as (sender, name, receiver).

from std.conv.common import fan_in, split_heads

fn place(names, name) = [i for i, each in enumerate(names) if each == name][0]

# The size for a node type, from one size or from a dict of them.
fn size_of(channels, type) = [d for name, d in channels if name == type][0] if is_list(channels) else channels

# Wang et al., "Heterogeneous Graph Attention Network" (2019)
#   h_r,i = relu(sum_j softmax_j(leaky_relu(a_r . z_j + c_r . z_i)) z_j),  z = W_type x + b_type
#   x'_i = sum_r softmax_r(mean_i q . tanh(K h_r,i + b)) h_r,i
layer HANConv(in_channels, out_channels, metadata, heads = 1, negative_slope = 0.2, dropout = 0.0) {
  require out_channels % heads == 0
  let types, relations, zs, hs = [*metadata, [], []]
  param k_lin = Linear(out_channels, out_channels)
  param q: [1, out_channels] = glorot
  for t in types {
    let d = size_of(in_channels, t)
    input x: t[d] as "x_dict__{t}"
    param proj = PygLinear(d, out_channels) as "proj.{t}"
    let zs = zs + [split_heads(proj(x), heads)]
  }
  for s, r, t in relations {
    input E: s -> t as "edge_index_dict__{s}__{r}__{t}"
    param a: [1, heads, out_channels // heads] = glorot as "lin_src.{s}__{r}__{t}"
    param c: [1, heads, out_channels // heads] = glorot as "lin_dst.{s}__{r}__{t}"
    let z, z_dst = zs[place(types, s)], zs[place(types, t)]
    message alpha over E = softmax(leaky_relu(dot(a[0], z[src]) + dot(c[0], z_dst[dst]), negative_slope))
    aggregate h = relu(flatten(sum(dropout(alpha, dropout)[:, None] * z[src])))
    let hs = hs + [[t, h]]
  }
  for t in types {
    let incoming = [h for receiver, h in hs if receiver == t]
    if incoming {
      readout beta = softmax(mean(dot(q[0], tanh(k_lin(stack(incoming))))), axis = 0)
      output out = beta @ stack(incoming) as "out_dict__{t}"
    }
  }
}

# Hu et al., "Heterogeneous Graph Transformer" (2020)
#   h_i = sum_{r, j} softmax_{r, j}(p_r q_i . k_j K_r / sqrt(d)) v_j V_r,  [k, q, v] = W_type x + b_type
#   x'_i = γ O_type gelu(h_i) + (1 - γ) x_i,  γ = sigmoid(skip_type)
@allow("unused-parameter")
layer HGTConv(in_channels, out_channels, metadata, heads = 1) {
  require out_channels % heads == 0
  let types, relations, d, xs, kqv, parts = [*metadata, out_channels // heads, [], [], []]
  param K: [heads * len(relations), d, d] = fan_in(d) as "k_rel.weight"
  param V: [heads * len(relations), d, d] = fan_in(d) as "v_rel.weight"
  for t in types {
    let d_in = size_of(in_channels, t)
    input x: t[d_in] as "x_dict__{t}"
    param kqv_lin = PygLinear(d_in, 3 * out_channels) as "kqv_lin.lins.{t}"
    let xs, kqv = xs + [x], kqv + [reshape(kqv_lin(x), [3, heads, 1, d])]
  }
  for n, relation in enumerate(relations) {
    let s, r, t = relation
    input E: s -> t as "edge_index_dict__{s}__{r}__{t}"
    param p: [1, heads] = 1 as "p_rel.{s}__{r}__{t}"
    let sender, q, own = kqv[place(types, s)], kqv[place(types, t)][1], range(n, heads * len(relations), len(relations))
    message score over E = p[0] * dot(q[dst], sender[src][0] @ K[own])[:, 0] / sqrt(d)
    # A softmax within each relation, weighted by the relation's share of the total, is the softmax over them all.
    aggregate total, h = logsumexp(score, empty = -inf), sum(softmax(score)[:, None] * (sender[src][2] @ V[own])[:, 0])
    let parts = parts + [[t, total, h]]
  }
  for t, x in zip(types, xs) {
    param out_lin = PygLinear(out_channels, out_channels) as "out_lin.lins.{t}"
    param skip: [1] = 1 as "skip.{t}"
    let incoming = [[total, h] for receiver, total, h in parts if receiver == t]
    if incoming {
      let share = softmax(stack([total for total, h in incoming]), axis = 0)
      let y = out_lin(gelu(flatten(sum(share[:, :, None] * stack([h for total, h in incoming]), axis = 0))))
      output out = sigmoid(skip) * y + (1 - sigmoid(skip)) * x if shape(x) == shape(y) else y as "out_dict__{t}"
    }
  }
}
