"""Builds a CSR structure, or partitions rows by degree, in one launch, for graphs where launch overhead dominates."""

import triton
import triton.language as tl

from mpcompile.backends.triton.function import Function

SEGMENTS_PER_PROGRAM = 32
_SEGMENTS, _SCAN_BLOCK, _SCATTER_BLOCK = tl.constexpr(SEGMENTS_PER_PROGRAM), tl.constexpr(4096), tl.constexpr(128)


@triton.jit
def _load_segment_rows(scratch: tl.tensor, offset: tl.tensor, stop: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Loads one block of the entries of `scratch` from `offset` to `stop`.

    Returns their row indices, and a one-hot matrix that maps this program's segments to the entries.
    """
    positions = offset + tl.arange(0, _SCATTER_BLOCK)
    entries = tl.load(scratch + positions, positions < stop, 0).to(tl.int32)
    inside = (entries[None, :] % _SEGMENTS == tl.arange(0, _SEGMENTS)[:, None]) & (positions < stop)[None, :]
    return entries // _SEGMENTS, inside.to(tl.int32)


@triton.jit
def _build_csr(
    keys: tl.tensor, csr: tl.tensor, scratch: tl.tensor, row_count: tl.tensor, num_segments: tl.tensor
) -> None:
    """Writes the row pointers and the stable sorting permutation of `keys` to `csr`.

    Each program scans all keys for its own range of segments, collects the matching rows in `scratch` and sorts them.
    """
    low = tl.program_id(0) * _SEGMENTS
    lower_counts = tl.full([_SCAN_BLOCK], 0, tl.int32)
    for offset in range(0, row_count, _SCAN_BLOCK):
        row = offset + tl.arange(0, _SCAN_BLOCK)
        lower_counts += (tl.load(keys + row, row < row_count, low).to(tl.int32) < low).to(tl.int32)
    start = tl.sum(lower_counts, 0)
    stop = start
    for offset in range(0, row_count, _SCAN_BLOCK):
        row = offset + tl.arange(0, _SCAN_BLOCK)
        local_key = tl.load(keys + row, row < row_count, -1).to(tl.int32) - low
        inside = ((local_key >= 0) & (local_key < _SEGMENTS)).to(tl.int32)
        count = tl.sum(inside, 0)
        if count > 0:
            tl.store(scratch + stop + tl.cumsum(inside, 0) - 1, row * _SEGMENTS + local_key, inside != 0)
        stop += count
    tl.debug_barrier()
    counts = tl.full([_SEGMENTS], 0, tl.int32)
    for offset in range(start, stop, _SCATTER_BLOCK):
        counts += tl.sum(_load_segment_rows(scratch, offset, stop)[1], 1)
    starts, segment_ids = start + tl.cumsum(counts, 0) - counts, low + tl.arange(0, _SEGMENTS)
    tl.store(csr + segment_ids, starts, segment_ids <= num_segments)
    for offset in range(start, stop, _SCATTER_BLOCK):
        row_ids, one_hot = _load_segment_rows(scratch, offset, stop)
        positions = tl.sum(one_hot * (starts[:, None] + tl.cumsum(one_hot, 1) - 1), 0)
        tl.store(csr + num_segments + 1 + positions, row_ids, offset + tl.arange(0, _SCATTER_BLOCK) < stop)
        starts += tl.sum(one_hot, 1)


@triton.jit
def _partition_by_degree(
    first_csr: tl.tensor,
    second_csr: tl.tensor,
    sorted_rows: tl.tensor,
    counts: tl.tensor,
    num_segments: tl.tensor,
    max_scalar_degree: tl.tensor,
) -> None:
    """Writes to `sorted_rows` first the rows whose degree in either CSR exceeds `max_scalar_degree`, then the others.

    `counts` receives the number of those first rows, and the maximum degree.
    """
    vector_row_count, max_degree = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32)
    for offset in range(0, num_segments, _SCAN_BLOCK):
        row = offset + tl.arange(0, _SCAN_BLOCK)
        live = row < num_segments
        first = (tl.load(first_csr + row + 1, live, 0) - tl.load(first_csr + row, live, 0)).to(tl.int32)
        degree = tl.maximum(
            first, (tl.load(second_csr + row + 1, live, 0) - tl.load(second_csr + row, live, 0)).to(tl.int32)
        )
        prefix_count = vector_row_count + tl.cumsum((degree > max_scalar_degree).to(tl.int32), 0)
        tl.store(
            sorted_rows + tl.where(degree > max_scalar_degree, prefix_count - 1, num_segments - 1 - row + prefix_count),
            row,
            live,
        )
        vector_row_count, max_degree = tl.max(prefix_count, 0), tl.maximum(max_degree, tl.max(degree, 0))
    tl.store(counts, vector_row_count)
    tl.store(counts + 1, max_degree)


build_csr = Function(_build_csr, ("*i64",) * 3 + ("i32",) * 2, 8)
partition_by_degree = Function(_partition_by_degree, ("*i64",) * 4 + ("i32",) * 2, 16)
