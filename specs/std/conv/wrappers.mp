# Layers that are built around another message-passing layer.

from std.conv.common import Bias, fan_in, split_heads
from std.conv.spectral import GCNConv
from std.nn import Dropout, InitializedLinear, Sequential, activation, normalization, options

# Rampášek et al., "Recipe for a General, Powerful, Scalable Graph Transformer" (2022)
#   h = norm1(x + conv(x)) + norm2(x + attention(x)),  x' = norm3(h + mlp(h))
layer GPSConv(
  channels, conv, heads = 1, dropout = 0.0, act = "relu", act_kwargs = none, norm = "batch_norm", norm_kwargs = none,
  attn_type = "multihead", attn_kwargs = none,
) {
  require attn_type in ["multihead", "performer"]
  input x: node[channels]
  input edges: node -> node
  input batch: node -> graph
  param attn = (MultiheadAttention if attn_type == "multihead" else Performer)(channels, heads, attn_kwargs)
  let hidden = 2 * channels
  param mlp = Sequential([
    Linear(channels, hidden), activation(act, act_kwargs), Dropout(dropout), Linear(hidden, channels), Dropout(dropout),
  ])
  @allow("unused-parameter")
  param norm1 = normalization(norm, channels, norm_kwargs)
  param norm2 = normalization(norm, channels, norm_kwargs)
  param norm3 = normalization(norm, channels, norm_kwargs)

  update h = norm2(x + dropout(attn(x), dropout))
  if conv != none {
    update h = norm1(x + dropout(conv(x, ...), dropout)) + h
  }
  output out = norm3(h + mlp(h))
}

# Vaswani et al., "Attention Is All You Need" (2017), within each graph, with the keys of torch.nn.MultiheadAttention.
layer MultiheadAttention(channels, heads, attn_kwargs) {
  require channels % heads == 0
  let p, bias = options(attn_kwargs, [["dropout", 0.0], ["bias", true]])
  input x: node[channels]
  param in_proj_weight: [3 * channels, channels] = glorot
  if bias {
    param in_proj_bias: [3 * channels] = 0
  }
  param out_proj = InitializedLinear(channels, channels, bias, fan_in(channels))

  let q, k, v = [split_heads(z, heads) for z in split(x @ transpose(in_proj_weight) + (in_proj_bias if bias else 0), 3)]
  @allow("softmax-cancels", "blind-attention")
  message alpha over pairs = softmax(dot(q[dst], k[src]) / sqrt(channels // heads))
  aggregate h = flatten(sum(dropout(alpha, p)[:, None] * v[src]))
  output y = out_proj(h)
}

# Choromanski et al., "Rethinking Attention with Performers" (2021), within each graph
#   y_i = φ(q_i) sum_j φ(k_j) v_j^T / φ(q_i) . sum_j φ(k_j),  φ(z) = relu(P z) + 0.001
layer Performer(channels, heads, attn_kwargs) {
  let defaults = [["head_channels", 64], ["qkv_bias", false], ["attn_out_bias", true], ["dropout", 0.0]]
  let d, qkv_bias, out_bias, p = options(attn_kwargs, defaults)
  let d = channels // heads if d == none else d
  input x: node[channels]
  buffer projection: [int(d * log(d)), d] = normal(1 / sqrt(d)) as "fast_attn.projection_matrix"
  param q = Linear(channels, heads * d, qkv_bias)
  param k = Linear(channels, heads * d, qkv_bias)
  param v = Linear(channels, heads * d, qkv_bias)
  param attn_out = Linear(heads * d, channels, out_bias)

  let φq, φk = [relu(split_heads(lin(x), heads) @ transpose(projection)) + 0.001 for lin in [q, k]]
  readout keys, values = sum(φk), sum(φk[:, :, None] * split_heads(v(x), heads)[:, None])
  output y = dropout(attn_out(flatten((φq[:, None] @ values)[:, 0] / dot(φq, keys)[:, None])), p)
}

# Gravina, Bacciu and Gallicchio, "Anti-Symmetric DGN: a stable architecture for Deep Graph Networks" (2023)
#   x <- x + ε act((W - W^T - γ I) x + phi(x) + b),  num_iters times
layer AntiSymmetricConv(
  in_channels, phi = none, num_iters = 1, epsilon = 0.1, gamma = 0.1, act = "tanh", act_kwargs = none, bias = true,
) {
  input x: node[in_channels]
  param phi = GCNConv(in_channels, in_channels, bias = false) if phi == none else phi
  param act = activation(act, act_kwargs)
  param W: [in_channels, in_channels] = fan_in(in_channels)
  buffer eye: [in_channels, in_channels] = eye(in_channels)
  param add_bias = Bias(in_channels, bias) as ""

  for t in range(num_iters) {
    update x = x + epsilon * act(add_bias((W - transpose(W) - gamma * eye) @ x + phi(x, ...)))
  }
  output out = x
}

# Rossi et al., "Edge Directionality Improves Learning on Heterophilic Graphs" (2023)
#   x' = (1 - α) conv_in(x, A) + α conv_out(x, A^T) + W x + b,  where the two copies of `conv` leave out the node itself
layer DirGNNConv(conv, alpha = 0.5, root_weight = true) {
  input x: node[channels]
  @allow("unused-parameter")
  param conv_in = copy(conv, add_self_loops = false, root_weight = false)
  @allow("unused-parameter")
  param conv_out = copy(conv, add_self_loops = false, root_weight = false)

  update h = (1 - alpha) * conv_in(x) + alpha * conv_out(x, edges = reverse(edges))
  param lin = Linear(channels, shape(h)[0]) if root_weight else none
  output out = h + lin(x) if root_weight else h
}
