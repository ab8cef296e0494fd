"""Builds the batches of each case at each scale.

Random values come from torch's global generator, which the caller seeds. The targets are random, since their values do
not affect a step's time.
"""

from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from benchmarks.speed import graphs

SCALES = ("tiny", "cpu", "gpu")
NODE_FEATURES, CLASSES, CUTOFF = 128, 40, 5.0
_FANOUTS = (15, 10, 5)
_LARGE_BATCH_COUNT, _MOLECULE_BATCH_COUNT = 10, 64
"""Both exceed the 8 structures that mpcompile caches, so cycling through the batches never hits that cache."""

T = TypeVar("T")


class Batch(NamedTuple):
    inputs: dict[str, Any]
    """The model's keyword arguments."""
    targets: tuple[Tensor, ...]
    """One for each output: class indices for its leading rows, or regression targets."""


def _select_by_scale(scale: str, **values: T) -> T:
    return values[scale]


def _generate_citation_graph(scale: str) -> graphs.Sample:
    """Returns a heavy-tailed graph with the mean degree of ogbn-arxiv, and at the GPU scale also its size."""
    sizes = _select_by_scale(scale, tiny=(200, 1500), cpu=(21_000, 300_000), gpu=(170_000, 2_400_000))
    return graphs.generate_heavy_tailed_graph(*sizes)[0]


def _load_graph(name: str, scale: str) -> graphs.Sample:
    """Returns the stored graph `name`, or at the tiny scale the subgraph of its first 1,000 nodes."""
    graph = graphs.load_graph(name)[0]
    if scale != "tiny":
        return graph
    node_count = 1000
    mask = (graph.edge_index < node_count).all(0)
    edge_type = None if graph.edge_type is None else graph.edge_type[mask]
    return replace(graph, edge_index=graph.edge_index[:, mask], num_nodes=node_count, edge_type=edge_type)


def _make_node_classification(graph: graphs.Sample) -> list[Batch]:
    inputs = {"x": torch.randn(graph.num_nodes, NODE_FEATURES), "edge_index": graph.edge_index}
    if graph.edge_type is not None:
        inputs["edge_type"] = graph.edge_type
    return [Batch(inputs, (torch.randint(CLASSES, (graph.num_nodes,)),))]


def generate_citations(scale: str) -> list[Batch]:
    return _make_node_classification(_generate_citation_graph(scale))


def load_github(scale: str) -> list[Batch]:
    return _make_node_classification(_load_graph("github", scale))


def load_wn18rr(scale: str) -> list[Batch]:
    return _make_node_classification(_load_graph("wn18rr", scale))


def generate_mesh(scale: str) -> list[Batch]:
    """Returns a triangulated square grid. The edge features are the offset between the ends and its length."""
    side = _select_by_scale(scale, tiny=6, cpu=64, gpu=224)
    grid = torch.arange(side**2).view(side, side)
    ends = ((grid[:, :-1], grid[:, 1:]), (grid[:-1], grid[1:]), (grid[:-1, :-1], grid[1:, 1:]))
    undirected = torch.cat([torch.stack(pair).flatten(1) for pair in ends], 1)
    edge_index = torch.cat([undirected, undirected.flip(0)], 1)
    pos = torch.cartesian_prod(torch.arange(side), torch.arange(side)) + 0.3 * torch.rand(side**2, 2)
    offset = pos[edge_index[0]] - pos[edge_index[1]]
    edge_attr = torch.cat([offset, offset.norm(dim=1, keepdim=True)], 1)
    inputs = {"x": torch.randn(side**2, 11), "edge_index": edge_index, "edge_attr": edge_attr}
    return [Batch(inputs, (torch.randn(side**2, 2),))]


def _sample_subgraph(row_offsets: Tensor, senders: Tensor, seeds: Tensor) -> tuple[Tensor, int]:
    """Returns the `edge_index` and node count of a neighbour sample of a CSR graph, numbered hop by hop from `seeds`.

    A node's sample is a cyclic window of its neighbours, which are stored in random order.
    """
    local_index = torch.full((len(row_offsets) - 1,), -1)
    local_index[seeds] = torch.arange(len(seeds))
    frontier, node_count, hops = seeds, len(seeds), []
    for fanout in _FANOUTS:
        degree = row_offsets[frontier + 1] - row_offsets[frontier]
        row, rank = (torch.arange(fanout) < degree[:, None]).nonzero(as_tuple=True)
        window_start = torch.randint(2**30, frontier.shape)
        dst = frontier[row]
        src = senders[row_offsets[dst] + (window_start[row] + rank) % degree[row]]
        frontier = src[local_index[src] < 0].unique()
        local_index[frontier] = torch.arange(node_count, node_count + len(frontier))
        node_count += len(frontier)
        hops.append(local_index[torch.stack([src, dst])])
    return torch.cat(hops, 1), node_count


def sample_neighborhoods(scale: str) -> list[Batch]:
    """Returns mini-batches of neighbour samples around random seed nodes of a generated citation graph."""
    graph = _generate_citation_graph("tiny" if scale == "tiny" else "gpu")
    seed_count = _select_by_scale(scale, tiny=4, cpu=48, gpu=1024)
    receivers, permutation = graph.edge_index[1].sort(stable=True)
    row_offsets = torch.searchsorted(receivers, torch.arange(graph.num_nodes + 1))
    senders, features = graph.edge_index[0, permutation], torch.randn(graph.num_nodes, NODE_FEATURES)
    batches = []
    for _ in range(_LARGE_BATCH_COUNT):
        edge_index, node_count = _sample_subgraph(row_offsets, senders, torch.randperm(graph.num_nodes)[:seed_count])
        labels = torch.randint(CLASSES, (seed_count,))
        batches.append(Batch({"x": features[:node_count], "edge_index": edge_index}, (labels,)))
    return batches


def _make_molecule_batch(sample: graphs.Sample, targets: tuple[Tensor, ...], **inputs: Any) -> Batch:
    structure = {"edge_index": sample.edge_index, "batch": sample.batch, "num_graphs": sample.num_graphs}
    return Batch(inputs | structure, targets)


def load_bond_graphs(scale: str) -> list[Batch]:
    """Returns batches of QM9 molecules with their bonds as edges and one regression target each."""
    samples = graphs.load_molecules(_select_by_scale(scale, tiny=4, cpu=128, gpu=128), None, _MOLECULE_BATCH_COUNT)
    return [
        _make_molecule_batch(
            sample,
            (torch.randn(sample.num_graphs, 1),),
            x=sample.atom_features,
            edge_attr=torch.eye(sample.types)[sample.edge_type],
        )
        for sample in samples
    ]


def load_force_batches(scale: str) -> list[Batch]:
    """Returns radius graphs of molecules, with an energy for each molecule and a force for each atom as targets."""
    samples = graphs.load_molecules(_select_by_scale(scale, tiny=2, cpu=32, gpu=32), CUTOFF, _MOLECULE_BATCH_COUNT)
    return [
        _make_molecule_batch(
            sample,
            (torch.randn(sample.num_graphs), torch.randn_like(sample.pos)),
            z=sample.atomic_numbers,
            pos=sample.pos,
        )
        for sample in samples
    ]


def load_denoising_batches(scale: str) -> list[Batch]:
    """Returns radius graphs of molecules, with a property of each molecule and displaced positions as targets."""
    samples = graphs.load_molecules(_select_by_scale(scale, tiny=2, cpu=32, gpu=128), CUTOFF, _MOLECULE_BATCH_COUNT)
    return [
        _make_molecule_batch(
            sample,
            (torch.randn(sample.num_graphs, 1), sample.pos + 0.1 * torch.randn_like(sample.pos)),
            x=sample.atom_features,
            pos=sample.pos,
        )
        for sample in samples
    ]


def generate_point_clouds(scale: str) -> list[Batch]:
    """Returns batches of points on ellipsoids, each point with edges from its 20 nearest neighbours."""
    cloud_count, point_count = (2, 32) if scale == "tiny" else (32, 1024)
    pool_size, neighbor_count = cloud_count + _LARGE_BATCH_COUNT, 20
    directions = torch.nn.functional.normalize(torch.randn(pool_size, point_count, 3), dim=-1)
    clouds = directions * (0.5 + torch.rand(pool_size, 1, 3))
    queries = [KDTree(cloud).query(cloud, neighbor_count + 1)[1][:, 1:] for cloud in clouds.numpy()]
    neighbors = torch.from_numpy(np.stack(queries))
    receivers = torch.arange(cloud_count * point_count).repeat_interleave(neighbor_count)
    node_offsets = point_count * torch.arange(cloud_count)[:, None, None]
    batches = []
    for first in range(_LARGE_BATCH_COUNT):
        selection = slice(first, first + cloud_count)
        inputs = {
            "x": clouds[selection].flatten(0, 1),
            "edge_index": torch.stack([(neighbors[selection] + node_offsets).flatten(), receivers]),
            "batch": torch.arange(cloud_count).repeat_interleave(point_count),
            "num_graphs": cloud_count,
        }
        batches.append(Batch(inputs, (torch.randint(CLASSES, (cloud_count,)),)))
    return batches
