"""Checks that a tensor's storage holds its elements, since a kernel reads raw memory.

FSDP frees the storage of a tensor that keeps its shape, autograd passes zeros that have no storage, a view can be
negated lazily, and a subclass may only wrap other tensors.
"""

import torch
from torch import Tensor


def get_required_storage_bytes(x: Tensor) -> int | torch.SymInt:
    """Returns the minimum size in bytes of the storage of the non-empty tensor `x`."""
    last_offset = sum([(n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)])
    return (x.storage_offset() + last_offset + 1) * x.itemsize


def is_in_memory(x: Tensor) -> bool:
    """Returns whether the storage of `x` holds every element, with no pending negation."""
    try:
        storage = x.untyped_storage()
        required_bytes = x.nbytes if x.is_contiguous() and not x.storage_offset() else get_required_storage_bytes(x)
        return ((required_bytes <= storage.nbytes() and storage.data_ptr() != 0) or not x.numel()) and not x.is_neg()
    except RuntimeError:
        return False


def is_wrapper(x: Tensor) -> bool:
    """Returns whether only PyTorch's operators can read `x`, as with a `DTensor`, a fake tensor or one in `vmap`."""
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ or not torch._C._has_storage(x)


def materialize_tensor(x: Tensor, name: str) -> Tensor:
    """Returns a tensor equal to `x` that is in memory, or `x` itself if it is a wrapper.

    Raises a ValueError that names `name` if the storage of `x` is too small.
    """
    if is_wrapper(x) or is_in_memory(x):
        return x
    if x.numel() and (storage_bytes := x.untyped_storage().nbytes()) < get_required_storage_bytes(x):
        raise ValueError(
            f"`{name}` needs {get_required_storage_bytes(x)} bytes, but its storage was resized to {storage_bytes}"
        )
    return x.clone()


def materialize_for_kernels(x: Tensor, name: str) -> Tensor:
    """Returns `x` as a dense tensor in memory, or raises a TypeError if it is a wrapper.

    This is for tensors from autograd, which arrive too late for a fallback to the eager back end.
    """
    if is_in_memory(x):
        return x
    if is_wrapper(x := x.to_dense()):
        raise TypeError(
            f"kernels cannot read the batched or wrapped tensor that came as `{name}`; use `torch.func`, or load the "
            'spec with backend="torch"'
        )
    return materialize_tensor(x, name)
