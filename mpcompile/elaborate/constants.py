"""Evaluates, at compile time, the IR values that depend only on constants."""

import numpy as np

from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.type_checks import check_constant_size
from mpcompile.ir import InterpreterInputs, Value, cost_model
from mpcompile.ir.interpret import evaluate_values
from mpcompile.ir.traversal import PredicateSet, topological_sort

_RUNTIME_VALUES = PredicateSet(
    lambda value: value.domain is not None or value.op in ("param", "input", "phase", "total", "size")
)


def evaluate_constant(frame: CallFrame, x: Value) -> np.ndarray | None:
    """Returns the array that `x` evaluates to, or None if `x` depends on a run-time value."""
    order = topological_sort([x], _RUNTIME_VALUES)
    frame.consume_budget(len(order) // 4)
    if any(value in _RUNTIME_VALUES for value in order):
        return None
    materialized = [value for value in order if value.op != "broadcast"]
    check_constant_size(size := cost_model.estimate_numel(materialized, 1))
    frame.consume_budget(size // 1000 + cost_model.estimate_flops(materialized, 1) // 20_000)
    return evaluate_values([x], InterpreterInputs({}))[0]
