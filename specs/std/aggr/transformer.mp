# Aggregations by attention. A value `[k, channels]` is a fixed number of rows, such as learned seeds.

from std.nn import InitializedLinear

# Lee et al., "Set Transformer: A Framework for Attention-based Permutation-Invariant Neural Networks" (2019)
#   decoders(PMA(encoders(x)))
# The encoders attend over a graph's `pairs`, so with any of them it is a readout only.
aggregator SetTransformerAggregation(
  channels, num_seed_points = 1, num_encoder_blocks = 1, num_decoder_blocks = 1, heads = 1, concat = true,
  layer_norm = false, dropout = 0.0,
) {
  input x: any[channels]
  for i in range(num_encoder_blocks) {
    param encoder = Block(AmongNodes(channels, heads, dropout), layer_norm) as "encoders.{i}.mab"
    let x = encoder(x)
  }
  param pma = PMA(channels, num_seed_points, heads, layer_norm, dropout)
  let z = pma(x)
  for i in range(num_decoder_blocks) {
    param decoder = Block(AmongRows(channels, heads, dropout), layer_norm) as "decoders.{i}.mab"
    let z = decoder(z)
  }
  output out = even_if_empty(flatten(z) if concat else mean(z, axis = 0))
}

# Baek, Kang and Hwang, "Accurate Learning of Graph Representations with Graph Multiset Pooling" (2021)
#   PMA_1(encoders(PMA_k(x)))
aggregator GraphMultisetTransformer(channels, k, num_encoder_blocks = 1, heads = 1, layer_norm = false, dropout = 0.0) {
  input x: any[channels]
  param pma1 = PMA(channels, k, heads, layer_norm, dropout)
  let z = pma1(x)
  for i in range(num_encoder_blocks) {
    param encoder = Block(AmongRows(channels, heads, dropout), layer_norm) as "encoders.{i}.mab"
    let z = encoder(z)
  }
  param lin = Linear(channels, channels) as "pma2.lin"
  param seed: [1, 1, channels] = seeds(1, channels) as "pma2.seed"
  param pma2 = Block(AmongRows(channels, heads, dropout), layer_norm) as "pma2.mab"
  output out = even_if_empty(pma2(seed[0], relu(lin(z)))[0])
}

fn seeds(k, channels) = uniform(-sqrt(6 / (k * channels + channels)), sqrt(6 / (k * channels + channels)))

# Pooling by multihead attention: k learned seeds attend to the set.
aggregator PMA(channels, k, heads, layer_norm, p) {
  input x: any[channels]
  param seed: [1, k, channels] = seeds(k, channels)
  param lin = Linear(channels, channels)
  param weights = Projections(channels, heads) as "mab.attn"
  param out_proj = output_projection(channels) as "mab.attn.out_proj"
  param finish = Residuals(channels, layer_norm) as "mab"

  let query, key, value = weights(seed[0], relu(lin(x)))
  @allow("softmax-cancels")
  let α = dropout(softmax(dot(query, key[None])), p)
  output z = even_if_empty(finish(seed[0], out_proj(merge(sum(α[:, :, None] * value[None])))))
}

# The Set Transformer's block round an attention, in which x attends to y.
layer Block(attn, layer_norm) {
  input x: any[..., channels]
  input y: any[..., channels] = none
  param finish = Residuals(channels, layer_norm) as ""
  output z = finish(x, attn(x, y))
}

# h = LN(x + attended),  LN(h + relu(W h + b))
layer Residuals(channels, layer_norm) {
  input x: any[..., channels]
  input attended: any[..., channels]
  param lin = Linear(channels, channels)
  param layer_norm1 = LayerNorm(channels) if layer_norm else identity
  param layer_norm2 = LayerNorm(channels) if layer_norm else identity

  let h = layer_norm1(x + attended)
  output z = layer_norm2(h + relu(lin(h)))
}

# torch.nn.MultiheadAttention among the nodes of each graph.
layer AmongNodes(channels, heads, p) {
  input x: node[channels]
  param weights = Projections(channels, heads) as ""
  param out_proj = output_projection(channels)

  let query, key, value = weights(x)
  @allow("softmax-cancels", "blind-attention")
  message α over pairs = dropout(softmax(dot(query[dst], key[src])), p)
  aggregate z = out_proj(merge(sum(α[:, None] * value[src])))
  output z
}

# torch.nn.MultiheadAttention from the rows of x to those of y.
layer AmongRows(channels, heads, dropout = 0.0) {
  input x: any[queries, channels]
  input y: any[keys, channels] = x
  param weights = Projections(channels, heads) as ""
  param out_proj = output_projection(channels)

  let query, key, value = weights(x, y)
  let α = dropout(softmax(dot(query[:, None], key[None]), axis = 1), dropout)
  output z = out_proj(merge(sum(α[..., None] * value[None], axis = 1)))
}

# Scaled queries from x, and keys and values from y, each as `[..., heads, width]`.
layer Projections(channels, heads) {
  require channels % heads == 0, "`heads` must divide the number of channels"
  input x: any[..., channels]
  input y: any[..., channels] = x
  param in_proj_weight: [3 * channels, channels] = glorot
  param in_proj_bias: [3 * channels] = 0

  let parts = zip([x, y, y], split(in_proj_weight, 3, axis = 0), split(in_proj_bias, 3))
  let query, key, value = [reshape(z @ transpose(W) + b, [*shape(z)[:-1], heads, -1]) for z, W, b in parts]
  output query = query / sqrt(channels // heads)
  output key
  output value
}

fn output_projection(channels) {
  return InitializedLinear(channels, channels, weight_init = uniform(-1 / sqrt(channels), 1 / sqrt(channels)))
}

# The heads side by side.
fn merge(x) = reshape(x, [*shape(x)[:-2], shape(x)[-2] * shape(x)[-1]])
