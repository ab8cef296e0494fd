"""Runs the steps between generated kernels so that results do not depend on the thread count.

PyTorch's operators round differently on different thread counts. Matmuls, attention and the steps of scans therefore
have their own implementations, and other inexact arithmetic runs on one thread.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpcompile.backends.common.op_emitters import emit_op, order_step_arguments
from mpcompile.backends.common.runtime.arrays import scan_segments
from mpcompile.backends.fused import Target, compile_scan_body
from mpcompile.backends.llvm import attention, contractions
from mpcompile.ir import Value, make
from mpcompile.ir.ops.control_flow import make_block_arguments
from mpcompile.transforms.attention import ATTENTION_OPS

_EXACT_OPS = {
    *("const", "copy", "detach", "cast", "random", "select", "where", "as_rows", "as_table", "join", "sort_sets"),
    *("reshape", "transpose", "broadcast", "slice", "concat"),
    *("add", "sub", "mul", "div", "neg", "abs", "floor"),
}
"""The float ops whose result is uniquely defined, whatever the thread count."""


@functools.cache
def _find_thread_count_setters() -> list[Callable[[int], object]]:
    """Returns the OpenMP and MKL functions that, unlike `torch.set_num_threads`, affect only the calling thread."""
    library = ctypes.CDLL(torch._C.__file__)
    return [getattr(library, x) for x in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local") if hasattr(library, x)]


def run_single_threaded(compute: Callable[[], Tensor]) -> Tensor:
    thread_count = torch.get_num_threads()
    try:
        for setter in _find_thread_count_setters():
            setter(1)
        return compute()
    finally:
        for setter in _find_thread_count_setters():
            setter(thread_count)


def _compile_scan(target: Target, y: Value) -> Callable[..., Tensor]:
    """Returns the function that computes the scan `y`. Each iteration runs the compiled step on the remaining rows."""
    used_indices, all_arguments = order_step_arguments(y), make_block_arguments(y.args[1:])
    used_arguments = [all_arguments[i] for i in used_indices]
    step = compile_scan_body(target, y.attrs["step"], used_arguments)
    row_operand_count = sum(x.num_row_dims for x in used_arguments[1:])

    def run_rounds(dtype: torch.dtype, widths: Tensor, *arrays: Tensor) -> Tensor:
        start, *rest = (arrays[i] for i in used_indices)
        typed_step = functools.partial(step, dtype)
        return scan_segments(typed_step, widths, start, rest[:row_operand_count], rest[row_operand_count:])

    return run_rounds


def emit_extern_call(
    target: Target, y: Value, get_name: Callable[[Value], str], register_function: Callable[[Any], str]
) -> str | None:
    """Returns the Python expression of `y`, or None if the eager operator is deterministic.

    `register_function(f)` returns an expression that evaluates to the function `f`.
    """
    if y.op in ATTENTION_OPS:
        arrays = ", ".join(f"{get_name(x)}.contiguous()" for x in (*y.args, make("grouping", y.args[-1])))
        return f"{register_function(getattr(attention, y.op))}({arrays})"
    if y.op == "unroll":
        return f"{register_function(_compile_scan(target, y))}(dtype, {', '.join(map(get_name, y.args))})"
    if y.op in contractions.KERNEL_FACTORIES:
        return f"{register_function(contractions.KERNEL_FACTORIES[y.op](y))}({', '.join(map(get_name, y.args))})"
    if y.dtype == "float" and y.op not in _EXACT_OPS:
        return f"{register_function(run_single_threaded)}(lambda: {emit_op(y, get_name)})"
    return None
