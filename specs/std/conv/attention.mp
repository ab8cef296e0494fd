# Layers that weight neighbours by attention. i is the receiver, j a sender and e the edge's features.

from std.conv.common import (
  Adjacency, Bias, GlorotLinear, LoopFeatures, aggregation, fan_in, inverse, merge_heads, sides, split_heads,
)

# Veličković et al., "Graph Attention Networks" (2018)
#   x'_i = sum_j α_ij W x_j + b,  α_ij = softmax_j leaky_relu(a_src . W x_j + a_dst . W x_i + a_edge . W_e e)
layer GATConv(
  in_channels, out_channels, heads = 1, concat = true, negative_slope = 0.2, dropout = 0.0, add_self_loops = true,
  edge_dim = none, fill_value = "mean", bias = true, residual = false, aggr = "add", aggr_kwargs = none,
  return_attention_weights = false,
) {
  let d_src, d_dst = sides(in_channels)
  require d_src == d_dst or not add_self_loops, "a bipartite graph has no loops: pass `add_self_loops = false`"
  input x: node[d_src]
  if add_self_loops { let target = node } else { nodes target }
  input x_dst: target[d_dst] = x
  input edges: node -> target
  let width, d_out = heads * out_channels, heads * out_channels if concat else out_channels
  param lin_src = GlorotLinear(d_src, width, bias = false) as "lin_src" if is_list(in_channels) else "lin"
  param lin_dst = GlorotLinear(d_dst, width, bias = false) if is_list(in_channels) else lin_src
  param att_src: [1, heads, out_channels] = glorot
  param att_dst: [1, heads, out_channels] = glorot
  param res = GlorotLinear(d_dst, d_out, bias = false) if residual else none
  param aggr = aggregation(aggr, aggr_kwargs) as "aggr_module"
  param add_bias = Bias(d_out, bias) as ""

  let E = self_loops(edges) if add_self_loops else edges
  let z, z_dst = split_heads(lin_src(x), heads), split_heads(lin_dst(x_dst), heads)
  message score over E = dot(att_src[0], z[src]) + dot(att_dst[0], z_dst[dst])
  if edge_dim != none {
    input edge_attr: edge[edge_dim] = none
    param lin_edge = GlorotLinear(edge_dim, width, bias = false)
    param att_edge: [1, heads, out_channels] = glorot
    if edge_attr != none {
      let e = LoopFeatures(fill_value)(edge_attr) if add_self_loops else edge_attr
      message score = score + dot(att_edge[0], split_heads(lin_edge(e), heads))
    }
  }
  message alpha = dropout(softmax(leaky_relu(score, negative_slope)), dropout)
  aggregate h = merge_heads(aggr(alpha[:, None] * z[src]), concat)
  output out = add_bias(h + res(x_dst) if residual else h)
  if return_attention_weights { output attended, alpha = E, alpha }
}

# Brody, Alon and Yahav, "How Attentive are Graph Attention Networks?" (2022)
#   x'_i = sum_j α_ij W_l x_j + b,  α_ij = softmax_j a . leaky_relu(W_l x_j + W_r x_i + W_e e)
layer GATv2Conv(
  in_channels, out_channels, heads = 1, concat = true, negative_slope = 0.2, dropout = 0.0, add_self_loops = true,
  edge_dim = none, fill_value = "mean", bias = true, share_weights = false, residual = false, aggr = "add",
  aggr_kwargs = none, return_attention_weights = false,
) {
  let d_src, d_dst = sides(in_channels)
  require d_src == d_dst or not add_self_loops, "a bipartite graph has no loops: pass `add_self_loops = false`"
  input x: node[d_src]
  if add_self_loops { let target = node } else { nodes target }
  input x_dst: target[d_dst] = x
  input edges: node -> target
  let width, d_out = heads * out_channels, heads * out_channels if concat else out_channels
  param lin_l = GlorotLinear(d_src, width, bias)
  param lin_r = alias(lin_l) if share_weights else GlorotLinear(d_dst, width, bias)
  param att: [1, heads, out_channels] = glorot
  param res = GlorotLinear(d_dst, d_out, bias = false) if residual else none
  param aggr = aggregation(aggr, aggr_kwargs) as "aggr_module"
  param add_bias = Bias(d_out, bias) as ""

  let E = self_loops(edges) if add_self_loops else edges
  let z, z_dst = split_heads(lin_l(x), heads), split_heads(lin_r(x_dst), heads)
  message s over E = z[src] + z_dst[dst]
  if edge_dim != none {
    input edge_attr: edge[edge_dim] = none
    param lin_edge = GlorotLinear(edge_dim, width, bias = false)
    if edge_attr != none {
      let e = LoopFeatures(fill_value)(edge_attr) if add_self_loops else edge_attr
      message s = s + split_heads(lin_edge(e), heads)
    }
  }
  message alpha = dropout(softmax(dot(att[0], leaky_relu(s, negative_slope))), dropout)
  aggregate h = merge_heads(aggr(alpha[:, None] * z[src]), concat)
  output out = add_bias(h + res(x_dst) if residual else h)
  if return_attention_weights { output attended, alpha = E, alpha }
}

# Shi et al., "Masked Label Prediction: Unified Message Passing Model for Semi-Supervised Classification" (2021)
#   x'_i = W_skip x_i + sum_j α_ij (V x_j + W_e e),  α_ij = softmax_j Q x_i . (K x_j + W_e e) / sqrt(d)
layer TransformerConv(
  in_channels, out_channels, heads = 1, concat = true, beta = false, dropout = 0.0, edge_dim = none, bias = true,
  root_weight = true, aggr = "add", aggr_kwargs = none, return_attention_weights = false,
) {
  let d_src, d_dst = sides(in_channels)
  nodes target
  input x: node[d_src]
  input x_dst: target[d_dst] = x
  input edges: node -> target
  let width, d_out, e = heads * out_channels, heads * out_channels if concat else out_channels, 0
  param lin_key = PygLinear(d_src, width, bias)
  param lin_query = PygLinear(d_dst, width, bias)
  param lin_value = PygLinear(d_src, width, bias)
  if edge_dim != none {
    input edge_attr: edge[edge_dim]
    param lin_edge = PygLinear(edge_dim, width, bias = false)
    let e = split_heads(lin_edge(edge_attr), heads)
  }
  @allow("unused-parameter")
  param lin_skip = PygLinear(d_dst, d_out, bias)
  param aggr = aggregation(aggr, aggr_kwargs) as "aggr_module"

  let q, k, v = [split_heads(z, heads) for z in [lin_query(x_dst), lin_key(x), lin_value(x)]]
  @allow("softmax-cancels")
  message alpha = softmax(dot(q[dst], k[src] + e) / sqrt(out_channels))
  aggregate h = merge_heads(aggr(dropout(alpha, dropout)[:, None] * (v[src] + e)), concat)
  if root_weight and beta {
    param lin_beta = PygLinear(3 * d_out, 1, bias = false)
    let gate = sigmoid(lin_beta(concat([h, lin_skip(x_dst), h - lin_skip(x_dst)])))
    update h = gate * lin_skip(x_dst) + (1 - gate) * h
  } elif root_weight {
    update h = h + lin_skip(x_dst)
  }
  output out = h
  if return_attention_weights { output attended, alpha = edges, alpha }
}

# Thekumparampil et al., "Attention-based Graph Neural Network for Semi-supervised Learning" (2018)
#   x'_i = sum_j softmax_j(β cos(x_i, x_j)) x_j
layer AGNNConv(requires_grad = true, add_self_loops = true) {
  input x: node[channels]
  if requires_grad { param beta: [1] = 1 } else { buffer beta: [1] = 1 }

  let E = self_loops(edges) if add_self_loops else edges
  aggregate out over E = sum(softmax(beta * dot(normalize(x[dst]), normalize(x[src]))) * x[src])
  output out
}

# Verma, Boyer and Verbeek, "FeaStNet: Feature-Steered Graph Convolutions for 3D Shape Analysis" (2018)
#   x'_i = mean_j sum_h softmax_h(u_h . (x_j - x_i) + c_h) W_h x_j + b
layer FeaStConv(in_channels, out_channels, heads = 1, add_self_loops = true, bias = true) {
  input x: node[in_channels]
  if add_self_loops { let target = node } else { nodes target }
  input x_dst: target[in_channels] = x
  input edges: node -> target
  param lin = PygLinear(in_channels, heads * out_channels, bias = false)
  param u = PygLinear(in_channels, heads, bias = false)
  param c: [heads] = normal(0.1)
  param add_bias = Bias(out_channels, bias, normal(0.1)) as ""

  let E = self_loops(edges) if add_self_loops else edges
  aggregate h over E = mean(softmax(u(x[src] - x_dst[dst]) + c, axis = -1) @ split_heads(lin(x[src]), heads))
  output out = add_bias(h)
}

# Fey, "Just Jump: Dynamic Neighborhood Aggregation in Graph Neural Networks" (2019). `x` holds every earlier layer.
#   x'_i = sum_j Â_ij sum_t α_ijt V x_jt,  α_ij = softmax over t, and one more score 0, of Q x_i,last . K x_jt / sqrt(d)
layer DNAConv(
  channels, heads = 1, groups = 1, dropout = 0.0, cached = false, normalize = true, add_self_loops = true, bias = true,
) {
  require channels % heads == 0 and channels % groups == 0
  input x: node[layers, channels]
  input edge_weight: edge = none
  param lin_q = GroupedLinear(channels, groups, bias) as "multi_head.lin_q"
  param lin_k = GroupedLinear(channels, groups, bias) as "multi_head.lin_k"
  param lin_v = GroupedLinear(channels, groups, bias) as "multi_head.lin_v"

  let a = Adjacency(add_self_loops, normalize)(edge_weight)
  let q, k, v = [reshape(z, [-1, heads, channels // heads]) for z in [lin_q(x[-1:]), lin_k(x), lin_v(x)]]
  message a, score = a, dot(q[dst], k[src]) / sqrt(channels // heads)
  message alpha = dropout(softmax(concat([score, zeros([1, heads])], axis = 0), axis = 0)[:-1], dropout)
  aggregate out = flatten(sum(a * sum(alpha[:, :, None] * v[src], axis = 0)))
  output out
}

# y = x W + b, with a block-diagonal W.
layer GroupedLinear(channels, groups, bias) {
  input x: any[rows, channels]
  param weight: [groups, channels // groups, channels // groups] = fan_in(channels // groups)
  param add_bias = Bias(channels, bias, fan_in(channels // groups)) as ""
  output y = add_bias(reshape(reshape(x, [rows, groups, 1, -1]) @ weight, [rows, channels]))
}

# Bai, Zhang and Torr, "Hypergraph Convolution and Hypergraph Attention" (2021)
#   X' = D^-1 H B^-1 H^T X W + b,  where H is the incidence matrix, or attention on it, and D sums hyperedges' weights
layer HypergraphConv(
  in_channels, out_channels, use_attention = false, attention_mode = "node", heads = 1, concat = true,
  negative_slope = 0.2, dropout = 0, bias = true,
) {
  require attention_mode in ["node", "edge"]
  require use_attention or heads == 1, "`heads` needs `use_attention`"
  nodes hyperedge
  input x: node[in_channels]
  input hyperedge_index: node -> hyperedge
  input hyperedge_weight: hyperedge = 1
  param lin = GlorotLinear(in_channels, heads * out_channels, bias = false)
  param add_bias = Bias(heads * out_channels if concat else out_channels, bias) as ""

  let z, H, Ht = split_heads(lin(x), heads), hyperedge_index, reverse(hyperedge_index)
  message alpha over H = 1
  if use_attention {
    input hyperedge_attr: hyperedge[in_channels]
    param att: [1, heads, 2 * out_channels] = glorot
    message s over H = dot(att[0], concat([z[src], split_heads(lin(hyperedge_attr), heads)[dst]]))
    message s over H if attention_mode == "node" else Ht = leaky_relu(carry(s), negative_slope)
    message alpha = dropout(softmax(s), dropout)[:, None]
  }
  aggregate pooled over H = mean(carry(alpha) * z[src])
  aggregate h over Ht = inverse(sum(hyperedge_weight[src])) * sum(carry(alpha) * pooled[src])
  output out = add_bias(merge_heads(h, concat))
}
