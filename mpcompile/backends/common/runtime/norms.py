"""Normalisation by PyTorch's fused kernels. Tracing uses plain operators, for their forward-mode and vmap rules."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcompile.backends.common.runtime.arithmetic import compute_root
from mpcompile.backends.common.runtime.modes import is_traced, may_need_gradient


def apply_affine(x: Tensor, weight: Any, bias: Any) -> Tensor:
    """Returns `x * weight + bias`, where `weight` and `bias` may each be None."""
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def standardize_axes(x: Tensor, axes: list[int], eps: float, weight: Any, bias: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `x` normalised over `axes`, its mean, and its sum of squared deviations, using plain operators."""
    count = max(torch.Size([x.shape[axis] for axis in axes]).numel(), 1)
    mean = x.sum(axes, keepdim=True) / count
    squares = (x - mean).square().sum(axes, keepdim=True)
    return apply_affine((x - mean) / (squares / count + eps).sqrt(), weight, bias), mean, squares


def layer_norm(x: Tensor, shape: Any, eps: float, weight: Any = None, bias: Any = None) -> Tensor:
    if is_traced():
        return standardize_axes(x, list(range(-len(shape), 0)), eps, weight, bias)[0]
    return F.layer_norm(x, shape, weight, bias, eps)


def batch_norm(x: Tensor, eps: float, weight: Any = None, bias: Any = None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `x` normalised over its rows, and its detached mean and sum of squared deviations."""
    if is_traced() or len(x) < 2:
        y, mean, squares = standardize_axes(x, [0], eps, weight, bias)
        return y, mean[0].detach(), squares[0].detach()
    mean, variance = x.new_zeros(x.shape[1]), x.new_zeros(x.shape[1])
    return torch.batch_norm(x, weight, bias, mean, variance, True, 1.0, eps, False), mean, variance * (len(x) - 1)


def frozen_batch_norm(
    x: Tensor, eps: float, mean: Tensor, variance: Tensor, weight: Any = None, bias: Any = None
) -> Tensor:
    """Returns `x` normalised by the stored statistics `mean` and `variance`."""
    if may_need_gradient(mean, variance) or not len(x):
        return apply_affine((x - mean) / compute_root(variance + eps), weight, bias)
    return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, False)
