"""The lowering pass and its rule tables."""

from collections.abc import Callable, Container, Sequence
from functools import partial

from mpcompile.ir import patterns as p
from mpcompile.ir.autodiff import decompose_ops
from mpcompile.ir.stages import LOWERED
from mpcompile.ir.traversal import rebuild_values
from mpcompile.ir.value import Value, make
from mpcompile.lowering import arrays, edge_sets, neighbor_search, segment_sort, structural_encodings
from mpcompile.lowering.arrays import Edges
from mpcompile.transforms.pass_manager import Pass, make_rewrite_pass, make_value_pass
from mpcompile.transforms.rewriter import Rewriter, rule

PRESERVED_OPS = frozenset({"leaky_relu", "elu", "silu", "gelu", "peak"})
"""The composite ops that lowering does not decompose, unless a back end passes another set."""


def _lower_origin(y: Value, domain: Edges | Value) -> Value:
    """Returns the index from the lowered `domain` to its parent. A derived node set is lowered to a `subset`."""
    origin = domain.parent_map if isinstance(domain, Edges) else arrays.nonzero(*domain.args)
    assert origin is not None
    return origin


# A rule is called as `rule(value, *args)`, with lowered arguments, of which edge sets are passed as `Edges`.
# An edge set's parent comes first even if it is not an operand. A derived node set has its rule in `VALUE_RULES`.
EDGE_SET_RULES: dict[str, Callable[..., Edges]] = {
    "edges": edge_sets.lower_input_edges,
    "self_loops": edge_sets.lower_self_loops,
    "reverse": edge_sets.lower_reverse,
    "filter": edge_sets.lower_filter,
    "sample": edge_sets.lower_sample,
    "pairs": edge_sets.lower_pairs,
    "radius": neighbor_search.lower_radius,
    "knn": neighbor_search.lower_knn,
}

VALUE_RULES: dict[str, Callable[..., Value]] = {
    "src": lambda y, edges: edges.src,
    "dst": lambda y, edges: edges.dst,
    "origin": _lower_origin,
    "place": lambda y, edges: edges.parent_map,
    "variable": lambda y, x: x,
    "gather": lambda y, x, index: arrays.take(x, index),
    "reduce": lambda y, x, index: x if index.op == "ids" else y.with_operands(x, index),
    "position": segment_sort.lower_position,
    "rank": segment_sort.lower_rank,
    "merge_ties": segment_sort.lower_merge_ties,
    "kth": segment_sort.lower_kth,
    "match": segment_sort.lower_match,
    "scan": segment_sort.lower_scan,
    "distance": structural_encodings.lower_distance,
    "random_walk": structural_encodings.lower_random_walk,
    "eigenvectors": structural_encodings.lower_eigenvectors,
    "eigenvalues": structural_encodings.lower_eigenvalues,
}


def lower_values(roots: Sequence[Value], preserved_ops: Container[str] = PRESERVED_OPS) -> dict[Value, Value]:
    """Maps each value to an equal one in which graph structure is computed by array primitives.

    `roots` must be specialised to one mode. Composite ops other than `preserved_ops` are decomposed. An edge set maps
    to the domain of its rows, unless it is a root, which maps to its `edge_list`.
    """
    decomposed = decompose_ops(roots, lambda value: value.op not in preserved_ops)
    edges: dict[Value, Edges] = {}

    def lower_value(value: Value, args: tuple[Value, ...]) -> Value:
        operands = [edges.get(old, new) for old, new in zip(value.args, args, strict=True)]
        if value.op in EDGE_SET_RULES:
            if value.info.parent and value.info.parent not in value.args:
                operands.insert(0, edges[value.info.parent])
            edges[value] = EDGE_SET_RULES[value.op](value, *operands)
            return edges[value].domain
        return VALUE_RULES[value.op](value, *operands) if value.op in VALUE_RULES else value.with_operands(*args)

    new = rebuild_values([decomposed[root] for root in roots], lower_value)
    for edge_set in edges.keys() & {decomposed[root] for root in roots}:
        new[edge_set] = make("edge_list", edges[edge_set].src, edges[edge_set].dst)
    return {old: new[value] for old, value in decomposed.items() if value in new}


def make_lowering_pass(preserved_ops: Container[str]) -> Pass:
    return make_value_pass("lower", LOWERED, partial(lower_values, preserved_ops=preserved_ops))


@rule(p.total(p.contract().bind("product")))
def _fuse_total(_: Rewriter, y: Value, product: Value) -> Value:
    """Replaces the global sum of the contraction `product` by one `total_product`."""
    return make("total_product", *product.args, **product.attrs)


FUSE_TOTALS = make_rewrite_pass("fuse-totals", LOWERED, [_fuse_total])
