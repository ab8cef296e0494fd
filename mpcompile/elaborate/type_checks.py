"""Checks and converts the operands of operations. In each function, `subject` names the operand in error messages."""

import math
from typing import Any

from mpcompile.elaborate.errors import (
    MAX_CONSTANT_ELEMENTS,
    MAX_ELEMENTS,
    MAX_ITEMS,
    MAX_LIST_DEPTH,
    MAX_RANK,
    ElaborationError,
)
from mpcompile.elaborate.static_values import Builtin, Declaration, Initialiser, Layer, describe_value, flatten_lists
from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir.value import Shape


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def is_tensor(value: Any) -> bool:
    return isinstance(value, Value) and value.dtype != "domain"


def is_edge_set(value: Any) -> bool:
    return isinstance(value, Value) and value.category == "edges"


def make_type_error(value: Any, subject: str, expected: str, fix: str = "") -> ElaborationError:
    return ElaborationError("type", f"{subject} must be {expected}, but it is {describe_value(value)}", fix)


def to_tensor(value: Any, subject: str = "the operand") -> Value:
    """Returns `value` as an IR tensor. A number or a nested list of numbers becomes a constant."""
    if is_tensor(value):
        return value
    if all(map(is_number, flatten_lists(value))):
        try:
            return b.const(value)
        except ValueError:
            raise ElaborationError("shape", "the rows of this list differ in length") from None
    fix = ""
    if isinstance(value, list):
        fix = "join values with `concat([...])` or `stack([...])`, or unpack them with `let a, b = ...`"
    elif isinstance(value, Layer | Builtin | Declaration):
        fix = "call it on a value"
    elif isinstance(value, Initialiser):
        fix = "an initialiser stands alone after `param name: [shape] =`"
    raise make_type_error(value, subject, "a value", fix)


def to_float_tensor(value: Any, subject: str = "the operand") -> Value:
    return b.cast(to_tensor(value, subject), "float")


def to_bool_tensor(value: Any, subject: str) -> Value:
    """Returns `value` as an IR tensor, or raises unless its dtype is `bool`."""
    tensor = to_tensor(value, subject)
    if tensor.dtype != "bool":
        raise make_type_error(value, subject, "`bool`", "compare it, as in `x > 0`")
    return tensor


def require_static(value: Any, subject: str, fix: str = "") -> Any:
    """Returns `value`, or raises if it is a run-time tensor."""
    if is_tensor(value):
        raise ElaborationError(
            "compile-time", f"{subject} must be known at compile time, but it is {describe_value(value)}", fix
        )
    return value


def to_bool(value: Any, subject: str = "the condition") -> bool:
    """Returns the truth value of `value`, which must be known at compile time."""
    return bool(require_static(value, subject, "`where(condition, a, b)` chooses at run time"))


def require_number(value: Any, subject: str) -> float:
    if not is_number(require_static(value, subject)) or math.isnan(value):
        raise make_type_error(value, subject, "a number")
    return float(value)


def require_integer(value: Any, subject: str, minimum: int | None = None) -> int:
    if type(require_static(value, subject)) is not int:
        raise make_type_error(
            value, subject, "an integer", "divide with `//`, or use `int(...)`" if type(value) is float else ""
        )
    if minimum is not None and value < minimum:
        raise make_type_error(value, subject, f"at least {minimum}")
    return value


def require_list(value: Any, subject: str) -> list[Any]:
    if not isinstance(value, list):
        raise make_type_error(value, subject, "a list", "write `range(n)` to count" if type(value) is int else "")
    return value


def require_edge_set(value: Any, subject: str) -> Value:
    if not is_edge_set(value):
        raise make_type_error(value, subject, "an edge set")
    return value


def to_shape(value: Any, subject: str = "a size") -> Shape:
    """Returns the size or list of sizes `value` as a shape that is within the limits."""
    return check_shape_limits(
        tuple(require_integer(n, subject, 0) for n in (value if isinstance(value, list) else [value]))
    )


def check_shape_limits(shape: Shape) -> Shape:
    """Returns `shape`, or raises if it exceeds `MAX_RANK` or `MAX_ELEMENTS`."""
    if len(shape) > MAX_RANK or math.prod(max(n, 1) for n in shape) > MAX_ELEMENTS:
        limit = f"{MAX_RANK} feature axes and {MAX_ELEMENTS:,} elements"
        raise ElaborationError("limit", f"the shape {list(shape)} is too large: a value has at most {limit}")
    return shape


def normalize_axis(x: Value, axis: Any, extra: int = 0) -> int:
    """Returns the feature `axis` of `x` as a non-negative index. With `extra = 1`, it is the index of a new axis."""
    rank = len(x.shape) + extra
    if not -rank <= require_integer(axis, "`axis`") < rank:
        fix = "`axis` counts feature axes only, from 0; nodes, edges and graphs are not an axis"
        raise ElaborationError("shape", f"{describe_value(x)} has no axis {axis}", fix)
    return axis % rank


class NumericData(list[int | float]):
    """Numbers that the caller passes, such as a degree histogram. The limit on constants applies, not that on lists."""


def check_limits(value: Any) -> Any:
    """Returns the compile-time `value`, or raises if it exceeds 64 bits, `MAX_ITEMS` or `MAX_LIST_DEPTH`."""
    if type(value) is int and abs(value) >= 2**63:
        raise ElaborationError("limit", "this integer does not fit in 64 bits")
    items, item_count = [value], 0
    for _ in range(MAX_LIST_DEPTH + 1):
        items = [x for x in items if not isinstance(x, NumericData)]
        check_length(item_count := item_count + sum(len(x) for x in items if isinstance(x, list | str)))
        items = [item for x in items if isinstance(x, list) for item in x]
        if not items:
            return value
    raise ElaborationError("limit", f"lists nest more than {MAX_LIST_DEPTH} deep")


def check_length(length: int) -> None:
    if length > MAX_ITEMS:
        raise ElaborationError(
            "limit", f"a list, range or string has at most {MAX_ITEMS:,} items, and this has {length:,}"
        )


def check_constant_size(element_count: float) -> None:
    if not element_count <= MAX_CONSTANT_ELEMENTS:
        raise ElaborationError("limit", f"a constant has at most {MAX_CONSTANT_ELEMENTS:,} elements")
