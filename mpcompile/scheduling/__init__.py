"""Target-independent fusion of the IR into kernels."""

from mpcompile.scheduling import ops

__all__ = ["ops"]
