"""Temporary changes to PyTorch's CUDA settings."""

import contextlib

import torch


@contextlib.contextmanager
def allow_tf32(allowed):
    """Sets `torch.backends.cuda.matmul.allow_tf32` to `allowed` within the context."""
    previous, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = previous
