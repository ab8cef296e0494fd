"""Defines the elementwise built-in functions, `dropout` and `grad`."""

import math
import operator
import string
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from mpcompile.elaborate.builtins.registry import builtin, register_builtin
from mpcompile.elaborate.constants import evaluate_constant
from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.domains import align_operands
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.type_checks import (
    check_limits,
    is_number,
    make_type_error,
    require_number,
    to_bool_tensor,
    to_float_tensor,
    to_tensor,
)
from mpcompile.elaborate.variables import make_distinct, make_grad
from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir.ops.pointwise import BUILTIN_FUNCTIONS
from mpcompile.ir.traversal import topological_sort


def _fold_constant(frame: CallFrame, result: Value, *operands: Any) -> Any:
    """Returns `result` as a Python number if all `operands` are numbers, so that it can be a size or a bound."""
    array = evaluate_constant(frame, result) if all(map(is_number, operands)) else None
    return result if array is None else array.item()


def _make_pointwise_builtin(op: str, arity: int, defaults: dict[str, float]) -> Callable[..., Any]:
    """Returns the built-in for the pointwise `op`, with `arity` operands and the attributes in `defaults`."""
    names = ["x"] if arity == 1 else list(string.ascii_lowercase[:arity])

    def apply_pointwise(frame: CallFrame, **arguments: Any) -> Any:
        operands = [arguments[name] for name in names]
        attrs = {name: require_number(arguments.get(name, default), f"`{name}`") for name, default in defaults.items()}
        return _fold_constant(frame, b.pointwise(op, *align_operands(frame, *operands), **attrs), *operands)

    all_defaults = dict.fromkeys(["frame", *names], Parameter.empty) | defaults
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=x) for name, x in all_defaults.items()]
    apply_pointwise.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return apply_pointwise


for _op, _signature in BUILTIN_FUNCTIONS.items():
    register_builtin(_op, _make_pointwise_builtin(_op, *_signature))


@builtin
def where(frame: CallFrame, cond: Any, x: Any, y: Any) -> Any:
    return _fold_constant(
        frame, b.where(*align_operands(frame, to_bool_tensor(cond, "the condition of `where`"), x, y)), cond, x, y
    )


@builtin
def clamp(frame: CallFrame, x: Any, min: Any = None, max: Any = None) -> Any:
    """Returns `x` limited to the range from `min` to `max`.

    The gradient at a bound is 1, as in PyTorch. An implementation with `maximum` would split it between the operands.
    """
    result = to_tensor(x)
    for bound, is_out_of_range in ((min, operator.lt), (max, operator.gt)):
        if bound is not None:
            result, limit = align_operands(frame, result, bound)
            result = b.select(is_out_of_range(result, limit), limit, result)
    return _fold_constant(frame, result, x, min or 0, max or 0)


@builtin
def detach(frame: CallFrame, x: Any) -> Any:
    return x if is_number(x) else b.detach(to_tensor(x))


@builtin
def int_(frame: CallFrame, x: Any) -> Any:
    if is_number(x) and not math.isfinite(x):
        raise make_type_error(x, "the argument of `int`", "finite")
    return check_limits(int(x)) if is_number(x) else b.cast(to_tensor(x), "int")


@builtin
def float_(frame: CallFrame, x: Any) -> Any:
    if isinstance(x, str):
        raise make_type_error(x, "the argument of `float`", "a number or a value", "infinity is `inf`")
    return float(x) if is_number(x) else to_float_tensor(x)


@builtin
def dropout(frame: CallFrame, x: Any, p: Any = 0.5) -> Value:
    """Returns `x` with each element dropped with probability `p` in training mode, and `x` in evaluation mode."""
    x = to_float_tensor(x)
    if not 0 <= require_number(p, "`p`") <= 1:
        raise make_type_error(p, "`p`", "between 0 and 1")
    if not p:
        return make_distinct(frame, x)
    dropped = make("dropout", x, p=float(p), site=frame.allocate_rng_stream())
    return make("phase", dropped, x) if frame.can_train else make_distinct(frame, x)


@builtin
def grad(frame: CallFrame, y: Any, x: Any) -> Value:
    """Returns the gradient of `y` with respect to `x`. Raises if `y` does not depend on `x`."""
    y, x = to_float_tensor(y), to_tensor(x)
    if x.dtype != "float" or not x.domain:
        raise make_type_error(x, "what `grad` differentiates by", "a float value on nodes, edges or graphs")
    if x.op in ("reshape", "transpose"):
        message = "`grad` cannot tell a reshaped or transposed value from the one it came from"
        raise ElaborationError("argument", message, "differentiate by that one, and rearrange the gradient")
    frame.consume_budget(len(dependencies := topological_sort([y], {x})) // 10)
    if x not in dependencies:
        fix = "if the name was bound again since, keep the earlier value under a name of its own"
        raise ElaborationError("argument", "the first argument of `grad` is not computed from the second", fix)
    return make_grad(frame, y, x)
