"""Rewrites scheduler-legalized values into the ops that the GPU runs.

The rules inspect only a value and its operands, so a gradient shares their results with its forward pass.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from mpcompile.backends.triton import extern_kernels, gemm, heuristics, nan_safe_rewrites, weight_gradients  # noqa: F401 (they define ops)
from mpcompile.backends.triton.blocks import get_padded_numel
from mpcompile.backends.triton.precision import Precision, is_half, round_half
from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir.stages import TRITON
from mpcompile.ir.traversal import PredicateSet, rebuild_values, substitute_values, topological_sort
from mpcompile.scheduling.dependency_levels import is_fusable
from mpcompile.scheduling.loop_ir import TILED_OPS
from mpcompile.transforms.algebra import strip_reshape
from mpcompile.transforms.pass_manager import make_value_pass, run_passes_on_values


class ProductOptions(NamedTuple):
    """The options that determine how matmuls run."""

    precision: Precision
    fuse_on_edges: bool = False
    """Whether matmuls on edges run inside fused kernels if they fit, which is slower but materialises no operand."""
    use_cublas: bool = False
    """Whether matmuls with more than `heuristics.MAX_NARROW_WEIGHTS` weights are extern kernels."""


def _is_too_wide(*values: Value) -> bool:
    """Returns whether a padded row of any of `values` exceeds the elements that one lane can hold."""
    return max(get_padded_numel(x.shape) for x in values) > heuristics.MAX_BLOCK_WIDTH


def _fits_in_fused_kernel(y: Value) -> bool:
    """Returns whether the matmul `y` is on edges and narrow enough to run inside a fused kernel.

    Values on nodes are materialised anyway, so fusing their matmuls gains nothing.
    """
    widest = max(get_padded_numel(x.shape) for x in (y, *y.args) if x.domain)
    is_within_limits = (
        widest <= heuristics.MAX_FUSED_FACTOR_WIDTH and get_padded_numel(y.shape) <= heuristics.MAX_FUSED_TOTAL_WIDTH
    )
    return is_within_limits and not y.args[0].row_domain.info.is_low_cardinality


def _round_operand(x: Value, precision: Precision) -> Value:
    """Returns `x` rounded to bfloat16 if `precision` is `bf16` and its rows fit in a kernel, or else unchanged."""
    return round_half(x) if precision == "bf16" and not _is_too_wide(strip_reshape(x)) else x


def _build_gemm(x: Value, weights: Value, precision: Precision, *counts: Value) -> Value:
    return make("gemm", _round_operand(x, precision), weights, *counts, precision=precision)


def _remove_guard(u: Value, v: Value) -> tuple[Value, Value, int | None]:
    """Returns the operands `u` and `v` of a `total_matmul` without their NaN guard, and the cotangent's index.

    The index is None if neither operand has a guard.
    """
    if x := nan_safe_rewrites.strip_guard(u, v):
        return u, x, 0
    return (x, v, 1) if (x := nan_safe_rewrites.strip_guard(v, u)) else (u, v, None)


def _build_total_gemm(u: Value, v: Value, cotangent: int | None, precision: Precision, *counts: Value) -> Value:
    operands = (_round_operand(b.with_rank(x, 2), precision) for x in (u, v))
    return make("total_gemm", *operands, *counts, precision=precision, cotangent=cotangent)


def _permute_rows(x: Value, permutation: Value) -> Value:
    """Returns `gather(x, permutation)`, with the permutation pushed through the pointwise ops and gathers in `x`."""

    def is_operand(y: Value) -> bool:
        return not y.domain or y.row_numel < x.row_numel or not (y.op_category == "element" or y.op == "reshape")

    def permute_operand(y: Value) -> Value:
        if y.op == "gather":
            return b.gather(y.args[0], b.gather(y.args[1], permutation))
        return b.gather(y, permutation) if y.domain else y

    operands = filter(is_operand, topological_sort([x], PredicateSet(is_operand)))
    return substitute_values([x], {y: permute_operand(y) for y in operands})[0]


def _legalize_typed_product(y: Value, precision: Precision) -> Value:
    """Returns `y` as a grouped GEMM if it is a `kind_product` or `kind_total` of vectors, or else unchanged."""
    (left, right, out), (u, v, counts) = b.get_subscripts(y), y.args
    if u.op != "gather" or len(left) != 1:
        return y
    permutation = u.args[1]
    if y.op == "kind_product" and len(out) == 1 and sorted(right) == sorted(left + out) and left != out:
        table = b.transpose(v.args[0], (0, 1, 2) if right == left + out else (0, 2, 1))
        rows = b.with_rank(_permute_rows(u.args[0], permutation), 2)
        return b.reshape(_build_gemm(rows, table, precision, counts), y.shape)
    if y.op == "kind_total" and len(right) == 1 and len(out) == 2 and v.op == "gather" and v.args[1] is permutation:
        u, v, cotangent = _remove_guard(*(x.args[0] for x in ((u, v) if out == left + right else (v, u))))
        total = _build_total_gemm(
            _permute_rows(u, permutation), _permute_rows(v, permutation), cotangent, precision, counts
        )
        return make("as_rows", total, y.row_domain)
    return y


def _round_neighbors(y: Value) -> Value:
    """Returns the segment sum `y` of gathered rows with a bfloat16 operand, if that derives from bfloat16 anyway."""
    x, index = y.args[0].args

    def is_search_boundary(z: Value) -> bool:
        return is_half(z) or z.row_numel != x.row_numel or not (z.op_category == "element" or z.op == "reshape")

    if x.row_numel >= heuristics.MIN_HALF_WIDTH and any(
        map(is_half, topological_sort([x], PredicateSet(is_search_boundary)))
    ):
        return y.with_operands(b.gather(round_half(x), index), y.args[1])
    return y


def _round_activation(y: Value) -> Value:
    """Returns `y` with the bfloat16 rounding that autocast applies to a matmul plus its bias.

    The sign of a `relu` is read from its rounded copy, and neighbour sums may gather rounded rows.
    """
    if y.op == "add" and any(strip_reshape(x).op == "gemm" for x in y.args) and not all(x.domain for x in y.args):
        return round_half(y)
    if y.op == "lt" and b.get_scalar_constant(y.args[0]) == 0 and y.args[1].op == "relu" and y.domain:
        return y.with_operands(y.args[0], round_half(y.args[1]))
    if y.op == "reduce" and y.attrs["kind"] == "sum" and y.dtype == "float" and y.args[0].op == "gather":
        return _round_neighbors(y)
    return y


def _legalize_value(value: Value, args: tuple[Value, ...], options: ProductOptions) -> Value:
    """Returns `value`, with the legalized operands `args`, in the ops that the GPU runs."""
    y, precision = value.with_operands(*args), options.precision
    if y.op in TILED_OPS:
        if options.fuse_on_edges and _fits_in_fused_kernel(y):
            return y
        u, v = args
        if options.use_cublas and u.shape[1] * v.shape[1] > heuristics.MAX_NARROW_WEIGHTS:
            return make("by_torch", u, v, inner=y.op)
        return _build_gemm(u, v, precision) if y.op == "matmul" else _build_total_gemm(*_remove_guard(u, v), precision)
    if y.op in ("kind_product", "kind_total"):
        return _legalize_typed_product(y, precision)
    if y.op == "reduce" and y.attrs["kind"] == "sum" and (args[0].op, args[1].op) == ("ids", "order"):
        return make("invert_permutation", args[1])
    if is_fusable(y) and _is_too_wide(y, *args):
        return make("by_torch", *args, inner=y.op, **y.attrs)
    if y.op == "mul":
        return nan_safe_rewrites.simplify_guarded_product(y)
    return _round_activation(y) if precision == "bf16" else y


def legalize(roots: Sequence[Value], options: ProductOptions) -> list[Value]:
    """Returns `roots` in the ops that the GPU runs."""
    map_values = functools.partial(rebuild_values, rebuild_value=functools.partial(_legalize_value, options=options))
    return run_passes_on_values([make_value_pass("legalize-for-gpu", TRITON, map_values)], roots)
