"""Emits degree bucketing: orders the segments of an index by size, and makes each segment's rows contiguous.

Segments of equal size form a dense array, so a block of them needs no padding and no mask.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mpcompile.backends.onnx import heuristics
from mpcompile.backends.onnx.arrays import emit_repeated_ids, emit_stable_argsort
from mpcompile.backends.onnx.constant_folding import emit_or_fold_if
from mpcompile.backends.onnx.graph_builder import OnnxGraphBuilder, make_tensor_type
from mpcompile.backends.onnx.reductions import emit_segment_counts

_MAX_EXACT_FLOAT32_INTEGER = 2**24


def emit_can_unpool(g: OnnxGraphBuilder, rows: str) -> str:
    """Returns a bool tensor that says whether `MaxUnpool` can scatter as many ids as the count `rows`.

    It is several times as fast as `ScatterElements`, but scatters only floats, and at least one.
    """
    return g.Equal(rows, g.Clip(rows, 1, _MAX_EXACT_FLOAT32_INTEGER))


def _emit_slot_owners(g: OnnxGraphBuilder, candidate_slots: str, row_ids_plus_one: str, has_few_rows: bool) -> str:
    """Returns for each slot the id plus one of any one row that has it in `candidate_slots`, or 0 if no row does."""

    def emit_unpool(g: OnnxGraphBuilder) -> list[str]:
        operands = (
            g.Unsqueeze(g.cast(x, dtype), [0, 1])
            for x, dtype in ((row_ids_plus_one, "float"), (candidate_slots, "int"))
        )
        return [g.cast(g.Reshape(g.MaxUnpool(*operands, kernel_shape=[1]), [-1]), "int32")]

    def emit_scatter(g: OnnxGraphBuilder) -> list[str]:
        return [
            g.ScatterElements(
                g.emit_full(g.Shape(candidate_slots), 0, "int32"), candidate_slots, row_ids_plus_one, reduction="max"
            )
        ]

    def emit_conditional(g: OnnxGraphBuilder) -> Sequence[str]:
        return emit_or_fold_if(
            g,
            emit_can_unpool(g, g.Shape(candidate_slots)),
            [make_tensor_type("int32", [None])],
            emit_unpool,
            emit_scatter,
        )

    return g.emit_cached(("winners", candidate_slots), emit_scatter if has_few_rows else emit_conditional)[0]


def _emit_grouping_round(g: OnnxGraphBuilder, keys: str, starts: str, stops: str, rounds: int) -> str:
    """Returns the row ids grouped by `keys`, where each key has the slots from its entry in `starts` to `stops`.

    One scatter assigns rows to slots. The rows that collide are grouped recursively into the renumbered free slots, and
    are sorted once `rounds` reaches 0.
    """
    first, zero = g.GatherElements(starts, keys), g.add_constant([0], "int32")
    if not rounds:
        return g.cast(emit_stable_argsort(g, first), "int32")
    ids, sizes = g.arange(g.Shape(keys), dtype="int32"), g.GatherElements(g.Sub(stops, starts), keys)
    candidate_slots = g.Add(first, g.Sub(ids, g.Mul(g.Div(ids, sizes), sizes)))  # `Mod` takes twice as long.
    row_ids_plus_one = g.Add(ids, g.add_constant(1, "int32"))
    slot_owners = _emit_slot_owners(
        g, candidate_slots, row_ids_plus_one, has_few_rows=rounds <= heuristics.UNCONDITIONAL_GROUPING_ROUNDS
    )
    collided_rows = g.Compress(ids, g.Not(g.Equal(row_ids_plus_one, g.GatherElements(slot_owners, candidate_slots))))
    is_free = g.cast(g.Equal(slot_owners, zero), "int32")
    free_slot_ranks = g.CumSum(is_free, 0)
    starts, stops = (g.GatherElements(g.Concat(zero, free_slot_ranks, axis=0), x) for x in (starts, stops))
    order = _emit_grouping_round(g, g.GatherElements(keys, collided_rows), starts, stops, rounds - 1)
    retried_rows = g.Concat(g.add_constant([-1], "int32"), g.GatherElements(collided_rows, order), axis=0)
    return g.Add(slot_owners, g.GatherElements(retried_rows, g.Mul(free_slot_ranks, is_free)))


def group_rows_by_key(g: OnnxGraphBuilder, keys: str, starts: str, counts: str, rounds: int) -> str:
    """Returns the int32 row ids, with the `counts[k]` rows of key k contiguous from `starts[k]`, in any order.

    This is several times as fast as a sort. Each row is scattered to one of its key's slots. About two in three keep
    theirs, and all do if `keys` is already sorted. The others are grouped recursively into the free slots.
    """
    return _emit_grouping_round(g, keys, g.cast(starts, "int32"), g.cast(g.Add(starts, counts), "int32"), rounds)


def invert_permutation(g: OnnxGraphBuilder, order: str, dtype: str = "int32") -> str:
    ids = g.arange(g.Shape(order), dtype=dtype)
    return g.ScatterElements(ids, order, ids)


class Block(NamedTuple):
    """A range of consecutive segments of equal size, as positions in the orders of `DegreeBuckets`."""

    segment_start: str
    segment_stop: str
    row_start: str
    row_stop: str
    segment_size: str
    shape: str
    """The number of segments, and their size."""


class BlockTable(NamedTuple):
    """The blocks of a `DegreeBuckets`: `table` has one row per block, with the fields of `Block`."""

    table: str
    regular_count: str
    """The number of blocks before those whose segments are too large for one block, or empty."""
    total_count: str

    def get_block(self, g: OnnxGraphBuilder, block_index: str) -> Block:
        return Block(*g.add_node("Split", [g.Gather(self.table, block_index), [1, 1, 1, 1, 1, 2]], len(Block._fields)))


class DegreeBuckets:
    """The segments of `index` in order of size, and its rows in the order of their segments.

    The builder deduplicates equal nodes, so all steps that group by one index share this computation.
    """

    def __init__(self, g: OnnxGraphBuilder, index: str, num_segments: str) -> None:
        self.g, counts = g, emit_segment_counts(g, index, num_segments)
        self._bucket_count = g.Add(g.ReduceMax(g.Concat(counts, [0], axis=0)), 1)
        buckets = g.Mod(g.Sub(counts, 1), self._bucket_count)
        self._histogram = emit_segment_counts(g, buckets, self._bucket_count)
        self.segment_order = group_rows_by_key(
            g, buckets, g.CumSum(self._histogram, 0, exclusive=1), self._histogram, heuristics.SEGMENT_GROUPING_ROUNDS
        )
        """The segment ids in ascending order of size, but with the empty segments last."""
        self.segment_ranks = invert_permutation(g, self.segment_order)
        starts = g.CumSum(g.GatherElements(counts, self.segment_order), 0, exclusive=1)
        self.row_order = group_rows_by_key(
            g, index, g.GatherElements(starts, self.segment_ranks), counts, heuristics.ROW_GROUPING_ROUNDS
        )

    def split_into_blocks(self, max_rows: int, max_segments: int, power: int = 1) -> BlockTable:
        """Splits the segments of each size evenly into blocks of at most `max_segments` segments and `max_rows` rows.

        A segment of size k counts as `k ** power` rows. An oversized segment gets a block to itself.
        """
        g = self.g
        buckets = g.find_nonzero(self._histogram)
        segment_counts, size = g.GatherElements(self._histogram, buckets), g.Mod(g.Add(buckets, 1), self._bucket_count)
        weight = g.Max(size if power == 1 else g.Pow(size, power), 1)
        block_counts = g.ceil_divide(segment_counts, g.Clip(g.Div(max_rows, weight), 1, max_segments))
        block_buckets = emit_repeated_ids(g, block_counts)
        index_in_bucket = g.Sub(
            g.arange(g.Shape(block_buckets)), g.GatherElements(g.CumSum(block_counts, 0, exclusive=1), block_buckets)
        )
        segment_counts, size, block_counts = (
            g.GatherElements(x, block_buckets) for x in (segment_counts, size, block_counts)
        )
        block_segments = g.Div(g.Add(segment_counts, index_in_bucket), block_counts)
        bounds = [
            g.CumSum(x, 0, exclusive=exclusive)
            for x in (block_segments, g.Mul(block_segments, size))
            for exclusive in (1, 0)
        ]
        table = g.Transpose(
            g.reshape(g.Concat(*bounds, size, block_segments, size, axis=0), g.concat_shape([[7], g.Shape(size)]))
        )
        regular_count = g.count_true(g.And(g.Greater(size, 0), g.LessOrEqual(size, max_rows)))
        return BlockTable(table, regular_count, g.Size(size))
