"""The GPU back end, which generates Triton kernels. Triton is optional: the submodules are imported only with it."""

import functools
import warnings
from importlib.util import find_spec

import torch

from mpcompile.backends import torch as torch_backend
from mpcompile.ir import Program
from mpcompile.runtime.structure import Executable

__all__ = ["compile_program"]


@functools.cache
def _is_triton_available() -> bool:
    """Returns whether Triton is installed and the GPU is NVIDIA's, and warns once if not."""
    if torch.version.hip:
        reason = "mpcompile generates kernels for NVIDIA GPUs only"
    elif not find_spec("triton"):
        reason = "Triton is not installed (pip install triton)"
    else:
        return True
    warnings.warn(f"{reason}, so GPU tensors run on stock PyTorch operators", stacklevel=2)
    return False


def compile_program(program: Program) -> Executable:
    """Returns the executable that runs `program` on the GPU, with eager operators if Triton is unavailable.

    The program's mode and defaults must be specialised.
    """
    if not _is_triton_available():
        # Callers require results that alias no other tensor, as the results of generated kernels do.
        run = torch_backend.compile_program(program)
        return lambda structure, seed, *tensors: [y.clone() for y in run(structure, seed, *tensors)]
    from mpcompile.backends.triton.executable import CudaExecutable

    return CudaExecutable(program)
