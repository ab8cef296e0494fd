"""One network, implemented as a spec and in plain PyTorch and PyG, with equal `state_dict` keys."""

from functools import cache

import torch
import torch_geometric.nn as pyg
from torch import nn

import mpcompile

SPEC = """
from std.conv import GATConv
from std.nn import Dropout, Sequential

model Network(classes, scale = 1.0) {
  input x: node[4]
  param conv = GATConv(4, 3, heads = 2)
  update h = conv(x)
  for i in range(2) {
    param norms = BatchNorm(6)
    update h = tanh(norms(h))
  }
  param head = Sequential([Linear(6, 6), relu, Dropout(0.0), Linear(6, classes)])
  output y = scale * head(h)
}
"""
_generator = torch.Generator().manual_seed(0)
X, EDGE_INDEX = torch.randn(12, 4, generator=_generator), torch.randint(12, (2, 40), generator=_generator)


class Network(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.classes, self.scale, self.conv = classes, 1.0, pyg.GATConv(4, 3, heads=2)
        self.norms = nn.ModuleList([nn.BatchNorm1d(6), nn.BatchNorm1d(6)])
        self.head = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Dropout(0.0), nn.Linear(6, classes))

    def forward(self, x, edge_index):
        h = self.conv(x, edge_index)
        for norm in self.norms:
            h = norm(h).tanh()
        return self.scale * self.head(h)


@cache
def _load_spec(backend):
    return mpcompile.loads(SPEC, backend=backend)


def build_model_and_reference(backend="torch"):
    """Returns the compiled model on `backend` and the PyTorch reference, with equal weights."""
    model, reference = _load_spec(backend).Network(2), Network(2)
    model.load_state_dict(reference.state_dict())
    return model, reference
