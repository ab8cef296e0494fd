"""Distributes tasks of generated code over PyTorch's threads. A task's result never depends on its thread."""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence

import torch

from mpcompile.backends.llvm import heuristics
from mpcompile.backends.llvm.ir_builder import Function, Module, Reg
from mpcompile.backends.llvm.kernel_context import CACHE_LINE, round_up

ENTRY, PARALLEL_FOR, _WORKER = "entry", "torch_parallel_for", "worker"
Launch = Callable[..., None]
"""A prepared kernel launch, which takes the kernel's tensors."""


def add_worker(module: Module) -> tuple[Function, Reg, Reg]:
    """Adds the function that each thread runs to `module`.

    Returns the function, the thread's index, and the address of the fields that `emit_parallel_run` shares.
    """
    fn = module.add_function(_WORKER)
    fn.attributes = "noinline"
    thread, _, address = map(fn.add_parameter, ("i64", "i64", "i64"))
    return fn, thread, address.cast("inttoptr", "ptr").gep(1, "i64")


@contextlib.contextmanager
def emit_task_loop(shared: Reg, task_count: Reg) -> Iterator[Reg]:
    """Emits a worker's loop that atomically claims task indices below `task_count`, and yields the claimed index."""
    fn = shared.fn
    header = fn.start_basic_block()
    task_index = fn.emit_instruction(f"atomicrmw add {shared.gep(-1, 'i64')}, i64 1 monotonic", "i64")
    with fn.emit_if(task_index < task_count, next_label=header):
        yield task_index


def emit_parallel_run(thread_count: Reg, fields: Sequence[Reg]) -> None:
    """Emits code that runs the worker function on `thread_count` threads, which share `fields`."""
    fn = thread_count.fn
    shared = fn.allocate_stack("i64", 1 + len(fields))
    for i, field in enumerate([fn.const(0), *fields]):
        shared.gep(i, "i64").store(field)
    with fn.emit_if(thread_count > 1):
        fn.call(PARALLEL_FOR, [fn.const(0), thread_count, fn.const(1), Reg(fn, f"@{_WORKER}", "ptr"), shared], "i32")
    fn.call(_WORKER, [fn.const(0), fn.const(1), shared.cast("ptrtoint", "i64")])


@contextlib.contextmanager
def allocate_scratch(size: Reg) -> Iterator[Reg]:
    """Yields `size` aligned bytes from `malloc`, and then frees them and emits the entry point's return.

    The entry point returns 0 unless the allocation fails.
    """
    fn = size.fn
    memory = fn.call("malloc", [size + CACHE_LINE], "ptr")
    address = memory.cast("ptrtoint", "i64")
    with fn.emit_if(address.compare("ne", 0)):
        yield memory.gep((-address).binary_op("and", CACHE_LINE - 1), "i8")
        fn.call("free", [memory])
    fn.emit_return(address.compare("eq", 0).cast("zext", "i32"))


@contextlib.contextmanager
def add_task_kernel(module: Module) -> Iterator[tuple[Reg, Reg, Reg]]:
    """Adds a worker and an entry point for `bind_launch` to `module`. The `with` body emits one task.

    Yields the task's index, its thread's workspace and the address of the arguments.
    """
    fn, thread, shared = add_worker(module)
    packed, workspaces = (shared.gep(i, "i64").load("ptr") for i in range(2))
    task_count, size = (packed.gep(i, "i64").load("i64") for i in (1, 2))
    with emit_task_loop(shared, task_count) as task:
        yield task, workspaces.gep(thread * size, "i8"), packed.gep(3, "i64")
    fn.emit_return()
    packed = module.add_function(ENTRY, "i32", public=True).add_parameter("ptr")
    thread_count, size = (packed.gep(i, "i64").load("i64") for i in (0, 2))
    with allocate_scratch(thread_count * size) as workspaces:
        emit_parallel_run(thread_count, [packed, workspaces])


def choose_thread_count(multiplications: int) -> int:
    """Returns the number of threads for an extern kernel with `multiplications` multiplications."""
    return min(torch.get_num_threads(), 1 + multiplications // heuristics.MIN_THREAD_COST)


def bind_launch(
    entry: Callable[[bytes], int], thread_count: int, task_count: int, workspace_bytes: int, *scalars: int
) -> Launch:
    """Returns a function of tensors that runs `task_count` tasks of `entry`, each thread with `workspace_bytes`.

    A task's arguments are the tensors' addresses, followed by `scalars`.
    """
    prefix = struct.pack("3q", min(thread_count, task_count), task_count, round_up(workspace_bytes))
    suffix = struct.pack(f"{len(scalars)}q", *scalars)

    def launch_kernel(*arrays: torch.Tensor) -> None:
        if entry(prefix + struct.pack(f"{len(arrays)}q", *[x.data_ptr() for x in arrays]) + suffix):
            raise MemoryError("no memory for a kernel")

    return launch_kernel
