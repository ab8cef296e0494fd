"""The CPU back end, which generates vectorised kernels as LLVM assembly."""

from mpcompile.backends.llvm.target import compile_program

__all__ = ["compile_program"]
