"""Elaborates the `fold` statement.

The body is evaluated on the elements with placeholder inputs for the states. Its free values are then replaced by the
block arguments of the `fold` op.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpcompile.elaborate import expressions, statements
from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.domains import broadcast_to_domain, move_to_domain
from mpcompile.elaborate.errors import CascadingError, ElaborationError
from mpcompile.elaborate.static_values import collect_ir_values, describe_value
from mpcompile.elaborate.type_checks import to_tensor
from mpcompile.ir import SourceLocation, Value, make
from mpcompile.ir import build as b
from mpcompile.ir.ops.control_flow import make_block_arguments
from mpcompile.ir.traversal import find_dependents, rebuild_values, topological_sort
from mpcompile.syntax import ast

LocationMap = dict[Value, dict[SourceLocation, None]]


def run_fold(frame: CallFrame, statement: ast.Fold) -> None:
    """Builds one `fold` op for each state of `statement`, and binds the state's name to it."""
    index = frame.set_context.index
    assert index
    elements = _evaluate_elements(frame, statement, index)
    initial_states = [_evaluate_initial_state(frame, state, index) for state in statement.states]
    # Widen the states to the shapes and dtypes that the body produces. Each iteration finalises at least one of those.
    for _ in range(2 * len(initial_states) + 2):
        states = [
            make("input", index.row_domain, name=f"state {i}", dtype=x.dtype, shape=x.shape)
            for i, x in enumerate(initial_states)
        ]
        steps, locations = _run_body(frame, statement, elements, states)
        widened = [
            _widen_state(x, step, state) for x, step, state in zip(initial_states, steps, statement.states, strict=True)
        ]
        if widened == initial_states:
            break
        initial_states = widened
    else:
        raise ElaborationError(
            "shape", "the shape of a state grows with every element", "a step must keep its states' shapes"
        )
    steps = [
        b.expand_to(b.cast(step, x.dtype), x.shape, index.row_domain)
        for step, x in zip(steps, initial_states, strict=True)
    ]
    outer_values = collect_ir_values(list(frame.names.values()))
    operands = _find_operands(steps, states, list(elements.values()), outer_values)
    args = [*(b.spread(x, index.target) for x in initial_states), *operands]
    substitutions = {
        index.row_domain: make("lane"),
        **dict(zip([*states, *operands], make_block_arguments(args), strict=True)),
    }
    closed = rebuild_values(steps, lambda value, new: value.with_operands(*new), substitutions)
    for value, value_locations in locations.items():
        frame.context.locations.setdefault(value if value in substitutions else closed.get(value, value), {}).update(
            value_locations
        )
    for i, state in enumerate(statement.states):
        result = make("fold", index, *args, steps=tuple(closed[step] for step in steps), state=i)
        frame.bind_name(state.name.name, frame.record_location(result, operands, outer_values), "fold")


def _evaluate_elements(frame: CallFrame, statement: ast.Fold, index: Value) -> dict[str, Value]:
    with frame.enter_span(statement.elements.span):
        named = expressions.unpack_names(statement.names, expressions.evaluate_expression(frame, statement.elements))
        elements = {name: to_tensor(value, "what a fold runs over") for name, value in named}
        for x in elements.values():
            if x.domain is not index.row_domain:
                raise ElaborationError(
                    "set-function", f"a fold runs over the set's elements, but this is {describe_value(x)}"
                )
    return elements


def _evaluate_initial_state(frame: CallFrame, state: ast.Parameter, index: Value) -> Value:
    assert state.default
    value = expressions.evaluate_expression(frame, state.default)
    with frame.enter_span(state.default.span):
        return frame.record_location(move_to_domain(frame, to_tensor(value, "a state"), index.target), value)


def _run_body(
    frame: CallFrame, statement: ast.Fold, elements: dict[str, Value], states: Sequence[Value]
) -> tuple[list[Value], LocationMap]:
    """Returns the `states` after one step of the fold, and the source locations of the body's values."""
    context, names = frame.context, [state.name.name for state in statement.states]
    bindings = {**frame.names, **elements, **dict(zip(names, states, strict=True))}
    body_frame = replace(frame, names=bindings, set_context=replace(frame.set_context, keyword="fold"))
    outer_locations = context.locations
    binding_count = len(context.bindings)
    failure_count = context.failure_count
    rng_stream_count = context.rng_stream_count
    keyed_count = len(context.keyed_bindings)
    locations = context.locations = {value: {} for value in outer_locations if value.dtype == "domain"}
    try:
        statements.run_block(body_frame, statement.body)
    finally:
        context.locations = outer_locations
        del context.bindings[binding_count:], context.keyed_bindings[keyed_count:]
    if context.failure_count > failure_count:
        raise CascadingError
    if context.rng_stream_count > rng_stream_count:
        raise ElaborationError(
            "placement", "a fold's body holds nothing random", "apply `dropout` to the elements before the fold"
        )
    steps = [
        broadcast_to_domain(body_frame, to_tensor(body_frame.names[name], f"the state `{name}`"), states[0].row_domain)
        for name in names
    ]
    return steps, locations


def _widen_state(initial: Value, step: Value, state: ast.Parameter) -> Value:
    """Returns `initial` promoted and broadcast to the dtype and shape that it has after `step`."""
    try:
        shape = np.broadcast_shapes(initial.shape, step.shape)
    except ValueError:
        message = f"`{state.name.name}` starts as `{list(initial.shape)}`, but a step makes it `{list(step.shape)}`"
        raise ElaborationError("shape", message, "a step must keep its states' shapes", state.span) from None
    return b.broadcast(b.promote_dtypes([initial], step.dtype)[0], shape)


def _find_operands(
    steps: Sequence[Value], states: Sequence[Value], elements: list[Value], outer_values: list[Value]
) -> list[Value]:
    """Returns the operands of the fold: `elements`, and the values that `steps` capture from outside the body.

    Elementwise computations on the elements stay inside the body, where the commutativity proof can use them.
    """
    order = topological_sort(steps, {*states, *elements, *outer_values})
    state_dependent = find_dependents(order, set(states))
    captured = {x for x in outer_values if x.op != "const"}
    for value in order:
        is_elementwise = value.op in ("const", "spread") or (
            value.op_category in ("element", "row") and value.op != "phase"
        )
        if value in state_dependent and not is_elementwise and value not in states:
            message = "a fold's body cannot use its state as a key, or in anything that looks beyond one element"
            raise ElaborationError("placement", message)
        if not is_elementwise:
            captured.add(value)
    reached = [
        x
        for x in topological_sort(steps, {*captured, *elements})
        if x in captured and x.dtype != "domain" and x not in states
    ]
    return list(dict.fromkeys([*elements, *reached]))
