"""The target-independent driver that runs and differentiates a program on generated kernels."""

from mpcompile.backends.fused.autograd import compile_for_target, compile_scan_body, list_leaves
from mpcompile.backends.fused.target import PlanVariant, Target

__all__ = ["PlanVariant", "Target", "compile_for_target", "compile_scan_body", "list_leaves"]
