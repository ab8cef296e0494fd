"""Defines the set functions. With an `axis` argument they range over feature axes instead of segments."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from mpcompile.elaborate import operators
from mpcompile.elaborate.builtins.reduction_scope import (
    ReductionScope,
    SegmentScope,
    append_axis,
    resolve_reduction_scope,
    resolve_segment_index,
)
from mpcompile.elaborate.builtins.registry import builtin, register_builtin
from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.domains import align_operands, broadcast_to_domain, resolve_statement_edges
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.static_values import describe_value
from mpcompile.elaborate.type_checks import (
    check_length,
    is_number,
    make_type_error,
    require_integer,
    require_number,
    to_bool,
    to_float_tensor,
    to_tensor,
)
from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir.ops.reducers import get_identity

ReductionRule = Callable[[ReductionScope, Value], Value]


def _to_numeric_tensor(value: Any) -> Value:
    """Returns `value` as a tensor, with `bool` promoted to `int`."""
    return b.promote_dtypes([to_tensor(value)], "int")[0]


def _make_per_set_builtin(
    name: str, rule: ReductionRule, convert_operand: Callable[[Any], Value], empty_result: float | None = 0
) -> Callable[..., Value]:
    """Returns the built-in `name`, which applies `rule` and has one result per set.

    `empty_result` is what `rule` returns for an empty set, or None if that is not a known number.
    """

    def apply_function(
        frame: CallFrame, x: Any, *, axis: Any = None, keepdims: Any = False, empty: Any = empty_result or 0
    ) -> Value:
        x = convert_operand(x)
        scope = resolve_reduction_scope(frame, name, x, axis, keepdims)
        return scope.finalize_result(rule(scope, x), empty, empty_result)

    return apply_function


def _register_per_element_builtin(name: str, rule: ReductionRule, convert_operand: Callable[[Any], Value]) -> None:
    """Registers the built-in `name`, which applies `rule` and has one result per element."""

    def apply_function(frame: CallFrame, x: Any, *, axis: Any = None) -> Value:
        return rule(resolve_reduction_scope(frame, name, convert_operand(x), axis), convert_operand(x))

    register_builtin(name, apply_function)


def _register_reduction(name: str, operator: str | None, empty_result: float | None) -> None:
    """Registers the reduction `name`, which reduces a set, an axis or, as in Python, a list.

    A list is combined with the binary `operator`. For `min` and `max` it is None, and they also take several numbers.
    """
    reduce_over_set = _make_per_set_builtin(
        name, lambda scope, x: scope.reduce(x, name), _to_numeric_tensor, empty_result
    )

    def apply_function(
        frame: CallFrame, *xs: Any, axis: Any = None, keepdims: Any = False, empty: Any = empty_result or 0
    ) -> Any:
        is_list = len(xs) == 1 and isinstance(xs[0], list) and axis is None
        if len(xs) == 1 and not is_list:
            return reduce_over_set(frame, xs[0], axis=axis, keepdims=keepdims, empty=empty)
        parts = xs[0] if is_list else xs
        if operator and is_list:
            return functools.reduce(functools.partial(operators.apply_binary, frame, operator), parts or [empty])
        if not operator and parts and all(map(is_number, parts)):
            return (max if name == "max" else min)(parts)
        fix = f"name the axis: `{name}(x, axis = -1)`" + (
            "" if operator else f"; `{name}imum(a, b)` compares two values"
        )
        raise ElaborationError("argument", f"`{name}` takes one value", fix)

    register_builtin(name, apply_function)


def _compute_variance(scope: ReductionScope, x: Value) -> Value:
    centred = x - scope.broadcast_result(scope.mean(x))
    return scope.mean(centred * centred)


def _compute_logsumexp(scope: ReductionScope, x: Value) -> Value:
    shift = scope.max_shift(x)
    total = b.select(scope.count() > 0, scope.reduce(scope.shifted_exp(x)), 1)
    return b.select(b.equal(shift, math.inf), shift, b.pointwise("log", total) + shift)


def _compute_median(scope: ReductionScope, x: Value) -> Value:
    """Returns the lower median of `x` in each set."""
    return scope.kth(x, b.pointwise("floordiv", scope.count() - 1, 2))


def _make_first_or_last_rule(name: str) -> ReductionRule:
    def select_element(scope: ReductionScope, x: Value) -> Value:
        selected_position = scope.broadcast_result(scope.count()) - 1 if name == "last" else b.const(0)
        return b.cast(scope.reduce(b.select(b.equal(scope.position(name), selected_position), x, 0)), x.dtype)

    return select_element


def _make_arg_extremum_rule(reduction_type: str) -> ReductionRule:
    """Returns the rule of `argmax` or `argmin`: the first position that holds the extremum or a NaN."""

    def find_position(scope: ReductionScope, x: Value) -> Value:
        is_extremum = b.equal(x, scope.broadcast_result(scope.reduce(x, reduction_type))) | ~b.equal(x, x)
        return scope.reduce(
            b.select(is_extremum, scope.position(f"arg{reduction_type}"), scope.broadcast_result(scope.count())), "min"
        )

    return find_position


_register_reduction("sum", "+", 0)
_register_reduction("prod", "*", 1)
_register_reduction("max", None, None)
_register_reduction("min", None, None)
_PER_SET_FUNCTIONS: dict[str, tuple[ReductionRule, Callable[[Any], Value], float | None]] = {
    "mean": (lambda scope, x: scope.mean(x), to_float_tensor, 0),
    "var": (_compute_variance, to_float_tensor, 0),
    "std": (lambda scope, x: b.pointwise("sqrt", _compute_variance(scope, x)), to_float_tensor, 0),
    "logsumexp": (_compute_logsumexp, to_float_tensor, 0),
    "median": (_compute_median, to_float_tensor, 0),
    "first": (_make_first_or_last_rule("first"), to_tensor, 0),
    "last": (_make_first_or_last_rule("last"), to_tensor, 0),
    "argmax": (_make_arg_extremum_rule("max"), _to_numeric_tensor, None),
    "argmin": (_make_arg_extremum_rule("min"), _to_numeric_tensor, None),
}
for _name, _entry in _PER_SET_FUNCTIONS.items():
    register_builtin(_name, _make_per_set_builtin(_name, *_entry))
_register_per_element_builtin("softmax", lambda scope, x: scope.softmax(x), to_float_tensor)
_register_per_element_builtin("cumsum", lambda scope, x: scope.cumsum(x), _to_numeric_tensor)
_register_per_element_builtin("position", lambda scope, x: scope.position("position"), to_tensor)


@builtin
def count(frame: CallFrame, x: Any = None, *, axis: Any = None, empty: Any = 0) -> Any:
    """Returns the number of elements in each set, regardless of the values of `x`."""
    if axis is not None:
        return b.get_scalar_constant(resolve_reduction_scope(frame, "count", to_tensor(x), axis).count())
    if x is None and frame.set_context.index:
        x = frame.set_context.index.row_domain
    elif x is None:
        x = (
            resolve_statement_edges(frame, "`count`")
            if frame.set_context.keyword in ("message", "aggregate")
            else frame.resolve_nodes()
        )
    scope = SegmentScope(
        frame, resolve_segment_index(frame, "count", [x if isinstance(x, Value) else to_tensor(x)], has_axis=False)
    )
    return scope.finalize_result(scope.count(), empty, 0)


@builtin
def even_if_empty(frame: CallFrame, y: Any) -> Value:
    """Marks the aggregator result `y` as valid for an empty set, so that 0 does not replace it."""
    if frame.declaration.keyword != "aggregator":
        raise ElaborationError("placement", "`even_if_empty` stands only round the result of an `aggregator`")
    frame.set_context.valid_if_empty.add(to_tensor(y))
    return to_tensor(y)


@builtin
def quantile(
    frame: CallFrame,
    x: Any,
    q: Any,
    *,
    interpolation: Any = "linear",
    axis: Any = None,
    keepdims: Any = False,
    empty: Any = 0,
) -> Value:
    x = to_float_tensor(x)
    scope = resolve_reduction_scope(frame, "quantile", x, axis, keepdims)
    if not 0 <= require_number(q, "`q`") <= 1:
        raise make_type_error(q, "`q`", "between 0 and 1")
    # The position is computed in integers, so that every float dtype selects the same elements.
    numerator, denominator = Fraction(q).limit_denominator(10**9).as_integer_ratio()
    scaled = (scope.count() - 1) * numerator
    lower = b.pointwise("floordiv", scaled, denominator)
    remainder = scaled - lower * denominator
    higher = lower + (remainder > 0)
    parity = lower - 2 * b.pointwise("floordiv", lower, 2)
    rank_by_method = {"lower": lower, "higher": higher, "nearest": lower + (2 * remainder + parity > denominator)}
    if interpolation in list(rank_by_method):
        return scope.finalize_result(scope.kth(x, rank_by_method[interpolation]), empty, 0)
    if interpolation not in ("linear", "midpoint"):
        raise make_type_error(interpolation, "`interpolation`", '"linear", "lower", "higher", "nearest" or "midpoint"')
    low, high = scope.kth(x, lower), scope.kth(x, higher)
    weight = remainder / denominator if interpolation == "linear" else b.const(0.5)
    return scope.finalize_result(b.select(remainder > 0, (1 - weight) * low + weight * high, low), empty, 0)


def _fill_slots_by_rank(
    scope: ReductionScope, x: Value, rank: Value, k: Any, empty: Any, has_ties: bool = False
) -> Value:
    """Returns `k` slots per set, where slot j holds the element of `x` whose `rank` is j.

    With `has_ties`, n tied elements share one rank and fill n slots.
    """
    check_length(require_integer(k, "`k`", 1))
    slot, rank = b.const(np.arange(k)), append_axis(rank)
    if not has_ties:
        result = scope.reduce(b.select(b.equal(rank, slot), append_axis(x), 0))
        return scope.finalize_slots(b.cast(result, x.dtype), empty)
    slot_rank = scope.reduce(b.select(rank <= slot, rank, -1), "max")
    is_in_slot = b.equal(rank, scope.broadcast_result(slot_rank)) & (slot < scope.broadcast_result(scope.count()))
    if x.dtype == "float":
        tie_count = b.pointwise("maximum", scope.reduce(b.cast(is_in_slot, "int")), 1)
        result = scope.reduce(b.select(is_in_slot, append_axis(x), 0)) / tie_count
    else:  # Tied elements are equal, so take their maximum: an integer sum could overflow.
        tied_value = scope.reduce(b.select(is_in_slot, append_axis(x), get_identity("max", "int")), "max")
        result = b.select(slot < scope.count(), tied_value, 0)
    return scope.finalize_slots(b.cast(result, x.dtype), empty)


def _to_sort_key(frame: CallFrame, scope: ReductionScope, x: Value, value: Any) -> Value:
    """Returns `value` as a sort key for the elements of `x`. Over segments, a key is one number per row."""
    key = _to_numeric_tensor(value)
    if not isinstance(scope, SegmentScope):
        return align_operands(frame, key, x)[0]
    if key.row_numel != 1:
        raise ElaborationError("shape", f"a key is one number per element, but this is {describe_value(key)}")
    return broadcast_to_domain(frame, key, x.domain)


@builtin
def top_k(frame: CallFrame, x: Any, k: Any, by: Any = None, *, axis: Any = None, empty: Any = 0) -> Value:
    """Returns the `k` greatest elements of `x` per set, compared by the key `by` and then by `x` itself.

    Over segments, the default key is the last feature of `x`.
    """
    x = to_tensor(x)
    scope = resolve_reduction_scope(frame, "top_k", x, axis)
    if by is not None:
        keys = [_to_sort_key(frame, scope, x, by), x]
    elif axis is None and x.row_numel > 1:
        keys = [b.narrow(b.reshape(x, [x.row_numel]), 0, x.row_numel - 1, x.row_numel), x]
    else:
        keys = [x]
    return _fill_slots_by_rank(scope, x, scope.rank(keys), k, empty, has_ties=True)


@builtin
def sort_by(
    frame: CallFrame, x: Any, key: Any, k: Any, *, descending: Any = True, axis: Any = None, empty: Any = 0
) -> Value:
    """Returns the first `k` elements of `x` per set in the order of `key`. Ties stay in storage order."""
    x = to_tensor(x)
    scope = resolve_reduction_scope(frame, "sort_by", x, axis)
    key = _to_sort_key(frame, scope, x, key)
    if not to_bool(descending):
        key = -key if key.dtype == "float" else -1 - key  # Negating the minimum int64 overflows.
    return _fill_slots_by_rank(scope, x, scope.rank([key, -scope.position("sort_by")]), k, empty)


@builtin
def sequence(frame: CallFrame, x: Any, k: Any, *, axis: Any = None, empty: Any = 0) -> Value:
    """Returns the first `k` elements of `x` per set in storage order."""
    scope = resolve_reduction_scope(frame, "sequence", to_tensor(x), axis)
    return _fill_slots_by_rank(scope, to_tensor(x), scope.position("sequence"), k, empty)
