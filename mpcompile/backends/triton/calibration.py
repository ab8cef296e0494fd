"""Measures whether a device runs wide matmuls faster in cuBLAS than in generated kernels.

A generated full-precision matmul takes three TF32 matmuls, which is slower where TF32 is hardly faster than float32.
"""

import torch

from mpcompile.backends.triton import driver, heuristics
from mpcompile.backends.triton.partition import RenderOptions, partition_steps
from mpcompile.backends.triton.precision import Precision
from mpcompile.backends.triton.task_batch import Allocator
from mpcompile.backends.triton.task_segment import TaskSegment
from mpcompile.backends.triton.tuning import get_or_measure_choice
from mpcompile.ir import build as b
from mpcompile.ir import make

_ROW_COUNT, _WIDTH = 2**15, 256


def _measure_speedup(precision: Precision, dtype: torch.dtype, allocator: Allocator) -> float:
    """Returns the time of a generated matmul at `precision` divided by the time of the same matmul in cuBLAS."""
    x = make("input", b.nodes(), name="x", dtype="float", shape=(1, _WIDTH))
    weights = make("input", name="weights", dtype="float", shape=(_WIDTH, _WIDTH))
    product = make("gemm", x, weights, precision=precision)
    options = RenderOptions(dtype, precision, ())
    [segment] = partition_steps([product], [product], [x.row_domain, x, weights], (), options, allocator)
    assert isinstance(segment, TaskSegment)
    left, right = (allocator.allocate_tensor((n, _WIDTH), n * _WIDTH, dtype) for n in (_ROW_COUNT, _WIDTH))
    for operand in (left, right):
        # Zeros would run faster than real data, and random numbers would advance the user's generator.
        torch.linspace(-1, 1, operand.numel(), out=operand.view(-1))
    arguments = [{x.row_domain: _ROW_COUNT, x: left, weights: right}[y] for y in segment.inputs]
    runs = lambda: segment(*arguments), lambda: left @ right
    for run in runs:
        run()
    generated_seconds, cublas_seconds = map(driver.cuda.measure_seconds, runs)
    return generated_seconds / cublas_seconds


def is_cublas_faster(precision: Precision, dtype: torch.dtype, allocator: Allocator) -> bool:
    """Returns whether wide matmuls of `dtype` at `precision` should use cuBLAS on the current device."""
    if precision not in ("tf32x3", "ieee"):
        return False
    return bool(
        get_or_measure_choice(
            f"cublas {precision}",
            2,
            lambda: int(_measure_speedup(precision, dtype, allocator) > heuristics.MIN_CUBLAS_SPEEDUP),
        )
    )
