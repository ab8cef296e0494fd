"""Rewrites folds that compute a sum, a product or an extremum into segment reductions."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.ops.control_flow import inline_body, make_block_arguments
from mpcompile.ir.ops.reducers import COMBINER_OPS, get_identity
from mpcompile.ir.traversal import find_dependents, topological_sort
from mpcompile.transforms.rewriter import Rewriter, rule

_REDUCTION_TYPES = {op: reduction_type for reduction_type, op in COMBINER_OPS.items()}


@dataclass(frozen=True)
class _Update:
    """A value that equals the fold's state combined, by `reduction_type`, with a `term` that reads no state."""

    reduction_type: str
    term: Value


_Updates = Mapping[Value, _Update | None]
"""The update that each value of a fold's body equals. None represents the unmodified state."""


def _extend_update(update: _Update | None, reduction_type: str, term: Value) -> _Update | None:
    """Returns `update` further combined with `term`, or None if its reduction type is not `reduction_type`."""
    if update is None:
        return _Update(reduction_type, term)
    return (
        _Update(reduction_type, b.pointwise(COMBINER_OPS[reduction_type], update.term, term))
        if update.reduction_type == reduction_type
        else None
    )


def _match_combiner(y: Value, updates: _Updates, stateful: Container[Value]) -> _Update | None:
    """Returns the update that the `add`, `mul`, `maximum` or `minimum` `y` equals, or None.

    One operand must be in `updates`, and the other must not be `stateful`.
    """
    state, term = y.args if y.args[0] in updates else y.args[::-1]
    return (
        _extend_update(updates[state], _REDUCTION_TYPES[y.op], term)
        if state in updates and term not in stateful
        else None
    )


def _match_inverse_combiner(y: Value, updates: _Updates, stateful: Container[Value]) -> _Update | None:
    """Returns the update that the `sub` or `div` `y` equals, as a sum or a product, or None."""
    state, term = y.args
    if state not in updates or term in stateful:
        return None
    return _extend_update(updates[state], *(("sum", -term) if y.op == "sub" else ("prod", 1 / term)))


def _match_select(y: Value, updates: _Updates, stateful: Container[Value]) -> _Update | None:
    """Returns the update that the selection `y` equals if its branches have one reduction type, or None."""
    condition, *branches = y.args
    if condition in stateful:
        return _match_extremum_select(y, updates, stateful)
    if not all(x in updates for x in branches):
        return None
    parts = [updates[x] for x in branches]
    reduction_types = {part.reduction_type for part in parts if part}
    if len(reduction_types) != 1:
        return None
    [reduction_type] = reduction_types
    on_true, on_false = (
        part.term if part else b.const(get_identity(reduction_type, y.dtype), y.dtype) for part in parts
    )
    return _Update(reduction_type, b.select(condition, on_true, on_false, y.op))


def _match_extremum_select(y: Value, updates: _Updates, stateful: Container[Value]) -> _Update | None:
    """Returns the update that `y` equals if it is an extremum written as a selection, or None.

    For example, `where(x > state, x, state)` is a maximum that skips NaN.
    """
    condition, term, state = y.args
    if condition.op not in ("lt", "le") or set(condition.args) != {term, state}:
        return None
    if state not in updates or term in stateful:
        return None
    reduction_type = "max" if condition.args[0] is state else "min"
    return _extend_update(
        updates[state], reduction_type, b.where(b.equal(term, term), term, get_identity(reduction_type, y.dtype))
    )


_UPDATE_MATCHERS: dict[str, Callable[[Value, _Updates, Container[Value]], _Update | None]] = {
    **dict.fromkeys(_REDUCTION_TYPES, _match_combiner),
    **dict.fromkeys(["sub", "div"], _match_inverse_combiner),
    **dict.fromkeys(["select", "where"], _match_select),
}


def simplify_fold(value: Value) -> Value | None:
    """Returns a segment reduction that equals the fold `value`, or None if its step is not a reduction's update."""
    index, *args = value.args
    steps, state = value.attrs["steps"], value.attrs["state"]
    step, states = steps[state], make_block_arguments(args)[: len(steps)]
    order = topological_sort([step])
    stateful = find_dependents(order, set(states))
    updates: dict[Value, _Update | None] = {states[state]: None}
    for y in order:
        matched_update = (
            _UPDATE_MATCHERS[y.op](y, updates, stateful) if y in stateful and y.op in _UPDATE_MATCHERS else None
        )
        if matched_update:
            updates[y] = matched_update
    if step not in updates:
        return None
    update, start = updates[step], args[state]
    if update is None:
        return start
    # The term reads no state, so any value on the domain of `index` can be substituted for the states.
    unused = [b.gather(x, index) for x in args[: len(steps)]]
    [term] = inline_body([update.term], [*unused, *args[len(steps) :]], index.row_domain)
    result = b.reduce(b.broadcast(term, value.shape), index, update.reduction_type)
    starts_at_identity = b.get_scalar_constant(start) == get_identity(update.reduction_type, value.dtype)
    return result if starts_at_identity else b.pointwise(COMBINER_OPS[update.reduction_type], start, result)


@rule(p.fold())
def replace_fold_by_reduction(_: Rewriter, y: Value) -> Value | None:
    return simplify_fold(y)


RULES = (replace_fold_by_reduction,)
