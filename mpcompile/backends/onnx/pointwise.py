"""ONNX emitters for pointwise ops and for ops on the feature axes."""

import math
from collections.abc import Sequence
from functools import partial

from mpcompile.backends.onnx.graph_builder import OnnxEmitter, OnnxGraphBuilder
from mpcompile.backends.onnx.integers import emit_exact_int_reduction
from mpcompile.backends.onnx.nan import emit_nan_propagating_extremum
from mpcompile.ir import Value
from mpcompile.ir.build import get_const_array
from mpcompile.ir.ops.inputs import HASH_ROUNDS, HASH_STEP
from mpcompile.ir.ops.reducers import get_identity

_DIRECT_OPERATORS = {
    **{op: op.capitalize() for op in ("add", "sub", "mul", "div", "pow", "neg", "abs", "floor", "sqrt", "exp", "log")},
    **{op: op.capitalize() for op in ("sin", "cos", "tanh", "sigmoid", "softplus", "erf", "relu", "and", "or", "not")},
    "maximum": "Max",
    "minimum": "Min",
    "lt": "Less",
    "le": "LessOrEqual",
    "eq": "Equal",
}


def _emit_direct(g: OnnxGraphBuilder, y: Value, *args: str) -> str:
    """Returns the result of the one ONNX operator that implements `y.op`."""
    return g.add_node(_DIRECT_OPERATORS[y.op], args)[0]


def emit_identity(g: OnnxGraphBuilder, y: Value, x: str, *_: str) -> str:
    """Returns `x` unchanged, for an op that needs no node."""
    return x


def _emit_select(g: OnnxGraphBuilder, y: Value, condition: str, u: str, v: str) -> str:
    if y.dtype == "bool":
        return g.Or(g.And(condition, u), g.And(g.Not(condition), v))
    return g.Where(condition, u, v)


def _emit_floordiv(g: OnnxGraphBuilder, y: Value, u: str, v: str) -> str:
    """Returns `u // v`, or 0 where `v` is 0. `Div` truncates towards zero, and would trap on a divisor of 0 or -1."""
    special = g.Or(g.Equal(v, 0), g.Equal(v, -1))
    divisor = g.Where(special, 1, v)
    quotient = g.Div(u, divisor)
    is_floor = g.Equal(g.Sub(u, g.Mul(quotient, divisor)), g.Mod(u, divisor))
    return g.Where(special, g.Mul(u, v), g.Where(is_floor, quotient, g.Sub(quotient, 1)))


def _emit_atan2(g: OnnxGraphBuilder, y: Value, u: str, v: str) -> str:
    def has_sign_bit(x: str) -> str:
        return g.Less(g.Add(x, g.Reciprocal(x)), 0.0)

    rise, run = g.Abs(u), g.Abs(v)
    acute = g.Atan(g.Where(g.Equal(rise, run), g.Sign(rise), g.Div(rise, run)))
    angle = g.Where(has_sign_bit(v), g.Sub(math.pi, acute), acute)
    return g.Where(has_sign_bit(u), g.Neg(angle), angle)


def _emit_hash_uint32(g: OnnxGraphBuilder, x: str) -> str:
    """Returns the IR's 32-bit hash of `x`, computed in int64. The factors are signed, so that no product overflows."""
    x = g.Mod(x, 2**32)
    for shift, factor in HASH_ROUNDS:
        x = g.Mod(g.Mul(g.BitwiseXor(x, g.Div(x, 2**shift)), factor - 2**32 * (factor >= 2**31)), 2**32)
    return x


def _emit_random(g: OnnxGraphBuilder, y: Value, seed: str, rows: str) -> str:
    keys = _emit_hash_uint32(
        g, g.BitwiseXor(_emit_hash_uint32(g, g.Add(seed, y.attrs["site"] * HASH_STEP % 2**32)), rows)
    )
    bits = _emit_hash_uint32(
        g, g.Add(g.Unsqueeze(keys, [-1]), g.add_constant([i * HASH_STEP for i in range(y.row_numel)], "int"))
    )
    return g.reshape(g.Mul(g.cast(g.Div(bits, 2**8), "float"), 2.0**-24), g.emit_shape(y))


def emit_axis_reduction(g: OnnxGraphBuilder, x: str, dtype: str, reduction_type: str, axes: Sequence[int]) -> str:
    """Returns the reduction of `x` over `axes`, which remain with length 1. Ints are exact, and NaN propagates."""

    def emit_reduce(g: OnnxGraphBuilder, x: str, reduction_type: str) -> str:
        return g.add_node(f"Reduce{reduction_type.capitalize()}", [x, axes])[0]

    if dtype == "int":
        return emit_exact_int_reduction(g, x, reduction_type, partial(emit_reduce, g))
    return (
        emit_nan_propagating_extremum(g, x, reduction_type, emit_reduce)
        if reduction_type in ("max", "min")
        else emit_reduce(g, x, reduction_type)
    )


def _emit_reduce_axes(g: OnnxGraphBuilder, y: Value, x: str) -> str:
    if not y.args[0].row_numel:
        return g.emit_full(g.emit_shape(y), get_identity(y.attrs["kind"], y.dtype), y.dtype)
    return emit_axis_reduction(g, x, y.dtype, y.attrs["kind"], [axis + g.count_row_axes(y) for axis in y.attrs["axes"]])


def _emit_reshape(g: OnnxGraphBuilder, y: Value, x: str) -> str:
    return (
        g.Reshape(x, g.concat_shape([[0] * g.count_row_axes(y), list(y.shape)]))
        if y.row_numel
        else g.reshape(x, g.emit_shape(y))
    )


def _emit_transpose(g: OnnxGraphBuilder, y: Value, x: str) -> str:
    return g.Transpose(x, perm=[*range(g.count_row_axes(y)), *(axis + g.count_row_axes(y) for axis in y.attrs["axes"])])


EMITTERS: dict[str, OnnxEmitter] = {
    **dict.fromkeys(_DIRECT_OPERATORS, _emit_direct),
    "const": lambda g, y: g.add_constant(get_const_array(y), y.dtype),
    "random": _emit_random,
    "floordiv": _emit_floordiv,
    "atan2": _emit_atan2,
    "leaky_relu": lambda g, y, x: g.LeakyRelu(x, alpha=float(y.attrs["slope"])),
    "elu": lambda g, y, x: g.Elu(x, alpha=float(y.attrs["alpha"])),
    "detach": emit_identity,
    "select": _emit_select,
    "where": _emit_select,
    "cast": lambda g, y, x: g.cast(x, y.dtype),
    "reshape": _emit_reshape,
    "transpose": _emit_transpose,
    "broadcast": lambda g, y, x: g.Expand(x, g.concat_shape([[1] * g.count_row_axes(y), list(y.shape)])),
    "slice": lambda g, y, x: g.Slice(x, [y.attrs["start"]], [y.attrs["stop"]], [y.attrs["axis"] + g.count_row_axes(y)]),
    "concat": lambda g, y, *parts: g.Concat(*parts, axis=y.attrs["axis"] + g.count_row_axes(y)),
    "collapse": _emit_reduce_axes,
}
