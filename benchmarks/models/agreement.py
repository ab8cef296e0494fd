"""Compares the outputs and parameter gradients of two implementations' first training steps."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch


class Snapshot(NamedTuple):
    outputs: list[np.ndarray]
    gradients: dict[str, np.ndarray]


def _copy_to_host(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def take_snapshot(module: torch.nn.Module, outputs: Sequence[torch.Tensor]) -> Snapshot:
    """Returns copies of `outputs` and of the gradients of `module`. A missing gradient counts as zero."""
    gradients = {
        key: _copy_to_host(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
        for key, parameter in module.named_parameters()
    }
    return Snapshot([_copy_to_host(output) for output in outputs], gradients)


def _compute_relative_error(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    norms = np.array([(np.linalg.norm(actual - expected), np.linalg.norm(expected)) for actual, expected in pairs])
    difference, magnitude = np.linalg.norm(norms, axis=0)
    return float(difference / magnitude)


def compute_errors(actual: Snapshot, expected: Snapshot) -> dict[str, float]:
    """Returns relative L2 errors: the largest among the outputs, and that of all gradients as one vector."""
    output_errors = [_compute_relative_error([pair]) for pair in zip(actual.outputs, expected.outputs, strict=True)]
    gradient_pairs = ((actual.gradients[key], gradient) for key, gradient in expected.gradients.items())
    return {"output_error": float(np.max(output_errors)), "gradient_error": _compute_relative_error(gradient_pairs)}
