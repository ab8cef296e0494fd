"""Evaluates type annotations, and elaborates the inputs and outputs that have them.

In the outermost call an input becomes an input of the program. In any other call it consumes an argument.
"""

import keyword
from typing import Any, cast

from mpcompile.elaborate import calls, expressions, parameters
from mpcompile.elaborate.context import Argument, CallFrame
from mpcompile.elaborate.domains import (
    broadcast_to_domain,
    get_domain_hint,
    get_domain_level,
    is_per_set,
    move_to_domain,
)
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.name_resolution import resolve_domain, resolve_domain_variable
from mpcompile.elaborate.static_values import collect_ir_values, describe_value, format_domain
from mpcompile.elaborate.type_checks import (
    check_shape_limits,
    is_edge_set,
    require_edge_set,
    require_integer,
    to_tensor,
)
from mpcompile.elaborate.variables import separate_input
from mpcompile.ir import Port, Value, make
from mpcompile.ir import build as b
from mpcompile.ir.program import GeometricType
from mpcompile.ir.value import DType, Shape
from mpcompile.syntax import ast
from mpcompile.syntax.keywords import normalize_name

SAMPLE_SIZE = 8
"""The size of an axis that neither the hyperparameters nor the caller determine. A spatial axis has size 3 instead."""

ShapePattern = list[Any]
"""The sizes of a type: ints, names that are bound from a value's shape, and at most one `...`."""


def get_dtype(type: ast.Type) -> DType:
    return cast(DType, type.element_kind) if type.element_kind in ("int", "bool") else "float"


def _get_geometric_type(type: ast.Type | None) -> GeometricType:
    return (
        cast(GeometricType, type.element_kind)
        if type and type.element_kind in ("point", "vector", "eigenvector")
        else "plain"
    )


def find_open_size_names(frame: CallFrame, statement: ast.Statement) -> set[str]:
    """Returns the size names that the inputs in `statement` would bind."""
    types = [x.type for x in ast.walk_tree(statement) if isinstance(x, ast.Input) and isinstance(x.type, ast.Type)]
    return {
        size.name for type in types for size in type.sizes if isinstance(size, ast.Name) and _is_open_size(frame, size)
    }


def _is_open_size(frame: CallFrame, size: ast.Name) -> bool:
    """Returns whether the name `size` is unbound or is -1, which defers a size to the first call, as in PyG."""
    return frame.names.get(size.name, -1) == -1


def evaluate_shape_pattern(frame: CallFrame, type: ast.Type, can_bind_names: bool = False) -> ShapePattern:
    """Returns the sizes of `type`. With `can_bind_names`, open size names stay in the pattern as strings."""
    pattern: ShapePattern = []
    for size in type.sizes:
        with frame.enter_span(size.span):
            if isinstance(size, ast.EllipsisLiteral) and ... not in pattern:
                pattern.append(...)
            elif can_bind_names and isinstance(size, ast.Name) and _is_open_size(frame, size):
                pattern.append(size.name)
            else:
                pattern += [require_integer(x.value, "a size", 0) for x in expressions.evaluate_items(frame, [size])]
    if _get_geometric_type(type) != "plain" and not pattern:
        axis = "counts the eigenvectors" if type.element_kind == "eigenvector" else "is space"
        raise ElaborationError(
            "shape", f"the last axis of `{type.element_kind}` {axis}", f"write `{type.element_kind}[3]`", type.span
        )
    return pattern


def _match_shape(pattern: ShapePattern, shape: Shape) -> dict[str, int] | None:
    """Returns the sizes that `shape` binds to the names in `pattern`, or None if it does not match."""
    if ... in pattern and len(shape) >= len(pattern) - 1:
        index = pattern.index(...)
        pattern = [*pattern[:index], *shape[index : index + len(shape) - len(pattern) + 1], *pattern[index + 1 :]]
    if len(pattern) != len(shape):
        return None
    bound = {size: n for size, n in zip(pattern, shape, strict=True) if isinstance(size, str)}
    return bound if tuple(bound.get(size, size) for size in pattern) == shape else None


def _format_type(type: ast.Type, pattern: ShapePattern) -> str:
    head = " ".join(filter(None, [type.domain.name if type.domain else "", type.element_kind]))
    sizes = ", ".join("..." if size is ... else str(size) for size in pattern)
    return f"`{head}[{sizes}]`" if pattern or not head else f"`{head}`"


def _coerce_to_type(frame: CallFrame, x: Value, type: ast.Type, pattern: ShapePattern, subject: str) -> Value:
    """Returns `x` with the dtype of `type` and the shape `pattern`, and binds the size names in `pattern`.

    A scalar constant is broadcast to any pattern that has only integers.
    """
    mismatch = f"{subject} must be {_format_type(type, pattern)}, but it is {describe_value(x)}"
    dtype = get_dtype(type)
    if x.dtype != dtype and dtype != "float":
        raise ElaborationError(
            "type", mismatch, "convert it with `int(...)`" if dtype == "int" else "compare it, as in `x > 0`"
        )
    if x.op == "const" and not x.shape and all(isinstance(size, int) for size in pattern):
        return b.broadcast(b.cast(x, dtype), check_shape_limits(tuple(pattern)))
    bound = _match_shape(pattern, x.shape)
    if bound is None:
        fix = "give it an axis with `x[None]`" if not x.shape and pattern[-1:] == [1] else ""
        raise ElaborationError("shape", mismatch, fix)
    frame.names.update(bound)
    frame.open_sizes.update(bound)
    return b.cast(x, dtype)


def apply_type_annotation(frame: CallFrame, value: Any, type: ast.Type) -> Value:
    """Returns `value`, the result of a statement, converted to the dtype, shape and domain of `type`."""
    x = _coerce_to_type(
        frame, to_tensor(value, "a result with a type"), type, evaluate_shape_pattern(frame, type), "the result"
    )
    if type.domain and type.domain.name == "any":
        return x
    return broadcast_to_domain(frame, x, resolve_domain(frame, type.domain) if type.domain else None)


def add_output(frame: CallFrame, name: str, result: Any, type: ast.Type | None) -> Value:
    if name in frame.outputs:
        raise ElaborationError("duplicate", f"`{name}` is already an output", "give each output a name of its own")
    value = result if is_edge_set(result) else frame.record_location(to_tensor(result, "an output"), result)
    frame.outputs[name] = Port(name, value, _get_geometric_type(type), location=frame.get_location())
    return value


def evaluate_external_name(frame: CallFrame, name: str, key: ast.Expression | None) -> str:
    """Returns the name by which the caller refers to an input or output: the string `key` of `as`, or `name`."""
    if key and not (name := parameters.evaluate_string(frame, key)).isidentifier():
        raise ElaborationError("argument", f'"{name}" is not a name', "use letters, digits and `_`", key.span)
    return normalize_name(name)


def _get_source_input_name(statement: ast.Input) -> str | None:
    """Returns `x` for `input x_dst: ... = x`, the destination side of a bipartite input, and None otherwise."""
    default = statement.default
    return default.name if isinstance(default, ast.Name) and statement.name.name == f"{default.name}_dst" else None


def run_input(frame: CallFrame, statement: ast.Input) -> None:
    """Binds the input `statement` to a new program input, to an argument of the call, or to its default."""
    name, type = evaluate_external_name(frame, statement.name.name, statement.key), statement.type
    if name in frame.input_names:
        raise ElaborationError("duplicate", f"`{name}` is already an input", span=statement.name.span)
    stem = name.removesuffix("_")
    if keyword.iskeyword(stem) and frame.pending_arguments is None and {stem, f"{stem}_"} & {*frame.input_names}:
        message = f"Python reserves `{stem}`, so it calls that input `{stem}_`, which is the name of another"
        raise ElaborationError("duplicate", message, "rename one of them", statement.name.span)
    frame.input_names.append(name)
    if isinstance(type, ast.EdgeSetType) and (name, type.receivers.name) == ("batch", "graph"):
        frame.context.input_order += [name] * (frame.pending_arguments is None)
        return
    owner, argument = _find_argument(
        frame, name, is_local=name == "edges" or _get_source_input_name(statement) is not None
    )
    is_optional = statement.default is not None
    value: Value | None
    if owner.pending_arguments is None and not argument and not (is_optional and name in frame.context.absent_inputs):
        if isinstance(type, ast.EdgeSetType):
            value = _declare_program_edges(frame, name, type)
        else:
            value = _declare_program_input(frame, name, statement, type)
        frame.context.input_order.append(name)
        if owner is not frame:
            owner.forwarded_arguments[name] = Argument(value, statement.span)
    elif argument:
        value = separate_input(frame, _check_input(frame, statement, argument.value, argument), is_default=False)
    elif statement.default:
        default = expressions.evaluate_expression(frame, statement.default)
        with frame.enter_span(statement.default.span):
            value = None if default is None else _check_input(frame, statement, default, None)
        value = separate_input(frame, value, is_default=True)
    elif name == "edges":
        value = _check_input(frame, statement, frame.resolve_edges(), Argument(None, frame.call_stack[-1][1]))
    else:
        missing = ElaborationError("argument", f"`{frame.declaration.name}` needs its input `{name}`")
        raise calls.report_at_call_site(frame, missing, None)
    if name == "edges" and is_edge_set(value):
        frame.domains["edge"] = value
    if value:
        frame.input_shapes[name] = value.shape
    frame.bind_name(statement.name.name, value, "input")


def _find_argument(frame: CallFrame, name: str, is_local: bool) -> tuple[CallFrame, Argument | None]:
    """Returns the frame that supplies the input `name`, and its argument or None.

    Unless the input `is_local`, a call with `...` continues the search in the caller.
    """
    argument = _take_argument(frame, name, by_name=is_local and name != "edges")
    while (
        not (argument or is_local)
        and frame.pending_arguments
        and frame.pending_arguments.forwards_inputs
        and frame.parent
    ):
        frame = frame.parent
        if name in frame.input_names:
            raise ElaborationError("duplicate", f"`...` would give `{frame.declaration.name}` a second input `{name}`")
        if name not in frame.forwarded_arguments:
            frame.forwarded_arguments[name] = _take_argument(frame, name)
        argument = frame.forwarded_arguments[name]
    return frame, argument


def _take_argument(frame: CallFrame, name: str, by_name: bool = False) -> Argument | None:
    """Removes and returns the pending argument for the input `name`, or None if it is missing or `none`.

    A pair passed for `x` also supplies `x_dst`.
    """
    pending = frame.pending_arguments
    if pending is None:
        return None
    by_position = pending.positional and (name != "edges" or is_edge_set(pending.positional[0].value))
    argument = pending.positional.pop(0) if by_position and not by_name else pending.named.pop(name, None)
    if name in pending.named:
        raise calls.report_at_call_site(
            frame, ElaborationError("duplicate", f"`{name}` is given twice"), pending.named[name]
        )
    dst_name = f"{name}_dst"
    if (
        argument
        and isinstance(argument.value, list)
        and len(argument.value) == 2
        and dst_name in frame.declaration.input_names
    ):
        if dst_name in pending.named or argument.value[1] is None:
            raise calls.report_at_call_site(
                frame, ElaborationError("argument", f"a pair for `{name}` must give `{dst_name}`, once"), argument
            )
        argument, pending.named[dst_name] = (Argument(item, argument.span) for item in argument.value)
    return argument if argument and argument.value is not None else None


def _check_input(frame: CallFrame, statement: ast.Input, supplied: Any, argument: Argument | None) -> Value:
    """Returns `supplied` converted to the type of the input `statement`, and binds the names in that type.

    `argument` locates errors at the call site. It is None if `supplied` is the default.
    """
    type, subject = statement.type, f"the input `{statement.name.name}` of `{frame.declaration.name}`"
    pattern = evaluate_shape_pattern(frame, type, can_bind_names=True) if isinstance(type, ast.Type) else []
    try:
        if isinstance(type, ast.EdgeSetType):
            return _check_edge_input(frame, require_edge_set(supplied, subject), type, subject)
        value = _move_to_input_domain(
            frame, _coerce_to_type(frame, to_tensor(supplied, subject), type, pattern, subject), type, subject
        )
    except ElaborationError as error:
        if argument is None or error.span:
            raise
        raise calls.report_at_call_site(frame, error, argument) from None
    return frame.record_location(value, supplied)


def _bind_domain(frame: CallFrame, name: ast.Name, candidate: Value | None) -> Value:
    """Returns the domain that `name` refers to. An unbound domain variable is first bound to `candidate`."""
    variable = "edge" if name.name == "edges" else resolve_domain_variable(frame, name)
    is_variable = variable in frame.domains or variable in ("node", "edge")
    if (
        is_variable
        and not frame.domains.get(variable)
        and get_domain_level(candidate) == (3 if variable == "edge" else 2)
    ):
        frame.domains[variable] = candidate
    return resolve_domain(frame, name)


def _check_edge_input(frame: CallFrame, edges: Value, type: ast.EdgeSetType, subject: str) -> Value:
    endpoints = (
        _bind_domain(frame, type.senders, edges.endpoints[0]),
        _bind_domain(frame, type.receivers, edges.endpoints[1]),
    )
    if endpoints != edges.endpoints:
        expected, actual = (" -> ".join(map(format_domain, pair)) for pair in (endpoints, edges.endpoints))
        raise ElaborationError("domain", f"{subject} must be `{expected}`, but it is `{actual}`")
    return edges


def _move_to_input_domain(frame: CallFrame, x: Value, type: ast.Type, subject: str) -> Value:
    if type.domain and type.domain.name == "any":
        return _align_with_other_inputs(frame, x)
    domain = _bind_domain(frame, type.domain, x.domain) if type.domain else None
    try:
        return broadcast_to_domain(frame.parent or frame, x, domain)
    except ElaborationError:
        expected = f"on `{format_domain(domain)}`" if domain else "without a domain"
        fix = (
            "pass its edge set too, as `edges = E`"
            if get_domain_level(domain) == get_domain_level(x.domain) == 3
            else get_domain_hint(x.domain, domain)
        )
        raise ElaborationError(
            "domain", f"{subject} must live {expected}, but it is {describe_value(x)}", fix
        ) from None


def _align_with_other_inputs(frame: CallFrame, x: Value) -> Value:
    """Returns `x` broadcast to another argument's finer domain if `x` is a per-set result of the caller."""
    caller = frame.parent
    if (
        caller
        and frame.pending_arguments
        and frame.declaration.keyword != "aggregator"
        and x.domain
        and is_per_set(caller, x)
    ):
        others = [
            *(argument.value for argument in frame.pending_arguments.all),
            *map(frame.names.get, frame.input_names),
        ]
        for other in collect_ir_values(others):
            if get_domain_level(other.domain) > get_domain_level(x.domain):
                return move_to_domain(caller, x, other.domain)
    return x


def _declare_program_edges(frame: CallFrame, name: str, type: ast.EdgeSetType) -> Value:
    endpoints = [resolve_domain(frame, endpoint) for endpoint in (type.senders, type.receivers)]
    if any(endpoint.category != "nodes" or not endpoint.info.is_input for endpoint in endpoints):
        raise ElaborationError("domain", "an edge set joins two node sets", span=type.span)
    if name == "edges" and "edge" in frame.domains:
        raise ElaborationError("placement", "`edges` is declared after its first use", "move this input up")
    edges = frame.record_location(b.edges(name, *endpoints))
    if name != "edges":
        frame.context.inputs.append(Port(name, edges, location=frame.get_location()))
    return edges


def _declare_program_input(frame: CallFrame, name: str, statement: ast.Input, type: ast.Type) -> Value:
    domain = None
    if type.domain:
        domain = frame.resolve_nodes() if type.domain.name == "any" else resolve_domain(frame, type.domain)
        if not domain.info.is_input:
            message = f"an input cannot live on `{format_domain(domain)}`, whose order the caller does not know"
            raise ElaborationError("domain", message, "declare it on an input edge set, and `carry` it", type.span)
    pattern = evaluate_shape_pattern(frame, type, can_bind_names=True)
    used_names = {x.name for x in ast.walk_tree(*type.sizes) if isinstance(x, ast.Name)}
    shape = _make_sample_shape(pattern, type)
    if not all(isinstance(size, int) for size in pattern) or used_names & frame.open_sizes:
        frame.context.open_inputs.append(name)
        shape = tuple(frame.context.input_shapes.get(name, shape))
    leaf = make("input", *filter(None, [domain]), name=name, dtype=get_dtype(type), shape=check_shape_limits(shape))
    value = frame.record_location(_coerce_to_type(frame, leaf, type, pattern, f"the input `{name}`"))
    default = _evaluate_program_default(frame, statement.default, type, value) if statement.default else None
    is_optional = statement.default is not None
    frame.context.inputs.append(
        Port(
            name,
            value,
            _get_geometric_type(type),
            default,
            frame.get_location(),
            is_optional,
            _get_source_input_name(statement),
        )
    )
    return value


def _make_sample_shape(pattern: ShapePattern, type: ast.Type) -> Shape:
    sizes = [size for size in pattern if size is not ...] or [...] * len(pattern)
    samples = {size: SAMPLE_SIZE for size in sizes if not isinstance(size, int)}
    if type.element_kind in ("point", "vector") and sizes[-1] in samples:
        samples[sizes[-1]] = 3
    return tuple(samples.get(size, size) for size in sizes)


def _evaluate_program_default(frame: CallFrame, node: ast.Expression, type: ast.Type, value: Value) -> Value | None:
    """Returns the default `node` of the program input `value`.

    Returns None if omitting the input changes the program itself: see `absent` in `instantiate`.
    """
    evaluated = expressions.evaluate_expression(frame, node)
    if evaluated is None:
        return None
    with frame.enter_span(node.span):
        default = to_tensor(evaluated, "a default")
        if (
            get_domain_level(default.domain) == 2 == get_domain_level(value.domain)
            and default.domain is not value.domain
        ):
            return None
        default = _coerce_to_type(frame, default, type, list(value.shape), "the default")
        return frame.record_location(broadcast_to_domain(frame, default, value.domain), evaluated)
