"""Defines the built-in functions of the language. Importing a submodule registers its functions in `BUILTINS`."""

from mpcompile.elaborate.builtins import edge_transfer, elementwise, reductions, static, statistics, structure, tensor
from mpcompile.elaborate.builtins.registry import BUILTINS

__all__ = ["BUILTINS", "edge_transfer", "elementwise", "reductions", "static", "statistics", "structure", "tensor"]
