"""Lowers edge sets and segment operations to array primitives."""

from mpcompile.lowering import primitives
from mpcompile.lowering.rules import FUSE_TOTALS, PRESERVED_OPS, lower_values, make_lowering_pass
from mpcompile.lowering.segment_matmul import make_segment_matmul_pass

__all__ = [
    "FUSE_TOTALS",
    "PRESERVED_OPS",
    "lower_values",
    "make_lowering_pass",
    "make_segment_matmul_pass",
    "primitives",
]
