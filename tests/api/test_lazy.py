"""Tests of lazy parameters (PyG's size -1)."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg

import mpcompile
from tests.support.backends import OnnxModel, assert_values

conv = mpcompile.load("std.conv")
X, X_DST, EDGES = torch.randn(6, 5), torch.randn(6, 3), torch.randint(6, (2, 14))
CASES = {
    "GCNConv": ((-1, 4), X),
    "GATConv": ((-1, 4, 2), X),
    "SAGEConv": (((-1, -1), 4), (X, X_DST)),
    "GraphConv": ((-1, 4), X),
}


@pytest.mark.parametrize("name", CASES)
def test_state_dict_materializes_lazy_sizes(name):
    arguments, x = CASES[name]
    reference, layer = getattr(pyg, name)(*arguments), conv[name](*arguments)
    expected = reference(x, EDGES).detach()
    torch.nn.ModuleList([layer]).load_state_dict(torch.nn.ModuleList([reference]).state_dict())
    assert not any(map(torch.nn.parameter.is_lazy, layer.parameters()))
    assert_values(layer(x, EDGES), expected, 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_first_call_materializes_lazy_sizes(name):
    arguments, x = CASES[name]
    layer, reference = conv[name](*arguments), getattr(pyg, name)(*arguments)
    with torch.inference_mode():
        actual = layer(x, EDGES)
    reference.load_state_dict(layer.state_dict())
    assert actual.std() > 0.1
    assert_values(actual, reference(x, EDGES).detach(), 1e-5)


def test_lazy_model_supports_copying_casting_and_optimizers_before_first_call():
    model = conv.SAGEConv(-1, 4)
    assert "weight: lazy" in repr(model)
    model.reset_parameters()
    model.load_state_dict(model.state_dict())
    model = pickle.loads(pickle.dumps(copy.deepcopy(model))).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model(X, EDGES).sum().backward()
    weight = model.lin_l.weight
    assert (weight.shape, weight.dtype) == ((4, 5), torch.float64)
    expected = (weight - weight.grad).detach()
    optimizer.step()
    assert torch.equal(weight, expected)


def test_materialized_sizes_persist_in_pickles_and_exports():
    model = conv.SAGEConv(-1, 4)
    expected = torch.compile(model, backend="eager")(X, EDGES).detach()
    assert_values(pickle.loads(pickle.dumps(model))(X, EDGES), expected, 1e-6)
    assert_values(OnnxModel(model)(X, EDGES), expected, 1e-5)
    with pytest.raises(ValueError, match=r"`x` of feature shape \[3\]"):
        model(X_DST, EDGES)


def test_unsupported_uses_of_lazy_sizes_raise_errors():
    with pytest.raises(ValueError, match="passed as `nn` has a size of -1"):
        conv.GINConv(mpcompile.load("std.prelude").Linear(-1, 4))
    with pytest.raises(RuntimeError, match="call the model once"):
        torch.compile(conv.GCNConv(-1, 4), fullgraph=True, backend="eager")(X, EDGES)
    with pytest.raises(RuntimeError, match="found no input width"):
        conv.GCNConv(-1, 4).load_state_dict(conv.GCNConv(5, 3).state_dict())
