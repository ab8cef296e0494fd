"""Graph classification on MUTAG, and regression on ESOL and QM9."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.data import Data

import mpcompile
from benchmarks.accuracy import baselines
from benchmarks.accuracy.task import MODELS, Task, read_tensors, run_optimizer_step, train_with_model_selection

FOLDS = 10
U0_ATOM, DIPOLE = 12, 0
"""Columns of QM9's `y`."""

ENERGY_ONLY = """
model Energy(hidden, layers, basis) {
  input z: node int
  input pos: node point[3]
  param net = SchNet(hidden, layers, basis)
  let energy, forces = net(z, pos)
  output energy
}
"""
"""Wraps SchNet to output only the energy, because QM9 has no force labels."""


def _concatenate_ranges(starts: Tensor, sizes: Tensor) -> Tensor:
    """Returns the concatenation of `arange(start, start + size)` for each pair of `starts` and `sizes`."""
    return (starts - (sizes.cumsum(0) - sizes)).repeat_interleave(sizes) + torch.arange(int(sizes.sum()))


class Molecules:
    """A data set of molecules, stored as one disjoint union with its edges sorted by source node."""

    def __init__(self, file: Path) -> None:
        self.arrays = read_tensors(file)
        self.y, self.ptr = self.arrays["y"], self.arrays["ptr"]
        self.edge_ptr = torch.searchsorted(self.arrays["edge_index"][0], self.ptr)

    def make_batch(self, graphs: Tensor) -> Data:
        """Returns the disjoint union of the molecules whose indices are `graphs`."""
        atoms, bonds = self.ptr.diff()[graphs], self.edge_ptr.diff()[graphs]
        nodes, edges = _concatenate_ranges(self.ptr[graphs], atoms), _concatenate_ranges(self.edge_ptr[graphs], bonds)
        node_offsets = (atoms.cumsum(0) - atoms - self.ptr[graphs]).repeat_interleave(bonds)
        return Data(
            edge_index=self.arrays["edge_index"][:, edges] + node_offsets,
            edge_attr=self.arrays["edge_attr"][edges],
            batch=torch.arange(len(graphs)).repeat_interleave(atoms),
            **{key: self.arrays[key][nodes] for key in ("x", "z", "pos") if key in self.arrays},
        )

    def predict(self, model: nn.Module, graphs: Tensor) -> Tensor:
        return torch.cat([model(self.make_batch(part)) for part in graphs.split(256)])

    def shuffle_indices(self, seed: int) -> Tensor:
        """Returns a permutation of the molecule indices that depends only on `seed`."""
        return torch.randperm(len(self.y), generator=torch.Generator().manual_seed(seed))


def _schedule_batches(graphs: Tensor, epochs: int, batch_size: int, seed: int) -> list[tuple[Tensor, ...]]:
    """Returns the indices from `graphs` in each batch of each epoch. They are the same for every implementation."""
    generator = torch.Generator().manual_seed(seed)
    return [
        graphs[torch.randperm(len(graphs), generator=generator)].tensor_split(len(graphs) // batch_size)
        for _ in range(epochs)
    ]


def _run_epochs(
    model: nn.Module, data: Molecules, y: Tensor, loss: nn.Module, epochs: list, lr: float
) -> Iterator[None]:
    """Trains `model` with Adam and a one-cycle learning rate schedule, and yields after each of `epochs`."""
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, sum(map(len, epochs)))
    for batches in epochs:
        for graphs in batches:
            run_optimizer_step(optimizer, loss(data.predict(model, graphs).squeeze(-1), y[graphs]))
            schedule.step()
        yield


def train_classifier(model: nn.Module, file: Path, seed: int) -> float:
    """Trains `model` and returns its held-out accuracy in percent after the last epoch.

    `seed` also selects the fold of a stratified cross-validation.
    """
    data = Molecules(file)
    order = data.shuffle_indices(0)
    order = order[data.y[order].argsort(stable=True)]
    held_out = torch.arange(len(order)) % FOLDS == seed % FOLDS
    for _ in _run_epochs(
        model, data, data.y, nn.CrossEntropyLoss(), _schedule_batches(order[~held_out], 50, 32, seed), 0.01
    ):
        pass
    is_correct = data.predict(model.eval(), order[held_out]).argmax(1) == data.y[order[held_out]]
    return 100 * is_correct.sum().item() / len(is_correct)


def train_regressor(model: nn.Module, file: Path, seed: int, *, column: int, p: int, epochs: int, lr: float) -> float:
    """Trains `model` on the target `column` and returns its test error: the MAE if `p` is 1, the RMSE if it is 2.

    `seed` determines the 80/10/10 split.
    """
    data = Molecules(file)
    order, y = data.shuffle_indices(seed), data.y[:, column]
    train, validation, test = order.tensor_split([len(order) * 8 // 10, len(order) * 9 // 10])
    if column == U0_ATOM:
        y = y - _fit_composition_baseline(data, y, train)
    scale = y[train].std()
    y = (y - y[train].mean()) / scale

    def compute_error(graphs: Tensor) -> float:
        return float(scale * (data.predict(model, graphs).squeeze(-1) - y[graphs]).abs().pow(p).mean() ** (1 / p))

    loss = nn.L1Loss() if p == 1 else nn.MSELoss()
    train_with_model_selection(
        model,
        _run_epochs(model, data, y, loss, _schedule_batches(train, epochs, 32, seed), lr),
        lambda: compute_error(validation),
    )
    with torch.no_grad():
        return compute_error(test)


def _fit_composition_baseline(data: Molecules, y: Tensor, train: Tensor) -> Tensor:
    """Returns predictions of `y` from each molecule's element counts, by a least-squares fit on the `train` split."""
    elements = F.one_hot(data.arrays["z"].unique(return_inverse=True)[1]).double()
    counts = torch.segment_reduce(elements, "sum", offsets=data.ptr)
    return (counts @ torch.linalg.lstsq(counts[train], y[train].double()).solution).float()


def _build_schnet() -> nn.Module:
    text = (MODELS / "schnet.mp").read_text(encoding="utf-8")
    return mpcompile.loads(text + ENERGY_ONLY).Energy(hidden=32, layers=3, basis=25)


GIN = Task(
    "GIN on MUTAG",
    "accuracy, %",
    "mutag.npz",
    3 * FOLDS,
    train_classifier,
    {"mpcompile": lambda: mpcompile.load(MODELS / "gin.mp").GIN(7, 2), "pyg": lambda: baselines.GIN(7, 2)},
    digits=1,
)

DIRECTED_MPNN = Task(
    "Directed MPNN on ESOL",
    "RMSE, log mol/L",
    "esol.npz",
    3,
    partial(train_regressor, column=0, p=2, epochs=30, lr=3e-3),
    {"mpcompile": lambda: mpcompile.load(MODELS / "dmpnn.mp").DirectedMPNN(17, 4, hidden=128)},
)

GRAPH_GPS = Task(
    "GraphGPS on ESOL",
    "RMSE, log mol/L",
    "esol.npz",
    3,
    partial(train_regressor, column=0, p=2, epochs=20, lr=3e-3),
    {
        "mpcompile": lambda: mpcompile.load(MODELS / "graphgps.mp").GraphGPS(17, 4, hidden=32),
        "pyg": lambda: baselines.GraphGPS(17, 4, hidden=32),
    },
)

MPNN = Task(
    "MPNN on QM9 (20,000 of its 130,000 molecules)",
    "dipole MAE, D",
    "qm9_subset.npz",
    3,
    partial(train_regressor, column=DIPOLE, p=1, epochs=2, lr=5e-3),
    {
        "mpcompile": lambda: mpcompile.load(MODELS / "mpnn.mp").MPNN(11, 4, d=16),
        "pyg": lambda: baselines.MPNN(11, 4, d=16),
    },
)

SCHNET = Task(
    "SchNet on QM9 (20,000 of its 130,000 molecules)",
    "atomisation energy MAE, eV",
    "qm9_subset.npz",
    3,
    partial(train_regressor, column=U0_ATOM, p=1, epochs=2, lr=5e-3),
    {"mpcompile": _build_schnet, "pyg": lambda: baselines.SchNet(hidden=32, layers=3, basis=25)},
)
