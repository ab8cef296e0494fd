"""Emits vectorised loop nests over one row's features, which store or reduce a pointwise expression.

Short loops are fully unrolled, so that LLVM keeps their results in registers.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpcompile.backends.llvm import heuristics
from mpcompile.backends.llvm.arithmetic import CONVERSION_EMITTERS, HIGH_LATENCY_OPS, POINTWISE_EMITTERS
from mpcompile.backends.llvm.ir_builder import BYTES, FLOATS, Function, Reg
from mpcompile.backends.llvm.views import AxisRange, VectorChunk, View, get_dense_strides
from mpcompile.ir import Value
from mpcompile.ir.ops.reducers import COMBINER_OPS, get_identity
from mpcompile.ir.traversal import topological_sort
from mpcompile.ir.value import Shape


@dataclass(frozen=True)
class LlvmTypes:
    """Maps the IR's element types to LLVM types."""

    float_type: str

    def get_type(self, x: Value) -> str:
        return {"float": self.float_type, "int": "i64", "bool": "i1"}[x.dtype]


def iterate_axis(fn: Function, size: int, step: int, unrolled: bool) -> Iterator[AxisRange]:
    """Yields ranges of `step` positions that cover an axis of `size`, followed by a shorter remainder.

    Unless `unrolled`, the full ranges become one generated loop, whose body is the code that the caller emits.
    """
    full_size = size // step * step
    if unrolled or full_size <= step:
        yield from (AxisRange(None, start, step) for start in range(0, full_size, step))
    else:
        with fn.emit_loop(0, full_size, step) as i:
            yield AxisRange(i, 0, step)
    if full_size < size:
        yield AxisRange(None, full_size, size - full_size)


def _iterate_boxes(
    fn: Function, shape: Sequence[int], steps: Sequence[int], vectors_per_box: int = 1
) -> Iterator[list[AxisRange]]:
    """Yields boxes of the extents `steps` that cover `shape`, and emits loops for the axes that are not unrolled."""
    counts = [-(-size // step) for size, step in zip(shape, steps, strict=True)]
    is_fully_unrolled = math.prod(counts) * vectors_per_box <= heuristics.MAX_UNROLLED_VECTORS * (
        2 if vectors_per_box > 1 else 1
    )

    def iterate_from(axis: int) -> Iterator[list[AxisRange]]:
        if axis == len(shape):
            yield []
            return
        unrolled = is_fully_unrolled or math.prod(counts[axis:]) * vectors_per_box <= heuristics.VECTORS_PER_ITERATION
        for axis_range in iterate_axis(fn, shape[axis], steps[axis], unrolled):
            yield from ([axis_range, *rest] for rest in iterate_from(axis + 1))

    return iterate_from(0)


def _get_chunk_extents(shape: Shape, lanes: int) -> list[int]:
    """Returns the extent of a vector chunk along each axis of `shape`, filling `lanes` from the last axis."""
    steps = []
    for size in reversed(shape):
        steps.append(max(min(size, lanes), 1))
        lanes //= max(size, 1)
    return steps[::-1]


def _reduce_lanes(x: Reg, groups: np.ndarray, combine: str, identity_value: float) -> Reg:
    """Returns one lane for each row of `groups`: the tree reduction by `combine` of the lanes of `x` in that row."""
    rows, size = groups.shape
    groups = np.pad(groups, ((0, 0), (0, (1 << (size - 1).bit_length()) - size)), constant_values=x.lanes)
    while groups.shape[1] > 1:
        x = POINTWISE_EMITTERS[combine](
            *(x.shuffle(half.ravel(), x.coerce(identity_value)) for half in np.hsplit(groups, 2))
        )
        groups = np.arange(x.lanes).reshape(rows, -1)
    return x.shuffle(groups.ravel())


def transpose_vectors(lines: list[Reg]) -> list[Reg]:
    """Returns the transpose of the square matrix whose rows are the vectors `lines`."""
    n = len(lines)
    halves = np.arange(2 * n).reshape(2, n).T.reshape(2, n)
    for _ in range(n.bit_length() - 1):
        lines = [lines[k].shuffle(half, lines[k + n // 2]) for k in range(n // 2) for half in halves]
    return lines


class LoopNest:
    """Emits the pointwise expression `root` over `shape`. Its leaves are the values in `views`."""

    def __init__(self, fn: Function, types: LlvmTypes, root: Value, views: Mapping[Value, View], shape: Shape) -> None:
        self.fn, self.types, self.shape = fn, types, shape
        self.order = topological_sort([root], views)
        self.views = {x: views[x].broadcast(shape) for x in self.order if x in views}
        self.lanes = fn.module.cpu.vector_bytes // BYTES[types.float_type]

    def _emit_chunk(self, chunk: VectorChunk) -> Reg:
        """Returns the vector that holds the expression's elements in `chunk`."""
        registers: dict[Value, Reg] = {}
        for x in self.order:
            if x in self.views:
                registers[x] = self.views[x].load(self.fn, chunk)
            elif x.op in CONVERSION_EMITTERS:
                registers[x] = CONVERSION_EMITTERS[x.op](self.types.get_type(x), *(registers[arg] for arg in x.args))
            else:
                registers[x] = POINTWISE_EMITTERS[x.op](*(registers[arg] for arg in x.args))
        return registers[self.order[-1]]

    def _merge_axes(self, out: View) -> View:
        """Merges the adjacent axes that are contiguous in every view, and returns `out` with the merged shape."""
        views = [*self.views.values(), out]
        axes: list[tuple[int, int]] = []
        for axis, size in enumerate(self.shape):
            if size != 1 and axes and all(v.strides[axes[-1][0]] == v.strides[axis] * size for v in views):
                axes[-1] = (axis, axes[-1][1] * size)
            elif size != 1:
                axes.append((axis, size))
        self.shape = tuple(size for _, size in axes)
        *merged, out = (replace(v, shape=self.shape, strides=tuple(v.strides[axis] for axis, _ in axes)) for v in views)
        self.views = dict(zip(self.views, merged, strict=True))
        return out

    def emit_store(self, out: View) -> None:
        """Emits the loops that store the expression to `out`."""
        out = self._merge_axes(out)
        if self._is_transposition(out):
            self._emit_transposition(out)
            return
        for chunks in self._iterate_flat_chunks() if self._is_flat(out) else self._iterate_box_chunks():
            for chunk, x in zip(chunks, self.fn.interleave_instructions(map(self._emit_chunk, chunks)), strict=True):
                out.store(chunk, x)

    def _get_interleave_factor(self, count: int) -> int:
        """Returns how many of `count` vectors are computed with interleaved instructions."""
        if count < 2 or not any(x.op in HIGH_LATENCY_OPS and x not in self.views for x in self.order):
            return 1
        rounds = -(-count // (self.fn.module.cpu.register_count // heuristics.ELEMENTARY_FUNCTION_REGISTERS))
        return -(-count // rounds)

    def _is_flat(self, out: View) -> bool:
        """Returns whether vectors may cross the rows of the shape when storing to `out`.

        The vectors are then full, and have the same boundaries in every loop nest of the same size.
        """
        is_short = math.prod(self.shape) <= heuristics.MAX_UNROLLED_VECTORS * self.lanes
        has_unit_strides = len(self.shape) < 2 or all(view.strides[-1] <= 1 for view in self.views.values())
        return is_short and has_unit_strides and out.strides == get_dense_strides(self.shape)

    def _iterate_flat_chunks(self) -> Iterator[Sequence[VectorChunk]]:
        """Yields groups of chunks to interleave, each chunk a range of the flattened shape."""
        chunks = [slice(i, i + self.lanes) for i in range(0, math.prod(self.shape), self.lanes)]
        interleave_factor = self._get_interleave_factor(len(chunks))
        return (chunks[i : i + interleave_factor] for i in range(0, len(chunks), interleave_factor))

    def _iterate_box_chunks(self) -> Iterator[Sequence[VectorChunk]]:
        """Yields groups of chunks to interleave, each chunk a box of the shape."""
        steps = _get_chunk_extents(self.shape, self.lanes)
        is_transposed = len(steps) > 1 and any(v.strides[-1] > v.strides[-2] == 1 for v in self.views.values())
        if is_transposed and steps[-1] > heuristics.TRANSPOSE_TILE_WIDTH:
            steps[-2:] = self.lanes // heuristics.TRANSPOSE_TILE_WIDTH, heuristics.TRANSPOSE_TILE_WIDTH
        counts = [-(-size // step) for size, step in zip(self.shape, steps, strict=True)]
        axis = max([0, *(i for i, count in enumerate(counts) if count > 1)])
        interleave_factor = self._get_interleave_factor(counts[axis])
        strides = [step * (interleave_factor if i == axis else 1) for i, step in enumerate(steps)]
        for box in _iterate_boxes(self.fn, self.shape, strides, interleave_factor):
            yield [[*box[:axis], axis_range, *box[axis + 1 :]] for axis_range in _split_range(box[axis], steps[axis])]

    def _is_transposition(self, out: View) -> bool:
        """Returns whether storing to `out` transposes a float matrix with at least one vector along each axis."""
        if len(self.shape) != 2 or min(self.shape) < self.lanes or out.strides[1] != 1 or out.llvm_type not in FLOATS:
            return False
        strides = [view.strides for view in self.views.values()]
        return all(row_stride <= 1 for row_stride, _ in strides) and any(
            column_stride > 1 for _, column_stride in strides
        )

    def _emit_transposition(self, out: View) -> None:
        """Stores to `out` by transposing square blocks in registers.

        The last block of an axis overlaps the previous one.
        """
        fn, n = self.fn, self.lanes
        with fn.emit_loop(0, self.shape[1], n) as column, fn.emit_loop(0, self.shape[0], n) as row:
            i, j = (
                start.call_intrinsic("smin", size - n) for start, size in zip((row, column), self.shape, strict=True)
            )
            lines = [self._emit_chunk([AxisRange(i, 0, n), AxisRange(j, k, 1)]) for k in range(n)]
            for k, x in enumerate(transpose_vectors(lines)):
                out.store([AxisRange(i, k, 1), AxisRange(j, 0, n)], x)

    def emit_reduction(self, out: View, reduction_type: str, axes: Shape) -> None:
        """Emits the reduction of the expression over `axes` to `out`.

        The order of the additions depends on the shape alone, so the result is bitwise equal in every kernel.
        """
        out, steps = out.broadcast(self.shape), _get_chunk_extents(self.shape, self.lanes)
        kept_axes = [axis for axis, size in enumerate(self.shape) if axis not in axes and size != 1]
        strides = [steps[axis] * (heuristics.MAX_ACCUMULATORS if axis == kept_axes[-1] else 1) for axis in kept_axes]
        for box in _iterate_boxes(
            self.fn, [self.shape[axis] for axis in kept_axes], strides, heuristics.MAX_ACCUMULATORS
        ):
            parts = (
                [{}]
                if not kept_axes
                else [
                    dict(zip(kept_axes, [*box[:-1], axis_range], strict=True))
                    for axis_range in _split_range(box[-1], steps[kept_axes[-1]])
                ]
            )
            self._reduce_parts(out, reduction_type, axes, steps, parts)

    def _reduce_parts(
        self,
        out: View,
        reduction_type: str,
        axes: Shape,
        steps: Sequence[int],
        parts: Sequence[Mapping[int, AxisRange]],
    ) -> None:
        """Reduces each of `parts`, a chunk of the kept axes, in its own accumulator, and stores the results to `out`.

        The lanes that belong to one result are combined at the end.
        """

        def make_chunk(part: Mapping[int, AxisRange], reduced: Sequence[AxisRange]) -> VectorChunk:
            ranges = {**part, **dict(zip(axes, reduced, strict=True))}
            return [ranges.get(axis, AxisRange(None, 0, 1)) for axis in range(len(self.shape))]

        identity_value = get_identity(reduction_type, "int" if out.llvm_type == "i64" else "float")
        first_chunks = [make_chunk(part, [AxisRange(None, 0, steps[axis]) for axis in axes]) for part in parts]
        start = -0.0 if reduction_type == "sum" and 0 not in self.shape else identity_value
        sums = [
            self.fn.add_variable(self.fn.const(start, out.llvm_type, len(out.get_lane_offsets(first))))
            for first in first_chunks
        ]
        for reduced in _iterate_boxes(self.fn, [self.shape[a] for a in axes], [steps[a] for a in axes], len(parts)):
            vectors = self.fn.interleave_instructions(self._emit_chunk(make_chunk(part, reduced)) for part in parts)
            for x, total in zip(vectors, sums, strict=True):
                if x.lanes < total.prototype.lanes:
                    x = x.shuffle(np.minimum(np.arange(total.prototype.lanes), x.lanes), x.coerce(identity_value))
                total.set(POINTWISE_EMITTERS[COMBINER_OPS[reduction_type]](total.get(), x))
        if all(steps[axis] == 1 for axis in axes):
            for first, total in zip(first_chunks, sums, strict=True):
                out.store(first, total.get())
            return
        offsets = np.concatenate(
            [out.get_lane_offsets(first) + out.get_constant_offset(first) for first in first_chunks]
        )
        distinct = np.unique(offsets)
        groups = np.argsort(offsets, kind="stable").reshape(len(distinct), -1)
        result = _reduce_lanes(
            self.fn.concat_vectors([total.get() for total in sums]),
            groups,
            COMBINER_OPS[reduction_type],
            identity_value,
        )
        out.store(first_chunks[0], result, distinct - distinct[0])


def _split_range(axis_range: AxisRange, step: int) -> list[AxisRange]:
    return [
        AxisRange(axis_range.base, axis_range.start + i, min(step, axis_range.extent - i))
        for i in range(0, axis_range.extent, step)
    ]
