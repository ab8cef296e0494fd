"""Implements a cache-blocked GEMM, for weights that do not fit in cache or that differ between rows.

A task computes one tile of C. It packs blocks of A and B in the order in which the microkernel reads them. The
summation order of an element does not depend on its tile, so the tiling may depend on the thread count.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from mpcompile.backends.llvm import heuristics, jit, threads
from mpcompile.backends.llvm.ir_builder import BYTES, CpuFeatures, Module, Reg
from mpcompile.backends.llvm.kernel_context import CACHE_LINE, round_up
from mpcompile.backends.llvm.loop_nests import transpose_vectors
from mpcompile.backends.llvm.runtime_kernels import LLVM_FLOAT_TYPES

_MAX_PACKING_SIDE = CACHE_LINE // 4
"""Operands are packed in square blocks with at most this side length."""


class GemmGroup(NamedTuple):
    """One GEMM of a grouped launch: the element offsets of its matrices, its row count and its inner size."""

    c: int
    a: int
    b: int
    rows: int
    depth: int


class _GemmModuleWriter:
    """Builds the LLVM module with the packing functions, the microkernels and the entry point."""

    def __init__(self, cpu: CpuFeatures, llvm_type: str) -> None:
        self.module, self.llvm_type = Module(cpu), llvm_type
        self.lanes = cpu.vector_bytes // BYTES[llvm_type]
        self.panel_rows, self.panel_columns = cpu.register_count // 4, heuristics.GEMM_PANEL_VECTORS * self.lanes
        self._add_packing_function("pack_a", self.panel_rows)
        self._add_packing_function("pack_b", self.panel_columns)
        self.microkernel_shapes = list(
            itertools.product(
                (heuristics.GEMM_REMAINDER_ROWS, self.panel_rows), range(1, heuristics.GEMM_PANEL_VECTORS + 1)
            )
        )
        for height, vectors in self.microkernel_shapes:
            self._add_microkernel(height, vectors)
        with threads.add_task_kernel(self.module) as task:
            self._emit_task(*task)

    def _add_packing_function(self, name: str, width: int) -> None:
        """Adds the function `name`, which packs `count` lines of `depth` terms into term-major panels of `width` lines.

        Either the line stride or the depth stride must be 1.
        """
        fn, llvm_type, side = self.module.add_function(name), self.llvm_type, min(width, self.lanes)
        fn.attributes = "noinline"
        out, x, count, depth, line_stride, depth_stride = map(
            fn.add_parameter, ("ptr", "ptr", "i64", "i64", "i64", "i64")
        )
        panel_size = _emit_panel_depth(depth)
        with (
            fn.emit_if(line_stride.compare("eq", 1)),
            fn.emit_loop(0, depth) as k,
            fn.emit_loop(0, count, width) as first,
        ):
            source = x.gep(k * depth_stride + first, llvm_type)
            address = out.gep(first * panel_size + k * width, llvm_type)
            for i in range(0, width, side):
                address.gep(i, llvm_type).store(
                    source.gep(i, llvm_type).load_prefix(count - first - i, llvm_type, side)
                )
        with fn.emit_if(line_stride.compare("ne", 1)), fn.emit_loop(0, count, side) as first:
            lines = [x.gep((first + i).call_intrinsic("smin", count - 1) * line_stride, llvm_type) for i in range(side)]
            panel = out.gep(first / width * width * panel_size + first.binary_op("srem", width), llvm_type)
            with fn.emit_loop(0, depth, side) as k:
                for i, terms in enumerate(
                    transpose_vectors([y.gep(k, llvm_type).load_prefix(depth - k, llvm_type, side) for y in lines])
                ):
                    panel.gep((k + i) * width, llvm_type).store(terms)
        fn.emit_return()

    def _add_microkernel(self, height: int, vectors: int) -> None:
        """Adds the function that multiplies two packed panels into `height` rows and `vectors` vectors of C.

        It overwrites C for the first block of the inner axis, and adds to C for the later ones.
        """
        fn, llvm_type, lanes = self.module.add_function(f"block{height}_{vectors}"), self.llvm_type, self.lanes
        fn.attributes = "noinline"
        c, a, b, stride, rows, columns, depth, accumulates = map(
            fn.add_parameter, ("ptr",) * 3 + ("i64",) * 4 + ("i1",)
        )
        starts = range(0, vectors * lanes, lanes)
        sums = [[fn.add_variable(fn.const(0, llvm_type, lanes)) for _ in starts] for _ in range(height)]
        with fn.emit_loop(0, rows.call_intrinsic("smin", height)) as row:
            for j in starts:
                c.gep(row * stride + j, llvm_type).prefetch()
        with fn.emit_loop(0, depth) as k:
            a_step, b_step = a.gep(k * self.panel_rows, llvm_type), b.gep(k * self.panel_columns, llvm_type)
            right = [b_step.gep(j, llvm_type).load(llvm_type, lanes) for j in starts]
            for i, line in enumerate(sums):
                left = a_step.gep(i, llvm_type).load(llvm_type, 1).shuffle([0] * lanes)
                for x, total in zip(right, line, strict=True):
                    total.set(left.fma(x, total.get()))
        result_buffer = fn.allocate_stack(llvm_type, height * self.panel_columns)
        for i, line in enumerate(sums):
            for j, total in zip(starts, line, strict=True):
                result_buffer.gep(i * self.panel_columns + j, llvm_type).store(total.get())
        with fn.emit_loop(0, rows.call_intrinsic("smin", height)) as row:
            for j in starts:
                address = c.gep(row * stride + j, llvm_type)
                previous = address.load_prefix(accumulates.select(columns - j, 0), llvm_type, lanes)
                address.store_prefix(
                    columns - j,
                    previous + result_buffer.gep(row * self.panel_columns + j, llvm_type).load(llvm_type, lanes),
                )
        fn.emit_return()

    def _emit_task(self, task: Reg, workspace: Reg, arguments: Reg) -> None:
        """Decodes the index `task` into a group, a batch item and a tile, and emits that tile's computation."""
        llvm_type = self.llvm_type
        c, a, b = (arguments.gep(i, "i64").load("ptr") for i in range(3))
        parameters = [arguments.gep(i, "i64").load("i64") for i in range(3, 17)]
        (
            batch,
            columns,
            tile_rows,
            tile_columns,
            row_tiles,
            column_tiles,
            c_batch,
            c_row,
            a_batch,
            a_row,
            a_term,
            b_batch,
            *b_strides,
        ) = parameters
        indices = []
        for count in (column_tiles, row_tiles, batch):
            indices.append(task.binary_op("urem", count))
            task = task.binary_op("udiv", count)
        column, row, item = indices[0] * tile_columns, indices[1] * tile_rows, indices[2]
        fields = arguments.gep(task * len(GemmGroup._fields) + 3 + len(parameters), "i64")
        c_start, a_start, b_start, rows, depth = (
            fields.gep(i, "i64").load("i64") for i in range(len(GemmGroup._fields))
        )
        with task.fn.emit_if(row < rows):
            self._emit_tile(
                workspace,
                (c.gep(c_start + item * c_batch + row * c_row + column, llvm_type), c_row),
                (a.gep(a_start + item * a_batch + row * a_row, llvm_type), a_row, a_term),
                (b.gep(b_start + item * b_batch + column * b_strides[1], llvm_type), *b_strides),
                (
                    (rows - row).call_intrinsic("smin", tile_rows),
                    depth,
                    (columns - column).call_intrinsic("smin", tile_columns),
                ),
            )

    def _emit_tile(
        self, workspace: Reg, c: Sequence[Reg], a: Sequence[Reg], b: Sequence[Reg], sizes: Sequence[Reg]
    ) -> None:
        """Emits `c = a @ b` for one tile with `sizes` (rows, depth, columns).

        Each matrix is an address and its strides.
        """
        fn, llvm_type, (rows, depth, columns) = workspace.fn, self.llvm_type, sizes
        with fn.emit_loop(0, depth.call_intrinsic("smax", 1), heuristics.GEMM_BLOCK_DEPTH) as k:
            terms = (depth - k).call_intrinsic("smin", heuristics.GEMM_BLOCK_DEPTH)
            size = _emit_panel_depth(terms)
            packed_a, packed_b = workspace, workspace.gep(size * heuristics.GEMM_BLOCK_ROWS, llvm_type)
            fn.call("pack_b", [packed_b, b[0].gep(k * b[1], llvm_type), columns, terms, b[2], b[1]])
            with fn.emit_loop(0, rows, heuristics.GEMM_BLOCK_ROWS) as first:
                count = (rows - first).call_intrinsic("smin", heuristics.GEMM_BLOCK_ROWS)
                fn.call("pack_a", [packed_a, a[0].gep(first * a[1] + k * a[2], llvm_type), count, terms, a[1], a[2]])
                with fn.emit_loop(0, count, self.panel_rows) as i, fn.emit_loop(0, columns, self.panel_columns) as j:
                    panels = packed_a.gep(i * size, llvm_type), packed_b.gep(j * size, llvm_type)
                    call_arguments = [
                        c[0].gep((first + i) * c[1] + j, llvm_type),
                        *panels,
                        c[1],
                        count - i,
                        columns - j,
                        terms,
                    ]
                    vector_count = ((columns - j - 1) / self.lanes + 1).call_intrinsic(
                        "smin", heuristics.GEMM_PANEL_VECTORS
                    )
                    height = (count - i > heuristics.GEMM_REMAINDER_ROWS).select(
                        fn.const(self.panel_rows), heuristics.GEMM_REMAINDER_ROWS
                    )
                    for kernel_height, vectors in self.microkernel_shapes:
                        with fn.emit_if(
                            vector_count.compare("eq", vectors).binary_op("and", height.compare("eq", kernel_height))
                        ):
                            fn.call(f"block{kernel_height}_{vectors}", [*call_arguments, k > 0])


def _emit_panel_depth(terms: Reg) -> Reg:
    """Returns the allocated depth of a panel of `terms`. One extra term maps the panels to different cache sets."""
    return (terms + (_MAX_PACKING_SIDE - 1)).binary_op("and", -_MAX_PACKING_SIDE) + 1


def render_module(cpu: CpuFeatures, llvm_type: str) -> str:
    return str(_GemmModuleWriter(cpu, llvm_type).module)


@functools.cache
def _load_entry_point(cpu: CpuFeatures, llvm_type: str) -> Callable[[bytes], int]:
    return jit.load_module(render_module(cpu, llvm_type))


def _choose_tiling(rows: int, columns: int, itemsize: int, min_tiles: int) -> tuple[int, int, int, int]:
    """Returns a tile's rows and columns, and the tile counts along both axes, for about `min_tiles` tiles or more."""
    row_tiles, column_tiles = 1, -(-columns * itemsize // heuristics.GEMM_BLOCK_COLUMN_BYTES)
    while (
        min_tiles > 1
        and (row_tiles * column_tiles < min_tiles or row_tiles * column_tiles % 2)
        and row_tiles * column_tiles < 8 * min_tiles
    ):
        row_tiles, column_tiles = (
            (row_tiles + 1, column_tiles)
            if rows * column_tiles > columns * row_tiles
            else (row_tiles, column_tiles + 1)
        )
    tile_rows = round_up(-(-rows // row_tiles), 8)
    tile_columns = round_up(-(-columns // column_tiles), CACHE_LINE // itemsize)
    return tile_rows, tile_columns, -(-rows // tile_rows), -(-columns // tile_columns)


def prepare_gemm(c: Tensor, a: Tensor, b: Tensor, groups: Sequence[GemmGroup]) -> threads.Launch:
    """Returns a launch that computes `c = a @ b` for each of `groups`, on any tensors with the same layouts.

    The last three axes of each tensor are a batch of matrices. The rows of `c` must be contiguous.
    """
    batch, columns, itemsize = c.shape[-3], c.shape[-1], c.itemsize
    packing_cost = heuristics.GEMM_PACKING_COST
    work = batch * sum([(x.rows + packing_cost) * x.depth for x in groups]) * (columns + packing_cost)
    thread_count = threads.choose_thread_count(work)
    min_tiles = -(-heuristics.GEMM_TASKS_PER_THREAD * thread_count // (batch * len(groups))) if thread_count > 1 else 1
    tile_rows, tile_columns, row_tiles, column_tiles = _choose_tiling(
        max([x.rows for x in groups]), columns, itemsize, min_tiles
    )
    depth = round_up(min(max([x.depth for x in groups]), heuristics.GEMM_BLOCK_DEPTH), _MAX_PACKING_SIDE) + 1
    return threads.bind_launch(
        _load_entry_point(jit.get_host_features(), LLVM_FLOAT_TYPES[c.dtype]),
        thread_count,
        len(groups) * batch * row_tiles * column_tiles,
        depth
        * (heuristics.GEMM_BLOCK_ROWS + tile_columns + heuristics.GEMM_PANEL_VECTORS * _MAX_PACKING_SIDE)
        * itemsize,
        *(batch, columns, tile_rows, tile_columns, row_tiles, column_tiles),
        *(*c.stride()[-3:-1], *a.stride()[-3:], *b.stride()[-3:]),
        *[x for group in groups for x in group],
    )
