"""Describes one row's features as strided views, and emits vector loads and stores through them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mpcompile.backends.llvm import heuristics
from mpcompile.backends.llvm.ir_builder import Function, Reg
from mpcompile.ir.value import Shape


class AxisRange(NamedTuple):
    """A range of `extent` positions along one axis, starting at `base + start`. `base` is a loop counter or None."""

    base: Reg | None
    start: int
    extent: int


VectorChunk = Sequence[AxisRange] | slice
"""The features that one vector holds, in row-major order: a box of axis ranges, or a slice of the flattened row."""


def get_dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.cache
def _compute_offsets(extents: Shape, strides: Shape) -> np.ndarray:
    """Returns the offset of each element of a box with `extents` and `strides`, in row-major order."""
    steps = (np.arange(extent) * stride for extent, stride in zip(extents, strides, strict=True))
    return np.ravel(functools.reduce(np.add.outer, steps, np.zeros((), int)))


def _find_contiguous_runs(offsets: np.ndarray) -> list[np.ndarray]:
    """Returns the lane indices of each run of consecutive `offsets`."""
    return np.split(np.arange(len(offsets)), np.flatnonzero(np.diff(offsets) != 1) + 1)


def _store_lanes(pointer: Reg, x: Reg, lanes: Sequence[int]) -> None:
    """Stores the `lanes` of `x` at `pointer` as one vector. Where a lane is -1, the old element is preserved."""
    new, size = x.shuffle(lanes), len(lanes)
    if -1 in lanes:
        new = new.shuffle(
            [i if lane >= 0 else size + i for i, lane in enumerate(lanes)], pointer.load(x.llvm_type, size)
        )
    pointer.store(new)


@dataclass(frozen=True)
class View:
    """A strided view of one row's features, in an array, in a scratch buffer or as a constant."""

    source: Reg | float
    """The base pointer, or the constant that every element equals."""
    llvm_type: str
    shape: Shape
    strides: Shape
    offset: int = 0
    in_array: bool = False
    """Whether `source` points into a whole array, where masked loads and stores may be used."""
    register_lanes: Shape = ()
    """For a buffer that should become registers, the lane count of each. LLVM requires whole-register accesses."""

    @staticmethod
    def make_dense(source: Reg | float, llvm_type: str, shape: Shape) -> View:
        return View(
            source, llvm_type, shape, get_dense_strides(shape) if isinstance(source, Reg) else (0,) * len(shape)
        )

    @property
    def storage_type(self) -> str:
        return "i8" if self.llvm_type == "i1" else self.llvm_type

    def broadcast(self, shape: Shape) -> View:
        strides = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + tuple(strides))

    def transpose(self, axes: Shape) -> View:
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def slice_axis(self, axis: int, start: int, stop: int) -> View:
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def reshape(self, shape: Shape) -> View | None:
        """Returns the view of the same elements in `shape`, or None if no strides describe it."""
        offsets = _compute_offsets(self.shape, self.strides)
        strides = tuple(int(offsets[step]) if 0 < step < len(offsets) else 0 for step in get_dense_strides(shape))
        return (
            replace(self, shape=shape, strides=strides)
            if np.array_equal(_compute_offsets(shape, strides), offsets)
            else None
        )

    def get_lane_offsets(self, chunk: VectorChunk) -> np.ndarray:
        """Returns the element offset of each lane of `chunk`, relative to the lowest."""
        if isinstance(chunk, slice):
            return _compute_offsets(self.shape, self.strides)[chunk] - self.get_constant_offset(chunk)
        return _compute_offsets(tuple(axis_range.extent for axis_range in chunk), self.strides)

    def get_constant_offset(self, chunk: VectorChunk) -> int:
        """Returns the part of the lowest element offset of `chunk` that does not depend on a loop counter."""
        if isinstance(chunk, slice):
            return int(_compute_offsets(self.shape, self.strides)[chunk].min())
        return sum(axis_range.start * stride for axis_range, stride in zip(chunk, self.strides, strict=False))

    def _list_loop_strides(self, chunk: VectorChunk) -> list[tuple[Reg, int]]:
        """Returns the loop counters that the address of `chunk` depends on, each with its stride."""
        ranges = () if isinstance(chunk, slice) else chunk
        return [
            (axis_range.base, stride)
            for axis_range, stride in zip(ranges, self.strides, strict=False)
            if axis_range.base and stride
        ]

    def get_address(self, chunk: VectorChunk = ()) -> Reg:
        assert isinstance(self.source, Reg)
        pointer = self.source
        for counter, stride in self._list_loop_strides(chunk):
            pointer = pointer.gep(counter * stride, self.storage_type)
        return pointer.gep(self.offset + self.get_constant_offset(chunk), self.storage_type)

    def _find_register_vectors(self, chunk: VectorChunk, offsets: np.ndarray) -> list[tuple[Reg, np.ndarray]]:
        """Returns the address and the element offsets of each register of the buffer that `offsets` in `chunk` touch.

        The list is empty unless the buffer has `register_lanes` and the address of `chunk` is a constant.
        """
        if not (self.register_lanes and isinstance(self.source, Reg)) or self._list_loop_strides(chunk):
            return []
        first, step = self.offset + self.get_constant_offset(chunk), self.register_lanes[0]
        return [
            (self.source.gep(i * step, self.storage_type), np.arange(self.register_lanes[i]) + i * step - first)
            for i in np.unique((offsets + first) // step).tolist()
        ]

    def load(self, fn: Function, chunk: VectorChunk) -> Reg:
        """Returns the vector of the elements in `chunk`."""
        offsets, llvm_type = self.get_lane_offsets(chunk), self.storage_type
        if not isinstance(self.source, Reg):
            return fn.const(self.source, self.llvm_type, len(offsets))
        parts = self._find_register_vectors(chunk, offsets)
        if not parts:
            pointer, span = self.get_address(chunk), int(offsets.max()) + 1
            load_offsets = (
                np.arange(span) if span <= heuristics.MAX_SHUFFLED_VECTORS * len(offsets) else np.unique(offsets)
            )
            parts = [
                (pointer.gep(int(load_offsets[run[0]]), llvm_type), load_offsets[run])
                for run in _find_contiguous_runs(load_offsets)
            ]
        load = Reg.load_vector if self.in_array else Reg.load
        concatenated = fn.concat_vectors([load(pointer, llvm_type, len(lanes)) for pointer, lanes in parts])
        loaded = concatenated.shuffle(np.searchsorted(np.concatenate([lanes for _, lanes in parts]), offsets))
        return loaded.compare("ne", 0) if self.llvm_type == "i1" else loaded

    def store(self, chunk: VectorChunk, x: Reg, offsets: np.ndarray | None = None) -> None:
        """Stores the vector `x` to the elements in `chunk`, or to `offsets` from the start of `chunk`."""
        offsets = self.get_lane_offsets(chunk) if offsets is None else offsets
        x = x.cast("zext", "i8") if self.llvm_type == "i1" else x
        if parts := self._find_register_vectors(chunk, offsets):
            lane_at = {offset: lane for lane, offset in enumerate(offsets.tolist())}
            for pointer, register_offsets in parts:
                _store_lanes(pointer, x, [lane_at.get(offset, -1) for offset in register_offsets.tolist()])
            return
        pointer, store = self.get_address(chunk), Reg.store_vector if self.in_array else Reg.store
        for run in _find_contiguous_runs(offsets):
            store(pointer.gep(int(offsets[run[0]]), x.llvm_type), x.shuffle(run))
