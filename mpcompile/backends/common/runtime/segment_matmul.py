"""Products with one weight matrix per edge type. Rows are sorted by type, and `counts` has each type's row count."""

import torch
from torch import Tensor

from mpcompile.backends.common.runtime.modes import may_need_gradient


def segment_matmul(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Returns each type's rows of `x` multiplied by that type's `[inputs, outputs]` matrix in `weights`."""
    sizes = counts.tolist()
    if may_need_gradient(x, weights):
        return torch.cat([rows @ matrix for rows, matrix in zip(x.split(sizes), weights, strict=True)])
    out = x.new_empty((len(x), weights.shape[2]))
    for rows, matrix, part in zip(x.split(sizes), weights, out.split(sizes), strict=True):
        torch.mm(rows, matrix, out=part)
    return out


def segment_einsum(equation: str, x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Returns each type's rows of `x` contracted with that type's entry of `weights` by the einsum `equation`."""
    return torch.cat(
        [torch.einsum(equation, rows, w) for rows, w in zip(x.split(counts.tolist()), weights, strict=True)]
    )


def segment_matmul_weight_grad(equation: str, u: Tensor, v: Tensor, counts: Tensor) -> Tensor:
    """Returns the einsum `equation` of each type's rows of `u` and `v`, stacked by type."""
    sizes = counts.tolist()
    return torch.stack([torch.einsum(equation, *rows) for rows in zip(u.split(sizes), v.split(sizes), strict=True)])
