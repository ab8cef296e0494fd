"""The reference interpreter, which evaluates one op at a time in float64 NumPy. Every back end is tested against it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpcompile.ir.autodiff import decompose_ops
from mpcompile.ir.interpreter_inputs import DomainValue, InterpreterInputs
from mpcompile.ir.program import Program
from mpcompile.ir.specialize_mode import specialize_mode
from mpcompile.ir.traversal import topological_sort
from mpcompile.ir.value import OPS, Value


def evaluate_values(
    roots: Sequence[Value], feed: InterpreterInputs, overrides: Mapping[Value, Any] | None = None
) -> list[Any]:
    """Returns the result of each of `roots` on `feed`: an array, or a `DomainValue` for a domain.

    `overrides` maps values to arrays that are used instead of evaluating them.
    """
    overrides = overrides or {}
    specialized = specialize_mode([*roots, *overrides], feed.training)
    decomposed = decompose_ops(
        [specialized[x] for x in (*roots, *overrides)], lambda value: OPS[value.op].reference_impl is None
    )
    roots = [decomposed[specialized[root]] for root in roots]
    decomposed_overrides = {decomposed[specialized[value]]: array for value, array in overrides.items()}
    with np.errstate(all="ignore"):
        return compute_values(roots, replace(feed, results={}), decomposed_overrides)


def compute_values(roots: Sequence[Value], feed: InterpreterInputs, overrides: Mapping[Value, Any]) -> list[Any]:
    """Returns the results of `roots`, evaluating the values missing from `feed.results` and caching them there."""
    for value in topological_sort(roots, feed.results):
        if value not in feed.results:
            reference_impl = OPS[value.op].reference_impl
            assert reference_impl is not None
            result = (
                overrides[value]
                if value in overrides
                else reference_impl(feed, value, *map(feed.results.get, value.args))
            )
            feed.results[value] = result if isinstance(result, DomainValue) else np.asarray(result)
    return [feed.results[root] for root in roots]


def interpret_program(program: Program, feed: InterpreterInputs) -> dict[str, np.ndarray]:
    """Returns the outputs of `program` on `feed`, by name. An edge set is returned as a `[2, E]` array."""
    program = program.with_defaults({port.name for port in program.inputs} - set(feed.inputs))
    results = evaluate_values([port.value for port in program.outputs], feed)
    return {
        port.name: result.edges if isinstance(result, DomainValue) else result
        for port, result in zip(program.outputs, results, strict=True)
    }
