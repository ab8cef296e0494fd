"""Builds CSR structures on the device, and assigns a kernel's rows to the lanes of its programs.

A lane visits one element in each step. Rows are sorted by descending degree, and each is processed in one of three
ways:

- CSR-scalar: one lane processes the row, and adjacent lanes have rows of similar degree;
- CSR-vector: the lanes of one program stride through the row, and then merge their accumulators;
- split-row: many programs each process a *chunk* of the row and store partial accumulators, which a later launch
  merges.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from mpcompile.backends.triton import csr_kernels, heuristics
from mpcompile.backends.triton.cuda_graphs import is_capturing
from mpcompile.backends.triton.driver import launch_function
from mpcompile.ir import Value, make
from mpcompile.ir.domain import AUXILIARY_DOMAIN_TYPE
from mpcompile.ir.stages import TRITON
from mpcompile.ir.value import Op
from mpcompile.scheduling.loop_ir import Kernel

MAX_DEGREE = 2_000_000_000
"""The largest supported degree, since lanes count the elements of a row in 32 bits."""

# lanes(domain, *csrs): the `RowAssignment` of the kernels that loop over `csrs`. Like a size, it is a host value.
TRITON.register_op(Op("lanes", lambda *_: AUXILIARY_DOMAIN_TYPE, None, category="structure"))


def make_row_assignment(kernel: Kernel) -> Value:
    """Returns the IR value of the `RowAssignment` for the domain and the loops of `kernel`."""
    return make("lanes", kernel.domain, *dict.fromkeys(loop.csr for loop in kernel.loops))


class RowAssignment(NamedTuple):
    """The order in which a kernel processes its rows, and which of them are CSR-vector or split rows."""

    sorted_rows: Tensor
    sorted_row_count: int
    """The length of `sorted_rows`, or 0 if the rows are processed in index order."""
    vector_row_count: int
    """The number of rows at the start of `sorted_rows` that are CSR-vector or split rows."""
    split_row_count: int
    chunk_offsets: Tensor
    """The index of the first chunk of each split row, followed by the total chunk count."""
    chunk_ranks: Tensor
    """For each chunk, the index of its row in `sorted_rows`."""
    chunk_count: int
    element_count: int
    """The row count plus the element count."""


ROW_ASSIGNMENT_TYPES = {
    "sorted_rows": "*i64",
    "sorted_row_count": "i64",
    "vector_row_count": "i32",
    "split_row_count": "i32",
}
ROW_ASSIGNMENT_TYPES |= {"chunk_offsets": "*i64", "chunk_ranks": "*i64"}
"""The fields of `RowAssignment` that kernels take, with Triton's types."""


def build_csr(index: Tensor, num_segments: int) -> Tensor:
    """Returns the CSR row pointers of `index`, followed by its stable sorting permutation, in one tensor."""
    rows, programs = index.shape[0], num_segments // csr_kernels.SEGMENTS_PER_PROGRAM + 1
    if rows <= heuristics.MAX_SMALL_CSR_ELEMENTS and max(rows, 1) * programs <= heuristics.MAX_SCANNED_KEYS:
        result = index.new_empty(num_segments + 1 + rows)
        launch_function(csr_kernels.build_csr, programs, index, result, index.new_empty(rows), rows, num_segments)
        return result
    keys, permutation = (index.int() if num_segments < 2**31 else index).sort(stable=True)
    return torch.cat(
        [torch.searchsorted(keys, torch.arange(num_segments + 1, dtype=keys.dtype, device=index.device)), permutation]
    )


def assign_rows(row_count: int, *csrs: Tensor) -> RowAssignment:
    """Returns the load-balanced assignment of `row_count` rows whose segments are given by `csrs`.

    It may synchronise the host to read counts, once for each graph.
    """
    placeholder = csrs[0]
    element_count = max([x.shape[0] for x in csrs]) - row_count - 1
    if (
        element_count + row_count <= heuristics.MAX_UNBALANCED_ELEMENTS
        and element_count <= heuristics.MAX_CSR_SCALAR_DEGREE * row_count
    ):
        return RowAssignment(placeholder, 0, row_count, 0, placeholder, placeholder, 0, element_count + row_count)
    is_small = element_count + row_count <= heuristics.MAX_SMALL_CSR_ELEMENTS
    max_scalar_degree = heuristics.MAX_SMALL_CSR_SCALAR_DEGREE if is_small else heuristics.MAX_CSR_SCALAR_DEGREE
    if is_small and len(csrs) <= 2 and not is_capturing(placeholder):
        sorted_rows, counts = placeholder.new_empty(row_count), placeholder.new_empty(2)
        launch_function(
            csr_kernels.partition_by_degree, 1, placeholder, csrs[-1], sorted_rows, counts, row_count, max_scalar_degree
        )
        vector_rows, max_degree = counts.tolist()
        if max_degree <= heuristics.MAX_CSR_VECTOR_DEGREE:
            return RowAssignment(
                sorted_rows, row_count, vector_rows, 0, placeholder, placeholder, 0, element_count + row_count
            )
    lengths = functools.reduce(torch.maximum, [x[: row_count + 1].diff() for x in csrs])
    if row_count and not is_capturing(placeholder) and int(lengths.max()) <= max_scalar_degree:
        # In index order, adjacent rows tend to read the same memory.
        return RowAssignment(placeholder, 0, 0, 0, placeholder, placeholder, 0, element_count + row_count)
    return _assign_rows_by_degree(lengths, element_count * len(csrs), max_scalar_degree)


def _assign_rows_by_degree(lengths: Tensor, element_count: int, max_scalar_degree: int) -> RowAssignment:
    """Returns the assignment that sorts rows by their degrees `lengths`, and splits the longest into chunks.

    During a CUDA graph capture the host cannot read counts, so it uses upper bounds derived from `element_count`.
    """
    degrees, sorted_rows = lengths.sort(descending=True, stable=True)
    if element_count > MAX_DEGREE and degrees[0] > MAX_DEGREE:
        raise ValueError(f'GPU kernels take sets of up to {MAX_DEGREE:,} elements; load the spec with backend="torch"')
    is_split = degrees > heuristics.MAX_CSR_VECTOR_DEGREE
    chunks = (
        (degrees + heuristics.MAX_CSR_VECTOR_DEGREE - 1)
        .div(heuristics.MAX_CSR_VECTOR_DEGREE, rounding_mode="floor")
        .clamp(1, heuristics.MAX_CHUNKS_PER_ROW)
    )
    if is_capturing(lengths):
        vector_rows, split_rows = (
            min(len(lengths), element_count // n) for n in (max_scalar_degree, heuristics.MAX_CSR_VECTOR_DEGREE)
        )
        count = split_rows and split_rows + element_count // heuristics.MAX_CSR_VECTOR_DEGREE
        chunks[:1] += count - chunks[:split_rows].sum()
    else:
        vector_rows, split_rows, count = (
            torch.stack([degrees > max_scalar_degree, is_split, chunks * is_split]).sum(1).tolist()
        )
    chunk_offsets = torch.cat([chunks.new_zeros(1), chunks[:split_rows].cumsum(0)])
    chunk_ranks = torch.repeat_interleave(chunks[:split_rows], output_size=count)
    return RowAssignment(
        sorted_rows,
        len(lengths),
        vector_rows,
        split_rows,
        chunk_offsets,
        chunk_ranks,
        count,
        element_count + len(lengths),
    )
