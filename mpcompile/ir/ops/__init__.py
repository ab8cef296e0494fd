"""The ops of the core stage. Importing this package registers them."""

from mpcompile.ir.ops import control_flow, inputs, pointwise, segment, structure, tensor

__all__ = ["control_flow", "inputs", "pointwise", "segment", "structure", "tensor"]
