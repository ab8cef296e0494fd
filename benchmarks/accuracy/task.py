"""Defines the accuracy task record and the training utilities that all tasks share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

MODELS = Path(__file__).parents[2] / "specs" / "models"

Build = Callable[[], nn.Module]


@dataclass(frozen=True)
class Task:
    title: str
    metric: str
    file: str
    seeds: int
    train: Callable[[nn.Module, Path, int], float]
    """`train(model, file, seed)` trains any of the implementations and returns its test metric."""
    implementations: Mapping[str, Build]
    digits: int = 3

    def train_and_evaluate(self, implementation: str, data_directory: Path, seed: int) -> float:
        torch.manual_seed(seed)
        return self.train(self.implementations[implementation](), data_directory / self.file, seed)


def read_tensors(file: Path) -> dict[str, Tensor]:
    """Returns the numeric and boolean arrays of the .npz `file` as tensors."""
    with np.load(file) as arrays:
        return {key: torch.from_numpy(x) for key, x in arrays.items() if x.dtype.kind in "fib"}


def run_optimizer_step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train_with_model_selection(model: nn.Module, rounds: Iterable[Any], validate: Callable[[], Any]) -> None:
    """Trains `model` by exhausting `rounds`, and restores the state in which `validate()` was lowest.

    Validation runs after each round. The model is left in evaluation mode.
    """
    best = None
    model.train()
    for _ in rounds:
        model.eval()
        with torch.no_grad():
            error = validate()
        if best is None or error < best[0]:
            best = error, {key: x.clone() for key, x in model.state_dict().items()}
        model.train()
    assert best
    model.load_state_dict(best[1])
    model.eval()
