"""NaN-safe gradients, which keep the unselected branch of a `where` out of the backward pass.

That branch has a zero cotangent, which PyTorch would multiply by a NaN or infinite derivative.
"""

from typing import Any

import torch
from torch import Tensor

from mpcompile.backends.common.runtime.modes import is_transformed


class NanSafeFunction(torch.autograd.Function):
    """Computes `f(*args)`, and differentiates it with 1 in place of the elements that `get_masks(f, g, args)` marks."""

    generate_vmap_rule = True

    @staticmethod
    def forward(f: Any, get_masks: Any, *args: Tensor) -> Tensor:
        return f(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.f, ctx.get_masks, *args = inputs
        ctx.save_for_backward(*args)
        ctx.save_for_forward(*args)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        y, vjp_function, *_ = torch.func.vjp(ctx.f, *ctx.saved_tensors)
        return torch.func.vjp(vjp_function, torch.zeros_like(y))[1](tangents[2:])[0]

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        saved = ctx.saved_tensors
        masks = ctx.get_masks(ctx.f, g.detach(), [x.detach() for x in saved])

        def call_masked(*args: Tensor) -> Tensor:
            return ctx.f(*(torch.where(mask, 1, x) for mask, x in zip(masks, args, strict=True)))

        return None, None, *torch.func.vjp(call_masked, *saved)[1](g)


def mask_pointwise_operands(f: Any, g: Tensor, args: list[Tensor]) -> list[Tensor]:
    """Returns a mask for each of `args` of the pointwise function `f`.

    It is true where the cotangent `g` is zero and the first or second derivative may not be finite.
    """
    broadcast_args = torch.broadcast_tensors(*args)
    slopes = torch.func.vjp(f, *broadcast_args)[1](torch.ones_like(g))
    return [(g == 0) & ~torch.stack([*broadcast_args, *(slope**3 for slope in slopes)]).isfinite().all(0)] * len(args)


def mask_product_operands(f: Any, g: Tensor, args: list[Tensor]) -> list[Tensor]:
    """Returns a mask for each of `args` of the product `f`: its non-finite elements that meet only zeros in `g`."""
    uses = torch.func.vjp(f, *map(torch.ones_like, args))[1]((g != 0).to(g.dtype))
    return [(use == 0) & ~x.isfinite() for use, x in zip(uses, args, strict=True)]


def is_finite_and_bounded(y: Tensor, pole_operand: Any) -> bool:
    """Returns whether `y` is finite and, if `pole_operand` is not None, whether both have moderate magnitudes.

    `pole_operand` is the operand near whose zero the derivative of `y` is unbounded.
    """
    if pole_operand is None or not (y.numel() and pole_operand.numel()):
        return abs(float(y.detach().sum())) < torch.inf
    low, high = pole_operand.detach().abs().aminmax()
    return 1e-6 < float(low) <= float(high) < 1e6 and float(y.detach().abs().max()) < 1e12


def apply_nan_safe(
    f: Any, *args: Tensor, get_masks: Any = mask_pointwise_operands, has_pole: bool = False, always_mask: bool = False
) -> Tensor:
    """Returns `f(*args)`, through which a zero cotangent gives a zero gradient.

    A finite result needs no masking, unless `always_mask` is set because it can have an infinite derivative, or
    `has_pole` is set because `f` has a pole where its last argument is 0.
    """
    y = f(*args)
    if not y.requires_grad or (
        not always_mask and not is_transformed() and is_finite_and_bounded(y, args[-1] if has_pole else None)
    ):
        return y
    return NanSafeFunction.apply(f, get_masks, *args)


def reduce_nan_safe(f: Any, x: Tensor, *segment_args: Any, finite_only: bool = False) -> Tensor:
    """Returns `f(x, *segment_args)`, with no gradient from a result that is NaN or, with `finite_only`, infinite."""
    if not x.requires_grad:
        return f(x, *segment_args)
    y = f(x.detach(), *segment_args)
    is_valid, is_valid_result = (x.isfinite(), y.isfinite()) if finite_only else (~x.isnan(), ~y.isnan())
    return torch.where(is_valid_result, f(torch.where(is_valid, x, 1), *segment_args), y)
