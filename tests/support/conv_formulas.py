"""Dense formulas, with PyG's state_dict keys, for the layers that PyG cannot run without a compiled extension."""

import itertools
import math

import torch
from torch import nn


def build_incidence_matrices(edge_index, source_count, destination_count):
    """Returns the one-hot `[nodes, edges]` matrices of the sources and of the destinations of `edge_index`."""
    return (
        torch.eye(n, dtype=torch.float64)[:, end]
        for n, end in zip((source_count, destination_count), edge_index, strict=True)
    )


def compute_knn_mask(x, batch, k):
    """Returns a mask whose `[i, j]` is whether j is among the `k` nodes nearest to i in its graph, i included."""
    is_same_graph = batch[:, None] == batch
    distances = torch.cdist(x, x).masked_fill(~is_same_graph, math.inf)
    return is_same_graph & (distances <= distances.kthvalue(k).values[:, None])


class DynamicEdgeConv(nn.Module):
    def __init__(self, nn, k):
        super().__init__()
        self.nn, self.k = nn, k

    def forward(self, x, batch):
        x_i, x_j = torch.broadcast_tensors(x[:, None], x[None])
        messages = self.nn(torch.cat([x_i, x_j - x_i], -1))
        return messages.masked_fill(~compute_knn_mask(x, batch, self.k)[..., None], -math.inf).amax(1)


class GravNetConv(nn.Module):
    def __init__(self, in_channels, out_channels, space_dimensions, propagate_dimensions, k):
        super().__init__()
        self.lin_s, self.lin_h = nn.Linear(in_channels, space_dimensions), nn.Linear(in_channels, propagate_dimensions)
        self.lin_out1 = nn.Linear(in_channels, out_channels, bias=False)
        self.lin_out2, self.k = nn.Linear(2 * propagate_dimensions, out_channels), k

    def forward(self, x, batch):
        s = self.lin_s(x)
        is_neighbor = compute_knn_mask(s, batch, self.k)[..., None]
        messages = torch.exp(-10 * (s[:, None] - s).square().sum(-1, keepdim=True)) * self.lin_h(x)
        pooled = [
            (messages * is_neighbor).sum(1) / is_neighbor.sum(1),
            messages.masked_fill(~is_neighbor, -math.inf).amax(1),
        ]
        return self.lin_out1(x) + self.lin_out2(torch.cat(pooled, -1))


class PANConv(nn.Module):
    def __init__(self, in_channels, out_channels, filter_size):
        super().__init__()
        self.lin, self.weight = nn.Linear(in_channels, out_channels), nn.Parameter(torch.full([filter_size + 1], 0.5))

    def forward(self, x, edge_index):
        source_incidence, destination_incidence = build_incidence_matrices(edge_index, len(x), len(x))
        walks = torch.stack(
            [torch.linalg.matrix_power(destination_incidence @ source_incidence.T, n) for n in range(len(self.weight))]
        )
        scale = walks.sum(0).count_nonzero(1).double().rsqrt()
        return self.lin(scale[:, None] * torch.einsum("l,lij->ij", self.weight.cumprod(0), walks) * scale @ x)


B_SPLINES = {
    1: lambda t: [1 - t, t],
    2: lambda t: [(1 - t) ** 2 / 2, 0.5 + t - t**2, t**2 / 2],
    3: lambda t: [(1 - t) ** 3 / 6, (3 * t**3 - 6 * t**2 + 4) / 6, (1 + 3 * t + 3 * t**2 - 3 * t**3) / 6, t**3 / 6],
}


class SplineConv(nn.Module):
    def __init__(self, in_channels, out_channels, dim, kernel_size, is_open_spline=True, degree=1):
        super().__init__()
        d_src, d_dst = in_channels if isinstance(in_channels, tuple) else (in_channels, in_channels)
        self.register_buffer("kernel_size", torch.tensor(kernel_size).expand(dim).clone())
        self.register_buffer("is_open_spline", torch.tensor(is_open_spline, dtype=torch.uint8).expand(dim).clone())
        points = int(self.kernel_size.prod())
        self.weight = nn.Parameter((2 * torch.rand(points, d_src, out_channels) - 1) / math.sqrt(points * d_src))
        self.lin, self.bias = nn.Linear(d_dst, out_channels, bias=False), nn.Parameter(torch.zeros(out_channels))
        self.degree = degree

    def evaluate_basis(self, u, size, is_open):
        """Returns the `[edges, size]` values of the B-spline basis functions at the coordinates `u`."""
        v = u * (size - self.degree * is_open)
        polynomials = zip(itertools.count(), B_SPLINES[self.degree](v - v.floor()))
        return sum(b[:, None] * nn.functional.one_hot((v.long() + k) % size, size) for k, b in polynomials)

    def forward(self, x, edge_index, edge_attr):
        x, x_dst = x if isinstance(x, tuple) else (x, x)
        product = edge_attr.new_ones(len(edge_attr), 1)
        for axis in zip(edge_attr.T, self.kernel_size.tolist(), self.is_open_spline.tolist(), strict=True):
            product = (self.evaluate_basis(*axis)[:, :, None] * product[:, None]).flatten(1)
        source_incidence, destination_incidence = build_incidence_matrices(edge_index, len(x), len(x_dst))
        messages = torch.einsum("ep,ei,pio->eo", product, source_incidence.T @ x, self.weight)
        return (
            destination_incidence @ messages / destination_incidence.sum(1, keepdim=True).clamp(min=1)
            + self.lin(x_dst)
            + self.bias
        )
