"""Applies unary and binary operators to compile-time values and to IR values."""

import math
import operator
import string
from collections.abc import Callable
from typing import Any

from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.domains import align_operands, unify_domains
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.static_values import Builtin, Declaration, Layer, describe_value
from mpcompile.elaborate.type_checks import (
    check_length,
    check_limits,
    is_number,
    is_tensor,
    to_bool,
    to_bool_tensor,
    to_float_tensor,
    to_tensor,
)
from mpcompile.ir import Value
from mpcompile.ir import build as b

AGGREGATOR_ALIASES = {"add": "sum", "mul": "prod"}
"""PyG's names for aggregators."""


def _raise_to_power(x: Value, exponent: Value) -> Value:
    constant = b.get_scalar_constant(exponent) if exponent.op == "const" and not exponent.shape else None
    if constant == 2:
        return x * x
    return b.pointwise("sqrt", x) if constant == 0.5 else b.pointwise("pow", x, exponent)


def _floor_divide(x: Value, y: Value) -> Value:
    return b.pointwise("floor", x / y) if "float" in (x.dtype, y.dtype) else b.pointwise("floordiv", x, y)


def _make_logical_operator(name: str, op: str) -> Callable[[Value, Value], Value]:
    return lambda *operands: b.pointwise(op, *(to_bool_tensor(x, f"an operand of `{name}`") for x in operands))


def _compute_static_power(x: float, exponent: float) -> float:
    """Returns `x ** exponent`. An integer exponent is capped at 64, where the result already exceeds 64 bits."""
    if isinstance(x, int) and isinstance(exponent, int) and exponent >= 0:
        return x ** (min(exponent, 64) if abs(x) > 1 else exponent)
    return math.pow(x, exponent)


_ARITHMETIC_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_ORDERING_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBER_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    **_ARITHMETIC_OPERATORS,
    **_ORDERING_OPERATORS,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _compute_static_power,
    "&": operator.and_,
    "|": operator.or_,
}
_TENSOR_OPERATORS: dict[str, Callable[[Value, Value], Value]] = {
    **_ARITHMETIC_OPERATORS,
    **_ORDERING_OPERATORS,
    "//": _floor_divide,
    "%": lambda x, y: x - y * _floor_divide(x, y),
    "**": _raise_to_power,
    "==": b.equal,
    "!=": lambda x, y: ~b.equal(x, y),
    **{
        name: _make_logical_operator(name, op) for name, op in [("&", "and"), ("and", "and"), ("|", "or"), ("or", "or")]
    },
}


def are_statically_equal(x: Any, y: Any) -> bool:
    """Returns whether `x` and `y` are equal at compile time. A string equals the function that it names."""
    if isinstance(x, list) and isinstance(y, list):
        return len(x) == len(y) and all(map(are_statically_equal, x, y))
    for text, function in ((x, y), (y, x)):
        if isinstance(text, str) and isinstance(function, Builtin | Declaration | Layer):
            return AGGREGATOR_ALIASES.get(text, text) == function.name
    return bool(x == y)


def _contains_item(container: Any, item: Any) -> bool:
    if isinstance(container, str) and isinstance(item, str):
        return item in container
    if not isinstance(container, list) or is_tensor(item):
        message = f"cannot look for {describe_value(item)} in {describe_value(container)}"
        raise ElaborationError("type", message, "`in` searches a list at compile time")
    return any(are_statically_equal(item, x) for x in container)


def _apply_static_binary(name: str, x: Any, y: Any) -> Any:
    """Returns the result of the operator `name` on the numbers, lists or strings `x` and `y`."""
    if is_number(x) and is_number(y) and name in _NUMBER_OPERATORS:
        try:
            return check_limits(_NUMBER_OPERATORS[name](x, y))
        except ZeroDivisionError:
            raise ElaborationError("compile-time", "division by zero") from None
        except (OverflowError, ValueError, TypeError):
            raise ElaborationError("compile-time", f"`{x} {name} {y}` has no value as a number") from None
    if name == "+" and type(x) is type(y) and isinstance(x, list | str):
        return check_limits(x + y)
    for repeated, count in ((x, y), (y, x)):
        if name == "*" and isinstance(repeated, list) and type(count) is int:
            check_length(len(repeated) * count)
            return check_limits(repeated * count)
    raise ElaborationError("type", f"`{name}` does not apply to {describe_value(x)} and {describe_value(y)}")


def apply_binary(frame: CallFrame, name: str, x: Any, y: Any) -> Any:
    if name in ("in", "not in"):
        return _contains_item(y, x) == (name == "in")
    if name == "@":
        return matmul(*unify_domains(frame, x, y))
    has_tensor = is_tensor(x) or is_tensor(y)
    if name in ("is", "is not") or (name in ("==", "!=") and (not has_tensor or x is None or y is None)):
        return are_statically_equal(x, y) == (name in ("==", "is"))
    if not has_tensor:
        return (x and y if name == "and" else x or y) if name in ("and", "or") else _apply_static_binary(name, x, y)
    return _TENSOR_OPERATORS[name](*align_operands(frame, x, y))


def apply_unary(name: str, x: Any) -> Any:
    if name in ("not", "~"):
        if is_tensor(x) or (name == "~" and not isinstance(x, bool)):
            return ~to_bool_tensor(x, f"the operand of `{name}`")
        return not to_bool(x)
    x = x if is_number(x) else to_tensor(x)
    return -x if name == "-" else x


def matmul(x: Value, y: Value) -> Value:
    """Returns NumPy's `x @ y` over the feature axes."""
    x, y = to_float_tensor(x), to_float_tensor(y)
    rows, columns = "i" * (len(x.shape) > 1), "k" * (len(y.shape) > 1)
    batch_shapes = [x.shape[:-2], y.shape[:-2]]
    can_broadcast = all(1 in pair or pair[0] == pair[1] for pair in zip(*map(reversed, batch_shapes), strict=False))
    if not (x.shape and y.shape and x.shape[-1] == y.shape[-1 - len(columns)] and can_broadcast):
        fix = "`@` sees feature axes only: the last of the left must match the second to last (or only) of the right"
        raise ElaborationError("shape", f"cannot multiply {describe_value(x)} by {describe_value(y)}", fix)
    rank = max(map(len, batch_shapes))
    subscripts = string.ascii_uppercase[:rank]
    batch_shapes = [(1,) * (rank - len(shape)) + shape for shape in batch_shapes]
    left, right = ("".join(c for c, n in zip(subscripts, shape, strict=True) if n != 1) for shape in batch_shapes)
    out = "".join(c for c in subscripts if c in left + right)
    x, left = _simplify_matmul_operand(x, left + rows + "j")
    y, right = _simplify_matmul_operand(y, right + "j" + columns)
    product = b.contract(x, y, f"{left},{right}->{out}{rows}{columns}")
    return b.reshape(
        product, (*(m if n == 1 else n for m, n in zip(*batch_shapes, strict=True)), *product.shape[len(out) :])
    )


def _simplify_matmul_operand(x: Value, subscripts: str) -> tuple[Value, str]:
    """Returns `x` and its einsum `subscripts`, with size-1 batch axes removed or a transpose folded into them."""
    if len(subscripts) != len(x.shape):
        return b.reshape(x, [*(n for n in x.shape[:-2] if n != 1), *x.shape[-2:]]), subscripts
    if x.op == "transpose":
        return x.args[0], "".join(subscripts[x.attrs["axes"].index(axis)] for axis in range(len(subscripts)))
    return x, subscripts
