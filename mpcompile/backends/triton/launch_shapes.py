"""Lists the launch shapes that the autotuner tries for a fused kernel. The first of each list is the static choice."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mpcompile.backends.triton import heuristics
from mpcompile.backends.triton.blocks import get_padded_numel, pad_shape
from mpcompile.backends.triton.function import MAX_REGISTERS
from mpcompile.backends.triton.source_builder import Source
from mpcompile.ir import Value
from mpcompile.scheduling.loop_ir import Kernel

_WARP_SIZE, _MAX_WARPS = 32, 16
_VECTOR_WORDS = 4
"""The number of words in a thread's widest load."""
_ROW_SHAPES = [(lanes, 4) for lanes in (128, 64, 32, 16, 8, 4, 2, 1)] + [(1, 8), (1, 16)]
_PRODUCT_SHAPES = [(32, 4), (16, 4), (16, 8), (8, 8), (4, 8), (2, 8), (1, 8)]
"""The lanes and warps of kernels with matmuls. With 64 lanes, some kernels would round a matmul differently."""


class LaunchShape(NamedTuple):
    lanes: int
    warps: int
    unroll: int = 1
    """The elements of its row that a lane loads in one step."""
    max_registers: int = MAX_REGISTERS


def _find_fitting_shape(
    shapes: Sequence[tuple[int, int]], words: int, pressure: int, resident_words: int = 0
) -> LaunchShape:
    """Returns the first of `shapes` in which a thread holds at most `words` words, or else the last.

    Each lane needs `pressure` words, and each program needs `resident_words` more.
    """
    fitting = (x for x in shapes if x[0] * pressure + resident_words <= x[1] * _WARP_SIZE * words)
    return LaunchShape(*next(fitting, shapes[-1]))


def _choose_product_shape(source: Source, products: Sequence[Value]) -> LaunchShape:
    """Returns the launch shape of the kernel in `source`, which contains the matmuls `products`."""
    resident_words = sum(get_padded_numel(x.shape) for x in products if x.op == "total_matmul") * source.count_words(
        "float"
    )
    # Triton gives each warp 16 rows of a matmul with no more columns than rows, even if that repeats rows.
    narrowest = min(pad_shape(x.shape)[1] for x in products)
    shapes = [(n, warps) for n, warps in _PRODUCT_SHAPES if n <= 16 or n < narrowest or n >= 16 * warps]
    return _find_fitting_shape(
        shapes, heuristics.PRODUCT_WORDS, source.estimate_register_pressure(), resident_words // 2
    )


def _list_loop_shapes(kernel: Kernel, source: Source) -> list[LaunchShape]:
    """Returns the launch shapes of `kernel`, which has segment loops and whose code is in `source`.

    A program is one warp unless a row needs more registers, since warps synchronise in every step.
    """
    pressure = source.estimate_register_pressure()
    backward_slices = [kernel.compute_backward_slice(loop.element_roots) for loop in kernel.loops]
    widest = max(
        get_padded_numel(x.shape) for backward_slice in backward_slices for x in backward_slice if x.domain
    ) * source.count_words("float")
    vector_lanes = min(max(_WARP_SIZE * _VECTOR_WORDS // widest, 1), _WARP_SIZE)
    shapes = [(vector_lanes >> i, 1) for i in range(vector_lanes.bit_length())]
    shapes += [(1, 1 << i) for i in range(1, _MAX_WARPS.bit_length())]
    lanes, warps, *_ = _find_fitting_shape(shapes, heuristics.MAX_LOOP_WORDS, pressure)
    loaded_words = source.count_words("float") * max(
        sum(get_padded_numel(x.shape) for x in _list_element_loads(kernel, backward_slice, loop.index))
        for loop, backward_slice in zip(kernel.loops, backward_slices, strict=True)
    )

    def build_shape(lane_count: int, warp_count: int, unroll: int) -> LaunchShape:
        by_registers = heuristics.MAX_UNROLLED_WORDS * _WARP_SIZE * warp_count // max(lane_count * loaded_words, 1)
        limit = max(min(unroll, by_registers, heuristics.MAX_UNROLLED_OPS // sum(map(len, backward_slices))), 1)
        return LaunchShape(lane_count, warp_count, 1 << int(math.log2(limit)))

    narrow, wide = build_shape(lanes, warps, 4), build_shape(2 * lanes, warps, 2)
    if lanes * pressure <= warps * _WARP_SIZE * heuristics.LIGHT_LOOP_WORDS:
        return [wide, narrow, wide._replace(max_registers=64), build_shape(2 * lanes, warps, 4)]
    return [narrow, wide, narrow._replace(max_registers=128), build_shape(lanes, warps, 2)._replace(max_registers=96)]


def _list_element_loads(kernel: Kernel, backward_slice: Sequence[Value], index: Value) -> set[Value]:
    """Returns the values that `backward_slice` loads from memory for each element of the loop over `index`."""
    gathered = {x for x in backward_slice if x.op == "gather" and x.args[1] is not index}
    return gathered | {
        x for y in backward_slice if y.op != "gather" for x in y.args if x.domain and x in kernel.materialized
    }


def list_launch_shapes(kernel: Kernel, source: Source, products: Sequence[Value]) -> list[LaunchShape]:
    """Returns the shapes for `kernel`, which `source` holds without unrolling, and whose tiled ops are `products`."""
    if products:
        return [_choose_product_shape(source, products)]
    if kernel.loops:
        return list(dict.fromkeys(_list_loop_shapes(kernel, source)))
    lanes, warps, *_ = static = _find_fitting_shape(
        _ROW_SHAPES, heuristics.ROW_WORDS, source.estimate_register_pressure()
    )
    return [static, LaunchShape(2 * lanes, warps), LaunchShape(max(lanes // 2, 1), warps // 4)]
