"""Runs the forward hooks and forward pre-hooks of submodules, whose calls are fused into their parent's program."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._pytree import tree_leaves

_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)
"""The pre-hooks that compute a weight and ignore the inputs, and can therefore run before the program."""
GLOBAL_HOOK_TABLES = (
    torch_module._global_forward_pre_hooks,
    torch_module._global_forward_hooks,
    torch_module._global_backward_pre_hooks,
    torch_module._global_backward_hooks,
)


def _select_user_hooks(table: dict[int, Any]) -> dict[int, Any]:
    """Returns the global hooks of `table` without PyTorch's own, with which its profilers label the current module."""
    return {key: hook for key, hook in table.items() if not str(getattr(hook, "__module__", "")).startswith("torch.")}


def has_global_observers() -> bool:
    """Returns whether a forward hook is registered for all modules. Raises a RuntimeError for such a backward hook."""
    forward_pre_hooks, forward_hooks, *backward_hooks = map(_select_user_hooks, GLOBAL_HOOK_TABLES)
    if any(backward_hooks):
        raise RuntimeError("a backward hook is registered for all modules, but cannot run inside a compiled model")
    return bool(forward_pre_hooks or forward_hooks)


def has_weight_hooks(module: nn.Module) -> bool:
    """Returns whether `module` has a pre-hook for pruning, spectral normalisation or weight normalisation."""
    return any(isinstance(hook, _WEIGHT_HOOKS) for hook in module._forward_pre_hooks.values())


def has_observers(module: nn.Module) -> bool:
    """Returns whether `module` has an observer, that is, a hook that needs its inputs or outputs."""
    hooks = module._forward_pre_hooks.values()
    return bool(module._forward_hooks) or not all(isinstance(hook, _WEIGHT_HOOKS) for hook in hooks)


def run_weight_hooks(module: nn.Module) -> None:
    """Recomputes the pruned or normalised weights of `module`."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, _WEIGHT_HOOKS):
            hook(module, ())


def run_observers(
    key: str,
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    result: Any,
    is_unedited: Callable[[], bool],
) -> None:
    """Calls the hooks of the submodule `key` on the values of one of its calls, which the program has finished.

    `is_unedited` returns whether the model still has the tree and the tensors that the program ran on.
    """
    pre_hooks = _select_user_hooks(torch_module._global_forward_pre_hooks) | module._forward_pre_hooks
    hooks = _select_user_hooks(torch_module._global_forward_hooks) | module._forward_hooks
    hooks_with_kwargs = {*module._forward_hooks_with_kwargs, *torch_module._global_forward_hooks_with_kwargs}
    for hook_id, hook in pre_hooks.items():
        if not isinstance(hook, _WEIGHT_HOOKS):
            inputs = (args, kwargs) if hook_id in module._forward_pre_hooks_with_kwargs else (args,)
            _run_observer(key, module, hook, inputs, inputs, [*module.parameters(), *module.buffers()])
    for hook_id, hook in hooks.items():
        inputs = (args, kwargs) if hook_id in hooks_with_kwargs else (args,)
        _run_observer(key, module, hook, (*inputs, result), result, [])
    if not is_unedited():
        raise _create_error(key, "assigns a weight, a hyperparameter, a mode or a submodule")


def _create_error(key: str, problem: str) -> RuntimeError:
    return RuntimeError(
        f"a hook on the submodule `{key}` {problem}, but in a compiled model such a hook can only read values"
    )


def _run_observer(
    key: str, module: nn.Module, hook: Callable[..., Any], values: tuple[Any, ...], replaceable: Any, weights: list[Any]
) -> None:
    """Calls `hook(module, *values)`, and raises a RuntimeError if it does more than read.

    The hook may return only None or `replaceable` itself, must not modify `values` or `weights` in place, and must not
    request the gradient of an intermediate value.
    """
    tensors = [x for x in tree_leaves(values) if isinstance(x, Tensor)]
    has_data = not torch.compiler.is_compiling()
    copies = [(x, x.detach().clone()) for x in (*tensors, *weights)] if has_data else []
    returned = hook(module, *values)
    problem = ""
    if returned is not None and list(map(id, tree_leaves(returned))) != list(map(id, tree_leaves(replaceable))):
        problem = "returns a replacement value"
    elif not all(bool(((x == copy) | (copy != copy)).all()) for x, copy in copies):
        problem = "modifies a tensor in place"
    elif any(x.grad_fn and (x._backward_hooks or x.retains_grad) for x in tensors):
        problem = "asks for the gradient of an intermediate value"
    if problem:
        raise _create_error(key, problem)
