"""Evaluates expressions, to compile-time values where possible and to IR values otherwise."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import singledispatch
from typing import Any

from mpcompile.diagnostics import format_name_suggestion
from mpcompile.elaborate import calls, operators
from mpcompile.elaborate.builtins import BUILTINS
from mpcompile.elaborate.context import Argument, Arguments, CallFrame, SetContext
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.hints import get_name_hint
from mpcompile.elaborate.indexing import apply_subscript
from mpcompile.elaborate.name_resolution import (
    is_visible,
    iterate_visible_names,
    resolve_callee,
    resolve_domain,
    resolve_name,
)
from mpcompile.elaborate.static_values import Builtin, Layer, describe_value, flatten_lists
from mpcompile.elaborate.type_checks import (
    check_length,
    check_limits,
    is_edge_set,
    is_tensor,
    require_integer,
    require_list,
    to_bool,
)
from mpcompile.ir import IRError
from mpcompile.syntax import ast


def evaluate_expression(frame: CallFrame, node: ast.Expression) -> Any:
    with frame.enter_span(node.span):
        try:
            result = _evaluate_node.dispatch(type(node))(node, frame)
        except IRError as error:
            raise ElaborationError("type", str(error)) from None
        if isinstance(result, list):
            frame.consume_budget(len(flatten_lists(result)) // 20)
        return result


def evaluate_items(frame: CallFrame, nodes: Sequence[ast.Expression]) -> Iterator[Argument]:
    """Yields the values of the list items or positional arguments `nodes`, with each `*items` expanded."""
    for node in nodes:
        if isinstance(node, ast.Starred):
            with frame.enter_span(node.span):
                spliced = require_list(evaluate_expression(frame, node.value), "what follows `*`")
                frame.consume_budget(len(spliced))
            yield from (Argument(item, node.span) for item in spliced)
        else:
            yield Argument(evaluate_expression(frame, node), node.span)


def unpack_names(names: Sequence[ast.Name], value: Any) -> list[tuple[str, Any]]:
    """Returns (name, item) pairs that destructure `value` into `names`. A single name takes the whole value."""
    if len(names) == 1:
        return [(names[0].name, value)]
    if not isinstance(value, list) or len(value) != len(names):
        raise ElaborationError(
            "type", f"{len(names)} names need {len(names)} results, but this gives {describe_value(value)}"
        )
    return [(name.name, item) for name, item in zip(names, value, strict=True)]


@singledispatch
def _evaluate_node(node: ast.Expression, frame: CallFrame) -> Any:
    raise ElaborationError("placement", "`...` stands only in a subscript or in the shape of a type")


@_evaluate_node.register
def _evaluate_constant(node: ast.Constant, frame: CallFrame) -> Any:
    return node.value


@_evaluate_node.register
def _evaluate_name(node: ast.Name, frame: CallFrame) -> Any:
    if node.name not in frame.names and (node.name in frame.domains or node.name == "node") and node.name != "edge":
        return resolve_domain(frame, node)
    value = resolve_name(frame, node.name)
    return (
        frame.record_location(value.implementation(frame))
        if isinstance(value, Builtin) and value.is_called_implicitly
        else value
    )


@_evaluate_node.register
def _evaluate_list(node: ast.List, frame: CallFrame) -> Any:
    return check_limits([item.value for item in evaluate_items(frame, node.items)])


@_evaluate_node.register
def _evaluate_comprehension(node: ast.Comprehension, frame: CallFrame) -> Any:
    outer_names, results = frame.names, []

    def run_clauses(clauses: Sequence[ast.Clause]) -> None:
        if not clauses:
            results.append(evaluate_expression(frame, node.item))
            check_length(len(results))
            return
        clause = clauses[0]
        for item in require_list(evaluate_expression(frame, clause.items), "what a `for` runs over"):
            with frame.enter_span(clause.span):
                frame.names.update(unpack_names(clause.names, item))
                if clause.condition is None or to_bool(evaluate_expression(frame, clause.condition)):
                    run_clauses(clauses[1:])

    frame.consume_budget(len(outer_names) // 1000)
    frame.names = dict(outer_names)
    try:
        run_clauses(node.clauses)
    finally:
        frame.names = outer_names
    return check_limits(results)


@_evaluate_node.register
def _evaluate_unary(node: ast.Unary, frame: CallFrame) -> Any:
    operand = evaluate_expression(frame, node.operand)
    return frame.record_location(operators.apply_unary(node.operator, operand), operand)


@_evaluate_node.register
def _evaluate_binary(node: ast.Binary, frame: CallFrame) -> Any:
    """Evaluates a left-associative chain of operators iteratively, so that it counts as one level of nesting."""
    chain = [node]
    while isinstance(chain[-1].left, ast.Binary):
        chain.append(chain[-1].left)
    result = evaluate_expression(frame, chain[-1].left)
    for operation in reversed(chain):
        with frame.enter_span(operation.span):
            if operation.operator not in ("and", "or") or is_tensor(result):
                result = _apply_operator(frame, operation.operator, result, evaluate_expression(frame, operation.right))
            elif to_bool(result) == (operation.operator == "and"):
                result = evaluate_expression(frame, operation.right)
    return result


def _apply_operator(frame: CallFrame, operator: str, left: Any, right: Any) -> Any:
    return frame.record_location(operators.apply_binary(frame, operator, left, right), left, right)


@_evaluate_node.register
def _evaluate_comparison(node: ast.Comparison, frame: CallFrame) -> Any:
    operands = [evaluate_expression(frame, operand) for operand in node.operands]
    result, *others = (_apply_operator(frame, name, *operands[i : i + 2]) for i, name in enumerate(node.operators))
    for other in others:
        result = _apply_operator(frame, "and", result, other)
    return result


@_evaluate_node.register
def _evaluate_conditional(node: ast.Conditional, frame: CallFrame) -> Any:
    return evaluate_expression(frame, node.then if evaluate_condition(frame, node.condition) else node.otherwise)


def evaluate_condition(frame: CallFrame, condition: ast.Expression) -> bool:
    with frame.enter_span(condition.span):
        return to_bool(evaluate_expression(frame, condition))


@_evaluate_node.register
def _evaluate_call(node: ast.Call, frame: CallFrame) -> Any:
    with frame.enter_span(node.callee.span):
        if isinstance(node.callee, ast.Name):
            callee = resolve_callee(frame, node.callee.name)
        else:
            callee = evaluate_expression(frame, node.callee)
    arguments = (
        _evaluate_filter_arguments(frame, node) if callee is BUILTINS["filter"] else _evaluate_arguments(frame, node)
    )
    return calls.evaluate_call(frame, callee, arguments)


def _evaluate_arguments(frame: CallFrame, node: ast.Call) -> Arguments:
    positional = [x for x in node.arguments if not isinstance(x, ast.EllipsisLiteral)]
    arguments = Arguments(
        list(evaluate_items(frame, positional)), {}, forwards_inputs=len(positional) < len(node.arguments)
    )
    for keyword in node.keywords:
        for name, value in _evaluate_keyword(frame, keyword):
            if name in arguments.named:
                raise ElaborationError("duplicate", f"`{name}` is given twice", span=keyword.span)
            arguments.named[name] = Argument(value, keyword.span)
    return arguments


def _is_named_value(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str)


def _evaluate_keyword(frame: CallFrame, keyword: ast.Keyword) -> list[Any]:
    """Returns the `[name, value]` pairs of `keyword`: one for `name = value`, any number for `**pairs`."""
    value = evaluate_expression(frame, keyword.value)
    pairs = value if keyword.name == ast.SPLICED_KEYWORD else [[keyword.name, value]]
    if not isinstance(pairs, list) or not all(map(_is_named_value, pairs)):
        message = f"what follows `**` must be a list of `[name, value]` pairs, but it is {describe_value(value)}"
        raise ElaborationError("type", message, span=keyword.span)
    return pairs


def _evaluate_filter_arguments(frame: CallFrame, node: ast.Call) -> Arguments:
    """Evaluates the arguments of `filter(E, condition)` as a message over `E`, so they may use `src` and `dst`."""
    first, outer = list(evaluate_items(frame, node.arguments[:1])), frame.set_context
    if first and is_edge_set(first[0].value):
        frame.set_context = SetContext("message", first[0].value)
    try:
        rest = _evaluate_arguments(frame, replace(node, arguments=node.arguments[1:]))
    finally:
        frame.set_context = outer
    return Arguments(first + rest.positional, rest.named)


@_evaluate_node.register
def _evaluate_subscript(node: ast.Subscript, frame: CallFrame) -> Any:
    value = evaluate_expression(frame, node.value)
    indices = [
        ... if isinstance(index, ast.EllipsisLiteral) else evaluate_expression(frame, index) for index in node.indices
    ]
    return frame.record_location(apply_subscript(frame, value, indices), value, indices)


@_evaluate_node.register
def _evaluate_slice(node: ast.Slice, frame: CallFrame) -> Any:
    parts = [part and evaluate_expression(frame, part) for part in (node.start, node.stop, node.step)]
    result = slice(*(None if part is None else require_integer(part, "a slice's bound") for part in parts))
    if result.step == 0:
        raise ElaborationError("compile-time", "a slice's step cannot be 0")
    return result


@_evaluate_node.register
def _evaluate_attribute(node: ast.Attribute, frame: CallFrame) -> Any:
    """Returns the hyperparameter `node.name` of a layer instance. No other value has attributes."""
    root = node.value
    while isinstance(root, ast.Attribute):
        root = root.value
    if isinstance(root, ast.Name) and not is_visible(frame, root.name):
        fix = f"write `{node.name}` alone" if is_visible(frame, node.name) else get_name_hint(node.name)
        fix = fix or format_name_suggestion(node.name, iterate_visible_names(frame))
        raise ElaborationError("unknown-name", f"`{root.name}` is not defined", fix)
    value = evaluate_expression(frame, node.value)
    if isinstance(value, Layer):
        if node.name in value.arguments:
            return value.arguments[node.name]
        message = f"`{value.name}` has no hyperparameter `{node.name}`"
        raise ElaborationError("unknown-name", message, format_name_suggestion(node.name, value.arguments))
    function = {"T": "transpose", "t": "transpose", "view": "reshape", "size": "shape"}.get(node.name, node.name)
    fix = f"write `{function}(...)` with the value as its first argument"
    raise ElaborationError(
        "type",
        f"{describe_value(value)} has no attributes",
        fix if is_visible(frame, function) else get_name_hint(node.name),
    )
