"""Implements the benchmark's specs in PyG, with the same hyperparameters, arguments and state_dict keys."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, LayerNorm, Linear, Module, ModuleList, functional
from torch_geometric import nn
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.nn.models.schnet import GaussianSmearing, InteractionBlock, ShiftedSoftplus
from torch_geometric.utils import add_self_loops, remove_self_loops, scatter, to_torch_csr_tensor

from benchmarks.speed.baselines import make_mlp


def repeat_module(build_module: Callable[[], Module], count: int) -> ModuleList:
    """Returns a list of `count` separate modules from `build_module`."""
    return ModuleList(build_module() for _ in range(count))


def list_input_widths(features: int, width: int, layers: int) -> list[int]:
    """Returns the input width of each of `layers` layers: `features` for the first and `width` for the others."""
    return [features] + [width] * (layers - 1)


class Baseline(Module):
    def prepare_edges(self, edge_index: Tensor, node_count: int) -> Tensor:
        """Returns the `edge_index` argument of `forward`, after the preprocessing that a fixed graph needs once."""
        return edge_index

    def predict(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        """Returns the spec's outputs. `forward` is this module or its compiled form."""
        return forward(**inputs)


class ResidualClassifier(Baseline):
    def __init__(self, convs: Iterable[Module], width: int, classes: int) -> None:
        super().__init__()
        self.convs = ModuleList(convs)
        self.norms = repeat_module(lambda: LayerNorm(width), len(self.convs))
        self.head = Linear(width, classes)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + norm(conv(x, edge_index)).relu()
        return self.head(x)


class GATv2(ResidualClassifier):
    def __init__(self, classes: int, width: int, layers: int, heads: int) -> None:
        convs = (nn.GATv2Conv(width, width // heads, heads, add_self_loops=False) for _ in range(layers))
        super().__init__(convs, width, classes)

    def prepare_edges(self, edge_index: Tensor, node_count: int) -> Tensor:
        return add_self_loops(remove_self_loops(edge_index)[0], num_nodes=node_count)[0]


class Transformer(ResidualClassifier):
    def __init__(self, classes: int, width: int, layers: int, heads: int) -> None:
        super().__init__((nn.TransformerConv(width, width // heads, heads) for _ in range(layers)), width, classes)


class GCN(Baseline):
    """Normalises the adjacency matrix once for all layers, which `cached=True` would do once for each."""

    def __init__(self, features: int, classes: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        input_widths = list_input_widths(features, width, layers - 1)
        self.convs = ModuleList(nn.GCNConv(size, width, normalize=False) for size in input_widths)
        self.norms = repeat_module(lambda: BatchNorm1d(width), layers - 1)
        self.last = nn.GCNConv(width, classes, normalize=False)
        self.dropout = dropout
        self.register_buffer("edge_weight", None, persistent=False)

    def prepare_edges(self, edge_index: Tensor, node_count: int) -> Tensor:
        edge_index, self.edge_weight = gcn_norm(edge_index, num_nodes=node_count)
        return edge_index

    def prepare_csr(self, edge_index: Tensor, node_count: int, dtype: torch.dtype) -> Tensor:
        """Returns the transposed normalised adjacency matrix, with values of `dtype`."""
        edge_index, edge_weight = gcn_norm(edge_index, num_nodes=node_count)
        return to_torch_csr_tensor(edge_index.flip(0), edge_weight, node_count).to(dtype)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = functional.dropout(norm(conv(x, edge_index, self.edge_weight)).relu(), self.dropout, self.training)
        return self.last(x, edge_index, self.edge_weight)


class NodeClassifier(Baseline):
    def __init__(self, convs: Iterable[Module], width: int, classes: int) -> None:
        super().__init__()
        self.convs, self.head = ModuleList(convs), Linear(width, classes)

    def forward(self, x: Tensor, edge_index: Tensor, **edge_inputs: Tensor) -> Tensor:
        for conv in self.convs:
            x = conv(x, edge_index, **edge_inputs).relu()
        return self.head(x)


class RGCN(NodeClassifier):
    def __init__(self, features: int, classes: int, width: int, layers: int, relations: int) -> None:
        convs = (nn.RGCNConv(size, width, relations) for size in list_input_widths(features, width, layers))
        super().__init__(convs, width, classes)


class GraphSAGE(NodeClassifier):
    def __init__(self, features: int, classes: int, width: int, layers: int) -> None:
        convs = (nn.SAGEConv(size, width) for size in list_input_widths(features, width, layers))
        super().__init__(convs, width, classes)


class NormalizedMLP(Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.mlp, self.norm = make_mlp([features, width, width]), LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.mlp(x))


class MeshGraphNets(Baseline):
    def __init__(self, features: int, edge_features: int, targets: int, width: int, layers: int) -> None:
        super().__init__()
        self.node_encoder, self.edge_encoder = NormalizedMLP(features, width), NormalizedMLP(edge_features, width)
        self.edge_mlps = repeat_module(lambda: NormalizedMLP(3 * width, width), layers)
        self.node_mlps = repeat_module(lambda: NormalizedMLP(2 * width, width), layers)
        self.decoder = make_mlp([width, width, targets])

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        src, dst = edge_index
        h, e = self.node_encoder(x), self.edge_encoder(edge_attr)
        for edge_mlp, node_mlp in zip(self.edge_mlps, self.node_mlps, strict=True):
            e = e + edge_mlp(torch.cat([e, h.index_select(0, src), h.index_select(0, dst)], -1))
            h = h + node_mlp(torch.cat([h, scatter(e, dst, dim_size=h.size(0))], -1))
        return self.decoder(h)


class SchNet(Baseline):
    def __init__(self, elements: int, width: int, layers: int, basis: int, cutoff: float) -> None:
        super().__init__()
        self.embed, self.gaussians = torch.nn.Embedding(elements, width), GaussianSmearing(0, cutoff, basis)
        self.blocks = repeat_module(lambda: InteractionBlock(width, basis, width, cutoff), layers)
        self.head = make_mlp([width, width // 2, 1], ShiftedSoftplus())

    def forward(self, z: Tensor, edge_index: Tensor, pos: Tensor, batch: Tensor, num_graphs: int) -> Tensor:
        src, dst = edge_index
        distance = (pos.index_select(0, src) - pos.index_select(0, dst)).norm(dim=-1)
        h, gaussians = self.embed(z), self.gaussians(distance)
        for block in self.blocks:
            h = h + block(h, edge_index, distance, gaussians)
        return nn.global_add_pool(self.head(h), batch, num_graphs)[:, 0]

    def predict(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Returns the energies and forces. The gradient is taken outside `forward`, which avoids a graph break."""
        pos = inputs["pos"].detach().requires_grad_()
        energy = forward(**inputs | {"pos": pos})
        return energy, -torch.autograd.grad(energy.sum(), pos, create_graph=True)[0]


class MoleculeRegressor(Baseline):
    def __init__(self, convs: Iterable[Module], features: int, width: int) -> None:
        super().__init__()
        self.embed, self.convs = Linear(features, width), ModuleList(convs)
        self.norms = repeat_module(lambda: BatchNorm1d(width), len(self.convs))
        self.head = make_mlp([width, width, 1])

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor, batch: Tensor, num_graphs: int) -> Tensor:
        h = self.embed(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            h = norm(conv(h, edge_index, edge_attr)).relu()
        return self.head(nn.global_mean_pool(h, batch, num_graphs))


class GINE(MoleculeRegressor):
    def __init__(self, features: int, edge_features: int, width: int, layers: int) -> None:
        convs = (nn.GINEConv(make_mlp([width, 2 * width, width]), edge_dim=edge_features) for _ in range(layers))
        super().__init__(convs, features, width)


class PNA(MoleculeRegressor):
    def __init__(
        self,
        features: int,
        edge_features: int,
        width: int,
        layers: int,
        aggregators: list[str],
        scalers: list[str],
        degree_histogram: list[int],
    ) -> None:
        histogram = torch.tensor(degree_histogram)
        convs = (nn.PNAConv(width, width, aggregators, scalers, histogram, edge_features) for _ in range(layers))
        super().__init__(convs, features, width)


class GPS(Baseline):
    def __init__(self, features: int, edge_features: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.embed, self.embed_edges = Linear(features, width), Linear(edge_features, width)
        self.convs = repeat_module(lambda: nn.GPSConv(width, nn.GINEConv(make_mlp([width] * 3)), heads), layers)
        self.head = make_mlp([width, width, 1])

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor, batch: Tensor, num_graphs: int) -> Tensor:
        h, e = self.embed(x), self.embed_edges(edge_attr)
        for conv in self.convs:
            h = conv(h, edge_index, batch, edge_attr=e)
        return self.head(nn.global_mean_pool(h, batch, num_graphs))


class EGCL(Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.phi_e = make_mlp([2 * width + 1, width, width], "silu")
        self.phi_x = make_mlp([width, width, 1], "silu")
        self.phi_h = make_mlp([2 * width, width, width], "silu")

    def forward(self, h: Tensor, edge_index: Tensor, pos: Tensor) -> tuple[Tensor, Tensor]:
        src, dst = edge_index
        offset = pos.index_select(0, dst) - pos.index_select(0, src)
        parts = [h.index_select(0, dst), h.index_select(0, src), offset.square().sum(-1, keepdim=True)]
        messages = functional.silu(self.phi_e(torch.cat(parts, -1)))
        shift = scatter(offset * self.phi_x(messages), dst, dim_size=h.size(0), reduce="mean")
        return h + self.phi_h(torch.cat([h, scatter(messages, dst, dim_size=h.size(0))], -1)), pos + shift


class EGNN(Baseline):
    def __init__(self, features: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.embed, self.conv = Linear(features, hidden), repeat_module(lambda: EGCL(hidden), layers)
        self.head = make_mlp([hidden, hidden, 1], "silu")

    def forward(
        self, x: Tensor, edge_index: Tensor, pos: Tensor, batch: Tensor, num_graphs: int
    ) -> tuple[Tensor, Tensor]:
        h = self.embed(x)
        for conv in self.conv:
            h, pos = conv(h, edge_index, pos)
        return self.head(nn.global_add_pool(h, batch, num_graphs)), pos


class PointClassifier(Baseline):
    def __init__(self, features: int, classes: int, width: int, layers: int) -> None:
        super().__init__()
        input_widths = list_input_widths(features, width, layers)
        self.convs = ModuleList(nn.EdgeConv(make_mlp([2 * size, width, width])) for size in input_widths)
        self.head = make_mlp([width, width, classes])

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor, num_graphs: int) -> Tensor:
        for conv in self.convs:
            x = conv(x, edge_index).relu()
        return self.head(nn.global_max_pool(x, batch, num_graphs))
