"""Compositions of the array primitives, from which the lowering rules are built."""

from typing import NamedTuple

from mpcompile.ir import build as b
from mpcompile.ir.value import Operand, Value, make


class Edges(NamedTuple):
    """A lowered edge set, as the indices of its senders and receivers."""

    src: Value
    dst: Value
    parent_map: Value | None = None
    """For a derived edge set: its lowered `origin` index, or for `self_loops` its lowered `place` index."""

    @property
    def domain(self) -> Value:
        return self.src.row_domain

    def select_rows(self, rows: Value) -> "Edges":
        """Returns the edges at the index `rows`, which becomes their `parent_map`."""
        return Edges(take(self.src, rows), take(self.dst, rows), rows)


def ids(domain: Value) -> Value:
    """Returns the identity index of `domain`, which holds 0, 1, 2, and so on."""
    return make("ids", domain)


def size(domain: Value) -> Value:
    """Returns the row count of `domain`, as a scalar value."""
    return make("size", domain)


def index(x: Value, target: Value) -> Value:
    """Returns the ints `x` typed as an index into `target`, without a bounds check."""
    return x if x.type.target is target else make("index", x, target)


def take(x: Value, rows: Value) -> Value:
    """Returns `gather(x, rows)`, omitting the gather if `x` or `rows` is an identity index."""
    if rows.op == "ids" and x.domain:
        return x
    return rows if x.op == "ids" else b.gather(x, rows)


def nonzero(mask: Value) -> Value:
    """Returns the index of the rows where `mask` is true."""
    return make("chosen", make("subset", mask), mask)


def concat_rows(first: Value, second: Value) -> Value:
    """Returns the rows of `first` followed by those of `second`, on the union of their domains."""
    return make("join", make("union", first.row_domain, second.row_domain), first, second)


def exclusive_cumsum(x: Value) -> Value:
    """Returns, for each row of `x`, the integer sum of the preceding rows."""
    return make("prefix", b.cast(x, "int"))


def modulo(x: Value, divisor: Operand) -> Value:
    return x - b.pointwise("floordiv", x, divisor) * divisor


def argsort(*keys: Value) -> Value:
    """Returns the permutation that stably sorts the rows by the first of `keys`, then by the second, and so on."""
    order = ids(keys[0].row_domain)
    for key in reversed(keys):
        order = take(order, make("argsort", take(key, order)))
    return order


def unpermute(x: Value, order: Value) -> Value:
    """Returns the ints `x` with the permutation `order` undone, as the inverse of `take(x, order)`."""
    return b.reduce(x, order)


def compute_segment_offsets(segment_ids: Value) -> Value:
    """Returns the offset of each segment after the rows are sorted by `segment_ids`."""
    return exclusive_cumsum(b.count(segment_ids))


def compute_segment_positions(segment_ids: Value, *keys: Value) -> Value:
    """Returns each row's position in its segment of `segment_ids`, ordered by `keys` and then by storage order."""
    return unpermute(ids(segment_ids.row_domain), argsort(segment_ids, *keys)) - take(
        compute_segment_offsets(segment_ids), segment_ids
    )


def repeat_rows(counts: Value) -> tuple[Value, Value]:
    """Repeats each row `counts` times, and returns each copy's source row and its copy index, from 0."""
    source_row = make("owner", make("repeat", counts), counts)
    return source_row, ids(source_row.row_domain) - take(exclusive_cumsum(counts), source_row)


def join_segment_rows(segment_ids: Value, queries: Value) -> tuple[Value, Value]:
    """Returns two indices that pair each row of `queries` with each row whose `segment_ids` entry equals it.

    The first index points to the query and the second to the segment row. Both are in storage order.
    """
    source_row, copy_index = repeat_rows(take(b.count(segment_ids), queries))
    return source_row, take(
        argsort(segment_ids),
        index(
            take(take(compute_segment_offsets(segment_ids), queries), source_row) + copy_index, segment_ids.row_domain
        ),
    )


def find_run_starts(x: Value) -> Value:
    """Returns the mask of the rows of `x` that are first or differ from the preceding row."""
    row = ids(x.row_domain)
    differs = ~b.equal(x, take(x, index(b.pointwise("maximum", row - 1, 0), x.row_domain)))
    return b.equal(row, 0) | (b.collapse(b.cast(differs, "int"), "sum") > 0 if x.shape else differs)


def compute_run_ids(is_run_start: Value) -> Value:
    """Returns the index of each row's run, where `is_run_start` marks the first row of each run."""
    return index(exclusive_cumsum(is_run_start) + is_run_start - 1, make("subset", is_run_start))


def deduplicate_edges(edges: Edges) -> tuple[Edges, Value]:
    """Returns the unique endpoint pairs of `edges`, and the index from each edge to its pair."""
    key = edges.dst * size(edges.src.target) + edges.src
    order = argsort(key)
    is_run_start = find_run_starts(take(key, order))
    return edges.select_rows(take(order, nonzero(is_run_start))), index(
        unpermute(compute_run_ids(is_run_start), order), make("subset", is_run_start)
    )
