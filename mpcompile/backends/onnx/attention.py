"""Emits attention within each graph of a batch as matrix products."""

import math

from mpcompile.backends.onnx import heuristics
from mpcompile.backends.onnx.arrays import emit_stable_argsort
from mpcompile.backends.onnx.degree_bucketing import DegreeBuckets, invert_permutation
from mpcompile.backends.onnx.graph_builder import ChunkAccumulator, OnnxGraphBuilder
from mpcompile.backends.onnx.reductions import FLOAT32_LOWEST, emit_segment_counts
from mpcompile.ir import Value


def _gather_by_head(g: OnnxGraphBuilder, x: str, nodes: str, perm: tuple[int, ...] = (0, 2, 1, 3)) -> str:
    """Returns `x[nodes]` transposed by `perm`, by default to `[graphs, heads, nodes, width]`."""
    return g.Transpose(g.Gather(x, nodes), perm=perm)


def _append_zero_row(g: OnnxGraphBuilder, x: str) -> str:
    return g.Pad(x, [0, 0, 0, 1, 0, 0])


def _apply_softmax_weights(g: OnnxGraphBuilder, scores: str, values: str) -> str:
    """Returns `softmax(scores) @ values`, with shape `[graphs, queries, heads, width]`."""
    return g.Transpose(g.MatMul(g.Softmax(scores, axis=-1), values), perm=[0, 2, 1, 3])


def emit_padded_attention(g: OnnxGraphBuilder, y: Value, q: str, k: str, v: str, batch: str) -> str:
    """Returns the attention `y`, computed without loops by padding every graph to one node more than the largest.

    A padding node has the value 0, and gets weight only if no real node can.
    """
    size, counts = g.tensors[y.row_domain], emit_segment_counts(g, batch, g.tensors[y.args[3].target])
    padded_size = g.Add(g.ReduceMax(g.Concat(counts, [0], axis=0)), 1)
    starts, order = g.CumSum(counts, 0, exclusive=1), emit_stable_argsort(g, batch)
    is_real = g.Less(g.arange(padded_size), g.Unsqueeze(counts, [1]))
    positions = g.Where(is_real, g.Add(g.arange(padded_size), g.Unsqueeze(starts, [1])), size)
    nodes = g.Gather(g.Concat(order, size, axis=0), positions)
    q, k, v = (_append_zero_row(g, x) for x in (q, k, v))
    scores = g.MatMul(_gather_by_head(g, q, nodes), _gather_by_head(g, k, nodes, (0, 2, 3, 1)))
    out = _apply_softmax_weights(
        g, g.Where(g.Unsqueeze(is_real, [1, 2]), scores, FLOAT32_LOWEST), _gather_by_head(g, v, nodes)
    )
    rows = g.Add(g.Mul(batch, padded_size), g.Sub(invert_permutation(g, order, "int"), g.GatherElements(starts, batch)))
    return g.Gather(g.Reshape(out, [-1, *y.shape]), rows)


def emit_blocked_attention(
    block_elements: int, outer: OnnxGraphBuilder, y: Value, q: str, k: str, v: str, batch: str
) -> str:
    """Returns the attention `y`, computed in blocks of about `block_elements` scores.

    Graphs of equal size share a block, and the queries of a large graph are split over several.
    """
    buckets, max_scores = (
        DegreeBuckets(outer, batch, outer.tensors[y.args[3].target]),
        max(block_elements // y.shape[0], 1),
    )
    blocks = buckets.split_into_blocks(max_scores, max_scores, power=2)

    def emit_graph_block(g: OnnxGraphBuilder, iteration: str, sequence: str) -> list[str]:
        block = blocks.get_block(g, iteration)
        nodes = g.reshape(g.Slice(buckets.row_order, block.row_start, block.row_stop), block.shape)
        keys, values = (
            _gather_by_head(g, k, nodes, (0, 2, 3, 1)),
            g.Pad(_gather_by_head(g, v, nodes), [0, 0, 0, 0, 0, 0, 1, 0]),
        )
        step = g.Max(
            g.Div(max_scores, g.Max(block.segment_size, 1)),
            min(heuristics.MIN_ATTENTION_BLOCK_QUERIES, math.isqrt(max_scores)),
        )

        def emit_query_block(g: OnnxGraphBuilder, iteration: str, sequence: str) -> list[str]:
            begin = g.Mul(iteration, step)
            scores = g.MatMul(_gather_by_head(g, q, g.Slice(nodes, begin, g.Add(begin, step), [1])), keys)
            out = _apply_softmax_weights(g, g.Pad(scores, [0, 0, 0, 0, 0, 0, 0, 1], FLOAT32_LOWEST), values)
            return ["", g.SequenceInsert(sequence, g.Reshape(out, [-1, *y.shape]))]

        return [
            "",
            *g.emit_loop(
                g.to_scalar(g.ceil_divide(block.segment_size, step)), [(sequence, chunks.types[0])], emit_query_block
            ),
        ]

    chunks = ChunkAccumulator(outer, [("float", [0, *y.shape])], 0)
    nonempty_blocks = outer.count_true(outer.Greater(outer.Gather(blocks.table, 4, axis=1), 0))
    chunks.sequences = outer.emit_loop(nonempty_blocks, [(chunks.sequences[0], chunks.types[0])], emit_graph_block)
    return outer.Gather(chunks.concat_chunks()[0], invert_permutation(outer, buckets.row_order))
