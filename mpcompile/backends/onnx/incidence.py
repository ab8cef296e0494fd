"""Emits segment reductions for small graphs, where a sum is a matmul with the segments' 0/1 incidence matrix."""

from collections.abc import Mapping, Sequence
from functools import partial

from mpcompile.backends.onnx import cpu, heuristics, pointwise, reductions
from mpcompile.backends.onnx.graph_builder import OnnxEmitter, OnnxGraphBuilder, make_tensor_type
from mpcompile.ir import Value


def _has_fast_path(y: Value) -> bool:
    """Returns whether `y` is a wide float sum or extremum, which `_emit_finite_reduction` can compute."""
    return (
        y.op == "reduce"
        and y.attrs["kind"] != "prod"
        and y.dtype == "float"
        and y.row_numel > heuristics.MAX_NARROW_WIDTH
    )


def _emit_finite_reduction(g: OnnxGraphBuilder, y: Value, x: str, index: str) -> str:
    """Returns the segment reduction `y` of `x` by `index`, assuming that `x` is finite and not empty."""
    if reductions.is_extremum(y):
        return reductions.scatter_into_identity(y, index, g, x, y.attrs["kind"])
    matrix = g.OneHot(index, g.tensors[y.row_domain], [0.0, 1.0], axis=0)
    return g.MatMul(matrix, x) if len(y.shape) == 1 else g.Reshape(g.MatMul(matrix, g.Flatten(x)), [0, *y.shape])


def _emit_reduce(
    users_by_value: Mapping[Value, Sequence[Value]], g: OnnxGraphBuilder, y: Value, x: str, index: str
) -> str:
    """Returns the segment reduction `y`, by the fast path if the total of `x` is finite and not 0.

    The incidence matrix must not be empty, its zeros would spread an infinity or a NaN, and a scattered extremum would
    lose a NaN. One `If` serves all reductions of `x` by `index`.
    """
    if not _has_fast_path(y):
        return reductions.emit_scatter_reduction(g, y, x, index)
    siblings, total = (
        [z for z in users_by_value[y.args[0]] if z.args == y.args and _has_fast_path(z)],
        g.ReduceSum(x, keepdims=0),
    )
    results = g.emit_if(
        g.IsNaN(g.Div(total, total)),
        [make_tensor_type("float", [None, *y.shape])] * len(siblings),
        lambda g: [reductions.emit_scatter_reduction(g, z, x, index) for z in siblings],
        lambda g: [_emit_finite_reduction(g, z, x, index) for z in siblings],
    )
    g.tensors.update(zip(siblings, results, strict=True))
    return g.tensors[y]


def _emit_softplus(g: OnnxGraphBuilder, y: Value, x: str) -> str:
    """Returns the softplus of `x`, decomposed into vectorised operators only if its rows are wide."""
    return (cpu if y.row_numel >= heuristics.MIN_DECOMPOSED_SOFTPLUS_WIDTH else pointwise).EMITTERS[y.op](g, y, x)


def make_emitters(users_by_value: Mapping[Value, Sequence[Value]]) -> dict[str, OnnxEmitter]:
    """Returns the emitters that the small-graph variant overrides, for a program with the users `users_by_value`."""
    return {"reduce": partial(_emit_reduce, users_by_value), "softplus": _emit_softplus}
