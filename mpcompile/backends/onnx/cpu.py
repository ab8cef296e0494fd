"""ONNX emitters that avoid the slow operators of onnxruntime's CPU provider."""

import math

import numpy as np

from mpcompile.backends.onnx import heuristics, matmul, pointwise
from mpcompile.backends.onnx.graph_builder import OnnxEmitter, OnnxGraphBuilder
from mpcompile.ir import Value
from mpcompile.ir import build as b


def _expand_short_axis(g: OnnxGraphBuilder, y: Value, x: Value, name: str) -> str:
    """Returns the tensor `name` of the operand `x`, expanded by a matmul with ones if `y` has a short last axis.

    Broadcasting along a short last axis costs one call for each run of that axis.
    """
    if x.domain and x.dtype == "float" and x.shape == (*y.shape[:-1], 1) and y.shape[-1] in heuristics.SHORT_AXIS_SIZES:
        return g.MatMul(name, np.ones((1, y.shape[-1])))
    return name


def _emit_arithmetic(g: OnnxGraphBuilder, y: Value, *args: str) -> str:
    return pointwise.EMITTERS[y.op](
        g, y, *(_expand_short_axis(g, y, x, name) for x, name in zip(y.args, args, strict=True))
    )


def _emit_softplus(g: OnnxGraphBuilder, y: Value, x: str) -> str:
    """Returns the softplus of `x` from vectorised operators, since `Softplus` is not vectorised.

    The last term restores the part of `small` that `1 + small` rounds away.
    """
    small = g.Exp(g.Neg(g.Abs(x)))
    rounded = g.Add(small, 1.0)
    return g.Add(g.Add(g.Relu(x), g.Log(rounded)), g.Sub(small, g.Sub(rounded, 1.0)))


def _emit_affine(g: OnnxGraphBuilder, y: Value, x: str, matrix: str, bias: str) -> str:
    """Returns `x @ matrix + bias` without the bias input of `Gemm`, which is copied into the result on one thread.

    Unless `x` is wider than `y`, it gets an extra feature of ones, which all linear ops on `x` share.
    """
    if y.args[0].row_numel > y.row_numel:
        return g.Add(matmul.emit_affine(g, y, x, matrix), bias)
    axis = int(y.attrs["transposed"])
    weights = g.Concat(matrix, g.Unsqueeze(bias, [axis]), axis=axis)
    ones = g.Expand(1.0, g.concat_shape([g.Shape(x, end=-1), [1]]))
    return matmul.emit_affine(g, y, g.Concat(x, ones, axis=-1), weights)


def _emit_erf(g: OnnxGraphBuilder, y: Value, x: str) -> str:
    """Returns `erf(x)`, with a factor `sqrt(0.5)` written as a division so that onnxruntime fuses the GELU."""
    if y.args[0].op == "mul":
        u, factor = y.args[0].args
        if u in g.tensors and u.type == y.type and math.isclose(b.get_scalar_constant(factor) or 0, 0.5**0.5):
            return g.Erf(g.Div(g.tensors[u], 2**0.5))
    return g.Erf(x)


def _emit_select(g: OnnxGraphBuilder, y: Value, condition: str, u: str, v: str) -> str:
    """Returns `where(condition, u, v)`. Wide rows are selected by `Gather`, since `Where` works element by element."""
    by_rows = y.args[0].domain and y.args[0].row_numel == 1 and y.args[1].type == y.type and not y.args[2].domain
    if not (by_rows and g.row_axes == "N" and y.row_numel > max(heuristics.SHORT_AXIS_SIZES)):
        return pointwise.EMITTERS[y.op](g, y, condition, u, v)
    size = g.emit_length(u)
    rows = g.Where(g.Reshape(condition, [-1]), g.arange(size), size)
    return g.Gather(g.Concat(u, g.Expand(v, [1, *y.shape]), axis=0), rows)


def _emit_true_indices(g: OnnxGraphBuilder, mask: str) -> str:
    """Returns the indices at which `mask` is true. `Compress` is several times faster than `NonZero`."""
    return g.Compress(g.arange(g.Shape(mask)), mask)


EMITTERS: dict[str, OnnxEmitter] = {
    "subset": lambda g, y, mask: g.Shape(_emit_true_indices(g, mask)),
    "chosen": lambda g, y, _, mask: _emit_true_indices(g, mask),
    "select": _emit_select,
    "where": _emit_select,
    "add": _emit_arithmetic,
    "sub": _emit_arithmetic,
    "mul": _emit_arithmetic,
    "div": _emit_arithmetic,
    "affine": _emit_affine,
    "erf": _emit_erf,
    "softplus": _emit_softplus,
}
