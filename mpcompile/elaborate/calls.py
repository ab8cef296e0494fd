"""Evaluates calls of built-ins, functions, aggregators and layers."""

import inspect
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from mpcompile.diagnostics import format_name_suggestion
from mpcompile.elaborate import expressions, statements, submodules
from mpcompile.elaborate.builtins.reduction_scope import resolve_segment_index
from mpcompile.elaborate.context import Argument, Arguments, CallFrame, SetContext
from mpcompile.elaborate.domains import align_operands, broadcast_to_domain
from mpcompile.elaborate.errors import CascadingError, ElaborationError
from mpcompile.elaborate.name_resolution import resolve_function_name
from mpcompile.elaborate.outline import SubmoduleCall
from mpcompile.elaborate.static_values import (
    Builtin,
    Declaration,
    Hyperparameter,
    KeyedFunction,
    Layer,
    collect_ir_values,
    describe_value,
)
from mpcompile.elaborate.type_checks import is_edge_set, is_tensor, require_edge_set, to_tensor
from mpcompile.ir import Value
from mpcompile.ir import build as b

_TORCH_ARGUMENT_NAMES = {"dim": "axis", "keepdim": "keepdims", "negative_slope": "slope", "edge_index": "edges"}
_EDGES_BY_NAME_HINT = "a layer runs on its caller's edges; to choose others, write `edges = E`"


def evaluate_call(frame: CallFrame, callee: Any, arguments: Arguments) -> Any:
    """Returns the result of calling `callee` with `arguments`. A callee with a key runs as that submodule."""
    if not isinstance(callee, Layer | KeyedFunction) or callee.key is None:
        return _dispatch_call(frame, callee, arguments)
    with submodules.enter_submodule(frame, callee.key, arguments) as record:
        if isinstance(callee, KeyedFunction):
            record.result = evaluate_call(frame, callee.function, arguments)
        else:
            record.result = _dispatch_call(frame, callee, arguments, record)
    return record.result


def _dispatch_call(frame: CallFrame, callee: Any, arguments: Arguments, record: SubmoduleCall | None = None) -> Any:
    """Calls `callee` according to its type, and stores in `record` the edge set that a layer used."""
    if isinstance(callee, str):
        callee = resolve_function_name(frame, callee)
    if arguments.forwards_inputs and not (isinstance(callee, Layer) and frame.layer):
        raise ElaborationError(
            "placement", "`...` passes inputs on from one layer to another, which this call does not do"
        )
    if isinstance(callee, Builtin):
        return _call_builtin(frame, callee, arguments)
    if isinstance(callee, Declaration) and not callee.is_function:
        return construct_layer(frame, callee, arguments)
    if not isinstance(callee, Declaration | Layer):
        fix = "write `*` to multiply" if is_tensor(callee) else ""
        cause = (
            f"; the model has no submodule `{frame.context.removed_keys[0]}`"
            if callee is None and frame.context.removed_keys
            else ""
        )
        raise ElaborationError("type", f"{describe_value(callee)} cannot be called{cause}", fix)
    declaration = callee.declaration if isinstance(callee, Layer) else callee
    callee_frame = CallFrame(
        frame.context, declaration, declaration.span, frame, (*frame.call_stack, (callee.name, frame.span))
    )
    callee_frame.suppressed_codes = declaration.syntax.suppressed_codes
    if declaration.keyword in ("fn", "aggregator"):
        callee_frame.suppressed_codes |= frame.suppressed_codes
    if declaration.keyword == "aggregator":
        return _call_aggregator(frame, callee_frame, callee, arguments)
    if declaration.keyword == "fn":
        callee_frame.set_context = frame.set_context
    result = _run_callee(callee_frame, callee, arguments)
    if record:
        record.edges = callee_frame.domains.get("edge")
    return result


def make_unknown_argument_error(
    callee: str, name: str, argument: Argument, valid_names: Iterable[str]
) -> ElaborationError:
    valid_names = list(valid_names)
    fix = (
        f"write `{_TORCH_ARGUMENT_NAMES[name]} =`"
        if _TORCH_ARGUMENT_NAMES.get(name) in valid_names
        else format_name_suggestion(name, valid_names)
    )
    fix = fix or (f"it takes {', '.join(f'`{x}`' for x in valid_names)}" if valid_names else "")
    return ElaborationError("argument", f"`{callee}` has no argument `{name}`", fix, argument.span)


def bind_arguments(
    name: str, signature: Sequence[Hyperparameter], arguments: Arguments, max_positional: int | None = None
) -> dict[str, Any]:
    """Returns the values of `arguments` by parameter name in `signature`. Errors refer to the callee `name`.

    Only the first `max_positional` parameters can be passed by position.
    """
    names = [x.name for x in signature]
    usage = f"it takes ({', '.join(x.name if x.required else f'{x.name} = ...' for x in signature)})"
    if extra := arguments.positional[len(names) if max_positional is None else max_positional :]:
        by_name = names[len(names) if max_positional is None else max_positional :]
        fix = f"give {', '.join(f'`{x} = ...`' for x in by_name)} by name" if by_name else usage
        raise ElaborationError("argument", f"too many arguments for `{name}`", fix, extra[0].span)
    bound = {key: argument.value for key, argument in zip(names, arguments.positional, strict=False)}
    for key, argument in arguments.named.items():
        if key not in names:
            raise make_unknown_argument_error(name, key, argument, names)
        if key in bound:
            raise ElaborationError("duplicate", f"`{key}` is given twice", span=argument.span)
        bound[key] = argument.value
    if missing := [f"`{x.name}`" for x in signature if x.required and x.name not in bound]:
        raise ElaborationError("argument", f"`{name}` needs {' and '.join(missing)}", usage)
    return bound


@cache
def _get_builtin_parameters(builtin: Builtin) -> list[inspect.Parameter]:
    """Returns the Python parameters of `builtin`, without the leading `frame`."""
    return list(inspect.signature(builtin.implementation).parameters.values())[1:]


def _call_builtin(frame: CallFrame, builtin: Builtin, arguments: Arguments) -> Any:
    parameters = _get_builtin_parameters(builtin)
    varargs, extra_keywords = [], {}
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        parameters, declared = parameters[:-1], {"frame", *(x.name for x in parameters[:-1])}
        extra_keywords = {name: x.value for name, x in arguments.named.items() if name not in declared}
        arguments = Arguments(
            arguments.positional, {name: x for name, x in arguments.named.items() if name in declared}
        )
    if any(x.kind is x.VAR_POSITIONAL for x in parameters):
        varargs, arguments = [x.value for x in arguments.positional], Arguments([], arguments.named)
    signature = [Hyperparameter(x.name, x.default is x.empty) for x in parameters if x.kind is not x.VAR_POSITIONAL]
    bound = bind_arguments(
        builtin.name, signature, arguments, sum(x.kind is x.POSITIONAL_OR_KEYWORD for x in parameters)
    )
    return frame.record_location(
        builtin.implementation(frame, *varargs, **bound, **extra_keywords), varargs, list(bound.values())
    )


def apply_defaults(frame: CallFrame, declaration: Declaration, bound: dict[str, Any]) -> dict[str, Any]:
    """Returns the `bound` arguments completed with the defaults of `declaration`.

    A default is evaluated in the callee's file, and can refer to the arguments before it.
    """
    callee_frame = CallFrame(frame.context, declaration, declaration.span, frame, frame.call_stack, names=dict(bound))
    for parameter in declaration.syntax.parameters:
        if parameter.default and parameter.name.name not in bound:
            callee_frame.names[parameter.name.name] = expressions.evaluate_expression(callee_frame, parameter.default)
    return {x.name: callee_frame.names[x.name] for x in declaration.signature}


def construct_layer(frame: CallFrame, declaration: Declaration, arguments: Arguments) -> Layer:
    """Returns an instance of `declaration` whose hyperparameters are `arguments`."""
    for argument in arguments.all:
        if runtime_values := [x for x in collect_ir_values([argument.value]) if x.domain or x.dtype == "domain"]:
            actual = describe_value(runtime_values[0])
            message = f"a hyperparameter of `{declaration.name}` is fixed at compile time, but this is {actual}"
            fix = f"make an instance with `param f = {declaration.name}(...)`, then call `f`"
            raise ElaborationError("compile-time", message, fix, argument.span)
    bound = bind_arguments(declaration.name, declaration.signature, arguments)
    return Layer(declaration, apply_defaults(frame, declaration, bound))


def _run_callee(callee_frame: CallFrame, callee: Declaration | Layer, arguments: Arguments) -> Any:
    """Runs the body of `callee` on `arguments` in `callee_frame`, and returns its result."""
    assert callee_frame.parent
    if isinstance(callee, Declaration):
        callee_frame.names = apply_defaults(
            callee_frame.parent, callee, bind_arguments(callee.name, callee.signature, arguments)
        )
        callee_frame.pending_arguments = Arguments([], {})
        return statements.run_body(callee_frame)
    inputs = callee.declaration.input_names
    if "edges" in arguments.named and "edges" not in inputs:
        argument = arguments.named.pop("edges")
        with callee_frame.parent.enter_span(argument.span):
            callee_frame.domains["edge"] = require_edge_set(argument.value, "`edges`")
    for name, argument in arguments.named.items():
        if name not in inputs and not callee.declaration.forwards_inputs:
            raise make_unknown_argument_error(callee.name, name, argument, dict.fromkeys([*inputs, "edges"]))
    callee_frame.layer, callee_frame.pending_arguments = callee, arguments
    result = statements.run_body(callee_frame)
    if extra := [x for x in arguments.all if x.value is not None]:
        fix = (
            _EDGES_BY_NAME_HINT
            if is_edge_set(extra[0].value)
            else f"it takes ({', '.join([*callee_frame.input_names, *callee_frame.forwarded_arguments])})"
        )
        raise ElaborationError("argument", f"this `{callee.name}` has no input for this argument", fix, extra[0].span)
    return result


def _call_aggregator(
    frame: CallFrame, callee_frame: CallFrame, callee: Declaration | Layer, arguments: Arguments
) -> Any:
    declaration = callee_frame.declaration
    declared = [x.name for x in declaration.signature] if declaration.is_function else declaration.input_names
    empty = arguments.named.pop("empty").value if "empty" in arguments.named and "empty" not in declared else None
    operands = collect_ir_values([x.value for x in arguments.all])
    if not arguments.all:
        raise ElaborationError("argument", f"`{callee.name}` needs a value to aggregate")
    index = resolve_segment_index(frame, callee.name, operands or [to_tensor(arguments.all[0].value)], has_axis=False)
    callee_frame.set_context = SetContext("aggregator", index=index)
    result = _run_callee(callee_frame, callee, arguments)
    return frame.record_location(finalize_aggregator_result(frame, callee_frame, result, empty), result, empty)


def finalize_aggregator_result(frame: CallFrame, callee_frame: CallFrame, result: Any, empty: Any = None) -> Any:
    """Returns the aggregator's `result` unchanged if it is per element, or else per set.

    Sets without elements get `empty`, which defaults to 0 unless `even_if_empty` marked the result.
    """
    if isinstance(result, list):
        return [finalize_aggregator_result(frame, callee_frame, item, empty) for item in result]
    index, value = callee_frame.set_context.index, to_tensor(result, f"the result of `{callee_frame.declaration.name}`")
    assert index
    if value.domain is index.row_domain:
        return value
    is_valid_if_empty = empty is None and value in callee_frame.set_context.valid_if_empty
    value = broadcast_to_domain(frame, value, index.target)
    frame.set_context.results.add(value)
    if is_valid_if_empty:
        return value
    empty = 0 if empty is None else empty
    is_sum = value.op in ("reduce", "mean") and value.args[1] is index and value.attrs.get("kind", "sum") == "sum"
    if not (empty == 0 and is_sum):
        value, empty = align_operands(frame, value, empty)
        select = b.where if _can_leak_nan_to_gradient(value, index) else b.select
        value = select(
            b.count(index) > 0, value, broadcast_to_domain(frame, empty, index.target) if empty.domain else empty
        )
    frame.set_context.results.add(value)
    return value


def _can_leak_nan_to_gradient(result: Value, index: Value) -> bool:
    """Returns whether a NaN that `result` computes for an empty segment of `index` could reach a gradient.

    It cannot do so through the segment's rows, so only the other dependencies of `result` are searched.
    """
    stack, seen = [result], set()
    while stack:
        value = stack.pop()
        if value.op in ("param", "input"):
            return True
        unvisited = [x for x in value.args if x not in seen and x.dtype == "float" and x.domain is not index.row_domain]
        if value.op_category == "set" and value.op != "spread" and index not in value.args:
            return True
        seen.update(unvisited)
        stack += unvisited
    return False


def report_at_call_site(frame: CallFrame, error: ElaborationError, argument: Argument | None) -> CascadingError:
    """Reports `error` at `argument`, or at the call of `frame` if that is None. Returns the exception to raise."""
    assert frame.parent
    error.span = argument.span if argument else frame.call_stack[-1][1]
    if argument and is_edge_set(argument.value) and error.code == "type":
        error.fix = _EDGES_BY_NAME_HINT
    frame.parent.report_error(error)
    return CascadingError()
