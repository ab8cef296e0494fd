"""Implements the native helpers that the wrapper calls between kernels: CSR construction and the NaN search."""

import functools
from collections.abc import Callable
from struct import pack

import torch

from mpcompile.backends.llvm import heuristics, jit, threads
from mpcompile.backends.llvm.buffer_pool import allocate_tensor
from mpcompile.backends.llvm.ir_builder import Module, Reg

LLVM_FLOAT_TYPES = {torch.float32: "float", torch.float64: "double"}


def _emit_sorted_csr(index: Reg, size: Reg, num_segments: Reg, ends: Reg, permutation: Reg) -> None:
    """Emits the segment `ends` and the identity `permutation` for an `index` that is already sorted.

    A counting sort would serialise on repeated increments of one counter.
    """
    fn = index.fn
    with fn.emit_loop(0, size) as i:
        ends.gep(index.gep(i, "i64").load("i64"), "i64").store(i + 1)
        permutation.gep(i, "i64").store(i)
    last = fn.add_variable(fn.const(0))
    with fn.emit_loop(0, num_segments) as key:
        last.set(last.get().call_intrinsic("smax", ends.gep(key, "i64").load("i64")))
        ends.gep(key, "i64").store(last.get())


def _emit_is_sorted(index: Reg, size: Reg) -> Reg:
    fn = index.fn
    position = fn.add_variable(fn.const(1))
    header = fn.start_basic_block()
    i = position.get()
    with (
        fn.emit_if(i < size),
        fn.emit_if(~(index.gep(i, "i64").load("i64") < index.gep(i - 1, "i64").load("i64")), next_label=header),
    ):
        position.set(i + 1)
    return ~(position.get() < size)


def _add_csr_builder(module: Module) -> None:
    """Adds the entry point that builds a CSR structure with a stable counting sort.

    Entry `key + 1` of `rowptr` first counts the segment's rows, and then holds its next free position.
    """
    fn = module.add_function(threads.ENTRY, "i32", public=True)
    index, size, num_segments, rowptr = fn.unpack_arguments(("ptr", "i64", "i64", "ptr"))
    permutation, cursors = rowptr.gep(num_segments + 1, "i64"), rowptr.gep(1, "i64")
    rowptr.zero_bytes((num_segments + 1) * 8)
    is_sorted = _emit_is_sorted(index, size)
    with fn.emit_if(is_sorted):
        _emit_sorted_csr(index, size, num_segments, cursors, permutation)
    fn.emit_return_if(is_sorted, fn.const(0, "i32"))
    with fn.emit_loop(0, size) as i:
        counter = cursors.gep(index.gep(i, "i64").load("i64"), "i64")
        counter.store(counter.load("i64") + 1)
    prefix_sum = fn.add_variable(fn.const(0))
    with fn.emit_loop(0, num_segments) as key:
        count = cursors.gep(key, "i64").load("i64")
        cursors.gep(key, "i64").store(prefix_sum.get())
        prefix_sum.set(prefix_sum.get() + count)
    with fn.emit_loop(0, size) as i:
        cursor = cursors.gep(index.gep(i, "i64").load("i64"), "i64")
        position = cursor.load("i64")
        cursor.store(position + 1)
        permutation.gep(position, "i64").store(i)
    fn.emit_return(fn.const(0, "i32"))


def _add_nan_search(module: Module, float_type: str) -> None:
    """Adds the entry point that scans an array of `float_type` in parallel, and returns nonzero if it has a NaN."""
    (fn, _, shared), lanes = threads.add_worker(module), 16
    data, size, result_address = (
        shared.gep(i, "i64").load(llvm_type) for i, llvm_type in enumerate(("ptr", "i64", "ptr"))
    )
    nan_mask = fn.add_variable(fn.const(0, "i32", lanes))
    task_size = heuristics.NAN_SEARCH_ELEMENTS_PER_TASK
    with threads.emit_task_loop(shared, size / task_size + 1) as task:
        stop = (task * task_size + task_size).call_intrinsic("smin", size)
        vector_stop = stop.binary_op("and", -lanes)
        for first, last, step in ((task * task_size, vector_stop, lanes), (vector_stop, stop, 1)):
            with fn.emit_loop(first, last, step) as i:
                x = data.gep(i, float_type).load(float_type, step).shuffle([lane % step for lane in range(lanes)])
                nan_mask.set(nan_mask.get().binary_op("or", x.compare("uno", x).cast("sext", "i32")))
    has_seen_nan = fn.call(f"llvm.vector.reduce.or.v{lanes}i32", [nan_mask.get()], "i32")
    fn.emit_instruction(f"atomicrmw or {result_address}, {has_seen_nan} monotonic", "i32")
    fn.emit_return()
    fn = module.add_function(threads.ENTRY, "i32", public=True)
    thread_count, data, size = fn.unpack_arguments(("i64", "ptr", "i64"))
    total = fn.add_variable(fn.const(0, "i32"))
    threads.emit_parallel_run(thread_count.call_intrinsic("smin", size / task_size), [data, size, total.slot])
    fn.emit_return(total.get())


@functools.cache
def _load_entry_point(add_functions: Callable[..., None], *options: str) -> Callable[[bytes], int]:
    """Returns the entry point of the module that `add_functions(module, *options)` builds."""
    add_functions(module := Module(jit.get_host_features()), *options)
    return jit.load_module(str(module))


def build_csr(index: torch.Tensor, num_segments: int) -> torch.Tensor:
    """Returns the CSR row pointers of `index`, followed by its stable sorting permutation, in one tensor.

    `index` must be contiguous, and its entries are below `num_segments` by construction.
    """
    size = index.shape[0]
    csr = allocate_tensor((num_segments + 1 + size,), num_segments + 1 + size, torch.int64)
    _load_entry_point(_add_csr_builder)(pack("4q", index.data_ptr(), size, num_segments, csr.data_ptr()))
    return csr


def has_nan(x: torch.Tensor) -> bool:
    """Returns whether the contiguous tensor `x` has a NaN."""
    return bool(
        _load_entry_point(_add_nan_search, LLVM_FLOAT_TYPES[x.dtype])(
            pack("3q", torch.get_num_threads(), x.data_ptr(), x.numel())
        )
    )
