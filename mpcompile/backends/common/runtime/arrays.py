"""Implements the array primitives that take more than one PyTorch call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcompile.backends.common.runtime.heuristics import Heuristics
from mpcompile.runtime.index_checks import is_in_range


def check_table_index(key: Tensor, size: int, location: str) -> Tensor:
    """Returns `key`, or raises an `IndexError` that names the source `location` if an entry is outside `[0, size)`."""
    if not is_in_range(key, size):
        raise IndexError(
            f"{location}: index {int(key[(key < 0) | (key >= size)][0])} is outside a table of {size} rows"
        )
    return key


def require_zero(count: Tensor, message: str) -> Tensor:
    """Returns `count`, or raises a `ValueError` with `message` if it is not zero."""
    if count:
        raise ValueError(message)
    return count


def lexsort(keys: Tensor) -> Tensor:
    """Returns the stable permutation that sorts the rows of `keys`, comparing columns from left to right."""
    first, order = keys[:, 0].sort(stable=True)
    equals_previous = first[1:] == first[:-1]
    tied_positions = (F.pad(equals_previous, (1, 0)) | F.pad(equals_previous, (0, 1)))[: len(keys)].nonzero()[:, 0]
    # Only the rows that tie in the first column are sorted by the other columns.
    tied = order[tied_positions]
    for column in reversed(keys.unbind(1) if len(tied) else ()):
        tied = tied[column[tied].argsort(stable=True)]
    return order.index_copy(0, tied_positions, tied)


def sort_segments(x: Tensor, index: Tensor) -> Tensor:
    """Returns `x` grouped by the segments of `index`, with each feature in ascending order within its segment."""
    values, rows = x.sort(dim=0)
    return values.gather(0, index[rows].argsort(dim=0, stable=True))


def relax_distances(hops: Tensor, tails: Tensor, heads: Tensor, rounds: int) -> Tensor:
    """Returns the hop counts `hops` after up to `rounds` Bellman-Ford rounds over the links from `tails` to `heads`."""
    for _ in range(rounds):
        previous, hops = hops, hops.scatter_reduce(0, heads, (hops + 1).index_select(0, tails), "amin")
        if torch.equal(previous, hops):
            break
    return hops


def scan_segments(
    step: Any, widths: Tensor, initial_state: Tensor, operands: list[Tensor], constants: list[Tensor]
) -> Tensor:
    """Runs the recurrence `step` along every segment, and returns the state before each row.

    The rows of `operands` are packed: round t has `widths[t]` rows, the t-th of every segment that is long enough, with
    longer segments first.
    """
    sizes = widths[widths > 0].tolist() or [0]
    states, rounds = [initial_state[: sizes[0]]], [x.split(sizes) for x in operands]
    for t, size in enumerate(sizes[1:]):
        states.append(step(states[t][:size], *(x[t][:size] for x in rounds), *constants))
    return torch.cat(states)


def find_nearest_neighbors(
    x: Tensor, scale: Tensor, starts: Tensor, stops: Tensor, k: int, point_epsilons: int, distance_epsilons: int
) -> Tensor:
    """Returns the `[2, E]` edges into each point of `x` from its `k` nearest others, and all that tie with the last.

    The candidates of row i are the rows in `[starts[i], stops[i])`. The tolerance of a tie is `point_epsilons` machine
    epsilons of each point's `scale` plus `distance_epsilons` machine epsilons of the distance.
    """
    edge_blocks = [starts.new_zeros((2, 0))]
    if not len(x) or k < 1:
        return edge_blocks[0]
    epsilon = torch.finfo(x.dtype).eps
    margins = 2 * point_epsilons * epsilon * scale[:, None]
    largest_graph = int((stops - starts).max())
    block_rows = min(max(Heuristics.MAX_KNN_BLOCK_ELEMENTS // largest_graph, 1), Heuristics.MAX_KNN_BLOCK_ROWS)
    for rows in torch.arange(len(x), device=x.device).split(block_rows):
        others = torch.arange(int(starts[rows[0]]), int(stops[rows[-1]]), device=x.device)
        squared_distances = x.new_zeros((len(rows), len(others)))
        for row_coordinates, other_coordinates in zip(x[rows].T, x[others].T.contiguous(), strict=True):
            squared_distances += (row_coordinates[:, None] - other_coordinates).square_()
        is_candidate = (others >= starts[rows, None]) & (others < stops[rows, None]) & (others != rows[:, None])
        is_candidate &= ~squared_distances.isnan()
        limit = (
            squared_distances.masked_fill_(~is_candidate, torch.inf)
            .topk(min(k, len(others)), largest=False)
            .values[:, -1:]
        )
        limit = (limit.sqrt() * (1 + distance_epsilons * epsilon) + margins[rows]).square()
        row, other = (is_candidate & (squared_distances <= limit)).nonzero(as_tuple=True)
        edge_blocks.append(torch.stack([others[other], rows[row]]))
    return torch.cat(edge_blocks, 1)


def compute_laplacian_eigenpairs(
    weights: Tensor, k: int, normalized: bool, tolerance: float, denominator: int
) -> tuple[Tensor, Tensor]:
    """Returns up to `k` lowest non-null Laplacian eigenpairs of the graph with the adjacency matrix `weights`.

    An eigenspace that `k` would split is omitted entirely. Eigenvalues within `tolerance` of each other are made equal,
    and all are rounded to multiples of 1 / `denominator`.
    """
    degrees = weights.sum(1)
    laplacian = degrees.diag() - weights
    if normalized:
        scale = degrees.masked_fill(degrees == 0, 1).rsqrt()
        laplacian = scale[:, None] * laplacian * scale
    values, vectors = torch.linalg.eigh(laplacian)
    is_first = values.diff(prepend=values.new_full((1,), -torch.inf)) > tolerance
    values = (values[is_first][is_first.cumsum(0) - 1] * denominator).round() / values.new_full((1,), denominator)
    is_selected = values > tolerance
    if is_selected.sum() > k:
        is_selected &= values < values[is_selected][k]
    return values[is_selected], vectors[:, is_selected]


def compute_spectrum(
    src: Tensor, dst: Tensor, batch: Tensor, k: int, normalized: bool, tolerance: float, denominator: int
) -> Tensor:
    """Returns for each node its `k` eigenvector entries and then its graph's `k` eigenvalues, in float64 on the CPU."""
    src, dst, batch = src.cpu(), dst.cpu(), batch.cpu()
    sizes, local_ids = batch.bincount(), torch.empty_like(batch)
    node_lists = batch.argsort(stable=True).split(sizes.tolist())
    edge_lists = batch[dst].argsort().split(batch[dst].bincount(minlength=len(sizes)).tolist())
    out = torch.zeros((len(batch), 2 * k), dtype=torch.float64)
    for nodes, edges in zip(node_lists, edge_lists, strict=True):
        local_ids[nodes] = torch.arange(len(nodes))
        counts = out.new_zeros((len(nodes), len(nodes)))
        counts.index_put_((local_ids[src[edges]], local_ids[dst[edges]]), out.new_ones(()), accumulate=True)
        values, vectors = compute_laplacian_eigenpairs((counts + counts.T) / 2, k, normalized, tolerance, denominator)
        out[nodes, : len(values)], out[nodes, k : k + len(values)] = vectors, values
    return out
