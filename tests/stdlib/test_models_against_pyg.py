"""Tests that the five core models give PyG's outputs and gradients with the same weights."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn.functional import elu, relu

from tests.support.backends import assert_values
from tests.support.paths import ROOT


def build_pyg_mlp(*sizes):
    return pyg.MLP(list(sizes), norm=None)


class TwoLayers(nn.Module):
    def __init__(self, conv1, conv2, act=relu):
        super().__init__()
        self.conv1, self.conv2, self.act = conv1, conv2, act

    def forward(self, x, edge_index):
        return self.conv2(self.act(self.conv1(x, edge_index)), edge_index)


class GIN(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(pyg.GINConv(build_pyg_mlp(d, 12, 12), eps=0.3, train_eps=True) for d in (5, 12, 12))
        self.norms = nn.ModuleList(nn.BatchNorm1d(12) for _ in range(3))
        self.head = build_pyg_mlp(12, 12, 3)

    def forward(self, x, edge_index, batch):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = relu(norm(conv(x, edge_index)))
        return self.head(pyg.global_add_pool(x, batch))


class MPNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.edge_net, self.gru = nn.Linear(5, 6), build_pyg_mlp(4, 32, 36), nn.GRUCell(6, 6)
        self.pool, self.head = pyg.Set2Set(6, 3), build_pyg_mlp(12, 6, 1)
        # Not registered as a submodule, which would give the edge network a second set of `state_dict` keys.
        self.__dict__["conv"] = pyg.NNConv(6, 6, self.edge_net, root_weight=False, bias=False)

    def forward(self, x, edge_index, edge_attr, batch):
        h = relu(self.embed(x))
        for _ in range(3):
            h = self.gru(self.conv(h, edge_index, edge_attr), h)
        return self.head(self.pool(h, batch))


MODELS = {
    "GCN": ({"p": 0}, lambda: TwoLayers(pyg.GCNConv(5, 16), pyg.GCNConv(16, 3)), ()),
    "GraphSAGE": ({"p": 0}, lambda: TwoLayers(pyg.SAGEConv(5, 64), pyg.SAGEConv(64, 3)), ()),
    "GAT": ({"p": 0}, lambda: TwoLayers(pyg.GATConv(5, 8, heads=8), pyg.GATConv(64, 3), elu), ()),
    "GIN": ({"p": 0, "hidden": 12}, GIN, ("batch",)),
    "MPNN": ({"d": 6}, MPNN, ("edge_attr", "batch")),
}


def build_models_and_arguments(backend, name):
    """Returns the compiled model `name`, its PyG reference with equal weights, and arguments for both.

    The arguments are a batch of two directed multigraphs with self-loops and isolated nodes.
    """
    settings, build_reference, extras = MODELS[name]
    compiled = backend.load(ROOT / "specs" / "models" / f"{name.lower()}.mp")[name](
        5, 4 if name == "MPNN" else 3, **settings
    )
    reference = build_reference()
    with torch.no_grad():
        for x in reference.parameters():
            x += 0.1 * torch.randn_like(x)
    compiled.load_state_dict(reference.state_dict())
    edge_index = torch.cat([torch.randint(9, (2, 30)), 11 + torch.randint(6, (2, 20))], 1)
    extra = {"edge_attr": torch.randn(50, 4), "batch": torch.tensor([0] * 11 + [1] * 7)}
    return compiled, reference, [torch.randn(18, 5), edge_index, *(extra[key] for key in extras)]


@pytest.mark.parametrize("name", MODELS)
def test_evaluation_outputs_match_pyg(backend, name):
    compiled, reference, arguments = build_models_and_arguments(backend, name)
    assert_values(backend.wrap(compiled.eval())(*arguments), reference.eval()(*arguments).detach(), 2e-5)


@pytest.mark.parametrize("name", MODELS)
def test_training_gradients_and_buffers_match_pyg(torch_backend, name):
    compiled, reference, arguments = build_models_and_arguments(torch_backend, name)
    results = []
    for model in (torch_backend.wrap(compiled.double()), reference.double()):
        inputs = [x.double().requires_grad_() if x.is_floating_point() else x for x in arguments]
        y = model(*inputs)
        y.sin().sum().backward()
        gradients = {key: x.grad for key, x in model.named_parameters()}
        results.append([y, [x.grad for x in inputs if x.requires_grad], gradients, dict(model.named_buffers())])
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)
