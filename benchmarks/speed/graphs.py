"""Loads and generates the benchmark's graphs. A molecule workload is a list, so that each call gets a new graph."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.spatial import KDTree

MOLECULE_BATCH_COUNT = 32


@dataclass(frozen=True)
class Sample:
    edge_index: torch.Tensor
    num_nodes: int
    edge_type: torch.Tensor | None = None
    types: int = 0
    batch: torch.Tensor | None = None
    num_graphs: int = 1
    pos: torch.Tensor | None = None
    atom_features: torch.Tensor | None = None
    atomic_numbers: torch.Tensor | None = None


def _load_arrays(name: str) -> dict[str, np.ndarray]:
    with np.load(Path(os.environ["MPCOMPILE_DATA"], f"{name}.npz")) as file:
        return dict(file)


def load_graph(name: str) -> list[Sample]:
    """Returns the graph in `$MPCOMPILE_DATA/{name}.npz`, as a list of one sample."""
    data = _load_arrays(name)
    edge_type = torch.from_numpy(data["edge_type"]) if "edge_type" in data else None
    types = 0 if edge_type is None else int(edge_type.max()) + 1
    return [Sample(torch.from_numpy(data["edge_index"]), int(data["edge_index"].max()) + 1, edge_type, types)]


def generate_heavy_tailed_graph(node_count: int = 100_000, edge_count: int = 2_000_000) -> list[Sample]:
    """Returns one random graph with unsorted edges, whose endpoints are drawn with Pareto weights."""
    rng = np.random.default_rng(0)
    weights = rng.pareto(1.5, node_count) + 1
    return [Sample(torch.from_numpy(rng.choice(node_count, (2, edge_count), p=weights / weights.sum())), node_count)]


def generate_communities(graph_count: int = 1000, degree: int = 20) -> list[Sample]:
    """Returns one batch of graphs of 50 to 150 nodes, by default with about 2M edges, for all-pairs attention."""
    rng = np.random.default_rng(0)
    sizes = rng.integers(50, 151, graph_count)
    edge_graph = np.repeat(np.arange(graph_count), sizes * degree)
    edges = (np.cumsum(sizes) - sizes)[edge_graph] + rng.integers(0, sizes[edge_graph], (2, len(edge_graph)))
    batch = torch.from_numpy(np.repeat(np.arange(graph_count), sizes))
    return [Sample(torch.from_numpy(edges), len(batch), batch=batch, num_graphs=graph_count)]


def _find_radius_edges(pos: np.ndarray, cutoff: float) -> np.ndarray:
    """Returns the edges, in both directions, between the points of `pos` that are within `cutoff` of each other."""
    pairs = KDTree(pos).query_pairs(cutoff, output_type="ndarray").T
    return np.hstack([pairs, pairs[::-1]])


def generate_point_cloud(node_count: int = 50_000) -> list[Sample]:
    """Returns one graph that joins uniform random points within a distance of 5, by default with about 2M edges."""
    pos = np.random.default_rng(0).uniform(0, 85, (node_count, 3)).astype(np.float32)
    batch = torch.zeros(node_count, dtype=torch.int64)
    return [Sample(torch.from_numpy(_find_radius_edges(pos, 5)), node_count, batch=batch, pos=torch.from_numpy(pos))]


def load_molecules(
    batch_size: int, cutoff: float | None = None, batch_count: int = MOLECULE_BATCH_COUNT
) -> list[Sample]:
    """Returns `batch_count` batches of QM9 molecules. Edges are bonds, or atom pairs within `cutoff` if it is set."""
    data, samples = _load_arrays("qm9_subset"), []
    for first in range(0, batch_count * batch_size, batch_size):
        bounds = data["ptr"][first : first + batch_size + 1]
        low, high = bounds[0], bounds[-1]
        edge_mask = (data["edge_index"][0] >= low) & (data["edge_index"][0] < high)
        edges, edge_type = (
            data["edge_index"][:, edge_mask] - low,
            torch.from_numpy(data["edge_attr"][edge_mask].argmax(1)),
        )
        if cutoff:
            spans = zip(bounds, bounds[1:], strict=False)  # noqa: RUF007
            edges, edge_type = (
                np.hstack([_find_radius_edges(data["pos"][a:b], cutoff) + a - low for a, b in spans]),
                None,
            )
        batch, pos = torch.from_numpy(data["batch"][low:high] - first), torch.from_numpy(data["pos"][low:high])
        atoms = (torch.from_numpy(data[key][low:high]) for key in ("x", "z"))
        samples.append(
            Sample(torch.from_numpy(edges).contiguous(), len(batch), edge_type, 4, batch, batch_size, pos, *atoms)
        )
    return samples


GRAPHS = {
    "github": lambda: load_graph("github"),
    "wn18rr": lambda: load_graph("wn18rr"),
    "generated": generate_heavy_tailed_graph,
    "communities": generate_communities,
    "cloud": generate_point_cloud,
    "cora": lambda: load_graph("cora"),
    "qm9": lambda: load_molecules(128),
    "qm9-radius": lambda: load_molecules(128, 5.0),
    "molecule": lambda: load_molecules(1),
}
LARGE_GRAPHS = ("github", "wn18rr", "generated", "communities", "cloud")
