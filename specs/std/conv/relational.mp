# Layers for graphs with several types of edges or nodes. i is the receiver, j a sender and r the edge's type.

from std.conv.common import Bias, GlorotLinear, aggregation, fan_in, merge_heads, optional, sides, split_heads

# x W_r, where W_r is a table's entry, a combination of bases, or block-diagonal.
layer RelationLinear(d_in, d_out, num_relations, num_bases, num_blocks, bases_key = "weight", comp_key = "comp") {
  require num_bases == none or num_blocks == none, "give `num_bases` or `num_blocks`, not both"
  input x: any[d_in]
  input r: any int
  if num_bases != none {
    param bases: [num_bases, d_in, d_out] = glorot as bases_key
    param comp: [num_relations, num_bases] = glorot as comp_key
    output y = x @ reshape(comp @ reshape(bases, [num_bases, -1]), [num_relations, d_in, d_out])[r]
  } elif num_blocks != none {
    require d_in % num_blocks == 0 and d_out % num_blocks == 0
    param weight: [num_relations, num_blocks, d_in // num_blocks, d_out // num_blocks] = glorot
    output y = flatten(reshape(x, [num_blocks, 1, -1]) @ weight[r])
  } else {
    param weight: [num_relations, d_in, d_out] = glorot
    output y = x @ weight[r]
  }
}

# Schlichtkrull et al., "Modeling Relational Data with Graph Convolutional Networks" (2018)
#   x'_i = x_i W_root + sum_r mean_{j of type r} x_j W_r + b
layer RGCNConv(
  in_channels, out_channels, num_relations, num_bases = none, num_blocks = none, aggr = "mean", root_weight = true,
  is_sorted = false, bias = true, aggr_kwargs = none,
) {
  let d_src, d_dst = sides(in_channels)
  nodes target
  input x: node[d_src]
  input x_dst: target[d_dst] = x
  input edges: node -> target
  input edge_type: edge int
  param transform = RelationLinear(d_src, out_channels, num_relations, num_bases, num_blocks) as ""
  param aggr = aggregation(aggr, aggr_kwargs) as "aggr_module"
  param add_bias = Bias(out_channels, bias) as ""

  let kind = one_hot(edge_type, num_relations)
  if aggr in [sum, mean] {
    message peers = dot(kind, sum(kind)) if aggr == mean else 1
    aggregate h = sum(transform(x[src], edge_type) / peers)
  } else {
    let h = 0
    for r in range(num_relations) {
      aggregate h over filter(edges, kind[r] > 0) = h + transform(aggr(x[src]), r)
    }
  }
  if root_weight {
    param root: [d_dst, out_channels] = glorot
    update h = h + x_dst @ root
  }
  output out = add_bias(h)
}

# Busbridge et al., "Relational Graph Attention Networks" (2019)
#   x'_i = sum_j α_ij x_j W_r + b,  α_ij = softmax_j of leaky_relu(x_i W_r Q + x_j W_r K), or of the two terms' product
layer RGATConv(
  in_channels, out_channels, num_relations, num_bases = none, num_blocks = none, mod = none,
  attention_mechanism = "across-relation", attention_mode = "additive-self-attention", heads = 1, dim = 1,
  concat = true, negative_slope = 0.2, dropout = 0.0, edge_dim = none, bias = true,
) {
  require attention_mechanism in ["across-relation", "within-relation"]
  require attention_mode == "multiplicative-self-attention" or (attention_mode == "additive-self-attention" and dim == 1)
  require mod == none or dropout == 0
  input x: node[in_channels]
  input edge_type: edge int
  let width = heads * out_channels
  param q: [width, heads * dim] = glorot
  param k: [width, heads * dim] = glorot
  param transform = RelationLinear(in_channels, width, num_relations, num_bases, num_blocks, "basis", "att") as ""
  param weigh = Cardinality(mod, out_channels) as ""
  param add_bias = Bias(dim * (width if concat else out_channels), bias) as ""

  message z = transform(x[src], edge_type)
  message terms = [transform(x[dst], edge_type) @ q, z @ k]
  if edge_dim != none {
    input edge_attr: edge[edge_dim] = none
    param lin_edge = GlorotLinear(edge_dim, width, bias = false)
    param e: [width, heads * dim] = glorot
    let terms = terms if edge_attr == none else terms + [lin_edge(edge_attr) @ e]
  }
  let additive, kind = attention_mode == "additive-self-attention", one_hot(edge_type, num_relations)[:, None] > 0
  message s = leaky_relu(sum(stack(terms), axis = 0), negative_slope) if additive else prod(stack(terms), axis = 0)
  message alpha = (
    softmax(s) if attention_mechanism == "across-relation" else sum(softmax(where(kind, s[None], -inf)), axis = 0)
  )
  aggregate h = sum(weigh(reshape(dropout(alpha, dropout), [heads, dim, 1])) * split_heads(z, heads)[:, None])
  output out = add_bias(flatten(merge_heads(h, concat)))
}

# Zhang and Xie, "Improving Attention Mechanism in Graph Neural Networks via Cardinality Preservation" (2020)
#   α + w,  α ψ(n),  α + 1  or  α n,  where n is the receiver's degree
@allow("unused-parameter")
layer Cardinality(mod, channels) {
  require mod in [none, "additive", "scaled", "f-additive", "f-scaled"]
  input alpha: edge[heads, dim, 1]
  param w: [channels] = 1
  param l1: [1, channels] = 1
  param b1: [1, channels] = 0
  param l2: [channels, channels] = 1 / channels
  param b2: [1, channels] = 0

  let n = float(degree(edges))
  if mod in ["additive", "f-additive"] {
    message alpha = alpha + (w if mod == "additive" else 1)
  } elif mod != none {
    message alpha = alpha * ((relu(n * l1 + b1) @ l2 + b2)[None] if mod == "scaled" else n)[dst]
  }
  output alpha
}

# Brockschmidt, "GNN-FiLM: Graph Neural Networks with Feature-wise Linear Modulation" (2020)
#   x'_i = act(γ_i * W x_i + β_i) + sum_r mean_{j of type r} act(γ_r,i * W_r x_j + β_r,i),  [β_r,i, γ_r,i] = nn_r(x_i)
layer FiLMConv(in_channels, out_channels, num_relations = 1, nn = none, act = relu, aggr = "mean") {
  let d_src, d_dst = sides(in_channels)
  nodes target
  input x: node[d_src]
  input x_dst: target[d_dst] = x
  input edges: node -> target
  if num_relations > 1 { input edge_type: edge int }
  param aggr = aggregation(aggr) as "aggr_module"
  param lins = [PygLinear(d_src, out_channels, bias = false) for r in range(num_relations)]
  param films = [PygLinear(d_dst, 2 * out_channels) if nn == none else copy(nn) for r in range(num_relations)]
  param lin_skip = PygLinear(d_dst, out_channels, bias = false)
  param film_skip = PygLinear(d_dst, 2 * out_channels, bias = false) if nn == none else copy(nn)

  update h = modulated(lin_skip(x_dst), film_skip(x_dst), act)
  for r in range(num_relations) {
    let E = filter(edges, one_hot(edge_type, num_relations)[r] > 0) if num_relations > 1 else edges
    aggregate h over E = h + aggr(modulated(lins[r](x)[src], films[r](x_dst)[dst], act))
  }
  output out = h
}

fn modulated(z, film, act) {
  let beta, gamma = split(film, 2)
  return optional(act, gamma * z + beta)
}

# Derr, Ma and Tang, "Signed Graph Convolutional Network" (2018). After the first layer, x is [friendly, hostile].
#   friendly'_i = W_l [mean_{j+} friendly_j, mean_{j-} hostile_j] + W_r friendly_i,  and the same with the two swapped
layer SignedConv(in_channels, out_channels, first_aggr, bias = true) {
  let width = in_channels if first_aggr else 2 * in_channels
  nodes target
  input x: node[width]
  input x_dst: target[width] = x
  input pos_edge_index: node -> target
  input neg_edge_index: node -> target
  param lin_pos_l = PygLinear(width, out_channels, bias = false)
  param lin_pos_r = PygLinear(in_channels, out_channels, bias)
  param lin_neg_l = PygLinear(width, out_channels, bias = false)
  param lin_neg_r = PygLinear(in_channels, out_channels, bias)

  aggregate pos over pos_edge_index = mean(x[src])
  aggregate neg over neg_edge_index = mean(x[src])
  let d = in_channels
  if not first_aggr {
    update pos, neg = concat([pos[:d], neg[d:]]), concat([pos[d:], neg[:d]])
  }
  output out = concat([lin_pos_l(pos) + lin_pos_r(x_dst[:d]), lin_neg_l(neg) + lin_neg_r(x_dst[-d:])])
}

# Mo, Xing and Lv, "Heterogeneous Edge-Enhanced Graph Attention Network For Multi-Agent Trajectory Prediction" (2021)
#   x'_i = z_i + sum_j α_ij W [z_j, e],  α_ij = softmax_j leaky_relu(a . [z_i, z_j, table_r, e]),  z = x W_type + b_type
layer HEATConv(
  in_channels, out_channels, num_node_types, num_edge_types, edge_type_emb_dim, edge_dim, edge_attr_emb_dim, heads = 1,
  concat = true, negative_slope = 0.2, dropout = 0.0, root_weight = true, bias = true,
) {
  input x: node[in_channels]
  input node_type: node int
  input edge_type: edge int
  input edge_attr: edge[edge_dim]
  param W: [num_node_types, in_channels, out_channels] = fan_in(in_channels) as "hetero_lin.weight"
  if bias { param b: [num_node_types, out_channels] = fan_in(in_channels) as "hetero_lin.bias" }
  param edge_type_emb = Embedding(num_edge_types, edge_type_emb_dim)
  param edge_attr_emb = PygLinear(edge_dim, edge_attr_emb_dim, bias = false)
  param att = PygLinear(2 * out_channels + edge_type_emb_dim + edge_attr_emb_dim, heads, bias = false)
  param lin = PygLinear(out_channels + edge_attr_emb_dim, out_channels, bias)

  update z = x @ W[node_type] + (b[node_type] if bias else 0)
  message r, e = [leaky_relu(y, negative_slope) for y in [edge_type_emb(edge_type), edge_attr_emb(edge_attr)]]
  message alpha = dropout(softmax(leaky_relu(att(concat([z[dst], z[src], r, e])), negative_slope)), dropout)
  aggregate h = sum(alpha[:, None] * lin(concat([z[src], e]))[None])
  output out = merge_heads(h + z[None] if root_weight else h, concat)
}
