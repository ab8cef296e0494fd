"""Cancels a square root against its square, so that `norm(x) ** 2` has its true second derivative at `x = 0`."""

from collections.abc import Iterator

from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.properties import is_never_negative
from mpcompile.transforms.rewriter import Rewriter, rule

_MAX_DEPTH = 4
_COPYING_OPS = ("reshape", "transpose", "broadcast", "slice", "gather")


def _find_roots(x: Value, depth: int = _MAX_DEPTH) -> Iterator[tuple[Value, Value]]:
    """Yields pairs of a radicand and a factor, for which `x` is `factor * sqrt(radicand)`."""
    if x.op == "abs" or (x.op == "sqrt" and is_never_negative(x.args[0])):
        yield x.args[0] * x.args[0] if x.op == "abs" else x.args[0], b.const(1.0)
    elif depth and x.op in ("mul", "div", "neg"):
        for i in range(2 if x.op == "mul" else 1):
            for radicand, factor in _find_roots(x.args[i], depth - 1):
                yield radicand, b.pointwise(x.op, *x.args[:i], factor, *x.args[i + 1 :])
    elif depth and x.op in _COPYING_OPS:
        inner = x.args[0]

        def copy_value(part: Value) -> Value:
            is_scalar = not part.domain and not part.shape
            return part if is_scalar else x.with_operands(b.expand_to(part, inner.shape, inner.domain), *x.args[1:])

        yield from ((copy_value(radicand), copy_value(factor)) for radicand, factor in _find_roots(inner, depth - 1))


@rule(p.mul("left", "right").require(lambda y: y.dtype == "float"))
def cancel_squared_root(_: Rewriter, y: Value, left: Value, right: Value) -> Value | None:
    """Returns the product without its `sqrt` or `abs`, if both operands hold the same one."""
    left_factors = dict(_find_roots(left))
    for radicand, factor in _find_roots(right) if left_factors else ():
        if radicand in left_factors:
            return left_factors[radicand] * factor * radicand
    return None


RULES = (cancel_squared_root,)
