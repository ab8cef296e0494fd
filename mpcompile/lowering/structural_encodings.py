"""Lowering rules for structural encodings: shortest-path distances, random walks and the Laplacian's spectrum."""

from mpcompile.ir import build as b
from mpcompile.ir.value import Value, make
from mpcompile.lowering import arrays as a
from mpcompile.lowering.arrays import Edges
from mpcompile.lowering.segment_sort import sum_matching_edges


def lower_distance(y: Value, edges: Edges, pairs: Edges) -> Value:
    """Returns the hop count along `edges` for each of `pairs`, computed by Bellman-Ford relaxation.

    For every node s of its graph, an edge u -> v relaxes the pair (s, v) from the pair (s, u).
    """
    batch, limit = b.batch(edges.dst.target), y.attrs["limit"]
    graph_sizes = a.take(b.count(batch), batch)
    edge, s = a.repeat_rows(a.take(graph_sizes, edges.dst))
    endpoints = edges.src, edges.dst
    tails, heads = (
        a.index(a.take(a.take(a.exclusive_cumsum(graph_sizes), end), edge) + s, pairs.domain) for end in endpoints
    )
    return make("relax", b.select(b.equal(pairs.src, pairs.dst), 0, limit + 1), tails, heads, rounds=limit)


def lower_random_walk(y: Value, edges: Edges) -> Value:
    """Returns each node's return probability after 1..k steps along `edges`, where `k` is an attribute of `y`.

    Sparse powers of the transition matrix are needed only up to k / 2, since a closed walk is an outbound half followed
    by an inbound half.
    """
    nodes, k = edges.src.target, y.attrs["k"]
    transition = 1 / a.take(b.cast(b.count(edges.src), "float"), edges.src)
    powers = [(Edges(a.ids(nodes), a.ids(nodes)), b.spread(b.const(1.0), nodes))]
    for _ in range((k + 1) // 2):
        walks, probability = powers[-1]
        walk, edge = a.join_segment_rows(edges.src, walks.dst)
        longer, merged = a.deduplicate_edges(Edges(a.take(walks.src, walk), a.take(edges.dst, edge)))
        powers.append((longer, b.reduce(a.take(probability, walk) * a.take(transition, edge), merged)))

    def compute_return_probability(steps: int) -> Value:
        (outbound, outbound_probability), (inbound, inbound_probability) = (
            powers[steps // 2],
            powers[steps - steps // 2],
        )
        return b.reshape(
            b.reduce(
                outbound_probability
                * sum_matching_edges(inbound_probability, inbound, Edges(outbound.dst, outbound.src)),
                outbound.src,
            ),
            [1],
        )

    return b.concat([compute_return_probability(steps + 1) for steps in range(k)])


def _make_spectrum(y: Value, edges: Edges) -> Value:
    """Returns, for each node of `edges`, its Laplacian eigenvector entries followed by its graph's eigenvalues."""
    return make("spectrum", edges.src, edges.dst, b.batch(edges.src.target), **y.attrs)


def lower_eigenvectors(y: Value, edges: Edges) -> Value:
    return b.narrow(_make_spectrum(y, edges), 0, 0, y.row_numel)


def lower_eigenvalues(y: Value, edges: Edges, graphs: Value) -> Value:
    batch = b.batch(edges.src.target)
    return b.fill_empty_segments(
        b.reduce(b.narrow(_make_spectrum(y, edges), 0, y.row_numel, 2 * y.row_numel), batch, "max"), batch
    )
