"""Computes a weight gradient, `a.T @ b`, as a split-K matmul: one launch sums chunks of rows, and a second adds them.

A zero cotangent times NaN must be zero. A guarded copy of the other operand would be as large as that operand, so the
operands are multiplied unguarded, and the second launch recomputes each element that is NaN.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from mpcompile.backends.triton import device_functions, heuristics
from mpcompile.backends.triton.blocks import pad_shape
from mpcompile.backends.triton.function import Function
from mpcompile.backends.triton.precision import MIN_TILE_SIZE, get_parameter_type, get_step_depth
from mpcompile.backends.triton.task import Host, Task, divide_up
from mpcompile.ir import Value
from mpcompile.ir.stages import TRITON
from mpcompile.ir.value import Op, Type

_ELEMENTS_PER_REDUCER, _CHUNKS_PER_STEP = 128, 16


def _infer_total_gemm(a: Value, b: Value, *counts: Value, precision: str, cotangent: int | None) -> Type:
    return Type("float", (*(x.row_domain.attrs["size"] for x in counts), a.shape[1], b.shape[1]))


# total_gemm(a: [R, K], b: [R, M]; precision, cotangent): `total_matmul` of materialised operands. A zero in the
# operand at the index `cotangent` times NaN is 0. With a third operand `counts`, it has one sum for each edge type.
TRITON.register_op(Op("total_gemm", _infer_total_gemm, None, category="structure"))


class SplitTiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    programs: int
    """The target number of programs. It is constant, so that the summation order is the same on every device."""


@triton.jit
def _multiply_chunks(
    a: tl.tensor,
    b: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    row_count: tl.int64,
    chunk_rows: tl.int64,
    a_width: tl.constexpr,
    b_width: tl.constexpr,
    type_count: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    depth: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """Stores one tile of `a.T @ b` for one chunk of `chunk_rows` rows to `partials`.

    If `type_count` is not 0, the rows are sorted by edge type, with `counts` rows of each, and no chunk spans two
    types.
    """
    column_tiles: tl.constexpr = (b_width + tile_columns - 1) // tile_columns
    tiles: tl.constexpr = (a_width + tile_rows - 1) // tile_rows * column_tiles
    chunk, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    i = tile // column_tiles * tile_rows + tl.arange(0, tile_rows)
    j = tile % column_tiles * tile_columns + tl.arange(0, tile_columns)
    first, stop = chunk.to(tl.int64) * chunk_rows, row_count
    if type_count:
        _, first, stop = device_functions.locate_tile(chunk, counts, type_count, chunk_rows)
    length = tl.minimum(stop - first, chunk_rows).to(tl.int32)
    a, b = a + first * a_width, b + first * b_width
    total = tl.full([tile_rows, tile_columns], 0, partials.dtype.element_ty)
    for start in range(0, length, depth):
        row = (start + tl.arange(0, depth))[:, None]
        left = tl.load(a + row.to(tl.int64) * a_width + i[None, :], (row < length) & (i < a_width)[None, :], 0)
        right = tl.load(b + row.to(tl.int64) * b_width + j[None, :], (row < length) & (j < b_width)[None, :], 0)
        total = device_functions.accumulate_dot(tl.trans(left), right, total, precision)
    addresses = partials + chunk.to(tl.int64) * (a_width * b_width) + i[:, None] * b_width + j[None, :]
    tl.store(addresses, total, (i < a_width)[:, None] & (j < b_width)[None, :])


@triton.jit
def _sum_chunks(
    a: tl.tensor,
    b: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    result: tl.tensor,
    row_count: tl.int64,
    chunk_rows: tl.int64,
    a_width: tl.constexpr,
    b_width: tl.constexpr,
    type_count: tl.constexpr,
    cotangent: tl.constexpr,
    elements: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """Stores `elements` elements of `result` as the sum of the chunks' `partials`.

    If `cotangent` is the index of an operand, NaN results are recomputed with 0 wherever that operand is 0.
    """
    size: tl.constexpr = a_width * b_width
    parts: tl.constexpr = (size + elements - 1) // elements
    type_index = (tl.program_id(0) // parts).to(tl.int64)
    flat = tl.program_id(0) % parts * elements + tl.arange(0, elements)
    inside, lane = flat < size, tl.arange(0, step)[:, None]
    if type_count:
        edge_type, row_counts, chunk_counts = device_functions.count_tiles(counts, type_count, chunk_rows)
        first_row = tl.sum(tl.where(edge_type < type_index, row_counts, 0), 0)
        a, b = a + first_row * a_width, b + first_row * b_width
        partials += tl.sum(tl.where(edge_type < type_index, chunk_counts, 0), 0) * size
        row_count = tl.load(counts + type_index)
    chunk_count = (row_count + chunk_rows - 1) // chunk_rows
    sums = tl.full([step, elements], 0, result.dtype.element_ty)
    for start in range(0, chunk_count, step):
        chunk = (start + lane).to(tl.int64)
        sums += tl.load(partials + chunk * size + flat[None, :], (chunk < chunk_count) & inside[None, :], 0)
    total = tl.sum(sums, 0)
    if cotangent >= 0:  # noqa: SIM102
        if tl.max((total != total).to(tl.int32), 0) > 0:
            sums = tl.full([step, elements], 0, result.dtype.element_ty)
            for start in range(0, row_count, step):
                row = (start + lane).to(tl.int64)
                mask = (row < row_count) & inside[None, :]
                left = tl.load(a + row * a_width + (flat // b_width)[None, :], mask, 0).to(sums.dtype)
                right = tl.load(b + row * b_width + (flat % b_width)[None, :], mask, 0).to(sums.dtype)
                sums += tl.where((right if cotangent else left) == 0, 0, left * right)
            total = tl.where(total != total, tl.sum(sums, 0), total)
    tl.store(result + type_index * size + flat, total, inside)


def _list_tilings(y: Value, is_small: bool) -> list[SplitTiling]:
    """Returns the candidate tilings of the `total_gemm` `y`, with the static choice first."""
    precision = y.attrs["precision"]
    depth = get_step_depth(precision)
    tilings = [SplitTiling(64, 64, depth, 4, 3, 264 if is_small else 528)]
    if not (is_small or precision == "ieee"):
        tilings.insert(0, SplitTiling(128, 64, depth, 4, 3, 264))
        tilings += [SplitTiling(128, 128, depth, 8, 3, 132 * (1 + (precision == "bf16")))]
        tilings += [SplitTiling(64, 128, depth, 4, 3, 264)]
    rows, columns = (max(size, MIN_TILE_SIZE) for size in pad_shape(y.shape[-2:]))
    return list(dict.fromkeys(x._replace(rows=min(x.rows, rows), columns=min(x.columns, columns)) for x in tilings))


def _emit_launches(y: Value, bits: int, host: Host, tiling: SplitTiling) -> None:
    """Adds the two launches of the `total_gemm` `y` with `tiling` to `host`."""
    (a, b, *counts), (a_width, b_width) = y.args, y.shape[-2:]
    type_count, cotangent = y.shape[0] if counts else 0, y.attrs["cotangent"]
    tiles = -(-a_width // tiling.rows) * -(-b_width // tiling.columns)
    row_count = host.define_size(f"{host.get_name(a.row_domain)} * {a.shape[0]}")
    steps = divide_up(row_count, max(tiling.programs // tiles, 1) * tiling.depth)
    chunk_rows = host.define_size(f"max({steps} * {tiling.depth}, {heuristics.MIN_CHUNK_ROWS})")
    chunk_count = host.define_size(f"{divide_up(row_count, chunk_rows)} + {type_count}")
    partials = host.allocate_scratch(f"{chunk_count} * {a_width * b_width * bits // 8}")
    arrays = [host.get_name(a), host.get_name(b), host.get_name(counts[0]) if counts else 0, partials]
    types = get_parameter_type(a, bits), get_parameter_type(b, bits), "*i64", f"*fp{bits}"
    constants: tuple[object, ...] = a_width, b_width, type_count, *tiling[:3], y.attrs["precision"]
    multiply = Function(_multiply_chunks, (*types, "i64", "i64"), tiling.warps, constants, tiling.stages)
    host.add_launch(multiply, f"{chunk_count} * {tiles}", [*arrays, row_count, chunk_rows])
    constants = (
        a_width,
        b_width,
        type_count,
        -1 if cotangent is None else cotangent,
        _ELEMENTS_PER_REDUCER,
        _CHUNKS_PER_STEP,
    )
    programs = -(-a_width * b_width // _ELEMENTS_PER_REDUCER) * max(type_count, 1)
    reduce_chunks = Function(_sum_chunks, (*types, f"*fp{bits}", "i64", "i64"), 4, constants)
    host.add_launch(reduce_chunks, programs, [*arrays, host.get_name(y), row_count, chunk_rows])


def build_weight_gradient_task(y: Value, bits: int) -> Task:
    """Returns the task of the `total_gemm` `y`."""
    rows, emit = y.args[0].row_domain, functools.partial(_emit_launches, y, bits)
    return Task("weight gradient", [rows, *y.args], [y], emit, functools.partial(_list_tilings, y), [rows])
