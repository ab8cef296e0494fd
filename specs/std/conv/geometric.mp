# Layers for point clouds and meshes. i is the receiver, j a sender, p a position and e the edge's coordinates.
# Positions are plain features here, since few of these layers are invariant under rotation.

from std.conv.common import Bias, GlorotLinear, aggregation, fan_in, optional, sides

# Qi et al., "PointNet++: Deep Hierarchical Feature Learning on Point Sets in a Metric Space" (2017)
#   x'_i = global_nn(max_j local_nn([x_j, p_j - p_i]))
layer PointNetConv(local_nn = none, global_nn = none, add_self_loops = true, aggr = "max") {
  input x: node[channels] = none
  input pos: node[dim]
  if add_self_loops { let target = node } else { nodes target }
  input pos_dst: target[dim] = pos
  input edges: node -> target
  param aggr = aggregation(aggr) as "aggr_module"

  message offset over self_loops(edges) if add_self_loops else edges = pos[src] - pos_dst[dst]
  aggregate h = aggr(optional(local_nn, offset if x == none else concat([x[src], offset])))
  output out = optional(global_nn, h)
}

# Deng, Birdal and Ilic, "PPFNet: Global Context Aware Local Features for Robust 3D Point Matching" (2018)
#   x'_i = global_nn(max_j local_nn([x_j, |d|, ∠(n_i, d), ∠(n_j, d), ∠(n_i, n_j)])),  d = p_j - p_i
layer PPFConv(local_nn = none, global_nn = none, add_self_loops = true, aggr = "max") {
  input x: node[channels] = none
  input pos: node[3]
  if add_self_loops { let target = node } else { nodes target }
  input pos_dst: target[3] = pos
  input normal: node[3]
  input normal_dst: target[3] = normal
  input edges: node -> target
  param aggr = aggregation(aggr) as "aggr_module"

  let E = self_loops(edges) if add_self_loops else edges
  message d, n_i, n_j over E = pos[src] - pos_dst[dst], normal_dst[dst], normal[src]
  message pair = stack([norm(d), angle(n_i, d), angle(n_j, d), angle(n_i, n_j)])
  aggregate h = aggr(optional(local_nn, pair if x == none else concat([x[src], pair])))
  output out = optional(global_nn, h)
}

# 0 if either vector is.
fn angle(u, v) = atan2(norm(cross(u, v)), where(dot(u, u) * dot(v, v) == 0, 1, dot(u, v)))

# Zhao et al., "Point Transformer" (2021)
#   x'_i = sum_j softmax_j(attn_nn(W_dst x_i - W_src x_j + δ)) * (W x_j + δ),  δ = pos_nn(p_i - p_j)
layer PointTransformerConv(in_channels, out_channels, pos_nn = none, attn_nn = none, add_self_loops = true) {
  let d_src, d_dst = sides(in_channels)
  require d_src == d_dst or not add_self_loops, "a bipartite graph has no loops: pass `add_self_loops = false`"
  input x: node[d_src]
  if add_self_loops { let target = node } else { nodes target }
  input x_dst: target[d_dst] = x
  input pos: node[dim]
  input pos_dst: target[dim] = pos
  input edges: node -> target
  param pos_nn = PygLinear(3, out_channels) if pos_nn == none else pos_nn
  param lin = PygLinear(d_src, out_channels, bias = false)
  param lin_src = PygLinear(d_src, out_channels, bias = false)
  param lin_dst = PygLinear(d_dst, out_channels, bias = false)

  message delta over self_loops(edges) if add_self_loops else edges = pos_nn(pos_dst[dst] - pos[src])
  @allow("softmax-cancels")
  message alpha = softmax(optional(attn_nn, lin_dst(x_dst)[dst] - lin_src(x)[src] + delta))
  aggregate out = sum(alpha * (lin(x)[src] + delta))
  output out
}

# Shi and Rajkumar, "Point-GNN: Graph Neural Network for 3D Object Detection in a Point Cloud" (2020)
#   x'_i = x_i + mlp_g(max_j mlp_f([p_j - p_i + mlp_h(x_i), x_j]))
layer PointGNNConv(mlp_h, mlp_f, mlp_g, aggr = "max") {
  input x: node[channels]
  input pos: node[dim]
  input edges: node -> node
  param aggr = aggregation(aggr) as "aggr_module"

  aggregate a = aggr(mlp_f(concat([pos[src] - pos[dst] + mlp_h(x[dst]), x[src]])))
  output out = x + mlp_g(a)
}

# The edges from each node's k nearest, itself among them.
fn nearest(x, k) = self_loops(knn(x, k - 1) if k > 1 else filter(knn(x, 1), false))

# Wang et al., "Dynamic Graph CNN for Learning on Point Clouds" (2019)
#   x'_i = max_j nn([x_i, x_j - x_i]),  over the k nearest x_j
layer DynamicEdgeConv(nn, k, aggr = "max", num_workers = 1) {
  input x: node[channels]
  param aggr = aggregation(aggr) as "aggr_module"

  aggregate out over nearest(x, k) = aggr(nn(concat([x[dst], x[src] - x[dst]])))
  output out
}

# Qasim et al., "Learning Representations of Irregular Particle-detector Geometry with Distance-weighted Graph
# Networks" (2019)
#   x'_i = W_1 x_i + W_2 [mean_j m_j, max_j m_j],  m_j = exp(-10 |s_j - s_i|^2) H x_j,  over the k nearest s_j = S x_j
layer GravNetConv(in_channels, out_channels, space_dimensions, propagate_dimensions, k, num_workers = none) {
  input x: node[in_channels]
  param lin_s = Linear(in_channels, space_dimensions)
  param lin_h = PygLinear(in_channels, propagate_dimensions)
  param lin_out1 = PygLinear(in_channels, out_channels, bias = false)
  param lin_out2 = PygLinear(2 * propagate_dimensions, out_channels)

  let s = lin_s(x)
  message m over nearest(s, k) = exp(-10 * sum((s[src] - s[dst]) ** 2, axis = -1)) * lin_h(x)[src]
  aggregate a = concat([mean(m), max(m)])
  output out = lin_out1(x) + lin_out2(a)
}

# Monti et al., "Geometric Deep Learning on Graphs and Manifolds Using Mixture Model CNNs" (2017)
#   x'_i = W_root x_i + mean_j sum_k exp(-|(e - μ_k) / σ_k|^2 / 2) x_j G_k + b
layer GMMConv(
  in_channels, out_channels, dim, kernel_size, separate_gaussians = false, aggr = "mean", root_weight = true,
  bias = true,
) {
  let d_src, d_dst = sides(in_channels)
  nodes target
  input x: node[d_src]
  input x_dst: target[d_dst] = x
  input edges: node -> target
  input edge_attr: edge[dim]
  let kernels = [d_src, out_channels, kernel_size] if separate_gaussians else [kernel_size]
  param g: [d_src, out_channels * kernel_size] = glorot
  param mu: [*kernels, dim] = glorot
  param sigma: [*kernels, dim] = glorot
  param aggr = aggregation(aggr) as "aggr_module"
  param root = GlorotLinear(d_dst, out_channels, bias = false) if root_weight else none
  param add_bias = Bias(out_channels, bias) as ""

  message w = exp(-0.5 * sum((edge_attr - mu) ** 2 / (sigma ** 2 + 1e-15), axis = -1))
  message m = x[src] @ dot(w, reshape(g, kernels)) if separate_gaussians else w @ reshape(x[src] @ g, [*kernels, -1])
  aggregate a = aggr(m)
  output out = add_bias(a + root(x_dst) if root_weight else a)
}

# Fey et al., "SplineCNN: Fast Geometric Deep Learning with Continuous B-Spline Kernels" (2018)
#   x'_i = W_root x_i + mean_j sum_p B_p(e) x_j W_p + b,  where B_p is a product of B-splines, one for each axis of e
layer SplineConv(
  in_channels, out_channels, dim, kernel_size, is_open_spline = true, degree = 1, aggr = "mean", root_weight = true,
  bias = true,
) {
  let d_src, d_dst = sides(in_channels)
  nodes target
  input x: node[d_src]
  input x_dst: target[d_dst] = x
  input edges: node -> target
  input edge_attr: edge[dim]
  let sizes, open = [each if is_list(each) else [each] * dim for each in [kernel_size, is_open_spline]]
  buffer kernel_size: int[dim] = sizes
  buffer is_open_spline: int[dim] = [int(flag) for flag in open]
  param weight: [prod(sizes), d_src, out_channels] = fan_in(prod(sizes) * d_src)
  param aggr = aggregation(aggr) as "aggr_module"
  param lin = PygLinear(d_dst, out_channels, bias = false) if root_weight else none
  param add_bias = Bias(out_channels, bias) as ""

  message terms = stack([B * (x[src] @ weight[p]) for B, p in spline_terms(edge_attr, sizes, open, degree)])
  aggregate a = aggr(sum(terms, axis = 0))
  output out = add_bias(a + lin(x_dst) if root_weight else a)
}

# The (degree + 1) ** dim products that are not 0 at e, each with the number of its control point.
fn spline_terms(e, sizes, open, degree) {
  let terms, stride = [[1, 0]], 1
  for axis, size in enumerate(sizes) {
    let v = e[axis] * (size - degree if open[axis] else size)
    let pieces = enumerate(spline_pieces(v - floor(v), degree))
    let terms = [[B * b, p + (int(floor(v)) + k) % size * stride] for B, p in terms for k, b in pieces]
    let stride = stride * size
  }
  return terms
}

# The uniform B-splines that overlap one interval, at t in [0, 1), by the recurrence of Cox and de Boor.
fn spline_pieces(t, degree) {
  let b = [1]
  for n in range(1, degree + 1) {
    let b = [((t + n - k) * left + (k + 1 - t) * right) / n for k, left, right in zip(range(n + 1), [0] + b, b + [0])]
  }
  return b
}
