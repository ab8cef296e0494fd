"""Layers that are wide enough for the rewrites to fire and for kernels to use tiles, loops and tails."""

import numpy as np

from mpcompile.elaborate import Instance, Source, instantiate, load_module
from mpcompile.elaborate.sources import read_imported_source
from tests.support.op_cases import sample_inputs

_PREAMBLE = """
layer Weights(rows, columns) {
  param weight: [rows, columns] = glorot
  output weight
}

aggregator Recurrent(d, k) {
  input x: any[d]
  param given = Linear(d, k)
  param carried = Linear(k, k)
  fold element in x with state = zeros(k) {
    let state = tanh(given(element) + carried(state))
  }
  output state
}

model M(d, k = 19) {
  input h: node[d]
  input e: edge[9]
  param f = Linear(d, k)
  param g = Linear(d, k)
"""

BODIES = {
    "normalised": """
  let looped = self_loops(edges)
  let n = degree(looped)
  aggregate a over looped = sum(f(h[src]) / sqrt(n[src] * n[dst]))
""",
    "transform_first": """
  param both = Linear(2 * d, k)
  aggregate m over edges = mean(h[src])
  aggregate s over reverse(edges) = sum(h[src])
  update a = both(concat([h, m])) + g(2 * h + s)
""",
    "aggregate_first": """
  param wide = Linear(d, 3 * d)
  aggregate a = sum(wide(h[src]) * e[0])
""",
    "attention": """
  param att: [3, k] = glorot
  param l = Linear(d, 3 * k)
  param r = Linear(d, 3 * k)
  let z = reshape(l(h), [3, k])
  message s = dot(att, leaky_relu(z[src] + reshape(r(h[dst]), [3, k]), 0.2))
  aggregate a = sum(dropout(softmax(s), 0.3)[:, None] * z[src])
""",
    "narrow_heads": """
  param l = Linear(d, 32)
  let z = reshape(l(h), [8, 4])
  message w = softmax(dot(z[src], z[dst]) / 4)
  aggregate a = sum(w[:, None] * z[src]) + logsumexp(z[src])
  output w
""",
    "mlp_sum": """
  param net = MLP([2 * d + 9, k, k, 8], act = tanh)
  aggregate a = sum(net(concat([h[dst], h[src], e])))
""",
    "mlp_max": """
  param net = MLP([2 * d, k, k], act = silu)
  aggregate a = max(net(concat([h[dst], h[src] - h[dst]])))
""",
    "statistics": """
  message m = f(h[src]) * g(h[dst])
  aggregate a = concat([mean(m), std(m), min(m), max(m)])
""",
    "edge_network": """
  param net = MLP([9, 8, d * k], act = tanh)
  aggregate a = mean(h[src] @ reshape(net(e), [d, k]))
""",
    "relations": """
  param table: [3, d, k] = glorot
  message kind = int(e[0] > 0) + int(e[1] > 0)
  aggregate a = sum(h[src] @ table[kind])
""",
    "wide_relations": """
  param table: [3, d, 120] = glorot
  aggregate a = max(h[src] @ table[int(e[0] > 0) + int(e[1] > 0)])
""",
    "stacked_weights": """
  param own = [Weights(3, d) for i in range(3)]
  param other = [Weights(3, 9) for i in range(3)]
  let table = stack([transpose(concat([u(), v()])) for u, v in zip(own, other)])
  aggregate a = mean(tanh(concat([h[src], e]) @ table[int(e[0] > 0) + int(e[1] > 9)]))
""",
    "recurrent": """
  param cell = Recurrent(d, k)
  aggregate a = cell(h[src])
""",
    "edge_state": """
  param start = Linear(9, k)
  message state = start(e)
  update a = f(h)
  for t in range(3) {
    param step = MLP([3 * k, k, k], act = tanh)
    message state = tanh(step(concat([a[src], a[dst], state])))
    aggregate total = mean(state)
    update a = a + total
  }
""",
    "readout": """
  param norm = BatchNorm(k)
  param gate = Linear(k, 1)
  readout centre = mean(f(h))
  aggregate s = sum(tanh(g(h[src]) * centre))
  update s = norm(s)
  readout a = sum(softmax(gate(s)) * s)
""",
    "all_pairs": """
  param l = Linear(d, 3 * 5)
  let q, key = reshape(l(h), [3, 5]), reshape(f(h)[0:15], [3, 5])
  message s over pairs = dot(q[dst], key[src]) / sqrt(5)
  aggregate a = sum(softmax(s)[:, None] * reshape(g(h[src])[0:18], [3, 6]))
""",
    "channels": """
  param mix: [k, 8] = glorot
  aggregate v = sum(e[0:3][:, None] * f(h[src])[None, :])
  update a = transpose(v @ mix)
""",
    "forces": """
  param net = MLP([8, k, k], act = softplus)
  message r = norm(h[src][0:3] - h[dst][0:3] + 1)
  aggregate s = sum(net(exp(-(r - linspace(0, 3, 8)) ** 2)) * f(h[src]))
  readout energy = sum(dot(s, tanh(s)))
  let a = grad(energy, h)
""",
}


def elaborate_layer(name, d):
    """Returns the training-mode IR program of `BODIES[name]` with `d` input features."""
    module = load_module(Source(f"{name}.mp", f"{_PREAMBLE}{BODIES[name]}  output a\n}}\n"), read_imported_source)
    return instantiate(Instance(module, "M", (d,), {})).specialize_mode(True)


def sample_scaled_inputs(program, graph):
    """Returns random inputs for `program` on `graph`, with float parameters divided by 4 and nonnegative variances."""
    feed = sample_inputs(program, graph)
    for name, x in feed.parameters.items():
        feed.parameters[name] = np.asarray(abs(x) / 4 if "var" in name else x / 4 if x.dtype == float else x)
    return feed
