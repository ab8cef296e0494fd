"""Rewrites of the IR."""

from mpcompile.transforms.pipeline import optimize_backward, optimize_program

__all__ = ["optimize_backward", "optimize_program"]
