"""Dot-product attention between the nodes of each graph, in memory that is linear in the node count."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcompile.backends.common.runtime.modes import may_need_gradient
from mpcompile.backends.common.runtime.segment_index import SegmentIndex
from mpcompile.backends.common.runtime.spmm import gather_rows


class TwiceDifferentiableAttention(torch.autograd.Function):
    """Returns the result of fused attention unchanged, and supplies the second derivative that it lacks."""

    generate_vmap_rule = True

    @staticmethod
    def forward(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return out.view_as(out)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return g, None, None, None
        q, k, v = ctx.saved_tensors
        weights, weights_grad = (q @ k.mT).softmax(-1), g @ v.mT
        scores = weights * (weights_grad - (weights * weights_grad).sum(-1, keepdim=True))
        return None, scores @ k, scores.mT @ q, weights.mT @ g


def compute_attention(q: Tensor, k: Tensor, v: Tensor, batch: Tensor) -> Tensor:
    """Returns the unscaled dot-product attention of `q`, `k` and `v` within each graph of `batch`.

    Graphs of equal size are processed in one call. No graph is padded, since a mask would let one graph's NaN reach
    another.
    """
    if not len(batch):
        return v + (q + k).sum()
    sizes, graphs = batch.bincount().sort(stable=True)
    by_size = SegmentIndex(graphs.argsort().index_select(0, batch).argsort(stable=True), len(batch))
    groups = [(n, count) for n, count in zip(*(x.tolist() for x in sizes.unique(return_counts=True)), strict=True) if n]
    heads, width, rows = v.shape[1], max(q.shape[2], v.shape[2]), [n * count for n, count in groups]
    padded = [x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2])) for x in (q, k, v)]
    parts = []
    for group, *operands in zip(groups, *(gather_rows(x, by_size).split(rows) for x in padded), strict=True):
        q, k, values = (x.view(-1, group[0], heads, width).transpose(1, 2) for x in operands)
        out = F.scaled_dot_product_attention(q, k, values, scale=1)
        out = TwiceDifferentiableAttention.apply(out, q, k, values) if may_need_gradient(out) else out
        parts.append(out.transpose(1, 2).flatten(0, 1))
    inverse_order = torch.empty_like(batch).scatter_(0, by_size.index, torch.arange(len(batch), device=batch.device))
    out = gather_rows(torch.cat(parts), SegmentIndex(inverse_order, len(batch)))
    return out if v.shape[2] == width else out[..., : v.shape[2]]


def compute_attention_gradient(g: Tensor, q: Tensor, k: Tensor, v: Tensor, batch: Tensor) -> Tensor:
    """Returns the gradients of `q`, `k` and `v` for the cotangent `g`, concatenated along the last axis."""
    with torch.enable_grad():
        operands = [x.detach().requires_grad_() for x in (q, k, v)]
        return torch.cat(
            torch.autograd.grad(compute_attention(operands[0], operands[1], operands[2], batch), operands, g), -1
        )
