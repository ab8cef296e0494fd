"""Emits segment reductions that gather each segment's rows through an ELL table."""

from collections.abc import Container, Sequence
from functools import partial

import numpy as np

from mpcompile.backends.onnx import cpu, heuristics, reductions
from mpcompile.backends.onnx.ell_format import EllTable, build_ell_table, strip_self_loops
from mpcompile.backends.onnx.graph_builder import OnnxEmitter, OnnxGraphBuilder
from mpcompile.backends.onnx.nan import emit_nan_checked_extremum
from mpcompile.backends.onnx.reductions import REDUCTIONS, gather_scalars, is_extremum
from mpcompile.backends.onnx.softmax import find_unshifted_softmaxes
from mpcompile.ir import Value
from mpcompile.ir.composites import EMPTY_SEGMENT_FILL
from mpcompile.ir.ops.reducers import get_identity
from mpcompile.scheduling.loop_ir import get_reduction_type

_TILE_COUNTS = np.arange(1, 65)


def _transpose_to_segment_major(g: OnnxGraphBuilder, columns: str) -> str:
    return g.Transpose(columns, perm=[1, 0])


def _split_into_tiles(g: OnnxGraphBuilder, columns: str) -> str:
    """Returns `columns` as `[tiles, depth, segments per tile]`, so that one thread gathers and then sums each tile."""
    num_segments = g.Shape(columns, start=1)
    tiles = g.ReduceMax(g.Where(g.Equal(g.Mod(num_segments, _TILE_COUNTS), 0), _TILE_COUNTS, 1))
    return g.Transpose(
        g.reshape(columns, g.concat_shape([g.emit_length(columns), tiles, g.Div(num_segments, tiles)])), perm=[1, 0, 2]
    )


def _reduce_columns(
    g: OnnxGraphBuilder, y: Value, x: str, reduction_type: str, columns: str, tiled: bool = False
) -> str:
    """Returns the reduction of the rows of `x` that each column of `columns` lists."""
    if reduction_type != "sum":
        return g.add_node(
            f"Reduce{reduction_type.capitalize()}",
            [g.Gather(x, _transpose_to_segment_major(g, columns)), [1]],
            keepdims=0,
        )[0]
    rows = (
        g.Reshape(g.Gather(x, _split_into_tiles(g, columns)), [0, 0, -1]) if tiled else g.Flatten(g.Gather(x, columns))
    )
    return g.Reshape(g.MatMul(g.Expand([[1.0]], g.emit_length(columns)), rows), [-1, *y.shape])


def _list_gather_sources(
    g: OnnxGraphBuilder, y: Value, table: EllTable, bundles: str, x: str, reduction_type: str
) -> list[str]:
    """Returns the arrays that `table.columns` indexes: an identity row, the bundle results `bundles`, and `x`.

    The overflow bundles are first scattered into their targets.
    """
    bundles = reductions.scatter_rows(
        g, y, bundles, table.overflow_targets, g.Gather(bundles, table.overflow_bundles), reduction_type
    )
    return [g.add_constant(np.full((1, *y.shape), get_identity(reduction_type, "float")), "float"), bundles, x]


def _reduce_table(y: Value, table: EllTable, fill: str, g: OnnxGraphBuilder, x: str, reduction_type: str) -> str:
    """Returns the reduction of `x` over the segments of `table`.

    `fill`, unless it is "", is an extremum's value for empty segments. The sum that detects NaN ignores it.
    """
    rows, columns = (
        _list_gather_sources(g, y, table, _reduce_columns(g, y, x, reduction_type, table.bundles), x, reduction_type),
        table.columns,
    )
    if fill and reduction_type != "sum":
        rows, columns = [g.Expand(fill, [1, *y.shape]), *rows], g.Add(columns, table.emit_nonempty_flags(g))
    return _reduce_columns(g, y, g.Concat(*rows, axis=0), reduction_type, columns, tiled=True)


def _emit_weighted_sum(g: OnnxGraphBuilder, y: Value, table: EllTable, weights: str, rows: EllTable, x: str) -> str:
    """Returns a weighted segment sum as one matmul per segment. `table` indexes `weights`, and `rows` indexes `x`."""

    def emit_products(weights: str, positions: str, x: str, rows: str) -> str:
        factors = g.Unsqueeze(gather_scalars(g, weights, _transpose_to_segment_major(g, positions)), [1])
        return g.Squeeze(g.MatMul(factors, g.Gather(x, _transpose_to_segment_major(g, rows))), [1])

    weights, ones = g.Reshape(weights, [-1]), g.Expand(1.0, g.Add(g.Shape(table.bundles, start=1), 1))
    sources = _list_gather_sources(g, y, rows, emit_products(weights, table.bundles, x, rows.bundles), x, "sum")
    return emit_products(g.Concat(ones, weights, axis=0), table.columns, g.Concat(*sources, axis=0), rows.columns)


def _match_weighted_sum(y: Value) -> list[Value] | None:
    """Returns the scalar weights and the gathered wide rows if `y` is a segment sum of their product, or else None."""
    x = y.args[0]
    is_wide_vector = len(y.shape) == 1 and y.row_numel >= heuristics.MIN_SEGMENT_MATMUL_WIDTH
    if get_reduction_type(y) != "sum" or x.op != "mul" or not is_wide_vector:
        return None
    weights, rows = factors = sorted(x.args, key=lambda factor: factor.row_numel)
    return factors if weights.domain and weights.row_numel == 1 and rows.op == "gather" else None


def _get_ell_table(g: OnnxGraphBuilder, index: Value) -> EllTable:
    """Returns the ELL table of `index`, which is built on its first use."""
    scope, g.name_scope = g.name_scope, "grouping"
    table, g.name_scope = EllTable(*g.emit_cached(("table", index), partial(build_ell_table, index=index))), scope
    return table


def _get_table_and_rows(g: OnnxGraphBuilder, x: Value, index: Value) -> tuple[EllTable, str]:
    """Returns the ELL table for reducing `x` by `index`, and the tensor that it indexes.

    If `x` is a gather, the table indexes its source, so that `x` need not be materialised.
    """
    if x.op == "gather":
        return _get_ell_table(g, index).compose_with_index(g, g.tensors[x.args[1]]), g.tensors[x.args[0]]
    return _get_ell_table(g, index), g.tensors[x]


def _emit_ell_reduction(g: OnnxGraphBuilder, y: Value, fill: str = "") -> str:
    """Returns the segment reduction `y`, computed through an ELL table. `fill` is as in `_reduce_table`."""
    operand, index = y.args
    if factors := _match_weighted_sum(y):
        return _emit_weighted_sum(
            g, y, _get_ell_table(g, index), g.tensors[factors[0]], *_get_table_and_rows(g, factors[1], index)
        )
    table, x = _get_table_and_rows(g, operand, index)
    if is_extremum(y):
        return emit_nan_checked_extremum(g, x, get_reduction_type(y), partial(_reduce_table, y, table, fill))
    return reductions.finalize_reduction(g, y, _reduce_table(y, table, "", g, x, get_reduction_type(y)))


def _uses_ell_table(y: Value, ell_indices: Container[Value]) -> bool:
    return y.dtype == "float" and y.row_numel > 1 and y.args[1] in ell_indices


def _emit_reduce(ell_indices: Container[Value], g: OnnxGraphBuilder, y: Value, x: str, index: str) -> str:
    """Returns the segment reduction `y`, through an ELL table if it is wide and has one, or else by scattering."""
    return (
        _emit_ell_reduction(g, y)
        if _uses_ell_table(y, ell_indices)
        else reductions.emit_scatter_reduction(g, y, x, index)
    )


def _emit_select(ell_indices: Container[Value], g: OnnxGraphBuilder, y: Value, *args: str) -> str:
    """Returns the selection `y`. If it fills an extremum's empty segments, the fill is one more row to gather."""
    _, x, fill = y.args
    is_ell_extremum = x.op == "reduce" and is_extremum(x) and _uses_ell_table(x, ell_indices)
    if is_ell_extremum and not fill.domain and EMPTY_SEGMENT_FILL.match(y, index=x.args[1]):
        return _emit_ell_reduction(g, x, args[2])
    return cpu.EMITTERS["select"](g, y, *args)


def _emit_count(g: OnnxGraphBuilder, y: Value, index: str) -> str:
    """Returns the segment sizes of `index`, sharing the count from which its ELL table is built."""
    rest, num_segments = strip_self_loops(y.args[0]), g.tensors[y.row_domain]
    return (
        g.Add(reductions.emit_segment_counts(g, g.tensors[rest], num_segments), 1)
        if rest
        else reductions.emit_segment_counts(g, index, num_segments)
    )


def emit_with_ell_tables(ell_indices: Container[Value], g: OnnxGraphBuilder, roots: Sequence[Value]) -> list[str]:
    """Emits `roots` with an ELL table for each of `ell_indices`, and returns their tensors."""
    emitters: dict[str, OnnxEmitter] = {"select": partial(_emit_select, ell_indices), "count": _emit_count}
    g.emitters = {**g.emitters, **emitters, **dict.fromkeys(REDUCTIONS, partial(_emit_reduce, ell_indices))}
    for softmax in (x for x in find_unshifted_softmaxes(roots) if x.index in ell_indices):
        g.emit_values([softmax.index, softmax.index.target])
        _get_ell_table(g, softmax.index)  # The table is built outside the branch that computes the maximum.
        softmax.emit_weights(g)
    return g.emit_values(roots)
