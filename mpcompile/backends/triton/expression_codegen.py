"""Emits the Triton code that computes values for each lane's row, or for each lane's current element of a segment."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from mpcompile.backends.triton.arithmetic import get_expression_template
from mpcompile.backends.triton.blocks import (
    Block,
    MemoryView,
    emit_bounds_masks,
    emit_coordinate,
    expand_lane_vector,
    format_dims,
    get_dense_strides,
    pad_shape,
)
from mpcompile.backends.triton.edge_matmul import emit_matmul, flatten_to_matrix
from mpcompile.backends.triton.source_builder import Section
from mpcompile.backends.triton.uniform_values import UniformEmitter, is_inline
from mpcompile.ir import Value, make
from mpcompile.ir.ops.reducers import get_identity
from mpcompile.ir.ops.tensor import get_concat_bounds
from mpcompile.ir.properties import is_gather_by
from mpcompile.ir.traversal import PredicateSet, topological_sort
from mpcompile.scheduling.loop_ir import Kernel, Loop, get_row_operands

View = Block | MemoryView


def get_block_type(code: Section, x: Value) -> Block:
    """Returns an unnamed block with the dtype, shape and lanes of `x`."""
    return Block("", x.dtype, code.source.get_shape(x), "R" if x.domain else "1")


def view_rows(
    code: Section, x: Value, array: str, rows: str, mask: str | None, row_stride: int | None = None
) -> MemoryView:
    """Returns the view of the row `rows` of `array` for each lane in `mask`, where `array` holds values like `x`.

    Row indices are 64-bit, and so are the offsets that are computed from them.
    """
    pointers = f"({array} + {rows} * {x.row_numel if row_stride is None else row_stride})"
    return MemoryView(code, pointers, mask, x.dtype, code.source.get_shape(x), get_dense_strides(x.shape))


@dataclass
class TritonExpressionEmitter:
    """Emits the values of `kernel` at each lane's `position` into `code`, and records a view of each in `views`."""

    code: Section
    kernel: Kernel
    position: str
    """Each lane's row index, or in a loop its element's position in CSR order."""
    mask: str
    """The mask of the active lanes."""
    loop: Loop | None = None
    outer: TritonExpressionEmitter | None = None
    views: dict[Value, View] = field(default_factory=dict)
    prefetched_indices: dict[str, str] = field(default_factory=dict)
    """For each index array that a loop reads in CSR order, the variable that the previous step has loaded."""
    loaded: dict[Value, Block] = field(default_factory=dict)

    @property
    def row(self) -> str:
        """Each lane's row index at `position`. In a loop it is loaded from the CSR permutation."""
        if self.loop:
            csr, num_segments = map(self.code.source.get_argument, (self.loop.csr, self.kernel.domain))
            return self._get_prefetched_index(f"{csr} + {num_segments} + 1")
        return self.position

    def get_view(self, x: Value) -> View:
        """Returns `x` as a block or a view of memory, and first emits its computation if necessary."""
        ready = PredicateSet(lambda y: y in self.views or y in self.kernel.materialized)
        for y in topological_sort([x], ready, self._list_inputs):
            if y not in self.views:
                self.views[y] = self._compute_value(y)
        return self.views[x]

    def get_block(self, x: Value) -> Block:
        """Returns `x` in registers, and first emits its computation or its load if necessary."""
        view = self.get_view(x)
        if isinstance(view, Block):
            return view
        if x not in self.loaded:
            self.loaded[x] = view.load()
        return self.loaded[x]

    def view_array(self, x: Value, rows: str) -> MemoryView:
        """Returns the view of each lane's row `rows` in the array that holds `x`."""
        stored = view_rows(self.code, x, self.code.source.get_argument(x), rows, self.mask)
        return replace(stored, is_always_in_bounds=rows in self.prefetched_indices.values())

    def _get_prefetched_index(self, array: str) -> str:
        """Returns the variable that holds the entry of the index `array` at the current position.

        It is 0 for inactive lanes, and a loop runs only if row 0 exists.
        """
        if array not in self.prefetched_indices:
            self.prefetched_indices[array] = self.code.source.make_variable(2)
        return self.prefetched_indices[array]

    def _is_outer_row_gather(self, x: Value) -> bool:
        """Returns whether `x` is a gather by the loop's index, which reads the row that owns the segment."""
        return self.loop is not None and is_gather_by(x, self.loop.index)

    def _list_inputs(self, x: Value) -> list[Value]:
        """Returns the operands that this emitter must compute before `x`."""
        return [] if self._is_outer_row_gather(x) else [y for y in get_row_operands(x) if x.op != "matmul" or y.domain]

    def _compute_value(self, x: Value) -> View:
        """Emits `x`, whose operands have been computed, and returns its view."""
        if not x.row_numel or x in self.code.source.absorbed:
            return get_block_type(self.code, x).emit_full(self.code, -0.0)
        if is_inline(x):
            return _emit_uniform(self.code, x)
        if x in self.kernel.materialized:
            return self._view_materialized(x)
        if self.outer and self._is_outer_row_gather(x):
            return self.outer.get_view(x.args[0])
        return _EMITTERS.get(x.op, _emit_pointwise)(self, x)

    def _view_materialized(self, x: Value) -> View:
        """Returns the view of the current row of the materialised value `x`."""
        source = self.code.source
        if x.domain is None:
            return view_rows(source.top, x, source.get_argument(x), "tl.arange(0, 1)", None)
        if self.loop and self.kernel.reads_permuted(x, self.loop):
            if x.type.target:
                return replace(
                    get_block_type(self.code, x),
                    name=self._get_prefetched_index(source.get_argument(self.loop.permute_edge_data(x))),
                )
            return self.view_array(self.loop.permute_edge_data(x), self.position)
        return self.view_array(x, self.row)

    def mask_term(self, total: Value) -> Block:
        """Returns each lane's term of the global sum `total`, which is 0 for an inactive lane."""
        return self.get_block(total.args[0]).apply_mask(self.code, [expand_lane_vector(self.mask, len(total.shape))], 0)

    def accumulate_matmul(self, total: str, x: Value) -> None:
        """Adds the active lanes' terms of the `total_matmul` `x` to the variable `total`."""
        masks = [expand_lane_vector(self.mask, 2), *emit_bounds_masks(self.code.source, x.args[0].shape, [0])]
        left, right = (flatten_to_matrix(self.code, self.get_block(y), masks) for y in x.args)
        self.code.add_lines(f"{total} = device.accumulate_transposed_dot({total}, {left}, {right}, PRECISION)")


def _emit_uniform(code: Section, x: Value) -> Block:
    """Returns the block of `x`, a value without a domain, which is computed at the start of the kernel."""
    source, block = code.source, get_block_type(code, x)
    elements = UniformEmitter(source.top, block.dims)
    coordinates = tuple(
        elements.emit_broadcast(emit_coordinate(source, block.shape, axis)) for axis in range(len(x.shape))
    )
    return replace(block, name=elements.emit_elements(x, coordinates))


def _emit_pointwise(emitter: TritonExpressionEmitter, y: Value) -> Block:
    result = get_block_type(emitter.code, y)
    operands = [emitter.get_block(x).expand_to_rank(len(y.shape)) for x in y.args]
    types = emitter.code.source.types
    return result.emit_like(
        emitter.code, get_expression_template(y).format(*operands, type=types[y.dtype], dims=result.dims)
    )


def _emit_count(emitter: TritonExpressionEmitter, y: Value) -> Block:
    """Returns the size of each lane's segment, from the CSR row pointers."""
    rowptr = f"{emitter.code.source.get_argument(make('grouping', y.args[0]))} + {emitter.row}"
    count = f"tl.load({rowptr} + 1, {emitter.mask}, 0) - tl.load({rowptr}, {emitter.mask}, 0)"
    return get_block_type(emitter.code, y).emit_like(emitter.code, count)


def _emit_reshape(emitter: TritonExpressionEmitter, y: Value) -> View:
    x, shape = emitter.get_view(y.args[0]), emitter.code.source.get_shape(y)
    return (isinstance(x, MemoryView) and x.reshape(shape)) or emitter.get_block(y.args[0]).reshape(emitter.code, shape)


def _emit_broadcast(emitter: TritonExpressionEmitter, y: Value) -> Block:
    return emitter.get_block(y.args[0]).broadcast(emitter.code, emitter.code.source.get_shape(y), "R")


def _emit_transpose(emitter: TritonExpressionEmitter, y: Value) -> View:
    x = emitter.get_view(y.args[0])
    return x.transpose(y.attrs["axes"]) if isinstance(x, MemoryView) else x.transpose(emitter.code, y.attrs["axes"])


def _emit_slice(emitter: TritonExpressionEmitter, y: Value) -> View:
    x, shift = emitter.get_view(y.args[0]), (y.shape, y.attrs["axis"], y.attrs["start"])
    return x.shift_axis(*shift) if isinstance(x, MemoryView) else x.shift_axis(emitter.code, *shift)


def _emit_concat(emitter: TritonExpressionEmitter, y: Value) -> Block:
    """Returns the concatenation `y`.

    Each part is shifted to its offset in a full-size block, and selected from there.
    """
    axis, joined = y.attrs["axis"], None
    coordinates = emit_coordinate(emitter.code.source, y.shape, axis)
    for part, (start, stop) in zip(y.args, get_concat_bounds(y), strict=True):
        if start == stop:
            continue
        x = emitter.get_view(part)
        if isinstance(x, MemoryView):
            shifted = x.shift_axis(y.shape, axis, -start).load(
                [f"({coordinates} >= {start})", f"({coordinates} < {stop})"]
            )
        else:
            shifted = x.shift_axis(emitter.code, y.shape, axis, -start)
        if joined:
            shifted = shifted.emit_like(
                emitter.code, f"tl.where({coordinates} < {start}, {joined.name}, {shifted.name})"
            )
        joined = shifted
    assert joined
    return joined


def _emit_reduce_axes(emitter: TritonExpressionEmitter, y: Value) -> Block:
    code, reduction_type, axes = emitter.code, y.attrs["kind"], y.attrs["axes"]
    x = emitter.get_block(y.args[0])
    x = x.apply_mask(code, emit_bounds_masks(code.source, x.shape, axes), get_identity(reduction_type, y.dtype))
    for axis in reversed(axes):
        if y in code.source.requires_bitwise_recompute and y.dtype == "float" and reduction_type in ("sum", "prod"):
            reduced = _emit_pairwise_reduction(x, reduction_type, axis)
        else:
            reduced = f"device.reduce_{reduction_type}({x.name}, {axis + 1})"
        x = replace(x, shape=x.shape[:axis] + x.shape[axis + 1 :]).emit_like(code, reduced)
    return x.reshape(code, y.shape)


def _emit_pairwise_reduction(x: Block, reduction_type: str, axis: int) -> str:
    """Returns an expression that reduces `axis` of `x` as a binary tree of adjacent pairs.

    The summation order of a plain `tl.sum` depends on the layout that Triton chooses.
    """
    sizes, part = pad_shape(x.shape), x.name
    for level in reversed(range(sizes[axis].bit_length() - 1)):
        pairs = format_dims("R", [*sizes[:axis], 1 << level, 2, *sizes[axis + 1 :]])
        part = f"device.reduce_{reduction_type}(tl.reshape({part}, {pairs}), {axis + 2})"
    return f"device.reduce_{reduction_type}({part}, {axis + 1})"


_EMITTERS: dict[str, Callable[[TritonExpressionEmitter, Value], View]] = {
    **dict.fromkeys(("copy", "detach", "index"), lambda emitter, y: emitter.get_view(y.args[0])),
    **dict.fromkeys(("broadcast", "spread"), _emit_broadcast),
    "gather": lambda emitter, y: emitter.view_array(y.args[0], emitter.get_block(y.args[1]).name),
    "ids": lambda emitter, y: replace(get_block_type(emitter.code, y), name=emitter.row),
    "count": _emit_count,
    "reshape": _emit_reshape,
    "transpose": _emit_transpose,
    "slice": _emit_slice,
    "concat": _emit_concat,
    "collapse": _emit_reduce_axes,
    "matmul": lambda emitter, y: emit_matmul(emitter.code, emitter.get_view(y.args[0]), y, emitter.loop is not None),
}
