"""Copies and validates a caller's indices. The private copy is validated, so later writes cannot affect it.

Valid indices pass a test in NumPy, which is faster than `index_checks`. That module raises the error for invalid ones.
"""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from mpcompile.runtime import index_checks

Index = Any
"""An int64 index: a contiguous NumPy array, whose small operations cost a fifth of torch's, or a device tensor."""
_MAX_HOST_VALIDATED_INDICES = 2**15
"""Copying this many indices to the host takes less time than the launches that would validate them on the device."""
CPU = torch.device("cpu")
is_func_transform_active = torch._C._are_functorch_transforms_active
"""Returns whether the call is inside a `torch.func` transform, whose tensors are wrappers without storage."""


def copy_to_plain_tensor(index: Tensor) -> Tensor:
    """Returns an int64 copy of `index` that can outlive the current inference mode or `torch.func` transform."""
    with torch.inference_mode(False):
        return torch.func.debug_unwrap(torch.empty(index.shape, dtype=torch.int64, device=index.device).copy_(index))


def as_index_array(index: Tensor, name: str, device: torch.device) -> Index:
    """Returns the int64 tensor `index` as an `Index`, which may share the caller's memory.

    `index` must be in memory or a wrapper. Raises a ValueError that names `name` unless it is on `device`.
    """
    if index.device != device:
        raise ValueError(f"`{name}` is on {index.device}, but the other tensors are on {device}")
    if not index.is_cpu:
        if index.numel() > _MAX_HOST_VALIDATED_INDICES:
            return index
        index = index.cpu()
    if type(index) is not Tensor or is_func_transform_active():
        return np.from_dlpack(copy_to_plain_tensor(index))
    return np.asarray(index.numpy(), order="C")


def copy_index(index: Index) -> Index:
    """Returns a private copy of `index`. An array is backed by a `bytearray`, which `has_same_content` needs."""
    if type(index) is np.ndarray:
        return np.ndarray(index.shape, np.int64, bytearray(index.data))
    return copy_to_plain_tensor(index)


def has_same_content(index: Index, copy: Index) -> bool:
    """Returns whether `index` equals `copy`, a result of `copy_index` of the same shape, or both are None.

    Arrays are compared through the copy's `bytearray`, which uses `memcmp`.
    """
    if type(copy) is np.ndarray:
        return bytearray.startswith(cast(bytearray, copy.base), index)
    return copy is None or torch.equal(index, copy)


def index_to_tensor(copy: Index, device: torch.device = CPU) -> Tensor:
    """Returns `copy` as a tensor. An array is moved to `device`, and a tensor is returned unchanged."""
    if type(copy) is not np.ndarray:
        return copy
    if torch.is_inference_mode_enabled() or is_func_transform_active():
        with torch.inference_mode(False):
            return torch.func.debug_unwrap(torch.from_numpy(copy).to(device))
    return torch.from_numpy(copy) if device == CPU else torch.from_numpy(copy).to(device, non_blocking=True)


def get_index_bound(index: Index) -> int:
    """Returns the maximum of `index` plus 1, or 0 if it is empty. A negative entry gives a result above 2**63."""
    if type(index) is np.ndarray:
        unsigned = index.view(np.uint64)
        return unsigned.item(unsigned.argmax()) + 1 if index.size else 0
    low, high = torch.stack(torch.aminmax(index)).tolist() if index.numel() else (0, -1)
    return high + 1 if low >= 0 else 2**64


def infer_row_count(index: Index) -> int:
    """Returns the signed maximum of `index` plus 1, or 0 if it is empty."""
    count = get_index_bound(index)
    return count if count <= 2**63 else int(index.max()) + 1


def check_edges(name: str, index: Index, sender_count: int, receiver_count: int) -> None:
    """Raises an IndexError unless the rows of `index` are in `[0, sender_count)` and `[0, receiver_count)`."""
    if sender_count == receiver_count and get_index_bound(index) <= sender_count:
        return
    if get_index_bound(index[0]) > sender_count or get_index_bound(index[1]) > receiver_count:
        index_checks.check_edge_range(index_to_tensor(index), name, sender_count, receiver_count)


def validate_batch(name: str, batch: Index | None, node_count: int, num_graphs: int) -> Index:
    """Returns `batch` after checking its shape and range, or zeros, which denote a single graph, if it is None."""
    if batch is None:
        index_checks.check_batch(None, name, node_count, num_graphs)
        return np.zeros(node_count, np.int64)
    if batch.shape != (node_count,) or get_index_bound(batch) > num_graphs:
        index_checks.check_batch(index_to_tensor(batch), name, node_count, num_graphs)
    return batch


def check_within_graphs(name: str, index: Index, sender_batch: Index, receiver_batch: Index) -> None:
    """Raises a ValueError if an edge of `index` joins nodes of two graphs."""
    tensors = [x for x in (index, sender_batch, receiver_batch) if type(x) is not np.ndarray]
    if tensors or sender_batch.take(index[0]).tobytes() != receiver_batch.take(index[1]).tobytes():
        device = tensors[0].device if tensors else CPU
        index, sender_batch, receiver_batch = (
            index_to_tensor(x, device) for x in (index, sender_batch, receiver_batch)
        )
        index_checks.check_within_graphs(index, name, sender_batch, receiver_batch)
