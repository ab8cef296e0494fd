"""The array primitives that graph structure is lowered to. None has a VJP rule.

An *edge list* has the type of a domain, but no value is on it: back ends represent it as a `[2, E]` array of senders
and receivers, whereas they represent any other domain by its row count.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpcompile.ir import build as b
from mpcompile.ir.domain import AUXILIARY_DOMAIN_TYPE, ESTIMATED_EDGE_COUNT, make_domain_type
from mpcompile.ir.interpret import evaluate_values
from mpcompile.ir.interpreter_inputs import DomainValue, InterpreterInputs
from mpcompile.ir.ops.control_flow import make_block_arguments
from mpcompile.ir.ops.segment import iterate_segments
from mpcompile.ir.ops.structure import select_nearest
from mpcompile.ir.ops.tensor import evaluate_contract, infer_contract_type
from mpcompile.ir.stages import LOWERED
from mpcompile.ir.value import Op, Type, Value, make, require


def _register_primitive(name: str, infer_type: Callable[..., Type], reference_impl: Callable[..., Any]) -> None:
    LOWERED.register_op(Op(name, infer_type, reference_impl, category="structure", is_order_dependent=True))


def _require_scalar_per_row(x: Value, dtype: str) -> Value:
    """Returns the domain of `x`. Raises an IRError unless `x` has one scalar of `dtype` per row."""
    require((x.dtype, x.shape) == (dtype, ()), f"one {dtype} per row is needed")
    return x.row_domain


def _make_index_type(domain: Value, target: Value) -> Type:
    return Type("int", (), domain, target)


def _map_subset_batch(subset: Value) -> Value:
    """Returns the index from each row of the domain `subset` to its graph."""
    [mask] = subset.args
    return b.gather(b.batch(mask.row_domain), make("chosen", subset, mask))


def _infer_subset_type(mask: Value) -> Type:
    _require_scalar_per_row(mask, "bool")
    return make_domain_type("auxiliary", ESTIMATED_EDGE_COUNT, batch_map=_map_subset_batch)


def _infer_repeat_type(counts: Value) -> Type:
    _require_scalar_per_row(counts, "int")
    return AUXILIARY_DOMAIN_TYPE


def _infer_source_row_type(domain: Value, x: Value) -> Type:
    """Returns the type of an index from `domain`, which must be derived from `x`, to the rows of `x`."""
    require(domain.args == (x,), "the domain was made from another value")
    return _make_index_type(domain, x.row_domain)


# subset(mask): the domain of the rows where `mask` is true.
# chosen(subset, mask), standard name nonzero: the indices of those rows, in order.
_register_primitive("subset", _infer_subset_type, lambda feed, y, mask: DomainValue(int(mask.sum())))
_register_primitive("chosen", _infer_source_row_type, lambda feed, y, _, mask: np.flatnonzero(mask))

# repeat(counts): the domain with `counts` copies of each row.
# owner(repeat, counts), standard name repeat_interleave: the source row of each copy, in order.
_register_primitive("repeat", _infer_repeat_type, lambda feed, y, counts: DomainValue(int(counts.sum())))
_register_primitive(
    "owner", _infer_source_row_type, lambda feed, y, _, counts: np.repeat(np.arange(len(counts)), counts)
)


def _infer_join_type(union: Value, first: Value, second: Value) -> Type:
    require(
        union.op == "union" and union.args == (first.row_domain, second.row_domain),
        "the parts live on the union's halves",
    )
    require(first.type == second.type.replace(domain=first.row_domain), "the parts have one type")
    return first.type.replace(domain=union)


# union(A, B): the domain with the rows of A, then those of B.
# join(union, a, b), standard name concat_rows: the rows of a, then those of b.
_register_primitive(
    "union",
    lambda first, second: AUXILIARY_DOMAIN_TYPE,
    lambda feed, y, first, second: DomainValue(first.size + second.size),
)
_register_primitive("join", _infer_join_type, lambda feed, y, _, *parts: np.concatenate(parts))

# index(x, target): the ints x as an index into `target`, without a bounds check.
_register_primitive(
    "index", lambda x, target: _make_index_type(_require_scalar_per_row(x, "int"), target), lambda feed, y, x, _: x
)

# prefix(x), standard name exclusive_cumsum: the sum of the rows before each row.
_register_primitive(
    "prefix", lambda x: Type("int", (), _require_scalar_per_row(x, "int")), lambda feed, y, x: np.cumsum(x) - x
)


def _infer_argsort_type(keys: Value) -> Type:
    require(keys.dtype != "bool" and len(keys.shape) <= 1 and keys.row_numel, "keys are numbers or lists of them")
    return _make_index_type(keys.row_domain, keys.row_domain)


# argsort(keys): the stable ascending sort permutation. Key vectors compare lexicographically. No key may be NaN.
_register_primitive("argsort", _infer_argsort_type, lambda feed, y, keys: np.lexsort(np.atleast_2d(keys.T)[::-1]))


def _evaluate_segment_sort(feed: InterpreterInputs, y: Value, x: np.ndarray, index: np.ndarray) -> np.ndarray:
    return np.concatenate(
        [x[:0], *(np.sort(x[rows], 0) for _, rows in iterate_segments(index, index.max(initial=-1) + 1))]
    )


# sort_sets(x, index), standard name segment_sort: the rows grouped by segment, with each feature sorted in ascending
# order within its segment and NaN last.
_register_primitive("sort_sets", lambda x, index: Type("float", x.shape, index.row_domain), _evaluate_segment_sort)


def _evaluate_relax(
    feed: InterpreterInputs, y: Value, hops: np.ndarray, tails: np.ndarray, heads: np.ndarray
) -> np.ndarray:
    hops = hops.copy()
    for _ in range(y.attrs["rounds"]):
        np.minimum.at(hops, heads, hops[tails] + 1)
    return hops


# relax(hops, tails, heads; rounds): Bellman-Ford relaxation. Each round lowers the hop count of every head to at most
# that of its tail plus one.
_register_primitive(
    "relax", lambda hops, tails, heads, rounds: Type("int", (), _require_scalar_per_row(hops, "int")), _evaluate_relax
)


def _evaluate_unroll(
    feed: InterpreterInputs, y: Value, batch_sizes: np.ndarray, start: np.ndarray, *operands: np.ndarray
) -> np.ndarray:
    out, block_arguments, offsets = (
        np.array(start),
        make_block_arguments(y.args[1:]),
        np.cumsum(batch_sizes) - batch_sizes,
    )
    for t in range(1, len(batch_sizes)):
        for row in range(offsets[t - 1], offsets[t - 1] + batch_sizes[t]):
            inputs = {
                slot: x[row : row + 1] if slot.domain else x
                for slot, x in zip(block_arguments, (out, *operands), strict=True)
            }
            out[row + batch_sizes[t - 1]] = evaluate_values([y.attrs["step"]], feed, inputs)[0][0]
    return out


# unroll(batch_sizes, start, *operands; step): a `scan` over a packed sequence, which holds every segment's first row,
# then every second row, and so on, with longer segments first. `batch_sizes` holds the row count of each of these time
# steps, followed by zeros.
_register_primitive("unroll", lambda batch_sizes, start, *operands, step: start.type, _evaluate_unroll)


def _evaluate_spectrum(
    feed: InterpreterInputs, y: Value, src: np.ndarray, dst: np.ndarray, batch: np.ndarray
) -> np.ndarray:
    edges, graphs = {"edges": np.stack([src, dst])}, feed.get_row_count(y.args[2].target)
    parts = make("eigenvectors", b.edges(), **y.attrs), make("eigenvalues", b.edges(), b.graphs(), **y.attrs)
    vectors, values = evaluate_values(
        parts, InterpreterInputs({"node": len(batch)}, edges, batch={"node": batch}, num_graphs=graphs)
    )
    return np.hstack([vectors, values[batch]])


# spectrum(src, dst, batch; k, normalized): each node's `eigenvectors`, then the `eigenvalues` of its graph.
_register_primitive(
    "spectrum", lambda src, dst, batch, k, normalized: Type("float", (2 * k,), batch.row_domain), _evaluate_spectrum
)


def _evaluate_nearest(
    feed: InterpreterInputs, y: Value, x: np.ndarray, scale: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> DomainValue:
    edges = []
    for row, point in enumerate(x):
        others = np.setdiff1d(np.arange(starts[row], stops[row]), row)
        is_nearest = select_nearest(np.linalg.norm(x[others] - point, axis=1), scale[row], y.attrs["k"])
        edges += [(other, row) for other in others[is_nearest]]
    return DomainValue(len(edges), np.array(edges, np.int64).reshape(-1, 2).T)


# These two ops produce edge lists.
# nearest(x, scale, starts, stops; k): `knn`, where each row's graph is the row range from `starts` to `stops`.
# edge_list(src, dst): the edges with these senders and receivers.
_register_primitive("nearest", lambda x, scale, starts, stops, k: AUXILIARY_DOMAIN_TYPE, _evaluate_nearest)
_register_primitive(
    "edge_list",
    lambda src, dst: AUXILIARY_DOMAIN_TYPE,
    lambda feed, y, *endpoints: DomainValue(len(endpoints[0]), np.stack(endpoints)),
)

# listed(edge_list), standard name edge_list_domain: the domain of its edges.
# end(listed, edge_list, target; side), standard name endpoint: the index of its senders (0) or receivers (1).
_register_primitive(
    "listed", lambda edge_list: AUXILIARY_DOMAIN_TYPE, lambda feed, y, edge_list: DomainValue(edge_list.size)
)
_register_primitive(
    "end",
    lambda listed, edge_list, target, side: _make_index_type(listed, target),
    lambda feed, y, _, edge_list, target: edge_list.edges[y.attrs["side"]],
)

# total_product(a, b; spec): `total(contract(a, b))` without materialising the per-row products.
_register_primitive(
    "total_product",
    lambda u, v, spec: infer_contract_type(u, v, spec=spec).replace(domain=None),
    lambda feed, y, u, v: evaluate_contract(feed, y, u, v).sum(0),
)
