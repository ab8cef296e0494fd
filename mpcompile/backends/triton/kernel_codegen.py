"""Renders a fused kernel as the source of a Triton function.

A *tile* assigns rows to the `R` lanes of a program (see `load_balancing`). In a kernel with global sums, a program
loops over many tiles, keeps the sums in registers and finally stores one row of partial sums (see `global_reductions`).
"""

import functools
from collections.abc import Callable
from dataclasses import replace

from mpcompile.backends.triton.blocks import Block, pad_shape
from mpcompile.backends.triton.expression_codegen import TritonExpressionEmitter, get_block_type
from mpcompile.backends.triton.global_reductions import PartialSums
from mpcompile.backends.triton.launch_shapes import LaunchShape, list_launch_shapes
from mpcompile.backends.triton.load_balancing import ROW_ASSIGNMENT_TYPES, make_row_assignment
from mpcompile.backends.triton.loops import ROW_ASSIGNMENT_SOURCE, LoopWriter, PartialAccumulators
from mpcompile.backends.triton.precision import Precision
from mpcompile.backends.triton.source_builder import Source
from mpcompile.backends.triton.task import Expression, Host, Task, divide_up
from mpcompile.ir import Value
from mpcompile.scheduling.loop_ir import GLOBAL_SUM_OPS, TILED_OPS, Kernel


class _KernelWriter:
    """Writes the Triton function of `kernel` with the unroll factor `unroll`, and emits its launches."""

    def __init__(self, kernel: Kernel, source: Source, precision: Precision, unroll: int) -> None:
        self.unroll = unroll
        self.kernel, self.source, self.partial_accumulators = kernel, source, PartialAccumulators(kernel)
        self.row_count = source.get_argument(kernel.domain)
        source.top.add_lines("lane = tl.arange(0, R)")
        work = [kernel.row_roots, *(loop.element_roots for loop in kernel.loops)]
        self.products = [x for roots in work for x in kernel.compute_backward_slice(roots) if x.op in TILED_OPS]
        self.reduces_each_tile = bool(self.products) and not kernel.loops
        """Whether global sums are reduced over lanes in each tile, which is cheap beside a matmul and frees registers.
        """
        self.partial_sums = PartialSums([x for x in kernel.results if x.op in GLOBAL_SUM_OPS])
        self.running_sums = {x: self._initialize_sum(x) for x in self.partial_sums.offsets}
        self._write_body()
        parameters = {"partials": f"*fp{source.bits}", "tile_count": "i32", "first_sum": "i64", "zero": "fp32"}
        if kernel.loops:
            parameters |= dict.fromkeys(("launch", "chunk_tiles", "first_rank"), "i32") | ROW_ASSIGNMENT_TYPES
            parameters |= {"float_states": f"*fp{source.bits}", "int_states": "*i64"}
        self.function = source.build_function(parameters, 1, R=1, PRECISION=precision if self.products else None)

    def _initialize_sum(self, x: Value) -> Block:
        """Returns the zero-initialised accumulator of the global sum `x`."""
        if x.op == "total":
            return get_block_type(self.source.top, x if self.reduces_each_tile else x.args[0]).emit_full(
                self.source.top, 0
            )
        name = self.source.top.emit_assignment(f"tl.full({list(pad_shape(x.shape))}, 0, {self.source.types['float']})")
        return replace(get_block_type(self.source.top, x), name=name)

    def _emit_output(self, emitter: TritonExpressionEmitter, x: Value) -> None:
        """Stores the kernel output `x`, or adds its terms to its accumulator if it is a global sum."""
        if x.op == "total_matmul":
            emitter.accumulate_matmul(self.running_sums[x].name, x)
        elif x.op == "total":
            term = emitter.mask_term(x)
            summed = f"tl.expand_dims(tl.sum({term.name}, 0), 0)" if self.reduces_each_tile else term.name
            emitter.code.add_lines(f"{self.running_sums[x].name} += {summed}")
        else:
            emitter.view_array(x, emitter.row).store(emitter.get_block(x))

    def _write_body(self) -> None:
        kernel, top = self.kernel, self.source.top
        top.add_lines("program = tl.program_id(0)")
        # Addresses that were hoisted out of the tile loop would occupy registers throughout the segment loops.
        grid_stride_loop = (
            f"for tile in tl.range(program, tile_count, tl.num_programs(0), disable_licm={bool(kernel.loops)}):"
        )
        tile = top.make_child(grid_stride_loop if self.running_sums else "if program < tile_count:")
        tile.add_lines(*["tile = program"] * (not self.running_sums))
        emitter = TritonExpressionEmitter(tile, kernel, "row", "live")
        if kernel.loops:
            tile.add_lines(
                *ROW_ASSIGNMENT_SOURCE.format(last=len(kernel.loops), size=self.row_count).strip().splitlines()
            )
            for loop_index, loop in enumerate(kernel.loops):
                LoopWriter(emitter, loop, loop_index, self.partial_accumulators, self.unroll).write_loop(
                    self._emit_output
                )
            emitter.mask = tile.emit_assignment(f"{emitter.mask} & ((lane == 0) | (rank >= vector_row_count))")
        else:
            tile.add_lines("row = tl.cast(tile, tl.int64) * R + lane", f"live = row < {self.row_count}")
        for x in kernel.row_outputs:
            self._emit_output(emitter, x)
        top.add_lines(tile)
        for x, total in self.running_sums.items():
            summed = f"tl.sum({total.name}, 0)" if x.op == "total" else total.name
            partial = get_block_type(top, x).emit_like(top, f"tl.expand_dims({summed}, 0)")
            self.partial_sums.store_partial(top, x, partial, "first_sum + program")

    def _list_launches(self, host: Host, lanes: int) -> list[tuple[str, list[Expression]]]:
        """Returns the tile count and the trailing arguments of each launch, for programs of `lanes` lanes.

        The first launch also computes every row that is not split.
        """
        rows = host.get_name(self.kernel.domain)
        if not self.kernel.loops:
            return [(divide_up(rows, lanes), [])]
        name = host.get_name(make_row_assignment(self.kernel))
        vector_rows, split_rows, chunks = (
            f"{name}.{field}" for field in ("vector_row_count", "split_row_count", "chunk_count")
        )
        fields = [f"{name}.{field}{'.data_ptr()' * x.startswith('*')}" for field, x in ROW_ASSIGNMENT_TYPES.items()]
        sizes = (
            self.partial_accumulators.widths["float"] * self.source.bits // 8,
            self.partial_accumulators.widths["int"] * 8,
        )
        common_arguments = [*fields, *(host.allocate_scratch(f"{chunks} * {size}") if size else 0 for size in sizes)]
        unsplit = f"{vector_rows} - {split_rows} + {divide_up(f'{rows} - {vector_rows}', lanes)}"
        tiles = [f"{chunks} + {unsplit}", *[chunks] * (len(self.kernel.loops) - 1)]
        launches: list[tuple[str, list[Expression]]]
        launches = [
            (count, [loop_index, chunks, split_rows, *common_arguments]) for loop_index, count in enumerate(tiles)
        ]
        return [*launches, (split_rows, [0, 0, 0, *common_arguments])]

    def emit_launches(self, host: Host, shape: LaunchShape) -> None:
        """Adds the kernel's launches with `shape` to `host`, followed by the reduction of any partial sums."""
        bits, launches = self.source.bits, self._list_launches(host, shape.lanes)
        constants = shape.lanes, *self.function.constants[1:]
        function = replace(self.function, warps=shape.warps, constants=constants, max_registers=shape.max_registers)
        limit = self.partial_sums.get_max_programs(shape.warps)
        grids = [host.define_size(f"min({tiles}, {limit})" if self.running_sums else tiles) for tiles, _ in launches]
        partials = self.partial_sums.allocate_partials(host, " + ".join(grids), bits)
        arguments = [host.get_name(x) for x in self.source.arguments]
        for i, (tiles, rest) in enumerate(launches):
            first_sum = " + ".join(grids[:i]) or 0
            host.add_launch(function, grids[i], [*arguments, partials, host.define_size(tiles), first_sum, 0, *rest])
        self.partial_sums.emit_reduction(host, partials, " + ".join(grids), bits)


def build_kernel_task(kernel: Kernel, create_source: Callable[[], Source], precision: Precision) -> Task:
    """Returns the task that runs `kernel`."""
    get_writer = functools.cache(lambda unroll: _KernelWriter(kernel, create_source(), precision, unroll))
    shapes = list_launch_shapes(kernel, get_writer(1).source, get_writer(1).products)
    extent = make_row_assignment(kernel) if kernel.loops else kernel.domain
    inputs = [extent, *(x for x in get_writer(1).source.arguments if x not in kernel.results)]

    def emit_launches(host: Host, shape: LaunchShape) -> None:
        get_writer(shape.unroll).emit_launches(host, shape)

    return Task(
        "sweep" if kernel.loops else "rows", inputs, kernel.results, emit_launches, lambda is_small: shapes, [extent]
    )
