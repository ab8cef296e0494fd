"""Renders a group of fused kernels as an LLVM module."""

import functools
from collections.abc import Callable, Mapping, Sequence

from mpcompile.backends.llvm import driver, heuristics, jit
from mpcompile.backends.llvm.expression_codegen import LlvmExpressionEmitter, StoreTarget
from mpcompile.backends.llvm.gemm.tiles import MatmulTiles, choose_tile_rows
from mpcompile.backends.llvm.ir_builder import CpuFeatures, Function, Module, Reg
from mpcompile.backends.llvm.kernel_context import CACHE_LINE, KernelContext, Workspace, is_derived_weight, round_up
from mpcompile.backends.llvm.kernel_fusion import FusedKernelGroup, as_kernel_group
from mpcompile.backends.llvm.kernel_templates import KernelTemplate, TemplateBinding
from mpcompile.backends.llvm.loop_nests import LlvmTypes
from mpcompile.backends.llvm.views import View
from mpcompile.ir import Value
from mpcompile.ir.traversal import PredicateSet
from mpcompile.scheduling.accumulators import make_accumulation, make_accumulator_state
from mpcompile.scheduling.loop_ir import GLOBAL_SUM_OPS, TILED_OPS, Kernel, Loop


def _estimate_row_cost(kernel: Kernel, roots: Sequence[Value]) -> int:
    """Returns the approximate operation count of `roots` for one row. A matmul runs many operations in each cycle."""
    return 8 + sum(
        x.args[0].row_numel * x.args[1].shape[1] // 4 if x.op in TILED_OPS else x.row_numel + 8
        for x in kernel.compute_backward_slice(roots)
    )


def _add_block_parameters(fn: Function, types: LlvmTypes, workspace: Workspace) -> tuple[KernelContext, Reg, Reg, Reg]:
    """Adds a block function's parameters to `fn`. Returns its context, row range (first, last) and partial sums."""
    first, last, partial, workspace_address = map(fn.add_parameter, ("i64", "i64", "ptr", "ptr"))
    return KernelContext(fn, types, workspace_address, workspace), first, last, partial


class _StageWriter:
    """Emits one kernel of a fused group as a separate function over a range of rows."""

    def __init__(
        self, kernel: Kernel, fn: Function, block: KernelContext, partial_offsets: Mapping[Value, int]
    ) -> None:
        self.kernel, self.fn = kernel, fn
        self.context, self.first, self.last, self.partial = _add_block_parameters(fn, block.types, block.workspace)
        self.partial_offsets = {x: partial_offsets[x] for x in kernel.results if x in partial_offsets}
        self.running_sums = {x: self.context.allocate_scratch_row(x) for x in self.partial_offsets if x.op == "total"}

    def _list_store_targets(self, emitter: LlvmExpressionEmitter, values: Sequence[Value]) -> list[StoreTarget]:
        """Returns a store for each output in `values`: to its array, or for a `total` to its running sum."""
        stores = [(x, emitter.get_destination(x)) for x in values if x.op not in GLOBAL_SUM_OPS]
        for x in values:
            if x.op == "total":
                state = make_accumulator_state(x, x.args[0].row_domain, -1 - self.partial_offsets[x])
                emitter.views[state] = self.running_sums[x]
                stores.append((make_accumulation(state, x.args[0], self.kernel.materialized), self.running_sums[x]))
        return stores

    def _get_partial_sum(self, x: Value) -> View:
        """Returns the view of this block's partial result of the global sum `x`."""
        return View.make_dense(
            self.partial.gep(self.partial_offsets[x], self.context.types.float_type),
            self.context.types.float_type,
            x.shape,
        )

    def _load_row_pointer(self, loop: Loop, row: Reg) -> Reg:
        return self.context.get_argument(loop.csr).gep(row, "i64").load("i64")

    def emit_body(self, intermediates: Sequence[Value]) -> KernelContext:
        """Emits the loop over rows and returns the function's context. The `intermediates` are already in cache."""
        kernel, context = self.kernel, self.context
        block_emitter = LlvmExpressionEmitter(context, kernel, self.first)
        partial_sums = {x: self._get_partial_sum(x).get_address() for x in self.partial_offsets}
        block_emitter.copy_values({x: (self._get_partial_sum(x), running) for x, running in self.running_sums.items()})
        row_tiles = MatmulTiles(block_emitter, kernel.row_roots, self.last, partial_sums, intermediates)
        loop_tiles = [
            MatmulTiles(
                LlvmExpressionEmitter(context, kernel, self._load_row_pointer(x, self.first), x),
                x.element_roots,
                self._load_row_pointer(x, self.last),
                partial_sums,
            )
            for x in kernel.loops
        ]
        with self.fn.emit_loop(self.first, self.last) as row:
            emitter = LlvmExpressionEmitter(context, kernel, row)
            row_tiles.enter_row(emitter)
            for loop, tiles in zip(kernel.loops, loop_tiles, strict=True):
                self._emit_segment_loop(emitter, loop, tiles)
            emitter.emit_values(self._list_store_targets(emitter, kernel.row_outputs))
        block_emitter.copy_values({x: (running, self._get_partial_sum(x)) for x, running in self.running_sums.items()})
        self.fn.emit_return()
        return context

    def _emit_segment_loop(self, row_emitter: LlvmExpressionEmitter, loop: Loop, tiles: MatmulTiles) -> None:
        """Emits `loop` over the current row's segment, and binds its reductions' results in `row_emitter`."""
        row_emitter.emit_values(bound_values=self.kernel.get_row_values(loop))
        states = {a.state: self.context.allocate_scratch_row(a.state) for a in loop.accumulators}
        for a in loop.accumulators:
            row_emitter.fill_view(states[a.state], a.initial_value)
        with self.fn.emit_loop(
            self._load_row_pointer(loop, row_emitter.position), self._load_row_pointer(loop, row_emitter.position + 1)
        ) as position:
            emitter = LlvmExpressionEmitter(self.context, self.kernel, position, loop, row_emitter, dict(states))
            tiles.enter_row(emitter)
            emitter.emit_values(
                [
                    *self._list_store_targets(emitter, loop.outputs),
                    *((a.step, states[a.state]) for a in loop.accumulators),
                ]
            )
        final_emitter = LlvmExpressionEmitter(self.context, self.kernel, row_emitter.position, views=dict(states))
        row_emitter.views.update({a.result: final_emitter.get_view(a.final_value) for a in loop.accumulators})


def _add_prologue(block: KernelContext, domain: Value) -> driver.Prologue:
    """Adds the function that computes the derived weights that `block` reads, such as transposes and slices.

    Each of them would otherwise cost an extern kernel call.
    """
    fn = block.fn.module.add_function(driver.PROLOGUE)
    context = KernelContext(fn, block.types, fn.add_parameter("ptr"), Workspace())
    emitter = LlvmExpressionEmitter(
        context, Kernel(domain, PredicateSet(lambda x: not is_derived_weight(x)), ()), fn.const(0)
    )
    workspace_offsets, stores = {}, []
    for x in filter(is_derived_weight, block.arguments):
        workspace_offsets[x] = context.workspace.size
        stores.append((x, context.allocate_workspace_row(x)))
    emitter.emit_values(stores)
    fn.emit_return()
    return driver.Prologue(context, workspace_offsets)


def _add_block_function(module: Module, group: FusedKernelGroup, types: LlvmTypes) -> driver.BlockFunction:
    """Adds the function that runs all stages of `group` on one block of rows, one row tile at a time.

    A stage addresses the tile buffer of an intermediate as if it were part of a whole array.
    """
    partial_offsets, partial_size = {}, 0
    for x in group.results:
        if x.op in GLOBAL_SUM_OPS:
            partial_offsets[x] = partial_size
            partial_size += round_up(x.row_numel, CACHE_LINE // 4)
    fn = module.add_function(driver.BLOCK)
    context, first, last, partial = _add_block_parameters(fn, types, Workspace())
    stages = [
        _StageWriter(kernel, module.add_function(f"stage{i}"), context, partial_offsets).emit_body(group.intermediates)
        for i, kernel in enumerate(group.stages)
    ]
    tile_rows = choose_tile_rows(group.intermediates) if len(stages) > 1 else 2**62
    buffers = {x: context.allocate_buffer(types.get_type(x), tile_rows * x.row_numel) for x in group.intermediates}
    with fn.emit_loop(first, last, tile_rows) as start:
        stop = (start + tile_rows).call_intrinsic("smin", last)
        arrays = {x: context.get_row_view(x, -start, buffer).get_address() for x, buffer in buffers.items()}
        for stage in stages:
            call_arguments = [arrays.get(x) or context.get_argument(x) for x in stage.arguments]
            fn.call(stage.fn.name, [start, stop, partial, context.workspace_address, *call_arguments])
    fn.emit_return()
    has_matmul = any(
        x.op in TILED_OPS for kernel in group.stages for x in kernel.compute_backward_slice(kernel.row_roots)
    )
    return driver.BlockFunction(
        context,
        group.domain,
        sum(_estimate_row_cost(kernel, kernel.row_roots) for kernel in group.stages),
        [
            (loop.csr, _estimate_row_cost(kernel, loop.element_roots))
            for kernel in group.stages
            for loop in kernel.loops
        ],
        partial_offsets,
        partial_size,
        _add_prologue(context, group.domain),
        heuristics.TILE_ROW_MULTIPLE if has_matmul else 1,
    )


@functools.lru_cache(maxsize=64)
def _render_template(template: KernelTemplate, float_type: str, cpu: CpuFeatures) -> tuple[str, list[Value]]:
    module = Module(cpu)
    arguments = driver.add_entry_point(
        module, _add_block_function(module, template.build_kernel_group(), LlvmTypes(float_type))
    )
    return str(module), arguments


def render_kernel(kernel: Kernel, float_type: str, cpu: CpuFeatures) -> tuple[str, list[Value]]:
    """Returns the LLVM module of `kernel`, and the domains and arrays that it takes after the thread count."""
    binding = TemplateBinding(as_kernel_group(kernel))
    text, arguments = _render_template(binding.template, float_type, cpu)
    return text, binding.restore_values(arguments)


def load_kernel(kernel: Kernel, float_type: str) -> tuple[Callable[[bytes], int], list[Value]]:
    """Returns the entry point of `kernel` for the host CPU, and its arguments. `float_type` is `float` or `double`."""
    text, arguments = render_kernel(kernel, float_type, jit.get_host_features())
    return jit.load_module(text), arguments
