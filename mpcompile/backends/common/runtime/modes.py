"""Detects PyTorch's execution modes: autograd, tracing and function transforms. Some modes rule out fast paths."""

from typing import Any

import torch
from torch import Tensor


def is_transformed() -> bool:
    """Returns whether a `torch.func` transform is active, under which a tensor may lack another one's batch axis."""
    return torch._C._are_functorch_transforms_active()


def is_traced(batching: Any = torch._C._parse_dispatch_key("VmapMode")) -> bool:  # noqa: B008
    """Returns whether a compiler, a tracer, `torch.func`, forward-mode autograd or `is_grads_batched` is active.

    These modes require plain ATen operators.
    """
    if torch.compiler.is_compiling() or torch._C._is_tracing() or is_transformed():
        return True
    return torch._C._dispatch_tls_is_dispatch_key_included(batching) or torch.autograd.forward_ad._current_level >= 0


def may_need_gradient(*tensors: Tensor) -> bool:
    """Returns whether a result that is computed from `tensors` may be differentiated."""
    return (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)) or is_traced()
