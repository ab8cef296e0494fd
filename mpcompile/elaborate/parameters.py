"""Elaborates `param` and `buffer` statements, and assigns `state_dict` keys to tensors and layer instances."""

import math
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from mpcompile.diagnostics import SpecError
from mpcompile.elaborate import calls, expressions, signature, submodules
from mpcompile.elaborate.builtins import BUILTINS
from mpcompile.elaborate.constants import evaluate_constant
from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.errors import MAX_ELEMENTS, ElaborationError
from mpcompile.elaborate.indexing import look_up_rows
from mpcompile.elaborate.name_resolution import resolve_domain
from mpcompile.elaborate.outline import join_key
from mpcompile.elaborate.static_values import DeclarationPath, Initialiser, Layer, describe_value, flatten_lists
from mpcompile.elaborate.type_checks import (
    NumericData,
    check_constant_size,
    check_limits,
    is_number,
    is_tensor,
    make_type_error,
    require_integer,
    to_shape,
    to_tensor,
)
from mpcompile.ir import Init, Parameter, Value, make
from mpcompile.ir.value import DType, Shape
from mpcompile.syntax import ast, parse


@lru_cache(maxsize=1024)
def _parse_interpolation(field: str) -> ast.Expression:
    try:
        [statement] = parse(f"fn field = ({field})").declarations[0].body
    except SpecError:
        raise ElaborationError("syntax", f"`{{{field}}}` does not hold an expression") from None
    assert isinstance(statement, ast.Return)
    return statement.value


def evaluate_string(frame: CallFrame, node: ast.Expression) -> str:
    """Returns the string that `node` evaluates to. In a literal, each `{expression}` is replaced by its value."""

    def interpolate_field(field: re.Match[str]) -> str:
        try:
            return BUILTINS["str"].implementation(
                frame, expressions.evaluate_expression(frame, _parse_interpolation(field[1]))
            )
        except ElaborationError as error:
            error.span = node.span
            raise

    with frame.enter_span(node.span):
        value = expressions.evaluate_expression(frame, node)
        if not isinstance(value, str):
            raise make_type_error(value, "this", "a string")
        frame.consume_budget(len(value) // 100)
        return (
            check_limits(re.sub(r"\{([^{}]*)\}", interpolate_field, value)) if isinstance(node, ast.Constant) else value
        )


def _get_declaration_path(frame: CallFrame, path: tuple[int, ...] = ()) -> DeclarationPath:
    """Returns the path that identifies the current statement, extended by the list indices `path`."""
    assert frame.layer
    return (*frame.layer.declaration_path, (frame.span.line, frame.span.column, *frame.loop_indices, *path))


def register_submodules(
    frame: CallFrame, name: str, value: Any, path: tuple[int, ...] = (), is_stored: bool = False
) -> Any:
    """Returns `value` with its layer instances keyed under `name`, after applying the model's substitutions.

    An instance that a `param` already holds keeps its key, and so its weights. `is_stored` says whether a `param` holds
    `value`.
    """
    assert frame.layer
    if frame.layer.key is None:
        return value
    return _assign_keys(frame, name, submodules.substitute_submodule(frame, name, value, is_stored), path, is_stored)


def _assign_keys(frame: CallFrame, name: str, value: Any, path: tuple[int, ...], is_stored: bool) -> Any:
    """Returns `value` with a `state_dict` key under `name` assigned to each layer instance that needs one."""
    assert frame.layer
    key = join_key(frame.layer.key, name)
    if isinstance(value, list) and not isinstance(value, NumericData):
        items = [_assign_keys(frame, join_key(name, i), item, (*path, i), is_stored) for i, item in enumerate(value)]
        if submodules.is_module_list(value, is_stored):
            frame.context.outline.lists.setdefault(key, items)
        return items
    if not isinstance(value, Layer):
        is_submodule = name and (is_stored or name.partition(".")[0] not in frame.declaration.param_keys)
        return submodules.attach_key(frame, key, value) if is_submodule else value
    if value.is_alias and is_stored:
        frame.context.aliases[key] = value.key or ""
        return replace(value, is_alias=False)
    if value.is_stored or (value.key is not None and not is_stored):
        return value
    frame.context.used_layers.add(value.declaration_path)
    origin = value.origin or (name if not is_stored and not frame.layer.declaration_path else "")
    layer = replace(
        value,
        key=key,
        declaration_path=_get_declaration_path(frame, path),
        is_stored=is_stored,
        location=frame.get_location(),
        origin=origin,
    )
    if layer.original_arguments and is_stored:
        frame.context.original_layers.append(replace(layer, arguments=layer.original_arguments))
    frame.context.layers[layer.declaration_path] = layer
    return layer


def _compute_local_key(frame: CallFrame, statement: ast.Param) -> str:
    """Returns the key of `statement` relative to its layer.

    Inside a loop the iteration indices are appended, unless the spec computes the key.
    """
    if statement.key is None:
        return join_key(statement.name.name, *frame.loop_indices)
    key = evaluate_string(frame, statement.key)
    if not re.fullmatch(r"(\w+(\.\w+)*)?", key):
        raise ElaborationError(
            "argument", f'"{key}" is not a key', "join names and numbers with dots", statement.key.span
        )
    is_literal = isinstance(statement.key, ast.Constant) and statement.key.value == key
    return join_key(key, *frame.loop_indices) if is_literal else key


def run_param(frame: CallFrame, statement: ast.Param) -> None:
    assert frame.layer
    name, key = statement.name.name, _compute_local_key(frame, statement)
    value = expressions.evaluate_expression(frame, statement.value)
    is_numeric = isinstance(value, Initialiser) or all(is_number(x) or is_tensor(x) for x in flatten_lists(value))
    if statement.type or (is_numeric and value != []):
        if frame.layer.key is None:
            fix = f"store it first: `param f = {frame.layer.name}(...)`"
            error = ElaborationError("placement", f"`{frame.layer.name}` has parameters, so it needs a name", fix)
            raise calls.report_at_call_site(frame, error, None)
        if not key:
            raise ElaborationError("argument", "only an instance can have an empty key")
        frame.bind_name(
            name, _declare_tensor_parameter(frame, statement, join_key(frame.layer.key, key), value), statement.keyword
        )
    elif statement.keyword == "buffer":
        raise make_type_error(value, "a buffer", "a tensor", "write `param`")
    else:
        frame.names[name] = register_submodules(frame, key, value, is_stored=True)


def _declare_tensor_parameter(frame: CallFrame, statement: ast.Param, key: str, initial: Any) -> Value:
    type = statement.type
    if type is None and isinstance(initial, Initialiser):
        raise ElaborationError(
            "shape", f"`{statement.name.name}` needs a shape", f"write `{statement.name.name}: [8] = ...`"
        )
    dtype = signature.get_dtype(type) if type else "float"
    if dtype != "float" and statement.keyword == "param":
        raise ElaborationError("type", f"`{dtype}` values cannot be trained", "declare a `buffer`", statement.name.span)
    if type and (
        type.element_kind not in (None, dtype) or any(isinstance(size, ast.EllipsisLiteral) for size in type.sizes)
    ):
        raise ElaborationError("type", "a parameter has a plain, fixed shape", span=type.span)
    shape = to_shape(signature.evaluate_shape_pattern(frame, type)) if type else to_tensor(initial).shape
    domain = resolve_domain(frame, type.domain) if type and type.domain else None
    if domain:
        shape = to_shape([_get_row_count(frame, statement, domain), *shape])
    with frame.enter_span(statement.value.span):
        init = _make_init(frame, initial, shape, dtype)
        frame.consume_budget(len(init.numbers) // 100)
    value = frame.record_location(make("param", name=key, dtype=dtype, shape=shape))
    _register_parameter(frame, Parameter(key, value, init, statement.keyword == "param", location=frame.get_location()))
    return frame.record_location(look_up_rows(frame, value, make("ids", domain)), value) if domain else value


def _get_row_count(frame: CallFrame, statement: ast.Param, domain: Value) -> int:
    """Returns the number of rows of a parameter on `domain`, from the hyperparameter `num_nodes` or `num_edges`.

    Raises unless the diagnostic `node-identity` is suppressed.
    """
    row_noun = domain.info.category.removesuffix("s")
    message = f"`{statement.name.name}` gives each {row_noun} weights of its own, which ties the model to one numbering"
    if "node-identity" not in frame.get_location().allowed_codes:
        raise ElaborationError("node-identity", message, f"leave out the domain, so that all {row_noun}s share them")
    if row_noun == "graph" or f"num_{row_noun}s" not in frame.names:
        fix = "add a hyperparameter `num_nodes` or `num_edges`, or call an `Embedding` on `node_id` or `edge_id`"
        raise ElaborationError("shape", f"the number of rows of `{statement.name.name}` is not known", fix)
    return require_integer(frame.names[f"num_{row_noun}s"], f"`num_{row_noun}s`", 1)


def _make_init(frame: CallFrame, initial: Any, shape: Shape, dtype: DType) -> Init:
    """Returns the `Init` of a parameter of `shape` and `dtype` from `initial`, an initialiser or a constant."""
    if isinstance(initial, Initialiser) and dtype == "float":
        return initial.make_init(shape)
    initial = 0 if initial is BUILTINS["zeros"] else 1 if initial is BUILTINS["ones"] else initial
    if isinstance(initial, Layer):
        raise make_type_error(initial, "an initial value", "a constant or an initialiser", "an instance takes no type")
    value = to_tensor(initial, "an initial value")
    array = evaluate_constant(frame, value)
    if array is None:
        raise ElaborationError(
            "compile-time", f"an initial value must be a constant, but this is {describe_value(value)}", "use `let`"
        )
    if len(value.shape) > len(shape) or any(
        m not in (1, n) for m, n in zip(value.shape[::-1], shape[::-1], strict=False)
    ):
        raise ElaborationError("shape", f"the initial value {describe_value(value)} does not fill `{list(shape)}`")
    scalar_type = int if dtype == value.dtype == "int" else float
    if array.size and not any(array.strides):
        return Init("constant", (scalar_type(array.flat[0]),))
    check_constant_size(math.prod(shape) if array.size > 1 else 1)
    numbers = array if array.size == 1 else np.broadcast_to(array, shape)
    return Init("constant", tuple(numbers.astype(scalar_type).ravel().tolist()) or (0.0,))


def _register_parameter(frame: CallFrame, parameter: Parameter) -> None:
    """Adds `parameter` to the context. Each call of an instance declares it again, and must do so identically."""
    context, key, path = frame.context, parameter.key, _get_declaration_path(frame)
    if context.key_owners.setdefault(key, path) != path:
        raise ElaborationError(
            "duplicate", f"two parameters have the key `{key}`", 'rename one, or give it a key with `as "..."`'
        )
    if key not in context.parameters:
        context.parameters[key] = parameter
        context.parameter_count += parameter.value.row_numel
        if context.parameter_count > MAX_ELEMENTS:
            raise ElaborationError("limit", f"the model has more than {MAX_ELEMENTS:,} parameters")
    elif replace(context.parameters[key], update=None) != parameter:
        shapes = " and ".join(describe_value(x.value) for x in (context.parameters[key], parameter))
        raise ElaborationError(
            "shape", f"two calls of one instance make `{key}` {shapes}", "use an instance for each size"
        )
