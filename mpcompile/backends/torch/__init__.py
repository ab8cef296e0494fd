"""The eager back end, which compiles a program to Python that calls PyTorch's own operators."""

from mpcompile.backends.torch.executable import compile_program
from mpcompile.backends.torch.standalone import generate_standalone_source

__all__ = ["compile_program", "generate_standalone_source"]
