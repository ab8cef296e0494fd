"""Reductions over the segments of an index, by scatter operators. All of them have second derivatives."""

import torch
from torch import Tensor

from mpcompile.backends.common.runtime.heuristics import Heuristics


def unsqueeze_like(x: Tensor, like: Tensor) -> Tensor:
    """Returns `x`, which has one number per row, reshaped to broadcast against `like`."""
    return x.unsqueeze(1) if like.dim() == 2 else x.reshape(x.shape + (1,) * (like.dim() - 1))


def expand_index(index: Tensor, like: Tensor) -> Tensor:
    """Returns `index` expanded to the shape of `like`, as the scatter operators require."""
    return index if like.dim() == 1 else unsqueeze_like(index, like).expand_as(like)


def segment_count(index: Tensor, num_segments: int) -> Tensor:
    """Returns the number of rows that `index` maps to each segment."""
    return index.new_zeros(num_segments).scatter_add_(0, index, torch.ones_like(index))


def segment_sum(x: Tensor, index: Tensor, num_segments: int) -> Tensor:
    return x.new_zeros((num_segments, *x.shape[1:])).scatter_add_(0, expand_index(index, x), x)


def segment_reduce(x: Tensor, index: Tensor, num_segments: int, reduction_type: str, identity: float) -> Tensor:
    """Returns the `scatter_reduce` of `x` by `index`, with `identity` for empty segments.

    `identity` is the identity element of `reduction_type`. Tied extrema share the gradient equally.
    """
    shape, expanded_index = (num_segments, *x.shape[1:]), expand_index(index, x)
    if not x.requires_grad:
        return x.new_full(shape, identity).scatter_reduce_(0, expanded_index, x, reduction_type)
    # The gradient counts the initial buffer among the ties, unless it holds NaN.
    result = x.new_full(shape, torch.nan).scatter_reduce_(0, expanded_index, x, reduction_type, include_self=False)
    return torch.where(unsqueeze_like(segment_count(index, num_segments) > 0, x), result, identity)


def segment_prod(x: Tensor, index: Tensor, num_segments: int) -> Tensor:
    """Returns the product of each segment's rows of `x`.

    Zero factors are multiplied separately, which keeps the first and second derivatives correct at them.
    """
    zero = x == 0
    zeros, zero_count = torch.where(zero, x, 0), segment_sum(zero.long(), index, num_segments)
    single_zero = segment_sum(zeros, index, num_segments)
    zero_pair = (single_zero * single_zero - segment_sum(zeros * zeros, index, num_segments)) / 2
    factor = torch.where(
        zero_count == 0, 1, torch.where(zero_count == 1, single_zero, torch.where(zero_count == 2, zero_pair, 0))
    )
    nonzero_product = x.new_ones(single_zero.shape).scatter_reduce(
        0, expand_index(index, x), torch.where(zero, 1, x), "prod"
    )
    return nonzero_product * factor


def segment_softmax_max(x: Tensor, index: Tensor, num_segments: int) -> Tensor:
    """Returns the detached maximum of each segment of `x`, with 0 for -inf: the shift that stabilises a softmax."""
    if x.is_cpu and x.dim() == 2 and x.shape[1] < Heuristics.MIN_ROW_MAJOR_SCATTER_WIDTH:
        # Threads divide narrow rows by column, so a column-major buffer avoids false sharing.
        maximum = x.new_full((x.shape[1], num_segments), -torch.inf)
        maximum = maximum.scatter_reduce_(1, index.expand(x.shape[1], -1), x.detach().T, "amax").T.contiguous()
    else:
        maximum = segment_reduce(x.detach(), index, num_segments, "amax", -torch.inf)
    return maximum.nan_to_num_(torch.nan, torch.inf, 0)
