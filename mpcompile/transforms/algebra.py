"""Converts sums and products to and from flat lists of terms and factors."""

import functools
import operator
from collections.abc import Iterable

from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p

Term = tuple[int, Value]
"""A sign and a value."""

_MAX_DEPTH = 4
"""The depth to which an expression is flattened. It bounds the work that shared subexpressions can duplicate."""


def flatten_sum(x: Value, sign: int = 1, depth: int = _MAX_DEPTH) -> list[Term]:
    """Returns the signed terms of `sign * x`, flattening at most `depth` levels of `add`, `sub` and `neg`."""
    if depth and x.op in ("add", "sub"):
        return flatten_sum(x.args[0], sign, depth - 1) + flatten_sum(
            x.args[1], sign if x.op == "add" else -sign, depth - 1
        )
    return flatten_sum(x.args[0], -sign, depth - 1) if depth and x.op == "neg" else [(sign, x)]


def sum_terms(parts: Iterable[Term]) -> Value:
    """Returns the sum of the signed terms `parts`, with the positive terms first."""
    (sign, result), *rest = sorted(parts, key=lambda term: -term[0])
    result = result if sign > 0 else -result
    for sign, x in rest:
        result = result + x if sign > 0 else result - x
    return result


def flatten_product(x: Value, depth: int = _MAX_DEPTH) -> list[Value]:
    """Returns factors whose product is `x` up to rounding, flattening at most `depth` levels."""
    if not depth or x.dtype != "float":
        return [x]
    if x.op == "mul":
        return flatten_product(x.args[0], depth - 1) + flatten_product(x.args[1], depth - 1)
    if (
        x.op == "div"
        and b.get_scalar_constant(x.args[0]) != 1
        and (x.args[1].row_numel < x.row_numel or x.args[1].op == "gather")
    ):
        return [*flatten_product(x.args[0], depth - 1), 1 / x.args[1]]
    if x.op == "reshape":
        inner = flatten_product(x.args[0], depth - 1)
        if all(f.row_numel in (1, x.row_numel) for f in inner):
            return [b.reshape(f, x.shape if f.row_numel == x.row_numel else ()) for f in inner]
    return [x]


def multiply_factors(parts: Iterable[Value]) -> Value:
    """Returns the product of `parts`, smallest first, so that the largest factor is multiplied only once."""
    return functools.reduce(operator.mul, sorted(parts, key=lambda x: (x.row_numel, x.domain is not None)))


def strip_reshape(x: Value) -> Value:
    """Returns the operand of `x` if `x` is a `reshape`, else `x`."""
    return x.args[0] if x.op == "reshape" else x


LINEAR_MAP = p.contract(p.capture("x", lambda x: x.domain), p.capture("weights", lambda x: not x.domain))
"""Matches a contraction of rows `x` with `weights` that have no domain. `simplify` puts the weights second."""
FLOAT_SEGMENT_SUM = p.reduce(p.capture("x", lambda x: x.dtype == "float"), "index", kind="sum")


def is_linear_map(x: Value) -> bool:
    return LINEAR_MAP.match(x) is not None


def apply_linear_map(linear_map: Value, x: Value) -> Value:
    """Returns the contraction `linear_map` with `x` as its input, and the same weights."""
    return linear_map.with_operands(b.broadcast(x, linear_map.args[0].shape), linear_map.args[1])
