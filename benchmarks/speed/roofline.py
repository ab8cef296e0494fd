"""Compares each kernel's time with its roofline bound on this machine.

The bound is the longer of two times: the kernel's memory traffic at the measured bandwidth, and its matmuls at the
measured BLAS rate. Traffic counts each array once, plus every gathered row. Other arithmetic is not counted.
"""

import contextlib
import ctypes
import functools
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from unittest import mock

import torch

from mpcompile.backends.llvm import kernel_codegen
from mpcompile.backends.llvm.kernel_fusion import as_kernel_group
from mpcompile.ir import Value
from mpcompile.scheduling.loop_ir import TILED_OPS, Kernel


def _measure_best_time(step: Callable[[], object], repeats: int = 10) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def measure_machine_rates() -> tuple[float, float]:
    """Returns the bytes read per second from a 16 MB array, and the FLOP/s of a large matmul."""
    array, square = torch.ones(4 << 20), torch.ones(1024, 1024)
    return array.nbytes / _measure_best_time(array.sum), 2 * 1024**3 / _measure_best_time(lambda: square @ square)


@dataclass
class KernelRecord:
    """The description, launch times and roofline bound of one kernel."""

    title: str
    times: list[float] = field(default_factory=list)
    roofline_seconds: float = 0


def _estimate_roofline_seconds(kernel: Kernel, argument_values: dict[Value, int], array_sizes: dict[int, int]) -> float:
    """Returns the roofline bound of one launch of `kernel`.

    `argument_values` maps each argument to its row count or address, and `array_sizes` maps addresses to byte counts.
    """
    row_count = argument_values[kernel.domain]
    traffic, operations = (
        sum(array_sizes.get(address, 0) for x, address in argument_values.items() if x.dtype != "domain"),
        0,
    )
    stages = as_kernel_group(kernel).stages
    parts = [(stage, row_count, stage.row_roots, None) for stage in stages]
    for stage, loop in [(x, loop) for x in stages for loop in x.loops]:
        count = ctypes.c_int64.from_address(argument_values[loop.csr] + 8 * row_count).value
        parts.append((stage, count, loop.element_roots, loop.index))
    for stage, count, work, index in parts:
        for x in stage.compute_backward_slice(work):
            traffic += count * x.row_numel * 4 * (x.op == "gather" and x.args[1] is not index)
            operations += 2 * count * x.args[0].row_numel * x.args[1].shape[1] if x.op in TILED_OPS else 0
    bandwidth, rate = measure_machine_rates()
    return max(traffic / bandwidth, operations / rate)


def _describe_kernel(kernel: Kernel) -> str:
    stages = as_kernel_group(kernel).stages
    work = [
        x
        for k in stages
        for roots in (k.row_roots, *(loop.element_roots for loop in k.loops))
        for x in k.compute_backward_slice(roots)
    ]
    loops = sum(len(stage.loops) for stage in stages)
    return f"{loops} loops, {sum(x.op in TILED_OPS for x in work)} products, {len(kernel.results)} results"


@contextlib.contextmanager
def record_launches() -> Iterator[list[KernelRecord]]:
    """Yields a list that receives a record of the launches of each kernel that is compiled inside the block."""
    records: list[KernelRecord] = []
    load = kernel_codegen.load_kernel

    def load_instrumented(kernel: Kernel, float_type: str) -> tuple[Callable[..., int], list[Value]]:
        (entry, arguments), record = load(kernel, float_type), KernelRecord(_describe_kernel(kernel))
        records.append(record)

        def launch_timed(packed: bytes) -> int:
            if not record.times:
                tensors = [x for x in sys._getframe(1).f_locals.values() if isinstance(x, torch.Tensor)]
                sizes = {x.data_ptr(): x.nbytes for x in tensors}
                argument_values = memoryview(packed).cast("q")[1:]
                record.roofline_seconds = _estimate_roofline_seconds(
                    kernel, dict(zip(arguments, argument_values, strict=True)), sizes
                )
            start = time.perf_counter()
            status = entry(packed)
            record.times.append(time.perf_counter() - start)
            return status

        return launch_timed, arguments

    with mock.patch.object(kernel_codegen, "load_kernel", load_instrumented):
        yield records
