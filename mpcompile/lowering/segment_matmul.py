"""Lowers `x @ W[type]` to one dense matmul per type (a grouped GEMM), instead of gathering a matrix for each row."""

from collections.abc import Callable

import numpy as np

from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.composites import TYPED_MATMUL
from mpcompile.ir.interpreter_inputs import InterpreterInputs
from mpcompile.ir.ops.tensor import evaluate_contract
from mpcompile.ir.stages import LOWERED
from mpcompile.ir.value import Op, Type, Value, make
from mpcompile.lowering import arrays
from mpcompile.transforms.pass_manager import Pass, make_rewrite_pass
from mpcompile.transforms.rewriter import Rewriter, rule


def _evaluate_segment_matmul(
    feed: InterpreterInputs, y: Value, x: np.ndarray, table: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    return evaluate_contract(feed, y, x, np.repeat(table, counts, 0))


def _evaluate_weight_gradient(
    feed: InterpreterInputs, y: Value, u: np.ndarray, v: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    products = evaluate_contract(feed, y, u, v)
    return np.stack([part.sum(0) for part in np.split(products, np.cumsum(counts)[:-1])])


def _make_type_rule(get_domain: Callable[[Value, Value], Value]) -> Callable[..., Type]:
    """Returns the type rule of a segment matmul op whose result is on `get_domain(first_operand, counts)`."""
    return lambda u, v, counts, spec, shape: Type("float", shape, get_domain(u, counts))


# The rows of both ops are sorted by type, and `counts` holds the row count of each type.
# kind_product(x, table, counts; spec, shape), standard name segment_matmul: contracts each row of x with its type's row
# of `table`.
# kind_total(a, b, counts; spec, shape), standard name segment_matmul_weight_grad: sums the per-row contractions of each
# type.
LOWERED.register_op(
    Op("kind_product", _make_type_rule(lambda x, counts: x.row_domain), _evaluate_segment_matmul, category="structure")
)
LOWERED.register_op(
    Op(
        "kind_total",
        _make_type_rule(lambda x, counts: counts.row_domain),
        _evaluate_weight_gradient,
        category="structure",
    )
)


def _sort_by_type(x: Value, types: Value) -> Value:
    return b.gather(x, arrays.argsort(types))


_ROW_PRODUCT = p.contract().require(lambda y: all(x.domain for x in y.args))
_TYPED_MATMUL_GRADIENT = p.reduce(_ROW_PRODUCT.bind("product"), "types", kind="sum")


def make_segment_matmul_pass(is_profitable: Callable[[Rewriter, Value], bool]) -> Pass:
    """Returns the pass that sorts typed matmuls and their gradients by type where `is_profitable(rewriter, table)`."""

    @rule(TYPED_MATMUL)
    def sort_matmul(rewriter: Rewriter, y: Value, x: Value, table: Value, types: Value) -> Value | None:
        if not (table.row_domain.attrs["size"] and table.row_numel > y.row_numel and is_profitable(rewriter, table)):
            return None
        product = make("kind_product", _sort_by_type(x, types), table, b.count(types), shape=y.shape, **y.attrs)
        inverse_order = arrays.unpermute(arrays.ids(types.row_domain), arrays.argsort(types))
        return b.gather(product, arrays.index(inverse_order, types.row_domain))

    @rule(_TYPED_MATMUL_GRADIENT)
    def sort_gradient(rewriter: Rewriter, y: Value, product: Value, types: Value) -> Value | None:
        if not (y.row_domain.category == "table" and y.row_domain.attrs["size"] and is_profitable(rewriter, y)):
            return None
        operands = (_sort_by_type(x, types) for x in product.args)
        return make("kind_total", *operands, b.count(types), shape=y.shape, **product.attrs)

    return make_rewrite_pass("segment-matmuls", LOWERED, [sort_matmul, sort_gradient])
