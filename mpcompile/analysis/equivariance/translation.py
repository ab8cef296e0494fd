"""Infers how values transform when every point is translated.

A state holds the displacement of each element: a polynomial in the coordinates of the translation and in invariant
values. The displacement of a point is the translation, that of a vector is 0, and that of a sum of two points is twice
the translation.
"""

import math
import operator
from typing import ClassVar

import numpy as np

from mpcompile.analysis.arrays import LAYOUT_OPS, Contraction, compress_constant_axes, map_elements, prepend_axes
from mpcompile.analysis.equivariance import abstract_interpreter
from mpcompile.analysis.equivariance.abstract_interpreter import (
    AbstractInterpreter,
    TransferFunction,
    UnprovableError,
    dispatch_on_reduction_type,
    require_provable,
)
from mpcompile.analysis.equivariance.affine_weights import MAX_ELEMENTS, MAX_TERMS, WeightAnalysis, sum_over_axes
from mpcompile.analysis.equivariance.polynomials import ZERO, Atom, detach_weights, make_symbol
from mpcompile.ir import Port, Program, Value
from mpcompile.ir import build as b

State = np.ndarray | None


def _make_point_state(x: Value) -> np.ndarray:
    """Returns the state of a point with the shape of `x`: each coordinate is displaced by that of the translation."""
    size = x.shape[-1]
    return prepend_axes(
        map_elements(lambda i: make_symbol(Atom("shift", (size, i), None, False)), np.arange(size)), len(x.shape) - 1
    )


def _get_displacement(x: Value, state: State) -> np.ndarray:
    """Returns the `state` of `x` as an explicit array of polynomials, which is zero if `state` is None."""
    return prepend_axes(np.array(ZERO), len(x.shape)) if state is None else state


class Translation(AbstractInterpreter[np.ndarray]):
    code = "translation"
    always_evaluated_ops = ()

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.source_states = {
            port.value: _make_point_state(port.value) for port in program.inputs if port.geometric_type == "point"
        }
        domains = {x.domain for x in self.source_states}
        # A translation does not affect a graph without points, so its centroid counts as a point too.
        centres = {b.batch(x) for x in domains if x and x.category != "graphs" and len(domains) == 1}
        self.weights = WeightAnalysis(self.gradient_variables, centres)

    def is_invariant(self, state: np.ndarray) -> bool:
        return not any(state.flat)

    def is_regular(self, y: Value, state: np.ndarray) -> bool:
        return all(not x or any(x in point for point in self.source_states.values()) for x in state.flat)

    def matches_output_type(self, port: Port, state: State) -> bool:
        y = port.value
        return (
            bool(np.all(_get_displacement(y, state) == _make_point_state(y)))
            if port.geometric_type == "point"
            else state is None
        )

    def join_states(self, y: Value, old: State, new: State) -> State:
        require_provable(np.all(_get_displacement(y, old) == _get_displacement(y, new)))
        return old

    def refine_state(self, y: Value, state: State) -> State:
        if state is None or self.is_invariant(state):
            return None
        require_provable(state.size <= MAX_ELEMENTS and all(len(x.terms) <= MAX_TERMS for x in state.flat))
        return compress_constant_axes(prepend_axes(state, len(y.shape) - state.ndim))

    def transfer_linear(self, y: Value, *states: State) -> State:
        count = 1 if y.op_category == "set" else len(states)
        self.require_invariant(y, *states[count:])
        return self.weights.apply_linear_op(y, *map(_get_displacement, y.args, states[:count]))

    def transfer_detach(self, y: Value, state: np.ndarray) -> State:
        """Returns the state of the `detach` op `y`.

        Under a `grad`, the weights of a detached point have no derivative, so they cancel no other weights.
        """
        return map_elements(detach_weights, state) if self.is_differentiated(y) else state

    def _get_factors(self, y: Value, *states: State) -> list[np.ndarray]:
        """Returns the displacement and the weight of the product `y`, in operand order.

        One factor must be invariant.
        """
        require_provable(any(state is None for state in states) and max(x.row_numel for x in y.args) <= MAX_ELEMENTS)
        return [
            self.weights.compute_polynomials(x) if state is None else state
            for x, state in zip(y.args, states, strict=True)
        ]

    def transfer_mul(self, y: Value, *states: State) -> State:
        return map_elements(operator.mul, *self._get_factors(y, *states))

    def transfer_div(self, y: Value, numerator: State, denominator: State) -> State:
        require_provable(denominator is None and y.row_numel <= MAX_ELEMENTS)
        return map_elements(
            operator.mul, _get_displacement(y.args[0], numerator), self.weights.compute_reciprocals(y.args[1])
        )

    def transfer_contract(self, y: Value, *states: State) -> State:
        contraction = Contraction(y)
        require_provable(0 < math.prod(contraction.shape) <= MAX_ELEMENTS)
        terms = map_elements(
            operator.mul, *(contraction.align_operand(i, x) for i, x in enumerate(self._get_factors(y, *states)))
        )
        return sum_over_axes(terms, contraction.shape, contraction.summed_axes).squeeze(contraction.summed_axes)

    def transfer_select(self, y: Value, *states: State) -> State:
        self.require_invariant(y, *states[:-2])
        return self.weights.apply_select(y, *map(_get_displacement, y.args[-2:], states[-2:]))

    def transfer_comparison(self, y: Value, *states: State) -> State:
        """Returns the state of a comparison, `maximum` or `minimum`, whose operands must have equal displacements."""
        left, right = map(_get_displacement, y.args, states)
        require_provable(np.all(left == right))
        return None if y.dtype == "bool" else left

    def transfer_neighbor_search(self, y: Value, state: State, *others: State) -> None:
        """Requires that all rows with `state` have the same displacement, so that their differences are invariant."""
        self.require_invariant(y, *others)
        require_provable(state is None or not any(x.varies for x in state.flat))

    def transfer_extremum(self, y: Value, state: State, index: State) -> State:
        """Returns the state of the segment maximum or minimum `y`, whose rows must have the same displacement."""
        if y.attrs["kind"] == "prod":
            raise UnprovableError
        self.transfer_neighbor_search(y, state, index)
        return state

    def transfer_grad(self, y: Value, output_state: State, variable_state: State) -> None:
        self.require_invariant(y, output_state)

    rules: ClassVar[dict[str, TransferFunction]] = {
        **dict.fromkeys(
            [
                *abstract_interpreter.INVARIANT_OPERAND_OPS,
                *abstract_interpreter.POINTWISE_OPS,
                *abstract_interpreter.PER_FEATURE_OPS,
            ],
            AbstractInterpreter.require_invariant,
        ),
        **dict.fromkeys(["dropout", "match", "scan"], AbstractInterpreter.require_invariant),
        **dict.fromkeys([*LAYOUT_OPS, "add", "sub", "neg", "variable", "gather", "spread", "mean"], transfer_linear),
        **dict.fromkeys(["select", "where", "phase"], transfer_select),
        **dict.fromkeys(["lt", "le", "eq", "maximum", "minimum"], transfer_comparison),
        **dict.fromkeys(["radius", "knn"], transfer_neighbor_search),
        "reduce": dispatch_on_reduction_type(transfer_linear, transfer_extremum),
        "collapse": dispatch_on_reduction_type(transfer_linear, AbstractInterpreter.require_invariant),
        "detach": transfer_detach,
        "mul": transfer_mul,
        "div": transfer_div,
        "contract": transfer_contract,
        "fold": AbstractInterpreter.transfer_loop,
        "grad": transfer_grad,
    }
