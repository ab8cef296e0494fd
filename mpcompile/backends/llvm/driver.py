"""Emits a kernel's entry point, which splits the rows into blocks, runs them in parallel and adds their partial sums.

PyTorch's threads claim the blocks. The blocks depend on the graph alone and their partial sums are added in order, so
results do not depend on the thread count.
"""

from dataclasses import dataclass

from mpcompile.backends.llvm import heuristics
from mpcompile.backends.llvm.ir_builder import BYTES, Function, Module, Reg
from mpcompile.backends.llvm.kernel_context import CACHE_LINE, KernelContext, round_up
from mpcompile.backends.llvm.threads import ENTRY, add_worker, allocate_scratch, emit_parallel_run, emit_task_loop
from mpcompile.ir import Value

PROLOGUE, BLOCK = "prologue", "block"
_BLOCK_COUNT, _TOTAL_COST, _PARTIALS, _WORKSPACES, _ARGUMENTS = range(5)
"""The field indices of the struct that the worker threads share."""


@dataclass(frozen=True)
class Prologue:
    """Describes the function `prologue(workspace, *arguments)`, which computes derived weights into `workspace`."""

    context: KernelContext
    workspace_offsets: dict[Value, int]


@dataclass(frozen=True)
class BlockFunction:
    """Describes the function `block(first, last, partial, workspace, *arguments)`, which computes one block of rows."""

    context: KernelContext
    domain: Value
    row_cost: int
    loop_costs: list[tuple[Value, int]]
    """The CSR structure of each loop, and the loop's cost for each element."""
    partial_offsets: dict[Value, int]
    partial_size: int
    prologue: Prologue
    row_step: int
    """Blocks start at multiples of this, so that a matmul has no remainder rows."""

    def emit_cost_before(self, row: Reg, arguments: dict[Value, Reg]) -> Reg:
        """Returns the estimated cost of all rows before `row`."""
        prefix_cost = row * self.row_cost
        for csr, cost in self.loop_costs:
            prefix_cost += arguments[csr].gep(row, "i64").load("i64") * cost
        return prefix_cost

    def emit_block_count(self, total_cost: Reg) -> Reg:
        """Returns the number of blocks for `total_cost`: 1 or an even number.

        The threshold for a second block is lower than that for further blocks, since it gains more.
        """
        block_cost = max(heuristics.MIN_BLOCK_COST, heuristics.BLOCK_COST_PER_PARTIAL_SUM * self.partial_size)
        capped_count = (total_cost / block_cost).call_intrinsic("smin", heuristics.MAX_BLOCK_COUNT)
        is_parallel = total_cost > max(
            2 * heuristics.MIN_BLOCK_COST, heuristics.BLOCK_COST_PER_PARTIAL_SUM // 8 * self.partial_size
        )
        return is_parallel.select((capped_count + 1).binary_op("and", -2).call_intrinsic("smax", 2), 1)


def _emit_first_row_search(fn: Function, block: BlockFunction, min_cost: Reg, arguments: dict[Value, Reg]) -> Reg:
    """Returns the first valid block start that has a cost of at least `min_cost` before it, by binary search."""
    low, high = fn.add_variable(fn.const(0)), fn.add_variable(arguments[block.domain])
    header = fn.start_basic_block()
    with fn.emit_if(low.get() < high.get(), next_label=header):
        middle = (low.get() + high.get()).binary_op("lshr", 1)
        is_below = block.emit_cost_before(middle, arguments) < min_cost
        low.set(is_below.select(middle + 1, low.get()))
        high.set(is_below.select(high.get(), middle))
    return ((low.get() + (block.row_step - 1)) / block.row_step * block.row_step).call_intrinsic(
        "smin", arguments[block.domain]
    )


def _add_worker(module: Module, block: BlockFunction) -> None:
    """Adds the worker function, which claims blocks and calls the block function on each."""
    (fn, thread, shared), context = add_worker(module), block.context
    block_count, total_cost = (shared.gep(i, "i64").load("i64") for i in (_BLOCK_COUNT, _TOTAL_COST))
    partials, workspaces = (shared.gep(i, "i64").load("ptr") for i in (_PARTIALS, _WORKSPACES))
    arguments = {
        x: shared.gep(_ARGUMENTS + i, "i64").load(p.llvm_type) for i, (x, p) in enumerate(context.arguments.items())
    }
    workspace = workspaces.gep(thread * context.workspace.size, "i8")
    for offset in context.workspace.flag_offsets:
        workspace.gep(offset, "i8").store(fn.const(0, "i8"))
    with emit_task_loop(shared, block_count) as block_index:
        first, last = (
            _emit_first_row_search(fn, block, (total_cost / block_count + 1) * (block_index + i), arguments)
            for i in (0, 1)
        )
        partial = partials.gep(block_index * block.partial_size, context.types.float_type)
        partial.zero_bytes(block.partial_size * BYTES[context.types.float_type])
        fn.call(BLOCK, [first, last, partial, workspace, *arguments.values()])
    fn.emit_return()


def _emit_partial_sum_reduction(
    fn: Function, block: BlockFunction, partials: Reg, block_count: Reg, arguments: dict[Value, Reg]
) -> None:
    """Emits code that adds the `partials` of `block_count` blocks in order, and stores each global sum."""
    float_type, lanes = block.context.types.float_type, CACHE_LINE // 4
    with fn.emit_loop(1, block_count) as block_index, fn.emit_loop(0, block.partial_size, lanes) as i:
        total = partials.gep(i, float_type)
        total.store(
            total.load(float_type, lanes)
            + total.gep(block_index * block.partial_size, float_type).load(float_type, lanes)
        )
    for x, start in block.partial_offsets.items():
        size = fn.const(x.row_numel * BYTES[float_type])
        fn.call("llvm.memcpy.p0.p0.i64", [arguments[x], partials.gep(start, float_type), size, fn.const(0, "i1")])


def add_entry_point(module: Module, block: BlockFunction) -> list[Value]:
    """Adds the entry point for `block` to `module`, and returns the values that it takes after the thread count.

    The entry point returns 0 unless it runs out of memory.
    """
    context = block.context
    for x in (block.domain, *block.partial_offsets):
        context.get_argument(x)
    _add_worker(module, block)
    fn = module.add_function(ENTRY, "i32", public=True)
    prologue = block.prologue
    parameter_types = {
        x: p.llvm_type
        for x, p in (context.arguments | prologue.context.arguments).items()
        if x not in prologue.workspace_offsets
    }
    thread_count, *values = fn.unpack_arguments(["i64", *parameter_types.values()])
    arguments = dict(zip(parameter_types, values, strict=True))
    total_cost = block.emit_cost_before(arguments[block.domain], arguments)
    block_count = block.emit_block_count(total_cost)
    thread_count = thread_count.call_intrinsic("smin", block_count)
    partial_bytes = block_count * round_up(block.partial_size * BYTES[context.types.float_type])
    with allocate_scratch(
        partial_bytes + thread_count * context.workspace.size + prologue.context.workspace.size
    ) as scratch:
        fn.call(PROLOGUE, [scratch, *(arguments[x] for x in prologue.context.arguments)])
        partials = scratch.gep(prologue.context.workspace.size, "i8")
        values = [
            scratch.gep(prologue.workspace_offsets[x], "i8") if x in prologue.workspace_offsets else arguments[x]
            for x in context.arguments
        ]
        emit_parallel_run(thread_count, [block_count, total_cost, partials, partials.gep(partial_bytes, "i8"), *values])
        if block.partial_offsets:
            _emit_partial_sum_reduction(fn, block, partials, block_count, arguments)
    return list(arguments)
