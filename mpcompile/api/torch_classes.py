"""Maps the standard library's layers to the PyTorch and PyG classes that their modules are instances of."""

import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

from torch import nn

from mpcompile.elaborate import Module
from mpcompile.elaborate.descriptions import Inherited, is_inherited
from mpcompile.elaborate.sources import get_library_name


class PygLinear(nn.Module):
    """Becomes a subclass of PyG's `Linear` once PyG is imported."""

    __repr__ = nn.Module.__repr__
    _load_from_state_dict = nn.Module._load_from_state_dict
    _save_to_state_dict = nn.Module._save_to_state_dict


class _DefaultAttribute:
    """A class attribute that does not hide a submodule, parameter or buffer of the same name."""

    def __init__(self, name: str, default: Any) -> None:
        self.name, self.default = name, default

    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        for table in () if module is None else (module._modules, module._parameters, module._buffers):
            if self.name in table:
                return table[self.name]
        return self.default.__get__(module, owner) if callable(self.default) else self.default


class MessagePassingLayer(nn.Module):
    """Becomes a subclass of PyG's `MessagePassing` once PyG is imported, so that PyG's tools treat it as one."""

    __repr__ = nn.Module.__repr__
    flow = _DefaultAttribute("flow", "source_to_target")

    @property
    def explain(self) -> bool | None:
        return self.__dict__.get("_explain")

    @explain.setter
    def explain(self, enabled: bool | None) -> None:
        if enabled:
            raise NotImplementedError(
                f"PyG's explainers cannot apply an edge mask inside the compiled layer {self._get_name()}; "
                "explain the PyG layer with the same `state_dict`, or differentiate by an edge weight"
            )
        self.__dict__["_explain"] = enabled

    def _reject_hook(self, hook: Any) -> None:
        raise NotImplementedError(
            f"the compiled layer {self._get_name()} has no message or propagation hooks; "
            "`with_outputs` returns any value inside it"
        )

    register_propagate_forward_pre_hook = register_propagate_forward_hook = _reject_hook
    register_message_forward_pre_hook = register_message_forward_hook = _reject_hook
    register_aggregate_forward_pre_hook = register_aggregate_forward_hook = _reject_hook
    register_edge_update_forward_pre_hook = register_edge_update_forward_hook = _reject_hook
    register_message_and_aggregate_forward_pre_hook = register_message_and_aggregate_forward_hook = _reject_hook


def link_pyg_classes() -> None:
    """Sets the PyG base classes of `PygLinear` and `MessagePassingLayer`, if PyG has been imported.

    PyG is optional and slow to import, so this function never imports it.
    """
    pyg = sys.modules.get("torch_geometric.nn")
    if MessagePassingLayer.__base__ is nn.Module and pyg and hasattr(pyg, "Linear") and hasattr(pyg, "MessagePassing"):
        PygLinear.__bases__, MessagePassingLayer.__bases__ = (pyg.Linear,), (pyg.MessagePassing,)
        for name in ("propagate", "message", "aggregate", "update", "edge_update", "edge_updater"):
            setattr(MessagePassingLayer, name, _DefaultAttribute(name, getattr(pyg.MessagePassing, name)))


_TORCH_LAYERS: dict[tuple[str | None, str], type[nn.Module]] = {
    **{("std.prelude", x.__name__): x for x in (nn.Linear, nn.Embedding, nn.LayerNorm, nn.GRUCell, nn.LSTMCell)},
    **{("std.nn", x.__name__): x for x in (nn.Dropout, nn.LeakyReLU, nn.ELU, nn.PReLU)},
    ("std.prelude", "BatchNorm"): nn.BatchNorm1d,
}
"""Maps library layers to PyTorch classes with the same computation and the same hyperparameter names."""
_OTHER_BASES: dict[tuple[str | None, str], type[nn.Module]] = {
    ("std.nn", "Sequential"): nn.Sequential,
    ("std.prelude", "PygLinear"): PygLinear,
    ("std.conv.common", "GlorotLinear"): PygLinear,
    ("std.conv.general", "LinearWeights"): PygLinear,
    ("std.nn", "InitializedLinear"): nn.Linear,
}
_DERIVED_ATTRIBUTES: dict[tuple[str | None, str], str] = {
    ("std.conv.spectral", "GCN2Conv"): "beta",
    ("std.conv.general", "GeneralConv"): "normalize_l2",
}
"""Attributes that PyG's layers read in `forward`, but that are not arguments of their constructors."""
PYG_ONLY_ATTRIBUTES = frozenset(
    {
        *("aggr_module", "message", "aggregate", "update", "propagate", "edge_update", "message_and_aggregate"),
        *("bias", "heads", "num_heads", "dropout", "add_zero_attn", "batch_first", "bidirectional", "proj_size"),
        *("min_value", "max_value", "var_aggr", "is_sorted", "num_types"),
    }
)
"""Attributes that change the result of some PyG layer, and that its equivalent in the library may lack."""
_LIBRARY_ONLY_HYPERPARAMETERS = ("suffix", "allow_single_element")


def _get_library_name(module: Module) -> str | None:
    if "library_name" not in vars(module):
        vars(module)["library_name"] = get_library_name(module.source)
    return vars(module)["library_name"]


def is_library_module(module: Module) -> bool:
    """Returns whether the `.mp` module `module` belongs to the standard library."""
    return _get_library_name(module) is not None


def get_base_class(module: Module, name: str, arguments: Mapping[str, Any]) -> type[nn.Module] | None:
    """Returns the PyTorch or PyG class that the declaration `name` is an instance of, if any."""
    key = _get_library_name(module), name
    return None if arguments.get("suffix") else _TORCH_LAYERS.get(key) or _OTHER_BASES.get(key)


def get_fixed_attributes(module: Module, name: str) -> dict[str, Any]:
    """Returns the attributes whose assignment would change PyG's layer `name`, and so must be an error here."""
    library_name = _get_library_name(module)
    fixed: dict[str, Any] = {"flow": "source_to_target"} if library_name and library_name.startswith("std.conv") else {}
    if derived := _DERIVED_ATTRIBUTES.get((library_name, name)):
        fixed[derived] = Inherited("a derived value")
    return fixed


def is_torch_layer(module: Module, name: str, arguments: Mapping[str, Any]) -> bool:
    """Returns whether an instance of the PyTorch class itself can represent the layer `name` with `arguments`."""
    if (_get_library_name(module), name) not in _TORCH_LAYERS or any(map(arguments.get, _LIBRARY_ONLY_HYPERPARAMETERS)):
        return False
    return not any(x == -1 or is_inherited(x) for name, x in arguments.items() if name != "negative_slope")


@cache
def _create_uninitialized_class(torch_class: Any) -> type[nn.Module]:
    """Returns a subclass of `torch_class` whose `reset_parameters` does nothing."""
    return type(torch_class.__name__, (torch_class,), {"reset_parameters": lambda self: None})


def create_template(torch_class: Any, arguments: Mapping[str, Any]) -> nn.Module:
    """Returns a module with the attributes that `torch_class` derives from `arguments`, and no initialised weights."""
    kwargs = {name: x for name, x in arguments.items() if name not in _LIBRARY_ONLY_HYPERPARAMETERS}
    has_weights = hasattr(torch_class, "reset_parameters")
    return _create_uninitialized_class(torch_class)(**kwargs, **({"device": "meta"} if has_weights else {}))
