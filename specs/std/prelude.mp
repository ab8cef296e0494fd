# What every spec sees without an import.
# Layers have the parameter names, layouts and initial values of their namesakes in torch.nn.

fn identity(x) = x
fn square(x) = x * x
fn rsqrt(x) = 1 / sqrt(x)
fn ceil(x) = -floor(-x)
fn sign(x) = float(x > 0) - float(x < 0)
fn log_softmax(x, axis) = x - logsumexp(x, axis = axis, keepdims = true)

fn norm(x, p = 2, axis = -1, keepdims = false) {
  if p == 2 {
    return sqrt(sum(x * x, axis = axis, keepdims = keepdims))
  }
  if p == inf {
    return max(abs(x), axis = axis, keepdims = keepdims)
  }
  require p > 0, "`norm` needs a positive `p`"
  return sum(abs(x) ** p, axis = axis, keepdims = keepdims) ** (1 / p)
}

fn normalize(x, p = 2, axis = -1, eps = 1e-12) = x / maximum(norm(x, p, axis, keepdims = true), eps)

fn cross(a, b) {
  require shape(a)[-1:] == [3] and shape(b)[-1:] == [3], "`cross` needs last axes of size 3"
  return take(a, [1, 2, 0]) * take(b, [2, 0, 1]) - take(a, [2, 0, 1]) * take(b, [1, 2, 0])
}

# y = W x + b
layer Linear(in_features, out_features, bias = true) {
  input x: any[..., in_features]
  let bound = 1 / sqrt(in_features) if in_features > 0 else 0
  param weight: [out_features, in_features] = uniform(-bound, bound)

  let y = x @ transpose(weight)
  if bias {
    param bias: [out_features] = uniform(-bound, bound)
    let y = y + bias
  }
  output y
}

# The same map as an instance of PyG's `Linear`, which is not a torch.nn.Linear.
layer PygLinear(in_channels, out_channels, bias = true) {
  input x: any[..., in_channels]
  param linear = Linear(in_channels, out_channels, bias) as ""
  output y = linear(x)
}

layer Embedding(num_embeddings, embedding_dim) {
  input index: any int[...]
  param weight: [num_embeddings, embedding_dim] = normal(1)
  output y = weight[index]
}

# Ba, Kiros and Hinton, "Layer Normalization" (2016): y = (x - mean) / sqrt(var + eps) * weight + bias, row by row.
layer LayerNorm(normalized_shape, eps = 1e-5, elementwise_affine = true, bias = true) {
  let sizes = normalized_shape if is_list(normalized_shape) else [normalized_shape]
  input x: any[..., *sizes]

  let axes = range(-len(sizes), 0)
  let centred = x - mean(x, axis = axes, keepdims = true)
  let y = centred / sqrt(mean(centred ** 2, axis = axes, keepdims = true) + eps)
  if elementwise_affine {
    param weight: [*sizes] = 1
    let y = y * weight
    if bias {
      param bias: [*sizes] = 0
      let y = y + bias
    }
  }
  output y
}

# Ioffe and Szegedy, "Batch Normalization" (2015): the same, by the batch in training and by running averages after.
# With `allow_single_element`, a batch of one row uses the running averages too.
layer BatchNorm(
  num_features, eps = 1e-5, momentum = 0.1, affine = true, track_running_stats = true, allow_single_element = false,
) {
  require track_running_stats, "without running statistics, graphs would affect each other in evaluation"
  input x: any[num_features]
  if affine {
    param weight: [num_features] = 1
    param bias: [num_features] = 0
  }
  buffer running_mean: [num_features] = 0
  buffer running_var: [num_features] = 1
  buffer num_batches_tracked: int = 0

  let y = batch_norm(x, running_mean, running_var, num_batches_tracked, momentum, eps, 2 if allow_single_element else 0)
  output y = y * weight + bias if affine else y
}

# Cho et al., "Learning Phrase Representations using RNN Encoder-Decoder" (2014): h' = (1 - z) n + z h
# `suffix = "_l0"` gives the keys of a one-layer torch.nn.GRU.
layer GRUCell(input_size, hidden_size, bias = true, suffix = "") {
  input x: any[..., input_size]
  input h: any[..., hidden_size] = zeros(hidden_size)
  let init = uniform(-1 / sqrt(hidden_size), 1 / sqrt(hidden_size))
  param weight_ih: [3 * hidden_size, input_size] = init as "weight_ih{suffix}"
  param weight_hh: [3 * hidden_size, hidden_size] = init as "weight_hh{suffix}"

  let from_x, from_h = x @ transpose(weight_ih), h @ transpose(weight_hh)
  if bias {
    param bias_ih: [3 * hidden_size] = init as "bias_ih{suffix}"
    param bias_hh: [3 * hidden_size] = init as "bias_hh{suffix}"
    let from_x, from_h = from_x + bias_ih, from_h + bias_hh
  }
  let x_r, x_z, x_n = split(from_x, 3)
  let h_r, h_z, h_n = split(from_h, 3)
  let z = sigmoid(x_z + h_z)
  let n = tanh(x_n + sigmoid(x_r + h_r) * h_n)
  output h = (1 - z) * n + z * h
}

# Hochreiter and Schmidhuber, "Long Short-Term Memory" (1997): c' = f c + i g, h' = o tanh(c')
# `suffix = "_l0"` gives the keys of a one-layer torch.nn.LSTM.
layer LSTMCell(input_size, hidden_size, bias = true, suffix = "") {
  input x: any[..., input_size]
  input h: any[..., hidden_size] = zeros(hidden_size)
  input c: any[..., hidden_size] = zeros(hidden_size)
  let init = uniform(-1 / sqrt(hidden_size), 1 / sqrt(hidden_size))
  param weight_ih: [4 * hidden_size, input_size] = init as "weight_ih{suffix}"
  param weight_hh: [4 * hidden_size, hidden_size] = init as "weight_hh{suffix}"

  let gates = x @ transpose(weight_ih) + h @ transpose(weight_hh)
  if bias {
    param bias_ih: [4 * hidden_size] = init as "bias_ih{suffix}"
    param bias_hh: [4 * hidden_size] = init as "bias_hh{suffix}"
    let gates = gates + (bias_ih + bias_hh)
  }
  let i, f, g, o = split(gates, 4)
  let c = sigmoid(f) * c + sigmoid(i) * tanh(g)
  output h = sigmoid(o) * tanh(c)
  output c
}

# Linear layers with `act` between them.
layer MLP(sizes, act = relu, bias = true) {
  require is_list(sizes) and len(sizes) >= 2, "`MLP` takes a list of at least two sizes, as in `MLP([16, 64, 1])`"
  let d = sizes[0]
  input x: any[..., d]

  for i, size in enumerate(sizes[1:]) {
    param lins = Linear(shape(x)[-1], size, bias)
    let x = lins(act(x) if i > 0 and act != none else x)
  }
  output y = x
}
