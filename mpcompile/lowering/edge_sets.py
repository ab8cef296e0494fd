"""Lowering rules for input edge sets, and for edge sets derived from another edge set or from the batch map."""

from mpcompile.ir import build as b
from mpcompile.ir.ops.inputs import random
from mpcompile.ir.value import Value
from mpcompile.lowering import arrays as a
from mpcompile.lowering.arrays import Edges


def lower_input_edges(y: Value, *endpoints: Value) -> Edges:
    return Edges(b.src(y), b.dst(y))


def lower_self_loops(y: Value, edges: Edges) -> Edges:
    """Returns the `edges` that are not loops, followed by one loop per node."""
    is_non_loop = ~b.equal(edges.src, edges.dst)
    non_loops, loops = edges.select_rows(a.nonzero(is_non_loop)), a.ids(edges.src.target)
    src, dst = a.concat_rows(non_loops.src, loops), a.concat_rows(non_loops.dst, loops)
    edge_map = b.select(is_non_loop, a.exclusive_cumsum(is_non_loop), a.size(non_loops.domain) + edges.src)
    return Edges(src, dst, a.index(edge_map, src.row_domain))


def lower_reverse(y: Value, edges: Edges) -> Edges:
    return Edges(edges.dst, edges.src, a.ids(edges.domain))


def lower_filter(y: Value, edges: Edges, condition: Value) -> Edges:
    return edges.select_rows(a.nonzero(condition))


def lower_sample(y: Value, edges: Edges) -> Edges:
    """Returns a random sample of `edges` with at most `k` edges per receiver, where `k` is an attribute of `y`."""
    draws = random(edges.domain, (), y.attrs["site"])
    return edges.select_rows(a.nonzero(a.compute_segment_positions(edges.dst, draws) < y.attrs["k"]))


def lower_pairs(y: Value, nodes: Value) -> Edges:
    """Returns an edge for each ordered pair of `nodes` in the same graph."""
    dst, src = a.join_segment_rows(b.batch(nodes), b.batch(nodes))
    return Edges(src, dst)
