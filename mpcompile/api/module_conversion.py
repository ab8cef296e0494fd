"""Converts PyTorch and PyG modules to instances of the standard library's layers."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from mpcompile.elaborate import Instance, Module, read_module
from mpcompile.elaborate.modules import load_prelude

FUNCTION_CLASSES: dict[str, type[nn.Module]] = {
    "identity": nn.Identity,
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "softplus": nn.Softplus,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
}
"""Maps a function's name to the module class that represents it in a list of submodules."""

Converter = Callable[[Any, dict[str, Any]], Instance | str | None]
"""Takes a module and its children's descriptions. It returns None if the module's settings have no equivalent."""

_read_library: Callable[[str], Module] = cache(read_module)


def _create_instance(name: str, *args: Any, **kwargs: Any) -> Instance:
    """Returns an instance of the layer `name` from the prelude or from `std.nn`."""
    return Instance(
        load_prelude() if name in load_prelude().declarations else _read_library("std.nn"), name, args, kwargs
    )


def _has_bias(module: Any, name: str = "bias") -> bool:
    """Returns whether `module` has the tensor `name`, without running a parametrization of that tensor."""
    return module._parameters.get(name, True) is not None


def _convert_linear(module: Any, children: dict[str, Any]) -> Instance:
    if (weight := module._parameters.get("weight")) is not None:
        return _create_instance("Linear", *weight.shape[::-1], _has_bias(module))
    sizes = (
        (module.in_features, module.out_features)
        if isinstance(module, nn.Linear)
        else (module.in_channels, module.out_channels)
    )
    return _create_instance("Linear", *sizes, _has_bias(module))


def _convert_embedding(module: Any, children: dict[str, Any]) -> Instance | None:
    if module.padding_idx is not None or module.max_norm is not None or module.scale_grad_by_freq or module.sparse:
        return None
    weight = module._parameters.get("weight")
    return _create_instance(
        "Embedding", *((module.num_embeddings, module.embedding_dim) if weight is None else weight.shape)
    )


def _convert_batch_norm(module: Any, children: dict[str, Any]) -> Instance:
    return _create_instance(
        "BatchNorm",
        module.num_features,
        module.eps,
        module.momentum,
        _has_bias(module, "weight"),
        module.track_running_stats,
    )


def _convert_pyg_batch_norm(module: Any, children: dict[str, Any]) -> Instance | None:
    if module.allow_single_element:
        return None
    return Instance(_read_library("std.norm"), "BatchNorm", (module.in_channels,), {}, children)


def _convert_mlp(module: Any, children: dict[str, Any]) -> Instance:
    settings = {
        "dropout": list(module.dropout),
        "act_first": module.act_first,
        "plain_last": module.plain_last,
        "norm": None,
    }
    settings |= {"act": children.get("act", module.act), "bias": [_has_bias(lin) for lin in module.lins]}
    return Instance(_read_library("std.nn"), "MLP", (list(module.channel_list),), settings, children)


_CONVERTERS: dict[str, Converter] = {
    **{f"torch.{x.__name__}": lambda module, _, name=name: name for name, x in FUNCTION_CLASSES.items()},
    "torch.Sequential": lambda module, children: _create_instance("Sequential", list(children.values())),
    "torch.Linear": _convert_linear,
    "torch.Embedding": _convert_embedding,
    "torch.BatchNorm1d": _convert_batch_norm,
    "torch.LayerNorm": lambda module, _: _create_instance(
        "LayerNorm", module.normalized_shape, module.eps, _has_bias(module, "weight"), _has_bias(module)
    ),
    "torch.GRUCell": lambda module, _: _create_instance(
        "GRUCell", module.input_size, module.hidden_size, _has_bias(module, "bias_ih")
    ),
    "torch.LSTMCell": lambda module, _: _create_instance(
        "LSTMCell", module.input_size, module.hidden_size, _has_bias(module, "bias_ih")
    ),
    "torch.Dropout": lambda module, _: _create_instance("Dropout", module.p),
    "torch.GELU": lambda module, _: "gelu" if module.approximate == "none" else None,
    "torch.Softplus": lambda module, _: "softplus" if (module.beta, module.threshold) == (1, 20) else None,
    "torch.LeakyReLU": lambda module, _: _create_instance("LeakyReLU", module.negative_slope),
    "torch.ELU": lambda module, _: _create_instance("ELU", module.alpha),
    "torch.PReLU": lambda module, _: _create_instance("PReLU", module.num_parameters, module.init),
    "torch_geometric.Linear": _convert_linear,
    "torch_geometric.BatchNorm": _convert_pyg_batch_norm,
    "torch_geometric.MLP": _convert_mlp,
}
"""The converters, keyed by top-level package and class name."""


def overrides_computation(module_class: type) -> bool:
    """Returns whether `module_class` itself defines a method that decides the result of a call."""
    return not {"forward", "__call__", "_call_impl", "__iter__"}.isdisjoint(vars(module_class))


def find_converter(module_class: type) -> Converter | None:
    """Returns the converter of `module_class`, or of the base class whose computation it inherits unchanged."""
    for base in module_class.__mro__:
        if converter := _CONVERTERS.get(f"{base.__module__.partition('.')[0]}.{base.__name__}"):
            return converter
        if overrides_computation(base):
            break
    return None
