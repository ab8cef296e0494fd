"""Emits index checks that either fail the run or turn the outputs into NaN.

Runtimes wrap negative indices and GPU providers check none, so an invalid index would otherwise give a plausible
result.
"""

import math

from mpcompile.backends.onnx.graph_builder import OnnxGraphBuilder


def _emit_failure_if(g: OnnxGraphBuilder, is_invalid: str, index: str, message: str) -> str:
    """Returns `index` through a `Reshape` that is named `message` and fails if `is_invalid` is true."""
    return g.reshape(index, g.Add(g.Shape(index), g.cast(is_invalid, "int")), message)


def emit_range_check(g: OnnxGraphBuilder, index: str, size: str, message: str, per_row: bool = False) -> str:
    """Returns `index` through a `Reshape` that is named `message` and fails if an entry is outside `[0, size)`.

    With `per_row`, `size` has a separate bound for each row of `index`.
    """
    if per_row:
        margin = g.ReduceMin(g.Min(index, g.Sub(g.Sub(size, 1), index)), keepdims=0)
        is_invalid = g.Less(margin, 0)
    else:
        is_invalid = g.Or(
            g.Less(g.ReduceMin(index, keepdims=0), 0), g.GreaterOrEqual(g.ReduceMax(index, keepdims=0), size)
        )
    return _emit_failure_if(g, is_invalid, index, message)


def emit_unsigned_range_check(g: OnnxGraphBuilder, index: str, size: str, message: str, per_row: bool = False) -> str:
    """Returns `index` checked as by `emit_range_check`, but several times as fast on a CPU.

    One comparison suffices, since a negative index is too large once it is cast to an unsigned type.
    """
    is_invalid = g.GreaterOrEqual(g.cast(index, "uint64"), g.cast(size, "uint64"))
    return _emit_failure_if(g, g.ReduceMax(g.cast(is_invalid, "uint8"), keepdims=0), index, message)


def clamp_index(g: OnnxGraphBuilder, index: str, size: str, message: str, per_row: bool = False) -> str:
    """Returns `index` clamped to `[0, size)`, and records the changed entries for `mask_output_on_index_error`."""
    if len(g.graph_stack) > 1:  # An error count cannot leave its loop, which synchronises with the host anyway.
        return emit_range_check(g, index, size, message, per_row)
    # `Max` comes first: onnxruntime moves a node that reads only inputs and sizes to the host, with all its users.
    clamped = g.Min(g.Max(index, 0), g.Sub(size, 1))
    changed = g.cast(g.Not(g.Equal(index, clamped)), "float")
    g.model.index_error_counts += g.add_node("ReduceSum", [changed], label=message, keepdims=0)
    return clamped


def mask_output_on_index_error(g: OnnxGraphBuilder, y: str) -> str:
    """Returns the float output `y`, or NaN in all its elements if `clamp_index` changed an index."""
    error_counts = g.model.index_error_counts
    return g.Add(y, g.Where(g.Greater(g.Sum(*error_counts), 0.0), math.nan, 0.0)) if error_counts else y
