"""Ops that contain another computation: folds, scans and `grad`.

A body is a closed dataflow graph over block arguments (the op `slot`), which represent the op's arguments after its
index: first the states, then the operands. Block arguments are on the body domain (the op `lane`), except those for
operands that have no domain.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from mpcompile.ir import build as b
from mpcompile.ir.autodiff import build_gradients
from mpcompile.ir.domain import AUXILIARY_DOMAIN_TYPE
from mpcompile.ir.interpret import evaluate_values
from mpcompile.ir.interpreter_inputs import DomainValue, InterpreterInputs
from mpcompile.ir.ops.inputs import infer_leaf_type
from mpcompile.ir.ops.segment import iterate_segments
from mpcompile.ir.stages import CORE
from mpcompile.ir.traversal import substitute_values, topological_sort
from mpcompile.ir.value import Op, Type, Value, make, require

# lane(), standard name body_domain: the single-row domain of the values in a body.
CORE.register_op(Op("lane", lambda: AUXILIARY_DOMAIN_TYPE, lambda feed, y: DomainValue(1), category="structure"))
# slot([lane]; number, dtype, shape), standard name block_argument: a body's argument at position `number`.
CORE.register_op(
    Op(
        "slot",
        infer_leaf_type,
        lambda feed, y, *_: require(False, "a slot has a value only in its body"),
        category="leaf",
    )
)


def make_block_arguments(args: Sequence[Value]) -> list[Value]:
    """Returns the block arguments that represent `args` in a body."""
    return [
        make("slot", *([make("lane")] if x.domain else []), number=i, dtype=x.dtype, shape=x.shape)
        for i, x in enumerate(args)
    ]


def inline_body(body: Sequence[Value], args: Sequence[Value], domain: Value) -> list[Value]:
    """Returns `body` applied to every row of `domain`, with `args` substituted for its block arguments."""
    return substitute_values(body, {make("lane"): domain, **dict(zip(make_block_arguments(args), args, strict=True))})


def _check_body(steps: Sequence[Value], index: Value, args: Sequence[Value], state_domain: Value) -> None:
    """Raises an IRError unless `steps` is a valid body over `index`, whose `args` start with its states.

    The initial states must be on `state_domain`.
    """
    require(index.type.target, "a body runs over the segments of an index")
    block_arguments = make_block_arguments(args)
    require(all(x.domain is state_domain for x in args[: len(steps)]), "initial states are on the wrong domain")
    require(
        all(x.domain in (None, index.row_domain) for x in args[len(steps) :]),
        "operands must be on the domain of the index",
    )
    require([x.type for x in steps] == [x.type for x in block_arguments[: len(steps)]], "a step keeps its state's type")
    for x in topological_sort(steps):
        is_allowed = x in block_arguments or x.op in ("lane", "const", "spread") or x.op_category in ("element", "row")
        require(is_allowed, f"a body cannot hold `{x.op}`")


def _evaluate_step(
    feed: InterpreterInputs, y: Value, steps: Sequence[Value], states: list[Any], operands: Sequence[Any], row: int
) -> Any:
    """Returns the states after evaluating the body `steps` of `y` on `states` and one `row` of `operands`."""
    block_arguments = make_block_arguments(y.args[1:])
    operands = [
        x[row : row + 1] if slot.domain else x for slot, x in zip(block_arguments[len(steps) :], operands, strict=True)
    ]
    return evaluate_values(steps, feed, dict(zip(block_arguments, [*states, *operands], strict=True)))


def _infer_fold_type(index: Value, *args: Value, steps: tuple[Value, ...], state: int) -> Type:
    _check_body(steps, index, args, index.target)
    require(0 <= state < len(steps), "no such state")
    return args[state].type


def _evaluate_fold(feed: InterpreterInputs, y: Value, index: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
    steps = y.attrs["steps"]
    out = np.array(arrays[y.attrs["state"]])
    for target, rows in iterate_segments(index, len(out)):
        states = [x[target : target + 1] for x in arrays[: len(steps)]]
        for row in rows:
            states = _evaluate_step(feed, y, steps, states, arrays[len(steps) :], row)
        out[target] = states[y.attrs["state"]][0]
    return out


def _pack_states(states: Sequence[Value]) -> Value:
    """Returns one float vector that encodes all `states` exactly."""
    return b.concat([b.encode_as_floats(x) for x in states])


def _unpack_states(packed: Value, like: Sequence[Value]) -> list[Value]:
    """Returns the states that `packed` encodes, with the dtypes and shapes of `like`."""
    spans = pairwise([0, *accumulate(b.encode_as_floats(x).row_numel for x in like)])
    return [b.decode_from_floats(b.narrow(packed, 0, *span), x) for span, x in zip(spans, like, strict=True)]


def _make_position(index: Value) -> Value:
    """Returns the position of each row within its segment of `index`."""
    return make("position", index, function="fold")


def _decompose_fold(y: Value, index: Value, *args: Value) -> Value:
    """Returns the fold `y` as a scan over its packed states, followed by the step of each segment's last row."""
    steps = y.attrs["steps"]
    initial_states, operands = args[: len(steps)], args[len(steps) :]
    start = b.gather(_pack_states(initial_states), index)
    packed, *rest = make_block_arguments([start, *operands])
    step = _pack_states(inline_body(steps, [*_unpack_states(packed, steps), *rest], make("lane")))
    before = make("scan", index, start, *operands, step=step, reverse=False)
    after = inline_body(steps, [*_unpack_states(before, steps), *operands], index.row_domain)[y.attrs["state"]]
    is_last = b.equal(_make_position(index) + 1, b.gather(b.count(index), index))
    return b.fill_empty_segments(
        b.cast(b.reduce(b.select(is_last, after, 0), index), y.dtype), index, initial_states[y.attrs["state"]]
    )


# fold(index, *initial_states, *operands; steps, state): the final value, for each segment, of the state numbered
# `state`. The initial states are on the target of `index`.
CORE.register_op(
    Op("fold", _infer_fold_type, _evaluate_fold, decomposition=_decompose_fold, category="set", is_order_dependent=True)
)


def _infer_scan_type(index: Value, start: Value, *operands: Value, step: Value, reverse: bool) -> Type:
    _check_body([step], index, [start, *operands], index.row_domain)
    return start.type


def _evaluate_scan(
    feed: InterpreterInputs, y: Value, index: np.ndarray, start: np.ndarray, *operands: np.ndarray
) -> np.ndarray:
    out = np.array(start)
    for _, rows in iterate_segments(index, index.max(initial=-1) + 1):
        rows = rows[::-1] if y.attrs["reverse"] else rows
        for row, next_row in pairwise(rows):
            out[next_row] = _evaluate_step(feed, y, [y.attrs["step"]], [out[row : row + 1]], operands, row)[0][0]
    return out


def _differentiate_scan(context: Any, g: Value, y: Value, i: int) -> Value:
    """Returns the cotangent of argument `i` of the scan `y`, for the cotangent `g` of its result.

    The cotangent of the state after each row is itself a scan, in the opposite direction.
    """
    index, _, *operands = y.args
    step, reverse = y.attrs["step"], y.attrs["reverse"]
    forward_values = [y, *operands]
    next_cotangent, row_cotangent, *forward_arguments = make_block_arguments([g, g, *forward_values])
    step_gradients = build_gradients(
        inline_body([step], forward_arguments, make("lane")), [next_cotangent], forward_arguments, context.nan_safe
    )
    backward_step = row_cotangent + step_gradients[0]
    state_cotangents = make(
        "scan", index, b.full(g.type, 0), g, *forward_values, step=backward_step, reverse=not reverse
    )
    [cotangent] = inline_body(
        [backward_step if i == 1 else step_gradients[i - 1]], [state_cotangents, g, *forward_values], index.row_domain
    )
    if i > 1:
        return cotangent
    return b.select(b.equal(_make_position(index), b.gather(b.count(index), index) - 1 if reverse else 0), cotangent, 0)


# scan(index, start, *operands; step, reverse): an exclusive segmented scan, which gives the state before each row. A
# segment's initial state is `start` at its first row.
CORE.register_op(
    Op("scan", _infer_scan_type, _evaluate_scan, _differentiate_scan, category="set", is_order_dependent=True)
)


def _infer_grad_type(y: Value, x: Value) -> Type:
    require(y.dtype == x.dtype == "float" and x.domain, "`grad` is of floats, by a value with a domain")
    return x.type


def _decompose_grad(_: Value, y: Value, x: Value) -> Value:
    nan_safe = any(value.op == "where" for value in topological_sort([y], {x}))
    # Decomposing the operands of a derived edge set would put the result on a different domain than `x`.
    return build_gradients([y], [b.full(y.type, 1)], [x], nan_safe, frozen=[x.row_domain])[0]


def _infer_variable_type(x: Value, *, number: int) -> Type:
    require(x.dtype == "float" and x.domain, "a `variable` is a float value with a domain")
    return x.type


# variable(x; number): equals x, but is interned separately from x and from variables with another number.
CORE.register_op(
    Op("variable", _infer_variable_type, lambda feed, y, x: x, lambda context, g, y, i: g, category="element")
)

# grad(y, x): the gradient of the sum of y with respect to x. In a program, x is a `variable`: see `mark_variables`.
CORE.register_op(Op("grad", _infer_grad_type, None, decomposition=_decompose_grad, category="set"))
