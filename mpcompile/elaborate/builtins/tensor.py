"""Defines the built-ins that construct tensors and rearrange their feature axes."""

import itertools
import math
from typing import Any

import numpy as np

from mpcompile.elaborate import indexing
from mpcompile.elaborate.builtins.registry import builtin
from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.domains import align_operands, unify_domains
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.static_values import describe_value
from mpcompile.elaborate.type_checks import (
    check_constant_size,
    check_length,
    is_tensor,
    normalize_axis,
    require_integer,
    require_list,
    require_number,
    to_shape,
    to_tensor,
)
from mpcompile.ir import Value
from mpcompile.ir import build as b


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@builtin
def reshape(frame: CallFrame, x: Any, shape: Any) -> Value:
    x, requested = to_tensor(x), [require_integer(n, "a size", -1) for n in _wrap_in_list(shape)]
    fixed_numel = math.prod(n for n in requested if n != -1)
    resolved = [x.row_numel // max(fixed_numel, 1) if n == -1 else n for n in requested]
    if requested.count(-1) > 1 or math.prod(resolved) != x.row_numel:
        fix = "`reshape` sees feature axes only, and keeps the number of their elements; one size may be -1"
        raise ElaborationError("shape", f"cannot reshape {describe_value(x)} to `{requested}`", fix)
    return b.reshape(x, resolved)


@builtin
def flatten(frame: CallFrame, x: Any) -> Value:
    return b.reshape(to_tensor(x), [to_tensor(x).row_numel])


@builtin
def transpose(frame: CallFrame, x: Any, axes: Any = None, other: Any = None) -> Value:
    """Returns `x` with the axes `axes` and `other` swapped, or with all axes permuted by the list `axes`.

    By default the last two axes are swapped.
    """
    x = to_tensor(x)
    identity = list(range(len(x.shape)))
    permutation = identity[:-2] + identity[-2:][::-1]
    if other is not None:
        swap = normalize_axis(x, axes), normalize_axis(x, other)
        permutation = [sum(swap) - axis if axis in swap else axis for axis in identity]
    elif axes is not None:
        permutation = [normalize_axis(x, axis) for axis in require_list(axes, "`axes`")]
    if sorted(permutation) != identity:
        raise ElaborationError("shape", f"`axes` must name each axis of {describe_value(x)} once")
    return b.transpose(x, permutation)


def _unify_parts(frame: CallFrame, parts: Any, function: str) -> list[Value]:
    """Returns the items of `parts` on one domain. Raises unless `parts` is a non-empty list."""
    if not isinstance(parts, list) or not parts:
        raise ElaborationError(
            "type", f"`{function}` takes a list of values, not {describe_value(parts)}", f"write `{function}([a, b])`"
        )
    return unify_domains(frame, *parts)


def _make_shape_error(function: str, parts: list[Value], fix: str) -> ElaborationError:
    return ElaborationError(
        "shape", f"cannot {function} {' and '.join(dict.fromkeys(map(describe_value, parts)))}", fix
    )


@builtin
def concat(frame: CallFrame, parts: Any, axis: Any = -1) -> Value:
    """Returns `parts` concatenated along `axis`. A scalar is treated as a vector of length 1."""
    unified = _unify_parts(frame, parts, "concat")
    if is_tensor(axis):
        raise ElaborationError("type", "`concat` takes one list", "write `concat([a, b])`")
    values = [b.with_rank(x, 1) for x in unified]
    axis = normalize_axis(values[0], axis)
    if len({(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in values}) > 1:
        raise _make_shape_error("concat", unified, f"the parts must agree on every axis but axis {axis}")
    return b.concat(values, axis)


@builtin
def stack(frame: CallFrame, parts: Any, axis: Any = 0) -> Value:
    values = _unify_parts(frame, parts, "stack")
    axis, shape = normalize_axis(values[0], axis, extra=1), values[0].shape
    if any(x.shape != shape for x in values):
        raise _make_shape_error("stack", values, "the parts must have one shape")
    return b.concat([b.reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in values], axis)


@builtin
def split(frame: CallFrame, x: Any, parts: Any, axis: Any = -1) -> list[Value]:
    """Returns `x` split along `axis`. `parts` is a number of equal parts, or a list of sizes."""
    x = to_tensor(x)
    axis = normalize_axis(x, axis)
    if not isinstance(parts, list):
        check_length(require_integer(parts, "the number of parts", 1))
    lengths = (
        [require_integer(n, "a size", 0) for n in parts]
        if isinstance(parts, list)
        else [x.shape[axis] // parts] * parts
    )
    if sum(lengths) != x.shape[axis]:
        requested = f"sizes {parts}" if isinstance(parts, list) else f"{parts} equal parts"
        raise ElaborationError("shape", f"cannot split axis {axis} of {describe_value(x)} into {requested}")
    return [b.narrow(x, axis, *bounds) for bounds in itertools.pairwise([0, *itertools.accumulate(lengths)])]


@builtin
def take(frame: CallFrame, x: Any, indices: Any, axis: Any = -1) -> Value:
    x = to_tensor(x)
    axis = normalize_axis(x, axis)
    if not is_tensor(indices):
        return indexing.apply_subscript(frame, x, [*[slice(None)] * axis, indices])
    if x.domain or axis:
        return indexing.take_dynamic(frame, x, indices, axis)
    return indexing.look_up_rows(frame, x, indices)


@builtin
def one_hot(frame: CallFrame, x: Any, num_classes: Any) -> Value:
    require_integer(num_classes, "`num_classes`", 1)
    if type(x) is int and not 0 <= x < num_classes:
        raise ElaborationError("shape", f"class {x} is not among {num_classes} classes")
    return b.cast(indexing.make_one_hot(frame, to_tensor(x), num_classes), "float")


@builtin
def zeros(frame: CallFrame, *shape: Any) -> Value:
    return b.broadcast(b.const(0.0), to_shape(shape[0] if len(shape) == 1 else list(shape)))


@builtin
def ones(frame: CallFrame, *shape: Any) -> Value:
    return b.broadcast(b.const(1.0), zeros(frame, *shape).shape)


@builtin
def eye(frame: CallFrame, n: Any) -> Value:
    check_constant_size(require_integer(n, "`n`", 0) ** 2)
    return b.const(np.eye(n))


@builtin
def arange(frame: CallFrame, start: Any, stop: Any = None, step: Any = 1) -> Value:
    start, stop = (0, start) if stop is None else (start, stop)
    if require_number(step, "`step`") == 0 or math.isinf(step):
        raise ElaborationError("argument", "`step` must be finite and not 0")
    check_constant_size(abs((require_number(stop, "`stop`") - require_number(start, "`start`")) / step))
    return b.const(np.arange(start + 0, stop + 0, step + 0))


@builtin
def linspace(frame: CallFrame, start: Any, stop: Any, steps: Any) -> Value:
    check_constant_size(require_integer(steps, "`steps`", 0))
    if math.isinf(require_number(start, "`start`")) or math.isinf(require_number(stop, "`stop`")):
        raise ElaborationError("argument", "`linspace` needs finite bounds")
    return b.const(np.linspace(start, stop, steps))


@builtin
def dot(frame: CallFrame, x: Any, y: Any) -> Value:
    x, y = align_operands(frame, x, y)
    if not x.shape or x.shape[-1:] != y.shape[-1:]:
        raise ElaborationError(
            "shape", f"`dot` needs last axes of one size, but has {describe_value(x)} and {describe_value(y)}"
        )
    return b.collapse(x * y, "sum", [-1])
