"""Arithmetic whose semantics in the language differ from PyTorch's, and the counter-based random generator."""

import torch
from torch import Tensor

from mpcompile.backends.common.runtime.modes import is_traced, may_need_gradient


def compute_root(x: Tensor, p: float = 0.5) -> Tensor:
    """Returns `x ** p` for a positive fractional `p`, with derivatives of 0 at 0."""
    if not may_need_gradient(x):
        return x**p
    zero = x == 0
    return (x.masked_fill(zero, 1) ** p).masked_fill(zero, 0)


def compute_power(x: Tensor, p: Tensor) -> Tensor:
    """Returns `x ** p`, with derivatives of 0 at 0 where they would be infinite."""
    zero = x == 0
    is_singular = zero & (p > 0) & (p < 2) & (p != 1)
    at_zero = torch.where(is_singular, 0, torch.where(zero & ~is_singular, x, 1) ** p.detach())
    return torch.where(zero, at_zero, torch.where(zero, 1, x) ** p)


def compute_atan2(y: Tensor, x: Tensor) -> Tensor:
    """Returns `atan2(y, x)`, with derivatives of 0 at the origin."""
    origin = (x == 0) & (y == 0)
    return torch.where(origin, torch.atan2(y, x).detach(), torch.atan2(y, torch.where(origin, 1, x)))


def is_safe_for_exp(x: Tensor) -> bool:
    """Returns whether the scores `x` are so near 0 that a softmax and its derivatives need no max shift.

    The values are inspected only on a CPU and outside tracing. Otherwise the result is False.
    """
    if not x.is_cpu or is_traced() or not x.numel():
        return False
    low, high = x.detach().aminmax()
    return float(low) > -16 and float(high) < 16


def shift_axis_scores(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Returns scores that have the same softmax along `axes` as `x`, and whose `exp` does not overflow."""
    return x if is_safe_for_exp(x) else x - x.detach().amax(axes, keepdim=True).nan_to_num(torch.nan, torch.inf, 0)


def select_branch(condition: bool, x: Tensor, y: Tensor) -> Tensor:
    """Returns `x` if `condition` is true and `y` otherwise. The unselected operand still gets a gradient, of zero."""
    if x.requires_grad or y.requires_grad or is_traced():
        return torch.where(torch.full((), condition, dtype=torch.bool, device=x.device), x, y)
    return x if condition else y


def floor_divide(x: Tensor, divisor: Tensor) -> Tensor:
    """Returns `x // divisor`, or 0 where `divisor` is 0."""
    zero = divisor == 0
    return (x // divisor.masked_fill(zero, 1)).masked_fill(zero, 0)


def hash_uint32(x: Tensor) -> Tensor:
    """Replaces the int32 tensor `x` with its hash, in place, and returns it. The masks make the shifts unsigned."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32)):
        x ^= (x >> shift).bitwise_and_(2 ** (32 - shift) - 1)
        x *= factor
    return x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF))


def generate_uniform(seed: int, stream_id: int, rows: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Returns uniform numbers in [0, 1) that depend only on `seed`, `stream_id`, the row id and the feature index."""
    step = 0x9E3779B9
    keys = hash_uint32(hash_uint32(rows.new_full((), seed + stream_id * step).int()) ^ rows.int().unsqueeze(-1))
    bits = hash_uint32(keys + (torch.arange(torch.Size(shape).numel(), device=rows.device) * step).int())
    return bits.bitwise_right_shift_(8).bitwise_and_(2**24 - 1).to(dtype).mul_(2**-24).reshape([*rows.shape, *shape])
