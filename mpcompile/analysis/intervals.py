"""Interval analysis: bounds on the elements of a value, for finite inputs and any weights, in float32."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np

from mpcompile.analysis.arrays import LAYOUT_OPS
from mpcompile.ir import OPS, InterpreterInputs, Value, cost_model
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.properties import is_surjective
from mpcompile.ir.traversal import PredicateSet, topological_sort

Interval = tuple[float, float]
"""Inclusive bounds. They do not cover NaN."""

UNBOUNDED: Interval = (-math.inf, math.inf)
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
_BOUNDED_OPS = ("tanh", "sigmoid", "erf", "sin", "cos", "atan2", "softmax")


def _get_hull(*intervals: Interval) -> Interval:
    """Returns the smallest interval that contains all `intervals`."""
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _multiply_intervals(u: Interval, v: Interval) -> Interval:
    products = [x * y if x and y else 0 for x, y in product(u, v)]
    return min(products), max(products)


def _get_magnitude(x: Interval) -> Interval:
    """Returns the interval of the absolute values of the numbers in `x`."""
    return max(x[0], -x[1], 0), max(x[1], -x[0])


def _bound_increasing(y: Value, *args: Interval) -> Interval:
    """Returns the interval of `y`, an op that is non-decreasing in each operand, by evaluating it at the bounds."""
    meaning = OPS[y.op].reference_impl
    assert meaning is not None
    low, high = meaning(InterpreterInputs({}), y, *map(np.array, args))
    return float(low), float(high)


def _bound_product(y: Value, u: Interval, v: Interval) -> Interval:
    """Returns the interval of the `mul` or `contract` op `y`. A square is non-negative."""
    is_square = y.args[0] is y.args[1] and (y.op == "mul" or len(set(b.get_subscripts(y)[:2])) == 1)
    term = _multiply_intervals(*(map(_get_magnitude, (u, v)) if is_square else (u, v)))
    term_count = cost_model.count_row_terms(y) // max(y.row_numel, 1)
    return _multiply_intervals(term, (term_count, term_count))


def _bound_quotient(y: Value, u: Interval, v: Interval) -> Interval:
    if v[0] < 0 <= v[1]:
        return UNBOUNDED
    low, high = (1 / x if x else math.inf for x in reversed(v))
    return _multiply_intervals(u, (low, high))


def _bound_power(y: Value, base: Interval, exponent: Interval) -> Interval:
    is_even = exponent[0] == exponent[1] and exponent[0] % 2 == 0
    base = _get_magnitude(base) if is_even else base
    powers = [float(np.power(x, p)) for x, p in product(base, exponent)]
    return (min(powers), max(powers)) if base[0] >= 0 else UNBOUNDED


def _bound_segment_size(index: Value) -> Interval:
    """Returns the interval of the number of rows in a segment of `index`."""
    return float(is_surjective(index)), math.inf


def _bound_reduction(y: Value, x: Interval, *_: Interval) -> Interval:
    """Returns the interval of the reduction `y` of elements in `x`.

    The extremum of an empty segment is ignored, since it is replaced wherever it is used.
    """
    if y.attrs["kind"] == "prod":
        return (0, math.inf) if x[0] >= 0 else UNBOUNDED
    term_count = y.args[0].row_numel // max(y.row_numel, 1)
    sizes = _bound_segment_size(y.args[1]) if y.op == "reduce" else (term_count, term_count)
    return _multiply_intervals(x, sizes) if y.attrs["kind"] == "sum" else x


_IS_LESS = p.op(["lt", "le"], "low", "high")
_MAXIMUM, _MINIMUM = (p.op(["select", "where"], _IS_LESS, *branches) for branches in (("high", "low"), ("low", "high")))


def _bound_select(y: Value, condition: Interval, if_true: Interval, if_false: Interval) -> Interval:
    """Returns the interval of the select `y`, recognising `where(x < limit, limit, x)`, which `clamp` produces."""
    for pattern, choose in ((_MAXIMUM, max), (_MINIMUM, min)):
        if pattern.match(y):
            return choose(if_true[0], if_false[0]), choose(if_true[1], if_false[1])
    return _get_hull(if_true, if_false)


def _bound_constant(y: Value) -> Interval:
    array = b.get_const_array(y).astype(float)
    return float(array.min(initial=math.inf)), float(array.max(initial=-math.inf))


def _get_range(interval: Interval, y: Value, *_: Interval) -> Interval:
    """Returns `interval`. Partially applied, this is the rule for an op with a fixed output range."""
    return interval


_RULES: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys(["add", "maximum", "minimum", "exp", "log", "softplus", "sigmoid", "tanh"], _bound_increasing),
    **dict.fromkeys(["erf", "relu", "floor", "detach", "variable"], _bound_increasing),
    **dict.fromkeys([*LAYOUT_OPS, "phase"], lambda y, *args: _get_hull(*args)),
    **dict.fromkeys(["gather", "spread"], lambda y, x, _: x),
    **dict.fromkeys(["mean", "kth"], lambda y, x, *_: _get_hull(x, (0, 0))),
    **dict.fromkeys(["mul", "contract"], _bound_product),
    **dict.fromkeys(["reduce", "collapse"], _bound_reduction),
    **dict.fromkeys(["select", "where"], _bound_select),
    **dict.fromkeys(["sin", "cos"], partial(_get_range, (-1, 1))),
    **dict.fromkeys(["softmax", "random_walk", "lt", "le", "eq", "and", "or", "not"], partial(_get_range, (0, 1))),
    **dict.fromkeys(["distance", "eigenvalues", "rank", "position"], partial(_get_range, (0, math.inf))),
    "const": _bound_constant,
    "count": lambda y, _: _bound_segment_size(y.args[0]),
    "cast": lambda y, x: x if y.dtype == "float" else (0, 1) if y.args[0].dtype == "bool" else UNBOUNDED,
    "neg": lambda y, x: (-x[1], -x[0]),
    "sub": lambda y, u, v: (u[0] - v[1], u[1] - v[0]),
    "abs": lambda y, x: _get_magnitude(x),
    "sqrt": lambda y, x: _bound_increasing(y, (max(x[0], 0), x[1])),
    "div": _bound_quotient,
    "pow": _bound_power,
}


def _round_bound(bound: float, default: float) -> float:
    """Returns `bound` rounded to float32 with subnormals flushed to 0, or `default` if it is NaN.

    As a result, `exp(-200)` and `1 + 1e-9 - 1` are not considered positive.
    """
    return default if math.isnan(bound) else float(np.float32(bound)) * (abs(bound) >= _SMALLEST_NORMAL)


@np.errstate(all="ignore")
def compute_intervals(roots: list[Value]) -> dict[Value, Interval]:
    """Returns an interval for each of `roots` and of the values that bound it."""
    intervals: dict[Value, Interval] = {}
    for y in topological_sort(roots, PredicateSet(lambda y: y.op not in _RULES)):
        default = (0, 1) if y.dtype == "bool" else UNBOUNDED
        low, high = _RULES[y.op](y, *(intervals[x] for x in y.args)) if y.op in _RULES else default
        intervals[y] = _round_bound(low, -math.inf), _round_bound(high, math.inf)
    return intervals


def _get_pole_operand(y: Value) -> Value | None:
    """Returns the argument at whose zeros `y` is infinite, unless it is a weight or `y` may be 0 / 0 there."""
    if y.op == "log" or (y.op == "pow" and (b.get_scalar_constant(y.args[1]) or 0) < 0):
        return y.args[0]
    return y.args[1] if y.op == "div" and y.args[1].domain and not y.args[0].domain else None


def may_be_infinite(x: Value) -> bool:
    """Returns whether `x` may be masked: it holds an infinite constant, or the logarithm or inverse of what may be 0.

    A pole counts through one product with weights. After two, infinities of both signs have summed to NaN.
    """
    bounded = PredicateSet(lambda y: y.dtype != "float" or y.op in _BOUNDED_OPS)
    if any(y.op == "const" and not np.isfinite(b.get_const_array(y)).all() for y in topological_sort([x], bounded)):
        return True
    products = PredicateSet(lambda y: y in bounded or y.op == "contract")
    direct = topological_sort([x], products)
    direct += topological_sort([arg for y in direct if y.op == "contract" for arg in y.args], products)
    operands = list(filter(None, map(_get_pole_operand, direct)))
    intervals = compute_intervals(operands)
    return any(intervals[y][0] <= 0 <= intervals[y][1] for y in operands)
