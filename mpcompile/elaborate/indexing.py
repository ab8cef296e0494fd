"""Evaluates subscripts: list items, feature axes, gathers such as `h[src]`, and table lookups."""

import itertools
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from mpcompile.elaborate.constants import evaluate_constant
from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.domains import broadcast_to_domain, unify_domains
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.static_values import describe_value, format_domain
from mpcompile.elaborate.type_checks import (
    check_constant_size,
    check_length,
    is_tensor,
    make_type_error,
    require_integer,
    to_tensor,
)
from mpcompile.ir import Value, make
from mpcompile.ir import build as b

_ONLY_FEATURES_HINT = "indices see feature axes only; nodes, edges and graphs are not an axis"


def apply_subscript(frame: CallFrame, value: Any, indices: Sequence[Any]) -> Any:
    first, *rest = indices
    if isinstance(value, list) and not rest and not is_tensor(first):
        return value[first if isinstance(first, slice) else _normalize_index(first, len(value), describe_value(value))]
    x = to_tensor(value, "what is indexed")
    if not is_tensor(first):
        return _index_features(x, indices)
    if x.domain or (first.type.target and not x.shape):
        return _index_features(_gather_by_index(frame, x, first), rest)
    return _index_features(look_up_rows(frame, x, first), [slice(None)] * len(first.shape) + rest)


def _normalize_index(index: Any, size: int, container: str, fix: str = "") -> int:
    """Returns `index` as a non-negative index below `size`, or raises an error that names `container`."""
    if not -size <= require_integer(index, "an index") < size:
        raise ElaborationError("shape", f"index {index} is outside {container}", fix)
    return index % size


def _gather_by_index(frame: CallFrame, x: Value, index: Value) -> Value:
    """Returns the rows of `x` that the structure index `index` selects, as in `h[src]`."""
    if index.type.target is None:
        fix = "`take(x, k, axis = 0)` picks a feature; a node value is read as `h[src]` or `h[dst]`"
        raise ElaborationError("domain", f"{describe_value(x)} cannot be indexed by {describe_value(index)}", fix)
    if x.domain and x.domain is not index.target and x.domain.category != "graphs":
        message = f"this index points to `{format_domain(index.target)}`, but the value is {describe_value(x)}"
        fix = (
            "an edge value needs no index"
            if x.row_domain.category == "edges"
            else "check `src` against `dst`, and the `over`"
        )
        raise ElaborationError("domain", message, fix)
    return b.gather(broadcast_to_domain(frame, x, index.target), index)


def look_up_rows(frame: CallFrame, table: Value, key: Value) -> Value:
    """Returns `table[key]` for a `table` without a domain and an integer `key`, with a bounds check."""
    if key.dtype != "int":
        raise make_type_error(key, "a key", "`int`", "declare the input as `node int`, or convert it with `int(...)`")
    if not table.shape or not table.shape[0]:
        raise ElaborationError("shape", f"{describe_value(table)} has no rows to look up")
    if not key.domain:
        return take_dynamic(frame, table, key, 0)
    span, _ = frame.skip_prelude_calls(frame.span)
    file = "".join(character if character.isprintable() else "?" for character in PurePath(span.file).name)
    location = f"{file}:{span.line}:{span.column}"
    if not key.shape:
        return b.lookup(table, key, location)
    check_length(key.row_numel)
    flat = b.reshape(key, [key.row_numel])
    rows = [b.lookup(table, b.reshape(b.narrow(flat, 0, i, i + 1), ()), location) for i in range(key.row_numel)]
    shape = key.shape + table.shape[1:]
    if not rows:
        return b.full(table.type.replace(shape=shape, domain=key.domain), 0)
    return b.reshape(b.concat([b.reshape(row, [row.row_numel]) for row in rows]), shape)


def make_one_hot(frame: CallFrame, key: Value, size: int) -> Value:
    """Returns a boolean value with a new last axis of length `size` that is true at the bounds-checked `key`."""
    if key.dtype != "int":
        raise make_type_error(key, "a key", "`int`", "convert it with `int(...)`")
    check_constant_size(size)
    classes = b.const(np.arange(size))
    key = look_up_rows(frame, classes, key) if key.domain else _check_key_bounds(frame, key, size)
    return b.equal(b.reshape(key, (*key.shape, 1)), classes)


def _check_key_bounds(frame: CallFrame, key: Value, size: int) -> Value:
    """Returns `key`, which has no domain, checked to be a valid index below `size`.

    A constant is checked at compile time. Any other key is converted to rows and checked at run time.
    """
    array = evaluate_constant(frame, key)
    if array is None:
        rows = make("as_rows", b.reshape(key, [key.row_numel]), make("table_rows", size=key.row_numel))
        return b.reshape(make("as_table", look_up_rows(frame, b.const(np.arange(size)), rows)), key.shape)
    if len(out_of_range := array[(array < 0) | (array >= size)]):
        raise ElaborationError("shape", f"index {out_of_range[0]} is outside a table of {size} rows")
    return key


def take_dynamic(frame: CallFrame, x: Value, key: Value, axis: int) -> Value:
    """Returns NumPy's `take` of `x` along the feature axis `axis`, for a `key` that is a run-time value."""
    x, key = unify_domains(frame, x, key)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    mask = b.reshape(make_one_hot(frame, key, size), (key.row_numel, size, *[1] * len(after)))
    masked = b.select(mask, b.reshape(x, (*before, 1, size, *after)), 0)
    return b.cast(b.reshape(b.collapse(masked, "sum", [axis + 1]), before + key.shape + after), x.dtype)


def take_static(x: Value, axis: int, positions: Sequence[Any]) -> Value:
    """Returns the features of `x` at the constant `positions` along `axis`."""
    check_length(len(positions))
    positions = [
        _normalize_index(i, x.shape[axis], f"axis {axis} of {describe_value(x)}", _ONLY_FEATURES_HINT)
        for i in positions
    ]
    runs = [[i for _, i in run] for _, run in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0])]
    return b.concat([b.narrow(x, axis, run[0], run[-1] + 1) for run in runs] or [b.narrow(x, axis, 0, 0)], axis)


def _index_features(x: Value, indices: Sequence[Any]) -> Value:
    """Returns `x` with NumPy-style compile-time `indices` applied to its feature axes."""
    unindexed_count = len(x.shape) - sum(index is not None and index is not ... for index in indices)
    if unindexed_count < 0:
        raise ElaborationError("shape", f"too many indices for {describe_value(x)}", _ONLY_FEATURES_HINT)
    if sum(index is ... for index in indices) > 1 or sum(isinstance(index, list) for index in indices) > 1:
        raise ElaborationError("shape", "a subscript holds at most one `...` and one list")
    shape: list[int] = []
    axis = 0
    for index in (
        expanded for item in indices for expanded in ([slice(None)] * unindexed_count if item is ... else [item])
    ):
        if index is None:
            shape.append(1)
            continue
        x = _index_axis(x, axis, index)
        shape += [x.shape[axis]] * isinstance(index, slice | list)
        axis += 1
    return b.reshape(x, (*shape, *x.shape[axis:]))


def _index_axis(x: Value, axis: int, index: Any) -> Value:
    """Returns `x` indexed along `axis` by an integer, list or slice. The axis is not removed."""
    if is_tensor(index):
        raise ElaborationError("type", "only the first index can be a value", f"write `take(x, k, axis = {axis})`")
    if not isinstance(index, slice):
        return take_static(x, axis, index if isinstance(index, list) else [index])
    span = range(x.shape[axis])[index]
    return b.narrow(x, axis, span.start, span.start + len(span)) if span.step == 1 else take_static(x, axis, span)
