"""Builds the loop accumulators of segment reductions, including online softmax, and the merges of their partial
results.
"""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir.ops.reducers import COMBINER_OPS, get_identity
from mpcompile.ir.ops.segment import make_shifted_exp
from mpcompile.ir.traversal import topological_sort
from mpcompile.scheduling.loop_ir import Accumulator, get_reduction_type
from mpcompile.transforms.algebra import flatten_product, multiply_factors, strip_reshape


def make_accumulator_state(result: Value, domain: Value, number: int) -> Value:
    """Returns the block argument `number` on `domain` that represents the running state of the reduction `result`."""
    return make("slot", domain, number=number, dtype=result.dtype, shape=result.shape)


def make_accumulation(state: Value, x: Value, materialized: Container[Value]) -> Value:
    """Returns `state + x`, as an `fma` if `x` is a float product that is not `materialized`.

    Only accumulation is fused with a product, so that all other values round identically in every kernel.
    """
    return make("fma", *x.args, state) if x.op == "mul" and x.dtype == "float" and x not in materialized else state + x


def _split_weight(result: Value, softmax_max: Value) -> tuple[Value, list[Value]] | None:
    """Returns the weight and the other factors if `result` sums `exp(score - softmax_max)` times factors, else None.

    The weight is returned in the shape that it has in the product.
    """
    if result.op != "reduce" or result.attrs["kind"] != "sum" or result.args[1] is not softmax_max.args[1]:
        return None
    weight = make_shifted_exp(*softmax_max.args)
    parts = flatten_product(result.args[0])
    weights = [f for f in parts if strip_reshape(f) is weight]
    return (weights[0], [f for f in parts if f is not weights[0]]) if len(weights) == 1 else None


def make_tie_count(extremum: Value) -> Value | None:
    """Returns the number of elements equal to `extremum`, or None if it is not a float segment `max` or `min`.

    The gradient of `extremum` is divided by this count.
    """
    if extremum.op != "reduce" or extremum.dtype != "float" or extremum.attrs["kind"] not in ("max", "min"):
        return None
    x, index = extremum.args
    return b.reduce(b.cast(b.equal(x, b.gather(extremum, index)), "float"), index)


def is_online_reduction(result: Value, primary: Value, materialized: Container[Value]) -> bool:
    """Returns whether `result` can be accumulated in the same loop as the reduction `primary`, which it depends on.

    Its running state is then corrected whenever that of `primary` changes.
    """
    split = _split_weight(result, primary) if primary.op == "peak" else None
    return result is make_tie_count(primary) or (
        split is not None and primary not in topological_sort(split[1], materialized)
    )


def _make_tie_count_step(state: Value, extremum: Value, running_extremum: Value) -> Value:
    """Returns the tie count after one row, from the count `state` and the `running_extremum` before that row."""
    x = extremum.args[0]
    is_new_extremum = x > running_extremum if extremum.attrs["kind"] == "max" else x < running_extremum
    return b.select(is_new_extremum, 1, b.select(b.equal(x, running_extremum), state + 1, state))


def _make_online_softmax_step(
    result: Value, state: Value, softmax_max: Value, running_max: Value, materialized: Container[Value]
) -> Value:
    """Returns the softmax-weighted sum `result` after one row, from `state` and `running_max` before that row.

    One `exp` serves both cases: it weights a score below the maximum, and rescales the sum for a score above it.
    """
    split = _split_weight(result, softmax_max)
    assert split is not None
    score = softmax_max.args[0]
    is_new_max = score > running_max
    decay = b.pointwise("exp", -b.pointwise("abs", score - running_max))
    weight = b.select(is_new_max, score - score + 1, b.select(b.equal(score, -math.inf), 0, decay))
    scale, weight = (b.reshape(x, split[0].shape) for x in (b.select(is_new_max, decay, 1), weight))
    return make_accumulation(state * scale, multiply_factors([weight, *split[1]]), materialized)


def build_accumulators(results: Sequence[Value], materialized: Container[Value]) -> list[Accumulator]:
    """Returns the accumulators of one loop that computes the reductions `results`.

    Online reductions come first, since they read the previous state of their primary reduction.
    """
    states = {y: make_accumulator_state(y, y.args[1].row_domain, i) for i, y in enumerate(results)}
    online, others = [], []
    for y, state in states.items():
        reduction_type, x = get_reduction_type(y), y.args[0]
        if primary := next((primary for primary in results if is_online_reduction(y, primary, materialized)), None):
            primary_state = states[primary]
            step = (
                _make_online_softmax_step(y, state, primary, primary_state, materialized)
                if primary.op == "peak"
                else _make_tie_count_step(state, primary, primary_state)
            )
            online.append(Accumulator(y, state, 0, step, state))
        else:
            step = (
                make_accumulation(state, x, materialized)
                if reduction_type == "sum"
                else b.pointwise(COMBINER_OPS[reduction_type], state, x)
            )
            final_value = b.select(b.equal(state, -math.inf), 0, state) if y.op == "peak" else state
            others.append(Accumulator(y, state, get_identity(reduction_type, y.dtype), step, final_value))
    return online + others


class PartialMerge(NamedTuple):
    """The rule that merges an accumulator's partial states, one per chunk of a segment, into the segment's state."""

    state: Value
    merged: Value
    """The placeholder for the merged state, which the `contribution` of later merges may read."""
    reduction_type: str
    contribution: Value
    """The operand that each chunk contributes to a reduction of `reduction_type`."""


def build_partial_merges(accumulators: Sequence[Accumulator], materialized: Container[Value]) -> list[PartialMerge]:
    """Returns the merge rule of each of `accumulators`, with primary reductions first.

    An online reduction's partial state is corrected from its chunk's primary state to the merged primary state.
    """
    merges: dict[Value, PartialMerge] = {}
    for a in reversed(accumulators):
        y, contribution = a.result, a.state
        if primary := next(
            (primary for primary in reversed(merges) if is_online_reduction(y, primary, materialized)), None
        ):
            partial_state, merged_state = merges[primary].state, merges[primary].merged
            if split := _split_weight(y, primary) if primary.op == "peak" else None:
                scale = b.select(
                    b.equal(partial_state, merged_state), 1, b.pointwise("exp", partial_state - merged_state)
                )
                contribution = a.state * b.reshape(scale, split[0].shape)
            else:
                contribution = b.select(b.equal(partial_state, merged_state), a.state, 0)
        merged = make_accumulator_state(y, a.state.row_domain, len(accumulators) + len(merges))
        merges[y] = PartialMerge(a.state, merged, get_reduction_type(y), contribution)
    return list(merges.values())
