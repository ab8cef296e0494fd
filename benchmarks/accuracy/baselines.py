"""Implements the molecular models of `specs/models` with PyG's layers, at the same sizes."""

import torch
from torch import Tensor, nn
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.utils import to_dense_adj, to_dense_batch


def _make_mlp(*sizes: int) -> nn.Module:
    return pyg.MLP(list(sizes), norm=None)


class GIN(nn.Module):
    def __init__(self, features: int, classes: int, hidden: int = 32) -> None:
        super().__init__()
        sizes = [features, hidden, hidden]
        self.convs = nn.ModuleList(pyg.GINConv(_make_mlp(d, hidden, hidden), train_eps=True) for d in sizes)
        self.norms = nn.ModuleList(nn.BatchNorm1d(hidden) for _ in sizes)
        self.head = nn.Sequential(nn.Dropout(0.5), _make_mlp(hidden, hidden, classes))

    def forward(self, data: Data) -> Tensor:
        h = data.x
        for conv, norm in zip(self.convs, self.norms, strict=True):
            h = norm(conv(h, data.edge_index)).relu()
        return self.head(pyg.global_add_pool(h, data.batch))


def _compute_return_probabilities(data: Data, steps: int) -> Tensor:
    """Returns, for each node, the probabilities that a random walk is back at it after 1 to `steps` steps."""
    adjacency = to_dense_adj(data.edge_index, data.batch)
    transition = adjacency / adjacency.sum(-1, keepdim=True).clamp(min=1)
    powers = [transition]
    while len(powers) < steps:
        powers.append(powers[-1] @ transition)
    return torch.stack([x.diagonal(dim1=1, dim2=2) for x in powers], -1)[to_dense_batch(data.x, data.batch)[1]]


class GraphGPS(nn.Module):
    def __init__(self, features: int, edge_features: int, hidden: int, heads: int = 4, walk: int = 8) -> None:
        super().__init__()
        self.walk = walk
        self.embed, self.embed_edges = nn.Linear(features, hidden - walk), nn.Linear(edge_features, hidden)
        self.embed_walk = nn.Sequential(nn.BatchNorm1d(walk), nn.Linear(walk, walk))
        local = (pyg.GINEConv(_make_mlp(hidden, hidden, hidden)) for _ in range(3))
        self.convs = nn.ModuleList(pyg.GPSConv(hidden, conv, heads) for conv in local)
        self.head = _make_mlp(hidden, hidden, 1)

    def forward(self, data: Data) -> Tensor:
        h = torch.cat([self.embed(data.x), self.embed_walk(_compute_return_probabilities(data, self.walk))], 1)
        e = self.embed_edges(data.edge_attr)
        for conv in self.convs:
            h = conv(h, data.edge_index, data.batch, edge_attr=e)
        return self.head(pyg.global_add_pool(h, data.batch))


class MPNN(nn.Module):
    def __init__(self, features: int, edge_features: int, d: int) -> None:
        super().__init__()
        self.embed, self.gru = nn.Linear(features, d), nn.GRUCell(d, d)
        self.conv = pyg.NNConv(d, d, _make_mlp(edge_features, 32, d * d), root_weight=False, bias=False)
        self.pool, self.head = pyg.Set2Set(d, 3), _make_mlp(2 * d, d, 1)

    def forward(self, data: Data) -> Tensor:
        h = self.embed(data.x).relu()
        for _ in range(3):
            h = self.gru(self.conv(h, data.edge_index, data.edge_attr), h)
        return self.head(self.pool(h, data.batch))


class SchNet(pyg.SchNet):
    """PyG's SchNet with a neighbour search over all pairwise distances, since PyG's needs a compiled extension."""

    def __init__(self, hidden: int, layers: int, basis: int, cutoff: float = 5.0) -> None:
        def find_neighbours(pos: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
            r = torch.cdist(pos, pos)
            is_neighbour = ((r < cutoff) & (batch[:, None] == batch)).fill_diagonal_(False)
            return is_neighbour.nonzero().T, r[is_neighbour]

        super().__init__(hidden, hidden, layers, basis, cutoff, interaction_graph=find_neighbours)

    def forward(self, data: Data) -> Tensor:
        return super().forward(data.z, data.pos, data.batch)
