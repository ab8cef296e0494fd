"""Infers how values transform when the input is rotated. A state is a sum of `cartesian_tensors` terms."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial, reduce
from typing import ClassVar

import numpy as np

from mpcompile.analysis.arrays import LAYOUT_OPS, Contraction, apply_layout_op, compress_constant_axes, prepend_axes
from mpcompile.analysis.equivariance import abstract_interpreter
from mpcompile.analysis.equivariance.abstract_interpreter import (
    AbstractInterpreter,
    TransferFunction,
    dispatch_on_reduction_type,
    require_provable,
)
from mpcompile.analysis.equivariance.cartesian_tensors import (
    TensorAlgebra,
    Term,
    Terms,
    add_terms,
    get_varying_shape,
    multiply_terms,
)
from mpcompile.ir import Port, Program, Value
from mpcompile.ir import build as b
from mpcompile.ir.ops.tensor import get_concat_bounds

State = Terms | None

_MAX_TRACKED_SIZE = 4
"""The maximum number of terms tracked for an invariant value, and of coordinate axes tracked for a constant."""


class Rotation(AbstractInterpreter[Terms]):
    code = "rotation"
    always_evaluated_ops = ("const", "broadcast", "concat")

    def __init__(self, program: Program, dimension: int) -> None:
        super().__init__(program)
        self.algebra = TensorAlgebra(dimension)
        self.pseudotensors: set[Value] = set()
        """The cross products, and all other values that change a tensor's rank by an odd number."""
        for port in abstract_interpreter.get_spatial_ports(program):
            if port in program.inputs and self._is_rotated(port):
                x = port.value
                self.source_states[x] = self.algebra.make_tensor(x, x.shape, (len(x.shape) - 1,))

    def _is_rotated(self, port: Port) -> bool:
        """Returns whether `port` is a point or vector with the dimension that this interpreter rotates."""
        return port.geometric_type in ("point", "vector") and port.value.shape[-1:] == (self.algebra.dimension,)

    def expand_state(self, x: Value, state: State, rank: int | None = None) -> Terms:
        """Returns the `state` of `x` as explicit terms, padded with leading axes to `rank`."""
        terms = self.algebra.make_tensor(x, x.shape) if state is None else state
        extra = 0 if rank is None else rank - len(x.shape)
        return tuple(term.map_layout(partial(prepend_axes, axis_count=extra)) for term in terms) if extra else terms

    def is_invariant(self, state: Terms) -> bool:
        return self.algebra.is_tensor(state, ())

    def is_regular(self, y: Value, state: Terms) -> bool:
        return self.algebra.find_tensor_axes(state, y.shape) is not None

    def matches_output_type(self, port: Port, state: State) -> bool:
        y = port.value
        return self.algebra.is_tensor(
            self.expand_state(y, state), (len(y.shape) - 1,) if self._is_rotated(port) else ()
        )

    def _get_tensor_signature(self, y: Value, terms: Terms) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns (the shape over which the tensors in `terms` vary, their tensor axes).

        Raises `UnprovableError` if `terms` do not form a tensor.
        """
        axes = self.algebra.find_tensor_axes(terms, y.shape)
        if axes is None:
            raise abstract_interpreter.UnprovableError
        return tuple(1 if axis in axes else n for axis, n in enumerate(get_varying_shape(terms, len(y.shape)))), axes

    def rebind_state(self, y: Value, state: State) -> State:
        return self.algebra.make_tensor(y, *self._get_tensor_signature(y, state)) if state else state

    def join_states(self, y: Value, old: State, new: State) -> State:
        joined = add_terms(self.expand_state(y, old) + self.algebra.rename_factors(self.expand_state(y, new), "next"))
        if old == () == joined or (
            old != ()
            and self._get_tensor_signature(y, joined) == self._get_tensor_signature(y, self.expand_state(y, old))
        ):
            return old
        return self.rebind_state(y, joined)

    def refine_state(self, y: Value, state: State) -> State:
        """Returns `state` with a tensor's terms replaced by one unknown tensor, which keeps states small.

        The terms are kept if their coefficients may still matter, as those of `eye(3) * s` do.
        """
        axes = None if state is None else self.algebra.find_tensor_axes(state, y.shape)
        if state is None or axes is None:
            return state
        if any((term.rank + len(axes)) % 2 for term in state):
            self.pseudotensors.add(y)
        if y in self.gradient_variables:
            return self.algebra.make_tensor(y, y.shape, axes)
        has_constant_pattern = all(
            term.rank == 0 and (term.coefficients.size > 1 or not term.factors) for term in state
        )
        if len(state) <= _MAX_TRACKED_SIZE and has_constant_pattern:
            return state
        member_shape, _ = self._get_tensor_signature(y, state)
        return None if not axes and member_shape == y.shape else self.algebra.make_tensor(y, member_shape, axes)

    def transfer_const(self, y: Value) -> State:
        array = compress_constant_axes(b.get_const_array(y).astype(float))
        if not np.isfinite(array).all() or array.size > self.algebra.dimension**_MAX_TRACKED_SIZE:
            return self.algebra.make_tensor(y, array.shape)
        return add_terms([Term((), array)])

    def transfer_layout(self, y: Value, state: State) -> State:
        return add_terms(term.map_layout(partial(apply_layout_op, y)) for term in self.expand_state(y.args[0], state))

    def transfer_concat(self, y: Value, *states: State) -> State:
        axis = y.attrs["axis"]

        def pad_part(array: np.ndarray, start: int, stop: int, mode: str) -> np.ndarray:
            array = np.broadcast_to(array, (*array.shape[:axis], stop - start, *array.shape[axis + 1 :]))
            margins = [(start, y.shape[axis] - stop) if i == axis else (0, 0) for i in range(array.ndim)]
            return np.pad(array, margins, "edge") if mode == "edge" else np.pad(array, margins)

        parts = [
            (self.expand_state(x, s), *bounds)
            for x, s, bounds in zip(y.args, states, get_concat_bounds(y), strict=True)
        ]
        if sum(len(terms) for terms, *_ in parts) > _MAX_TRACKED_SIZE**2 and all(
            self.is_invariant(x) for x, *_ in parts
        ):
            return None
        return add_terms(
            Term(
                tuple(
                    replace(x, member_indices=compress_constant_axes(pad_part(x.member_indices, start, stop, "edge")))
                    for x in term.factors
                ),
                pad_part(term.coefficients, start, stop, "zero"),
            )
            for terms, start, stop in parts
            for term in (terms if stop > start else ())
        )

    def _expand_operands(self, y: Value, *states: State) -> list[Terms]:
        """Returns the explicit `states` of the operands of `y`, padded to the rank of `y`."""
        return [self.expand_state(x, state, len(y.shape)) for x, state in zip(y.args, states, strict=False)]

    def _make_scalar_function(self, name: Hashable, rank: int, *operands: Terms) -> Terms:
        """Returns the terms of an unknown elementwise function `name` of `operands`, which must be invariant."""
        require_provable(all(map(self.is_invariant, operands)))
        return self.algebra.make_tensor(name, get_varying_shape(sum(operands, ()), rank))

    def transfer_pointwise(self, y: Value, *states: State) -> State:
        return self._make_scalar_function(y, len(y.shape), *self._expand_operands(y, *states))

    def transfer_per_feature(self, y: Value, state: State, *others: State) -> State:
        """Returns the state of `y`, a nonlinear segment op that treats each feature separately."""
        self.require_invariant(y, *others)
        return self._make_scalar_function(y, len(y.shape), self.expand_state(y.args[0], state))

    def transfer_add(self, y: Value, *states: State) -> State:
        *first, last = self._expand_operands(y, *states)
        sign = 1 if y.op == "add" else -1
        return add_terms(
            [*sum(first, ()), *(Term(term.factors, np.asarray(sign * term.coefficients)) for term in last)]
        )

    def transfer_mul(self, y: Value, *states: State) -> State:
        return multiply_terms(*self._expand_operands(y, *states))

    def transfer_div(self, y: Value, *states: State) -> State:
        numerator, denominator = self._expand_operands(y, *states)
        if len(denominator) == 1 and not denominator[0].factors and denominator[0].coefficients.all():
            return multiply_terms(numerator, (Term((), np.asarray(1 / denominator[0].coefficients)),))
        return multiply_terms(numerator, self._make_scalar_function(("inverse", y.args[1]), len(y.shape), denominator))

    def transfer_power(self, y: Value, *states: State) -> State:
        base, exponent = self._expand_operands(y, *states)[0], self.get_constant_exponent(y)
        if exponent in (1, 2, 3, 4) and not self.is_invariant(base):
            return reduce(multiply_terms, [base] * int(exponent or 1))
        return self.transfer_pointwise(y, *states)

    def transfer_select(self, y: Value, *states: State) -> State:
        *condition, if_true, if_false = self._expand_operands(y, *states)
        name = y.args[0] if condition else "training"
        masks = [self._make_scalar_function((name, side), len(y.shape), *condition) for side in ("yes", "no")]
        return add_terms(multiply_terms(masks[0], if_true) + multiply_terms(masks[1], if_false))

    def transfer_copy(self, y: Value, state: State, *others: State) -> State:
        """Returns the state of `y`, an op such as `gather` that copies rows of a value with `state`."""
        self.require_invariant(y, *others)
        terms = self.expand_state(y.args[0], state)
        return terms if y.op == "spread" else self.algebra.rename_factors(terms, (y.op, *y.args[1:]))

    def transfer_linear(self, y: Value, state: State, *others: State) -> State:
        self.require_invariant(y, *others)
        return self.algebra.fuse_factors(self.expand_state(y.args[0], state), (y.op, *y.args[1:]))

    def transfer_reduce_axes(self, y: Value, state: State) -> State:
        return self.algebra.sum_axes(self.expand_state(y.args[0], state), y.args[0].shape, y.attrs["axes"])

    def transfer_contract(self, y: Value, *states: State) -> State:
        contraction = Contraction(y)
        left, right = (
            tuple(term.map_layout(partial(contraction.align_operand, i)) for term in self.expand_state(x, state))
            for i, (x, state) in enumerate(zip(y.args, states, strict=True))
        )
        terms = self.algebra.sum_axes(multiply_terms(left, right), contraction.shape, contraction.summed_axes)
        return add_terms(term.map_layout(lambda array: array.squeeze(contraction.summed_axes)) for term in terms)

    def transfer_neighbor_search(self, y: Value, state: State) -> None:
        """Requires that the squared norm of the difference of two rows with `state` is invariant."""
        difference = self.algebra.fuse_factors(self.expand_state(y.args[0], state), "difference")
        self.require_invariant(y, self.algebra.sum_axes(multiply_terms(difference, difference), y.args[0].shape, [0]))

    def transfer_grad(self, y: Value, output_state: State, variable_state: State) -> State:
        self.require_invariant(y, output_state)
        return self.algebra.make_tensor(
            y, y.shape, self._get_tensor_signature(y, self.expand_state(y.args[1], variable_state))[1]
        )

    rules: ClassVar[dict[str, TransferFunction]] = {
        **dict.fromkeys(
            [*abstract_interpreter.INVARIANT_OPERAND_OPS, "dropout"], AbstractInterpreter.require_invariant
        ),
        **dict.fromkeys(abstract_interpreter.POINTWISE_OPS, transfer_pointwise),
        **dict.fromkeys(abstract_interpreter.PER_FEATURE_OPS, transfer_per_feature),
        **dict.fromkeys(LAYOUT_OPS, transfer_layout),
        **dict.fromkeys(["add", "sub", "neg"], transfer_add),
        **dict.fromkeys(["select", "where", "phase"], transfer_select),
        **dict.fromkeys(["gather", "spread", "detach", "variable"], transfer_copy),
        **dict.fromkeys(["mean", "match"], transfer_linear),
        **dict.fromkeys(["radius", "knn"], transfer_neighbor_search),
        **dict.fromkeys(["fold", "scan"], AbstractInterpreter.transfer_loop),
        "reduce": dispatch_on_reduction_type(transfer_linear, transfer_per_feature),
        "collapse": dispatch_on_reduction_type(transfer_reduce_axes, AbstractInterpreter.require_invariant),
        "const": transfer_const,
        "concat": transfer_concat,
        "mul": transfer_mul,
        "div": transfer_div,
        "pow": transfer_power,
        "contract": transfer_contract,
        "grad": transfer_grad,
    }
