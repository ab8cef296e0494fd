"""Helpers for NumPy arrays that hold one abstract fact per feature element of an IR value.

An axis along which the fact is constant may have size 1.
"""

from collections.abc import Callable

import numpy as np

from mpcompile.ir import Value
from mpcompile.ir import build as b


def _get_trailing_shape(x: np.ndarray, value: Value) -> tuple[int, ...]:
    """Returns the sizes of the axes of `x` that follow the feature axes of `value`."""
    return x.shape[len(value.shape) :]


def broadcast_to_value(x: np.ndarray, value: Value) -> np.ndarray:
    """Returns `x` with its leading axes broadcast to the feature shape of `value`."""
    return np.broadcast_to(x, value.shape + _get_trailing_shape(x, value))


def _apply_slice(y: Value, x: np.ndarray) -> np.ndarray:
    return broadcast_to_value(x, y.args[0]).take(range(y.attrs["start"], y.attrs["stop"]), y.attrs["axis"])


def _apply_reshape(y: Value, x: np.ndarray) -> np.ndarray:
    return broadcast_to_value(x, y.args[0]).reshape(y.shape + _get_trailing_shape(x, y.args[0]))


def _apply_transpose(y: Value, x: np.ndarray) -> np.ndarray:
    return x.transpose([*y.attrs["axes"], *range(len(y.shape), x.ndim)])


def _apply_broadcast(y: Value, x: np.ndarray) -> np.ndarray:
    return broadcast_to_value(x, y)


def _apply_concat(y: Value, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(list(map(broadcast_to_value, parts, y.args)), y.attrs["axis"])


LAYOUT_OPS: dict[str, Callable[..., np.ndarray]] = {
    "reshape": _apply_reshape,
    "transpose": _apply_transpose,
    "broadcast": _apply_broadcast,
    "slice": _apply_slice,
    "concat": _apply_concat,
}
"""The ops that only rearrange elements. Axes that follow the value's feature axes are preserved."""


def apply_layout_op(y: Value, *arrays: np.ndarray) -> np.ndarray:
    """Returns `arrays`, one per operand of `y`, rearranged as the layout op `y` rearranges its operands."""
    return LAYOUT_OPS[y.op](y, *arrays)


def map_elements(function: Callable[..., object], *arrays: np.ndarray) -> np.ndarray:
    """Returns an object array of `function` applied elementwise to the broadcast `arrays`."""
    out = np.empty(np.broadcast_shapes(*(x.shape for x in arrays)), object)
    np.frompyfunc(function, len(arrays), 1)(*arrays, out=out)
    return out


def compress_constant_axes(x: np.ndarray, rank: int | None = None) -> np.ndarray:
    """Returns `x` with size 1 on each of its first `rank` axes (default: all) along which it is constant."""
    for axis in range(x.ndim if rank is None else rank):
        if x.shape[axis] > 1:
            first = x.take([0], axis)
            x = first if x.strides[axis] == 0 or (x == first).all() else x
    return x


def prepend_axes(x: np.ndarray, axis_count: int) -> np.ndarray:
    """Returns `x` with `axis_count` leading axes of size 1, as broadcasting would add them."""
    return x.reshape((1,) * axis_count + x.shape)


def align_axes(x: np.ndarray, subscripts: str, joint_subscripts: str) -> np.ndarray:
    """Returns `x` with its leading axes, named by `subscripts`, reordered and padded to match `joint_subscripts`."""
    order = sorted(range(len(subscripts)), key=lambda axis: joint_subscripts.index(subscripts[axis]))
    shape = [x.shape[subscripts.index(subscript)] if subscript in subscripts else 1 for subscript in joint_subscripts]
    return x.transpose([*order, *range(len(subscripts), x.ndim)]).reshape([*shape, *x.shape[len(subscripts) :]])


class Contraction:
    """A `contract` op viewed as an elementwise product over `joint_subscripts` and a sum over `summed_axes`."""

    def __init__(self, y: Value) -> None:
        left, right, out = b.get_subscripts(y)
        self.operand_subscripts = (left, right)
        self.joint_subscripts = out + "".join(sorted(set(left + right) - set(out)))
        sizes = dict(zip(left + right, y.args[0].shape + y.args[1].shape, strict=True))
        self.shape = tuple(sizes[subscript] for subscript in self.joint_subscripts)
        self.summed_axes = tuple(range(len(out), len(self.joint_subscripts)))

    def align_operand(self, i: int, x: np.ndarray) -> np.ndarray:
        """Returns `x`, the array for operand `i`, with one axis for each joint subscript."""
        return align_axes(x, self.operand_subscripts[i], self.joint_subscripts)
