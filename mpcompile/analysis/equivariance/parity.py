"""Infers how values transform under sign flips: of each eigenvector separately, or of one spatial coordinate.

Each flip is one bit of a mask. An element is exact if it is multiplied by the signs of the flips in its mask, and
inexact if it depends on them in any other way. Inexact elements become exact again where `value_numbering` shows that a
value is even or odd.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import ClassVar

import numpy as np

from mpcompile.analysis.arrays import (
    LAYOUT_OPS,
    Contraction,
    apply_layout_op,
    compress_constant_axes,
    map_elements,
    prepend_axes,
)
from mpcompile.analysis.equivariance import abstract_interpreter
from mpcompile.analysis.equivariance.abstract_interpreter import (
    AbstractInterpreter,
    TransferFunction,
    dispatch_on_reduction_type,
    require_provable,
)
from mpcompile.analysis.equivariance.value_numbering import EVEN_OPS, ODD_OPS, ValueNumber, ValueNumbering
from mpcompile.ir import Port, Program, Value
from mpcompile.ir import build as b
from mpcompile.ir.properties import is_integer_valued

ZERO, EXACT, INEXACT = 0, 1, 2


@dataclass(frozen=True, eq=False)
class ParityState:
    masks: np.ndarray
    """For each element, the flips that affect it. These are Python ints, since the number of flips is unbounded."""
    exactness: np.ndarray
    """For each element, `ZERO` (the element is 0), `EXACT` or `INEXACT`."""
    is_sum_of_single_flips: bool = False
    """Whether each element is known to be a sum of parts that each depend on one flip."""

    @property
    def has_single_flips(self) -> bool:
        """Whether each element depends on at most one flip."""
        return all(mask & (mask - 1) == 0 for mask in self.masks.flat)

    @property
    def is_separable(self) -> bool:
        """Whether each element is a sum of one or more parts that each depend on at most one flip."""
        return self.is_sum_of_single_flips or self.has_single_flips

    @property
    def is_exact(self) -> bool:
        return not (self.exactness == INEXACT).any()

    @property
    def is_invariant(self) -> bool:
        return not any(self.masks.flat)

    def map_layout(self, rearrange: Callable[[np.ndarray], np.ndarray]) -> "ParityState":
        """Returns the state with the layout function `rearrange` applied to its arrays."""
        return _make_state(rearrange(self.masks), rearrange(self.exactness), self.is_sum_of_single_flips)

    def matches_masks(self, masks: np.ndarray) -> bool:
        """Returns whether every non-zero element is multiplied by exactly the signs of the flips in `masks`."""
        return self.is_exact and bool(np.all((self.masks == masks) | (self.exactness == ZERO)))


State = ParityState | None


def _make_state(masks: object, exactness: object, is_sum_of_single_flips: bool = False) -> ParityState:
    return ParityState(
        compress_constant_axes(np.asarray(masks, object)),
        compress_constant_axes(np.asarray(exactness)),
        is_sum_of_single_flips,
    )


def _union_masks(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return map_elements(int.__or__, u, v)


def _add_states(u: ParityState, v: ParityState) -> ParityState:
    conflicts = (u.masks != v.masks) & (u.exactness != ZERO) & (v.exactness != ZERO)
    exactness = np.where(conflicts, INEXACT, np.maximum(u.exactness, v.exactness))
    return _make_state(_union_masks(u.masks, v.masks), exactness, u.is_separable and v.is_separable)


def _multiply_states(u: ParityState, v: ParityState) -> ParityState:
    exactness = np.where((u.exactness == ZERO) | (v.exactness == ZERO), ZERO, np.maximum(u.exactness, v.exactness))
    masks = map_elements(lambda level, x, y: (0, x ^ y, x | y)[level], exactness, u.masks, v.masks)
    return _make_state(masks, exactness, (u.is_invariant and v.is_separable) or (v.is_invariant and u.is_separable))


def _apply_nonlinearity(*operands: ParityState) -> ParityState:
    """Returns the state of an arbitrary elementwise function of `operands`: inexact wherever a flip affects one."""
    masks = reduce(_union_masks, [x.masks for x in operands])
    return _make_state(masks, np.where(masks == 0, EXACT, INEXACT))


def _forget_zeros(x: ParityState) -> ParityState:
    """Returns `x` without the knowledge that any element is zero."""
    return replace(x, exactness=np.asarray(np.maximum(x.exactness, EXACT)))


def _apply_even_function(x: ParityState) -> ParityState:
    """Returns the state of an even function of `x`, in which the exact elements become invariant."""
    return _apply_nonlinearity(
        replace(x, masks=map_elements(lambda level, mask: mask if level == INEXACT else 0, x.exactness, x.masks))
    )


def _sum_axes(x: ParityState, axes: Sequence[int]) -> ParityState:
    for axis in axes:
        masks, exactness = np.broadcast_arrays(x.masks, x.exactness)
        union = np.bitwise_or.reduce(masks, axis, keepdims=True)
        conflicts = ((masks != union) & (exactness != ZERO)).any(axis, keepdims=True)
        x = _make_state(union, np.where(conflicts, INEXACT, exactness.max(axis, keepdims=True)), x.is_separable)
    return x


def _make_last_axis_masks(x: Value, masks: Sequence[int]) -> np.ndarray:
    """Returns `masks` as an array along the last axis of `x` that broadcasts over its other axes."""
    return prepend_axes(np.array(masks, object), len(x.shape) - 1)


class _ParityInterpreter(AbstractInterpreter[ParityState]):
    """The abstract interpreter for a group of sign flips. Subclasses define which inputs and outputs flip."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._numbering = ValueNumbering()
        self._original_numbers: dict[Value, ValueNumber] = {}
        self._flipped_numbers: dict[Value, ValueNumber] = {}
        self._angles: dict[Value, bool] = {}
        """The angles that are odd except at ±pi, each with whether its discontinuity there is a multiple of 2 pi."""

    @abstractmethod
    def get_expected_masks(self, port: Port) -> list[np.ndarray]:
        """Returns the alternative mask arrays that satisfy the geometric type of `port`."""

    def add_source(self, x: Value, masks: np.ndarray) -> None:
        """Declares that each element of `x` is multiplied by the signs of the flips in `masks`."""
        self.source_states[x] = _make_state(masks, np.full((1,) * len(x.shape), EXACT))

    def expand_state(self, x: Value, state: State, rank: int | None = None) -> ParityState:
        """Returns the `state` of `x` as an explicit `ParityState`, padded with leading axes to `rank`."""
        shape = (1,) * len(x.shape)
        signs = state or _make_state(np.zeros(shape, object), np.full(shape, EXACT))
        return (
            signs
            if rank in (None, len(shape))
            else signs.map_layout(partial(prepend_axes, axis_count=(rank or 0) - len(shape)))
        )

    def _expand_operands(self, y: Value, *states: State) -> list[ParityState]:
        """Returns the explicit `states` of the operands of `y`, padded to the rank of `y`."""
        return [self.expand_state(x, state, len(y.shape)) for x, state in zip(y.args, states, strict=True)]

    def is_invariant(self, state: ParityState) -> bool:
        return state.is_invariant

    def is_regular(self, y: Value, state: ParityState) -> bool:
        return state.is_exact

    def matches_output_type(self, port: Port, state: State) -> bool:
        return any(map(self.expand_state(port.value, state).matches_masks, self.get_expected_masks(port)))

    def join_states(self, y: Value, old: State, new: State) -> State:
        before = self.expand_state(y, old)
        after = _add_states(before, self.expand_state(y, new))
        is_unchanged = np.all(after.masks == before.masks) and np.all(after.exactness == before.exactness)
        return old if is_unchanged else replace(after, is_sum_of_single_flips=False)

    def rebind_state(self, y: Value, state: State) -> State:
        return state and replace(state, is_sum_of_single_flips=False)

    def refine_state(self, y: Value, state: State) -> State:
        """Numbers `y` with and without all flips, and returns `state` made exact if that shows `y` is even or odd."""
        if y in self.gradient_variables or y in self.source_states or y.op == "slot":
            original, flipped = self._numbering.intern_key(y), self._numbering.intern_key(y, "flipped")
            state = _forget_zeros(state) if state and y in self.gradient_variables else state
        else:
            original, flipped = (
                self._numbering.number_operation(y, [x[arg] for arg in y.args])
                for x in (self._original_numbers, self._flipped_numbers)
            )
        if state and not state.is_exact:
            exact_levels = np.minimum(state.exactness, EXACT)
            if flipped == original and state.is_separable:
                state = _make_state(map_elements(lambda _: 0, state.masks), exact_levels)
            elif flipped == -original and state.has_single_flips:
                state = _make_state(state.masks, exact_levels)
        if state is None or state.is_exact:
            parities = {0} if state is None else _get_parities(state)
            flipped = original if parities <= {0} else -original if parities == {1} else flipped
        self._original_numbers[y], self._flipped_numbers[y] = original, flipped
        return None if state and state.is_invariant and state.exactness.all() else state

    def transfer_const(self, y: Value) -> State:
        return _make_state(np.zeros((1,) * len(y.shape), object), np.where(b.get_const_array(y) == 0, ZERO, EXACT))

    def transfer_layout(self, y: Value, *states: State) -> State:
        parts = [self.expand_state(x, state) for x, state in zip(y.args, states, strict=True)]
        masks, exactness = (
            apply_layout_op(y, *(x.masks for x in parts)),
            apply_layout_op(y, *(x.exactness for x in parts)),
        )
        return _make_state(masks, exactness, all(x.is_separable for x in parts))

    def transfer_pointwise(self, y: Value, *states: State) -> State:
        operands = self._expand_operands(y, *states)
        if y.op == "atan2" and operands[0].is_exact and operands[1].is_invariant and y in self.top_level_values:
            self._angles[y] = True
        return _apply_nonlinearity(*operands)

    def transfer_per_feature(self, y: Value, state: State, *others: State) -> State:
        """Returns the state of `y`, a nonlinear segment op that treats each feature separately."""
        self.require_invariant(y, *others)
        return _apply_nonlinearity(self.expand_state(y, state))

    def transfer_linear(self, y: Value, state: State, *others: State) -> State:
        self.require_invariant(y, *others)
        return state

    def transfer_odd(self, y: Value, state: ParityState) -> State:
        """Returns the state of `y`, an odd function of a value with `state`."""
        return state if y.op == "neg" else replace(state, is_sum_of_single_flips=False)

    def transfer_even(self, y: Value, state: ParityState) -> State:
        """Returns the state of `y`, an even function of a value with `state`.

        An even function of an angle is invariant. Its derivative is odd at ±pi only if the function is periodic.
        """
        angle = y.args[0]
        if angle in self._angles and (not self.is_differentiated(y) or (y.op == "cos" and self._angles[angle])):
            return None
        return _apply_even_function(state)

    def transfer_add(self, y: Value, *states: State) -> State:
        return _add_states(*self._expand_operands(y, *states))

    def transfer_mul(self, y: Value, *states: State) -> State:
        for x, factor, factor_state in zip(y.args, y.args[::-1], states[::-1], strict=True):
            if x in self._angles and factor_state is None:
                self._angles[y] = self._angles[x] and is_integer_valued(factor)
        return _multiply_states(*self._expand_operands(y, *states))

    def transfer_div(self, y: Value, *states: State) -> State:
        numerator, denominator = self._expand_operands(y, *states)
        return _multiply_states(numerator, replace(_forget_zeros(denominator), is_sum_of_single_flips=False))

    def transfer_power(self, y: Value, *states: State) -> State:
        base, exponent = self._expand_operands(y, *states)[0], self.get_constant_exponent(y)
        if exponent is None or exponent % 1:
            return self.transfer_pointwise(y, *states)
        return (
            replace(_forget_zeros(base), is_sum_of_single_flips=False) if exponent % 2 else _apply_even_function(base)
        )

    def transfer_equality(self, y: Value, *states: State) -> State:
        return _apply_even_function(_add_states(*self._expand_operands(y, *states)))

    def transfer_select(self, y: Value, *states: State) -> State:
        *condition, if_true, if_false = self._expand_operands(y, *states)
        return reduce(_multiply_states, map(_apply_nonlinearity, condition), _add_states(if_true, if_false))

    def transfer_reduce_axes(self, y: Value, state: ParityState) -> State:
        return _sum_axes(state, y.attrs["axes"])

    def transfer_nonlinear_reduce_axes(self, y: Value, state: ParityState) -> State:
        return _apply_nonlinearity(_sum_axes(state, y.attrs["axes"]))

    def transfer_contract(self, y: Value, *states: State) -> State:
        contraction = Contraction(y)
        parts = [
            self.expand_state(y.args[i], state).map_layout(partial(contraction.align_operand, i))
            for i, state in enumerate(states)
        ]
        return _sum_axes(_multiply_states(*parts), contraction.summed_axes).map_layout(
            lambda array: array.squeeze(contraction.summed_axes)
        )

    def transfer_neighbor_search(self, y: Value, state: ParityState) -> None:
        """Requires that the distances between rows with `state` are invariant."""
        require_provable(state.is_exact)

    def transfer_grad(self, y: Value, output_state: State, variable_state: State) -> State:
        self.require_invariant(y, output_state)
        require_provable(variable_state is None or variable_state.is_exact)
        return variable_state

    rules: ClassVar[dict[str, TransferFunction]] = {
        **dict.fromkeys(abstract_interpreter.INVARIANT_OPERAND_OPS, AbstractInterpreter.require_invariant),
        **dict.fromkeys(abstract_interpreter.POINTWISE_OPS, transfer_pointwise),
        **dict.fromkeys(abstract_interpreter.PER_FEATURE_OPS, transfer_per_feature),
        **dict.fromkeys(abstract_interpreter.LINEAR_SEGMENT_OPS, transfer_linear),
        **dict.fromkeys(LAYOUT_OPS, transfer_layout),
        **dict.fromkeys(ODD_OPS, transfer_odd),
        **dict.fromkeys(EVEN_OPS, transfer_even),
        **dict.fromkeys(["add", "sub"], transfer_add),
        **dict.fromkeys(["select", "where", "phase"], transfer_select),
        **dict.fromkeys(["radius", "knn"], transfer_neighbor_search),
        **dict.fromkeys(["fold", "scan"], AbstractInterpreter.transfer_loop),
        "reduce": dispatch_on_reduction_type(transfer_linear, transfer_per_feature),
        "collapse": dispatch_on_reduction_type(transfer_reduce_axes, transfer_nonlinear_reduce_axes),
        "const": transfer_const,
        "mul": transfer_mul,
        "div": transfer_div,
        "pow": transfer_power,
        "eq": transfer_equality,
        "contract": transfer_contract,
        "grad": transfer_grad,
    }


def _get_parities(x: ParityState) -> set[int]:
    """Returns the parities of the non-zero elements of `x` when all flips apply at once: 0 if even, 1 if odd."""
    masks, exactness = np.broadcast_arrays(x.masks, x.exactness)
    return {mask.bit_count() % 2 for mask in masks[exactness != ZERO]}


class Reflection(_ParityInterpreter):
    """Checks negation of the first coordinate, which together with the rotations generates every reflection."""

    code = "reflection"

    def __init__(self, program: Program, dimension: int) -> None:
        super().__init__(program)
        self.dimension = dimension
        for port in program.inputs:
            if port.geometric_type in ("point", "vector"):
                self.add_source(port.value, *self.get_expected_masks(port))

    def get_expected_masks(self, port: Port) -> list[np.ndarray]:
        y = port.value
        if port.geometric_type in ("point", "vector") and y.shape[-1:] == (self.dimension,):
            return [_make_last_axis_masks(y, [1] + [0] * (self.dimension - 1))]
        return [np.zeros((1,) * len(y.shape), object)]


class EigenvectorSign(_ParityInterpreter):
    """Checks negation of each eigenvector separately."""

    code = "eigenvector-sign"

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.column_masks: list[list[int]] = []
        for x in abstract_interpreter.find_eigenvector_sources(program):
            first = sum(map(len, self.column_masks))
            self.column_masks.append([1 << first + column for column in range(x.shape[-1])])
            self.add_source(x, _make_last_axis_masks(x, self.column_masks[-1]))

    def get_expected_masks(self, port: Port) -> list[np.ndarray]:
        y = port.value
        if port.geometric_type == "eigenvector":
            return [_make_last_axis_masks(y, masks) for masks in self.column_masks if y.shape[-1:] == (len(masks),)]
        return [np.zeros((1,) * len(y.shape), object)]
