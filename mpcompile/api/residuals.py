"""Packs the tensors that a forward pass saves for its backward pass into one byte buffer.

Their number, shapes and types depend on the plan that the graph's size selects, whereas an operator must return a fixed
number of results.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from mpcompile.runtime.storage import get_required_storage_bytes

ALIGNMENT_BYTES = 64


@dataclass(eq=False)
class _SavedTensor:
    """The handle that autograd holds instead of a saved tensor."""

    tensor: Tensor | None
    """None between the forward and the backward pass."""


@dataclass(frozen=True)
class _Location:
    """The strided view of an input or of the residual buffer that reconstructs a saved tensor."""

    source_index: int
    """The index of the operator's input that holds the tensor, or -1 for the buffer."""
    element_offset: int
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


def _is_view_of(x: Tensor, source: Tensor) -> bool:
    """Returns whether all elements of `x` lie within the contiguous tensor `source`."""
    return (
        x.dtype is source.dtype
        and x.storage_offset() >= source.storage_offset()
        and get_required_storage_bytes(x) <= get_required_storage_bytes(source)
    )


def _get_storage_key(x: Tensor) -> tuple[int, int]:
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


class Residuals:
    """Moves saved tensors out of an autograd graph, and supplies them again while its backward pass runs."""

    def __init__(self) -> None:
        self._saved: list[_SavedTensor] = []
        self._locations: dict[_SavedTensor, _Location] = {}

    def record_saved_tensors(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Returns the context manager for the forward pass, which records each tensor that autograd saves."""

        def pack_tensor(x: Tensor) -> _SavedTensor:
            self._saved.append(saved := _SavedTensor(x.detach()))
            return saved

        return torch.autograd.graph.saved_tensors_hooks(pack_tensor, lambda saved: saved.tensor)

    def extract_buffer(self, inputs: Sequence[Tensor], device: torch.device) -> Tensor:
        """Releases the saved tensors, and returns a byte buffer with a copy of each of their storages.

        A view of one of the contiguous `inputs` is not copied.
        """
        input_indices: dict[tuple[int, int], list[int]] = {}
        for index, source in enumerate(inputs):
            input_indices.setdefault(_get_storage_key(source), []).append(index)
        byte_offsets: dict[tuple[int, int], int] = {}
        chunks, byte_count = [], 0
        padding = torch.zeros(ALIGNMENT_BYTES, dtype=torch.uint8, device=device)
        while self._saved:
            saved = self._saved.pop()
            x = saved.tensor
            assert x is not None
            if x.device != device or not x.numel():
                saved.tensor = x.clone()  # A host scalar or an empty tensor stays in the graph.
                continue
            key = _get_storage_key(x)
            index = next((i for i in input_indices.get(key, ()) if _is_view_of(x, inputs[i])), -1)
            if index < 0 and key not in byte_offsets:
                byte_offsets[key] = byte_count
                chunks += [padding.new_empty(0).set_(x.untyped_storage()), padding[: -key[1] % ALIGNMENT_BYTES]]
                byte_count += len(chunks[-2]) + len(chunks[-1])
            start = byte_offsets[key] // x.itemsize if index < 0 else -inputs[index].storage_offset()
            self._locations[saved] = _Location(index, int(start + x.storage_offset()), x.shape, x.stride(), x.dtype)
            saved.tensor = None
        return torch.cat([padding[:0], *chunks])

    @contextmanager
    def restore_saved_tensors(self, inputs: Sequence[Tensor], buffer: Tensor) -> Iterator[None]:
        """Provides the saved tensors as views of `inputs` and `buffer` while the backward pass runs in this context.

        `inputs` must be contiguous and equal to those passed to `extract_buffer`.
        """
        try:
            for saved, location in self._locations.items():
                source = buffer.view(location.dtype) if location.source_index < 0 else inputs[location.source_index]
                offset = source.storage_offset() + location.element_offset
                saved.tensor = source.detach().as_strided(location.shape, location.stride, offset)
            yield
        finally:
            for saved in self._locations:
                saved.tensor = None
