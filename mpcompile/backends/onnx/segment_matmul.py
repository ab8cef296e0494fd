"""Emits `h[src] @ W[type]` and `h @ W[type]` as products on nodes, without a copy of a matrix for each row."""

from functools import partial

from mpcompile.backends.onnx import heuristics
from mpcompile.backends.onnx.graph_builder import ChunkAccumulator, OnnxEmitter, OnnxGraphBuilder
from mpcompile.backends.onnx.matmul import emit_einsum
from mpcompile.ir import Type, Value, make
from mpcompile.ir import build as b
from mpcompile.ir.composites import TYPED_MATMUL
from mpcompile.ir.domain import AUXILIARY_DOMAIN_TYPE
from mpcompile.ir.stages import ONNX
from mpcompile.ir.value import Op
from mpcompile.lowering.arrays import ids, index
from mpcompile.transforms.pass_manager import Pass, make_rewrite_pass
from mpcompile.transforms.rewriter import Rewriter, RewriteRule

# grid(rows, types): the domain with one row for each pair of a row and a type.
ONNX.register_op(Op("grid", lambda rows, types: AUXILIARY_DOMAIN_TYPE, None, category="structure"))
# split_rows(x, grid): x with its first feature axis merged into its rows.
ONNX.register_op(Op("split_rows", lambda x, grid: Type(x.dtype, x.shape[1:], grid), None, category="structure"))
# used_pairs(source, edge_type): the domain with one row for each pair that some edge has, sorted by type. pair_of maps
# each edge to its row.
ONNX.register_op(Op("used_pairs", lambda source, edge_type: AUXILIARY_DOMAIN_TYPE, None, category="structure"))
ONNX.register_op(Op("pair_of", lambda pairs: index(pairs.args[0], pairs).type, None, category="structure"))
# pair_products(x, table, pairs; spec, shape): each pair's row of x, contracted with its type's row of the table.
ONNX.register_op(
    Op("pair_products", lambda x, table, pairs, spec, shape: Type("float", shape, pairs), None, category="structure")
)


def make_grid_index(row: Value, edge_type: Value) -> Value:
    """Returns the index into the grid domain that combines the index `row` and the table index `edge_type`."""
    return index(row * edge_type.target.attrs["size"] + edge_type, make("grid", row.target, edge_type.target))


def _rewrite_typed_matmul(target: str, _: Rewriter, y: Value, x: Value, table: Value, types: Value) -> Value | None:
    """Rewrites the typed matmul `y` to a gather of products of nodes and matrices, or returns None.

    A GPU multiplies every node by every matrix, in one product. A CPU computes only the pairs that some edge uses.
    """
    x, source = x.args if x.op == "gather" else (x, ids(y.row_domain))
    weights = table.args[0]
    if not (
        x.row_domain.info.is_low_cardinality
        and 0 < weights.shape[0] <= heuristics.MAX_MATRIX_TYPES[target]
        and 0 < y.row_numel < table.row_numel
    ):
        return None
    if target == "cpu":
        pairs = make("used_pairs", source, types)
        return b.gather(make("pair_products", x, weights, pairs, shape=y.shape, **y.attrs), make("pair_of", pairs))
    left, right, out = b.get_subscripts(y)
    cell = make_grid_index(source, types)
    return b.gather(make("split_rows", b.contract(x, weights, f"{left},z{right}->z{out}"), cell.target), cell)


def make_typed_matmul_pass(target: str) -> Pass:
    return make_rewrite_pass("typed-matmuls", ONNX, [RewriteRule(TYPED_MATMUL, partial(_rewrite_typed_matmul, target))])


def _emit_pair_indices(g: OnnxGraphBuilder, pairs: Value) -> str:
    """Returns each edge's position in the flattened `[types, nodes]` grid of `pairs`."""
    source, edge_type = pairs.args
    return g.Add(g.Mul(g.tensors[edge_type], g.tensors[source.target]), g.tensors[source])


def _emit_used_pair_flags(g: OnnxGraphBuilder, pairs: Value) -> str:
    """Returns the flattened `[types, nodes]` grid of `pairs`, with 1 for each used pair and 0 elsewhere."""
    cells, size = _emit_pair_indices(g, pairs), g.Mul(*(g.tensors[x.target] for x in pairs.args))
    return g.ScatterElements(
        g.emit_full(size, 0, "int32"), cells, g.emit_full(g.Shape(cells), 1, "int32"), reduction="max"
    )


def _emit_used_pair_offsets(g: OnnxGraphBuilder, pairs: Value) -> str:
    """Returns the number of used pairs before each grid position, followed by their total."""
    return g.CumSum(g.Concat(g.add_constant([0], "int32"), _emit_used_pair_flags(g, pairs), axis=0), 0)


def _emit_pair_products(g: OnnxGraphBuilder, y: Value, x: str, table: str, _: str) -> str:
    """Returns the product of each used pair's row of `x` and matrix of `table`, by a loop over the types."""
    rows, matrices, pairs = y.args
    type_count, node_count = matrices.shape[0], g.tensors[rows.row_domain]
    used = g.reshape(g.cast(_emit_used_pair_flags(g, pairs), "bool"), g.concat_shape([[type_count], node_count]))
    node_ids = g.arange(node_count, dtype="int32")
    values = [rows, b.broadcast(b.const(0.0), matrices.shape[1:]), y]

    def emit_type_product(g: OnnxGraphBuilder, edge_type: str) -> list[str]:
        selected_nodes = g.Compress(node_ids, g.Gather(used, edge_type))
        g.axis_sizes = {"N": g.Shape(selected_nodes)}
        return [emit_einsum(g, values, b.get_subscripts(y), g.Gather(x, selected_nodes), g.Gather(table, edge_type))]

    return (
        ChunkAccumulator(g, [("float", [0, *y.shape])], 0)
        .append_chunks(g.add_constant(type_count), emit_type_product)
        .concat_chunks()[0]
    )


EMITTERS: dict[str, OnnxEmitter] = {
    "grid": lambda g, y, rows, types: g.Mul(rows, types),
    "split_rows": lambda g, y, x, _: g.Reshape(x, [-1, *y.shape]),
    "used_pairs": lambda g, y, *_: g.cast(g.Gather(_emit_used_pair_offsets(g, y), [-1]), "int"),
    "pair_of": lambda g, y, _: g.cast(
        g.GatherElements(_emit_used_pair_offsets(g, y.args[0]), _emit_pair_indices(g, y.args[0])), "int"
    ),
    "pair_products": _emit_pair_products,
}
