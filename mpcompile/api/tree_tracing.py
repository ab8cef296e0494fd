"""Traces a call under Dynamo, reading all that `TreeGuard` watches so that Dynamo installs equivalent guards."""

from typing import Any

import torch
from torch import nn
from torch._dynamo.comptime import comptime

from mpcompile.api.hooks import GLOBAL_HOOK_TABLES, run_weight_hooks
from mpcompile.api.state import get_tensor
from mpcompile.api.tracing import trace_call
from mpcompile.api.tree_guard import HOOK_TABLES, list_watched_attributes
from mpcompile.diagnostics import SpecError


def _specialize_float(context: Any) -> None:
    """Makes Dynamo treat the caller's local `x` as a constant if it is a float.

    With `dynamic=True`, Dynamo would make `x` symbolic, and recompile when it is compared.
    """
    with torch._dynamo.config.patch(specialize_float=True):
        if (variable := context.get_local("x")).python_type() is float:
            variable.as_python_constant()


def _encode_value(x: Any) -> Any:
    """Returns `x` as a literal, which Dynamo compares at compile time."""
    comptime(_specialize_float)
    if isinstance(x, dict):
        return tuple([(name, _encode_value(item)) for name, item in x.items()])
    if isinstance(x, list | tuple):
        return tuple([_encode_value(item) for item in x])
    return x if x is None or type(x) in (bool, int, float, str) else id(x)


def _encode_module(module: nn.Module, names: tuple[str, ...], absent_names: tuple[str, ...], is_root: bool) -> Any:
    """Returns the class, attributes `names`, children, parameters and hooks of `module` as a literal.

    The literal also records whether any of `absent_names` is set.
    """
    attributes = module.__dict__
    hook_tables = GLOBAL_HOOK_TABLES if is_root else [attributes[name] for name in HOOK_TABLES]
    return (
        id(type(module)),
        tuple([_encode_value(attributes[name]) if name in attributes else None for name in names]),
        tuple([name in attributes for name in absent_names]),
        tuple([(name, child is None) for name, child in module._modules.items()]),
        tuple([(name, tensor is None) for name, tensor in module._parameters.items()]),
        tuple([tuple(table.keys()) for table in hook_tables]),
    )


@torch.compiler.assume_constant_result
def _plan_trace(root: Any) -> Any:
    """Returns the tree's snapshot as literals, or None if the call must run eagerly."""
    try:
        snapshot = root._snapshots.take_snapshot(root)
    except (SpecError, TypeError, ValueError, RuntimeError):
        return None
    if snapshot.observed_blueprint:
        return None
    modules = []
    for key, module in {"": root, **snapshot.submodules}.items():
        names = tuple(list_watched_attributes(module))
        hyperparameters = module._definition.hyperparameters if "_definition" in names else ()
        absent_names = (*(["forward"] if key else []), *(name for name in hyperparameters if name not in names))
        parent_key, name = key.rpartition(".")[0], snapshot.paths[key].rpartition(".")[2]
        modules.append(
            (key, parent_key, name, names, absent_names, _encode_module(module, names, absent_names, not key))
        )
    root._definition.traced_trees[snapshot.blueprint.key] = snapshot.blueprint
    slots = tuple(zip(snapshot.owner_keys, snapshot.names, strict=True))
    return snapshot.blueprint.key, snapshot.training, tuple(modules), tuple(snapshot.hooked_keys), slots


@torch.compiler.disable(reason="a submodule has a forward hook, or an edit of the model needs an eager call")
def _run_eagerly(root: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return root._run(args, kwargs)


def trace_tree(root: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Records a call of the model `root` under Dynamo, or runs it eagerly if its tree cannot be traced."""
    plan = _plan_trace(root)
    if plan is None:
        return _run_eagerly(root, args, kwargs)
    blueprint_key, training, expected_modules, hooked_keys, slots = plan
    modules: dict[str, Any] = {}
    is_unchanged = True
    for key, parent_key, name, names, absent_names, expected in expected_modules:
        if is_unchanged:
            modules[key] = modules[parent_key]._modules[name] if key else root
            # This differs only if the traced code itself has edited the tree.
            is_unchanged = _encode_module(modules[key], names, absent_names, not key) == expected
    if not is_unchanged:
        return _run_eagerly(root, args, kwargs)
    for key in hooked_keys:
        run_weight_hooks(modules[key])
    state = [get_tensor(modules[key], name) for key, name in slots]
    return trace_call(root._definition.traced_trees[blueprint_key], training, state, args, kwargs)
