"""Lowering rules for the segment operations that require sorting."""

import math

from mpcompile.ir import build as b
from mpcompile.ir.value import Value, make
from mpcompile.lowering import arrays as a
from mpcompile.lowering.arrays import Edges


def lower_position(y: Value, segment_ids: Value) -> Value:
    return a.compute_segment_positions(segment_ids)


def lower_rank(y: Value, keys: Value, segment_ids: Value) -> Value:
    """Returns, for each row, the number of rows in its segment of `segment_ids` with greater `keys`."""
    # Negation gives descending order. Subtracting from 0 produces no -0.0, which a sort could distinguish from 0.0.
    keys = 0.0 - b.select(b.equal(keys, keys), b.detach(keys), math.inf)
    order = a.argsort(segment_ids, keys)
    is_run_start = a.find_run_starts(a.take(keys, order)) | a.find_run_starts(a.take(segment_ids, order))
    return a.unpermute(a.take(a.nonzero(is_run_start), a.compute_run_ids(is_run_start)), order) - a.take(
        a.compute_segment_offsets(segment_ids), segment_ids
    )


def lower_merge_ties(y: Value, x: Value, tolerance: Value, segment_ids: Value) -> Value:
    """Returns `x` with each run of sorted values within `tolerance` in a segment replaced by the run's minimum."""
    keys = b.select(b.equal(x, x), x, math.inf)
    order = a.argsort(segment_ids, keys)
    keys, tolerance = a.take(keys, order), a.take(tolerance, order)
    previous = a.index(b.pointwise("maximum", a.ids(x.row_domain) - 1, 0), x.row_domain)
    is_tied = keys - a.take(keys, previous) <= tolerance + a.take(tolerance, previous)
    is_run_start = ~is_tied | a.find_run_starts(a.take(segment_ids, order))
    lowest_rows = a.take(order, a.take(a.nonzero(is_run_start), a.compute_run_ids(is_run_start)))
    return a.take(x, a.index(a.unpermute(lowest_rows, order), x.row_domain))


def lower_kth(y: Value, x: Value, k: Value, segment_ids: Value) -> Value:
    """Returns the `k`-th smallest element of `x` for each feature and each segment of `segment_ids`."""
    detached, sorted_segment_ids = b.detach(x), a.take(segment_ids, a.argsort(segment_ids))
    kth_rows = a.nonzero(
        b.equal(a.ids(x.row_domain), a.take(a.compute_segment_offsets(segment_ids) + k, sorted_segment_ids))
    )
    selected = b.reduce(
        a.take(make("sort_sets", detached, segment_ids), kth_rows), a.take(sorted_segment_ids, kth_rows)
    )
    # Adding the mean of `x - detached` over the ties leaves the result unchanged, and splits the gradient among them.
    tied = b.equal(detached, a.take(selected, segment_ids))
    gradient_term = b.select(tied, x - b.select(b.is_finite(detached), detached, 0), 0)
    return selected + b.reduce(gradient_term, segment_ids) / b.pointwise(
        "maximum", b.reduce(b.cast(tied, "int"), segment_ids), 1
    )


def lower_match(y: Value, x: Value, src: Value, dst: Value, to_src: Value, to_dst: Value) -> Value:
    """Returns, for each edge `(to_src, to_dst)`, the sum of `x` over the edges `(src, dst)` equal to it."""
    return sum_matching_edges(x, Edges(src, dst), Edges(to_src, to_dst))


def sum_matching_edges(x: Value, edges: Edges, queries: Edges) -> Value:
    """Returns, for each edge of `queries`, the sum of `x` over the `edges` with the same endpoints."""
    combined = Edges(a.concat_rows(edges.src, queries.src), a.concat_rows(edges.dst, queries.dst))
    _, pair = a.deduplicate_edges(combined)
    edge_rows, query_rows = (
        a.index(a.ids(edges.domain), combined.domain),
        a.index(a.size(edges.domain) + a.ids(queries.domain), combined.domain),
    )
    return a.take(b.reduce(x, a.take(pair, edge_rows)), a.take(pair, query_rows))


def lower_scan(y: Value, segment_ids: Value, *operands: Value) -> Value:
    """Returns the scan `y` as an `unroll` over `operands` in packed sequence order, permuted back to storage order."""
    length, time_step = a.take(b.count(segment_ids), segment_ids), a.compute_segment_positions(segment_ids)
    if y.attrs["reverse"]:
        time_step = length - 1 - time_step
    order = a.argsort(time_step, -length * a.size(segment_ids.target) + segment_ids)
    packed = [a.take(x, order) if x.domain else x for x in operands]
    states = make("unroll", b.count(a.index(time_step, segment_ids.row_domain)), *packed, step=y.attrs["step"])
    return a.take(states, a.index(a.unpermute(a.ids(segment_ids.row_domain), order), segment_ids.row_domain))
