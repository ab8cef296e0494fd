"""ONNX emitters for the array primitives."""

import math
from functools import partial

from onnx import helper

from mpcompile.backends.onnx import heuristics
from mpcompile.backends.onnx.bounds_checks import emit_range_check
from mpcompile.backends.onnx.graph_builder import ChunkAccumulator, OnnxEmitter, OnnxGraphBuilder, make_tensor_type
from mpcompile.backends.onnx.pointwise import emit_identity
from mpcompile.backends.onnx.reductions import emit_segment_counts
from mpcompile.ir import Value, make
from mpcompile.ir.ops.control_flow import make_block_arguments
from mpcompile.ir.tolerances import DISTANCE_EPSILONS, FLOAT32_EPSILON, POINT_EPSILONS


def emit_stable_argsort(g: OnnxGraphBuilder, keys: str) -> str:
    """Returns the stable argsort of `keys` along the rows. `TopK` puts the lower of two tied indices first."""
    return g.add_node("TopK", [keys, g.emit_length(keys)], 2, axis=0, largest=0)[1]


def _emit_argsort(g: OnnxGraphBuilder, y: Value, keys: str) -> str:
    """Returns the permutation that sorts the rows of `keys`, lexicographically if they have several columns."""
    if not y.args[0].shape:
        return emit_stable_argsort(g, keys)
    order = g.arange(g.tensors[y.row_domain])
    for column in reversed(range(y.args[0].row_numel)):
        order = g.Gather(order, emit_stable_argsort(g, g.Gather(g.Gather(keys, column, axis=1), order)))
    return order


def _emit_sort_segments(g: OnnxGraphBuilder, y: Value, x: str, index: str) -> str:
    """Returns `x` grouped by the segments of `index`, with each feature ascending and NaN last within its segment."""
    rows = emit_stable_argsort(g, g.Where(g.IsNaN(x), math.inf, x))
    values = g.GatherElements(x, rows)
    return g.GatherElements(
        values, emit_stable_argsort(g, g.Add(g.Mul(g.Gather(index, rows), 2), g.cast(g.IsNaN(values), "int")))
    )


def emit_exact_total(g: OnnxGraphBuilder, counts: str) -> str:
    """Returns the sum of `counts`, with shape `[1]`. Providers compute an int `ReduceSum` inexactly, through floats."""
    return g.Gather(g.CumSum(g.Concat([0], counts, axis=0), 0), [-1])


def emit_repeated_ids(g: OnnxGraphBuilder, counts: str) -> str:
    """Returns each row id i repeated `counts[i]` times.

    The id at a position is the number of rows whose repetitions end at or before it.
    """
    size = emit_exact_total(g, counts)
    return g.Slice(g.CumSum(emit_segment_counts(g, g.CumSum(counts, 0), g.Add(size, 1)), 0), [0], size)


def emit_relaxation_round(g: OnnxGraphBuilder, hops: str, tails: str, heads: str) -> str:
    """Returns the hop counts `hops` after one Bellman-Ford round over the links from `tails` to `heads`."""
    return g.ScatterElements(hops, heads, g.GatherElements(g.Add(hops, 1), tails), reduction="min")


def _emit_relax(g: OnnxGraphBuilder, y: Value, hops: str, tails: str, heads: str) -> str:
    """Emits a `Loop` of Bellman-Ford rounds that stops once `hops` no longer changes, and returns the hop counts."""

    def emit_body(g: OnnxGraphBuilder, iteration: str, previous: str) -> list[str]:
        updated = emit_relaxation_round(g, previous, tails, heads)
        return [g.Greater(g.count_true(g.Less(updated, previous)), 0), updated]

    return g.emit_loop(y.attrs["rounds"], [(hops, make_tensor_type("int", [None]))], emit_body)[0]


def _emit_unroll(g: OnnxGraphBuilder, y: Value, widths: str, start: str, *operands: str) -> str:
    """Emits the recurrence `y` over packed segments as two nested loops, and returns the state before each row.

    Round t has `widths[t]` rows. The inner loop runs at most `MAX_SEQUENCE_LENGTH` rounds.
    """
    offsets, state_type = g.CumSum(widths, 0, exclusive=1), make_tensor_type(y.dtype, [None, *y.shape])
    list_type = helper.make_sequence_type_proto(state_type)
    rounds = g.count_true(g.Greater(g.Slice(widths, [1], g.emit_length(widths)), 0))

    def emit_step(completed_rounds: str, g: OnnxGraphBuilder, iteration: str, state: str, states: str) -> list[str]:
        iteration = g.Unsqueeze(g.Add(completed_rounds, iteration), [0])
        begin, size = g.Gather(offsets, iteration), g.Gather(widths, g.Add(iteration, 1))
        state_slot, *others = make_block_arguments(y.args[1:])
        g.tensors = {make("lane"): size, state_slot: g.Slice(state, [0], size)}
        for slot, x in zip(others, operands, strict=True):
            g.tensors[slot] = g.Slice(x, begin, g.Add(begin, size)) if slot.domain else x
        [state] = g.emit_values([y.attrs["step"]])
        return ["", state, g.SequenceInsert(states, state)]

    def emit_chunk(g: OnnxGraphBuilder, iteration: str, state: str, states: str) -> list[str]:
        completed_rounds, empty = (
            g.Mul(iteration, heuristics.MAX_SEQUENCE_LENGTH),
            g.SequenceConstruct(g.Slice(state, [0], [0])),
        )
        carried = [(state, state_type), (empty, list_type)]
        state, chunk_states = g.emit_loop(
            g.Min(g.Sub(rounds, completed_rounds), heuristics.MAX_SEQUENCE_LENGTH),
            carried,
            partial(emit_step, completed_rounds),
        )
        return ["", state, g.SequenceInsert(states, g.ConcatFromSequence(chunk_states, axis=0))]

    first = g.Slice(start, [0], g.ReduceSum(g.Slice(widths, [0], [1])))
    states = [(first, state_type), (g.SequenceConstruct(first), list_type)]
    return g.ConcatFromSequence(
        g.emit_loop(g.ceil_divide(rounds, heuristics.MAX_SEQUENCE_LENGTH), states, emit_chunk)[1], axis=0
    )


def _emit_nearest_in_block(g: OnnxGraphBuilder, k: int, rows: str, x: str, scale: str, starts: str, stops: str) -> str:
    """Returns the `[2, E]` edges into the consecutive points `rows` from their `k` nearest neighbours, with ties."""
    others = g.arange(g.Gather(stops, g.Gather(rows, [-1])), g.Gather(starts, g.Gather(rows, [0])))
    column = g.Unsqueeze(rows, [1])
    offsets = g.Sub(g.Gather(x, column), g.Gather(x, others))
    squared_distances = g.ReduceSum(g.Mul(offsets, offsets), [2], keepdims=0)
    is_candidate = g.And(g.GreaterOrEqual(others, g.Gather(starts, column)), g.Less(others, g.Gather(stops, column)))
    is_candidate = g.And(is_candidate, g.Not(g.Or(g.Equal(others, column), g.IsNaN(squared_distances))))
    lowest = g.add_node(
        "TopK", [g.Where(is_candidate, squared_distances, math.inf), g.Min(g.emit_length(others), [k])], 2, largest=0
    )[0]
    margins = g.Mul(g.Gather(scale, column), 2 * POINT_EPSILONS * FLOAT32_EPSILON)
    limit = g.Add(g.Mul(g.Sqrt(g.Gather(lowest, [-1], axis=1)), 1 + DISTANCE_EPSILONS * FLOAT32_EPSILON), margins)
    pairs = g.NonZero(g.And(is_candidate, g.LessOrEqual(squared_distances, g.Mul(limit, limit))))
    return g.Concat(g.Gather(others, g.Gather(pairs, [1])), g.Gather(rows, g.Gather(pairs, [0])), axis=0)


def _emit_nearest(g: OnnxGraphBuilder, y: Value, x: str, scale: str, starts: str, stops: str) -> str:
    """Returns the `[2, E]` edges of the k-nearest-neighbour graph of the points `x`, computed in blocks of rows."""
    if y.attrs["k"] < 1:
        return g.add_constant([[], []], "int")
    size, largest = g.emit_length(x), g.ReduceMax(g.Concat(g.Sub(stops, starts), [1], axis=0))
    block = g.Min(
        g.Add(g.Div(heuristics.MAX_KNN_BLOCK_ELEMENTS // max(y.args[0].row_numel, 1), largest), 1),
        heuristics.MAX_KNN_BLOCK_ROWS,
    )

    def emit_body(g: OnnxGraphBuilder, iteration: str) -> list[str]:
        begin = g.Mul(iteration, block)
        return [
            _emit_nearest_in_block(
                g, y.attrs["k"], g.arange(g.Min(g.Add(begin, block), size), begin), x, scale, starts, stops
            )
        ]

    return (
        ChunkAccumulator(g, [("int", [2, 0])], 1)
        .append_chunks(g.to_scalar(g.ceil_divide(size, block)), emit_body)
        .concat_chunks()[0]
    )


EMITTERS: dict[str, OnnxEmitter] = {
    "subset": lambda g, y, mask: g.Shape(g.NonZero(mask), start=1),
    "chosen": lambda g, y, _, mask: g.find_nonzero(mask),
    "repeat": lambda g, y, counts: emit_exact_total(g, counts),
    "owner": lambda g, y, _, counts: emit_repeated_ids(g, counts),
    "union": lambda g, y, first, second: g.Add(first, second),
    "join": lambda g, y, _, *parts: g.Concat(*parts, axis=0),
    "index": emit_identity,
    "prefix": lambda g, y, x: g.CumSum(x, 0, exclusive=1),
    "argsort": _emit_argsort,
    "sort_sets": _emit_sort_segments,
    "relax": _emit_relax,
    "unroll": _emit_unroll,
    "nearest": _emit_nearest,
    "require_zero": lambda g, y, x: g.to_scalar(
        emit_range_check(g, g.Unsqueeze(x, [0]), g.add_constant(1), y.attrs["message"])
    ),
    "edge_list": lambda g, y, *ends: g.Concat(*(g.Unsqueeze(x, [0]) for x in ends), axis=0),
    "listed": lambda g, y, listing: g.Shape(listing, start=1),
    "end": lambda g, y, _, listing, target: g.Gather(listing, y.attrs["side"]),
}
