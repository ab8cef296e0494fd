"""Rewrite rules that are always profitable: constant folding, algebraic identities and layout simplifications."""

from itertools import pairwise

import numpy as np

from mpcompile.ir import InterpreterInputs, Value
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.interpret import evaluate_values
from mpcompile.ir.ops.tensor import get_concat_bounds
from mpcompile.ir.properties import is_surjective
from mpcompile.ir.stages import CORE
from mpcompile.transforms.rewriter import GreedyRewriter, Rewriter, rule

ELEMENT_OPS = [name for name, op in CORE.ops.items() if op.category == "element"]
ROW_OPS = [name for name, op in CORE.ops.items() if op.category in ("element", "row") and name != "random"]


def _is_number(x: Value) -> bool:
    return b.get_scalar_constant(x) is not None


def _is_zero_padded(x: Value) -> bool:
    return any(b.get_scalar_constant(part) == 0 for part in x.args)


@rule(p.op(ROW_OPS, p.const()))
def fold_constants(_: Rewriter, y: Value) -> Value | None:
    """Evaluates `y` if all its operands are constants and the result is no larger than the largest of them."""
    if all(x.op == "const" for x in y.args) and y.row_numel <= max(x.row_numel for x in y.args):
        return b.const(evaluate_values([y], InterpreterInputs({}))[0], y.dtype)
    return None


@rule(p.const())
def shrink_uniform_constant(_: Rewriter, y: Value) -> Value | None:
    """Replaces a constant whose elements are all equal by a broadcast scalar."""
    array = b.get_const_array(y).ravel()
    return b.const(array[0]) if y.row_numel > 1 and y.attrs["data"] == array[:1].tobytes() * y.row_numel else None


@rule(p.op(ROW_OPS))
def sink_spread(_: Rewriter, y: Value) -> Value | None:
    """Applies the op of `y` before the row broadcast (`spread`) of its operands, so that it is computed once.

    A `concat` is rewritten only if all its operands are broadcast, since they must share a domain.
    """
    if y.op == "concat" and not all(x.op == "spread" for x in y.args):
        return None
    return y.with_operands(*(x.args[0] if x.op == "spread" else x for x in y.args))


@rule(p.gather(p.spread("x")))
def drop_gather_of_spread(_: Rewriter, y: Value, x: Value) -> Value:
    """Replaces a gather of the row broadcast of `x` by a row broadcast of `x`."""
    return x


@rule(p.op(ELEMENT_OPS))
def sink_broadcast(_: Rewriter, y: Value) -> Value:
    """Applies the pointwise op of `y` before the `broadcast` of its operands."""
    return y.with_operands(*(x.args[0] if x.op == "broadcast" else x for x in y.args))


@rule(p.commutative(p.add("x", 0)) | p.sub("x", 0) | p.commutative(p.mul("x", 1)) | p.div("x", 1))
def drop_identity(_: Rewriter, y: Value, x: Value) -> Value:
    """Replaces `x + 0`, `x - 0`, `x * 1` and `x / 1` by `x`."""
    return x


@rule(p.op(["select", "where"], p.capture("condition", _is_number), "on_true", "on_false"))
def fold_constant_condition(_: Rewriter, y: Value, condition: Value, on_true: Value, on_false: Value) -> Value:
    return on_true if b.get_scalar_constant(condition) else on_false


_ELSE_BRANCH = p.select("condition", 0, "on_false")


@rule(p.commutative(p.select("condition", "on_true", 0) + (_ELSE_BRANCH | _ELSE_BRANCH * "scale")))
def join_branches(
    _: Rewriter, y: Value, condition: Value, on_true: Value, on_false: Value, scale: Value | None = None
) -> Value | None:
    """Rewrites `select(c, on_true, 0) + select(c, 0, on_false) * scale` to one `select`.

    Such sums arise from the gradients of the two branches of a selection.
    """
    number = b.get_scalar_constant(scale) if scale else 1
    return b.select(condition, on_true, on_false * number) if number is not None and np.isfinite(number) else None


@rule(p.lt(0, p.count("index")))
def fold_nonempty_test(_: Rewriter, y: Value, index: Value) -> Value | None:
    """Replaces `count(index) > 0` by true if `index` has no empty segment."""
    return b.const(True) if is_surjective(index) else None


@rule(p.reshape(p.broadcast("x")))
def drop_reshape_of_scalar(_: Rewriter, y: Value, x: Value) -> Value | None:
    """Replaces a reshaped broadcast of the one-element value `x` by a direct broadcast."""
    return b.reshape(x, ()) if x.row_numel == 1 else None


@rule(p.reshape("x"))
def merge_reshapes(_: Rewriter, y: Value, x: Value) -> Value:
    return b.reshape(x, y.shape)


@rule(p.transpose(p.transpose("x").bind("inner")))
def merge_transposes(_: Rewriter, y: Value, x: Value, inner: Value) -> Value:
    return b.transpose(x, [inner.attrs["axes"][axis] for axis in y.attrs["axes"]])


@rule(p.transpose("x"))
def replace_transpose_by_reshape(_: Rewriter, y: Value, x: Value) -> Value | None:
    """Replaces a transpose of `x` that moves only unit axes, and therefore no data, by a reshape."""
    long_axes = [axis for axis in y.attrs["axes"] if x.shape[axis] != 1]
    return b.reshape(x, y.shape) if long_axes == sorted(long_axes) else None


@rule(p.concat())
def drop_empty_parts(_: Rewriter, y: Value) -> Value | None:
    """Removes the operands of the concatenation `y` that have size 0 along its axis."""
    parts = [x for x in y.args if x.shape[y.attrs["axis"]]]
    return b.concat(parts, y.attrs["axis"]) if parts else None


@rule(p.slice(p.concat().bind("x")))
def fold_slice_of_concat(_: Rewriter, y: Value, x: Value) -> Value | None:
    """Replaces a slice that lies within one operand of the concatenation `x` by a slice of that operand."""
    axis, start, stop = y.attrs["axis"], y.attrs["start"], y.attrs["stop"]
    if x.attrs["axis"] == axis:
        for part, (low, high) in zip(x.args, get_concat_bounds(x), strict=True):
            if low <= start and stop <= high:
                return b.narrow(part, axis, start - low, stop - low)
    return None


@rule(p.slice(p.capture("x", _is_number)))
def fold_slice_of_constant(_: Rewriter, y: Value, x: Value) -> Value:
    return b.const(b.get_scalar_constant(x), y.dtype)


_ZERO_PADDED = p.concat().require(_is_zero_padded)


@rule(_ZERO_PADDED.bind("u") + _ZERO_PADDED.bind("v"))
def add_padded_parts(_: Rewriter, y: Value, u: Value, v: Value) -> Value | None:
    """Rewrites the sum of the zero-padded concatenations `u` and `v` to one concatenation of sums.

    Such sums arise from the gradients of slices.
    """
    if (u.type, u.attrs) != (v.type, v.attrs):
        return None
    axis = u.attrs["axis"]
    pieces = pairwise(np.unique(get_concat_bounds(u) + get_concat_bounds(v)).tolist())
    return b.concat([b.narrow(u, axis, *piece) + b.narrow(v, axis, *piece) for piece in pieces], axis)


@rule(p.contract("weights", "x"))
def move_weights_second(_: Rewriter, y: Value, weights: Value, x: Value) -> Value | None:
    """Swaps the operands of a contraction so that `weights`, which have no domain, come second."""
    left, right, out = b.get_subscripts(y)
    return b.contract(x, weights, f"{right},{left}->{out}") if x.domain and not weights.domain else None


@rule(p.reduce(1, "index", kind="sum"))
def replace_sum_of_ones(_: Rewriter, y: Value, index: Value) -> Value:
    """Replaces a segment sum of ones by the row counts of the segments of `index`."""
    return b.cast(b.count(index), y.dtype)


@rule(p.total(p.reshape("x")))
def sink_reshape_below_total(_: Rewriter, y: Value, x: Value) -> Value:
    """Rewrites `total(reshape(x))` to `reshape(total(x))`."""
    return b.reshape(b.total(x), y.shape)


@rule(p.transpose(p.total(p.contract("u", "v").bind("product")).bind("total")))
def fold_transpose_into_product(
    rewriter: GreedyRewriter, y: Value, u: Value, v: Value, product: Value, total: Value
) -> Value | None:
    """Folds a transpose of the global sum of a contraction into the contraction's output subscripts.

    A weight's gradient is then accumulated in the layout of the weight.
    """
    left, right, out = b.get_subscripts(product)
    transposed = "".join(out[axis] for axis in y.attrs["axes"])
    return None if rewriter.is_shared(total) else b.total(b.contract(u, v, f"{left},{right}->{transposed}"))


RULES = (
    fold_constants,
    shrink_uniform_constant,
    sink_spread,
    drop_gather_of_spread,
    sink_broadcast,
    drop_identity,
    fold_constant_condition,
    join_branches,
    fold_nonempty_test,
    drop_reshape_of_scalar,
    merge_reshapes,
    merge_transposes,
    replace_transpose_by_reshape,
    drop_empty_parts,
    fold_slice_of_concat,
    fold_slice_of_constant,
    add_padded_parts,
    move_weights_second,
    replace_sum_of_ones,
    sink_reshape_below_total,
    fold_transpose_into_product,
)
