"""Represents one value for all lanes of a Triton program, either in registers or as a view of memory.

A block's first axis is its lanes: `R` of them, or one for a value without a domain. Each feature axis is padded to a
power of two. Padding and inactive lanes hold undefined values, so any op that combines elements masks them first.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpcompile.backends.triton.source_builder import Section, Source, TiledAxis
from mpcompile.ir.value import Shape


def pad_shape(shape: Shape) -> Shape:
    """Returns `shape` with each axis rounded up to a power of two, or replaced by its tile size if it is tiled."""
    return tuple(n.tile_size if isinstance(n, TiledAxis) else 1 << max(n - 1, 0).bit_length() for n in shape)


def get_padded_numel(shape: Shape) -> int:
    return math.prod(pad_shape(shape))


def get_dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def format_dims(lanes: str, sizes: Sequence[int]) -> str:
    """Returns the Triton shape literal `[lanes, *sizes]`."""
    return f"[{', '.join([lanes, *map(str, sizes)])}]"


def expand_lane_vector(vector: str, rank: int) -> str:
    """Returns the variable `vector`, which has one entry for each lane, with `rank` unit axes for broadcasting."""
    return f"{vector}[:{', None' * rank}]" if rank else vector


def emit_coordinate(source: Source, shape: Shape, axis: int) -> str:
    """Returns a variable with the coordinates along `axis` of a block of `shape`."""
    axes = ", ".join(":" if i == axis else "None" for i in range(len(shape)))
    start = "column + " * isinstance(shape[axis], TiledAxis)
    return source.emit_constant(f"{start}tl.arange(0, {pad_shape(shape)[axis]})[None, {axes}]")


def emit_offsets(source: Source, shape: Shape, strides: Shape, start: int = 0) -> str:
    """Returns an expression for the offset of each element of a block of `shape`, with `strides` and from `start`."""
    terms = [f"{emit_coordinate(source, shape, axis)} * {strides[axis]}" for axis, n in enumerate(shape) if n > 1]
    return source.emit_constant(" + ".join([*terms, str(start)])) if terms else str(start)


def _has_padding(size: int) -> bool:
    return not size or size % pad_shape((size,))[0] != 0


def emit_bounds_masks(source: Source, shape: Shape, axes: Sequence[int] | None = None) -> list[str]:
    """Returns the masks that exclude the padding along `axes` of `shape`, by default along all axes."""
    axes = [axis for axis in (range(len(shape)) if axes is None else axes) if _has_padding(shape[axis])]
    masks = [f"({emit_coordinate(source, shape, axis)} < {shape[axis]})" for axis in axes]
    return [source.emit_constant(" & ".join(masks))] if masks else []


def emit_scalar(source: Source, number: float, dtype: str) -> str:
    """Returns a variable that holds `number` as a `dtype`.

    A float is written as its bit pattern, since Triton's literals lose the sign of zero and may round differently.
    """
    if dtype != "float":
        return source.emit_constant(f"tl.full([], {int(number)}, {source.types[dtype]})")
    with np.errstate(over="ignore"):
        bits = np.array(number, f"float{source.bits}").view(f"int{source.bits}")
    cast = f"tl.full([], {bits}, tl.int{source.bits}).to({source.types[dtype]}, bitcast=True)"
    return source.emit_constant(f"{cast}  # {float(number)}")


@dataclass(frozen=True)
class Block:
    """A Triton variable that holds one row of a value for each lane, in registers."""

    name: str
    dtype: str
    shape: Shape
    lanes: str = "R"
    squeezed_name: str | None = None
    """The variable that holds the same elements without unit axes, if this block was made from one."""

    @property
    def dims(self) -> str:
        return format_dims(self.lanes, pad_shape(self.shape))

    def emit_like(self, code: Section, expression: str) -> Block:
        """Assigns `expression` to a new variable in `code`, and returns it as a block of this type."""
        words = get_padded_numel(self.shape) * code.source.count_words(self.dtype) * (self.lanes == "R")
        return replace(self, name=code.emit_assignment(expression, words), squeezed_name=None)

    def emit_full(self, code: Section, number: float) -> Block:
        """Returns a new block of this type in which every element is `number`."""
        return self.emit_like(code, f"tl.broadcast_to({emit_scalar(code.source, number, self.dtype)}, {self.dims})")

    def apply_mask(self, code: Section, conditions: Sequence[str], number: float) -> Block:
        """Returns this block with `number` wherever one of `conditions` is false."""
        if not conditions:
            return self
        other = emit_scalar(code.source, number, self.dtype)
        return self.emit_like(code, f"tl.where({' & '.join(conditions)}, {self.name}, {other})")

    def expand_to_rank(self, rank: int) -> str:
        """Returns an expression for this block with leading unit axes added, up to `rank` feature axes."""
        missing = rank - len(self.shape)
        return f"{self.name}[:{', None' * missing}{', :' * len(self.shape)}]" if missing else self.name

    def broadcast(self, code: Section, shape: Shape, lanes: str) -> Block:
        result = replace(self, shape=shape, lanes=lanes, squeezed_name=None)
        return replace(result, name=code.emit_assignment(f"tl.broadcast_to({self.name}, {result.dims})"))

    def transpose(self, code: Section, axes: Shape) -> Block:
        result = replace(self, shape=tuple(self.shape[axis] for axis in axes))
        return result.emit_like(code, f"tl.permute({self.name}, {(0, *(axis + 1 for axis in axes))})")

    def reshape(self, code: Section, shape: Shape) -> Block:
        result = replace(self, shape=shape)
        if shape == self.shape:
            return self
        # Integers are excluded because Triton 3.6 can fail to compile the new axis of a dropout's RNG key.
        if self.dtype != "int" and [n for n in shape if n != 1] == [n for n in self.shape if n != 1]:
            return self._change_unit_axes(code, shape)
        if _get_padding_mask(shape) == _get_padding_mask(self.shape):
            return result.emit_like(code, f"tl.reshape({self.name}, {result.dims})")
        flat = emit_offsets(code.source, shape, get_dense_strides(shape))
        steps = zip(get_dense_strides(self.shape), self.shape, get_dense_strides(pad_shape(self.shape)), strict=True)
        return self._gather_elements(
            code, shape, " + ".join(f"{flat} // {step} % {n} * {padded_stride}" for step, n, padded_stride in steps)
        )

    def _change_unit_axes(self, code: Section, shape: Shape) -> Block:
        """Returns this block reshaped to `shape`, which differs only in its unit axes.

        A new axis is added by indexing, so that it is distributed over threads like the last dropped axis. After
        `tl.reshape` it would not be distributed at all.
        """
        squeezed_dims = format_dims(self.lanes, [n for n in pad_shape(self.shape) if n != 1])
        squeezed = self.squeezed_name or (
            code.emit_assignment(f"tl.reshape({self.name}, {squeezed_dims})") if 1 in self.shape else self.name
        )
        axes = "".join(", None" if n == 1 else ", :" for n in shape)
        return replace(replace(self, shape=shape).emit_like(code, f"{squeezed}[:{axes}]"), squeezed_name=squeezed)

    def shift_axis(self, code: Section, shape: Shape, axis: int, start: int) -> Block:
        """Returns a block of `shape` whose element i along `axis` is this block's `start + i`, where that exists."""
        padded_shape = pad_shape(self.shape)
        if start % padded_shape[axis] == 0 and pad_shape(shape)[axis] >= padded_shape[axis]:
            return self._repeat_axis(code, shape, axis)
        strides = get_dense_strides(padded_shape)
        return self._gather_elements(code, shape, emit_offsets(code.source, shape, strides, start * strides[axis]))

    def _repeat_axis(self, code: Section, shape: Shape, axis: int) -> Block:
        """Returns a block of `shape` that repeats this block along `axis`."""
        result, padded_shape = replace(self, shape=shape), pad_shape(self.shape)
        copies = format_dims(
            self.lanes, [*padded_shape[:axis], pad_shape(shape)[axis] // padded_shape[axis], *padded_shape[axis:]]
        )
        expanded = f"tl.broadcast_to(tl.expand_dims({self.name}, {axis + 1}), {copies})"
        return result.emit_like(code, f"tl.reshape({expanded}, {result.dims})")

    def _gather_elements(self, code: Section, shape: Shape, indices: str) -> Block:
        """Returns a block of `shape` with the elements at `indices` of this block, flattened with its padding.

        Indices outside the block wrap around.
        """
        result, size = replace(self, shape=shape), get_padded_numel(self.shape)
        wrapped = f"tl.full({format_dims('1', pad_shape(shape))}, {size - 1}, tl.int32) & ({indices})"
        index = code.source.emit_constant(f"tl.reshape({wrapped}, [1, {get_padded_numel(shape)}])")
        flat = f"tl.reshape({self.name}, [{self.lanes}, {size}])"
        return result.emit_like(code, f"tl.reshape(device.gather_columns({flat}, {index}), {result.dims})")


@functools.cache
def _get_padding_mask(shape: Shape) -> bytes:
    """Returns the mask of the elements of a flattened block of `shape` that are not padding."""
    used = np.zeros(pad_shape(shape), bool)
    used[tuple(map(slice, shape))] = True
    return used.tobytes()


@dataclass(frozen=True)
class MemoryView:
    """A strided view of one row of an array for each lane. It is loaded, in `code`, only if all of it is needed."""

    code: Section
    pointers: str
    mask: str | None
    """The mask of the active lanes, or None for a value without a domain."""
    dtype: str
    shape: Shape
    strides: Shape
    start: int = 0
    is_always_in_bounds: bool = False
    """Whether inactive lanes also point at a valid row. Loads with a predicate for each row tend to serialise."""

    def _emit_address_and_mask(self, lanes: str | None, conditions: Sequence[str] = ()) -> tuple[str, str]:
        """Returns the elements' addresses, and a mask that combines `lanes`, the bounds and `conditions`."""
        source, rank = self.code.source, len(self.shape)
        masks = [
            *([expand_lane_vector(lanes, rank)] if lanes else []),
            *emit_bounds_masks(source, self.shape),
            *conditions,
        ]
        address = (
            f"{expand_lane_vector(self.pointers, rank)} + {emit_offsets(source, self.shape, self.strides, self.start)}"
        )
        return address, " & ".join(masks)

    def load(self, conditions: Sequence[str] = (), other: str = "0") -> Block:
        """Loads this view into a block, with `other` in the padding and wherever one of `conditions` is false."""
        address, mask = self._emit_address_and_mask(None if self.is_always_in_bounds else self.mask, conditions)
        loaded = f"tl.load({address}, {mask}, {other})" if mask else f"tl.load({address})"
        block = Block("", self.dtype, self.shape, "R" if self.mask else "1")
        return block.emit_like(self.code, loaded + self.code.source.load_conversions[self.dtype])

    def store(self, x: Block) -> None:
        if math.prod(self.shape):
            address, mask = self._emit_address_and_mask(self.mask)
            self.code.add_lines(f"tl.store({', '.join(filter(None, [address, x.name, mask]))})")

    def transpose(self, axes: Shape) -> MemoryView:
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def shift_axis(self, shape: Shape, axis: int, start: int) -> MemoryView:
        """Returns a view of `shape` whose element i along `axis` is this view's `start + i`."""
        return replace(self, shape=shape, start=self.start + start * self.strides[axis])

    def reshape(self, shape: Shape) -> MemoryView | None:
        """Returns the view of the same elements in `shape`, or None if they are not contiguous."""
        axes = zip(self.shape, self.strides, get_dense_strides(self.shape), strict=True)
        is_contiguous = all(n == 1 or stride == dense for n, stride, dense in axes)
        return replace(self, shape=shape, strides=get_dense_strides(shape)) if is_contiguous else None
