"""Estimates the reference interpreter's time and memory, so that the compiler can skip oversized evaluations."""

import math
from collections.abc import Iterable

from mpcompile.ir import build as b
from mpcompile.ir.value import Value


def count_row_terms(y: Value) -> int:
    """Returns the number of elements, or products of two elements, that one row of `y` is computed from."""
    if y.op == "contract":
        left, right, _ = b.get_subscripts(y)
        return math.prod(dict(zip(left + right, y.args[0].shape + y.args[1].shape, strict=True)).values())
    return y.args[0].row_numel if y.op == "collapse" else y.row_numel


def estimate_numel(values: Iterable[Value], row_count: int) -> int:
    """Returns the total element count of `values`, if each domain has `row_count` rows."""
    return sum(y.row_numel * (row_count if y.domain else 1) for y in values)


def estimate_flops(values: Iterable[Value], row_count: int) -> int:
    """Returns the operation count of computing `values`, if each domain has `row_count` rows."""
    return sum(count_row_terms(y) * (row_count if y.domain else 1) for y in values)
