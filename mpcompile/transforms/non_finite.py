"""Propagates NaN and infinite coordinates through discrete operations, such as a neighbour search, that would drop
them.

Each float output that depends on such an operation is NaN for the affected graph. Any other output raises an error.
"""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mpcompile.ir import InterpreterInputs, Port, Program, Type, Value, make
from mpcompile.ir import build as b
from mpcompile.ir.domain import find_domains, get_lineage
from mpcompile.ir.properties import COMPARISONS, LOGICAL_OPS
from mpcompile.ir.stages import OPTIMIZED
from mpcompile.ir.traversal import topological_sort
from mpcompile.ir.value import Op


def _is_neighbor_search(y: Value) -> bool:
    return y.category == "edges" and y.info.is_neighbor_search


def _evaluate_require_zero(feed: InterpreterInputs, y: Value, count: np.ndarray) -> np.ndarray:
    if count:
        raise ValueError(y.attrs["message"])
    return count


# require_zero(count; message): the scalar `count` if it is 0, else a ValueError.
OPTIMIZED.register_op(Op("require_zero", lambda count, message: Type("int"), _evaluate_require_zero, category="set"))


def _combine_flags(flags: Iterable[Value | None]) -> Value | None:
    """Returns the logical OR of the `flags` that are not None, or None if there are none."""
    present = list(filter(None, flags))
    return functools.reduce(operator.or_, present) if present else None


def _count_true(flag: Value) -> Value:
    """Returns the number of true elements of `flag`, over all its rows and features."""
    count = b.collapse(b.cast(flag, "int"), "sum")
    return b.total(count) if count.domain else count


class _NonFiniteDetector:
    """Builds flags that are true for a graph with a non-finite coordinate, or per call if there is no `batch`."""

    def __init__(self, program: Program) -> None:
        order = program.instructions
        self.batched = {y.row_domain for y in order if y.op == "batch"}
        self.batched |= {y.endpoints[0] for y in find_domains(order) if y.info.reads_batch}
        spatial = [x.value for x in program.inputs if x.geometric_type in ("point", "vector") and x.value in order]
        self.has_non_finite_input = _combine_flags(self.reduce_per_graph(~b.is_finite(x)) for x in spatial)
        self.geometric = set(spatial)
        """The floats that are computed from points or vectors by arithmetic."""
        self.undecided: dict[Value, Value] = {}
        """For each condition: the mask of the elements that depend on a non-finite geometric operand."""
        for y in order:
            if y.dtype == "float" and not self.geometric.isdisjoint(y.args):
                self.geometric.add(y)
            elif y.dtype == "bool" and (undecided := self._build_undecided(y)):
                self.undecided[y] = b.expand_to(undecided, y.shape, y.domain)

    def has_batch(self, domain: Value | None) -> bool:
        """Returns whether the program reads a batch map that assigns the rows of `domain` to graphs."""
        while domain and domain.category == "edges":
            domain = domain.endpoints[1]
        return domain is not None and not self.batched.isdisjoint(get_lineage(domain))

    def reduce_per_graph(self, flag: Value) -> Value:
        """Returns whether any element of `flag` is true, per graph, or per call if its rows have no batch map."""
        count = b.collapse(b.cast(flag, "float"), "sum")
        if self.has_batch(flag.domain):
            return b.reduce(count, b.batch(flag.row_domain)) > 0
        return (count if flag.domain in (None, b.graphs()) else b.total(count)) > 0

    def _find_non_finite(self, operands: Iterable[Value]) -> Value | None:
        """Returns the mask of the elements where one of the geometric `operands` is not finite, or None."""
        return _combine_flags(~b.is_finite(x) for x in operands if x in self.geometric)

    def _build_undecided(self, y: Value) -> Value | None:
        """Returns the mask of the elements where a non-finite operand determines the condition `y`, or None.

        It uses three-valued logic, so `mask and r < cutoff` is decided wherever `mask` is false.
        """
        if y.op in COMPARISONS:
            tests_finiteness = y.args[0] is y.args[1] or any(
                abs(b.get_scalar_constant(x) or 0) == math.inf for x in y.args
            )
            return None if tests_finiteness else self._find_non_finite(y.args)
        flags = [self.undecided.get(x) for x in y.args]
        if y.op not in LOGICAL_OPS or not any(flags):
            return None
        if y.op not in ("and", "or"):
            return flags[0] and (flags[0] if y.op == "not" else y.with_operands(flags[0], *y.args[1:]))
        neutral = [x if y.op == "and" else ~x for x in y.args]
        non_deciding = [x | flag if flag else x for x, flag in zip(neutral, flags, strict=True)]
        return non_deciding[0] & non_deciding[1] & (_combine_flags(flags) or b.const(False))

    def build_flag(self, y: Value, is_output: bool) -> Value | None:
        """Returns the flag that is true if the instruction `y` drops a non-finite coordinate, or None if it cannot."""
        if _is_neighbor_search(y):
            return self.reduce_per_graph(~b.is_finite(y.args[0]))
        if y.op in ("rank", "kth") or (y.op == "cast" and y.args[0].dtype == "float"):
            rows = self._find_non_finite(y.args[:1])
        elif y.op == "fold" and any(x.op in COMPARISONS for x in topological_sort(y.attrs["steps"])):
            operands = y.args[1 + len(y.attrs["steps"]) :]
            rows = _combine_flags(self.reduce_per_graph(~b.is_finite(x)) for x in operands if x in self.geometric)
        elif y.op in ("filter", "where", "cast"):
            rows = self.undecided.get(y.args[0])
        else:
            rows = self.undecided.get(y) if is_output else None
        # With finite inputs, a NaN operand such as 0 / 0 keeps its ordinary semantics.
        return rows and self.has_non_finite_input and self.reduce_per_graph(rows) & self.has_non_finite_input

    def guard_output(self, port: Port, flag: Value) -> Value:
        """Returns the value of `port`, guarded to be NaN where `flag` is true, or to raise an error if not float."""
        y = port.value
        if y.dtype == "float":
            if flag.domain and y.domain is not flag.domain and not self.has_batch(y.domain):
                flag = _count_true(flag) > 0
            factor = b.select(flag, math.nan, 1.0)
            return y * (
                b.gather(factor, b.batch(y.row_domain)) if factor.domain and y.domain is not factor.domain else factor
            )
        message = f"the output `{port.name}` depends on a coordinate that is NaN or infinite"
        zero = make("require_zero", _count_true(flag), message=message)
        if y.dtype == "domain":
            return make("filter", b.spread(b.equal(zero, 0), y))
        return y + zero if y.dtype == "int" else y & b.equal(zero, 0)


def propagate_non_finite(program: Program) -> Program:
    """Returns `program` with a guard on each output that could otherwise hide a non-finite coordinate."""
    order = program.instructions
    if not any(x.geometric_type in ("point", "vector") for x in program.inputs) and not any(
        map(_is_neighbor_search, order)
    ):
        return program
    detector, outputs = _NonFiniteDetector(program), {port.value for port in program.outputs}
    flags = {y: detector.build_flag(y, y in outputs) for y in order}

    def guard_port(port: Port) -> Port:
        flag = _combine_flags(dict.fromkeys(flags[y] for y in topological_sort([port.value])))
        return replace(port, value=detector.guard_output(port, flag)) if flag else port

    return replace(program, outputs=tuple(map(guard_port, program.outputs)))
