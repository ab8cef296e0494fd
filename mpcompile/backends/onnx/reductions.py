"""ONNX emitters for gathers, segment reductions and the other ops that move values between domains.

Here a reduction's operand is materialised and then scattered. `ScatterND` would be faster, but its threads race on
repeated indices. Some versions of the CUDA provider combine ints by their bits, as floats of the same size. That is
correct for extrema of non-negative numbers and for sums of non-negative int64, and nothing else is scattered as ints.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from mpcompile.backends.onnx.graph_builder import OnnxEmitter, OnnxGraphBuilder
from mpcompile.backends.onnx.integers import emit_exact_int_reduction
from mpcompile.backends.onnx.nan import emit_nan_propagating_extremum
from mpcompile.backends.onnx.pointwise import emit_axis_reduction, emit_identity
from mpcompile.ir import Value
from mpcompile.ir.ops.reducers import get_identity
from mpcompile.scheduling import loop_ir
from mpcompile.scheduling.loop_ir import get_reduction_type

REDUCTIONS = (*loop_ir.SEGMENT_REDUCTION_OPS, "shift")
FLOAT32_LOWEST = float(np.finfo(np.float32).min)
_SCATTER_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def is_extremum(y: Value) -> bool:
    """Returns whether `y` is a `max` or `min` reduction, which must propagate NaN, unlike a softmax maximum."""
    return y.attrs.get("kind") in ("max", "min")


def finalize_reduction(g: OnnxGraphBuilder, y: Value, accumulated: str) -> str:
    """Returns the reduction `y` from `accumulated`, replacing -inf with a finite number if `y` is a softmax maximum.

    Such a maximum need not propagate NaN, since it is used only in a sum of exponentials, which does.
    """
    if y.op == "peak":
        return g.Where(g.Equal(accumulated, -math.inf), 0.0, accumulated)
    return g.Max(accumulated, FLOAT32_LOWEST) if y.op == "shift" else accumulated


def sum_rows(g: OnnxGraphBuilder, x: str, row_count: str) -> str:
    """Returns the sum of `x` along its first axis, of length `row_count`, flattened to shape `[1, n]`.

    A matmul with ones is much faster than `ReduceSum` along the first axis.
    """
    return g.MatMul(g.Expand([[1.0]], row_count), g.Flatten(x))


def scatter_rows(g: OnnxGraphBuilder, y: Value, start: str, index: str, x: str, reduction_type: str) -> str:
    """Returns `start` with the rows of `x`, which have the row shape of `y`, reduced into it at `index`."""
    if y.shape:
        index = g.Expand(g.Unsqueeze(g.cast(index, "int32"), list(range(1, len(y.shape) + 1))), [1, *y.shape])
    return g.ScatterElements(start, index, x, reduction=_SCATTER_REDUCTIONS[reduction_type])


def scatter_into_identity(y: Value, index: str, g: OnnxGraphBuilder, x: str, reduction_type: str) -> str:
    """Returns the rows of `x` scattered by `index` into a tensor that is filled with the reduction's identity.

    `x` holds floats, or doubles that represent ints. An extremum may lose a NaN.
    """
    start = g.emit_full(
        g.emit_shape(y), get_identity(reduction_type, "float"), "float" if y.dtype == "float" else "double"
    )
    return scatter_rows(g, y, start, index, x, reduction_type)


def emit_scatter_reduction(g: OnnxGraphBuilder, y: Value, x: str, index: str) -> str:
    """Returns the segment reduction `y` of `x` by `index`, computed by `ScatterElements`."""
    combine, reduction_type = partial(scatter_into_identity, y, index), get_reduction_type(y)
    if y.dtype == "int":
        return emit_exact_int_reduction(g, x, reduction_type, partial(combine, g), lambda x: g.Gather(x, index))
    return (
        emit_nan_propagating_extremum(g, x, reduction_type, combine)
        if is_extremum(y)
        else finalize_reduction(g, y, combine(g, x, reduction_type))
    )


def emit_add_as_scatter(
    users_by_value: Mapping[Value, Sequence[Value]], g: OnnxGraphBuilder, y: Value, *args: str
) -> str:
    """Returns the addition `y`. If one operand is a segment sum with no other user, it is scattered into the other."""
    for x, other, start in zip(y.args, y.args[::-1], args[::-1], strict=True):
        is_sum = x.op == "reduce" and get_reduction_type(x) == "sum" and x.dtype == "float"
        if is_sum and x is not other and x.type == other.type and len(users_by_value[x]) == 1:
            return scatter_rows(g, x, start, g.tensors[x.args[1]], g.tensors[x.args[0]], "sum")
    return g.Add(*args)


def emit_segment_counts(g: OnnxGraphBuilder, index: str, num_segments: str) -> str:
    """Returns the number of rows that `index` maps to each of `num_segments` segments."""
    return g.ScatterElements(g.Expand(0, num_segments), index, g.Expand(1, g.Shape(index)), reduction="add")


def gather_scalars(g: OnnxGraphBuilder, scalars: str, positions: str) -> str:
    """Returns `scalars[positions]` for a vector `scalars`. `GatherElements` is several times faster than `Gather`."""
    return g.reshape(g.GatherElements(scalars, g.Reshape(positions, [-1])), g.Shape(positions))


def _emit_gather(g: OnnxGraphBuilder, y: Value, x: str, index: str) -> str:
    if not y.shape:
        return g.GatherElements(x, index)
    return (
        g.Reshape(g.GatherElements(g.Reshape(x, [-1]), index), [-1, *y.shape])
        if y.row_numel == 1
        else g.Gather(x, index)
    )


def _emit_bounds_check(g: OnnxGraphBuilder, y: Value, key: str, size: str) -> str:
    message = f"{y.attrs['place']}: an index is outside a table of {y.target.attrs['size']} rows"
    return g.emitters["in_range"](g, key, size, message)


EMITTERS: dict[str, OnnxEmitter] = {
    **dict.fromkeys(REDUCTIONS, emit_scatter_reduction),
    "gather": _emit_gather,
    "count": lambda g, y, index: emit_segment_counts(g, index, g.tensors[y.row_domain]),
    "spread": lambda g, y, x, _: g.Expand(x, g.emit_shape(y)),
    "total": lambda g, y, x: g.Squeeze(emit_axis_reduction(g, x, y.dtype, "sum", [0]), [0]),
    "size": lambda g, y, size: g.to_scalar(size),
    "ids": lambda g, y, size: g.arange(size),
    "table_rows": lambda g, y: g.add_constant([y.attrs["size"]]),
    "as_rows": emit_identity,
    "as_table": emit_identity,
    "checked": _emit_bounds_check,
}
