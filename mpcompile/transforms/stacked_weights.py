"""Simplifies typed matmuls whose table is built from separate weights, as in `x @ stack([...])[type]`.

The table is built at every call. This rewrite reduces it to a plain stack of weights, so that neither they nor their
gradients are transposed or concatenated first. It runs before differentiation.
"""

import functools
import operator
from collections.abc import Sequence

from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir.composites import TYPED_MATMUL
from mpcompile.ir.ops.tensor import get_concat_bounds
from mpcompile.ir.stages import OPTIMIZED
from mpcompile.transforms.pass_manager import make_rewrite_pass, run_passes_on_values
from mpcompile.transforms.rewriter import Rewriter, rule


def get_stacked_rows(table: Value) -> list[Value]:
    """Returns the rows of `table` if it is a stack of separate values, else an empty list."""
    parts = table.args[0].args if table.op == "as_rows" and table.args[0].op == "concat" else ()
    return (
        [b.reshape(x, table.shape) for x in parts]
        if table.row_numel and all(x.shape == (1, *table.shape) for x in parts)
        else []
    )


def _build_typed_matmul(x: Value, rows: Sequence[Value], types: Value, left: str, right: str, out: str) -> Value:
    """Returns the einsum `left,right->out` of `x` with `stack(rows)[types]`.

    A transpose common to all `rows` is folded into the subscripts, and a common concatenation along a contracted axis
    becomes a sum of products.
    """
    first = rows[0]
    if all((y.op, y.attrs) == (first.op, first.attrs) for y in rows):
        if first.op == "transpose":
            right = "".join(right[first.attrs["axes"].index(axis)] for axis in range(len(right)))
            return _build_typed_matmul(x, [y.args[0] for y in rows], types, left, right, out)
        is_contracted_concat = first.op == "concat" and right[first.attrs["axis"]] not in out
        if is_contracted_concat and all(get_concat_bounds(y) == get_concat_bounds(first) for y in rows):
            axis = left.index(right[first.attrs["axis"]])
            terms = (
                _build_typed_matmul(b.narrow(x, axis, *span), [y.args[i] for y in rows], types, left, right, out)
                for i, span in enumerate(get_concat_bounds(first))
            )
            return functools.reduce(operator.add, terms)
    table = make("as_rows", b.concat([b.reshape(y, (1, *y.shape)) for y in rows], 0), types.target)
    return b.contract(x, b.gather(table, types), f"{left},{right}->{out}")


@rule(TYPED_MATMUL)
def _unpack_stacked_weights(_: Rewriter, y: Value, x: Value, table: Value, types: Value) -> Value | None:
    """Rebuilds the typed matmul `y` with `_build_typed_matmul`, if `table` is a stack of separate weights."""
    rows = get_stacked_rows(table)
    return _build_typed_matmul(x, rows, types, *b.get_subscripts(y)) if rows else None


def simplify_stacked_weights(roots: Sequence[Value]) -> list[Value]:
    """Returns `roots` with the transposes and concatenations removed from the stacked weights of typed matmuls."""
    return run_passes_on_values([make_rewrite_pass("stack-weights", OPTIMIZED, [_unpack_stacked_weights])], roots)
