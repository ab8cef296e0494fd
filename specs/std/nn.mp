# Networks to pass to the layers of std.conv, with the state_dict keys of torch.nn and of PyG's `MLP`.

from std.norm import BatchNorm, DiffGroupNorm, GraphNorm, InstanceNorm, LayerNorm as GraphLayerNorm
from std.prelude import BatchNorm as BatchNorm1d, LayerNorm, Linear

# torch.nn.Sequential. A function in the list takes a number too, so `[Linear(8, 8), relu, Linear(8, 1)]` has the keys
# `0.weight` and `2.weight`.
layer Sequential(modules) {
  require is_list(modules), "`Sequential` takes one list of layers and functions"
  input x: any[...]
  param steps = modules as ""
  for step in steps {
    let x = step(x)
  }
  output y = x
}

# A torch.nn.Linear with other initial values.
layer InitializedLinear(in_features, out_features, bias = true, weight_init = glorot, bias_init = 0) {
  input x: any[..., in_features]
  param weight: [out_features, in_features] = weight_init
  let y = x @ transpose(weight)
  if bias {
    param bias: [out_features] = bias_init
    let y = y + bias
  }
  output y
}

layer Dropout(p = 0.5) {
  input x: any[...]
  output y = dropout(x, p)
}

layer LeakyReLU(negative_slope = 0.01) {
  input x: any[...]
  output y = leaky_relu(x, negative_slope)
}

layer ELU(alpha = 1.0) {
  input x: any[...]
  output y = elu(x, alpha)
}

layer PReLU(num_parameters = 1, init = 0.25) {
  input x: any[...]
  param weight: [num_parameters] = init
  output y = where(x > 0, x, weight * x)
}

# torch_geometric.nn.MLP: each hidden layer is dropout(act(norm(W x + b))).
layer MLP(
  channel_list = none, in_channels = none, hidden_channels = none, out_channels = none, num_layers = none,
  dropout = 0.0, act = "relu", act_first = false, act_kwargs = none, norm = "batch_norm", norm_kwargs = none,
  plain_last = true, bias = true,
) {
  require is_list(channel_list) or none not in [in_channels, out_channels, num_layers], "`MLP` needs its sizes"
  let sizes = channel_list or [in_channels, *[hidden_channels] * (num_layers - 1), out_channels]
  let d, n = sizes[0], len(sizes) - 1
  let hidden = n - 1 if plain_last else n
  let rates = dropout if is_list(dropout) else [dropout] * hidden + [0]
  input x: any[d]
  param act = activation(act, act_kwargs)
  param lins = [PygLinear(sizes[i], sizes[i + 1], bias[i] if is_list(bias) else bias) for i in range(n)]
  param norms = [normalization(norm, sizes[i + 1], norm_kwargs) for i in range(hidden)]

  for i, lin in enumerate(lins) {
    let x = lin(x)
    if i < hidden {
      let x = norms[i](act(x)) if act_first else act(norms[i](x))
    }
    let x = Dropout(rates[i])(x)
  }
  output y = x
}

# The values that a list of [name, value] pairs, or a Python dict, gives to the names in `defaults`.
fn options(given, defaults) {
  let names = [name for name, default in defaults]
  for name, value in given or [] {
    require name in names, "the option `{name}` is not supported; those that are: {names}"
  }
  return [([value for key, value in given or [] if key == name] + [default])[0] for name, default in defaults]
}

# What PyG's `act` and `act_kwargs` stand for.
fn activation(act, act_kwargs = none) {
  for names, kind, defaults in [
    [["leaky_relu", "leakyrelu", "LeakyReLU"], LeakyReLU, [["negative_slope", 0.01]]],
    [["elu", "ELU"], ELU, [["alpha", 1.0]]],
    [["prelu", "PReLU"], PReLU, [["num_parameters", 1], ["init", 0.25]]],
  ] {
    if act in names and (act_kwargs or kind == PReLU or act != names[0]) {
      return kind(*options(act_kwargs, defaults))
    }
  }
  let unused = options(act_kwargs, [["inplace", false]])
  let spellings = [[none, identity], ["ReLU", relu], ["GELU", gelu], ["Tanh", tanh], ["SiLU", silu], ["swish", silu]]
  return ([f for name, f in spellings if act == name] + [act])[0]
}

# What PyG's `norm` and `norm_kwargs` stand for.
fn normalization(norm, channels, norm_kwargs = none) {
  for names, kind in [
    [["batch_norm", "batchnorm", "batch", "BatchNorm"], BatchNorm],
    [["layer_norm", "layernorm", "layer", "LayerNorm"], GraphLayerNorm],
    [["graph_norm", "graphnorm", "graph", "GraphNorm"], GraphNorm],
    [["instance_norm", "instancenorm", "instance", "InstanceNorm"], InstanceNorm],
    [["diff_group_norm", "DiffGroupNorm"], DiffGroupNorm],
  ] {
    if norm in names {
      return kind(channels, **norm_kwargs or [])
    }
  }
  require norm == none, "`norm` is none, batch_norm, layer_norm, graph_norm, instance_norm or diff_group_norm"
  return identity
}
