"""Finds the operations of a recurrence whose rounding can decide a comparison with a state.

Over the reals `tanh(x) == tanh(best)` implies `x == best`; in floats it does not. The prover therefore applies an
uninterpreted non-decreasing function to the result of each such operation.
"""

from collections.abc import Sequence

from mpcompile.ir import Value
from mpcompile.ir.properties import COMPARISONS
from mpcompile.ir.traversal import find_dependents, topological_sort

_EXACT_OPS = ("slot", "const", "select", "where", "maximum", "minimum", "abs", "neg", "relu", "detach", "cast", "floor")


def _get_float_arguments(y: Value) -> list[Value]:
    return [x for x in y.args if x.dtype == "float"]


def find_rounded_operations(steps: Sequence[Value]) -> set[Value]:
    """Returns the inexact operations of `steps` that a comparison with a state reads, directly or through a state.

    Operations that accumulate into a state are left out: they are reordered like any sum, within rounding.
    """
    order = topological_sort(steps)
    next_values = {y: steps[y.attrs["number"]] for y in order if y.op == "slot" and y.attrs["number"] < len(steps)}
    stateful = find_dependents(order, next_values)
    accumulating = {
        y
        for y in topological_sort(steps, get_operands=_get_float_arguments)
        if y in stateful and y.op not in _EXACT_OPS
    }
    compared = topological_sort(
        [y for y in order if y.op in COMPARISONS and y in stateful],
        accumulating,
        lambda y: [next_values[y]] if y in next_values else _get_float_arguments(y),
    )
    return {y for y in compared if y.dtype == "float" and y.op not in _EXACT_OPS and y not in accumulating}
