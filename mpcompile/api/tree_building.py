"""Converts the scopes that hold a program's parameters into the submodules that its outline lists."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from mpcompile.api.blueprint import Options
from mpcompile.api.definition import Definition
from mpcompile.api.module_conversion import FUNCTION_CLASSES
from mpcompile.api.state import Placeholder, Scope, ScopeList
from mpcompile.api.torch_classes import (
    MessagePassingLayer,
    create_template,
    get_base_class,
    get_fixed_attributes,
    is_torch_layer,
)
from mpcompile.elaborate import Instance
from mpcompile.elaborate.descriptions import Inherited, describe_layer, describe_object, is_inherited
from mpcompile.elaborate.modules import load_prelude
from mpcompile.elaborate.outline import SubmoduleOutline, join_key
from mpcompile.elaborate.static_values import Layer

_MAX_MUTABLE_LIST_LENGTH = 100
"""A longer list is exposed as a tuple, since each call compares mutable lists with their copies."""


def define_layer(outline: SubmoduleOutline, key: str, options: Options) -> Definition:
    """Returns the definition of the layer at `key`."""
    instance = describe_layer(outline.layers[key])
    hyperparameters = dict(instance.kwargs)
    bases = [base] if (base := get_base_class(instance.module, instance.name, hyperparameters)) else []
    if is_torch_layer(instance.module, instance.name, hyperparameters):
        attributes = _get_public_attributes(create_template(bases[0], hyperparameters))
        hyperparameters = {
            name: list(x) if isinstance(x, tuple) else x for name, x in attributes.items()
        } | hyperparameters
    prefix = f"{key}." if key else ""
    if key in outline.edge_users and not any(x != key and x.startswith(prefix) for x in outline.edge_users):
        bases.append(MessagePassingLayer)
        hyperparameters = get_fixed_attributes(instance.module, instance.name) | hyperparameters
    return Definition(instance, options, hyperparameters, outline.input_shapes.get(key, {}), tuple(bases))


def _get_public_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in vars(module).items() if not name.startswith("_") and name != "training"}


def _contains_layer(description: Any) -> bool:
    return (
        any(map(_contains_layer, description)) if isinstance(description, list) else isinstance(description, Instance)
    )


def copy_containers(x: Any) -> Any:
    """Returns `x` with its lists, tuples and dicts copied, and the same objects inside them."""
    if type(x) in (list, tuple):
        return type(x)(map(copy_containers, x))
    return {name: copy_containers(item) for name, item in x.items()} if type(x) is dict else x


def expose_hyperparameters(layer: nn.Module, hyperparameters: Mapping[str, Any]) -> None:
    """Makes each plain hyperparameter an attribute of `layer`, unless it has a member of that name."""
    for name, x in hyperparameters.items():
        is_taken = any(name in table for table in (vars(layer), layer._modules, layer._parameters, layer._buffers))
        is_method = hasattr(layer._base, name)
        if is_taken or is_method or _contains_layer(x) or is_inherited(x):
            continue
        if name == "bias" and isinstance(x, bool):
            # Initialisation loops expect a tensor or None here.
            if not x:
                layer._parameters[name] = None
        else:
            is_long = isinstance(x, list) and len(x) > _MAX_MUTABLE_LIST_LENGTH
            vars(layer)[name] = tuple(x) if is_long else copy_containers(x)


def _convert_to_torch_layer(scope: nn.Module, definition: Definition) -> None:
    """Changes `scope` in place into an instance of the PyTorch class in `definition`."""
    template = create_template(definition.bases[0], definition.instance.kwargs)
    vars(scope).update(_get_public_attributes(template) | vars(scope))
    for name in template._parameters:
        scope._parameters.setdefault(name, None)
    del vars(scope)["_initial_values"]
    scope.__class__ = definition.bases[0]


def _create_list_item(item: Any, position: int) -> nn.Module | None:
    """Returns the module that represents `item`, a weightless entry at `position` in a list of submodules."""
    if item is None:
        return None
    description = describe_object(item)
    if is_inherited(description) or not isinstance(description, str):
        return Placeholder(Inherited(description if isinstance(item, Layer) else "a constant", position=position))
    is_standard = getattr(description, "module", None) in (None, load_prelude())
    return (
        FUNCTION_CLASSES[description]() if is_standard and description in FUNCTION_CLASSES else Placeholder(description)
    )


def _find_scope(root: Scope, key: str) -> Scope | None:
    """Returns the `Scope` at `key`, creating missing ones, or None if a module of another class is on the path."""
    scope = root
    for name in key.split(".") if key else ():
        if name not in scope._modules:
            scope._modules[name] = Scope().train(scope.training)
        if type(scope := scope._modules[name]) is not Scope:  # type: ignore[assignment]
            return None
    return scope


def build_submodules(
    root: Scope, outline: SubmoduleOutline, options: Options, install: Callable[[Any, Definition], None]
) -> None:
    """Assigns its class to every `Scope` below `root`. `install(scope, definition)` creates a compiled layer."""
    for key in (*outline.layers, *outline.lists):
        _find_scope(root, key)
    for key, items in outline.lists.items():
        if (scope := _find_scope(root, key)) is not None:
            children = scope._modules
            for position, item in enumerate(items):
                if (name := str(position)) in children:
                    children[name] = children.pop(name)
                elif (child := _create_list_item(item, position)) is None:
                    children[name] = None
                else:
                    children[name] = child.train(scope.training)
    _assign_classes(root, "", outline, options, install)


def _assign_classes(
    scope: Any, key: str, outline: SubmoduleOutline, options: Options, install: Callable[..., None]
) -> None:
    """Assigns the classes that `outline` specifies to the descendants of `scope`, and then to `scope` itself."""
    for name, child in scope._modules.items():
        if type(child) is Scope:
            _assign_classes(child, join_key(key, name), outline, options, install)
    if key and key in outline.layers:
        definition = define_layer(outline, key, options)
        instance, has_lazy_tensors = definition.instance, any(map(nn.parameter.is_lazy, scope.state_dict().values()))
        if is_torch_layer(instance.module, instance.name, instance.kwargs) and not has_lazy_tensors:
            return _convert_to_torch_layer(scope, definition)
        install(scope, definition)
        expose_hyperparameters(scope, definition.hyperparameters)
    elif key and list(scope._modules) == [str(i) for i in range(len(scope._modules))] and not scope._initial_values:
        scope.__class__ = ScopeList
    vars(scope)["_original_children"] = tuple(scope._modules)
