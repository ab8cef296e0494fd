"""Emits extrema that are NaN whenever an operand is. In providers, that depends on the NaN's position."""

from collections.abc import Callable

from mpcompile.backends.onnx.graph_builder import OnnxGraphBuilder, make_tensor_type

FloatReducer = Callable[[OnnxGraphBuilder, str, str], str]
"""`combine(builder, x, reduction_type)` emits a reduction of floats whose extrema need not propagate NaN."""


def emit_nan_propagating_extremum(g: OnnxGraphBuilder, x: str, reduction_type: str, combine: FloatReducer) -> str:
    """Returns the extremum of `x` plus a sum that is NaN if an operand is NaN, and 0 otherwise."""
    extremum = combine(g, x, reduction_type)
    return g.Add(extremum, combine(g, g.Clip(x, 0.0, 0.0), "sum"))


def emit_nan_checked_extremum(
    g: OnnxGraphBuilder, x: str, reduction_type: str, combine: FloatReducer, source: str = ""
) -> str:
    """Returns the extremum of `x`, with the NaN-propagating sum in an `If` that runs only if `x` may hold a NaN.

    `source`, if it is given, contains every element of `x` and is tested in its place.
    """
    may_have_nan, types = g.IsNaN(g.ReduceSum(source or x, keepdims=0)), [make_tensor_type("float", None)]
    return g.emit_if(
        may_have_nan,
        types,
        lambda g: [emit_nan_propagating_extremum(g, x, reduction_type, combine)],
        lambda g: [combine(g, x, reduction_type)],
    )[0]
