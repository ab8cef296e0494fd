"""Ops that move values between domains: gathers, segment reductions and table lookups.

An index holds one int per row, which points to a row of its target domain. It partitions its domain into segments, one
per target row: `dst` into each node's incoming edges, and `batch` into each graph's nodes.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mpcompile.ir import build as b
from mpcompile.ir.domain import make_domain_type
from mpcompile.ir.interpreter_inputs import DomainValue, InterpreterInputs
from mpcompile.ir.ops import reducers
from mpcompile.ir.stages import CORE
from mpcompile.ir.value import Op, Type, Value, make, require


def iterate_segments(index: np.ndarray, num_segments: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the number and the rows, in storage order, of each of the `num_segments` segments of `index`."""
    order = np.argsort(index, kind="stable")
    offsets = np.searchsorted(index[order], np.arange(num_segments + 1))
    return ((row, order[offsets[row] : offsets[row + 1]]) for row in range(num_segments))


def _map_segments(
    feed: InterpreterInputs, y: Value, index: np.ndarray, compute_result: Callable[[int, np.ndarray], Any]
) -> np.ndarray:
    """Returns the array of `y`, whose row for each segment of `index` is `compute_result(segment, rows)`."""
    out = np.zeros((feed.get_row_count(y.row_domain), *y.shape), b.NUMPY_TYPES[y.dtype])
    for row, rows in iterate_segments(index, len(out)):
        out[row] = compute_result(row, rows)
    return out


def _map_segment_rows(y: Value, index: np.ndarray, compute_result: Callable[[np.ndarray], Any]) -> np.ndarray:
    """Returns the array of `y`, whose `rows` in each non-empty segment of `index` are `compute_result(rows)`."""
    out = np.zeros((len(index), *y.shape), b.NUMPY_TYPES[y.dtype])
    for _, rows in iterate_segments(index, index.max(initial=-1) + 1):
        if len(rows):
            out[rows] = compute_result(rows)
    return out


def _infer_segment_type(x: Value, index: Value) -> Type:
    """Returns the type of a reduction of `x` over the segments of `index`."""
    require(x.domain is index.row_domain, "a set function's operand lives on its index's domain")
    return Type(x.dtype, x.shape, index.target)


def _infer_float_segment_type(x: Value, index: Value) -> Type:
    require(x.dtype == "float", "the operand must be float")
    return _infer_segment_type(x, index)


def _infer_gather_type(x: Value, index: Value) -> Type:
    require(x.domain is index.target, "`gather` reads the domain that its index points into")
    return x.type.replace(domain=index.row_domain)


# gather(x, index): x[index].
CORE.register_op(
    Op(
        "gather",
        _infer_gather_type,
        lambda feed, y, x, index: x[index],
        lambda context, g, y, i: b.reduce(g, y.args[1]),
        category="set",
    )
)


def _infer_reduce_type(x: Value, index: Value, *, kind: str) -> Type:
    reducers.check_reduction(x, kind)
    return _infer_segment_type(x, index)


def _evaluate_reduce(feed: InterpreterInputs, y: Value, x: np.ndarray, index: np.ndarray) -> np.ndarray:
    reduction_type = y.attrs["kind"]
    identity = reducers.get_identity(reduction_type, y.dtype)
    return _map_segments(
        feed, y, index, lambda _, rows: reducers.UFUNCS[reduction_type].reduce(x[rows], 0, initial=identity)
    )


def _make_gather_and_reduce(index: Value) -> tuple[Callable[[Value], Value], reducers.GroupReducer]:
    """Returns two functions: one gathers a value by `index`, the other reduces one over the segments of `index`."""
    return lambda r: b.gather(r, index), lambda x, reduction_type: b.reduce(x, index, reduction_type)


# reduce(x, index; kind), standard name segment_reduce: `kind` is the reduction type. An empty segment gives its
# identity, such as -inf for `max`.
CORE.register_op(
    Op(
        "reduce",
        _infer_reduce_type,
        _evaluate_reduce,
        lambda context, g, y, i: reducers.differentiate_reduction(context, g, y, *_make_gather_and_reduce(y.args[1])),
        category="set",
    )
)

# count(index): the number of rows in each segment.
CORE.register_op(
    Op(
        "count",
        lambda index: Type("int", (), index.target),
        lambda feed, y, index: _map_segments(feed, y, index, lambda _, rows: len(rows)),
        category="set",
    )
)

# mean(x, index): the mean of each segment, or 0 for an empty segment.
CORE.register_op(
    Op(
        "mean",
        _infer_float_segment_type,
        lambda feed, y, x, index: _map_segments(feed, y, index, lambda _, rows: x[rows].sum(0) / max(len(rows), 1)),
        decomposition=lambda y, x, index: b.reduce(x, index) / b.pointwise("maximum", b.count(index), 1),
        category="set",
    )
)


def _compute_softmax_max(x: np.ndarray) -> np.ndarray:
    """Returns the maximum of `x` along axis 0, with 0 instead of -inf."""
    maximum = x.max(0, initial=-np.inf)
    return np.where(maximum == -np.inf, 0, maximum)


def _decompose_peak(y: Value, x: Value, index: Value) -> Value:
    maximum = b.reduce(b.detach(x), index, "max")
    return b.select(b.equal(maximum, -np.inf), 0, maximum)


# peak(x, index), standard name softmax_max: the shift that keeps `exp` in range. It is each segment's maximum, or 0
# instead of -inf, and has no gradient.
CORE.register_op(
    Op(
        "peak",
        _infer_float_segment_type,
        lambda feed, y, x, index: _map_segments(feed, y, index, lambda _, rows: _compute_softmax_max(x[rows])),
        lambda context, g, y, i: None,
        _decompose_peak,
        category="set",
    )
)


def make_shifted_exp(x: Value, index: Value) -> Value:
    """Returns `exp(x - max)` for each segment of `index`, in the form that kernels recognise as online softmax."""
    return b.pointwise("exp", x - b.gather(make("peak", x, index), index))


def _compute_softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - _compute_softmax_max(x))
    return weights / np.where(weights.sum(0) == 0, 1, weights.sum(0))


def _decompose_softmax(y: Value, x: Value, index: Value) -> Value:
    weights = make_shifted_exp(x, index)
    return weights * b.gather(1 / b.replace_zero(b.reduce(weights, index)), index)


# softmax(x, index): the softmax within each segment. A segment whose scores are all -inf gives zeros.
CORE.register_op(
    Op(
        "softmax",
        lambda x, index: _infer_float_segment_type(x, index).replace(domain=x.domain),
        lambda feed, y, x, index: _map_segment_rows(y, index, lambda rows: _compute_softmax(x[rows])),
        decomposition=_decompose_softmax,
        category="set",
    )
)


def _infer_kth_type(x: Value, k: Value, index: Value) -> Type:
    require((k.dtype, k.shape, k.domain) == ("int", (), index.target), "`kth` takes one int per segment")
    return _infer_float_segment_type(x, index)


def _evaluate_kth(feed: InterpreterInputs, y: Value, x: np.ndarray, k: np.ndarray, index: np.ndarray) -> np.ndarray:
    return _map_segments(
        feed, y, index, lambda row, rows: np.sort(x[rows], 0)[k[row]] if 0 <= k[row] < len(rows) else 0
    )


# kth(x, k, index): for each segment and feature, the k-th smallest element, counting from 0, with NaN last. It is 0 if
# k is out of range.
CORE.register_op(
    Op(
        "kth",
        _infer_kth_type,
        _evaluate_kth,
        lambda context, g, y, i: reducers.split_gradient_among_ties(
            g, y.args[0], y, *_make_gather_and_reduce(y.args[2])
        ),
        category="set",
    )
)


def _infer_rank_type(keys: Value, index: Value) -> Type:
    require(len(_infer_float_segment_type(keys, index).shape) == 1, "`rank` takes a list of keys per row")
    return Type("int", (), keys.domain)


def _compute_ranks(keys: np.ndarray) -> list[int]:
    """Returns, for each row of `keys`, the number of lexicographically greater rows. NaN counts as inf."""
    rows = np.where(np.isnan(keys), np.inf, keys).tolist()
    return [sum(other > row for other in rows) for row in rows]


# rank(keys, index): the number of rows of the same segment whose keys are lexicographically greater. NaN counts as inf.
CORE.register_op(
    Op(
        "rank",
        _infer_rank_type,
        lambda feed, y, keys, index: _map_segment_rows(y, index, lambda rows: _compute_ranks(keys[rows])),
        category="set",
    )
)


def _infer_position_type(index: Value, *, function: str) -> Type:
    require(index.type.target, "`position` takes an index")
    return Type("int", (), index.row_domain)


# position(index; function): each row's position in its segment, in storage order. `function` names the function that
# the spec called.
CORE.register_op(
    Op(
        "position",
        _infer_position_type,
        lambda feed, y, index: _map_segment_rows(y, index, lambda rows: np.arange(len(rows))),
        category="set",
        is_order_dependent=True,
    )
)


def _infer_match_type(x: Value, src: Value, dst: Value, to_src: Value, to_dst: Value) -> Type:
    require(x.dtype != "bool" and x.domain is src.row_domain is dst.row_domain, "`match` adds numbers on edges")
    require(
        (src.target, dst.target, to_src.row_domain) == (to_src.target, to_dst.target, to_dst.row_domain),
        "the endpoints differ",
    )
    return Type(x.dtype, x.shape, to_src.row_domain)


def _evaluate_match(feed: InterpreterInputs, y: Value, x: np.ndarray, *endpoints: np.ndarray) -> np.ndarray:
    src, dst, to_src, to_dst = endpoints
    sums = [x[(src == u) & (dst == v)].sum(0) for u, v in zip(to_src, to_dst, strict=True)]
    return np.array(sums, x.dtype).reshape(len(to_src), *y.shape)


# match(x, src, dst, to_src, to_dst): for each edge (to_src, to_dst), the sum of x over the edges (src, dst) with the
# same endpoints.
CORE.register_op(
    Op(
        "match",
        _infer_match_type,
        _evaluate_match,
        lambda context, g, y, i: make("match", g, *y.args[3:], *y.args[1:3]),
        category="set",
    )
)


def _infer_spread_type(x: Value, domain: Value) -> Type:
    require(x.domain is None and x.dtype != "domain" and domain.dtype == "domain", "`spread` gives a value a domain")
    return Type(x.dtype, x.shape, domain)


# spread(x, domain), standard name broadcast_rows: x, which has no domain, repeated for each row of `domain`.
CORE.register_op(
    Op(
        "spread",
        _infer_spread_type,
        lambda feed, y, x, domain: np.broadcast_to(x, (domain.size, *y.shape)),
        lambda context, g, y, i: g,
        category="set",
    )
)


def _infer_total_type(x: Value) -> Type:
    require(x.domain and x.dtype != "bool", "`total` sums numbers over a domain")
    return Type(x.dtype, x.shape)


def _infer_size_type(domain: Value) -> Type:
    require(domain.dtype == "domain", "only a domain has a size")
    return Type("int")


# total(x), standard name reduce_rows: the sum over all rows. size(domain): the row count. They are the only ops that
# combine the graphs of a batch.
CORE.register_op(
    Op("total", _infer_total_type, lambda feed, y, x: x.sum(0), lambda context, g, y, i: g, category="set")
)
CORE.register_op(Op("size", _infer_size_type, lambda feed, y, domain: np.asarray(domain.size), category="structure"))


def _infer_table_rows_type(*, size: int) -> Type:
    return make_domain_type("table", size)


def _infer_as_rows_type(table: Value, domain: Value) -> Type:
    matches = domain.category == "table" and table.domain is None and table.shape[:1] == (domain.attrs["size"],)
    require(matches, "a table's first axis becomes its rows")
    return Type(table.dtype, table.shape[1:], domain)


def _infer_as_table_type(x: Value) -> Type:
    require(x.row_domain.category == "table", "only a table's rows have a fixed number")
    return Type(x.dtype, (x.row_domain.attrs["size"], *x.shape))


def _infer_checked_type(key: Value, domain: Value, *, place: str) -> Type:
    require((key.dtype, key.shape, domain.dtype) == ("int", (), "domain"), "a key is one int per row")
    return Type("int", (), key.row_domain, domain)


def _evaluate_checked(feed: InterpreterInputs, y: Value, key: np.ndarray, domain: DomainValue) -> np.ndarray:
    out_of_range = key[(key < 0) | (key >= domain.size)]
    if len(out_of_range):
        raise IndexError(f"{y.attrs['place']}: index {out_of_range[0]} is outside a table of {domain.size} rows")
    return key


# A lookup is a gather from a table that is viewed as a domain, by a bounds-checked key.
# table_rows(; size): that domain. as_rows(table, domain): the table's first axis as rows. as_table(x): its inverse.
CORE.register_op(
    Op("table_rows", _infer_table_rows_type, lambda feed, y: DomainValue(y.attrs["size"]), category="structure")
)
CORE.register_op(
    Op(
        "as_rows",
        _infer_as_rows_type,
        lambda feed, y, x, _: x,
        lambda context, g, y, i: make("as_table", g),
        category="set",
    )
)
CORE.register_op(
    Op(
        "as_table",
        _infer_as_table_type,
        lambda feed, y, x: x,
        lambda context, g, y, i: make("as_rows", g, y.args[0].row_domain),
        category="set",
    )
)
# checked(key, domain; place), standard name bounds_check: `key` as an index into `domain`. `place` describes the lookup
# in the IndexError for a key that is out of range.
CORE.register_op(Op("checked", _infer_checked_type, _evaluate_checked, category="set"))
