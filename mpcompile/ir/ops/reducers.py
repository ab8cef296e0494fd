"""The reduction types sum, prod, max and min, shared by reductions over feature axes and over segments."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpcompile.ir import build as b
from mpcompile.ir.value import Value, require

COMBINER_OPS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
"""The binary pointwise op of each reduction type."""
UFUNCS: dict[str, Any] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}

GroupReducer = Callable[[Value, str], Value]
"""`reduce_groups(x, reduction_type)` reduces each group of elements of `x`, such as a segment."""


def get_identity(reduction_type: str, dtype: str) -> float:
    """Returns the identity element of `reduction_type` for `dtype`."""
    lowest, highest = (-np.inf, np.inf) if dtype == "float" else (-(2**63), 2**63 - 1)
    return {"sum": 0, "prod": 1, "max": lowest, "min": highest}[reduction_type]


def check_reduction(x: Value, reduction_type: str) -> None:
    """Raises an IRError unless `reduction_type` is valid and `x` is numeric."""
    require(
        reduction_type in COMBINER_OPS and x.dtype in ("int", "float"),
        "reductions are sum, prod, max or min of numbers",
    )


def split_gradient_among_ties(
    g: Value, x: Value, selected: Value, broadcast_back: Callable[[Value], Value], reduce_groups: GroupReducer
) -> Value:
    """Returns the cotangent of `x`, splitting the cotangent `g` evenly among the elements equal to `selected`."""
    tied = b.equal(x, broadcast_back(selected))
    return b.select(tied, broadcast_back(g / b.pointwise("maximum", reduce_groups(b.cast(tied, "float"), "sum"), 1)), 0)


def differentiate_reduction(
    context: Any, g: Value, y: Value, broadcast_back: Callable[[Value], Value], reduce_groups: GroupReducer
) -> Value:
    """Returns the cotangent of the operand of the reduction `y`, for the cotangent `g` of its result.

    `reduce_groups` reduces the same groups as `y`, and `broadcast_back` copies each group's result to its elements.
    """
    x, reduction_type = y.args[0], y.attrs["kind"]
    if reduction_type == "sum":
        return broadcast_back(g)
    if reduction_type != "prod":
        return split_gradient_among_ties(g, x, y, broadcast_back, reduce_groups)
    # The derivative is the product of the other elements. Zeros are excluded from the division, but stay
    # differentiable.
    zero = b.equal(x, 0)
    zeros, zero_indicator, nonzeros = b.select(zero, x, 0), b.cast(zero, "float"), b.select(zero, 1, x)
    other_zero_count = broadcast_back(reduce_groups(zero_indicator, "sum")) - zero_indicator
    single_zero = b.select(b.equal(other_zero_count, 1), broadcast_back(reduce_groups(zeros, "sum")) - zeros, 0)
    product_of_others: Value = (
        broadcast_back(reduce_groups(nonzeros, "prod"))
        / nonzeros
        * b.select(b.equal(other_zero_count, 0), 1, single_zero)
    )
    return context.multiply(broadcast_back(g), product_of_others)
