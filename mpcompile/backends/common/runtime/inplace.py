"""Arithmetic that overwrites its first operand, a temporary with no later use, where the execution mode allows it."""

import torch
from torch import Tensor

from mpcompile.backends.common.runtime.modes import is_traced, is_transformed


def add_(x: Tensor, y: Tensor) -> Tensor:
    """Returns `x + y`, in place unless a `torch.func` transform is active."""
    return x + y if is_transformed() else x.add_(y)


def sub_(x: Tensor, y: Tensor) -> Tensor:
    """Returns `x - y`, in place unless a `torch.func` transform is active."""
    return x - y if is_transformed() else x.sub_(y)


def mul_(x: Tensor, y: Tensor) -> Tensor:
    """Returns `x * y`, in place unless autograd may still need `x`."""
    return x * y if torch.is_grad_enabled() or is_traced() else x.mul_(y)


def div_(x: Tensor, y: Tensor) -> Tensor:
    """Returns `x / y`, in place unless autograd may still need `x`."""
    return x / y if torch.is_grad_enabled() or is_traced() else x.div_(y)


def add_linear_(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Returns `y + x @ weight.T`, in place unless a `torch.func` transform or a dispatch mode is active.

    `FlopCounterMode`, a dispatch mode, does not count `addmm_`.
    """
    has_dispatch_mode = not torch.compiler.is_compiling() and torch._C._len_torch_dispatch_stack() > 0
    return y.addmm(x, weight.T) if is_transformed() or has_dispatch_mode else y.addmm_(x, weight.T)
