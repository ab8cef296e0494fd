"""Defines the Triton device functions that generated kernels call as `device.NAME`."""

import triton
import triton.language as tl

from mpcompile.ir.ops.inputs import HASH_ROUNDS

_ROUNDS = tl.constexpr(HASH_ROUNDS)
_MIN_DOT_DEPTH = tl.constexpr(16)
"""The shortest inner axis that `tl.dot` takes."""


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns `a / b`, correctly rounded. In float32, Triton's `/` and `tl.sqrt` are approximate."""
    a, b = tl.broadcast(a, b)
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def floordiv(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns `a / b` rounded down.

    Triton's `//` truncates, and is undefined for a divisor of 0 and on overflow by -1.
    """
    is_undefined = (b == 0) | (b == -1)
    safe_divisor = tl.where(is_undefined, 1, b)
    quotient = a // safe_divisor
    remainder = a - quotient * safe_divisor
    return tl.where(is_undefined, a * b, quotient - ((remainder != 0) & ((remainder ^ safe_divisor) < 0)).to(tl.int64))


@triton.jit
def truncate(x: tl.tensor) -> tl.tensor:
    """Returns `x` truncated to int64, or the minimum int64 where it does not fit and the conversion is undefined."""
    return tl.where(tl.abs(x) < 2.0**63, x, -(2.0**63)).to(tl.int64)


@triton.jit
def _hash_uint32(x: tl.tensor) -> tl.tensor:
    for i in tl.static_range(3):
        x = (x ^ (x >> _ROUNDS[i][0])) * _ROUNDS[i][1]
    return x


@triton.jit
def compute_row_key(salt: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Returns the RNG key of `row` in the random stream `salt`."""
    return _hash_uint32(_hash_uint32(salt.to(tl.uint32)) ^ row.to(tl.uint32)).to(tl.int64)


@triton.jit
def generate_uniform(key: tl.tensor, step: tl.tensor, float_type: tl.constexpr) -> tl.tensor:
    """Returns a uniform random `float_type` in [0, 1) from the hash of `key + step`."""
    return (_hash_uint32(key.to(tl.uint32) + step.to(tl.uint32)) >> 8).to(float_type) * 2.0**-24


@triton.jit
def gather_columns(x: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Returns the columns `indices` of every row of `x`.

    A narrower `x` is repeated first, since Triton can fail to compile a gather with more output than input columns.
    """
    if x.shape[1] < indices.shape[1]:
        copies = tl.broadcast_to(x[:, None, :], [x.shape[0], indices.shape[1] // x.shape[1], x.shape[1]])
        x = tl.reshape(copies, [x.shape[0], indices.shape[1]])
    index = tl.broadcast_to(indices, [x.shape[0], indices.shape[1]])
    return tl.gather(x.to(tl.int32), index, 1) != 0 if x.dtype == tl.int1 else tl.gather(x, index, 1)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def reduce_sum(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.sum(x, axis)


@triton.jit
def reduce_prod(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.reduce(x, axis, _multiply)


@triton.jit
def _propagate_nan(result: tl.tensor, x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Returns `result` with NaN wherever `x` has a NaN along `axis`, since `tl.max` and `tl.min` ignore NaN."""
    if x.dtype.is_floating():
        result = tl.where(tl.max((x != x).to(tl.int32), axis) > 0, float("nan"), result)
    return result


@triton.jit
def reduce_max(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return _propagate_nan(tl.max(x, axis), x, axis)


@triton.jit
def reduce_min(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return _propagate_nan(tl.min(x, axis), x, axis)


@triton.jit
def _pad_rows(x: tl.tensor) -> tl.tensor:
    """Returns `x` padded with zero rows up to the shortest inner axis that `tl.dot` takes."""
    if x.shape[0] < _MIN_DOT_DEPTH:
        copies = tl.arange(0, _MIN_DOT_DEPTH // x.shape[0])[:, None, None]
        x = tl.reshape(tl.where(copies == 0, x[None, :, :], 0), [_MIN_DOT_DEPTH, x.shape[1]])
    return x


@triton.jit
def split_columns(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the left and the right half of the columns of the matrix `x`."""
    return tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), (0, 2, 1)))


@triton.jit
def split_tf32(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the leading 11 bits of the float32 `x`, and the remainder.

    Tensor cores drop 13 bits, so 2^12 is added to round the remainder. It has the sign of `x` and is 0 only where `x`
    is 0 or not finite, so that its product with an infinity is correct.
    """
    high = (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    low = tl.fma(high, tl.full(x.shape, 2.0**-40, tl.float32), x - high)
    return high, tl.where(low == low, (low.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True), 0)


@triton.jit
def dot_split(a: tl.tensor, b_high: tl.tensor, b_low: tl.tensor) -> tl.tensor:
    """Returns `a @ (b_high + b_low)` from three TF32 matmuls.

    Tensor cores truncate their sums, so the caller accumulates the results of short inner axes.
    """
    a_high, a_low = split_tf32(a)
    small = tl.dot(a_high, b_low, tl.dot(a_low, b_high, input_precision="tf32"), input_precision="tf32")
    return tl.dot(a_high, b_high, small, input_precision="tf32")


@triton.jit
def accumulate_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """Returns `total + a @ b`, computed on tensor cores."""
    if precision == "tf32x3":
        b_high, b_low = split_tf32(b)
        total += dot_split(a, b_high, b_low)
    elif precision == "bf16":
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    else:
        total = tl.dot(a, b, total, input_precision=precision, out_dtype=total.dtype)
    return total


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """Returns `total + a @ b`, bitwise equal in every kernel, which `tl.dot` does not guarantee in float64."""
    if a.dtype == tl.float64:
        inner = tl.arange(0, a.shape[1])
        for k in range(a.shape[1]):
            column = tl.sum(tl.where(inner[None, :] == k, a, 0), 1)
            total += column[:, None] * tl.sum(tl.where(inner[:, None] == k, b, 0), 0)[None, :]
    else:
        total = accumulate_dot(a, b, total, precision)
    return total


@triton.jit
def multiply_rows(
    total: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    weights: tl.tensor,
    column: tl.tensor,
    inner: tl.constexpr,
    padded_inner: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    precision: tl.constexpr,
) -> tl.tensor:
    """Returns `total` plus the product of the `inner` elements at each `live` pointer of `rows` with a weight matrix.

    `weights` holds its transpose, `[width, padded_inner]`, and for `tf32x3` the low parts after the high ones.
    """
    columns = column + tl.arange(0, total.shape[1])
    if width % total.shape[1].value:
        columns = tl.minimum(columns, width - 1)
    for start in range(0, inner, depth):
        k = start + tl.arange(0, depth)
        mask = live[:, None] & (k < inner)[None, :] if inner % depth else live[:, None]
        a = tl.load(rows[:, None] + k[None, :], mask, 0)
        b = weights + columns[None, :] * padded_inner + k[:, None]
        if precision == "tf32x3":
            total += dot_split(a, tl.load(b), tl.load(b + width * padded_inner))
        else:
            total = accumulate_dot(a, tl.load(b), total, precision)
    return total


@triton.jit
def count_tiles(counts: tl.tensor, type_count: tl.constexpr, tile_rows: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the index, row count and tile count of each of `type_count` edge types, which have `counts` rows.

    A tile has up to `tile_rows` rows, all of one edge type.
    """
    edge_type = tl.arange(0, triton.next_power_of_2(type_count))
    row_counts = tl.load(counts + edge_type, edge_type < type_count, 0)
    return edge_type, row_counts, (row_counts + tile_rows - 1) // tile_rows


@triton.jit
def locate_tile(
    tile: tl.tensor, counts: tl.tensor, type_count: tl.constexpr, tile_rows: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Returns the edge type of `tile`, its first row and the end of that type's rows. A surplus tile has no rows."""
    edge_type, row_counts, tile_counts = count_tiles(counts, type_count, tile_rows)
    tile_type = tl.minimum(tl.sum((tl.cumsum(tile_counts, 0) <= tile).to(tl.int32), 0), type_count - 1)
    first = (
        tl.sum(tl.where(edge_type < tile_type, row_counts - tile_counts * tile_rows, 0), 0)
        + tile.to(tl.int64) * tile_rows
    )
    return tile_type, first, tl.sum(tl.where(edge_type <= tile_type, row_counts, 0), 0)


@triton.jit
def accumulate_transposed_dot(total: tl.tensor, a: tl.tensor, b: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """Returns `total + a.T @ b`."""
    return dot(tl.trans(_pad_rows(a)), _pad_rows(b), total, precision)


@triton.jit
def reduce_partial_sums(
    total: tl.tensor,
    partials: tl.tensor,
    partial_count: tl.tensor,
    part: tl.tensor,
    width: tl.constexpr,
    row_stride: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """Adds up `partial_count` rows of `partials` for the `part`-th group of `columns` elements of `total`.

    `total` has `width` elements. Each step reads `rows` rows, which are `row_stride` elements apart.
    """
    column = part * columns + tl.arange(0, columns)
    result = tl.full([rows, columns], 0, total.dtype.element_ty)
    for first in range(0, partial_count, rows):
        row = first + tl.arange(0, rows)[:, None]
        result += tl.load(
            partials + row * row_stride + column[None, :], (row < partial_count) & (column < width)[None, :], 0
        )
    tl.store(total + column, tl.sum(result, 0), column < width)
