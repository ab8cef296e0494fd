"""Stores a program's parameters in a tree of modules, so that `model.conv1.lin.weight` works."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mpcompile.api.torch_classes import PYG_ONLY_ATTRIBUTES, is_library_module
from mpcompile.ir import Init, Parameter
from mpcompile.runtime.input_conversion import INTEGER_TYPES


@torch.no_grad()
def _initialize_tensor(x: Tensor, init: Init) -> Tensor:
    """Fills `x` in place according to `init`, and returns it."""
    if init.kind == "normal":
        return x.normal_(0, *init.numbers)
    if init.kind == "uniform":
        return x.uniform_(*init.numbers)
    numbers = torch.tensor(init.numbers, dtype=torch.float64 if x.is_floating_point() else x.dtype, device="cpu")
    return x.copy_(numbers.reshape(x.shape if len(numbers) > 1 else ()))


class Scope(nn.Module):
    """A module that holds the parameters and buffers whose keys share a prefix.

    `scope[name]` also returns a member whose name is a number, or one that `nn.Module` uses itself, such as `type`.
    Pickles store the paths of this class and its subclasses, and the attribute name `_initial_values`, so these must
    not change.
    """

    _initial_values: dict[str, Init]

    def __init__(self) -> None:
        super().__init__()
        self.__dict__["_initial_values"] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            "this submodule only holds weights or other submodules, and cannot be called; "
            "`with_outputs` returns any value inside a model"
        )

    def _get_parent_module(self, key: str) -> tuple[Any, str]:
        """Returns the module that holds the dotted `key`, creating missing scopes, and the last component of `key`."""
        *path, name = key.split(".")
        scope: Any = self
        for part in path:
            if part not in scope._modules:
                scope._modules[part] = Scope()
            scope = scope._modules[part]
        return scope, name

    def _declare_parameter(self, parameter: Parameter) -> None:
        """Allocates and initialises `parameter`, and registers it under its key as a parameter or a buffer."""
        scope, name = self._get_parent_module(parameter.key)
        value = parameter.value
        x = _initialize_tensor(torch.empty(value.shape, dtype=INTEGER_TYPES.get(value.dtype)), parameter.init)
        scope._initial_values[name] = parameter.init
        if parameter.trainable:
            scope._parameters[name] = nn.Parameter(x)
        else:
            scope._buffers[name] = x

    def reset_parameters(self) -> None:
        """Reinitialises every parameter and buffer."""
        for scope in self.modules():
            if not isinstance(scope, Scope) and hasattr(scope, "reset_parameters"):
                cast(Any, scope).reset_parameters()
            for name in scope.__dict__.get("_initial_values", ()):
                Scope._reset_tensor(cast(Scope, scope), name)

    def _reset_tensor(self, name: str) -> None:
        if (x := get_tensor(self, name)) is not None and not is_lazy(x):
            _initialize_tensor(x, self.__dict__["_initial_values"][name])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Adds this module's tensors to `destination`. Lazy tensors cannot be detached, so they are added as is."""
        tensors: dict[str, Tensor] = {}
        super()._save_to_state_dict(tensors, prefix, True)
        destination.update({key: x if keep_vars or is_lazy(x) else x.detach() for key, x in tensors.items()})

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            items: list[Any] = list(self._modules.values())[key]
            return nn.Sequential(*items) if isinstance(self, nn.Sequential) else nn.ModuleList(items)
        name = str(key + len(self._modules) if isinstance(key, int) and key < 0 else key)
        for members in (self._modules, self._parameters, self._buffers):
            if name in members:
                return members[name]
        raise (IndexError if isinstance(key, int) else KeyError)(key)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training" and isinstance(value, bool):
            self.__dict__[name] = value
        elif value is None and name in self.__dict__.get("_initial_values", ()) and not self._has_flag(name):
            raise TypeError(
                f"`{name}` is compiled into the model; change the spec or a hyperparameter to do without it"
            )
        elif name in PYG_ONLY_ATTRIBUTES and not self._accepts_pyg_attribute(name):
            raise AttributeError(
                f"the compiled {self._get_name()} does not read `{name}`, so assigning it would have no effect; "
                "construct the layer with other arguments, or change its spec"
            )
        else:
            super().__setattr__(name, value)

    def _accepts_pyg_attribute(self, name: str) -> bool:
        """Returns whether the layer reads `name`, or is user-defined, so that `name` has no meaning from PyG."""
        if name in (*self.__dict__, *self._modules, *self._parameters, *self._buffers, *self._initial_values):
            return True
        if not (definition := self.__dict__.get("_definition")):
            return False
        instance = definition.instance
        is_declared = name in definition.hyperparameters or name in instance.declaration.param_keys
        return is_declared or not is_library_module(instance.module)

    def _has_flag(self, name: str) -> bool:
        """Returns whether a boolean hyperparameter has the name of the tensor `name`, as `bias` does."""
        definition = self.__dict__.get("_definition")
        return bool(definition and isinstance(definition.hyperparameters.get(name), bool))

    def extra_repr(self) -> str:
        tensors = {**self._parameters, **self._buffers}
        return ", ".join(
            f"{name}: {'lazy' if is_lazy(x) else list(x.shape)}" for name, x in tensors.items() if x is not None
        )


class ScopeList(Scope, nn.ModuleList):
    """The submodules that a list or a loop of a spec declares."""

    extra_repr = nn.Module.extra_repr
    __repr__ = nn.Module.__repr__


class Placeholder(Scope):
    """An item of a list of submodules that has no module class: a spec's function, a constant or a shared layer."""

    def __init__(self, description: str) -> None:
        super().__init__()
        self.__dict__["description"] = description

    def extra_repr(self) -> str:
        return str(self.description)


def get_tensor(scope: Any, name: str) -> Any:
    """Returns the parameter or buffer `name` of `scope`, or the tensor that its parametrization computes."""
    if name in scope._parameters:
        return scope._parameters[name]
    return scope._buffers[name] if name in scope._buffers else getattr(scope, name)


class StateReader:
    """A stub for the objects in pickles of release 0.1.0, which `Model.__setstate__` discards.

    Those pickles store this class's path, so it must not change.
    """
