"""Decomposes the body of a fold into small scalar recurrences.

Each element of the state that is read, with the elements that it depends on, forms one `Recurrence`. Variables are
numbered in order of appearance, so the features of a wide fold, and equal folds anywhere, share one proof.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Literal

import numpy as np

from mpcompile.analysis.arrays import Contraction, apply_layout_op, map_elements
from mpcompile.analysis.intervals import may_be_infinite
from mpcompile.ir import InterpreterInputs, Value, cost_model, make
from mpcompile.ir import build as b
from mpcompile.ir.interpret import evaluate_values
from mpcompile.ir.ops.control_flow import make_block_arguments
from mpcompile.ir.ops.reducers import COMBINER_OPS
from mpcompile.ir.properties import is_constant_per_segment
from mpcompile.ir.traversal import PredicateSet, find_dependents, substitute_values, topological_sort

MAX_OPERATIONS = 40_000
MAX_STATES = 12
_MAX_UNROLLED_WIDTH = 8
"""A contraction or reduction that reads no state is unrolled only if its operands have at most this many elements."""


class FoldTooLargeError(Exception):
    """Raised when a fold's body exceeds the size limits of the prover."""


@dataclass(frozen=True)
class Variable:
    role: Literal["state", "element", "shared"]
    """A shared variable has the same value for all elements of a segment."""
    dtype: str
    initial_value: float | None = None
    """The initial value of a state, if it is a known constant."""
    may_be_infinite: bool = False
    """Whether the variable, or the unknown initial value of a state, may be infinite."""


@dataclass(frozen=True)
class Recurrence:
    variables: tuple[Variable, ...]
    """Block argument `i` of a step refers to variable `i`. The states come first."""
    steps: tuple[Value, ...]


ElementRef = tuple[Value, int]
"""A value of the fold's body, and the flat index of one of its elements."""


def _make_scalar_argument(number: int, dtype: str) -> Value:
    """Returns the scalar block argument that represents variable `number`."""
    return make("slot", number=number, dtype=dtype, shape=())


def _reduce_symbolically(reduction_type: str, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Returns the reduction over `axes` of `x`, an array of scalar IR values, keeping the reduced axes."""
    step = np.frompyfunc(lambda u, v: b.pointwise(COMBINER_OPS[reduction_type], u, v), 2, 1)
    return reduce(lambda y, axis: step.reduce(y, axis, keepdims=True), axes, x)


def _contract_symbolically(y: Value, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Returns the contraction `y` of `u` and `v`, which are arrays of scalar IR values."""
    contraction = Contraction(y)
    terms = map_elements(Value.__mul__, contraction.align_operand(0, u), contraction.align_operand(1, v))
    return _reduce_symbolically("sum", terms, contraction.summed_axes).reshape(y.shape)


def _preserves_alignment(y: Value) -> bool:
    """Returns whether each element of `y` depends only on the operand elements that broadcasting pairs with it."""
    if y.op == "reshape":
        return np.trim_zeros([n - 1 for n in y.shape], "f") == np.trim_zeros([n - 1 for n in y.args[0].shape], "f")
    return y.op_category == "element" or y.op in ("spread", "broadcast")


def _count_scalar_operations(y: Value) -> int:
    return cost_model.count_row_terms(y) * {"contract": 2, "collapse": 1}.get(y.op, y.op_category == "element")


def _is_runtime_value(y: Value) -> bool:
    """Returns whether `y` has rows, depends on the mode or is a non-constant leaf, and so cannot be constant-folded."""
    return y.domain is not None or y.op == "phase" or (y.op != "const" and y.op_category not in ("element", "row"))


def _is_small_constant(x: Value) -> bool:
    """Returns whether `x` is computed from constants alone and is cheap to evaluate."""
    order = topological_sort([x], PredicateSet(_is_runtime_value))
    return not any(map(_is_runtime_value, order)) and cost_model.estimate_flops(order, 1) <= 2**25


class FoldBody:
    """The step expressions of a fold, with the analyses that split them into scalar recurrences."""

    def __init__(self, fold: Value, gradient_variables: Container[Value] = ()) -> None:
        """`gradient_variables` are the values that a gradient perturbs row by row, even if segment-constant."""
        self.fold, self.gradient_variables = fold, gradient_variables
        self.steps: tuple[Value, ...] = fold.attrs["steps"]
        self.arguments = dict(zip(make_block_arguments(fold.args[1:]), fold.args[1:], strict=True))
        self.states = list(self.arguments)[: len(self.steps)]
        self.values = topological_sort([*self.steps, *self.arguments])
        self.stateful = find_dependents(self.values, set(self.states))
        self.element_refs: list[ElementRef] = []

    def _is_variable(self, y: Value) -> bool:
        """Returns whether `y` becomes free variables: it is a block argument, or a wide reduction of no state."""
        is_wide = y.op in ("contract", "collapse") and max(x.row_numel for x in y.args) > _MAX_UNROLLED_WIDTH
        return y.op == "slot" or (is_wide and y not in self.stateful)

    @cached_property
    def _order(self) -> list[Value]:
        return [y for y in topological_sort(self.steps, PredicateSet(self._is_variable)) if y.dtype != "domain"]

    @cached_property
    def is_pointwise(self) -> bool:
        """Whether the body is elementwise, so that one scalar can represent all elements of each value."""
        return all(self._is_variable(y) or y.op == "const" or _preserves_alignment(y) for y in self._order)

    def _allocate_variables(self, y: Value) -> np.ndarray:
        """Returns an array of new scalar variables for the elements of `y`, and records them in `element_refs`."""
        shape = () if self.is_pointwise else y.shape
        first = len(self.element_refs)
        self.element_refs += [(y, i) for i in range(math.prod(shape))]
        return map_elements(
            lambda i: _make_scalar_argument(int(i), y.dtype), np.arange(first, len(self.element_refs)).reshape(shape)
        )

    def _scalarize_operation(self, y: Value, *args: np.ndarray) -> np.ndarray:
        """Returns an array with a scalar expression for each element of `y`, given such arrays `args` of operands."""
        if y.op == "const":
            numbers = np.unique(b.get_const_array(y)).squeeze() if self.is_pointwise else b.get_const_array(y)
            if self.is_pointwise and numbers.ndim:
                return self._allocate_variables(y)
            return map_elements(lambda x: b.const(x, y.dtype), numbers)
        if y.op_category == "element":
            return map_elements(lambda *xs: make(y.op, *xs, **y.attrs), *args)
        if self.is_pointwise or y.op == "spread":
            return args[0]
        if y.op == "collapse":
            return _reduce_symbolically(y.attrs["kind"], args[0], y.attrs["axes"])
        return _contract_symbolically(y, *args) if y.op == "contract" else apply_layout_op(y, *args)

    @cached_property
    def _scalar_steps(self) -> dict[Value, Value]:
        """The expression for the next value of each scalar state variable."""
        cost = sum(_count_scalar_operations(y) for y in self._order if not self._is_variable(y))
        if (not self.is_pointwise and cost > MAX_OPERATIONS) or any(y.row_numel == 0 for y in self._order):
            raise FoldTooLargeError
        arrays = {state: self._allocate_variables(state) for state in self.states}
        for y in self._order:
            if y not in arrays:
                inputs = [] if self._is_variable(y) else [arrays[x] for x in y.args if x.dtype != "domain"]
                arrays[y] = (
                    self._allocate_variables(y) if self._is_variable(y) else self._scalarize_operation(y, *inputs)
                )
        pairs = zip(self.states, self.steps, strict=True)
        return {x: y for state, step in pairs for x, y in zip(arrays[state].flat, arrays[step].flat, strict=True)}

    @cached_property
    def constants(self) -> dict[Value, np.ndarray]:
        """The value of a row, for each block argument whose operand is computed from constants alone."""
        inner = {slot: x.args[0] if x.op == "spread" else x for slot, x in self.arguments.items()}
        constant_arguments = {slot: x for slot, x in inner.items() if _is_small_constant(x)}
        return dict(
            zip(
                constant_arguments,
                evaluate_values(list(constant_arguments.values()), InterpreterInputs({})),
                strict=True,
            )
        )

    def _get_initial_value(self, state: Value, element: int) -> float | None:
        """Returns the constant initial value of `element` of `state`, or None if it is not one known number."""
        array = self.constants.get(state)
        if array is None or (self.is_pointwise and len(np.unique(array)) > 1):
            return None
        return float(array.flat[element])

    def _describe_variable(self, y: Value, element: int) -> Variable:
        """Returns the `Variable` record for the flat index `element` of `y`."""
        if y in self.states:
            start = self._get_initial_value(y, element)
            return Variable("state", y.dtype, start, start is None and self._may_be_infinite[y])
        return Variable("shared" if self.is_shared(y) else "element", y.dtype, may_be_infinite=self._may_be_infinite[y])

    def _find_leaf_arguments(self, y: Value) -> list[Value]:
        """Returns the operands of the fold and the constants on which the body value `y` depends."""
        return [self.arguments.get(x, x) for x in topological_sort([y]) if x.op in ("slot", "const")]

    def is_shared(self, y: Value) -> bool:
        """Returns whether the body value `y` is the same for all elements of a segment."""
        return all(
            is_constant_per_segment(x, self.fold.args[0], self.gradient_variables) for x in self._find_leaf_arguments(y)
        )

    @cached_property
    def _may_be_infinite(self) -> dict[Value, bool]:
        return {y: any(map(may_be_infinite, self._find_leaf_arguments(y))) for y in dict(self.element_refs)}

    def extract_recurrences(self) -> Iterator[tuple[Recurrence, list[ElementRef]]]:
        """Yields the recurrences that must commute for the fold's result to be independent of order.

        Each comes with the `ElementRef` of each of its variables.
        """
        steps = self._scalar_steps
        result = self.states[self.fold.attrs["state"]]
        for first in [x for x in steps if self.element_refs[x.attrs["number"]][0] is result]:
            states, operands = [first], list[Value]()
            for state in states:
                for x in topological_sort([steps[state]]):
                    if x.op == "slot" and x not in states and x not in operands:
                        (states if x in steps else operands).append(x)
                if len(states) > MAX_STATES:
                    raise FoldTooLargeError
            renamed = {x: _make_scalar_argument(i, x.dtype) for i, x in enumerate(states + operands)}
            element_refs = [self.element_refs[x.attrs["number"]] for x in renamed]
            variables = tuple(self._describe_variable(*element_ref) for element_ref in element_refs)
            yield Recurrence(variables, tuple(substitute_values([steps[x] for x in states], renamed))), element_refs
