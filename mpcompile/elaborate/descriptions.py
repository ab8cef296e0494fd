"""Describes layers and hyperparameters as picklable Python data, and converts to and from compile-time values."""

from __future__ import annotations

import hashlib
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mpcompile.diagnostics import Span, format_name_suggestion
from mpcompile.elaborate import calls
from mpcompile.elaborate.builtins import BUILTINS
from mpcompile.elaborate.context import Argument, Arguments, CallFrame
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.static_values import Builtin, Declaration, Initialiser, KeyedFunction, Layer, Module
from mpcompile.elaborate.type_checks import NumericData, check_constant_size, check_length, check_limits, is_number
from mpcompile.ir import InterpreterInputs, Value
from mpcompile.ir import build as b
from mpcompile.ir.interpret import evaluate_values
from mpcompile.ir.traversal import topological_sort
from mpcompile.syntax.error_hints import make_error


@dataclass(frozen=True)
class Instance:
    """A declaration with its hyperparameters: numbers, booleans, strings, None, lists and other instances."""

    module: Module
    name: str
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    submodules: Mapping[str, Any] | None = None
    """Descriptions that replace the layers which the spec constructs, by child name. A container is a dict."""
    modes: Mapping[str, bool] | None = None
    """For the outermost instance: `training` by key. Where it is False, the training branch computes as evaluation."""
    observed: frozenset[str] = frozenset()
    """For the outermost instance: the keys of the submodules whose calls are recorded."""

    @property
    def declaration(self) -> Declaration:
        exports = self.module.exports
        if self.name not in exports:
            start = Span(self.module.source.file, 1, 1, 1, 1)
            raise make_error(
                start, f"nothing is named `{self.name}`", format_name_suggestion(self.name, exports), "unknown-name"
            )
        return exports[self.name]

    def get_arguments(self) -> dict[str, Any]:
        """Returns `args` and `kwargs` by hyperparameter name."""
        names = (x.name for x in self.declaration.hyperparameters)
        return dict(zip(names, self.args, strict=False)) | dict(self.kwargs)

    def __deepcopy__(self, memo: Any) -> Instance:
        return self


class FunctionName(str):
    """A declaration of `module` as a hyperparameter, or a built-in if `module` is None. It compares as its name."""

    module: Module | None

    def __new__(cls, name: str, module: Module | None = None) -> FunctionName:
        self = super().__new__(cls, name)
        self.module = module
        return self

    def __deepcopy__(self, memo: Any) -> FunctionName:
        return self


class Inherited(str):
    """A hyperparameter or list item that the enclosing layer supplies. The string describes it in messages.

    `fallback` replaces it where there is no enclosing layer. `position` is a list item's index in the spec's list.
    """

    fallback: Any
    position: int | None

    def __new__(cls, text: str, fallback: Any = None, position: int | None = None) -> Inherited:
        self = super().__new__(cls, text)
        self.fallback, self.position = fallback, position
        return self


@dataclass(frozen=True)
class Unsupported:
    """A submodule or hyperparameter that cannot be compiled. It is an error only if the spec uses it."""

    message: str
    fix: str = ""


def compute_digest(description: Any) -> str:
    """Returns a hash that is equal for equal descriptions, also across processes."""
    return hashlib.sha256(repr(_normalize(description)).encode()).hexdigest()


def _normalize(x: Any) -> Any:
    """Returns the description `x` as plain data whose `repr` is the same in every process."""
    if isinstance(x, Instance):
        return x.module.digest, x.name, _normalize([x.args, x.kwargs, x.submodules, x.modes, sorted(x.observed)])
    if isinstance(x, FunctionName):
        return x.module and x.module.digest, str(x)
    if isinstance(x, Inherited):
        return str(x), _normalize(x.fallback), x.position
    if isinstance(x, Mapping):
        return {name: _normalize(item) for name, item in x.items()}
    if isinstance(x, list | tuple):
        return [_normalize(item) for item in x]
    return x.tolist() if isinstance(x, np.ndarray | np.generic) else x


def describe_layer(layer: Layer) -> Instance:
    """Returns `layer` as an `Instance` with all hyperparameters by name."""
    arguments = {name: describe_object(x) for name, x in layer.arguments.items()}
    return Instance(layer.declaration.module, layer.name, (), arguments, layer.submodules)


def describe_object(value: Any) -> Any:
    """Returns the compile-time `value` as picklable Python data."""
    match value:
        case Layer(key=None):
            return describe_layer(value)
        case Layer():
            return Inherited(f"a shared `{value.name}`", None if value.is_stored else describe_layer(value))
        case KeyedFunction():
            return describe_object(value.function)
        case Builtin():
            return FunctionName(value.name)
        case Declaration():
            return FunctionName(value.name, value.module)
        case Initialiser():
            return Inherited("an initialiser", 0)
        case Value():
            is_constant = all(x.op == "const" or (x.args and x.op != "phase") for x in topological_sort([value]))
            return Inherited(
                "a tensor", np.asarray(evaluate_values([value], InterpreterInputs({}))[0]) if is_constant else None
            )
        case list():
            return [describe_object(item) for item in value]
    return value


def build_arguments(frame: CallFrame, instance: Instance, inherited: Mapping[str, Any] | None = None) -> Arguments:
    """Returns the hyperparameters of `instance`. Those that contain an `Inherited` come from `inherited`, if given."""
    span = instance.declaration.span
    named = {
        name: inherited[name] if inherited and name in inherited and is_inherited(x) else build_object(frame, x)
        for name, x in instance.kwargs.items()
    }
    positional = [Argument(build_object(frame, x), span) for x in instance.args]
    return Arguments(positional, {name: Argument(x, span) for name, x in named.items()})


def is_inherited(description: Any) -> bool:
    """Returns whether `description` is or contains an `Inherited`."""
    if isinstance(description, Instance):
        description = list(description.kwargs.values())
    return any(map(is_inherited, description)) if isinstance(description, list) else isinstance(description, Inherited)


def _build_instance(frame: CallFrame, instance: Instance, constructed: Any) -> Declaration | Layer:
    """Returns the layer or function that `instance` describes. Inherited arguments come from `constructed`."""
    declaration = instance.declaration
    if declaration.is_function and not instance.args and not instance.kwargs:
        return declaration
    with frame.enter_span(declaration.span):
        if declaration.is_function:
            raise ElaborationError("argument", f"`{instance.name}` is passed on without arguments of its own")
        is_same_layer = isinstance(constructed, Layer) and constructed.name == declaration.name
        arguments = build_arguments(frame, instance, constructed.arguments if is_same_layer else None)
        layer = calls.construct_layer(frame, declaration, arguments)
        return replace(
            layer,
            submodules=instance.submodules,
            original_arguments=constructed.original_arguments if is_same_layer else None,
        )


def build_object(frame: CallFrame, description: Any, constructed: Any = None) -> Any:
    """Returns the compile-time object for the Python data `description`, which replaces the spec's `constructed`."""
    if isinstance(description, Instance):
        return _build_instance(frame, description, constructed)
    if isinstance(description, Unsupported):
        raise ElaborationError("argument", description.message, description.fix)
    if isinstance(description, FunctionName):
        return description.module.declarations[description] if description.module else BUILTINS[description]
    if isinstance(description, Inherited):
        if description.fallback is None:
            message = f"this submodule uses {description} of the layer that contained it"
            raise ElaborationError("argument", message, "call that layer instead")
        return (
            b.const(description.fallback)
            if isinstance(description.fallback, np.ndarray)
            else build_object(frame, description.fallback)
        )
    if isinstance(description, np.ndarray | np.generic):
        description = description.tolist()
    if isinstance(description, list | tuple | range):
        with frame.enter_span(frame.span):
            if isinstance(description, list | tuple) and all(map(is_number, description)):
                check_constant_size(len(description))
                return NumericData(build_object(frame, item) for item in description)
            check_length(len(description))
            return check_limits([build_object(frame, item) for item in description])
    if description is None or isinstance(description, bool | str):
        return description
    if isinstance(description, numbers.Real):
        return check_limits(int(description)) if isinstance(description, numbers.Integral) else float(description)
    fix = 'pass numbers, booleans, None, lists, layers of a spec, or a function by name, as in "relu"'
    raise ElaborationError("argument", f"a hyperparameter cannot be a Python `{type(description).__name__}`", fix)
