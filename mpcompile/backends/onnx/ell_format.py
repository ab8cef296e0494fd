"""Builds the ELL table, a padded table of each segment's rows, for graphs whose edge values fit in cache.

The table has one column per segment, and its depth is somewhat above the mean segment size. A larger segment first
reduces *bundles* of `depth` rows, whose results replace those rows in its column. Only a segment of more than `depth **
2` rows has no room for all its bundles, and scatters the overflow into its first bundle.
"""

from typing import NamedTuple

from mpcompile.backends.onnx import heuristics
from mpcompile.backends.onnx.arrays import emit_repeated_ids
from mpcompile.backends.onnx.constant_folding import emit_or_fold_if
from mpcompile.backends.onnx.degree_bucketing import emit_can_unpool, group_rows_by_key
from mpcompile.backends.onnx.graph_builder import OnnxGraphBuilder, make_tensor_type
from mpcompile.backends.onnx.reductions import emit_segment_counts, gather_scalars
from mpcompile.ir import Value
from mpcompile.lowering.arrays import ids


class EllTable(NamedTuple):
    """The tensors of an ELL table."""

    columns: str
    """`[depth, segments]`: positions in the concatenation of one padding row, the bundle results and the rows."""
    bundles: str
    """`[depth, bundles]`: the row ids of each bundle."""
    overflow_bundles: str
    """The bundles that have no cell in their segment's column."""
    overflow_targets: str
    """For each overflow bundle, the first bundle of its segment."""

    def emit_row_offset(self, g: OnnxGraphBuilder) -> str:
        """Returns the position of the first row in the concatenation that `columns` indexes."""
        return g.cast(g.Add(g.Shape(self.bundles, start=1), 1), "int32")

    def emit_nonempty_flags(self, g: OnnxGraphBuilder) -> str:
        """Returns 1 for each non-empty segment, whose first cell or last cell (a self loop) is filled, or else 0."""
        return g.Sign(g.Max(g.Gather(self.columns, 0), g.Gather(self.columns, -1)))

    def compose_with_index(self, g: OnnxGraphBuilder, index: str) -> "EllTable":
        """Returns the table with each row id i replaced by `index[i]`."""
        rows, row_offset = g.cast(index, "int32"), self.emit_row_offset(g)
        source_rows = g.Concat(g.arange(row_offset, dtype="int32"), g.Add(rows, row_offset), axis=0)
        return self._replace(
            columns=gather_scalars(g, source_rows, self.columns), bundles=gather_scalars(g, rows, self.bundles)
        )


def _build_by_levels(g: OnnxGraphBuilder, index: str, num_segments: str, depth: str) -> EllTable:
    """Returns the ELL table of `index` if no segment has more than `depth` rows.

    All rows start in the last cell of their column, and each round moves one more row of each segment up.
    """
    row_ids_plus_one = g.Unsqueeze(g.cast(g.Add(g.arange(g.Shape(index)), 1), "float"), [0, 1])
    last, shape = g.Sub(depth, 1), g.concat_shape([[1, 1], g.Mul(num_segments, depth)])

    def emit_table(g: OnnxGraphBuilder, cells: str) -> str:
        return g.MaxUnpool(row_ids_plus_one, cells, shape, kernel_shape=[1])

    def emit_step(g: OnnxGraphBuilder, iteration: str, cells: str) -> list[str]:
        return [
            "",
            g.Sub(
                cells, g.cast(g.Equal(g.GatherElements(emit_table(g, cells), cells, axis=2), row_ids_plus_one), "int")
            ),
        ]

    start = g.Unsqueeze(g.Add(g.Mul(index, depth), last), [0, 1])
    [cells] = g.emit_loop(g.to_scalar(last), [(start, make_tensor_type("int", [1, 1, None]))], emit_step)
    columns = g.Transpose(
        g.Reshape(g.cast(emit_table(g, cells), "int32"), g.concat_shape([num_segments, depth])), perm=[1, 0]
    )
    return EllTable(columns, g.emit_full(g.concat_shape([depth, [0]]), 0, "int32"), *[g.add_constant([], "int")] * 2)


def _build_with_bundles(g: OnnxGraphBuilder, index: str, num_segments: str, depth: str) -> EllTable:
    """Returns the ELL table of `index`, with bundles for the segments of more than `depth` rows."""
    counts = emit_segment_counts(g, index, num_segments)
    starts, levels = g.CumSum(counts, 0, exclusive=1), g.Unsqueeze(g.arange(depth, dtype="int32"), [1])
    row_order = group_rows_by_key(g, index, starts, counts, heuristics.ELL_GROUPING_ROUNDS)

    large = g.Compress(g.arange(num_segments), g.Greater(counts, depth))
    sizes = g.GatherElements(counts, large)
    bundle_counts = g.Min(g.Div(g.Sub(sizes, 2), g.Sub(depth, 1)), g.Div(sizes, depth))
    remainders, bundle_owners = g.Sub(sizes, g.Mul(bundle_counts, depth)), emit_repeated_ids(g, bundle_counts)
    owner, first, direct_rows = (
        g.GatherElements(x, bundle_owners) for x in (large, g.CumSum(bundle_counts, 0, exclusive=1), remainders)
    )
    bundle = g.arange(g.Shape(bundle_owners))
    index_in_segment = g.Sub(bundle, first)
    begin = g.Add(g.Add(g.GatherElements(starts, owner), direct_rows), g.Mul(index_in_segment, depth))

    level = g.Add(direct_rows, index_in_segment)
    inline_bundles, overflow_bundles = (
        g.Compress(bundle, g.Less(level, depth)),
        g.Compress(bundle, g.GreaterOrEqual(level, depth)),
    )
    is_real = g.cast(g.Less(levels, g.cast(g.ScatterElements(counts, large, remainders), "int32")), "int32")
    positions = g.Mul(g.Add(levels, g.cast(g.Add(starts, 1), "int32")), is_real)
    source_rows = g.Concat(
        g.add_constant([0], "int32"), g.Add(row_order, g.cast(g.Add(g.Shape(bundle), 1), "int32")), axis=0
    )
    row_cells, cells = (
        g.GatherElements(source_rows, g.Reshape(positions, [-1])),
        g.Add(g.Mul(level, num_segments), owner),
    )
    columns = g.ScatterElements(
        row_cells, g.GatherElements(cells, inline_bundles), g.cast(g.Add(inline_bundles, 1), "int32")
    )
    bundles = gather_scalars(g, row_order, g.Add(levels, g.cast(begin, "int32")))
    return EllTable(
        g.reshape(columns, g.Shape(positions)), bundles, overflow_bundles, g.GatherElements(first, overflow_bundles)
    )


def strip_self_loops(index: Value) -> Value | None:
    """Returns the first part of `index` if it ends with one row per segment, as with self loops, or else None."""
    return index.args[1] if index.op == "join" and index.args[2] is ids(index.target) else None


def build_ell_table(g: OnnxGraphBuilder, index: Value) -> EllTable:
    """Emits the nodes that choose a depth and build the ELL table of `index`, and returns the table."""
    num_segments = g.tensors[index.target]
    if rest := strip_self_loops(index):
        table = build_ell_table(g, rest)
        loops = g.Add(
            g.arange(num_segments, dtype="int32"),
            g.Add(table.emit_row_offset(g), g.cast(g.Shape(g.tensors[rest]), "int32")),
        )
        return table._replace(columns=g.Concat(table.columns, g.Unsqueeze(loops, [0]), axis=0))
    keys = g.tensors[index]
    size, largest = g.Shape(keys), g.ReduceMax(emit_segment_counts(g, keys, num_segments))
    padded_depth = g.Add(g.Div(g.Mul(size, 3), g.Max(g.Mul(num_segments, 2), 1)), 1)
    depth = g.Max(g.Min(padded_depth, largest), 2)
    fields = emit_or_fold_if(
        g,
        g.And(g.LessOrEqual(largest, g.Min(depth, heuristics.MAX_LEVELWISE_ELL_DEPTH)), emit_can_unpool(g, size)),
        [make_tensor_type("int32", [None, None])] * 2 + [make_tensor_type("int", [None])] * 2,
        lambda g: _build_by_levels(g, keys, num_segments, depth),
        lambda g: _build_with_bundles(g, keys, num_segments, depth),
    )
    return EllTable(*fields)
