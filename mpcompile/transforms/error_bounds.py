"""First-order error bounds for values that are computed from rounded points, vectors and eigenvectors."""

import functools
import operator
from collections.abc import Sequence
from enum import Enum, auto

from mpcompile.ir import OPS, Program, Value
from mpcompile.ir import build as b
from mpcompile.ir.autodiff import VjpContext
from mpcompile.ir.tolerances import make_epsilon, make_norm
from mpcompile.ir.traversal import PredicateSet, topological_sort

_RESULT_EPSILONS = 8
"""The tolerance for the arithmetic itself, relative to the result."""
_EIGENSOLVER_ERROR = 2.0**-40
_COPYING_OPS = ("reshape", "transpose", "broadcast", "slice", "gather", "spread", "mean", "match")


class NoBound(Enum):
    """The reason why a value has no error bound."""

    EXACT = auto()
    """The value reads no point, vector or eigenvector, except through a discrete result."""
    UNKNOWN = auto()
    """The value reads one through an op without a rule, or a product with weights, whose bound is too loose to use."""


def _make_magnitude(x: Value) -> Value:
    return b.pointwise("abs", x)


def _bound_pointwise(y: Value, bounds: Sequence[Value | None]) -> Value | NoBound:
    """Returns the bound of the pointwise op `y`: the sum of its operands' `bounds` times its absolute derivatives."""
    vjp_rule = OPS[y.op].vjp_rule
    if vjp_rule is None:
        return NoBound.UNKNOWN
    terms = [vjp_rule(VjpContext(nan_safe=False), bound, y, i) for i, bound in enumerate(bounds) if bound]
    magnitudes = [_make_magnitude(term) for term in terms if term]
    return functools.reduce(operator.add, magnitudes) if magnitudes else NoBound.EXACT


def _bound_contraction(y: Value, bounds: Sequence[Value | None]) -> Value | NoBound:
    """Returns the bound of the contraction `y` from its operands' `bounds`, or UNKNOWN for a product with weights."""
    if any(not bound and not x.domain and x.op != "const" for x, bound in zip(y.args, bounds, strict=True)):
        return NoBound.UNKNOWN
    u, v = map(_make_magnitude, y.args)
    terms = [y.with_operands(*pair) for pair in ((bounds[0], v), (u, bounds[1])) if pair[0] and pair[1]]
    return functools.reduce(operator.add, terms)


def _propagate_bounds(y: Value, bounds: Sequence[Value | None]) -> Value | NoBound:
    """Returns the bound of `y` from its operands' `bounds`. None marks an exact operand; at least one is inexact."""
    first, reduction_type = bounds[0], y.attrs.get("kind")
    if first and (y.op in _COPYING_OPS or reduction_type == "sum" or y.op == "detach"):
        return y.with_operands(first, *y.args[1:])
    if first and reduction_type in ("max", "min"):
        return y.with_attrs(kind="max").with_operands(first, *y.args[1:])
    if first and y.op == "kth":
        return b.reduce(first, y.args[2], "max")
    if first and y.op == "softmax":
        return y * (first + b.gather(b.reduce(y * first, y.args[1]), y.args[1]))
    if y.op == "concat":
        return y.with_operands(*(bound or b.full(x.type, 0) for x, bound in zip(y.args, bounds, strict=True)))
    if y.op == "contract":
        return _bound_contraction(y, bounds)
    return _bound_pointwise(y, bounds) if y.op_category == "element" else NoBound.UNKNOWN


class ErrorBounds:
    """Builds the error bound of each value, in units of the machine epsilon, as a value of the same type."""

    def __init__(self, program: Program, ignore_unknown: bool = False, include_sums: bool = False) -> None:
        """Takes the sources of error from the geometric inputs of `program`.

        With `ignore_unknown`, a value without a bound counts as exact, so its users get a partial bound. With
        `include_sums`, a segment sum has a summation-order error even if its terms are exact.
        """
        self._ignore_unknown, self._include_sums = ignore_unknown, include_sums
        self._geometric_types = {
            port.value: port.geometric_type for port in program.inputs if port.geometric_type != "plain"
        }
        self._bounds: dict[Value, Value | NoBound] = {}

    def _build_bound(self, y: Value) -> Value | NoBound:
        """Returns the bound of `y`, whose operands' bounds must be cached already."""
        if y.op == "eigenvectors" or self._geometric_types.get(y) == "eigenvector":
            return 1 + _EIGENSOLVER_ERROR / make_epsilon(y)
        if y in self._geometric_types:
            return b.reshape(make_norm(y), (*y.shape[:-1], 1))
        bounds = [self._bounds[x] for x in y.args] if y.dtype == "float" else []
        is_sum = bool(bounds) and (y.op == "mean" or (y.op == "reduce" and y.attrs["kind"] == "sum"))
        if self._include_sums and is_sum and not isinstance(bounds[0], Value):
            return y.with_operands(_make_magnitude(y.args[0]), y.args[1])
        if NoBound.UNKNOWN in bounds and not self._ignore_unknown:
            return NoBound.UNKNOWN
        operand_bounds = [bound if isinstance(bound, Value) else None for bound in bounds]
        return _propagate_bounds(y, operand_bounds) if any(operand_bounds) else NoBound.EXACT

    def get_bound(self, x: Value) -> Value | NoBound:
        """Returns the error bound of `x`, building and caching it on first use."""
        for y in topological_sort([x], PredicateSet(lambda y: y in self._bounds or y.dtype != "float")):
            if y not in self._bounds:
                bound = self._build_bound(y)
                self._bounds[y] = b.expand_to(bound, y.shape, y.domain) if isinstance(bound, Value) else bound
        return self._bounds[x]

    def build_tolerance(self, *operands: Value) -> Value | None:
        """Returns the largest difference of `operands` that rounding explains, or None if it is unknown or 0."""
        bounds = [self.get_bound(x) for x in operands]
        bounded = [(x, bound) for x, bound in zip(operands, bounds, strict=True) if isinstance(bound, Value)]
        if not bounded or (NoBound.UNKNOWN in bounds and not self._ignore_unknown):
            return None
        terms = [make_epsilon(x) * (bound + _RESULT_EPSILONS * _make_magnitude(x)) for x, bound in bounded]
        tolerance = b.detach(functools.reduce(operator.add, terms))
        return b.select(b.is_finite(tolerance), tolerance, 0)

    def find_ties(self, u: Value, v: Value) -> Value | None:
        """Returns the mask of the elements where `u` and `v` are within their tolerance, or None if they have none."""
        tolerance = self.build_tolerance(u, v)
        return tolerance and _make_magnitude(u - v) <= tolerance
