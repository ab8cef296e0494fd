# Further layers that aggregate a function of each neighbour. i is the receiver, j a sender and e the edge's features.

from std.aggr import PowerMeanAggregation, SoftmaxAggregation
from std.conv.common import Bias, aggregation, inverse, sides, split_heads, weighted
from std.nn import Sequential
from std.norm import MessageNorm

# Aggregation alone, with no weights to train.
#   x'_i = sum_j w_ji x_j,  with x_i added, joined in front, or sent along a loop
layer SimpleConv(aggr = "sum", combine_root = none, aggr_kwargs = none) {
  require combine_root in [none, "sum", "cat", "self_loop"]
  input x: node[channels]
  if combine_root == "self_loop" { let target = node } else { nodes target }
  input x_dst: target[channels] = x
  input edges: node -> target
  input edge_weight: edge = none
  param aggr = aggregation(aggr, aggr_kwargs) as "aggr_module"

  let E = self_loops(edges) if combine_root == "self_loop" else edges
  aggregate a over E = aggr(x[src] if edge_weight == none else carry(edge_weight, fill = 1) * x[src])
  output out = x_dst + a if combine_root == "sum" else concat([x_dst, a]) if combine_root == "cat" else a
}

# Togninalli et al., "Wasserstein Weisfeiler-Lehman Graph Kernels" (2019)
#   x'_i = (x_i + sum_j w_ji x_j / sum_j w_ji) / 2
layer WLConvContinuous() {
  nodes target
  input x: node[channels]
  input x_dst: target[channels] = x
  input edges: node -> target
  input edge_weight: edge = 1
  input has_x_dst: bool = true

  aggregate a = inverse(sum(edge_weight)) * sum(edge_weight * x[src])
  output out = where(has_x_dst, (x_dst + a) / 2, a)
}

# Ranjan, Sanyal and Talukdar, "ASAP: Adaptive Structure Aware Pooling for Learning Hierarchical Graph
# Representations" (2020)
#   x'_i = W_3 x_i + sum_j w_ji (W_1 x_j - W_2 x_i)
layer LEConv(in_channels, out_channels, bias = true) {
  let d_src, d_dst = sides(in_channels)
  nodes target
  input x: node[d_src]
  input x_dst: target[d_dst] = x
  input edges: node -> target
  input edge_weight: edge = none
  param lin1 = PygLinear(d_src, out_channels, bias)
  param lin2 = PygLinear(d_dst, out_channels, bias = false)
  param lin3 = PygLinear(d_dst, out_channels, bias)

  aggregate a = sum(weighted(edge_weight, lin1(x)[src] - lin2(x_dst)[dst]))
  output out = lin3(x_dst) + a
}

# The weights of a `Linear`, for a layer that applies them itself.
layer LinearWeights(d_in, d_out, bias) {
  let bound = 1 / sqrt(d_in) if d_in > 0 else 0
  param weight: [d_out, d_in] = uniform(-bound, bound)
  if bias { param bias: [d_out] = uniform(-bound, bound) } else { let bias = zeros(d_out) }
  output weight
  output bias
}

# Duvenaud et al., "Convolutional Networks on Graphs for Learning Molecular Fingerprints" (2015)
#   x'_i = W_r[d] x_i + W_l[d] sum_j x_j,  d = min(degree_i, max_degree)
layer MFConv(in_channels, out_channels, max_degree = 10, bias = true) {
  let d_src, d_dst = sides(in_channels)
  nodes target
  input x: node[d_src]
  input x_dst: target[d_dst] = x
  input edges: node -> target
  param lins_l = [LinearWeights(d_src, out_channels, bias) for d in range(max_degree + 1)]
  param lins_r = [LinearWeights(d_dst, out_channels, bias = false) for d in range(max_degree + 1)]

  let w = stack([transpose(concat([l()[0], r()[0]])) for l, r in zip(lins_l, lins_r)])
  let d = minimum(degree(edges), max_degree)
  aggregate a = sum(x[src])
  update out = concat([a, x_dst]) @ w[d]
  output out = out + stack([l()[1] for l in lins_l])[d] if bias else out
}

# Bresson and Laurent, "Residual Gated Graph ConvNets" (2017)
#   x'_i = W_skip x_i + sum_j act(K [x_i, e] + Q [x_j, e]) * V [x_j, e] + b
layer ResGatedGraphConv(in_channels, out_channels, act = sigmoid, edge_dim = none, root_weight = true, bias = true) {
  let d_src, d_dst = sides(in_channels)
  nodes target
  input x: node[d_src]
  input x_dst: target[d_dst] = x
  input edges: node -> target
  if edge_dim { input edge_attr: edge[edge_dim] }
  param lin_key = PygLinear(d_dst + (edge_dim or 0), out_channels)
  param lin_query = PygLinear(d_src + (edge_dim or 0), out_channels)
  param lin_value = PygLinear(d_src + (edge_dim or 0), out_channels)
  param lin_skip = PygLinear(d_dst, out_channels, bias = false) if root_weight else none
  param add_bias = Bias(out_channels, bias) as ""

  message own, other = [concat([z, edge_attr]) if edge_dim else z for z in [x_dst[dst], x[src]]]
  aggregate a = sum(act(lin_key(own) + lin_query(other)) * lin_value(other))
  output out = add_bias(a + lin_skip(x_dst) if root_weight else a)
}

# Xie and Grossman, "Crystal Graph Convolutional Neural Networks for an Accurate and Interpretable Prediction of
# Material Properties" (2018)
#   x'_i = x_i + sum_j sigmoid(W_f z + b_f) * softplus(W_s z + b_s),  z = [x_i, x_j, e]
layer CGConv(channels, dim = 0, aggr = "add", batch_norm = false, bias = true) {
  let d_src, d_dst = sides(channels)
  nodes target
  input x: node[d_src]
  input x_dst: target[d_dst] = x
  input edges: node -> target
  if dim > 0 { input edge_attr: edge[dim] }
  param aggr = aggregation(aggr) as "aggr_module"
  param lin_f = Linear(d_src + d_dst + dim, d_dst, bias)
  param lin_s = Linear(d_src + d_dst + dim, d_dst, bias)
  param bn = BatchNorm(d_dst) if batch_norm else identity

  message z = concat([x_dst[dst], x[src]] + ([edge_attr] if dim > 0 else []))
  aggregate a = aggr(sigmoid(lin_f(z)) * softplus(lin_s(z)))
  output out = x_dst + bn(a)
}

# Li et al., "DeeperGCN: All You Need to Train Deeper GCNs" (2020)
#   x'_i = mlp(x_i + aggr_j(relu(x_j + e) + ε)),  after linear maps of whatever is not `out_channels` wide
layer GENConv(
  in_channels, out_channels, aggr = "softmax", t = 1.0, learn_t = false, p = 1.0, learn_p = false, msg_norm = false,
  learn_msg_scale = false, norm = "batch", num_layers = 2, expansion = 2, eps = 1e-7, bias = false, edge_dim = none,
) {
  let d_src, d_dst, d_edge = [*sides(in_channels), edge_dim or out_channels]
  nodes target
  input x: node[d_src]
  input x_dst: target[d_dst] = x
  input edges: node -> target
  input edge_attr: edge[d_edge] = none
  input has_x_dst: bool = true
  param aggr = generalised(aggr, t, learn_t, p, learn_p) as "aggr_module"
  param lin_src = resized(d_src, out_channels, bias)
  param lin_dst = resized(d_dst, out_channels, bias)
  param lin_edge = resized(d_edge, out_channels, bias)
  param msg_norm = MessageNorm(learn_msg_scale) if msg_norm else none
  param mlp = normed_mlp([out_channels, *[expansion * out_channels] * (num_layers - 1), out_channels], norm, bias)

  aggregate a = aggr(relu(lin_src(x)[src] + (0 if edge_attr == none else lin_edge(edge_attr))) + eps)
  param lin_aggr_out = resized(shape(a)[0], out_channels, bias)
  let a = lin_aggr_out(a)
  output out = mlp(where(has_x_dst, lin_dst(x_dst) + (a if msg_norm == none else msg_norm(x_dst, a)), a))
}

fn resized(d_in, d_out, bias) = identity if d_in == d_out else PygLinear(d_in, d_out, bias)

fn generalised(aggr, t, learn_t, p, learn_p) {
  if aggr in ["softmax", "softmax_sg"] {
    return SoftmaxAggregation(t, learn_t, semi_grad = aggr == "softmax_sg")
  }
  return PowerMeanAggregation(p, learn_p) if aggr in ["power", "powermean"] else aggregation(aggr)
}

# `identity` holds the place of PyG's dropout, so that the keys agree.
fn normed_mlp(sizes, norm, bias) {
  require norm in [none, "batch", "layer", "instance"]
  return Sequential([
    step for i in range(len(sizes) - 1)
    for step in ([*norms(norm, sizes[i]), relu, identity] if i > 0 else []) + [PygLinear(sizes[i], sizes[i + 1], bias)]
  ])
}

fn norms(norm, d) = [BatchNorm(d) if norm == "batch" else LayerNorm(d, 1e-5, norm == "layer")] if norm else []

# You, Ying and Leskovec, "Design Space for Graph Neural Networks" (2020)
#   x'_i = W_self x_i + mean over heads of aggr_j α_ij m_ij,  m_ij = W x_j + W_i x_i + W_e e
layer GeneralConv(
  in_channels, out_channels, in_edge_channels = none, aggr = "add", skip_linear = false, directed_msg = true, heads = 1,
  attention = false, attention_type = "additive", l2_normalize = false, bias = true,
) {
  require attention_type in ["additive", "dot_product"]
  let d_src, d_dst = sides(in_channels)
  nodes target
  input x: node[d_src]
  input x_dst: target[d_dst] = x
  input edges: node -> target
  if in_edge_channels { input edge_attr: edge[in_edge_channels] = none } else { let edge_attr = none }
  param aggr = aggregation(aggr) as "aggr_module"
  param send = GeneralMessage(d_src, out_channels, in_edge_channels, directed_msg, heads, bias) as ""
  param lin_self = PygLinear(d_dst, out_channels, bias) if skip_linear or in_channels != out_channels else identity

  message m = send(x[src], x_dst[dst], edge_attr)
  if attention and attention_type == "additive" {
    param att_msg: [1, heads, out_channels] = glorot
    message m = softmax(leaky_relu(dot(att_msg[0], m), 0.2))[:, None] * m
  } elif attention {
    buffer scaler = sqrt(out_channels)
    message m = softmax(leaky_relu(dot(send(x_dst[dst], x[src], edge_attr), m) / scaler, 0.2))[:, None] * m
  }
  aggregate h = mean(aggr(m), axis = 0) + lin_self(x_dst)
  output out = normalize(h) if l2_normalize else h
}

layer GeneralMessage(d, out_channels, d_edge, directed, heads, bias) {
  input sender: edge[d]
  @allow("unused-input")
  input receiver: edge[d_receiver]
  input e: edge[d_given] = none
  param lin_msg = PygLinear(d, heads * out_channels, bias)
  param lin_msg_i = none if directed else PygLinear(d, heads * out_channels, bias)
  param lin_edge = PygLinear(d_edge, heads * out_channels, bias) if d_edge else none
  let m = lin_msg(sender) + (0 if directed else lin_msg_i(receiver)) + (0 if e == none else lin_edge(e))
  output m = split_heads(m, heads)
}
