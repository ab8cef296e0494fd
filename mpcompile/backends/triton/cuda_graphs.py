"""Supports CUDA graph capture. A replay runs no Python, so it can neither draw a seed nor raise an error."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from mpcompile.backends.common.runtime.arrays import check_table_index
from mpcompile.runtime.index_validation import get_index_bound


def is_capturing(x: Tensor) -> bool:
    """Returns whether `x` is a CUDA tensor and the current stream is capturing a CUDA graph."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


class IndexChecker(threading.local):
    """Checks the indices of table lookups. In a CUDA graph replay, an out-of-range index makes the results NaN."""

    def __init__(self) -> None:
        self.error_flags: list[Tensor] = []

    def check_table_index(self, indices: Tensor, size: int, location: str) -> Tensor:
        """Returns a copy of `indices` that is within `size` rows, or raises an error that names `location`.

        During a capture the copy is clamped and an error flag is recorded instead. Because of the copy, a later write
        to the caller's tensor cannot reach a kernel.
        """
        if size and is_capturing(indices):
            key = indices.clamp(0, size - 1)
            self.error_flags.append((key != indices).any())
            return key
        key = indices.clone()
        return key if get_index_bound(key) <= size else check_table_index(key, size, location)

    def mask_outputs_on_index_error(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns `results`, filled with NaN (-1 if not floats) if an error flag is set. Clears the flags."""
        if not self.error_flags:
            return results
        has_error, self.error_flags = torch.stack(self.error_flags).any(), []
        return [y.masked_fill(has_error, torch.nan if y.is_floating_point() else -1) for y in results]
