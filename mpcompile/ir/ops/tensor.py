"""Ops on the feature axes of each row."""

import math
import string
from typing import Any

import numpy as np

from mpcompile.ir import build as b
from mpcompile.ir.interpreter_inputs import InterpreterInputs
from mpcompile.ir.ops import reducers
from mpcompile.ir.ops.pointwise import get_common_domain
from mpcompile.ir.stages import CORE
from mpcompile.ir.value import Op, Shape, Type, Value, require


def _make_type_with_shape(x: Value, shape: Shape) -> Type:
    """Returns the type of `x` with the feature shape `shape`. Raises an IRError if `x` is a domain."""
    require(x.dtype != "domain", "a domain has no features")
    return Type(x.dtype, shape, x.domain)


def _resize_axis(shape: Shape, axis: int, size: int) -> Shape:
    """Returns `shape` with `size` at `axis`. Raises an IRError if `axis` is out of range."""
    require(0 <= axis < len(shape), "no such axis")
    return (*shape[:axis], size, *shape[axis + 1 :])


def _infer_reshape_type(x: Value, *, shape: Shape) -> Type:
    require(math.prod(shape) == x.row_numel and min(shape, default=0) >= 0, "`reshape` keeps the number of elements")
    return _make_type_with_shape(x, shape)


CORE.register_op(
    Op(
        "reshape",
        _infer_reshape_type,
        lambda feed, y, x: x.reshape(x.shape[: y.num_row_dims] + y.shape),
        lambda context, g, y, i: b.reshape(g, y.args[0].shape),
    )
)


def _infer_transpose_type(x: Value, *, axes: Shape) -> Type:
    require(sorted(axes) == list(range(len(x.shape))), "`transpose` names every axis once")
    return _make_type_with_shape(x, tuple(x.shape[axis] for axis in axes))


CORE.register_op(
    Op(
        "transpose",
        _infer_transpose_type,
        lambda feed, y, x: x.transpose([*range(y.num_row_dims), *(axis + y.num_row_dims for axis in y.attrs["axes"])]),
        lambda context, g, y, i: b.transpose(g, np.argsort(y.attrs["axes"]).tolist()),
    )
)


def _infer_broadcast_type(x: Value, *, shape: Shape) -> Type:
    is_broadcastable = len(shape) == len(x.shape) and all(m in (1, n) for m, n in zip(x.shape, shape, strict=True))
    require(is_broadcastable, "`broadcast` stretches only axes of size 1")
    return _make_type_with_shape(x, shape)


CORE.register_op(
    Op(
        "broadcast",
        _infer_broadcast_type,
        lambda feed, y, x: np.broadcast_to(x, x.shape[: y.num_row_dims] + y.shape),
        lambda context, g, y, i: g,
    )
)


def _infer_slice_type(x: Value, *, axis: int, start: int, stop: int) -> Type:
    shape = _resize_axis(x.shape, axis, stop - start)
    require(0 <= start <= stop <= x.shape[axis], "a slice stays inside its axis")
    return _make_type_with_shape(x, shape)


def _evaluate_slice(feed: InterpreterInputs, y: Value, x: np.ndarray) -> np.ndarray:
    return x.take(np.arange(y.attrs["start"], y.attrs["stop"]), y.attrs["axis"] + y.num_row_dims)


def _differentiate_slice(context: Any, g: Value, y: Value, i: int) -> Value:
    axis = y.attrs["axis"]
    before, after = (
        b.full(g.type.replace(shape=_resize_axis(g.shape, axis, size)), 0)
        for size in (y.attrs["start"], y.args[0].shape[axis] - y.attrs["stop"])
    )
    return b.concat([part for part in (before, g, after) if part is g or part.shape[axis]], axis)


CORE.register_op(Op("slice", _infer_slice_type, _evaluate_slice, _differentiate_slice))


def _infer_concat_type(*parts: Value, axis: int) -> Type:
    part_types = {(x.dtype, x.domain, _resize_axis(x.shape, axis, 0)) for x in parts}
    require(len(part_types) == 1, "the parts of `concat` differ only along its axis")
    return _make_type_with_shape(parts[0], _resize_axis(parts[0].shape, axis, sum(x.shape[axis] for x in parts)))


def get_concat_bounds(concatenation: Value) -> list[tuple[int, int]]:
    """Returns the start and stop of each operand of `concatenation` along its axis."""
    stops = np.cumsum([x.shape[concatenation.attrs["axis"]] for x in concatenation.args]).tolist()
    return list(zip([0, *stops], stops, strict=False))


CORE.register_op(
    Op(
        "concat",
        _infer_concat_type,
        lambda feed, y, *parts: np.concatenate(parts, y.attrs["axis"] + y.num_row_dims),
        lambda context, g, y, i: b.narrow(g, y.attrs["axis"], *get_concat_bounds(y)[i]),
    )
)


def _infer_collapse_type(x: Value, *, kind: str, axes: Shape) -> Type:
    reducers.check_reduction(x, kind)
    require(axes and list(axes) == sorted(set(axes) & set(range(len(x.shape)))), "no such axes")
    return _make_type_with_shape(x, tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)))


def _evaluate_collapse(feed: InterpreterInputs, y: Value, x: np.ndarray) -> np.ndarray:
    reduction_type, axes = y.attrs["kind"], tuple(axis + y.num_row_dims for axis in y.attrs["axes"])
    return reducers.UFUNCS[reduction_type].reduce(
        x, axes, keepdims=True, initial=reducers.get_identity(reduction_type, y.dtype)
    )


def _differentiate_collapse(context: Any, g: Value, y: Value, i: int) -> Value:
    return reducers.differentiate_reduction(
        context, g, y, lambda r: r, lambda x, reduction_type: b.collapse(x, reduction_type, y.attrs["axes"], True)
    )


# collapse(x; kind, axes), standard name reduce_axes: reduces the feature `axes` to size 1. `kind` is the reduction
# type.
CORE.register_op(Op("collapse", _infer_collapse_type, _evaluate_collapse, _differentiate_collapse))


def infer_contract_type(u: Value, v: Value, *, spec: str) -> Type:
    left, right, out = groups = spec.replace("->", ",").split(",")
    require(u.dtype == v.dtype == "float", "`contract` takes floats")
    require(set(left + right + out) <= set(string.ascii_letters), "axes are named by letters")
    require((len(left), len(right)) == (len(u.shape), len(v.shape)), "`contract` names every axis")
    require(all(len(set(group)) == len(group) for group in groups), "an operand's axes have different letters")
    require(all(spec.count(subscript) > 1 for subscript in left + right + out), "every letter occurs at least twice")
    sizes = set(zip(left + right, u.shape + v.shape, strict=True))
    require(len(sizes) == len(dict(sizes)), "axes with the same letter have the same size")
    return Type("float", tuple(dict(sizes)[subscript] for subscript in out), get_common_domain(u, v))


def evaluate_contract(feed: InterpreterInputs, y: Value, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Returns the einsum of the arrays `u` and `v` for each row, with the subscripts in the `spec` of `y`."""
    return np.einsum("...{},...{}->...{}".format(*b.get_subscripts(y)), u, v)


def _differentiate_contract(context: Any, g: Value, y: Value, i: int) -> Value:
    """Returns the cotangent of operand `i` of the contraction `y`, for the cotangent `g` of its result.

    The NaN mask is applied to the smaller of the other operand and the result, so that no per-row matrix is created.
    """
    subscripts, x, other = b.get_subscripts(y), y.args[i], y.args[1 - i]
    spec = f"{subscripts[2]},{subscripts[1 - i]}->{subscripts[i]}"
    if x.domain and other.domain and x.row_numel < other.row_numel:
        masked: Value = context.mask_non_finite(g, b.contract(g, other, spec))
        return masked
    return b.contract(g, context.mask_non_finite(g, other), spec)


# contract(a, b; spec), standard name einsum: contracts the feature axes of each row.
CORE.register_op(Op("contract", infer_contract_type, evaluate_contract, _differentiate_contract))
