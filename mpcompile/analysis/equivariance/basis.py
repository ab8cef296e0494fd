"""Infers how values transform when the eigenvectors of a repeated eigenvalue are rotated within their eigenspace.

A state classifies each axis of a value. Along an `EigenAxis`, a value of degree 1 rotates like the eigenvectors. A
value of degree 2 is a product of two such values, and its sum over the axis is an invariant trace. A value of degree 0
is a function of the eigenvalue, and so is equal for all columns of an eigenspace.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, Literal

from mpcompile.analysis.arrays import Contraction, compress_constant_axes
from mpcompile.analysis.equivariance import abstract_interpreter
from mpcompile.analysis.equivariance.abstract_interpreter import (
    AbstractInterpreter,
    TransferFunction,
    dispatch_on_reduction_type,
    require_provable,
)
from mpcompile.ir import Port, Program, Value
from mpcompile.ir import build as b


@dataclass(frozen=True)
class EigenAxis:
    """An axis over the columns of the eigenvectors `source`, along which the value has `degree` in them."""

    source: Value
    degree: int


Axis = EigenAxis | Literal["constant", "any"]


@dataclass(frozen=True)
class BasisState:
    axes: tuple[Axis, ...]
    is_zero: bool = False

    @property
    def is_invariant(self) -> bool:
        return not any(map(_get_degree, self.axes))


State = BasisState | None


def _get_degree(axis: Axis) -> int:
    return axis.degree if isinstance(axis, EigenAxis) else 0


def _merge_axes(u: Axis, v: Axis, degree: int) -> Axis:
    """Returns the axis of degree `degree` that results from combining axes `u` and `v` elementwise."""
    columns = [x.source for x in (u, v) if isinstance(x, EigenAxis)]
    if "any" in (u, v) or len(set(columns)) > 1:
        require_provable(degree == 0)
        return "any"
    require_provable(degree <= 2)
    return EigenAxis(columns[0], degree) if columns else "constant"


def _multiply_states(u: BasisState, v: BasisState) -> BasisState:
    if u.is_zero or v.is_zero:
        return u if u.is_zero else v
    return BasisState(
        tuple(_merge_axes(x, y, _get_degree(x) + _get_degree(y)) for x, y in zip(u.axes, v.axes, strict=True))
    )


def _add_states(u: BasisState, v: BasisState) -> BasisState:
    if u.is_zero or v.is_zero:
        return v if u.is_zero else u
    pairs = list(zip(u.axes, v.axes, strict=True))
    require_provable(all(_get_degree(x) % 2 == _get_degree(y) % 2 for x, y in pairs))
    return BasisState(tuple(_merge_axes(x, y, max(_get_degree(x), _get_degree(y))) for x, y in pairs))


def _apply_nonlinearity(*operands: BasisState) -> BasisState:
    """Returns the state of an arbitrary elementwise function of `operands`, which must be invariant."""
    require_provable(all(x.is_invariant for x in operands))
    return reduce(_multiply_states, [BasisState(x.axes) for x in operands])


def _replace_axes(x: BasisState, axis_indices: Iterable[int], replacement: Axis, degrees: Sequence[int]) -> BasisState:
    """Returns `x` with `replacement` at each of `axis_indices`. The replaced axes must have a degree in `degrees`."""
    axis_indices = set(axis_indices)
    require_provable(all(_get_degree(x.axes[axis_index]) in degrees for axis_index in axis_indices))
    return (
        x
        if x.is_zero
        else BasisState(
            tuple(replacement if axis_index in axis_indices else axis for axis_index, axis in enumerate(x.axes))
        )
    )


def _make_unknown_axes(shape: Sequence[int]) -> tuple[Axis, ...]:
    """Returns the axes of an invariant value of `shape` about which nothing else is known."""
    return tuple("constant" if n == 1 else "any" for n in shape)


def _make_source_state(shape: Sequence[int], source: Value, degree: int) -> BasisState:
    """Returns the state of a value of `shape` whose last axis has `degree` in the eigenvectors `source`."""
    return BasisState((*_make_unknown_axes(shape[:-1]), EigenAxis(source, degree) if shape[-1] > 1 else "constant"))


class EigenvectorBasis(AbstractInterpreter[BasisState]):
    code = "eigenvector-basis"
    always_evaluated_ops = ("const", "broadcast")

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.eigenvector_sources = abstract_interpreter.find_eigenvector_sources(program)
        for x in self.eigenvector_sources:
            self.source_states[x] = _make_source_state(x.shape, x, 1)
            for y in self.order:
                if y.op == "eigenvalues" and (y.args[0], y.attrs) == (x.args[0], x.attrs):
                    self.source_states[y] = _make_source_state(y.shape, x, 0)

    def expand_state(self, x: Value, state: State, rank: int = 0) -> BasisState:
        """Returns the `state` of `x` as an explicit `BasisState`, padded with leading axes to `rank`."""
        expanded = state or BasisState(_make_unknown_axes(x.shape))
        return BasisState(_make_unknown_axes([1] * (rank - len(x.shape))) + expanded.axes, expanded.is_zero)

    def _expand_operands(self, y: Value, *states: State) -> list[BasisState]:
        """Returns the explicit `states` of the operands of `y`, padded to the rank of `y`."""
        return [self.expand_state(x, state, len(y.shape)) for x, state in zip(y.args, states, strict=True)]

    def is_invariant(self, state: BasisState) -> bool:
        return state.is_invariant

    def matches_output_type(self, port: Port, state: State) -> bool:
        expanded = self.expand_state(port.value, state)
        if port.geometric_type != "eigenvector" or port.value.shape[-1] == 1 or expanded.is_zero:
            return expanded.is_invariant
        return BasisState(expanded.axes[:-1]).is_invariant and _get_degree(expanded.axes[-1]) == 1

    def join_states(self, y: Value, old: State, new: State) -> State:
        joined = _add_states(self.expand_state(y, old), self.expand_state(y, new))
        return old if joined == self.expand_state(y, old) else joined

    def refine_state(self, y: Value, state: State) -> State:
        if state is None or y not in self.gradient_variables:
            return state
        return BasisState(
            tuple(
                x if _get_degree(x) else unknown_axis
                for x, unknown_axis in zip(state.axes, _make_unknown_axes(y.shape), strict=True)
            )
        )

    def transfer_const(self, y: Value) -> State:
        array = b.get_const_array(y)
        return BasisState(_make_unknown_axes(compress_constant_axes(array).shape), not array.any())

    def transfer_reshape(self, y: Value, state: BasisState) -> State:
        """Returns the state of the reshape `y`.

        An axis is preserved if its size and the product of the sizes before it are unchanged.
        """
        old, new = ([(math.prod(x.shape[:i]), n) for i, n in enumerate(x.shape)] for x in (y.args[0], y))
        axes_by_layout = dict(zip(old, state.axes, strict=True))
        require_provable(all(layout in new for layout, axis in axes_by_layout.items() if _get_degree(axis)))
        default_axes = _make_unknown_axes([1] * len(new) if state.is_zero else y.shape)
        return BasisState(
            tuple(axes_by_layout.get(layout, axis) for layout, axis in zip(new, default_axes, strict=True)),
            state.is_zero,
        )

    def transfer_transpose(self, y: Value, state: BasisState) -> State:
        return BasisState(tuple(state.axes[axis] for axis in y.attrs["axes"]), state.is_zero)

    def transfer_slice_or_concat(self, y: Value, *states: State) -> State:
        axis = y.attrs["axis"]
        parts = [
            _replace_axes(self.expand_state(x, state), [axis], "any", [0])
            for x, state in zip(y.args, states, strict=True)
        ]
        return _replace_axes(reduce(_add_states, parts), [axis], _make_unknown_axes(y.shape)[axis], [0])

    def transfer_linear(self, y: Value, state: State, *others: State) -> State:
        self.require_invariant(y, *others)
        return self.expand_state(y.args[0], state)

    def transfer_per_feature(self, y: Value, state: State, *others: State) -> State:
        """Returns the state of `y`, a nonlinear segment op that treats each feature separately."""
        self.require_invariant(y, *others)
        return _apply_nonlinearity(self.expand_state(y, state))

    def transfer_pointwise(self, y: Value, *states: State) -> State:
        return _apply_nonlinearity(*self._expand_operands(y, *states))

    def transfer_add(self, y: Value, *states: State) -> State:
        return _add_states(*self._expand_operands(y, *states))

    def transfer_mul(self, y: Value, *states: State) -> State:
        left, right = self._expand_operands(y, *states)
        return _multiply_states(left, right if y.op == "mul" else _apply_nonlinearity(right))

    def transfer_power(self, y: Value, *states: State) -> State:
        base, exponent = self._expand_operands(y, *states)
        return (
            _multiply_states(base, base) if self.get_constant_exponent(y) == 2 else _apply_nonlinearity(base, exponent)
        )

    def transfer_select(self, y: Value, *states: State) -> State:
        *condition, if_true, if_false = self._expand_operands(y, *states)
        return reduce(_multiply_states, map(_apply_nonlinearity, condition), _add_states(if_true, if_false))

    def transfer_reduce_axes(self, y: Value, state: BasisState) -> State:
        terms = state if y.attrs["kind"] == "sum" else _apply_nonlinearity(state)
        return _replace_axes(terms, y.attrs["axes"], "constant", [0, 2])

    def transfer_contract(self, y: Value, *states: State) -> State:
        contraction, parts = Contraction(y), []
        for x, state, subscripts in zip(y.args, states, contraction.operand_subscripts, strict=True):
            expanded = self.expand_state(x, state)
            axes_by_subscript = dict(zip(subscripts, expanded.axes, strict=True))
            parts.append(
                BasisState(
                    tuple(axes_by_subscript.get(subscript, "constant") for subscript in contraction.joint_subscripts),
                    expanded.is_zero,
                )
            )
        result = _replace_axes(_multiply_states(*parts), contraction.summed_axes, "constant", [0, 2])
        return BasisState(result.axes[: len(y.shape)], result.is_zero)

    def transfer_neighbor_search(self, y: Value, state: BasisState) -> None:
        """Requires that the distances between rows with `state` are invariant."""
        require_provable(_get_degree(state.axes[0]) < 2)

    def transfer_grad(self, y: Value, output_state: State, variable_state: State) -> State:
        self.require_invariant(y, output_state)
        require_provable(variable_state is None or all(_get_degree(axis) < 2 for axis in variable_state.axes))
        return variable_state

    rules: ClassVar[dict[str, TransferFunction]] = {
        **dict.fromkeys(
            [*abstract_interpreter.INVARIANT_OPERAND_OPS, "dropout"], AbstractInterpreter.require_invariant
        ),
        **dict.fromkeys(abstract_interpreter.POINTWISE_OPS, transfer_pointwise),
        **dict.fromkeys(abstract_interpreter.PER_FEATURE_OPS, transfer_per_feature),
        **dict.fromkeys(
            [*abstract_interpreter.LINEAR_SEGMENT_OPS, "broadcast", "neg", "detach", "variable"], transfer_linear
        ),
        **dict.fromkeys(["slice", "concat"], transfer_slice_or_concat),
        **dict.fromkeys(["add", "sub"], transfer_add),
        **dict.fromkeys(["mul", "div"], transfer_mul),
        **dict.fromkeys(["select", "where", "phase"], transfer_select),
        **dict.fromkeys(["radius", "knn"], transfer_neighbor_search),
        **dict.fromkeys(["fold", "scan"], AbstractInterpreter.transfer_loop),
        "reduce": dispatch_on_reduction_type(transfer_linear, transfer_per_feature),
        "const": transfer_const,
        "reshape": transfer_reshape,
        "transpose": transfer_transpose,
        "pow": transfer_power,
        "collapse": transfer_reduce_axes,
        "contract": transfer_contract,
        "grad": transfer_grad,
    }
