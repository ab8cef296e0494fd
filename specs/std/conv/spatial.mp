# Layers that aggregate a function of each neighbour. i is the receiver, j a sender and e the edge's features.

from std.aggr import DegreeScalerAggregation
from std.conv.common import Bias, aggregation, fan_in, sides, weighted
from std.nn import Sequential, activation

# Hamilton, Ying and Leskovec, "Inductive Representation Learning on Large Graphs" (2017)
#   x'_i = W_l mean_j x_j + W_r x_i
layer SAGEConv(
  in_channels, out_channels, aggr = "mean", normalize = false, root_weight = true, project = false, bias = true,
  aggr_kwargs = none,
) {
  let d_src, d_dst = sides(in_channels)
  nodes target
  input x: node[d_src]
  input x_dst: target[d_dst] = x
  input edges: node -> target
  param aggr = aggregation(aggr, aggr_kwargs) as "aggr_module"
  param lin = PygLinear(d_src, d_src) if project else none

  aggregate a = aggr((relu(lin(x)) if project else x)[src])
  param lin_l = PygLinear(shape(a)[0], out_channels, bias)
  param lin_r = PygLinear(d_dst, out_channels, bias = false) if root_weight else none
  update h = lin_l(a) + lin_r(x_dst) if root_weight else lin_l(a)
  output out = normalize(h) if normalize else h
}

# Morris et al., "Weisfeiler and Leman Go Neural: Higher-order Graph Neural Networks" (2019)
#   x'_i = W_root x_i + W_rel sum_j w_ji x_j
layer GraphConv(in_channels, out_channels, aggr = "add", bias = true, aggr_kwargs = none) {
  let d_src, d_dst = sides(in_channels)
  nodes target
  input x: node[d_src]
  input x_dst: target[d_dst] = x
  input edges: node -> target
  input edge_weight: edge = none
  param aggr = aggregation(aggr, aggr_kwargs) as "aggr_module"
  param lin_rel = PygLinear(d_src, out_channels, bias)
  param lin_root = PygLinear(d_dst, out_channels, bias = false)

  aggregate a = aggr(weighted(edge_weight, x[src]))
  output out = lin_rel(a) + lin_root(x_dst)
}

# 1 + ε, with the key `eps`.
layer OnePlus(eps, trained) {
  if trained {
    param eps: [1] = eps
  } else {
    buffer eps: [1] = eps
  }
  output factor = 1 + eps
}

# Xu et al., "How Powerful are Graph Neural Networks?" (2019)
#   x'_i = nn((1 + ε) x_i + sum_j x_j)
layer GINConv(nn, eps = 0.0, train_eps = false, aggr = "add", aggr_kwargs = none) {
  nodes target
  input x: node[channels]
  input x_dst: target[channels] = x
  input edges: node -> target
  param aggr = aggregation(aggr, aggr_kwargs) as "aggr_module"
  param one_plus_eps = OnePlus(eps, train_eps) as ""

  aggregate a = aggr(x[src])
  output out = nn(one_plus_eps() * x_dst + a)
}

# Hu et al., "Strategies for Pre-training Graph Neural Networks" (2020)
#   x'_i = nn((1 + ε) x_i + sum_j relu(x_j + W e))
layer GINEConv(nn, eps = 0.0, train_eps = false, edge_dim = none, aggr = "add", aggr_kwargs = none) {
  nodes target
  input x: node[channels]
  input x_dst: target[channels] = x
  input edges: node -> target
  input edge_attr: edge[channels if edge_dim == none else edge_dim]
  param aggr = aggregation(aggr, aggr_kwargs) as "aggr_module"
  param one_plus_eps = OnePlus(eps, train_eps) as ""
  param lin = identity if edge_dim == none else PygLinear(edge_dim, channels)

  aggregate a = aggr(relu(x[src] + lin(edge_attr)))
  output out = nn(one_plus_eps() * x_dst + a)
}

# Wang et al., "Dynamic Graph CNN for Learning on Point Clouds" (2019)
#   x'_i = max_j nn([x_i, x_j - x_i])
layer EdgeConv(nn, aggr = "max", aggr_kwargs = none) {
  nodes target
  input x: node[channels]
  input x_dst: target[channels] = x
  input edges: node -> target
  param aggr = aggregation(aggr, aggr_kwargs) as "aggr_module"

  aggregate out = aggr(nn(concat([x_dst[dst], x[src] - x_dst[dst]])))
  output out
}

# Gilmer et al., "Neural Message Passing for Quantum Chemistry" (2017)
#   x'_i = W x_i + sum_j x_j nn(e) + b,  where nn(e) is a matrix
layer NNConv(in_channels, out_channels, nn, aggr = "add", root_weight = true, bias = true, aggr_kwargs = none) {
  let d_src, d_dst = sides(in_channels)
  nodes target
  input x: node[d_src]
  input x_dst: target[d_dst] = x
  input edges: node -> target
  input edge_attr: edge[edge_dim]
  param aggr = aggregation(aggr, aggr_kwargs) as "aggr_module"
  param lin = PygLinear(d_dst, out_channels, bias = false) if root_weight else none
  param add_bias = Bias(out_channels, bias) as ""

  aggregate a = aggr(x[src] @ reshape(nn(edge_attr), [d_src, out_channels]))
  output out = add_bias(a + lin(x_dst) if root_weight else a)
}

# Corso et al., "Principal Neighbourhood Aggregation for Graph Nets" (2020)
#   x'_i = post([x_i, scalers(degree_i) ⊗ aggregators_j pre([x_i, x_j, W e])]),  for each tower; then a linear map
layer PNAConv(
  in_channels, out_channels, aggregators, scalers, deg, edge_dim = none, towers = 1, pre_layers = 1, post_layers = 1,
  divide_input = false, act = "relu", act_kwargs = none, train_norm = false,
) {
  require all([is_list(x) for x in [aggregators, scalers, deg]]), "`aggregators`, `scalers` and `deg` are lists"
  input x: node[in_channels]
  require out_channels % towers == 0 and (in_channels % towers == 0 or not divide_input)
  let parts = split(x, towers) if divide_input else [x] * towers
  let d, e = shape(parts[0])[0], []
  if edge_dim != none {
    input edge_attr: edge[edge_dim]
    param edge_encoder = PygLinear(edge_dim, d)
    let e = [edge_encoder(edge_attr)]
  }
  param act = activation(act, act_kwargs)
  param pre_nns = [stacked((2 + len(e)) * d, d, pre_layers, act) for part in parts]
  param aggr_module = DegreeScalerAggregation(aggregators, scalers, deg, train_norm)
  let d_post = (1 + len(aggregators) * len(scalers)) * d
  param post_nns = [stacked(d_post, out_channels // towers, post_layers, act) for part in parts]
  param lin = PygLinear(out_channels, out_channels)

  aggregate a = [aggr_module(pre(concat([h[dst], h[src], *e]))) for pre, h in zip(pre_nns, parts)]
  output out = lin(concat([post(concat([h, pooled])) for post, h, pooled in zip(post_nns, parts, a)]))
}

fn stacked(d_in, d_out, layers, act) {
  return Sequential([PygLinear(d_in, d_out)] + [act, PygLinear(d_out, d_out)] * (layers - 1))
}

# Li et al., "Gated Graph Sequence Neural Networks" (2016)
#   h_i = [x_i, 0],  then for each layer l:  h_i = GRU(sum_j w_ji h_j W_l, h_i)
layer GatedGraphConv(out_channels, num_layers, aggr = "add", bias = true, aggr_kwargs = none) {
  input x: node[channels]
  input edge_weight: edge = none
  require channels <= out_channels, "`x` must not be wider than `out_channels`"
  param weight: [num_layers, out_channels, out_channels] = fan_in(out_channels)
  param aggr = aggregation(aggr, aggr_kwargs) as "aggr_module"
  param rnn = GRUCell(out_channels, out_channels, bias)

  update h = concat([x, zeros(out_channels - channels)])
  for l in range(num_layers) {
    aggregate h = rnn(aggr(weighted(edge_weight, h[src] @ weight[l])), h)
  }
  output out = h
}
