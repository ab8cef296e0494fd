"""Node classification on Cora's public split, with the hyperparameters of the GCN and GAT papers."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.nn import GATConv, GCNConv

import mpcompile
from benchmarks.accuracy.task import MODELS, Task, read_tensors, run_optimizer_step, train_with_model_selection

FEATURES, CLASSES = 1433, 7
VALIDATION_INTERVAL = 5


class TwoLayers(nn.Module):
    def __init__(self, conv1: nn.Module, act: nn.Module, conv2: nn.Module, p: float) -> None:
        super().__init__()
        self.conv1, self.act, self.conv2, self.dropout = conv1, act, conv2, nn.Dropout(p)
        self.nonzero_indices: tuple[Tensor, ...] = ()

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        """Returns the logits. `x` must be the same in every call.

        `x` is 99% zeros, so dropout is applied only to its non-zero entries, whose indices are cached.
        """
        self.nonzero_indices = self.nonzero_indices or x.nonzero(as_tuple=True)
        h = self.act(self.conv1(x.index_put(self.nonzero_indices, self.dropout(x[self.nonzero_indices])), edge_index))
        return self.conv2(self.dropout(h), edge_index)


def read_cora(file: Path) -> dict[str, Tensor]:
    """Returns the tensors in `file`, with the rows of `x` normalised to sum to 1."""
    cora = read_tensors(file)
    return cora | {"x": F.normalize(cora["x"], p=1)}


def train_node_classifier(model: nn.Module, file: Path, seed: int, *, lr: float, epochs: int) -> float:
    """Trains `model` on Cora and returns its test accuracy in percent, at the lowest validation loss."""
    cora = read_cora(file)
    optimizer = torch.optim.Adam(model.parameters(), lr, weight_decay=5e-4)

    def predict(split: str) -> tuple[Tensor, Tensor]:
        mask = cora[f"{split}_mask"]
        return model(cora["x"], cora["edge_index"])[mask], cora["y"][mask]

    def run_epochs() -> Iterator[None]:
        for _ in range(epochs // VALIDATION_INTERVAL):
            for _ in range(VALIDATION_INTERVAL):
                run_optimizer_step(optimizer, F.cross_entropy(*predict("train")))
            yield

    train_with_model_selection(model, run_epochs(), lambda: F.cross_entropy(*predict("val")))
    logits, y = predict("test")
    return 100 * (logits.argmax(1) == y).sum().item() / len(y)


GCN = Task(
    "GCN on Cora (paper: 81.5)",
    "accuracy, %",
    "cora.npz",
    10,
    partial(train_node_classifier, lr=0.01, epochs=200),
    {
        "mpcompile": lambda: mpcompile.load(MODELS / "gcn.mp").GCN(FEATURES, CLASSES),
        "pyg": lambda: TwoLayers(GCNConv(FEATURES, 16), nn.ReLU(), GCNConv(16, CLASSES), 0.5),
    },
    digits=1,
)

GAT = Task(
    "GAT on Cora (paper: 83.0)",
    "accuracy, %",
    "cora.npz",
    10,
    partial(train_node_classifier, lr=0.005, epochs=200),
    {
        "mpcompile": lambda: mpcompile.load(MODELS / "gat.mp").GAT(FEATURES, CLASSES),
        "pyg": lambda: TwoLayers(
            GATConv(FEATURES, 8, 8, dropout=0.6), nn.ELU(), GATConv(64, CLASSES, dropout=0.6), 0.6
        ),
    },
    digits=1,
)
