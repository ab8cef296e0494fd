"""Implements the layers of layers.mp in PyG."""

import torch
from torch import Tensor
from torch_geometric import nn
from torch_geometric.nn.models.schnet import GaussianSmearing, InteractionBlock, ShiftedSoftplus
from torch_geometric.utils import scatter, softmax


def make_mlp(sizes: list[int], act: object = "relu") -> torch.nn.Module:
    return nn.MLP(sizes, act=act, norm=None)


class MLPMessage(nn.MessagePassing):
    def __init__(self, d: int) -> None:
        super().__init__(aggr="sum")
        self.net = make_mlp([2 * d, d, d])

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x)

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        return self.net(torch.cat([x_i, x_j], -1))


class GatedDrift(torch.nn.Module):
    def __init__(self, d: int) -> None:
        super().__init__()
        self.gate, self.value = torch.nn.Linear(2 * d, d), torch.nn.Linear(d, d)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        src, dst = edge_index
        x_dst = x.index_select(0, dst)
        g = self.gate(torch.cat([x_dst, x.index_select(0, src)], -1)).sigmoid()
        drift = scatter(g * (self.value(x).index_select(0, src) - x_dst), dst, dim_size=len(x))
        return drift / (scatter(g, dst, dim_size=len(x)) + 0.001)


class NearestFeature(nn.MessagePassing):
    def __init__(self, d: int) -> None:
        super().__init__(aggr="sum")
        self.lin, self.sharpness = torch.nn.Linear(d, d), torch.nn.Parameter(torch.ones(d))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x, m=self.lin(x))

    def message(self, x_i: Tensor, m_j: Tensor, index: Tensor, size_i: int) -> Tensor:
        return softmax(-self.sharpness * (m_j - x_i) ** 2, index, num_nodes=size_i) * m_j


class ProductFilter(nn.MessagePassing):
    def __init__(self, d: int) -> None:
        super().__init__(aggr=["mean", "min"], aggr_kwargs={"mode": "sum"})
        self.net = make_mlp([d, 16, d], "silu")

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x)

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        return self.net(x_i * x_j).tanh() * x_j


class GatedRange(torch.nn.Module):
    def __init__(self, d: int) -> None:
        super().__init__()
        self.gate, self.lin = torch.nn.Linear(d, d), torch.nn.Linear(2 * d, d)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        src, dst = edge_index
        m = x.index_select(0, src) - x.index_select(0, dst)
        high, low = (scatter(m, dst, dim_size=x.size(0), reduce=reduction) for reduction in ("max", "min"))
        distance = scatter(m.abs(), dst, dim_size=x.size(0), reduce="mean")
        return self.lin(torch.cat([self.gate(x).sigmoid() * (high - low), distance], -1))


class CosineVote(torch.nn.Module):
    def __init__(self, d: int) -> None:
        super().__init__()
        self.key, self.value = torch.nn.Linear(d, 24), torch.nn.Linear(d, d)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        (src, dst), k = edge_index, self.key(x)
        k = k / (k.square().sum(-1, keepdim=True) + 0.001).sqrt()
        w = (k.index_select(0, src) * k.index_select(0, dst)).sum(-1, keepdim=True).relu().square()
        votes = scatter(w * self.value(x).index_select(0, src), dst, dim_size=x.size(0))
        return x + torch.nn.functional.gelu(votes / (scatter(w, dst, dim_size=x.size(0)) + 1))


class EdgeEnergy(torch.nn.Module):
    def __init__(self, d: int, edge_dim: int) -> None:
        super().__init__()
        self.lin = torch.nn.Linear(d, d)
        self.scale, self.shift = torch.nn.Linear(edge_dim, d), torch.nn.Linear(edge_dim, d)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        src, dst = edge_index
        scale = torch.nn.functional.softplus(self.scale(edge_attr))
        m = scale * self.lin(x).index_select(0, src) + self.shift(edge_attr)
        energy, total = (scatter(y, dst, dim_size=x.size(0)) for y in (m.square(), m))
        return (1 + energy).log() * total.tanh()


class HeatMix(nn.MessagePassing):
    def __init__(self, d: int) -> None:
        super().__init__(aggr="mean")
        self.place, self.lin = torch.nn.Linear(d, 4 * 6), torch.nn.Linear(4 * d, d)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return x + self.lin(self.propagate(edge_index, x=x, p=self.place(x)))

    def message(self, x_i: Tensor, x_j: Tensor, p_i: Tensor, p_j: Tensor) -> Tensor:
        w = (-(p_j - p_i).view(-1, 4, 6).square().sum(-1, keepdim=True) / 6).exp()
        return (w * (x_j - x_i)[:, None]).flatten(1)


class QuietCount(torch.nn.Module):
    def __init__(self, d: int) -> None:
        super().__init__()
        self.scale, self.lin = torch.nn.Linear(d, d), torch.nn.Linear(d, d)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        src, dst = edge_index
        m = self.scale(x).tanh().index_select(0, dst) * self.lin(x).index_select(0, src)
        quiet = scatter((-m.abs()).exp(), dst, dim_size=x.size(0))
        return quiet.log1p() * torch.nn.functional.silu(scatter(m, dst, dim_size=x.size(0), reduce="mean"))


class TypedContrast(nn.MessagePassing):
    def __init__(self, d: int, types: int) -> None:
        super().__init__(aggr="sum")
        self.mask, self.prototype = (torch.nn.Parameter(torch.randn(types, d)) for _ in range(2))
        self.net = make_mlp([2 * d, d, d])

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        return self.net(torch.cat([x, self.propagate(edge_index, x=x, edge_type=edge_type)], -1))

    def message(self, x_j: Tensor, edge_type: Tensor) -> Tensor:
        m = self.mask.index_select(0, edge_type) * (x_j - self.prototype.index_select(0, edge_type))
        return m / (1 + m.square().mean(-1, keepdim=True)).sqrt()


class SchNetEnergy(torch.nn.Module):
    def __init__(self, d: int, basis: int = 50, cutoff: float = 5.0) -> None:
        super().__init__()
        self.gaussians = GaussianSmearing(0, cutoff, basis)
        self.block = InteractionBlock(d, basis, d, cutoff)
        self.head = make_mlp([d, d // 2, 1], ShiftedSoftplus())

    def forward(self, x: Tensor, edge_index: Tensor, pos: Tensor) -> Tensor:
        r = (pos[edge_index[0]] - pos[edge_index[1]]).norm(dim=-1)
        return self.head(x + self.block(x, edge_index, r, self.gaussians(r))).sum()


def compute_forces(energy: torch.nn.Module, x: Tensor, edge_index: Tensor, pos: Tensor, **_: object) -> Tensor:
    """Returns the negative gradient of the module `energy` with respect to `pos`.

    The gradient is taken outside the module, so that `torch.compile` captures the module without a graph break.
    """
    training = torch.is_grad_enabled()
    with torch.enable_grad():
        pos = pos.detach().requires_grad_()
        total = energy(x if training else x.detach(), edge_index, pos)
        return -torch.autograd.grad(total, pos, create_graph=training)[0]
