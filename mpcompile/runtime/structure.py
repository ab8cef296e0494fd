"""Defines the interface between the runtime and a back end's executable."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch


@dataclass(eq=False)
class GraphStructure:
    """The graph of one call. Kernels do not check it: its tensors are validated, private, contiguous int64."""

    num_nodes: dict[str, int]
    edges: dict[str, torch.Tensor]
    batch: dict[str, torch.Tensor]
    """The batch vector of each node set whose `batch` the program reads."""
    num_graphs: int
    cache: dict[Any, Any] = field(default_factory=dict)
    """The data that back ends derive from the structure alone, such as CSR indices and degrees."""


class Executable(Protocol):
    def __call__(self, structure: GraphStructure, seed: int, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        """Computes `Program.roots`, an edge set as `[2, E]`. No result shares memory with the structure or its cache.

        `tensors` are the inputs that are not edge sets and then the parameters, in the program's order. Their shapes
        are checked, and they are int64, bool, or all of one float type: float32 or float64.
        """


class GpuExecutable(ABC):
    """An `Executable` that can use lower precision inside, and that copies the updated buffers which it saves."""

    @abstractmethod
    def run_under_autocast(
        self, autocast_type: torch.dtype | None, structure: GraphStructure, seed: int, *tensors: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        """Returns the results of a call, in the float type of `tensors`. The caller has switched autocast off."""

    def __call__(self, structure: GraphStructure, seed: int, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.run_under_autocast(None, structure, seed, *tensors)
