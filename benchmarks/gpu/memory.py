"""Measures device memory use."""

from collections.abc import Callable

import torch


def measure_peak_memory(step: Callable[[], object]) -> int:
    """Returns the peak number of bytes that `step` allocates. A CUDA graph's replay allocates none."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before
