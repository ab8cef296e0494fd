"""Rewrite rules that split, merge and reorder linear maps to reduce the computation per edge."""

import string
from collections.abc import Iterator

from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.ops.tensor import get_concat_bounds
from mpcompile.ir.properties import has_smaller_target
from mpcompile.ir.traversal import PredicateSet, topological_sort
from mpcompile.transforms.algebra import (
    FLOAT_SEGMENT_SUM,
    LINEAR_MAP,
    Term,
    apply_linear_map,
    flatten_product,
    flatten_sum,
    is_linear_map,
    multiply_factors,
    strip_reshape,
    sum_terms,
)
from mpcompile.transforms.hoist import mask_unused_rows
from mpcompile.transforms.rewriter import GreedyRewriter, Rewriter, rule

_MIN_HOISTED_FEATURES = 8
"""With fewer input features, computing a linear map per edge costs about as much as loading its result."""
_POSITION_OPS = {"gather", "reshape", "transpose", "slice", "concat", "add", "sub", "reduce", "mul", "div", "select"}
_SUM = p.add() | p.sub()


def _depends_on_points(rewriter: GreedyRewriter, x: Value) -> bool:
    """Returns whether `x` is computed from a point input by data movement and basic arithmetic only."""
    others = PredicateSet(lambda value: value.op not in _POSITION_OPS)
    return bool(rewriter.points) and any(value in rewriter.points for value in topological_sort([x], others))


def _is_hoistable(rewriter: GreedyRewriter, x: Value) -> bool:
    """Returns whether a linear map of `x` can be hoisted above the gathers that `x` is a sum of.

    Points must be subtracted before the map, or their offset from the origin would cost precision.
    """
    parts = [part for _, part in flatten_sum(x)]
    if not all(part.op == "gather" and has_smaller_target(part.args[1]) and part.shape == x.shape for part in parts):
        return False
    return len(parts) == 1 or (x.row_numel >= _MIN_HOISTED_FEATURES and not _depends_on_points(rewriter, x))


@rule(p.contract(p.concat().bind("x"), "weights").require(is_linear_map))
def split_linear_over_concat(rewriter: GreedyRewriter, y: Value, x: Value, weights: Value) -> Value | None:
    """Splits a linear map of the concatenation `x` into a sum of maps of its parts, if one can then be hoisted."""
    left, right, out = b.get_subscripts(y)
    axis = x.attrs["axis"]
    is_hoistable = [
        _is_hoistable(rewriter, part) or part.op == "spread" or _should_apply_linear_first(rewriter, part, y)
        for part in x.args
    ]
    if left[axis] in out or not any(is_hoistable) or x.row_numel < _MIN_HOISTED_FEATURES:
        return None
    pieces = [
        (part, b.narrow(weights, right.index(left[axis]), *span))
        for part, span in zip(x.args, get_concat_bounds(x), strict=True)
    ]
    products = [
        y.with_operands(*piece) for piece, should_hoist in zip(pieces, is_hoistable, strict=True) if should_hoist
    ]
    if remaining := [piece for piece, should_hoist in zip(pieces, is_hoistable, strict=True) if not should_hoist]:
        parts, blocks = zip(*remaining, strict=True)
        products.append(y.with_operands(b.concat(parts, axis), b.concat(blocks, right.index(left[axis]))))
    return sum_terms((1, product) for product in products)


@rule(p.contract(_SUM.bind("x")).require(is_linear_map))
def split_linear_over_sum(rewriter: GreedyRewriter, y: Value, x: Value) -> Value | None:
    """Distributes a linear map over the terms of the sum `x`, if they can then be hoisted."""
    return (
        sum_terms((sign, apply_linear_map(y, part)) for sign, part in flatten_sum(x))
        if _is_hoistable(rewriter, x)
        else None
    )


def _has_product(x: Value) -> bool:
    """Returns whether one of the terms of the sum `x` is a contraction."""
    return any(part.op == "contract" for _, part in flatten_sum(strip_reshape(x)))


@rule(_SUM)
def collect_products(_: Rewriter, y: Value) -> Value | None:
    """Adds the products in the sum `y` that are gathered by the same index, and the bias, before the gather.

    Each edge then loads one row instead of one per product.
    """
    groups: dict[Value, list[Term]] = {}
    constants: list[Term] = []
    others: list[Term] = []
    for sign, x in flatten_sum(y):
        if x.op == "gather" and x.shape == y.shape and has_smaller_target(x.args[1]) and _has_product(x.args[0]):
            groups.setdefault(x.args[1], []).append((sign, x.args[0]))
        else:
            (constants if x.domain is None and x.op != "const" else others).append((sign, x))
    if not groups or not (constants or any(len(group) > 1 for group in groups.values())):
        return None
    next(iter(groups.values())).extend(constants)
    return sum_terms([*((1, b.gather(sum_terms(group), index)) for index, group in groups.items()), *others])


@rule(_SUM)
def merge_linear_maps(rewriter: GreedyRewriter, y: Value) -> Value | None:
    """Merges two linear maps of the same input in the sum `y` into one map with the sum of their weights."""
    parts = flatten_sum(y)
    seen: dict[tuple[Value, str, tuple[int, ...]], int] = {}
    for i, (sign, x) in enumerate(parts):
        if is_linear_map(x) and not rewriter.is_shared(x):
            first = seen.setdefault((x.args[0], x.attrs["spec"], x.shape), i)
            if first != i:
                weights = sum_terms([(parts[first][0], parts[first][1].args[1]), (sign, x.args[1])])
                return sum_terms(
                    [(1, x.with_operands(x.args[0], weights)), *(t for j, t in enumerate(parts) if j not in (i, first))]
                )
    return None


@rule(p.contract("u", "v"))
def reassociate_edge_network(_: Rewriter, y: Value, u: Value, v: Value) -> Value | None:
    """Rewrites `h @ reshape(a @ W + c)` to `outer(a, h) @ W + h @ c`, which creates no weight matrix per edge."""
    left, right, out = b.get_subscripts(y)
    if u.row_numel > v.row_numel:
        u, v, left, right = v, u, right, left
    parts = flatten_sum(strip_reshape(v))
    maps = [x for _, x in parts if x.domain]
    if not (u.domain and len(maps) == 1 and is_linear_map(maps[0]) and maps[0].row_numel == v.row_numel):
        return None
    a, weights = maps[0].args
    a_subscripts, weight_subscripts = b.get_subscripts(maps[0])[:2]
    if (
        len(a.shape) != 1
        or len(weights.shape) != 2
        or a.row_numel * u.row_numel >= v.row_numel * 2
        or set(left) & set(out)
    ):
        return None
    k = next(subscript for subscript in string.ascii_lowercase if subscript not in left + right)
    if weight_subscripts[0] != a_subscripts:
        weights = b.transpose(weights, (1, 0))
    outer = b.reshape(a, a.shape + (1,) * len(u.shape)) * b.reshape(u, (1, *u.shape))
    product = b.contract(outer, b.reshape(weights, a.shape + v.shape), f"{k}{left},{k}{right}->{out}")

    def contract_with_constant(c: Value) -> Value:
        return b.contract(u, b.reshape(b.broadcast(c, maps[0].shape), v.shape), f"{left},{right}->{out}")

    return sum_terms((sign, product if x.domain else contract_with_constant(x)) for sign, x in parts)


def _estimate_segment_sum_cost(rewriter: GreedyRewriter, x: Value, feature_count: int) -> int:
    """Returns the cost of a segment sum of `x` with `feature_count` features, doubled if `x` needs a gradient."""
    return feature_count * (2 if rewriter.requires_grad(x) else 1)


def _sink_linear_maps_below_gather(rewriter: GreedyRewriter, x: Value, index: Value) -> list[Term] | None:
    """Returns the terms of the gather `x` as linear maps of gathered inputs, or None if that is unprofitable.

    It is profitable if summing those inputs over the segments of `index` is cheaper than summing `x`.
    """
    if x.op != "gather" or x.args[0].row_domain.info.estimated_row_count < index.target.info.estimated_row_count:
        return None
    source, gather_index = x.args
    parts = flatten_sum(source)
    maps = [part for _, part in parts if part.domain]
    if any(map(rewriter.is_shared, [x, source, *maps])) or not all(map(is_linear_map, maps)):
        return None
    if sum(
        _estimate_segment_sum_cost(rewriter, m.args[0], m.args[0].row_numel) for m in maps
    ) >= _estimate_segment_sum_cost(rewriter, x, x.row_numel):
        return None
    return [
        (sign, apply_linear_map(part, b.gather(part.args[0], gather_index)) if part.domain else part)
        for sign, part in parts
    ]


@rule(FLOAT_SEGMENT_SUM)
def apply_linear_after_segment_sum(rewriter: GreedyRewriter, y: Value, x: Value, index: Value) -> Value | None:
    """Rewrites `sum(s * (m @ W + c))` to `sum(s * m) @ W + sum(s * c)`, where `s` is a scalar per row."""
    if not has_smaller_target(index):
        return None
    *scalars, message = sorted(flatten_product(x), key=lambda f: f.row_numel)
    if any(s.row_numel != 1 for s in scalars) or (rewriter.is_shared(message) and message.op != "gather"):
        return None
    parts = _sink_linear_maps_below_gather(rewriter, message, index) or flatten_sum(message)
    hoisted = [(sign, m) for sign, m in parts if is_linear_map(m) and not rewriter.is_shared(m)]
    if not hoisted:
        return None

    def make_weighted_sum(m: Value) -> Value:
        return b.reduce(multiply_factors([*(b.reshape(s, ()) for s in scalars), m]), index)

    remaining = [term for term in parts if term not in hoisted]
    rest = [(1, make_weighted_sum(sum_terms(remaining)))] if remaining else []
    return sum_terms([*((sign, apply_linear_map(m, make_weighted_sum(m.args[0]))) for sign, m in hoisted), *rest])


def _get_linear_operand_indices(x: Value) -> list[int]:
    """Returns the indices of the operands of `x` to which a linear map of `x` can be applied instead."""
    if x.op in ("add", "sub") and all(arg.domain and arg.shape == x.shape for arg in x.args):
        return [0, 1]
    if x.op == "reduce" and x.attrs["kind"] == "sum":
        return [0]
    if x.op in ("mul", "div") and x.args[1].row_numel == 1 and x.args[0].domain:
        return [0]
    if x.op == "mul" and x.args[0].row_numel == 1 and x.args[1].domain:
        return [1]
    return [1] if x.op == "select" and x.args[0].row_numel == 1 and b.get_scalar_constant(x.args[2]) == 0 else []


def _find_linear_sources(rewriter: GreedyRewriter, x: Value, depth: int = 8) -> Iterator[tuple[Value, bool]]:
    """Yields each value that `x` is a linear combination of, and whether `x` reads it through a gather."""
    if x.op == "gather":
        yield x.args[0], True
    elif depth and _get_linear_operand_indices(x) and not rewriter.is_shared(x):
        for i in _get_linear_operand_indices(x):
            yield from _find_linear_sources(rewriter, x.args[i], depth - 1)
    else:
        yield x, False


def _should_apply_linear_first(rewriter: GreedyRewriter, x: Value, y: Value) -> bool:
    """Returns whether `x` is a neighbour sum of one value, and is cheaper after the linear map `y` than before."""
    sources = list(_find_linear_sources(rewriter, x))
    source = sources[0][0]
    if (
        any(other is not source for other, _ in sources)
        or source.domain is not y.domain
        or len(y.shape) != len(x.shape)
    ):
        return False
    is_cheaper = _estimate_segment_sum_cost(rewriter, y, y.row_numel) < _estimate_segment_sum_cost(
        rewriter, source, source.row_numel
    )
    return is_cheaper and x.row_numel > 1 and any(is_gathered for _, is_gathered in sources)


@rule(LINEAR_MAP)
def apply_linear_before_segment_sum(rewriter: GreedyRewriter, y: Value, x: Value, weights: Value) -> Value | None:
    """Moves the linear map `y` before the neighbour sum `x`, if that reduces the estimated cost of the sum."""
    if not _should_apply_linear_first(rewriter, x, y):
        return None
    sources = list(_find_linear_sources(rewriter, x))
    source, read_directly = sources[0][0], not all(is_gathered for _, is_gathered in sources)

    def push_linear_map(x: Value) -> Value:
        if x is source:
            return apply_linear_map(y, x)
        if x.op == "gather":
            return b.gather(
                apply_linear_map(y, source if read_directly else mask_unused_rows(rewriter, source, x.args[1])),
                x.args[1],
            )
        return x.with_operands(
            *(push_linear_map(arg) if i in _get_linear_operand_indices(x) else arg for i, arg in enumerate(x.args))
        )

    return push_linear_map(x)


RULES = (
    split_linear_over_concat,
    split_linear_over_sum,
    collect_products,
    merge_linear_maps,
    reassociate_edge_network,
    apply_linear_after_segment_sum,
    apply_linear_before_segment_sum,
)
