# Layers that filter features with a normalised adjacency matrix. Â is D^-1/2 (A + I) D^-1/2, and Ã is D^-1/2 A D^-1/2.

from std.conv.common import Adjacency, Bias, GlorotLinear, aggregation, inverse, inverse_sqrt, optional
from std.nn import InitializedLinear, Sequential

# Kipf and Welling, "Semi-Supervised Classification with Graph Convolutional Networks" (2017)
#   X' = Â X W + b
layer GCNConv(
  in_channels, out_channels, improved = false, cached = false, add_self_loops = none, normalize = true, bias = true,
  aggr = "add", aggr_kwargs = none,
) {
  require normalize or add_self_loops != true, "`add_self_loops` needs `normalize`"
  input x: node[in_channels]
  input edge_weight: edge = none
  param lin = GlorotLinear(in_channels, out_channels, bias = false)
  param aggr = aggregation(aggr, aggr_kwargs) as "aggr_module"
  param add_bias = Bias(out_channels, bias) as ""

  let a = Adjacency(add_self_loops != false, normalize, 2 if improved else 1)(edge_weight)
  aggregate h = aggr(a * lin(x)[src])
  output out = add_bias(h)
}

# Defferrard, Bresson and Vandergheynst, "Convolutional Neural Networks on Graphs with Fast Localized Spectral
# Filtering" (2016)
#   X' = sum_k T_k(2 L / λ - I) X W_k + b,  T_0 = I,  T_1(M) = M,  T_k(M) = 2 M T_k-1(M) - T_k-2(M)
@allow("unused-input")
layer ChebConv(in_channels, out_channels, K, normalization = "sym", bias = true) {
  require K > 0 and normalization in [none, "sym", "rw"]
  input x: node[in_channels]
  input edge_weight: edge = 1
  input batch: node -> graph
  input lambda_max: graph = none
  param lins = [GlorotLinear(in_channels, out_channels, bias = false) for k in range(K)]
  param add_bias = Bias(out_channels, bias) as ""

  let diagonal, a, bound = Laplacian(normalization)(edge_weight)
  let scale = 2 / (bound if lambda_max == none else lambda_max)
  let before, t, h = 0, x, lins[0](x)
  for k in range(1, K) {
    aggregate lt = diagonal * t - sum(a * t[src])
    let before, t = t, scale * lt - t if k == 1 else 2 * (scale * lt - t) - before
    let h = h + lins[k](t)
  }
  output out = add_bias(h)
}

# L = diag(diagonal) - a, without the graph's loops and by outgoing degrees, and a bound on its eigenvalues.
@allow("unused-message")
layer Laplacian(normalization) {
  input w: edge
  message w = where(src == dst, 0, w)
  aggregate d over reverse(edges) = sum(carry(w))
  if normalization == none {
    readout bound = 2 * max(d)
  } elif normalization == "sym" {
    message w = inverse_sqrt(d[src]) * w * inverse_sqrt(d[dst])
  } else {
    message w = inverse(d[src]) * w
  }
  output diagonal = d if normalization == none else 1
  output w
  output bound = where(bound == 0, 2, bound) if normalization == none else 2
}

# Gasteiger, Bojchevski and Günnemann, "Predict then Propagate: Graph Neural Networks meet Personalized PageRank" (2019)
#   H_0 = X,  H_k = (1 - α) Â H_k-1 + α X
layer APPNP(
  K, alpha, dropout = 0.0, cached = false, add_self_loops = true, normalize = true, aggr = "add", aggr_kwargs = none,
) {
  input x: node[channels]
  input edge_weight: edge = none
  param aggr = aggregation(aggr, aggr_kwargs) as "aggr_module"

  let a, h = Adjacency(add_self_loops, normalize)(edge_weight), x
  for k in range(K) {
    aggregate h = (1 - alpha) * aggr(dropout(a, dropout) * h[src]) + alpha * x
  }
  output out = h
}

# Wu et al., "Simplifying Graph Convolutional Networks" (2019)
#   X' = Â^K X W + b
layer SGConv(in_channels, out_channels, K = 1, cached = false, add_self_loops = true, bias = true) {
  input x: node[in_channels]
  input edge_weight: edge = none
  param lin = PygLinear(in_channels, out_channels, bias)

  let a = Adjacency(add_self_loops)(edge_weight)
  for k in range(K) {
    aggregate x = sum(a * x[src])
  }
  output out = lin(x)
}

# Zhu and Koniusz, "Simple Spectral Graph Convolution" (2021)
#   X' = (α X + (1 - α) / K sum_{k=1..K} Â^k X) W + b
layer SSGConv(in_channels, out_channels, alpha, K = 1, cached = false, add_self_loops = true, bias = true) {
  input x: node[in_channels]
  input edge_weight: edge = none
  param lin = PygLinear(in_channels, out_channels, bias)

  let a, h = Adjacency(add_self_loops)(edge_weight), alpha * x
  for k in range(K) {
    aggregate x = sum(a * x[src])
    update h = h + (1 - alpha) / K * x
  }
  output out = lin(h)
}

# Du et al., "Topology Adaptive Graph Convolutional Networks" (2017)
#   X' = sum_{k=0..K} Ã^k X W_k + b
layer TAGConv(in_channels, out_channels, K = 3, bias = true, normalize = true) {
  input x: node[in_channels]
  input edge_weight: edge = none
  param lins = [PygLinear(in_channels, out_channels, bias = false) for k in range(K + 1)]
  param add_bias = Bias(out_channels, bias) as ""

  let a, h = Adjacency(false, normalize)(edge_weight), lins[0](x)
  for lin in lins[1:] {
    aggregate x = sum(a * x[src])
    update h = h + lin(x)
  }
  output out = add_bias(h)
}

# Abu-El-Haija et al., "MixHop: Higher-Order Graph Convolutional Architectures via Sparsified Neighborhood Mixing" (2019)
#   X' = [Â^p X W_p for p in powers] + b
layer MixHopConv(in_channels, out_channels, powers = none, add_self_loops = true, bias = true) {
  input x: node[in_channels]
  input edge_weight: edge = none
  let powers = powers or [0, 1, 2]
  param lins = [PygLinear(in_channels, out_channels, false) if p in powers else none for p in range(max(powers) + 1)]
  param add_bias = Bias(len(powers) * out_channels, bias) as ""

  let a, hops = Adjacency(add_self_loops)(edge_weight), [x]
  for p in range(max(powers)) {
    aggregate x = sum(a * x[src])
    let hops = hops + [x]
  }
  output out = add_bias(concat([lins[p](hops[p]) for p in powers]))
}

# Bianchi et al., "Graph Neural Networks with Convolutional ARMA Filters" (2021)
#   H_0 = X,  H_t+1 = act(Ã H_t W_t + X V_t + b_t),  X' = the mean of H_T over the stacks
layer ARMAConv(
  in_channels, out_channels, num_stacks = 1, num_layers = 1, shared_weights = false, act = relu, dropout = 0.0,
  bias = true,
) {
  input x: node[in_channels]
  input edge_weight: edge = none
  let T = 1 if shared_weights else num_layers
  @allow("unused-parameter")
  param weight: [maximum(T - 1, 1), num_stacks, out_channels, out_channels] = glorot
  param init_weight: [num_stacks, in_channels, out_channels] = glorot
  param root_weight: [T, num_stacks, in_channels, out_channels] = glorot
  if bias { param b: [T, num_stacks, 1, out_channels] = 0 as "bias" }

  let a, h = Adjacency(add_self_loops = false)(edge_weight), x[None]
  for t in range(num_layers) {
    let W = init_weight if t == 0 else weight[0 if shared_weights else t - 1]
    aggregate h = sum(a * (h[src] @ W)) + dropout(x, dropout)[None] @ root_weight[t % T]
    update h = optional(act, h + b[t % T] if bias else h)
  }
  output out = mean(h, axis = 0)[0]
}

# Chen et al., "Simple and Deep Graph Convolutional Networks" (2020)
#   X' = ((1 - α) Â X + α X_0) ((1 - β) I + β W),  β = log(θ / layer + 1)
layer GCN2Conv(
  channels, alpha, theta = none, layer = none, shared_weights = true, cached = false, add_self_loops = true,
  normalize = true,
) {
  require (theta == none) == (layer == none), "give both `theta` and `layer`, or neither"
  input x: node[channels]
  input x_0: node[channels]
  input edges: node -> node
  input edge_weight: edge = none
  param weight1: [channels, channels] = glorot
  if not shared_weights { param weight2: [channels, channels] = glorot }

  let a, beta = Adjacency(add_self_loops, normalize)(edge_weight), 1 if theta == none else log(theta / layer + 1)
  aggregate h, h_0 = (1 - alpha) * sum(a * x[src]), alpha * x_0
  update mapped = (h + h_0) @ weight1 if shared_weights else h @ weight1 + h_0 @ weight2
  output out = (1 - beta) * (h + h_0) + beta * mapped
}

# He et al., "LightGCN: Simplifying and Powering Graph Convolution Network for Recommendation" (2020)
#   X' = Ã X
layer LGConv(normalize = true) {
  input x: node[channels]
  input edge_weight: edge = none

  let a = Adjacency(false, normalize)(edge_weight)
  aggregate out = sum(a * x[src])
  output out
}

# Chiang et al., "Cluster-GCN: An Efficient Algorithm for Training Deep and Large Graph Convolutional Networks" (2019)
#   X' = (P + λ diag(P)) X W_out + X W_root + b,  P = D^-1 (A + I)
layer ClusterGCNConv(in_channels, out_channels, diag_lambda = 0.0, add_self_loops = true, bias = true) {
  input x: node[in_channels]
  param lin_out = GlorotLinear(in_channels, out_channels, bias)
  param lin_root = GlorotLinear(in_channels, out_channels, bias = false)

  let E = self_loops(edges) if add_self_loops else edges
  aggregate h over E = mean((1 + diag_lambda * float(src == dst)) * x[src])
  output out = lin_out(h) + lin_root(x)
}

# Bo et al., "Beyond Low-frequency Information in Graph Convolutional Networks" (2021)
#   x'_i = ε x0_i + sum_j tanh(a_l . x_j + a_r . x_i) Â_ij x_j
layer FAConv(channels, eps = 0.1, dropout = 0.0, cached = false, add_self_loops = true, normalize = true) {
  input x: node[channels]
  @allow("unused-input")
  input x_0: node[channels]
  input edges: node -> node
  if not normalize { input edge_weight: edge }
  param att_l = PygLinear(channels, 1, bias = false)
  param att_r = PygLinear(channels, 1, bias = false)

  let a = Adjacency(add_self_loops)() if normalize else edge_weight
  aggregate h = sum(a * dropout(tanh(att_l(x[src]) + att_r(x[dst])), dropout) * x[src])
  output out = h + eps * x_0 if eps != 0 else h
}

# Rozemberczki et al., "Pathfinder Discovery Networks for Neural Message Passing" (2021)
#   X' = Â X W + b,  where an edge has the weight sigmoid(mlp(e))
layer PDNConv(
  in_channels, out_channels, edge_dim, hidden_channels, add_self_loops = true, normalize = true, bias = true,
) {
  input x: node[in_channels]
  input edge_attr: edge[edge_dim] = none
  param lin = InitializedLinear(in_channels, out_channels, bias = false)
  param mlp = Sequential([
    InitializedLinear(edge_dim, hidden_channels), relu, InitializedLinear(hidden_channels, 1), sigmoid,
  ])
  param add_bias = Bias(out_channels, bias) as ""

  let w = none if edge_attr == none else mlp(edge_attr)[0]
  let a = Adjacency(add_self_loops, normalize)(w)
  aggregate h = sum(a * lin(x)[src])
  output out = add_bias(h)
}

# Ma et al., "Path Integral Based Convolution and Pooling for Graph Neural Networks" (2020)
#   X' = Z^-1/2 (sum_{l=0..L} w_0 ... w_l A^l) Z^-1/2 X W + b,  where Z counts the nodes within L hops
layer PANConv(in_channels, out_channels, filter_size) {
  input x: node[in_channels]
  param lin = PygLinear(in_channels, out_channels)
  param weight: [filter_size + 1] = 0.5

  aggregate z over pairs = rsqrt(sum(float(distance(edges, filter_size) <= filter_size)))
  update walks = weight[0] * z * x
  let h = walks
  for l in range(filter_size) {
    aggregate walks over edges = weight[l + 1] * sum(walks[src])
    update h = h + walks
  }
  output out = lin(z * h)
}

# Tailor et al., "Do We Need Anisotropic Graph Neural Networks?" (2022)
#   x'_i = [sum_{aggr, b} w_i,h,aggr,b aggr_j(Θ_b x_j) for each head h] + b,  w_i = Φ x_i + c
layer EGConv(
  in_channels, out_channels, aggregators = none, num_heads = 8, num_bases = 4, cached = false, add_self_loops = true,
  bias = true,
) {
  require out_channels % num_heads == 0
  let aggregators = aggregators or ["symnorm"]
  input x: node[in_channels]
  param bases_lin = GlorotLinear(in_channels, out_channels // num_heads * num_bases, bias = false)
  param comb_lin = PygLinear(in_channels, num_heads * num_bases * len(aggregators))
  param add_bias = Bias(out_channels, bias) as ""

  let a, z = Adjacency(add_self_loops)(), reshape(bases_lin(x), [num_bases, -1])
  aggregate pooled = concat([sum(a * z[src]) if f == "symnorm" else f(z[src]) for f in aggregators], axis = 0)
  output out = add_bias(flatten(reshape(comb_lin(x), [num_heads, -1]) @ pooled))
}
