"""Samples the neighbourhood of seed nodes. The cost depends on the size of the sample, not of the graph."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Adjacency:
    """The incoming or the outgoing edges of each node, in CSR format."""

    def __init__(self, index: Tensor, num_nodes: int, incoming: bool) -> None:
        segment_ids, self.neighbors = index[int(incoming)], index[int(not incoming)]
        self.edge_permutation, self.degree = segment_ids.argsort(stable=True), segment_ids.bincount(minlength=num_nodes)
        self.row_offsets = self.degree.cumsum(0) - self.degree

    def sample_edges(self, nodes: Tensor, limit: int, generator: torch.Generator | None) -> Tensor:
        """Returns the ids of at most `limit` uniformly sampled edges of each of `nodes`, or all if `limit` < 0."""
        exceeds_limit = self.degree[nodes] > limit if limit >= 0 else torch.zeros_like(nodes, dtype=torch.bool)
        unsampled_nodes, sampled_nodes = nodes[~exceeds_limit], nodes[exceeds_limit]
        counts = self.degree[unsampled_nodes]
        positions = (self.row_offsets[unsampled_nodes] - counts.cumsum(0) + counts).repeat_interleave(counts)
        positions += torch.arange(len(positions), device=nodes.device)
        if len(sampled_nodes):
            samples = self.row_offsets[sampled_nodes, None] + _sample_without_replacement(
                self.degree[sampled_nodes], limit, generator
            )
            positions = torch.cat([positions, samples.flatten()])
        return self.edge_permutation[positions]


def _sample_without_replacement(bounds: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """Returns `count` distinct, uniformly sampled integers below each of `bounds`, using Floyd's algorithm."""
    upper_bounds = bounds[:, None] - count + torch.arange(count, device=bounds.device)
    source = generator.device if generator else bounds.device
    samples = torch.randint(2**62, upper_bounds.shape, generator=generator, device=source).to(bounds.device) % (
        upper_bounds + 1
    )
    for i in range(1, count):
        is_duplicate = (samples[:, :i] == samples[:, i, None]).any(1)
        samples[:, i] = torch.where(is_duplicate, upper_bounds[:, i], samples[:, i])
    return samples


def deduplicate_in_order(ids: Tensor) -> Tensor:
    """Returns the distinct values of `ids` in order of first occurrence."""
    distinct, inverse = ids.unique(return_inverse=True)
    positions = torch.arange(len(ids), device=ids.device)
    return ids[
        torch.zeros_like(distinct).scatter_reduce(0, inverse, positions, "amin", include_self=False).sort().values
    ]


def expand_neighborhood(
    seeds: Tensor, adjacencies: Sequence[Adjacency], fanout: Sequence[int], generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """Returns the ids of the nodes and edges that are sampled around `seeds`, with one hop per entry of `fanout`.

    The nodes are ordered by the hop that reaches them, and the edge ids are ascending.
    """
    nodes = frontier = deduplicate_in_order(seeds)
    edges = [seeds[:0]]
    for limit in fanout if adjacencies else ():
        hop_edges = [adjacency.sample_edges(frontier, limit, generator) for adjacency in adjacencies]
        neighbors = torch.cat(
            [adjacency.neighbors[ids] for adjacency, ids in zip(adjacencies, hop_edges, strict=True)]
        ).unique()
        frontier = neighbors[~torch.isin(neighbors, nodes, assume_unique=True)]
        nodes = torch.cat([nodes, frontier])
        edges += hop_edges
    return nodes, torch.cat(edges).unique()


def relabel_nodes(ids: Tensor, nodes: Tensor) -> Tensor:
    """Returns the index in `nodes` of each of `ids`."""
    ascending, positions = nodes.sort()
    return positions[torch.searchsorted(ascending, ids.contiguous())]
