"""Fusion patterns for pointwise arithmetic, linear layers and slices."""

import itertools

from mpcompile.backends.common.op_emitters import is_representable_literal
from mpcompile.backends.torch.passes.match_context import MatchContext, define_ops, get_first_operand_type
from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.composites import match_linear, split_bias
from mpcompile.ir.properties import is_positive
from mpcompile.transforms.rewriter import rule

# parts(x; axis, sizes) is a tuple at run time, and its only user is the op `part`.
define_ops("parts replace_nan add_linear positive_root", get_first_operand_type)
define_ops("part", lambda parts, number, shape: parts.type.replace(shape=shape))
define_ops("linear", lambda x, weight, bias: x.type.replace(shape=(*x.shape[:-1], weight.shape[0])))


@rule(p.sqrt())
def select_positive_root(context: MatchContext, y: Value) -> Value | None:
    """Selects plain `sqrt` for a provably positive operand, where the derivatives need no special case at 0."""
    return (
        make("positive_root", context.rewritten[y.args[0]])
        if is_positive(y.args[0]) and y not in context.nan_safe_values
        else None
    )


@rule(p.mul() | p.div())
def materialize_nan_safe_number(context: MatchContext, y: Value) -> Value | None:
    """Makes the Python number operands of a NaN-safe product `y` tensors, since `apply_nan_safe` takes only tensors."""
    if y not in context.nan_safe_values or all(x.op != "number" for x in y.args):
        return None
    return y.with_operands(
        *(b.detach(context.rewritten[x]) if x.op == "number" else context.rewritten[x] for x in y.args)
    )


@rule(p.select(p.eq("x", "x"), p.detach("x"), "fill"))
def select_replace_nan(context: MatchContext, y: Value, x: Value, fill: Value) -> Value | None:
    """Selects `nan_to_num` for `select(x == x, detach(x), fill)` with a literal `fill`."""
    number = b.get_scalar_constant(fill)
    is_match = x.type == y.type and number is not None and is_representable_literal(number)
    return make("replace_nan", context.rewritten[x], number=number) if is_match else None


def _match_linear_operands(context: MatchContext, product: Value) -> tuple[Value, Value] | None:
    """Returns the input and the weight of `product` as `F.linear` takes them, or None if it is no fusible linear op."""
    linear = match_linear(product) if context.can_fuse(product, "contract") else None
    if linear is None:
        return None
    x, weight = context.rewritten[linear.x], context.rewritten[linear.weight]
    if not linear.is_input_major:
        return x, weight
    return x, weight.args[0] if weight.op == "transpose" else b.transpose(weight, (1, 0))


@rule(p.add())
def fuse_linear_bias(context: MatchContext, y: Value) -> Value | None:
    """Fuses a linear op and the addition of its bias into one `F.linear` call."""
    product, bias = split_bias(y)
    return (
        make("linear", *operands, context.rewritten[bias])
        if bias and (operands := _match_linear_operands(context, product))
        else None
    )


@rule(p.add())
def fuse_add_linear(context: MatchContext, y: Value) -> Value | None:
    """Fuses a linear op and its addition to another per-row value into one `addmm` call."""
    if not y.domain or len(y.shape) != 1 or y.args[0].type != y.args[1].type or y.args[0] is y.args[1]:
        return None
    for start, product in (y.args, y.args[::-1]):
        if operands := _match_linear_operands(context, product):
            return make("add_linear", context.rewritten[start], *operands)
    return None


@rule(p.slice())
def combine_slices(context: MatchContext, y: Value) -> Value | None:
    """Replaces disjoint slices of one value with one `split`, whose gradient is a `cat`, not a sum of padded copies."""
    x, axis = y.args[0], y.attrs["axis"]
    slices = (other for other in context.users[x] if other.op == "slice" and other.attrs["axis"] == axis)
    spans = {(other.attrs["start"], other.attrs["stop"]) for other in slices}
    intervals = list(itertools.pairwise(sorted({0, x.shape[axis], *itertools.chain(*spans)})))
    if y.dtype != "float" or len(spans) < 2 or not spans <= set(intervals) or y in context.returned_values:
        return None
    parts = make(
        "parts",
        context.rewritten[x],
        axis=axis + x.num_row_dims,
        sizes=tuple(stop - start for start, stop in intervals),
    )
    return make("part", parts, number=intervals.index((y.attrs["start"], y.attrs["stop"])), shape=y.shape)


RULES = (
    select_positive_root,
    materialize_nan_safe_number,
    select_replace_nan,
    fuse_linear_bias,
    fuse_add_linear,
    combine_slices,
)
