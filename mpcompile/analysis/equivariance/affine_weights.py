"""Represents the elements of values as polynomials, to prove that the weights of a combination of points sum to 1."""

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from mpcompile.analysis.arrays import LAYOUT_OPS, apply_layout_op, compress_constant_axes, map_elements, prepend_axes
from mpcompile.analysis.equivariance.polynomials import (
    ONE,
    Atom,
    Polynomial,
    compute_reciprocal,
    gather_polynomial,
    make_constant,
    make_symbol,
    make_unknown,
    sum_over_segments,
)
from mpcompile.analysis.intervals import may_be_infinite
from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir.composites import NONZERO_SUM
from mpcompile.ir.properties import is_surjective
from mpcompile.ir.traversal import PredicateSet, topological_sort

MAX_TERMS = 64
MAX_ELEMENTS = 4096
_ADDITIVE_OPS = ("add", "sub", "neg")
_COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq}
_COPY_OPS = ("gather", "spread", "reshape", "broadcast")


def sum_over_axes(x: np.ndarray, shape: tuple[int, ...], axes: tuple[int, ...]) -> np.ndarray:
    """Returns the sum of `x` over `axes`, which are first broadcast to their sizes in `shape` and kept with size 1."""
    x = np.broadcast_to(x, [n if axis in axes else x.shape[axis] for axis, n in enumerate(shape)])
    return reduce(lambda y, axis: np.add.reduce(y, axis, keepdims=True), axes, x)


def _get_counted_index(x: Value) -> Value | None:
    """Returns the segment index if `x` is a `count`, possibly reshaped or cast to a number, otherwise None."""
    while x.op in ("reshape", "cast") and x.dtype != "bool":
        x = x.args[0]
    return x.args[0] if x.op == "count" else None


def _is_positive_sum(x: Value) -> bool:
    """Returns whether `x` is a sum of exponentials of finite values, like the denominator of an unmasked softmax."""
    return x.op == "collapse" and x.attrs["kind"] == "sum" and x.args[0].op == "exp" and not may_be_infinite(x)


class WeightAnalysis:
    """Computes and caches a polynomial for each element of a value.

    `opaque_values` are treated as unknowns, and the indices in `surjective_indices` are assumed to have no empty
    segment.
    """

    def __init__(self, opaque_values: set[Value], surjective_indices: set[Value]) -> None:
        self.opaque_values, self.surjective_indices = opaque_values, surjective_indices
        self._cache: dict[Value, np.ndarray] = {}

    def get_nonempty_indicator(self, index: Value) -> Polynomial:
        """Returns the polynomial that is 1 for a non-empty segment of `index` and 0 for an empty one."""
        return (
            ONE
            if index in self.surjective_indices or is_surjective(index)
            else make_symbol(Atom("nonempty", None, index))
        )

    def sum_segments(self, x: Polynomial, index: Value) -> Polynomial:
        return sum_over_segments(x, index, self.get_nonempty_indicator(index))

    def _get_inverse_count(self, index: Value) -> Polynomial:
        """Returns the polynomial for 1 / (size of the segment of `index`), which is 0 for an empty segment."""
        return self.get_nonempty_indicator(index) * compute_reciprocal(self.sum_segments(ONE, index))

    def apply_linear_op(self, y: Value, *arrays: np.ndarray) -> np.ndarray:
        """Returns the polynomials of `y`, a linear or value-preserving op, given those of its operands in `arrays`."""
        if y.op in LAYOUT_OPS:
            return apply_layout_op(y, *arrays)
        if y.op in _ADDITIVE_OPS:
            return map_elements(getattr(operator, y.op), *arrays)
        if y.op == "collapse":
            return sum_over_axes(arrays[0], y.args[0].shape, y.attrs["axes"])
        index = y.args[-1]
        rules: dict[str, Callable[[Polynomial], Polynomial]] = {
            **dict.fromkeys(["spread", "cast", "variable"], lambda x: x),
            "gather": lambda x: gather_polynomial(x, index),
            "reduce": lambda x: self.sum_segments(x, index),
            "mean": lambda x: self.sum_segments(x, index) * self._get_inverse_count(index),
        }
        return map_elements(rules[y.op], arrays[0])

    def apply_select(self, y: Value, if_true: np.ndarray, if_false: np.ndarray) -> np.ndarray:
        """Returns the polynomials of the select `y` as `c * if_true + (1 - c) * if_false`, for its condition `c`."""
        training = np.array(make_unknown("training", varies=False, flag=True))
        condition = training if y.op == "phase" else self.compute_polynomials(y.args[0])
        return map_elements(lambda c, u, v: c * u + (ONE - c) * v, condition, if_true, if_false)

    def compute_reciprocals(self, x: Value) -> np.ndarray:
        """Returns the polynomials of `1 / x`, recognising guarded denominators such as `maximum(count, 1)`."""
        copies = []
        while x not in self.opaque_values and (x.op in _COPY_OPS or (x.op == "cast" and x.dtype == "float")):
            copies.append(x)
            x = x.args[0]
        if (match := NONZERO_SUM.match(x)) and _is_positive_sum(match.total):
            x = match.total
        is_clamped = (
            x.op == "maximum"
            and b.get_scalar_constant(x.args[1]) == 1
            and self.opaque_values.isdisjoint(topological_sort([x]))
        )
        index = _get_counted_index(x.args[0]) if is_clamped else None
        if index is None:
            result = map_elements(compute_reciprocal, self.compute_polynomials(x))
        else:
            result = prepend_axes(
                np.array(self._get_inverse_count(index) + ONE - self.get_nonempty_indicator(index)), len(x.shape)
            )
        for copy in reversed(copies):
            result = self.apply_linear_op(copy, result)
        return result

    def _match_emptiness_test(self, y: Value) -> Polynomial | None:
        """Returns the polynomial of `y` if it is a comparison that only tests a segment for emptiness, or None."""
        if y.op not in _COMPARISONS:
            return None
        for count, bound in (y.args, y.args[::-1]):
            index, limit = _get_counted_index(count), b.get_scalar_constant(bound)
            if index is not None and limit is not None and 0 <= limit <= 1:
                sizes = {count: np.arange(3), bound: np.array(limit)}
                empty, one, more = map(int, _COMPARISONS[y.op](*(sizes[x] for x in y.args)))
                if one == more:
                    return make_constant(empty) + make_constant(one - empty) * self.get_nonempty_indicator(index)
        return None

    def _get_operands(self, y: Value) -> tuple[Value, ...]:
        """Returns the operands from which the polynomials of `y` are computed. If there are none, `y` is atomic."""
        if y in self.opaque_values or y.row_numel > MAX_ELEMENTS or y.row_numel == 0:
            return ()
        if y.op in ("mul", "and", "not", "select", "where", "phase", "div"):
            return y.args
        if y.op == "cast":
            return y.args if y.dtype == "float" or y.args[0].dtype == "bool" else ()
        if y.op in ("gather", "spread", "mean") or y.attrs.get("kind") == "sum":
            return y.args[:1]
        return y.args if y.op in LAYOUT_OPS or y.op in _ADDITIVE_OPS else ()

    def _make_atoms(self, y: Value) -> np.ndarray:
        """Returns the polynomials of `y` without expanding its operands: constants, counts or new symbols."""
        polynomial = None if y in self.opaque_values else self._match_emptiness_test(y)
        if y.op == "count":
            polynomial = self.sum_segments(ONE, y.args[0])
        if polynomial is not None:
            return prepend_axes(np.array(polynomial), len(y.shape))
        if y.op == "const" and np.isfinite(b.get_const_array(y)).all():
            return map_elements(make_constant, compress_constant_axes(b.get_const_array(y).astype(float)))
        element_indices = np.arange(y.row_numel).reshape(y.shape)
        if y.op == "softmax" and y not in self.opaque_values and not may_be_infinite(y.args[0]):
            return map_elements(lambda i: make_symbol(Atom("share", (y, i), y.args[1])), element_indices)
        return map_elements(lambda i: make_unknown((y, i), y.domain is not None, y.dtype == "bool"), element_indices)

    def _combine_operands(self, y: Value, *arrays: np.ndarray) -> np.ndarray:
        """Returns the polynomials of `y`, given those of its operands in `arrays`."""
        if y.op in ("select", "where", "phase"):
            return self.apply_select(y, *arrays[-2:])
        if y.op in ("mul", "and", "div"):
            return map_elements(
                operator.mul, arrays[0], self.compute_reciprocals(y.args[1]) if y.op == "div" else arrays[1]
            )
        if y.op == "not":
            return map_elements(ONE.__sub__, arrays[0])
        return self.apply_linear_op(y, *arrays)

    def compute_polynomials(self, x: Value) -> np.ndarray:
        """Returns an array with a polynomial for each element of `x`."""
        for y in topological_sort([x], PredicateSet(lambda y: y in self._cache or not self._get_operands(y))):
            if y not in self._cache and y.dtype != "domain":
                operands = [self._cache[arg] for arg in self._get_operands(y)]
                array = self._combine_operands(y, *operands) if operands else self._make_atoms(y)
                is_within_limit = all(len(element.terms) <= MAX_TERMS for element in array.flat)
                self._cache[y] = compress_constant_axes(array) if is_within_limit else self._make_atoms(y)
        return self._cache[x]
