"""Gathers, segment sums and sparse-dense products along edges.

On a CPU, sorting the edges by segment lets a sum avoid any temporary of size edges x features. Each function's gradient
is written with the other functions, so it is differentiable too.
"""

from typing import Any

import torch
from torch import Tensor

from mpcompile.backends.common.runtime.arithmetic import is_safe_for_exp
from mpcompile.backends.common.runtime.heuristics import Heuristics
from mpcompile.backends.common.runtime.inplace import mul_
from mpcompile.backends.common.runtime.modes import is_traced
from mpcompile.backends.common.runtime.segment_index import SegmentIndex, fill_empty_segments
from mpcompile.backends.common.runtime.segment_reductions import (
    expand_index,
    segment_reduce,
    segment_softmax_max,
    segment_sum,
)


def is_sort_profitable(x: Tensor, segments: SegmentIndex) -> bool:
    """Returns whether a sum of the rows of `x` over `segments` should use the CSR form. This may count as one use."""
    is_large_enough = segments.row_count >= Heuristics.MIN_SORTED_ROWS and x.shape[1:].numel() > 1 and not is_traced()
    return is_large_enough and segments.should_sort(x.requires_grad)


def exceeds_edge_element_limit(x: Tensor, segments: SegmentIndex) -> bool:
    """Returns whether one row of `x` for each entry of `segments` would exceed `MAX_EDGE_ELEMENTS`."""
    return segments.row_count * x.shape[1:].numel() > Heuristics.MAX_EDGE_ELEMENTS and not is_traced()


def sum_sorted_rows(x: Tensor, senders: Any, receivers: SegmentIndex, weight: Any) -> Tensor:
    """Returns the sum of `x[senders] * weight` for each of `receivers` by `embedding_bag`, without a gradient.

    If `senders` is None, `x` has one row per edge. `weight` is None or has one number per edge and head.
    """
    (order, starts), shape = receivers.get_csr(), (receivers.num_segments, *x.shape[1:])
    rows = order if senders is None else senders.index.index_select(0, order)
    heads = 1 if weight is None else weight.shape[1:].numel()
    if heads > 1:
        head = torch.arange(heads, device="cpu")[:, None]
        rows, starts = (rows * heads + head).flatten(), (starts + head * len(order)).flatten()
    if weight is not None:
        weight = weight.detach().flatten(1).T.gather(1, order.expand(heads, -1)).flatten()
    table = x.detach().reshape(-1, x.shape[1:].numel() // heads).contiguous()
    out = torch.embedding_bag(table, rows, starts, per_sample_weights=weight)[0]
    out = out.unflatten(0, (heads, -1)).transpose(0, 1) if heads > 1 else out
    # Without `detach`, autograd would treat the result as a view.
    return out if out.shape == shape and heads == 1 else out.reshape(shape).detach()


class SpmmFunction(torch.autograd.Function):
    """The autograd function of `sum_neighbors`: `sum_segments` without senders, and `gather_rows` without receivers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, senders: Any, receivers: Any, weight: Any) -> Tensor:
        ctx.endpoints = senders, receivers
        # Saving the indices makes autograd check that they are unmodified when the backward pass sorts them.
        ctx.save_for_backward(
            x if ctx.needs_input_grad[3] else None, weight, *(end.index for end in ctx.endpoints if end)
        )
        if receivers is None:
            return x.index_select(0, senders.index)
        return sum_sorted_rows(x, senders, receivers, weight)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        (x, weight, *_), (senders, receivers) = ctx.saved_tensors, ctx.endpoints
        if not (senders and receivers):
            return sum_segments(g, senders) if senders else gather_rows(g, receivers), None, None, None
        x_grad = sum_neighbors(g, receivers, senders, weight) if ctx.needs_input_grad[0] else None
        return x_grad, None, None, None if x is None else compute_edge_dot(x, senders, g, receivers, weight.shape[1:])


def gather_rows(x: Tensor, segments: SegmentIndex) -> Tensor:
    """Returns `x[segments.index]`, whose backward pass uses the CSR form where that is faster."""
    if x.requires_grad and is_sort_profitable(x, segments):
        return SpmmFunction.apply(x, segments, None, None)
    uses_int32 = x.requires_grad and 0 <= segments.row_count < Heuristics.MIN_THREADED_ROWS
    return x.index_select(0, segments.get_int32_index() if uses_int32 else segments.index)


def sum_segments(x: Tensor, segments: SegmentIndex, exposed: bool = False) -> Tensor:
    """Returns the sum of the rows of `x` in each of `segments`.

    Autograd may save `x` itself, unless `exposed` says that the caller holds its memory and may overwrite it.
    """
    if 0 <= segments.row_count < Heuristics.MIN_THREADED_ROWS:
        rows = x.clone() if exposed and x.requires_grad else x
        return x.new_zeros((segments.num_segments, *x.shape[1:])).index_add_(0, segments.get_int32_index(), rows)
    if not is_sort_profitable(x, segments):
        return segment_sum(x, segments.index, segments.num_segments)
    return (SpmmFunction.apply if x.requires_grad else sum_sorted_rows)(x, None, segments, None)


def shift_segment_scores(x: Tensor, segments: SegmentIndex) -> Tensor:
    """Returns scores that have the same softmax in each of `segments` as `x`, and whose `exp` does not overflow."""
    return (
        x
        if is_safe_for_exp(x)
        else x - gather_rows(segment_softmax_max(x, segments.index, segments.num_segments), segments)
    )


def sum_neighbors(x: Tensor, senders: SegmentIndex, receivers: SegmentIndex, weight: Any = None) -> Tensor:
    """Returns the sum of `x[sender] * weight` over the edges into each receiver."""
    if (is_sort_profitable if weight is None else exceeds_edge_element_limit)(x, receivers):
        return (SpmmFunction.apply if torch.is_grad_enabled() else sum_sorted_rows)(x, senders, receivers, weight)
    return sum_segments(gather_rows(x, senders) if weight is None else mul_(gather_rows(x, senders), weight), receivers)


def sum_into_slots(x: Tensor, member: Tensor, segments: SegmentIndex) -> Tensor:
    """Returns `[segments, features, slots]`: each segment's sum of the rows of `x` that `member` puts in a slot."""
    x, member = x.flatten(1), member.flatten(1)
    if segments.row_count < 0:
        return sum_segments(torch.where(member[:, None], x[..., None], 0), segments)
    (rows, slot), slot_count = member.nonzero(as_tuple=True), member.shape[1]
    slot_segments = SegmentIndex(
        segments.index.index_select(0, rows) * slot_count + slot, segments.num_segments * slot_count
    )
    return (
        sum_neighbors(x, SegmentIndex(rows, len(x)), slot_segments).unflatten(0, (segments.num_segments, slot_count)).mT
    )


class EdgeDotFunction(torch.autograd.Function):
    """The autograd function of `compute_edge_dot`, which works on cache-sized blocks of edges."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, senders: SegmentIndex, v: Tensor, receivers: SegmentIndex, shape: Any) -> Tensor:
        ctx.endpoints, step = (senders, receivers), Heuristics.EDGE_BLOCK_ELEMENTS // u.shape[1:].numel() + 1
        ctx.save_for_backward(u, v, senders.index, receivers.index)
        blocks = zip(senders.index.split(step), receivers.index.split(step), strict=True)
        products = (u.index_select(0, i).mul_(v.index_select(0, j)) for i, j in blocks)
        return torch.cat([x.sum_to_size(len(x), *shape) for x in products])

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        (u, v, *_), (senders, receivers) = ctx.saved_tensors, ctx.endpoints
        u_grad = sum_neighbors(v, receivers, senders, g) if ctx.needs_input_grad[0] else None
        v_grad = sum_neighbors(u, senders, receivers, g) if ctx.needs_input_grad[2] else None
        return u_grad, None, v_grad, None, None


def compute_edge_dot(u: Tensor, senders: SegmentIndex, v: Tensor, receivers: SegmentIndex, shape: Any) -> Tensor:
    """Returns `u[sender] * v[receiver]` for each edge, with its trailing axes summed to `shape`."""
    if exceeds_edge_element_limit(u, senders):
        return EdgeDotFunction.apply(u, senders, v, receivers, shape)
    products = mul_(gather_rows(u, senders), gather_rows(v, receivers))
    return products.sum_to_size(products.shape[0], *shape)


class SegmentExtremumFunction(torch.autograd.Function):
    """The autograd function of `compute_extremum`.

    Its argmax mask holds floats, which PyTorch compares and counts much faster than bools.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, segments: SegmentIndex, reduction_type: str, fill_value: float) -> Tensor:
        ctx.segments, extremum = segments, compute_extremum(x.detach(), segments, reduction_type, fill_value)
        ctx.save_for_backward(x, extremum.clone(), segments.index)
        return extremum

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        x, extremum, index = ctx.saved_tensors
        is_extremum = extremum.index_select(0, index).eq_(x.detach())
        return (
            gather_rows(g / sum_segments(is_extremum, ctx.segments).clamp_(min=1), ctx.segments).mul_(is_extremum),
            None,
            None,
            None,
        )


def compute_extremum(x: Tensor, segments: SegmentIndex, reduction_type: str, fill_value: float) -> Tensor:
    """Returns the `amax` or `amin` of `x` in each of `segments`, and `fill_value` for an empty segment.

    Tied extrema share the gradient equally.
    """
    if is_traced():
        extremum = segment_reduce(
            x,
            segments.index,
            segments.num_segments,
            reduction_type,
            -torch.inf if reduction_type == "amax" else torch.inf,
        )
        return fill_empty_segments(extremum, segments, fill_value)
    if x.requires_grad:
        return SegmentExtremumFunction.apply(x, segments, reduction_type, fill_value)
    expanded_index = expand_index(segments.index, x)
    return x.new_full((segments.num_segments, *x.shape[1:]), fill_value).scatter_reduce_(
        0, expanded_index, x, reduction_type, include_self=False
    )
