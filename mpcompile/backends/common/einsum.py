"""Emits each contraction as the simplest PyTorch call that computes it."""

import math
from collections.abc import Callable

from mpcompile.ir import Value
from mpcompile.ir.build import get_subscripts
from mpcompile.ir.composites import match_linear

NameOf = Callable[[Value], str]
"""A function that returns the Python expression, usually a variable name, of an operand."""
_MAX_UNROLLED_VECTORS = 8
"""A weighted sum of up to this many vectors per row is faster as a product and a sum than as a batched matmul."""


def _get_array_subscripts(product: Value, output_has_rows: bool) -> tuple[str, str, str]:
    """Returns the einsum subscripts of the two operands and the result of `product`, with N for the row axis."""
    (u, v), (left, right, out) = product.args, get_subscripts(product)
    return "N" * u.num_row_dims + left, "N" * v.num_row_dims + right, "N" * output_has_rows + out


def _emit_linear(x: Value, weight: Value, transposed: bool, name_of: NameOf) -> str:
    """Returns the code of a linear layer. `weight` has shape `[inputs, outputs]` if `transposed` is true."""
    if transposed and weight.op == "transpose":
        weight, transposed = weight.args[0], False
    return f"{name_of(x)} @ {name_of(weight)}" if transposed else f"F.linear({name_of(x)}, {name_of(weight)})"


def _get_axis_size(product: Value, subscript: str) -> float:
    """Returns the length of the feature axis `subscript` in `product`, or infinity for the row axis."""
    (u, v), (left, right, _) = product.args, get_subscripts(product)
    return dict(zip(left + right, u.shape + v.shape, strict=True)).get(subscript, math.inf)


def _emit_product(product: Value, name_of: NameOf, output_has_rows: bool) -> str:
    """Returns the code of `product` as a matmul or a product and a sum, and as `torch.einsum` if neither applies."""
    left, right, out = _get_array_subscripts(product, output_has_rows)
    u, v = map(name_of, product.args)
    if len(left) < len(right):
        left, right, u, v = right, left, v, u
    if right and left.endswith(right) and out == left[:-1]:
        return f"{u} @ {v}" if len(right) == 1 else f"({u} * {v}).sum(-1)"
    if (
        left == right + out[-1:]
        and out[:-1] == right[:-1]
        and right[1:]
        and _get_axis_size(product, right[-1]) <= _MAX_UNROLLED_VECTORS
    ):
        return f"({u} * {v}[..., None]).sum(-2)"
    if len(right) > 1 and left[:-2] == right[:-2] and left[-1] == right[-2] and out == left[:-1] + right[-1]:
        return f"{u} @ {v}"
    return f"torch.einsum('{left},{right}->{out}', {u}, {v})"


def emit_contraction(product: Value, name_of: NameOf) -> str:
    """Returns the Python expression of the contraction `product`."""
    linear = match_linear(product)
    return _emit_linear(*linear, name_of) if linear else _emit_product(product, name_of, bool(product.num_row_dims))


def emit_summed_product(product: Value, name_of: NameOf) -> str:
    """Returns the expression of the contraction `product` summed over all rows, without its per-row result."""
    return _emit_product(product, name_of, False)
