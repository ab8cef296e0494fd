"""Allocates the results of kernels from a pool of reusable buffers.

The first write to a new page can cost more than the kernel that fills it, so released buffers are kept for reuse, up to
a limit. They are allocated by NumPy, which requests huge pages.
"""

import contextlib
import weakref
from collections import defaultdict

import numpy as np
import torch

from mpcompile.backends.llvm import heuristics
from mpcompile.backends.llvm.kernel_context import CACHE_LINE, round_up
from mpcompile.runtime.index_validation import CPU

_NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64, torch.bool: np.bool_}

# Each update of these tables is one atomic operation, so neither threads nor the garbage collector need a lock.
_free_lists: defaultdict[int, list[np.ndarray]] = defaultdict(list)
_allocated: dict[int, tuple[weakref.ref[np.ndarray], np.ndarray]] = {}


def clear_free_lists() -> None:
    """Frees every pooled buffer that is not in use."""
    _free_lists.clear()


def _count_free_bytes() -> int:
    return sum([size * len(buffers) for size, buffers in list(_free_lists.items())])


def _evict_buffers(excess_bytes: int) -> None:
    """Frees at least `excess_bytes` of unused buffers, starting with the oldest size classes."""
    for size, buffers in list(_free_lists.items()):
        with contextlib.suppress(IndexError):
            while excess_bytes > 0:
                excess_bytes -= buffers.pop().size
        if not buffers:
            _free_lists.pop(size, None)


def _release_buffer(reference: weakref.ref[np.ndarray]) -> None:
    """Returns the buffer of the collected array `reference` to its free list, and evicts any excess."""
    buffer = _allocated.pop(id(reference))[1]
    _free_lists[buffer.size].append(buffer)
    if (free_bytes := _count_free_bytes()) > heuristics.MAX_FREE_POOL_BYTES:
        _evict_buffers(
            free_bytes - max(heuristics.MAX_FREE_POOL_BYTES, sum([x.size for _, x in list(_allocated.values())]))
        )


def _acquire_buffer(byte_count: int) -> np.ndarray:
    """Returns a buffer of `byte_count` bytes, aligned to a cache line, from its free list or newly allocated."""
    try:
        return _free_lists[byte_count].pop()
    except IndexError:
        _evict_buffers(min(byte_count, _count_free_bytes() - heuristics.MAX_FREE_POOL_BYTES))
        raw = np.empty(byte_count + CACHE_LINE, np.uint8)
        return raw[-raw.ctypes.data % CACHE_LINE :][:byte_count]


def allocate_tensor(shape: tuple[int, ...], size: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns an uninitialised tensor of `shape`, which has `size` elements. Large tensors use pooled buffers."""
    size *= dtype.itemsize
    if size < heuristics.MIN_POOLED_BYTES:
        return torch.empty(*shape or [()], dtype=dtype, device=CPU)
    # Sizes are rounded up by at most an eighth, so that batches of similar sizes share buffers.
    buffer = _acquire_buffer(round_up(size, 1 << size.bit_length() - 4))
    array: np.ndarray = np.ndarray(shape, _NUMPY_TYPES[dtype], buffer.data)
    reference = weakref.ref(array, _release_buffer)
    _allocated[id(reference)] = reference, buffer
    return torch.from_numpy(array)
