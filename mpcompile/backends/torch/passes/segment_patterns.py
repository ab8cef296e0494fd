"""Fusion patterns for gathers and segment reductions."""

from mpcompile.backends.common.op_emitters import is_representable_literal
from mpcompile.backends.torch.passes.match_context import (
    MatchContext,
    define_ops,
    get_first_operand_type,
    match_filled_index,
)
from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.ops.reducers import get_identity
from mpcompile.ir.value import Type
from mpcompile.transforms.rewriter import rule

# segment_index(index) is a `SegmentIndex` at run time, which only the ops of the fusion patterns take.
define_ops("segment_index fill_empty_segments guard_empty_segments", get_first_operand_type)
define_ops("gather_rows", lambda x, segments: x.type.replace(domain=segments.row_domain))
define_ops("segment_counts", lambda segments: Type("int", (), segments.target))
define_ops("sum_segments compute_extremum", lambda x, segments, **attrs: x.type.replace(domain=segments.target))
define_ops("sum_neighbors", lambda x, senders, receivers, *weight: x.type.replace(domain=receivers.target))
define_ops(
    "sum_into_slots", lambda x, member, segments: Type("float", (x.row_numel, member.row_numel), segments.target)
)
define_ops("compute_edge_dot", lambda u, senders, v, receivers, shape: Type("float", shape, senders.row_domain))


@rule(p.gather())
def select_gather_rows(context: MatchContext, y: Value) -> Value | None:
    """Selects `gather_rows` for a gather of float rows with more than one element."""
    return make("gather_rows", *context.get_gather_operands(y)) if y.dtype == "float" and y.row_numel > 1 else None


@rule(p.count())
def select_segment_counts(context: MatchContext, y: Value) -> Value | None:
    """Selects the cached counts of the `SegmentIndex`, unless `y` is returned to the caller.

    The caller could overwrite them, and the backward pass sorts by them.
    """
    return None if y in context.returned_values else make("segment_counts", context.make_segment_index(y.args[0]))


def _is_per_head(narrow: Value, wide: Value) -> bool:
    """Returns whether `narrow` has one number per head of `wide`: its shape is a proper prefix, padded with ones."""
    rank = len(wide.shape)
    shapes = (wide.shape[:n] + (1,) * (rank - n) for n in range(rank))
    return narrow.domain is wide.domain and narrow.row_numel < wide.row_numel and narrow.shape in shapes


@rule(p.reduce("message", "index", kind="sum"))
def select_sum_neighbors(context: MatchContext, y: Value, message: Value, index: Value) -> Value | None:
    """Selects `sum_neighbors` for a segment sum of gathered rows, unweighted or with one weight per head."""
    if y.dtype != "float" or y.row_numel < 2 or not context.has_single_use(message):
        return None
    *weights, rows = sorted(message.args, key=lambda x: x.row_numel) if context.can_fuse(message, "mul") else [message]
    if rows.op != "gather" or rows.shape != y.shape or not all(_is_per_head(x, rows) for x in weights):
        return None
    return make(
        "sum_neighbors",
        *context.get_gather_operands(rows),
        context.make_segment_index(index),
        *(context.rewritten[x] for x in weights),
    )


@rule(p.reduce(p.select("member", "x", 0).bind("message"), "index", kind="sum"))
def select_sum_into_slots(
    context: MatchContext, y: Value, member: Value, x: Value, message: Value, index: Value
) -> Value | None:
    """Selects `sum_into_slots` for a segment sum that adds each row to some slots of a last axis, as in `top_k`.

    This avoids a copy of the row for every slot.
    """
    if y.dtype != "float" or not context.has_single_use(message):
        return None
    if not (x.domain and member.domain) or min(x.row_numel, member.row_numel) < 2:
        return None
    if x.shape[-1] != 1 or member.shape[-1] != member.row_numel:
        return None
    return b.reshape(
        make("sum_into_slots", context.rewritten[x], context.rewritten[member], context.make_segment_index(index)),
        y.shape,
    )


@rule(p.reduce("x", "index", kind="sum"))
def select_sum_segments(context: MatchContext, y: Value, x: Value, index: Value) -> Value | None:
    """Selects `sum_segments` for a segment sum of float rows with more than one element."""
    is_match = y.dtype == "float" and y.row_numel > 1
    return (
        make(
            "sum_segments",
            context.rewritten[x],
            context.make_segment_index(index),
            exposed=context.may_alias_caller_memory(x),
        )
        if is_match
        else None
    )


@rule(p.reduce())
def select_extremum(context: MatchContext, y: Value) -> Value | None:
    """Selects `compute_extremum` for a float segment maximum or minimum that needs no NaN-safe gradient."""
    reduction_type = y.attrs["kind"]
    if reduction_type not in ("max", "min") or y.dtype != "float" or y in context.nan_safe_values:
        return None
    return make(
        "compute_extremum",
        context.rewritten[y.args[0]],
        context.make_segment_index(y.args[1]),
        reduction_type=f"a{reduction_type}",
        empty=get_identity(reduction_type, "float"),
    )


@rule(p.collapse() | p.contract())
def select_edge_dot(context: MatchContext, y: Value) -> Value | None:
    """Selects `compute_edge_dot` for the per-head dot products of two gathered rows."""
    product = y.args[0] if y.op == "collapse" else y
    if y.op == "collapse":
        summed = y if y.attrs["kind"] == "sum" and context.can_fuse(product, "mul") else None
    else:
        left, right, out = b.get_subscripts(y)
        is_match = left == right and left.startswith(out) and y not in context.nan_safe_values
        summed = b.reshape(y, y.shape + (1,) * (len(left) - len(out))) if is_match else None
    if not summed or y.dtype != "float" or not all(x.op == "gather" and _is_per_head(summed, x) for x in product.args):
        return None
    u, v = product.args
    if u.shape != v.shape or not (context.has_single_use(u) or context.has_single_use(v)):
        return None
    return b.reshape(
        make("compute_edge_dot", *context.get_gather_operands(u), *context.get_gather_operands(v), shape=summed.shape),
        y.shape,
    )


@rule(p.select())
def select_fill_empty_segments(context: MatchContext, y: Value) -> Value | None:
    """Selects the cheapest code that fills the empty segments of a value with a number.

    The fill is merged into a preceding extremum or fill. If no result reads the filled rows, it runs only under
    autograd.
    """
    index, empty = match_filled_index(y), b.get_scalar_constant(y.args[2])
    if index is None or empty is None or not is_representable_literal(empty):
        return None
    x, segments = context.rewritten[y.args[1]], context.make_segment_index(index)
    is_filled = x.op in ("compute_extremum", "fill_empty_segments") and x.args[1] is segments
    if is_filled and (context.has_single_use(y.args[1]) or repr(x.attrs["empty"]) == repr(empty)):
        return x.with_attrs(empty=empty)
    if empty == 0 and context.reading_indices[y] == {index}:
        return make("guard_empty_segments", x, segments)
    return make("fill_empty_segments", x, segments, empty=empty)


RULES = (
    select_gather_rows,
    select_segment_counts,
    select_sum_neighbors,
    select_sum_into_slots,
    select_sum_segments,
    select_extremum,
    select_edge_dot,
    select_fill_empty_segments,
)
