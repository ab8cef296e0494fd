"""Rewrites and emitters that avoid host synchronisation on a GPU, which loops and data-dependent shapes cause."""

from collections.abc import Mapping, Sequence

from mpcompile.backends.onnx import arrays, bounds_checks, heuristics
from mpcompile.backends.onnx.block_scheduler import is_rowwise
from mpcompile.backends.onnx.graph_builder import OnnxEmitter, OnnxGraphBuilder
from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir.traversal import find_users, rebuild_values, topological_sort
from mpcompile.lowering import arrays as a

_SEGMENT_REDUCTION_OPS = ("reduce", "peak", "count")


def _is_only_reduced(looped: Value, users_by_value: Mapping[Value, Sequence[Value]], roots: Sequence[Value]) -> bool:
    """Returns whether the rows of the edge set `looped` are observed only through segment reductions."""
    edge_values = [x for x in users_by_value if x.domain is looped]
    if any(x in roots for x in (looped, *edge_values)):
        return False
    if any(y.op not in ("src", "dst", "place", "spread") for y in users_by_value[looped]):
        return False
    if any(x.type.target is looped and x.op != "place" for x in users_by_value):
        return False
    uses = ((x, y) for x in edge_values for y in users_by_value[x])
    return all(
        y.op in _SEGMENT_REDUCTION_OPS or (is_rowwise(y) and not (y.op == "gather" and y.args[0] is x)) for x, y in uses
    )


def append_self_loops(roots: Sequence[Value]) -> dict[Value, Value]:
    """Returns the replacements that make `self_loops` append loops to its edges without filtering any out.

    The edge count then does not depend on data. Reductions send the original loops to an extra row, which is dropped.
    """
    users_by_value = find_users(topological_sort(roots))
    eligible = {x for x in users_by_value if x.op == "self_loops" and _is_only_reduced(x, users_by_value, roots)}
    is_counted: dict[Value, Value] = {}

    def rewrite_value(y: Value, args: tuple[Value, ...]) -> Value:
        if y in eligible:
            [edges], nodes = args, y.endpoints[0]
            is_counted[y] = a.concat_rows(~b.equal(b.src(edges), b.dst(edges)), b.spread(b.const(True), nodes))
            return is_counted[y].row_domain
        if y.op in ("src", "dst") and y.args[0] in eligible:
            edges, nodes = args[0].args
            return a.concat_rows(make(y.op, edges), a.ids(nodes))
        if y.op == "place" and y.args[0] in eligible:
            edges, _ = args[0].args
            return a.index(
                b.select(b.equal(b.src(edges), b.dst(edges)), a.size(edges) + b.src(edges), a.ids(edges)), args[0]
            )
        if y.op in _SEGMENT_REDUCTION_OPS and y.args[-1].row_domain in eligible:
            *operand, index = args
            padded = make("union", index.target, make("table_rows", size=1))
            redirected = a.index(b.select(is_counted[y.args[-1].row_domain], index, a.size(index.target)), padded)
            return b.gather(y.with_operands(*operand, redirected), a.index(a.ids(index.target), padded))
        return y.with_operands(*args)

    return rebuild_values(roots, rewrite_value)


def _emit_relax(g: OnnxGraphBuilder, y: Value, hops: str, tails: str, heads: str) -> str:
    """Returns the hop counts after the Bellman-Ford rounds of `y`, unrolled unless there are too many."""
    if y.attrs["rounds"] > heuristics.MAX_UNROLLED_GPU_ROUNDS:
        return arrays.EMITTERS["relax"](g, y, hops, tails, heads)
    for _ in range(y.attrs["rounds"]):
        hops = arrays.emit_relaxation_round(g, hops, tails, heads)
    return hops


EMITTERS: dict[str, OnnxEmitter] = {"relax": _emit_relax, "in_range": bounds_checks.emit_range_check}
