"""Ops for domains, the indices between them, and structural encodings of a graph.

The order of a derived set's edges is part of its semantics, since `output` and order-dependent functions under `@allow`
expose it.
"""

from collections.abc import Iterator
from itertools import accumulate, repeat
from typing import Any

import numpy as np

from mpcompile.ir import build as b
from mpcompile.ir import tolerances
from mpcompile.ir.domain import (
    ESTIMATED_GRAPH_COUNT,
    ESTIMATED_NODE_COUNT,
    make_derived_type,
    make_domain_type,
    make_edge_set_type,
)
from mpcompile.ir.interpret import compute_values
from mpcompile.ir.interpreter_inputs import DomainValue, InterpreterInputs
from mpcompile.ir.ops.inputs import generate_uniform
from mpcompile.ir.ops.segment import iterate_segments
from mpcompile.ir.stages import CORE
from mpcompile.ir.value import IRError, Op, Type, Value, make, require


def _register_structure_op(name: str, infer_type: Any, reference_impl: Any, is_order_dependent: bool = False) -> None:
    CORE.register_op(Op(name, infer_type, reference_impl, category="structure", is_order_dependent=is_order_dependent))


def _is_input_node_set(domain: Value) -> bool:
    return domain.category == "nodes" and domain.info.is_input


def _make_batch(nodes: Value) -> Value:
    return make("batch", nodes, b.graphs())


def _infer_nodes_type(*, name: str) -> Type:
    return make_domain_type("nodes", ESTIMATED_NODE_COUNT, batch_map=_make_batch, is_input=True)


def _infer_edges_type(senders: Value, receivers: Value, *, name: str) -> Type:
    require(_is_input_node_set(senders) and _is_input_node_set(receivers), "edges join nodes")
    return make_edge_set_type(senders, receivers, is_input=True)


def _infer_per_graph_edges_type(nodes: Value, **fields: Any) -> Type:
    require(nodes.category == "nodes", "edges join nodes")
    return make_edge_set_type(nodes, nodes, **fields)


def _require_single_node_set(edge_set: Value) -> Value:
    """Returns the node set at both endpoints of `edge_set`. Raises an IRError if the endpoints differ."""
    require(edge_set.endpoints[0] is edge_set.endpoints[1], "the edges must stay within one node set")
    return edge_set.endpoints[0]


def _make_index_type(domain: Value, target: Value) -> Type:
    require(domain.dtype == target.dtype == "domain", "an index joins two domains")
    return Type("int", (), domain, target)


def _infer_batch_type(nodes: Value, graphs: Value) -> Type:
    require(_is_input_node_set(nodes) and graphs.category == "graphs", "`batch` gives each node's graph")
    return _make_index_type(nodes, graphs)


def _make_edge_domain(edges: Any) -> DomainValue:
    """Returns the runtime value of the edge set whose senders and receivers are the `[2, E]` array `edges`."""
    edges = np.asarray(edges, np.int64).reshape(2, -1)
    return DomainValue(edges.shape[1], edges)


def _filter_edges(domain: DomainValue, mask: np.ndarray) -> DomainValue:
    """Returns the runtime value of the edges of `domain` for which `mask` is true."""
    return DomainValue(int(mask.sum()), domain.edges[:, mask], np.flatnonzero(mask))


def _convert_adjacency_to_edges(adjacent: np.ndarray) -> DomainValue:
    """Returns the edges of the `[receiver, sender]` matrix `adjacent`, sorted by receiver and then by sender."""
    return _make_edge_domain(np.nonzero(adjacent)[::-1])


def _compute_batch(feed: InterpreterInputs, nodes: Value) -> np.ndarray:
    """Returns the graph index of each row of the domain `nodes`."""
    return np.asarray(compute_values([b.batch(nodes)], feed, {})[0])


def _compute_same_graph_mask(feed: InterpreterInputs, nodes: Value) -> np.ndarray:
    """Returns the matrix that is true for each two rows of the domain `nodes` that are in the same graph."""
    batch = _compute_batch(feed, nodes)
    return np.asarray(batch[:, None] == batch)


def _compute_adjacency(feed: InterpreterInputs, edge_set: Value) -> np.ndarray:
    """Returns the `[sender, receiver]` matrix of the edge counts of `edge_set`."""
    n = feed.get_row_count(_require_single_node_set(edge_set))
    counts = np.zeros((n, n))
    np.add.at(counts, tuple(feed.results[edge_set].edges), 1)
    return counts


_register_structure_op("nodes", _infer_nodes_type, lambda feed, y: DomainValue(feed.num_nodes[y.attrs["name"]]))
_register_structure_op(
    "graphs",
    lambda: make_domain_type("graphs", ESTIMATED_GRAPH_COUNT, is_input=True),
    lambda feed, y: DomainValue(feed.num_graphs),
)
_register_structure_op("edges", _infer_edges_type, lambda feed, y, *_: _make_edge_domain(feed.edges[y.attrs["name"]]))
_register_structure_op(
    "src", lambda edges: _make_index_type(edges, edges.endpoints[0]), lambda feed, y, domain: domain.edges[0]
)
_register_structure_op(
    "dst", lambda edges: _make_index_type(edges, edges.endpoints[1]), lambda feed, y, domain: domain.edges[1]
)
_register_structure_op("batch", _infer_batch_type, lambda feed, y, *_: feed.get_batch(y.row_domain.attrs["name"]))
_register_structure_op(
    "ids",
    lambda domain: _make_index_type(domain, domain),
    lambda feed, y, domain: np.arange(domain.size),
    is_order_dependent=True,
)


def _evaluate_self_loops(feed: InterpreterInputs, y: Value, parent: DomainValue) -> DomainValue:
    loops = np.tile(np.arange(feed.get_row_count(y.endpoints[0])), (2, 1))
    return _make_edge_domain(np.hstack([parent.edges[:, parent.edges[0] != parent.edges[1]], loops]))


def _evaluate_self_loop_edge_map(feed: InterpreterInputs, y: Value, looped: DomainValue) -> np.ndarray:
    """Returns the row in `self_loops(E)` of each edge of E. A loop maps to the new loop of its node."""
    src, dst = feed.results[y.row_domain].edges
    return np.where(src != dst, np.cumsum(src != dst) - 1, (src != dst).sum() + src)


def _infer_self_loops_type(edges: Value) -> Type:
    _require_single_node_set(edges)
    return make_derived_type(edges, "extension", surjective_endpoints=(True, True))


def _infer_self_loop_edge_map_type(looped: Value) -> Type:
    require(looped.info.derivation == "extension", "`place` points into a set with loops")
    return _make_index_type(looped.args[0], looped)


# self_loops(E): the edges that are not loops, then one loop per node.
# place(self_loops(E)), standard name self_loop_edge_map: the row in self_loops(E) of each edge of E.
_register_structure_op("self_loops", _infer_self_loops_type, _evaluate_self_loops)
_register_structure_op("place", _infer_self_loop_edge_map_type, _evaluate_self_loop_edge_map)


def _infer_filter_type(condition: Value) -> Type:
    is_edge_mask = (condition.dtype, condition.shape, condition.row_domain.category) == ("bool", (), "edges")
    require(is_edge_mask, "`filter` takes one bool per edge")
    return make_derived_type(condition.row_domain, "subset")


def _infer_sample_type(edges: Value, *, k: int, site: int) -> Type:
    require(edges.category == "edges", "`sample` takes an edge set")
    return make_derived_type(
        edges, "subset", surjective_endpoints=(False, k > 0 and edges.info.surjective_endpoints[1])
    )


def _infer_reverse_type(edges: Value) -> Type:
    return make_derived_type(edges, "reversal", surjective_endpoints=edges.info.surjective_endpoints[::-1])


def _evaluate_sample(feed: InterpreterInputs, y: Value, parent: DomainValue) -> DomainValue:
    mask = np.ones(parent.size, bool)
    if feed.training:
        draws = generate_uniform(feed.seed, y.attrs["site"], np.arange(parent.size), 1)[:, 0]
        for _, incoming in iterate_segments(parent.edges[1], feed.get_row_count(y.endpoints[1])):
            mask[incoming[np.argsort(draws[incoming], kind="stable")[y.attrs["k"] :]]] = False
    return _filter_edges(parent, mask)


def _infer_origin_type(domain: Value) -> Type:
    if domain.info.parent is None or domain.info.derivation == "extension":
        raise IRError("the set has no single origin")
    return _make_index_type(domain, domain.info.parent)


# reverse(E), filter(condition), sample(E; k, site): edge sets that preserve the order of E. `site` is the RNG stream.
# origin(domain): the row in the parent domain of each row of a derived domain.
_register_structure_op(
    "reverse",
    _infer_reverse_type,
    lambda feed, y, domain: DomainValue(domain.size, domain.edges[::-1], np.arange(domain.size)),
)
_register_structure_op(
    "filter", _infer_filter_type, lambda feed, y, mask: _filter_edges(feed.results[y.args[0].row_domain], mask)
)
_register_structure_op("sample", _infer_sample_type, _evaluate_sample)
_register_structure_op("origin", _infer_origin_type, lambda feed, y, domain: domain.origin)


def _infer_neighbor_search_type(x: Value, scale: Value | None = None) -> Type:
    require(x.dtype == "float" and len(x.shape) == 1, "distances are between lists of floats")
    require(scale is None or scale.type == Type("float", (), x.domain), "a scale is one float per point")
    return _infer_per_graph_edges_type(x.row_domain, is_neighbor_search=True)


def _compute_distances(feed: InterpreterInputs, y: Value, x: np.ndarray) -> np.ndarray:
    """Returns the pairwise distances of the points `x`, with NaN on the diagonal and between different graphs.

    A comparison with NaN is false, so those pairs are never neighbours.
    """
    others = _compute_same_graph_mask(feed, y.endpoints[0]) & ~np.eye(len(x), dtype=bool)
    return np.where(others, np.linalg.norm(x[:, None] - x, axis=-1), np.nan)


def select_nearest(distances: np.ndarray, scale: float, k: int) -> np.ndarray:
    """Returns the mask of the `k` lowest `distances` from a point of this `scale`, and of all that tie with them."""
    epsilons = 2 * tolerances.POINT_EPSILONS * scale + tolerances.DISTANCE_EPSILONS * distances
    closer_count = (distances + tolerances.FLOAT64_EPSILON * epsilons < distances[:, None]).sum(1)
    return np.asarray((closer_count < k) & ~np.isnan(distances))


def _evaluate_knn(feed: InterpreterInputs, y: Value, x: np.ndarray, scale: np.ndarray | None = None) -> DomainValue:
    scale = np.linalg.norm(x, axis=-1) if scale is None else scale
    masks = [select_nearest(*row, y.attrs["k"]) for row in zip(_compute_distances(feed, y, x), scale, strict=True)]
    return _convert_adjacency_to_edges(np.reshape(masks, (len(x), len(x))))


def _evaluate_radius(feed: InterpreterInputs, y: Value, x: np.ndarray, scale: np.ndarray | None = None) -> DomainValue:
    scale = np.linalg.norm(x, axis=-1) if scale is None else scale
    r, distances = abs(y.attrs["r"]), _compute_distances(feed, y, x)
    epsilons = tolerances.POINT_EPSILONS * (scale[:, None] + scale) + tolerances.DISTANCE_EPSILONS * distances
    tolerance = np.minimum(tolerances.FLOAT64_EPSILON * epsilons, tolerances.MAX_RADIUS_TOLERANCE * r)
    return _convert_adjacency_to_edges(distances + tolerance < r)


# pairs(nodes), radius(x, [scale]; r), knn(x, [scale]; k): edge sets sorted by receiver, then by sender. A distance that
# ties with r is excluded. A point's rounding error is proportional to its `scale`, which defaults to its norm.
_register_structure_op(
    "pairs",
    lambda nodes: _infer_per_graph_edges_type(nodes, is_complete=True, surjective_endpoints=(True, True)),
    lambda feed, y, _: _convert_adjacency_to_edges(_compute_same_graph_mask(feed, y.args[0])),
)
_register_structure_op("radius", lambda *args, r: _infer_neighbor_search_type(*args), _evaluate_radius)
_register_structure_op("knn", lambda *args, k: _infer_neighbor_search_type(*args), _evaluate_knn)


def _infer_distance_type(edges: Value, pairs: Value, *, limit: int) -> Type:
    require(
        pairs.info.is_complete and pairs.endpoints[0] is _require_single_node_set(edges),
        "`distance` lives on the pairs of its nodes",
    )
    return Type("int", (), pairs)


def _evaluate_distance(feed: InterpreterInputs, y: Value, edges: DomainValue, pairs: DomainValue) -> np.ndarray:
    adjacent = _compute_adjacency(feed, y.args[0]) > 0
    reached = np.eye(len(adjacent), dtype=bool)
    hops = np.zeros(adjacent.shape, np.int64)
    for _ in range(min(y.attrs["limit"], len(adjacent))):
        hops += ~reached
        reached = reached | reached @ adjacent
    return np.where(reached, hops, y.attrs["limit"] + 1)[tuple(pairs.edges)]


# distance(E, pairs; limit): the hop count from each pair's sender to its receiver, or limit + 1 if it exceeds limit.
_register_structure_op("distance", _infer_distance_type, _evaluate_distance)


def _evaluate_random_walk(feed: InterpreterInputs, y: Value, edges: DomainValue) -> np.ndarray:
    counts = _compute_adjacency(feed, y.args[0])
    transition = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    return np.stack([power.diagonal() for power in accumulate(repeat(transition, y.attrs["k"]), np.matmul)], 1)


# random_walk(E; k): each node's return probability after 1..k steps of a random walk along outgoing edges.
_register_structure_op(
    "random_walk", lambda edges, *, k: Type("float", (k,), _require_single_node_set(edges)), _evaluate_random_walk
)


def _compute_spectra(feed: InterpreterInputs, y: Value) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """Yields each graph's index, its nodes, and the lowest non-zero eigenvalues and eigenvectors of its Laplacian.

    Only the eigenspaces that fit entirely in the `k` columns of `y` are included.
    """
    counts, k = _compute_adjacency(feed, y.args[0]), y.attrs["k"]
    for graph, nodes in iterate_segments(_compute_batch(feed, y.args[0].endpoints[0]), feed.num_graphs):
        weights = ((counts + counts.T) / 2)[np.ix_(nodes, nodes)]
        degrees = weights.sum(1)
        laplacian = np.diag(degrees) - weights
        if y.attrs["normalized"]:
            scale = np.where(degrees > 0, degrees, 1) ** -0.5
            laplacian = scale[:, None] * laplacian * scale
        values, vectors = np.linalg.eigh(laplacian)
        is_first = np.diff(values, prepend=-np.inf) > tolerances.EIGEN_TOLERANCE
        values = values[is_first][np.cumsum(is_first) - 1]
        values = np.round(values * tolerances.EIGEN_DENOMINATOR) / tolerances.EIGEN_DENOMINATOR
        values, vectors = values[values > tolerances.EIGEN_TOLERANCE], vectors[:, values > tolerances.EIGEN_TOLERANCE]
        is_complete_eigenspace = values < (values[k] if len(values) > k else np.inf)
        yield graph, nodes, values[is_complete_eigenspace], vectors[:, is_complete_eigenspace]


def _evaluate_eigenvectors(feed: InterpreterInputs, y: Value, edges: DomainValue) -> np.ndarray:
    out = np.zeros((feed.get_row_count(y.row_domain), *y.shape))
    for _, nodes, values, vectors in _compute_spectra(feed, y):
        out[nodes, : len(values)] = vectors
    return out


def _infer_eigenvalues_type(edges: Value, graphs: Value, *, k: int, normalized: bool) -> Type:
    require(b.batch(_require_single_node_set(edges)).target is graphs, "eigenvalues live on the graphs")
    return Type("float", (k,), graphs)


def _evaluate_eigenvalues(feed: InterpreterInputs, y: Value, edges: DomainValue, graphs: DomainValue) -> np.ndarray:
    out = np.zeros((graphs.size, *y.shape))
    for graph, _, values, _ in _compute_spectra(feed, y):
        out[graph, : len(values)] = values
    return out


# eigenvectors(E; k, normalized), eigenvalues(E, graphs; k, normalized): of the Laplacian of (A + A^T) / 2.
_register_structure_op(
    "eigenvectors",
    lambda edges, *, k, normalized: Type("float", (k,), _require_single_node_set(edges)),
    _evaluate_eigenvectors,
)
_register_structure_op("eigenvalues", _infer_eigenvalues_type, _evaluate_eigenvalues)
