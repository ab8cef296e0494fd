"""Defines the built-ins that are evaluated at compile time: constants, list functions and initialisers."""

import math
from dataclasses import replace
from typing import Any

from mpcompile.elaborate.builtins.registry import builtin, register_builtin
from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.static_values import Builtin, Declaration, Initialiser, Layer
from mpcompile.elaborate.type_checks import (
    check_length,
    check_limits,
    make_type_error,
    require_integer,
    require_list,
    require_number,
    require_static,
    to_bool,
    to_tensor,
)
from mpcompile.ir import Init
from mpcompile.ir.value import Shape

register_builtin("pi", lambda frame: math.pi, is_called_implicitly=True)
register_builtin("inf", lambda frame: math.inf, is_called_implicitly=True)


@builtin
def len_(frame: CallFrame, x: Any) -> int:
    if not isinstance(x, list | str):
        raise make_type_error(
            x, "the argument of `len`", "a list", "`shape(x)` lists a value's feature sizes; `count(x)` counts a set"
        )
    return len(x)


@builtin
def range_(frame: CallFrame, *bounds: Any) -> list[int]:
    if not 1 <= len(bounds) <= 3 or bounds[2:] == (0,):
        raise ElaborationError("argument", "`range` takes a stop, or a start, a stop and a step other than 0")
    numbers = range(*(require_integer(bound, "a bound of `range`") for bound in bounds))
    check_length(-((numbers.start - numbers.stop) // numbers.step))
    return list(numbers)


@builtin
def shape(frame: CallFrame, x: Any) -> list[int]:
    return list(to_tensor(x).shape)


@builtin
def enumerate_(frame: CallFrame, x: Any) -> list[Any]:
    return check_limits([list(pair) for pair in enumerate(require_list(x, "the argument of `enumerate`"))])


@builtin
def zip_(frame: CallFrame, *lists: Any) -> list[Any]:
    return check_limits(
        [list(row) for row in zip(*(require_list(x, "an argument of `zip`") for x in lists), strict=False)]
    )


@builtin
def reversed_(frame: CallFrame, x: Any) -> list[Any]:
    return require_list(x, "the argument of `reversed`")[::-1]


@builtin
def all_(frame: CallFrame, x: Any) -> bool:
    return all(to_bool(item) for item in require_list(x, "the argument of `all`"))


@builtin
def any_(frame: CallFrame, x: Any) -> bool:
    return any(to_bool(item) for item in require_list(x, "the argument of `any`"))


@builtin
def is_list(frame: CallFrame, x: Any) -> bool:
    return isinstance(x, list)


@builtin
def str_(frame: CallFrame, x: Any) -> str:
    if isinstance(x, list):
        return check_limits(f"[{', '.join(str_(frame, item) for item in x)}]")
    if isinstance(x, Builtin | Declaration | Layer):
        return x.name
    return x if isinstance(x, str) else str(require_static(x, "the argument of `str`")).lower()


def _copy_without_keys(frame: CallFrame, value: Any) -> Any:
    """Returns a deep copy of `value` in which no layer has a `state_dict` key yet."""
    if not isinstance(value, list | Layer):
        return value
    with frame.enter_span(frame.span):
        if isinstance(value, list):
            frame.consume_budget(len(value) // 20)
            return [_copy_without_keys(frame, item) for item in value]
        arguments = {name: _copy_without_keys(frame, x) for name, x in value.arguments.items()}
        return Layer(value.declaration, arguments, origin=value.origin, submodules=value.submodules)


@builtin
def copy(frame: CallFrame, layer: Any, **changes: Any) -> Layer:
    """Returns a copy of `layer` with separate weights, and with the hyperparameters in `changes` replaced.

    As when a PyTorch module's attributes are set, the copy has all the weights that the original arguments create.
    """
    if not isinstance(layer, Layer):
        raise make_type_error(layer, "the argument of `copy`", "an instance")
    frame.context.used_layers.add(layer.declaration_path)
    copied = _copy_without_keys(frame, layer)
    new_arguments = {name: changes.get(name, x) for name, x in copied.arguments.items()}
    return replace(
        copied,
        arguments=new_arguments,
        original_arguments=copied.arguments if new_arguments != copied.arguments else None,
    )


@builtin
def alias(frame: CallFrame, layer: Any) -> Layer:
    """Returns `layer` marked so that a `param` gives its weights a second `state_dict` key."""
    if not (isinstance(layer, Layer) and layer.is_stored and layer.key):
        raise make_type_error(layer, "the argument of `alias`", "an instance that a `param` holds")
    return replace(layer, is_alias=True)


def _make_glorot_init(shape: Shape) -> Init:
    """Returns the Glorot uniform initialiser for `shape`, whose last two axes are the fans, as in PyG."""
    bound = math.sqrt(6 / max(sum((1, 1, *shape)[-2:]), 1))
    return Init("uniform", (-bound, bound))


register_builtin("glorot", lambda frame: Initialiser(_make_glorot_init), is_called_implicitly=True)


@builtin
def normal(frame: CallFrame, std: Any = 1) -> Initialiser:
    if not 0 <= require_number(std, "`std`") < math.inf:
        raise make_type_error(std, "`std`", "finite and not negative")
    return Initialiser(lambda shape: Init("normal", (float(std),)))


@builtin
def uniform(frame: CallFrame, lo: Any, hi: Any) -> Initialiser:
    if not -math.inf < require_number(lo, "`lo`") <= require_number(hi, "`hi`") < math.inf:
        raise ElaborationError("argument", f"`uniform` needs finite bounds with `lo <= hi`, but they are {lo} and {hi}")
    return Initialiser(lambda shape: Init("uniform", (float(lo), float(hi))))
