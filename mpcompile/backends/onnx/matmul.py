"""Emits contractions as `MatMul`, which is fast on every provider, or as a product and a sum if they have no matrix."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpcompile.backends.onnx.graph_builder import OnnxEmitter, OnnxGraphBuilder
from mpcompile.ir import Value
from mpcompile.ir.build import get_subscripts


class LabeledTensor(NamedTuple):
    """A tensor whose axes are labelled with einsum subscripts."""

    name: str
    axes: Sequence[str]
    """The subscripts merged into each axis, none if its length is 1. An upper-case one has a dynamic length."""

    @property
    def subscripts(self) -> str:
        return "".join(self.axes)


def label_axes(g: OnnxGraphBuilder, x: Value, subscripts: str) -> list[str]:
    """Returns the subscript of each axis of the tensor of `x`, or "" for length 1. `subscripts` are its features'."""
    leading = [axis if axis in g.get_varying_axes(x) else "" for axis in g.row_axes * x.num_row_dims]
    return leading + [subscript if n != 1 else "" for subscript, n in zip(subscripts, x.shape, strict=True)]


def _filter_subscripts(subscripts: str, included: str, excluded: str = "") -> str:
    """Returns those of `subscripts` that are in `included` and not in `excluded`, in order."""
    return "".join(subscript for subscript in subscripts if subscript in included and subscript not in excluded)


def _has_features(subscripts: str) -> bool:
    """Returns whether `subscripts` includes a feature axis, which is lower-case."""
    return any(map(str.islower, subscripts))


class EinsumEmitter:
    """Emits a two-operand einsum. `static_sizes` and `dynamic_sizes` hold the length of each subscript."""

    def __init__(self, g: OnnxGraphBuilder, static_sizes: Mapping[str, int], dynamic_sizes: Mapping[str, str]) -> None:
        self.g, self.static_sizes, self.dynamic_sizes = g, static_sizes, dynamic_sizes

    def _get_group_size(self, group: str) -> str | list[int]:
        """Returns the product of the lengths of the subscripts `group`: a tensor if it is dynamic, or else a list."""
        static_size = math.prod(self.static_sizes[subscript] for subscript in group if subscript.islower())
        sizes = [self.dynamic_sizes[subscript] for subscript in group if subscript.isupper()]
        for other in sizes[1:] + ([self.g.add_constant([static_size])] if sizes and static_size != 1 else []):
            sizes[0] = self.g.Mul(sizes[0], other)
        return sizes[0] if sizes else [static_size]

    def _reshape_to_groups(self, x: LabeledTensor, groups: Sequence[str]) -> str:
        """Returns `x` reshaped, without transposing, to one axis for each of `groups`.

        The shape is a constant where `Reshape` can copy or infer every dynamic length.
        """
        sizes = list(map(self._get_group_size, groups))
        dynamic_axes = [i for i, size in enumerate(sizes) if isinstance(size, str)]
        copied = all(list(x.axes[i : i + 1]) == [groups[i]] for i in dynamic_axes)
        if not all(self.static_sizes.values()) or not (copied or len(dynamic_axes) == 1):
            return self.g.reshape(x.name, self.g.concat_shape(sizes))
        return self.g.Reshape(
            x.name, self.g.concat_shape([[0 if copied else -1] if isinstance(n, str) else n for n in sizes])
        )

    def regroup_axes(self, x: LabeledTensor, groups: Sequence[str]) -> str:
        """Returns `x` transposed and reshaped to one axis for each group of subscripts in `groups`."""
        target_subscripts = "".join(groups)
        if x.subscripts != target_subscripts:
            if any(len(axis) != 1 for axis in x.axes):
                x = LabeledTensor(self._reshape_to_groups(x, x.subscripts), x.subscripts)
            perm = sorted(range(len(x.axes)), key=lambda i: target_subscripts.index(x.axes[i]))
            x = LabeledTensor(self.g.Transpose(x.name, perm=perm), [x.axes[i] for i in perm])
        return x.name if list(x.axes) == list(groups) else self._reshape_to_groups(x, groups)

    def _emit_elementwise(self, u: LabeledTensor, v: LabeledTensor, out: Sequence[str], summed: str) -> str:
        """Returns the contraction of `u` and `v` as a broadcast product and a sum over the subscripts `summed`."""
        axes = [*out, *summed]
        product = self.g.Mul(
            *(self.regroup_axes(x, [_filter_subscripts(axis, x.subscripts) for axis in axes]) for x in (u, v))
        )
        return self.g.ReduceSum(product, list(range(len(out), len(axes))), keepdims=0) if summed else product

    def __call__(self, u: LabeledTensor, v: LabeledTensor, out: Sequence[str]) -> str:
        """Returns the contraction of `u` and `v` whose axes have the subscripts `out`."""
        if u.subscripts == u.subscripts.lower() and v.subscripts != v.subscripts.lower():
            u, v = v, u
        left, right, result = u.subscripts, v.subscripts, "".join(out)
        shared, summed = (
            _filter_subscripts(result, _filter_subscripts(left, right)),
            _filter_subscripts(left, left, result),
        )
        first, second = _filter_subscripts(result, left, right), _filter_subscripts(result, right, left)
        no_matrix = shared and not (first and second) and not _has_features(first + second)
        if not summed or _filter_subscripts(summed, right) != summed or no_matrix:
            return self._emit_elementwise(u, v, out, summed)
        if not shared and right == right.lower():
            rows = list(u.axes[: len(self.g.row_axes)]) if left != left.lower() else []
            rows += filter(None, [_filter_subscripts(first, first, "".join(rows))])
            operands = self.regroup_axes(u, [*rows, summed]), self.regroup_axes(v, [summed, second])
            return self.regroup_axes(LabeledTensor(self.g.MatMul(*operands), [*rows, second]), out)
        operands = self.regroup_axes(u, [*shared, first, summed]), self.regroup_axes(v, [*shared, summed, second])
        return self.regroup_axes(LabeledTensor(self.g.MatMul(*operands), [*shared, first, second]), out)


def emit_einsum(g: OnnxGraphBuilder, values: Sequence[Value], subscripts: Sequence[str], u: str, v: str) -> str:
    """Returns the contraction of the tensors `u` and `v`.

    `values` are the two operands and the result, and `subscripts` label their feature axes.
    """
    pairs = list(zip(values, subscripts, strict=True))
    static_sizes = {
        subscript: n
        for x, value_subscripts in pairs
        for subscript, n in zip(value_subscripts, x.shape, strict=True)
        if n != 1
    }
    dynamic_sizes = {axis: g.get_axis_size(x, axis) for x in values for axis in g.get_varying_axes(x)}
    left, right, out = (label_axes(g, x, value_subscripts) for x, value_subscripts in pairs)
    return EinsumEmitter(g, static_sizes, dynamic_sizes)(LabeledTensor(u, left), LabeledTensor(v, right), out)


def _emit_contract(g: OnnxGraphBuilder, y: Value, u: str, v: str) -> str:
    return emit_einsum(g, [*y.args, y], get_subscripts(y), u, v)


def emit_affine(g: OnnxGraphBuilder, y: Value, x: str, *weights: str) -> str:
    """Returns the `Gemm` of the rows of `x` with `weights`, which are a matrix and an optional bias."""
    rows = x if g.count_row_axes(y) == 1 else g.Flatten(x, axis=g.count_row_axes(y))
    result = g.Gemm(rows, *weights, transB=int(y.attrs["transposed"]))
    return result if g.count_row_axes(y) == 1 else g.reshape(result, g.emit_shape(y))


EMITTERS: dict[str, OnnxEmitter] = {"contract": _emit_contract, "total_product": _emit_contract, "affine": emit_affine}
