"""Rewrites matmuls of a model's inputs, which may be sparse, into the form in which kernels skip zeros."""

from collections.abc import Sequence

from mpcompile.backends.llvm import heuristics
from mpcompile.backends.llvm.contractions import unstack_weights
from mpcompile.backends.llvm.gemm.sparse import MASK_BITS
from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.stages import LLVM
from mpcompile.ir.traversal import PredicateSet, topological_sort
from mpcompile.scheduling.legalize import PRODUCT_OPS, legalize_product
from mpcompile.transforms.pass_manager import make_rewrite_pass, run_passes_on_values
from mpcompile.transforms.rewriter import Rewriter, rule

_PRODUCTS = PredicateSet(lambda x: x.op in ("matmul", "contract"))


def _is_wide_input(x: Value, other_width: int) -> bool:
    """Returns whether `x` depends on no matmul and has at least twice `other_width` elements in each row."""
    return x.row_numel >= 2 * other_width and not any(y in _PRODUCTS for y in topological_sort([x], _PRODUCTS))


def _has_wide_input(y: Value) -> bool:
    if y.op == "contract":
        return bool(y.domain) and _is_wide_input(y.args[0], y.row_numel)
    return _is_wide_input(y.args[0], y.args[1].row_numel) or _is_wide_input(y.args[1], y.args[0].row_numel)


@rule(p.total_matmul("u", "v"))
def _move_input_first(_: Rewriter, y: Value, u: Value, v: Value) -> Value | None:
    """Swaps the operands of a `total_matmul` if `v` may be sparse, since only zeros of the first are skipped."""
    should_swap = v.shape[1] >= MASK_BITS and _is_wide_input(v, u.row_numel)
    return b.transpose(make("total_matmul", v, u), (1, 0)) if should_swap else None


@rule(p.op(PRODUCT_OPS).require(_has_wide_input))
def _tile_product(_: Rewriter, y: Value) -> Value:
    return legalize_product(y, heuristics.MAX_FUSED_WEIGHTS)


def legalize_values(roots: Sequence[Value]) -> Sequence[Value]:
    """Returns `roots` with matmuls of wide inputs tiled and reordered, and with large stacked weights unstacked."""
    passes = [
        make_rewrite_pass("tile-input-products", LLVM, [_tile_product]),
        make_rewrite_pass("move-inputs-first", LLVM, [_move_input_first]),
        make_rewrite_pass("unstack-weights", LLVM, [unstack_weights]),
    ]
    return run_passes_on_values(passes, roots)
