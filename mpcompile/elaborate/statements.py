"""Runs statements.

A statement that fails is reported and binds its names to `ErrorValue`, so that checking continues without cascading
errors.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from mpcompile.elaborate import expressions, folds, parameters, signature
from mpcompile.elaborate.builtins import BUILTINS
from mpcompile.elaborate.context import CallFrame, SetContext
from mpcompile.elaborate.domains import broadcast_to_domain, get_domain_level, resolve_statement_edges
from mpcompile.elaborate.errors import CascadingError, ElaborationError, ErrorValue
from mpcompile.elaborate.name_resolution import resolve_name
from mpcompile.elaborate.static_values import Layer, collect_ir_values, describe_value, flatten_lists
from mpcompile.elaborate.type_checks import is_edge_set, require_edge_set, require_list, to_tensor
from mpcompile.elaborate.variables import separate_constant
from mpcompile.ir import IRError, Value
from mpcompile.ir import build as b
from mpcompile.syntax import ast

_COMMON_STATEMENTS = {"let", "for", "if", "require"}
_GRAPH_STATEMENTS = {"message", "aggregate", "update", "readout"}
_INTERFACE_STATEMENTS = {"input", "output", "param", "buffer"}
_PERMITTED_STATEMENTS = {
    "a layer": _COMMON_STATEMENTS | _GRAPH_STATEMENTS | _INTERFACE_STATEMENTS | {"nodes"},
    "a `fn`": _COMMON_STATEMENTS | {"return"},
    "an aggregator without an `input`": _COMMON_STATEMENTS | _GRAPH_STATEMENTS | {"fold", "return"},
    "an aggregator": _COMMON_STATEMENTS | _GRAPH_STATEMENTS | _INTERFACE_STATEMENTS | {"fold", "return"},
    "a fold": _COMMON_STATEMENTS,
}
_PLACEMENT_HINTS = {
    "return": "a layer gives its results with `output`",
    "fold": "a fold stands directly in an `aggregator`",
    "output": "write `return`",
    "param": "only a layer, or an aggregator that declares its `input`, has parameters",
}
_EDGE_SET_INDEPENDENT_CALLS = {"degree", "random_walk", "laplacian_eigen", "shape", "len", "filter"}
"""The functions whose edge-valued arguments do not determine the statement's edge set."""


class _ReturnSignal(Exception):
    """Unwinds the nested blocks of a body at a `return` statement."""

    def __init__(self, result: Any) -> None:
        self.result = result


def run_body(frame: CallFrame) -> Any:
    """Runs the declaration of `frame`, and returns its `return` value, its single output, or a list of outputs."""
    failure_count, declaration = frame.context.failure_count, frame.declaration
    if frame.layer:
        frame.context.used_layers.add(frame.layer.declaration_path)
        if (key := frame.layer.key) is not None:
            # When a `copy` is run for its weights, `frame.layer` has the original arguments and `layers` the new ones.
            frame.context.outline.layers.setdefault(
                key, frame.context.layers.get(frame.layer.declaration_path, frame.layer)
            )
            frame.context.outline.input_shapes.setdefault(key, frame.input_shapes)
        for index, (name, value) in enumerate(frame.layer.arguments.items()):
            frame.names[name] = parameters.register_submodules(frame, name, value, (index,))
    try:
        run_block(frame, declaration.syntax.body)
        outputs = [port.value for port in frame.outputs.values()]
        result = outputs[0] if len(outputs) == 1 else outputs
        if not outputs and frame.context.failure_count == failure_count:
            keyword = "return" if declaration.is_function else "output"
            fix = f"end it with `{keyword} ...`"
            frame.report_error(
                ElaborationError("placement", f"`{declaration.name}` has no `{keyword}`", fix, declaration.span)
            )
    except _ReturnSignal as returned:
        result = returned.result
    if frame.context.failure_count > failure_count:
        raise CascadingError
    if frame.layer and frame.layer.key is not None and frame.domains.get("edge"):
        frame.context.outline.edge_users.add(frame.layer.key)
    return result


def run_block(frame: CallFrame, block: ast.Block) -> None:
    """Runs the statements of `block`. After an error it continues, unless a `require` or `return` failed."""
    for statement in block:
        try:
            with frame.enter_span(statement.span):
                _check_placement(frame, statement)
                _STATEMENT_HANDLERS[type(statement)](frame, statement)
            continue
        except ElaborationError as error:
            frame.report_error(error)
        except IRError as ir_error:
            frame.report_error(ElaborationError("type", str(ir_error), span=statement.span))
        except CascadingError:
            frame.context.failure_count += 1
        if isinstance(statement, ast.Require | ast.Return):
            raise CascadingError
        frame.names.update(
            dict.fromkeys(
                ast.find_bound_names(statement) | signature.find_open_size_names(frame, statement), ErrorValue
            )
        )


def _check_placement(frame: CallFrame, statement: ast.Statement) -> None:
    """Raises if `statement` is not permitted in the current declaration or fold body."""
    keyword = getattr(statement, "keyword", type(statement).__name__.lower())
    declaration = frame.declaration
    body = {"fn": "a `fn`", "aggregator": "an aggregator"}.get(declaration.keyword, "a layer")
    if declaration.keyword == "aggregator" and frame.set_context.keyword == "fold":
        body = "a fold"
    elif declaration.keyword == "aggregator" and declaration.is_function:
        body += " without an `input`"
    if keyword != "suppression" and keyword not in _PERMITTED_STATEMENTS[body]:
        raise ElaborationError(
            "placement",
            f"`{keyword}` cannot stand in {body}",
            _PLACEMENT_HINTS.get(keyword, "write `let`" * (keyword in _GRAPH_STATEMENTS)),
        )


def _run_assign(frame: CallFrame, statement: ast.Assign) -> None:
    """Evaluates `statement` and binds its names.

    In a function or an aggregator every statement acts as a `let`, and ranges over the caller's sets.
    """
    outer, keyword = frame.set_context, statement.keyword
    is_layer_body = frame.declaration.keyword in ("layer", "model")
    if statement.over and not is_layer_body:
        raise ElaborationError("placement", "an aggregator ranges over its caller's sets", span=statement.over.span)
    if is_layer_body:
        edges = _infer_statement_edges(frame, statement) if keyword in ("message", "aggregate") else None
        frame.set_context = SetContext(keyword, edges, frame.first_other_edges_line <= statement.span.line)
    try:
        result = expressions.evaluate_expression(frame, statement.value)
        with frame.enter_span(statement.value.span):
            named = expressions.unpack_names(statement.names, result)
            finalized = [
                (name, _finalize_assigned_value(frame, statement, value, is_layer_body)) for name, value in named
            ]
    finally:
        frame.set_context = outer
    for name, value in finalized:
        if keyword == "output":
            value = signature.add_output(
                frame, signature.evaluate_external_name(frame, name, statement.key), value, statement.type
            )
        frame.bind_name(name, separate_constant(frame, value), keyword)


def _infer_statement_edges(frame: CallFrame, statement: ast.Assign) -> Value | None:
    """Returns the edge set after `over`, else that of the first edge value that `statement` names, else None."""
    if statement.over:
        with frame.enter_span(statement.over.span):
            edges = require_edge_set(expressions.evaluate_expression(frame, statement.over), "what follows `over`")
        frame.record_edge_set(edges)
        return edges
    frame.consume_budget(len(candidates := _find_edge_set_candidates(statement.value)) // 10)
    for node in candidates:
        if isinstance(node, ast.Name):
            for value in collect_ir_values([frame.names.get(node.name)]):
                if get_domain_level(value.domain) == 3:
                    return value.domain
        elif "distance" not in frame.names and resolve_name(frame, "distance") is BUILTINS["distance"]:
            return expressions.evaluate_expression(frame, node).domain
    return None


@lru_cache(maxsize=1024)
def _find_edge_set_candidates(value: ast.Expression) -> list[ast.Expression]:
    """Returns the names and the calls of `distance` in `value`, which may determine a statement's edge set."""
    parts = (node for node in ast.walk_tree(value, expand=_get_relevant_children) if isinstance(node, ast.Expression))
    return [node for node in parts if isinstance(node, ast.Name) or _get_callee_name(node) == "distance"]


def _get_callee_name(node: ast.Node) -> str:
    return node.callee.name if isinstance(node, ast.Call) and isinstance(node.callee, ast.Name) else ""


def _get_relevant_children(node: ast.Node) -> list[ast.Node]:
    """Returns the children of `node` that may determine a statement's edge set."""
    if isinstance(node, ast.Call) and _get_callee_name(node) == "carry":
        return [*node.arguments[1:], *(keyword for keyword in node.keywords if keyword.name == "fill")]
    return [] if _get_callee_name(node) in _EDGE_SET_INDEPENDENT_CALLS else ast.get_children(node)


def _finalize_assigned_value(frame: CallFrame, statement: ast.Assign, value: Any, is_layer_body: bool) -> Any:
    """Returns `value` converted to the type annotation of `statement` and to the domain that its keyword implies."""
    if any(isinstance(x, Layer) and x.key is None for x in flatten_lists(value)):
        raise ElaborationError("placement", "an instance needs a place in the `state_dict`", "declare it with `param`")
    result = signature.apply_type_annotation(frame, value, statement.type) if statement.type else value
    if is_layer_body and statement.keyword in _GRAPH_STATEMENTS:
        result = _map_values(result, lambda x: _move_to_statement_domain(frame, statement.keyword, x))
    return frame.record_location(result, value)


def _map_values(value: Any, function: Callable[[Any], Any]) -> Any:
    """Applies `function` to `value`, or recursively to its items if it is a list that contains IR values."""
    return (
        [_map_values(x, function) for x in value]
        if isinstance(value, list) and collect_ir_values(value)
        else function(value)
    )


def _move_to_statement_domain(frame: CallFrame, keyword: str, value: Any) -> Value:
    """Returns `value` on the domain that the statement `keyword` produces: edges, nodes or graphs."""
    if is_edge_set(value):
        raise ElaborationError(
            "type", f"`{keyword}` gives a value, but this is {describe_value(value)}", "name a set with `let`"
        )
    x = to_tensor(value, f"the result of `{keyword}`")
    if keyword == "readout":
        return broadcast_to_domain(frame, x, b.graphs())
    if keyword == "update":
        if get_domain_level(x.domain) < 2 and "node" not in frame.domains and frame.domains.keys() - {"edge"}:
            raise ElaborationError(
                "domain", "this could live on more than one node set", "give its type: `update h: user[8] = ...`"
            )
        return x if get_domain_level(x.domain) == 2 else broadcast_to_domain(frame, x, frame.resolve_nodes())
    if frame.set_context.edges is None and get_domain_level(x.domain) == 3:
        frame.set_context.edges = x.domain
    edges = resolve_statement_edges(frame, f"`{keyword}`")
    return broadcast_to_domain(frame, x, edges if keyword == "message" else edges.endpoints[1])


def _run_nodes(frame: CallFrame, statement: ast.Nodes) -> None:
    for name in statement.names:
        if name.name in frame.domains or name.name in ("node", "edge", "edges", "graph", "any", "pairs"):
            raise ElaborationError("duplicate", f"`{name.name}` already names a domain", span=name.span)
        frame.domains[name.name] = None


def _run_for(frame: CallFrame, statement: ast.For) -> None:
    with frame.enter_span(statement.items.span):
        items = require_list(expressions.evaluate_expression(frame, statement.items), "what a `for` runs over")
    outer, failure_count = frame.loop_indices, frame.context.failure_count
    try:
        for index, item in enumerate(items):
            frame.consume_budget(1)
            frame.loop_indices = (*outer, index)
            frame.names.update(expressions.unpack_names(statement.names, item))
            run_block(frame, statement.body)
            if frame.context.failure_count > failure_count:
                raise CascadingError
    finally:
        frame.loop_indices = outer


def _run_if(frame: CallFrame, statement: ast.If) -> None:
    run_block(
        frame, statement.then if expressions.evaluate_condition(frame, statement.condition) else statement.otherwise
    )


def _run_require(frame: CallFrame, statement: ast.Require) -> None:
    if expressions.evaluate_condition(frame, statement.condition):
        return
    names = dict.fromkeys(x.name for x in ast.walk_tree(statement.condition) if isinstance(x, ast.Name))
    details = ", ".join(f"`{name}` is {describe_value(frame.names[name])}" for name in names if name in frame.names)
    message = f"a requirement of `{frame.declaration.name}` does not hold"
    if statement.message:
        message = parameters.evaluate_string(frame, statement.message)
    raise ElaborationError(
        "requirement", f"{message} ({details})" if details else message, span=statement.condition.span
    )


def _run_return(frame: CallFrame, statement: ast.Return) -> None:
    raise _ReturnSignal(expressions.evaluate_expression(frame, statement.value))


def _run_suppression(frame: CallFrame, statement: ast.Suppression) -> None:
    outer, frame.suppressed_codes = frame.suppressed_codes, frame.suppressed_codes | statement.codes
    try:
        run_block(frame, (statement.statement,))
    finally:
        frame.suppressed_codes = outer


_STATEMENT_HANDLERS: dict[type, Callable[[CallFrame, Any], None]] = {
    ast.Assign: _run_assign,
    ast.Input: lambda frame, statement: signature.run_input(frame, statement),
    ast.Param: lambda frame, statement: parameters.run_param(frame, statement),
    ast.Fold: lambda frame, statement: folds.run_fold(frame, statement),
    ast.Nodes: _run_nodes,
    ast.For: _run_for,
    ast.If: _run_if,
    ast.Require: _run_require,
    ast.Return: _run_return,
    ast.Suppression: _run_suppression,
}
