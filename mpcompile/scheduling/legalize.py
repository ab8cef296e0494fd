"""Lowers values and rewrites them into the ops that kernels support.

Each value's legal form depends only on that value, so the backward pass shares it with the forward pass.
"""

import math
from collections.abc import Sequence

import numpy as np

from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.ops.inputs import HASH_STEP
from mpcompile.ir.stages import KERNEL, OPTIMIZED
from mpcompile.lowering import FUSE_TOTALS, make_lowering_pass, make_segment_matmul_pass
from mpcompile.transforms.attention import ATTENTION_OPS
from mpcompile.transforms.loop_invariant_motion import hoist_from_scans
from mpcompile.transforms.pass_manager import make_rewrite_pass, make_value_pass, run_passes_on_values
from mpcompile.transforms.rewriter import Rewriter, RewriteRule, rule
from mpcompile.transforms.simplify import merge_reshapes

_MIN_TILED_DIMENSION = 8
"""A matmul with a smaller dimension is computed row by row, since a tile would not fill its registers."""
_SEGMENT_MATMUL_MIN_NUMEL, _SEGMENT_MATMUL_MAX_TYPES = 8192, 64
MAX_CACHED_WEIGHT_NUMEL = 2**18
"""Weights with more elements do not stay in cache."""
PRODUCT_OPS = ("contract", "total_product")


def _arrange_axes(x: Value, subscripts: str, target_subscripts: str) -> Value:
    """Returns `x`, whose axes are `subscripts`, transposed to `target_subscripts` with unit axes for those it lacks."""
    x = b.transpose(x, [subscripts.index(subscript) for subscript in target_subscripts if subscript in subscripts])
    sizes = iter(x.shape)
    return b.reshape(x, [next(sizes) if subscript in subscripts else 1 for subscript in target_subscripts])


class _Contraction:
    """The einsum subscripts of the contraction `y`, classified as contracted, left free or right free."""

    def __init__(self, y: Value) -> None:
        self.y = y
        self.left, self.right, self.out = b.get_subscripts(y)
        self.sizes = dict(zip(self.left + self.right, y.args[0].shape + y.args[1].shape, strict=True))
        self.contracted = "".join(c for c in self.left if c not in self.out)
        self.left_free = "".join(c for c in self.out if c not in self.right)
        self.right_free = "".join(c for c in self.out if c not in self.left)
        self.is_batched = len(self.left_free + self.right_free) < len(self.out)

    def count_elements(self, subscripts: str) -> int:
        """Returns the product of the sizes of the axes `subscripts`."""
        return math.prod(self.sizes[c] for c in subscripts)

    def make_operand_matrix(self, i: int, rows: str, columns: str) -> Value:
        """Returns operand `i` as a matrix, with the subscripts `rows` and `columns` each flattened to one axis."""
        x = _arrange_axes(self.y.args[i], (self.left, self.right)[i], rows + columns)
        return b.reshape(x, (self.count_elements(rows), self.count_elements(columns)))

    def restore_output_axes(self, x: Value, subscripts: str) -> Value:
        """Returns `x`, whose elements are laid out by `subscripts`, in the shape and axis order of the result."""
        return _arrange_axes(b.reshape(x, [self.sizes[c] for c in subscripts]), subscripts, self.out)

    def make_multiply_reduce(self) -> Value:
        """Returns the contraction as a broadcast multiplication followed by a sum over the contracted axes.

        The longest axis goes last, where kernels vectorise, unless an operand or the result already spans all axes and
        so determines the layout.
        """
        u, v = self.y.args
        row_operands = [(x.row_numel, subscripts) for x, subscripts in ((u, self.left), (v, self.right)) if x.domain]
        order = "".join(sorted(self.sizes, key=self.sizes.__getitem__))
        row_numel, layout = max([*row_operands, (self.y.row_numel, self.out)])
        if row_numel == self.count_elements(order):
            order = "".join(c for c in order if c not in layout) + layout
        product = _arrange_axes(u, self.left, order) * _arrange_axes(v, self.right, order)
        summed = b.collapse(product, "sum", [order.index(c) for c in self.contracted])
        return self.restore_output_axes(summed, "".join(c for c in order if c in self.out))


def _legalize_contract(y: Value, max_weight_numel: int) -> Value:
    """Returns the contraction `y` as a tiled `matmul` or a multiply-reduce, or unchanged for an extern call.

    Unbatched weights with more than `max_weight_numel` elements are not tiled.
    """
    if not y.domain:
        return y
    axes = _Contraction(y)
    k, m = axes.count_elements(axes.contracted), axes.count_elements(axes.right_free)
    if y.args[1].domain or not y.args[0].domain or min(k, m) < _MIN_TILED_DIMENSION or not y.row_numel:
        return axes.make_multiply_reduce()
    if axes.is_batched:
        return y if y.domain.info.is_low_cardinality else axes.make_multiply_reduce()
    if k * m > max_weight_numel:
        return y
    product = make(
        "matmul",
        axes.make_operand_matrix(0, axes.left_free, axes.contracted),
        axes.make_operand_matrix(1, axes.contracted, axes.right_free),
    )
    return axes.restore_output_axes(product, axes.left_free + axes.right_free)


def _legalize_total_product(y: Value, max_weight_numel: int) -> Value:
    """Returns the `total_product` `y` as a tiled `total_matmul` or a global sum, or unchanged for an extern call.

    An unbatched result with more than `max_weight_numel` elements is not tiled.
    """
    axes = _Contraction(y)
    u, v = y.args
    k, m = axes.count_elements(axes.left_free), axes.count_elements(axes.right_free)
    if not (u.domain and v.domain):
        return b.total(_legalize_contract(make("contract", u, v, **y.attrs), max_weight_numel))
    is_below_tile_size = min(k, m) < _MIN_TILED_DIMENSION or not u.row_numel
    if is_below_tile_size or (axes.is_batched and not u.row_domain.info.is_low_cardinality):
        # The terms are never materialised, so their longest axis can go last, where kernels vectorise.
        order = "".join(sorted(axes.out, key=axes.sizes.__getitem__))
        terms = _Contraction(b.contract(u, v, f"{axes.left},{axes.right}->{order}")).make_multiply_reduce()
        return axes.restore_output_axes(b.total(terms), order)
    if axes.is_batched or k * m > max_weight_numel:
        return y
    sides = [(0, axes.left_free), (1, axes.right_free)]
    if axes.out[0] in axes.right_free:
        sides.reverse()
    product = make(
        "total_matmul", *(axes.make_operand_matrix(i, axes.contracted, subscripts) for i, subscripts in sides)
    )
    return axes.restore_output_axes(product, sides[0][1] + sides[1][1])


def legalize_product(y: Value, max_weight_numel: int) -> Value:
    """Returns the product `y` in kernel ops, or unchanged if its weights exceed `max_weight_numel` elements."""
    return (_legalize_contract if y.op == "contract" else _legalize_total_product)(y, max_weight_numel)


@rule(p.gather("x", "index"))
def _compose_gathers(_: Rewriter, y: Value, x: Value, index: Value) -> Value:
    """Moves a gather through reshapes and other gathers, so that its source `x` need not be materialised."""
    return _gather_through_views(x, index)


def _gather_through_views(x: Value, index: Value) -> Value:
    """Returns `gather(x, index)`, composed with the reshapes and low-cardinality gathers that produce `x`."""
    if x.op == "reshape":
        return b.reshape(_gather_through_views(x.args[0], index), x.shape)
    if x.op == "gather" and not x.type.target and x.row_domain.info.is_low_cardinality:
        return _gather_through_views(x.args[0], b.gather(x.args[1], index))
    return b.gather(x, index)


@rule(p.random("seed", p.capture("row", lambda row: row.domain)))
def _split_random(_: Rewriter, y: Value, seed: Value, row: Value) -> Value:
    """Splits the `random` op `y` into a per-row key and a per-element draw."""
    key = make("row_key", seed + y.attrs["site"] * HASH_STEP % 2**32, row)
    return make("draw", b.with_rank(key, len(y.shape)), b.const(np.arange(y.row_numel).reshape(y.shape) * HASH_STEP))


@rule(p.pow("x", "power"))
def _expand_small_power(_: Rewriter, y: Value, x: Value, power: Value) -> Value | None:
    """Replaces `x ** power`, for a small constant `power`, by multiplications, a square root or their reciprocal."""
    exponent = b.get_scalar_constant(power)
    if exponent not in (-2, -1, -0.5, 0.5, 1, 2, 3, 4) or exponent is None:
        return None
    positive = b.pointwise("sqrt", x) if abs(exponent) == 0.5 else math.prod([x] * int(abs(exponent) - 1), start=x)
    return positive if exponent > 0 else 1 / positive


@rule(p.argsort("keys"))
def _sort_index_by_csr(_: Rewriter, y: Value, keys: Value) -> Value | None:
    """Replaces the `argsort` of `keys` by their CSR permutation, if `keys` is an index."""
    return make("order", make("grouping", keys)) if keys.type.target else None


def _is_segment_matmul_profitable(_: Rewriter, table: Value) -> bool:
    """Returns whether `table` has so few and large matrices that a matmul per type beats loading one per edge."""
    return table.row_numel >= _SEGMENT_MATMUL_MIN_NUMEL and table.row_domain.attrs["size"] <= _SEGMENT_MATMUL_MAX_TYPES


def legalize_values(roots: Sequence[Value], max_weight_numel: int = MAX_CACHED_WEIGHT_NUMEL) -> list[Value]:
    """Returns `roots` lowered and rewritten into kernel ops.

    Products whose weights have more than `max_weight_numel` elements remain extern calls.
    """
    tile_products = RewriteRule(p.op(PRODUCT_OPS), lambda _, y: legalize_product(y, max_weight_numel))
    rules = [
        tile_products,
        _compose_gathers,
        _split_random,
        _expand_small_power,
        _sort_index_by_csr,
        merge_reshapes,
    ]
    passes = [
        make_value_pass("hoist-from-scans", OPTIMIZED, hoist_from_scans),
        make_lowering_pass(preserved_ops={"peak", *ATTENTION_OPS}),
        FUSE_TOTALS,
        make_segment_matmul_pass(_is_segment_matmul_profitable),
        make_rewrite_pass("legalize", KERNEL, rules),
    ]
    return run_passes_on_values(passes, roots)
