"""Lowering rules for the neighbour searches `radius` and `knn`."""

import itertools
import math

import numpy as np

from mpcompile.ir import build as b
from mpcompile.ir import tolerances
from mpcompile.ir.value import Value, make
from mpcompile.lowering import arrays as a
from mpcompile.lowering.arrays import Edges

_MAX_GRID_AXES = 3
_BUCKETS_PER_POINT = 4
_PRIME = 2**31 - 1
_HASH_FACTORS = (1_540_483_477, 668_265_263, 374_761_393, 1_103_515_245)
"""Hash factors for a point's graph index and cell coordinates. The cells adjacent to any cell have distinct hashes."""
_MAX_SCALED_COORDINATE = 2.0**61


def _sort_by_receiver(edges: Edges) -> Edges:
    """Returns `edges` sorted by receiver and then by sender."""
    order = a.argsort(edges.dst * a.size(edges.src.target) + edges.src)
    return Edges(a.take(edges.src, order), a.take(edges.dst, order))


def _compute_grid_cells(x: Value, r: float) -> Value:
    """Returns the integer cell coordinates of the points `x`, in a grid whose cells are slightly wider than `r`.

    Scaling by a power of two and then dividing in integers is exact at any offset from the origin.
    """
    r = min(max(r, 2.0**-100), 2.0**100)
    scale = 2.0 ** (5 - math.frexp(r)[1])
    steps = b.pointwise(
        "minimum",
        b.pointwise("maximum", b.pointwise("floor", x * scale), -_MAX_SCALED_COORDINATE),
        _MAX_SCALED_COORDINATE,
    )
    return b.pointwise("floordiv", b.cast(steps, "int"), math.ceil(r * scale) + 1)


def _find_candidate_pairs(x: Value, batch: Value, r: float) -> Edges:
    """Returns the candidate edges of a cell-list search of the points `x` with the radius `r`.

    Each ordered pair of points with equal `batch` in the same or adjacent cells occurs once. Hash collisions add a few
    other pairs.
    """
    axis_count = min(x.row_numel, _MAX_GRID_AXES) if math.isfinite(r) else 0
    graph_and_cell = b.concat(
        [b.reshape(batch, [1]), *([_compute_grid_cells(b.narrow(x, 0, 0, axis_count), r)] if axis_count else [])]
    )
    terms = a.modulo(a.modulo(graph_and_cell, _PRIME) * b.const(_HASH_FACTORS[: axis_count + 1]), _PRIME)
    key = a.modulo(b.collapse(terms, "sum"), _PRIME)

    # The hash is linear, so moving to an adjacent cell adds a constant to it.
    shifts = [
        int(np.dot((0, *step), _HASH_FACTORS[: axis_count + 1]))
        for step in itertools.product((-1, 0, 1), repeat=axis_count)
    ]
    shift_domain = make("table_rows", size=len(shifts))
    point, shift_index = a.repeat_rows(b.spread(b.const(len(shifts)), x.row_domain))
    probe = a.modulo(
        a.take(key, point) + a.take(make("as_rows", b.const(shifts), shift_domain), a.index(shift_index, shift_domain)),
        _PRIME,
    )

    # Squaring the hash avoids the regular collisions that a lattice would cause in the hash table.
    table = make("repeat", b.spread(b.const(_BUCKETS_PER_POINT), x.row_domain))
    buckets = [a.index(a.modulo(a.modulo(h * h, _PRIME), a.size(table)), table) for h in (key, probe)]
    probe_rows, matches = a.join_segment_rows(*buckets)
    return Edges(matches, a.take(point, probe_rows)).select_rows(
        a.nonzero(b.equal(a.take(key, matches), a.take(probe, probe_rows)))
    )


def lower_radius(y: Value, x: Value, scale: Value | None = None) -> Edges:
    """Returns the edges between distinct finite points `x` of one graph that are closer than the `r` of `y`.

    Distances that tie with `r` are excluded. `scale` sets each point's rounding tolerance, and defaults to its norm.
    """
    r, x = abs(y.attrs["r"]), b.detach(x)
    finite = a.nonzero(b.equal(b.collapse(b.cast(~b.is_finite(x), "int"), "sum"), 0))
    batch, scale, x = (a.take(value, finite) for value in (b.batch(x.row_domain), scale or tolerances.make_norm(x), x))
    src, dst, _ = candidates = _find_candidate_pairs(x, batch, r)
    distance = tolerances.make_norm(a.take(x, src) - a.take(x, dst))
    epsilons = (
        tolerances.POINT_EPSILONS * (a.take(scale, src) + a.take(scale, dst)) + tolerances.DISTANCE_EPSILONS * distance
    )
    tolerance = a.take(tolerances.make_epsilon(scale), dst) * epsilons
    is_within_radius = distance + b.pointwise("minimum", tolerance, tolerances.MAX_RADIUS_TOLERANCE * r) < float(r)
    neighbors = candidates.select_rows(
        a.nonzero(is_within_radius & ~b.equal(src, dst) & b.equal(a.take(batch, src), a.take(batch, dst)))
    )
    return _sort_by_receiver(Edges(a.take(finite, neighbors.src), a.take(finite, neighbors.dst)))


def lower_knn(y: Value, x: Value, scale: Value | None = None) -> Edges:
    """Returns the edges to each point of `x` from its `k` nearest points in the same graph, including ties.

    `scale` sets each point's rounding tolerance, and defaults to its norm.
    """
    batch, x = b.batch(x.row_domain), b.detach(x)
    order = a.argsort(batch)
    starts, counts = (
        a.take(per_graph, a.take(batch, order)) for per_graph in (a.compute_segment_offsets(batch), b.count(batch))
    )
    points, scale = a.take(x, order), a.take(scale or tolerances.make_norm(x), order)
    edge_list = make("nearest", points, scale, starts, starts + counts, k=y.attrs["k"])
    src, dst = (
        a.take(order, make("end", make("listed", edge_list), edge_list, x.row_domain, side=side)) for side in (0, 1)
    )
    return _sort_by_receiver(Edges(src, dst))
