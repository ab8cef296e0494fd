"""Emits the ONNX loops that run the scheduled steps in cache-sized blocks."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from mpcompile.backends.onnx import heuristics
from mpcompile.backends.onnx.block_codegen import BlockEmitter, is_outer_product_sum
from mpcompile.backends.onnx.block_scheduler import BlockedStep
from mpcompile.backends.onnx.degree_bucketing import Block, DegreeBuckets
from mpcompile.backends.onnx.graph_builder import ChunkAccumulator, OnnxGraphBuilder, make_tensor_type
from mpcompile.backends.onnx.reductions import REDUCTIONS, finalize_reduction
from mpcompile.ir import Value
from mpcompile.ir.ops.reducers import get_identity
from mpcompile.ir.traversal import PredicateSet, topological_sort
from mpcompile.scheduling.loop_ir import get_reduction_type

_COMBINE_OPERATORS = {"sum": "Add", "prod": "Mul", "max": "Max", "min": "Min"}


def _choose_rows_per_block(step: BlockedStep, domain: Value, block_elements: int, skipped: Sequence[Value] = ()) -> int:
    """Returns the number of rows of `domain` in a block of `step`, ignoring the values in `skipped`.

    The widest value gets about `block_elements` elements. Weights are repacked in each block, so large weights get
    larger blocks.
    """
    values = [x for x in step.body if x.domain is domain and x not in skipped]
    widths, weights = (
        [x.row_numel for x in values],
        [arg.row_numel for x in values for arg in x.args[1:] if not arg.domain],
    )
    for_weights = heuristics.BLOCK_ELEMENTS_PER_WEIGHT * max(weights, default=0)
    block_elements = min(max(block_elements, for_weights), heuristics.MAX_BLOCK_GROWTH * block_elements)
    return max(block_elements // max(heuristics.MIN_ESTIMATED_WIDTH, *widths, 0), 1)


def _group_reductions_by_round(step: BlockedStep) -> list[list[Value]]:
    """Returns the reductions of `step` in rounds, each of which needs only the results of earlier rounds."""
    round_of: dict[Value, int] = defaultdict(int)
    rounds: dict[int, list[Value]] = defaultdict(list)
    for x in topological_sort(step.results, PredicateSet(lambda x: x not in step.body)):
        if x in step.body:
            round_of[x] = max(round_of[arg] for arg in x.args) + (x.op in REDUCTIONS)
            rounds[round_of[x]] += [x] * (x.op in REDUCTIONS)
    return [rounds[i] for i in sorted(rounds) if rounds[i]]


class _ReductionLoop:
    """Emits a reduction step as loops over blocks of segments of equal size."""

    def __init__(self, g: OnnxGraphBuilder, step: BlockedStep, index: Value, block_elements: int) -> None:
        self.g, self.step, self.index = g, step, index
        self.rounds = _group_reductions_by_round(step)
        reductions = [y for group in self.rounds for y in group]
        outer_products = [y.args[0] for y in reductions if is_outer_product_sum(y, step)]
        # Sums and broadcasts are fastest with the row axis K first. Extrema and matmuls need the segment axis B first.
        reduction_types = {get_reduction_type(y) for y in reductions if y.row_numel > heuristics.MAX_PLAIN_REDUCE_WIDTH}
        self.row_axes = "BK" if outer_products or (reduction_types and "sum" not in reduction_types) else "KB"
        self.max_block_rows = _choose_rows_per_block(step, index.row_domain, block_elements, outer_products)
        g.name_scope = "grouping"
        self.buckets = DegreeBuckets(g, g.tensors[index], g.tensors[index.target])
        self.blocks = self.buckets.split_into_blocks(
            self.max_block_rows, _choose_rows_per_block(step, index.target, block_elements)
        )

    def _make_block_emitter(self, g: OnnxGraphBuilder, block: Block) -> BlockEmitter:
        g.row_axes, g.axis_sizes = (
            self.row_axes,
            {"B": g.Sub(block.segment_stop, block.segment_start), "K": block.segment_size},
        )
        return BlockEmitter(g, self.step, self.g.tensors, partial(self._load_block, g, block))

    def _load_block(self, g: OnnxGraphBuilder, block: Block, x: Value) -> str:
        """Returns the slice of the materialised value `x` that belongs to `block`.

        Per-row scalars are permuted once, outside the loop. Feature rows are gathered from their original positions.
        """
        tensor, buckets = self.g.tensors[x], self.buckets
        if x.domain is self.index.target:
            segment_ids = g.Unsqueeze(buckets.segment_order, [self.row_axes.index("K")])
            return g.Gather(
                tensor, g.Slice(segment_ids, block.segment_start, block.segment_stop, [self.row_axes.index("B")])
            )
        if all(y.op == "gather" and y.args[0] is not x for y in self.step.body if x in y.args):
            tensor = g.cast(tensor, "int32")
        column = buckets.row_order if x.row_numel != 1 else g.GatherElements(g.Reshape(tensor, [-1]), buckets.row_order)
        part = g.Reshape(g.Slice(column, block.row_start, block.row_stop), block.shape)
        part = g.Transpose(part, perm=[1, 0]) if self.row_axes == "KB" else part
        if x.row_numel != 1:
            return g.Gather(tensor, part)
        return g.Reshape(part, [0, 0, *x.shape]) if x.shape else part

    def _emit_regular_block(self, g: OnnxGraphBuilder, iteration: str) -> list[str]:
        """Returns the step's results for a block whose segments are not empty and fit in it."""
        emitter = self._make_block_emitter(g, self.blocks.get_block(g, iteration))
        emitter.has_no_empty_segments = True
        return emitter.emit_values(self.step.results)

    def _emit_chunked_block(self, g: OnnxGraphBuilder, iteration: str) -> list[str]:
        """Returns the step's results for a block of oversized or empty segments.

        An oversized segment is read chunk by chunk in each round of reductions. An empty segment has no chunks.
        """
        block = self.blocks.get_block(g, g.Add(iteration, self.blocks.regular_count))
        emitter, chunk_count = (
            self._make_block_emitter(g, block),
            g.to_scalar(g.ceil_divide(block.segment_size, self.max_block_rows)),
        )
        for group in self.rounds:
            g.varying_axes.update(dict.fromkeys(group, "B"))
            starts = [
                g.emit_full(g.emit_shape(y), get_identity(get_reduction_type(y), y.dtype), y.dtype) for y in group
            ]
            types = [make_tensor_type(y.dtype, [None, None, *y.shape]) for y in group]
            totals = g.emit_loop(
                chunk_count, list(zip(starts, types, strict=True)), partial(self._emit_chunk, emitter, block, group)
            )
            emitter.tensors.update({y: finalize_reduction(g, y, total) for y, total in zip(group, totals, strict=True)})
        return emitter.emit_values(self.step.results)

    def _emit_chunk(
        self,
        parent: BlockEmitter,
        block: Block,
        group: Sequence[Value],
        g: OnnxGraphBuilder,
        iteration: str,
        *totals: str,
    ) -> list[str]:
        """Emits the loop body that adds one chunk of `block` to the accumulators `totals` of the reductions `group`."""
        begin = g.Add(block.row_start, g.Mul(iteration, self.max_block_rows))
        end = g.Min(g.Add(begin, self.max_block_rows), block.row_stop)
        size = g.Sub(end, begin)
        emitter = self._make_block_emitter(
            g, Block(block.segment_start, block.segment_stop, begin, end, size, g.concat_shape([[1], size]))
        )
        emitter.tensors, g.varying_axes = dict(parent.tensors), dict(parent.g.varying_axes)
        steps = zip(group, totals, strict=True)
        return [
            "",
            *(
                g.add_node(_COMBINE_OPERATORS[get_reduction_type(y)], [total, emitter.emit_reduction(y)])[0]
                for y, total in steps
            ),
        ]

    def emit_loops(self) -> list[str]:
        """Emits the loops over all blocks, and returns the step's results in the original order of the segments."""
        g, results = self.g, self.step.results
        g.set_name_scope(self.rounds[-1][0])
        leading = [int(axis == "K") for axis in self.row_axes]
        chunks = ChunkAccumulator(g, [(y.dtype, [*leading, *y.shape]) for y in results], self.row_axes.index("B"))
        chunks.append_chunks(self.blocks.regular_count, self._emit_regular_block)
        chunks.append_chunks(g.Sub(self.blocks.total_count, self.blocks.regular_count), self._emit_chunked_block)
        return [
            g.Gather(g.Squeeze(x, [self.row_axes.index("K")]), self.buckets.segment_ranks)
            for x in chunks.concat_chunks()
        ]


def _emit_map_loop(outer: OnnxGraphBuilder, step: BlockedStep, block_elements: int) -> list[str]:
    """Emits the map step `step` as a loop over blocks of consecutive rows, and returns its results."""
    domain = step.results[0].row_domain
    size, max_rows = outer.tensors[domain], _choose_rows_per_block(step, domain, block_elements)

    def emit_body(g: OnnxGraphBuilder, iteration: str) -> list[str]:
        begin = g.Mul(iteration, [max_rows])
        end = g.Min(g.Add(begin, max_rows), size)
        g.axis_sizes = {"N": g.Sub(end, begin)}
        return BlockEmitter(g, step, outer.tensors, lambda x: g.Slice(outer.tensors[x], begin, end)).emit_values(
            step.results
        )

    outer.set_name_scope(step.results[0])
    chunks = ChunkAccumulator(outer, [(y.dtype, [0, *y.shape]) for y in step.results], 0)
    return chunks.append_chunks(outer.to_scalar(outer.ceil_divide(size, max_rows)), emit_body).concat_chunks()


def emit_in_blocks(
    g: OnnxGraphBuilder, roots: Sequence[Value], steps: Sequence[BlockedStep], block_elements: int
) -> list[str]:
    """Emits `steps` and then `roots`, and returns the tensors of `roots`.

    `block_elements` is the element count of a block's widest value.
    """
    topo_index = {x: i for i, x in enumerate(topological_sort(roots))}
    for step in steps:
        g.emit_values(sorted(step.inputs, key=lambda x: topo_index.get(x, -1)))
        results = (
            _ReductionLoop(g, step, step.index, block_elements).emit_loops()
            if step.index
            else _emit_map_loop(g, step, block_elements)
        )
        g.tensors.update(zip(step.results, results, strict=True))
    return g.emit_values(roots)
