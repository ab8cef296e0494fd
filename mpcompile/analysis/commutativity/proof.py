"""Proves with z3 that two steps of a recurrence commute on every reachable state.

Adjacent transpositions generate every permutation, so it suffices that two steps commute on the initial state and on an
invariant that holds after one or more steps. The invariant is the largest inductive subset of a list of candidate
predicates.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import permutations
from time import monotonic, thread_time

import z3

from mpcompile.analysis.commutativity.encoding import (
    Encoding,
    ExtendedReal,
    Formula,
    is_equal,
    is_less,
    logical_and,
    logical_not,
    logical_or,
)
from mpcompile.analysis.commutativity.scalarize import Recurrence
from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir.traversal import topological_sort

QUERY_BUDGET = 1_000_000
TOTAL_BUDGET = 5_000_000
"""Both budgets are in z3's resource units, which measure work and not time, so that results are deterministic."""
MAX_STEP_SIZE = 300
MAX_DEGREE = 12
QUERY_CPU_TIMEOUT_SECONDS = 10.0
"""The CPU time limit of a query. It is needed because parts of z3's polynomial arithmetic count no resources."""
_MAX_ELEMENT_MAGNITUDE = 10**6

StatePredicate = Callable[[Sequence[ExtendedReal]], Formula]


def _get_polynomial_degree(recurrence: Recurrence) -> int:
    """Returns the degree of the steps of `recurrence` as polynomials. Exponentials and roots become products."""
    degrees: dict[Value, int] = {}
    for y in topological_sort(recurrence.steps):
        parts = [degrees[x] for x in y.args] or [int(y.op == "slot")]
        if y.op == "pow":
            parts *= int(min(MAX_DEGREE + 1, abs(b.get_scalar_constant(y.args[1]) or 1))) or 1
        degrees[y] = sum(parts) if y.op in ("mul", "div", "pow") else max(parts)
    is_nonlinear = any(y.op in ("div", "pow", "exp", "softplus", "sqrt") for y in degrees)
    return max(2 * is_nonlinear, *degrees.values())


def _is_tractable(recurrence: Recurrence) -> bool:
    """Returns whether `recurrence` is within the solver's limits `MAX_STEP_SIZE` and `MAX_DEGREE`."""
    return len(topological_sort(recurrence.steps)) <= MAX_STEP_SIZE and _get_polynomial_degree(recurrence) <= MAX_DEGREE


class _Solver:
    """Runs the z3 queries for one recurrence within a shared resource budget."""

    def __init__(self, recurrence: Recurrence) -> None:
        self.logic = "QF_LRA" if _get_polynomial_degree(recurrence) <= 1 else "QF_NRA"
        self.resources_used = 0

    def solve(self, encoding: Encoding, *conditions: Formula) -> tuple[bool, z3.ModelRef | None]:
        """Returns (whether `conditions` are proved unsatisfiable, a model of them or None)."""
        # z3's timeout measures wall-clock time, so a query that timed out under load is retried with a longer one.
        timeout_seconds = 1.25 * QUERY_CPU_TIMEOUT_SECONDS
        while self.resources_used < TOTAL_BUDGET:
            solver = z3.SolverFor(self.logic, ctx=encoding.context)
            solver.set(rlimit=QUERY_BUDGET, timeout=math.ceil(1000 * timeout_seconds))
            solver.add(*encoding.axioms, *conditions)
            wall_start, cpu_start = monotonic(), thread_time()
            answer = solver.check()
            if answer != z3.unknown:
                return answer == z3.unsat, solver.model() if answer == z3.sat else None
            if thread_time() - cpu_start >= QUERY_CPU_TIMEOUT_SECONDS:
                self.resources_used = TOTAL_BUDGET
            elif monotonic() - wall_start < 0.9 * timeout_seconds:
                self.resources_used += QUERY_BUDGET
                break
            timeout_seconds *= 2
        return False, None


class _SymbolicExecution:
    """The symbolic execution of a recurrence over one segment."""

    def __init__(self, recurrence: Recurrence) -> None:
        self.encoding = Encoding()
        self.recurrence = recurrence
        self.state_count = len(recurrence.steps)
        self.segment_variables = [
            self.encoding.declare_variable(x.dtype, x.may_be_infinite, x.may_be_infinite)
            if x.initial_value is None
            else self.encoding.encode_constant(x.initial_value)
            for x in recurrence.variables
        ]
        self.initial_state = self.segment_variables[: self.state_count]

    def declare_element(self) -> list[ExtendedReal]:
        """Returns the symbolic operands of a new element. Shared variables are the same for all elements."""
        pairs = list(zip(self.recurrence.variables, self.segment_variables, strict=True))[self.state_count :]
        return [
            y if x.role == "shared" else self.encoding.declare_variable(x.dtype, x.may_be_infinite, x.may_be_infinite)
            for x, y in pairs
        ]

    def declare_state(self, infinite: Sequence[tuple[bool, bool]]) -> list[ExtendedReal]:
        """Returns an arbitrary symbolic state. `infinite` states for each variable whether it may be (+inf, -inf)."""
        return [
            self.encoding.declare_variable(x.dtype, *infinity_flags)
            for x, infinity_flags in zip(self.recurrence.variables, infinite, strict=False)
        ]

    def apply_steps(self, state: Sequence[ExtendedReal], *elements: Sequence[ExtendedReal]) -> Sequence[ExtendedReal]:
        """Returns the state after one step from `state` for each of `elements`, in order."""
        for element in elements:
            state = self.encoding.encode_step(self.recurrence.steps, state, element)
        return state

    def encode_noncommutativity(self, state: Sequence[ExtendedReal]) -> Formula:
        """Returns the formula that two steps from `state` give different or undefined results in the two orders."""
        x, y = self.declare_element(), self.declare_element()
        pairs = zip(self.apply_steps(state, x, y), self.apply_steps(state, y, x), strict=True)
        return logical_or(*(logical_or(u.is_undefined, v.is_undefined, logical_not(is_equal(u, v))) for u, v in pairs))

    def list_candidate_predicates(self, state: Sequence[ExtendedReal]) -> list[Formula]:
        """Returns the candidate predicates of the invariant, applied to `state`.

        Predicates `2 * i` and `2 * i + 1` state that variable i is not +inf and not -inf.
        """
        zero, one = self.encoding.zero, self.encoding.one
        predicates = [logical_not(flag) for x in state for flag in (x.is_positive_infinity, x.is_negative_infinity)]
        for x, start in zip(state, self.initial_state, strict=True):
            predicates += [logical_not(is_less(x, bound)) for bound in (zero, one, start)]
            predicates += [logical_not(is_less(bound, x)) for bound in (zero, one, start)]
            predicates += [x.is_positive, logical_or(is_equal(x, zero), logical_not(is_less(x, one)))]
        for (x, x_start), (y, y_start) in permutations(zip(state, self.initial_state, strict=True), 2):
            predicates += [
                logical_not(is_less(x, y)),
                logical_or(logical_not(is_equal(x, x_start)), is_equal(y, y_start)),
            ]
        return predicates


def _filter_provable_predicates(
    solver: _Solver,
    execution: _SymbolicExecution,
    assumption: Formula,
    state: Sequence[ExtendedReal],
    predicate_indices: list[int],
) -> list[int]:
    """Returns those of `predicate_indices` whose predicates provably hold for `state` under `assumption`."""
    predicates = execution.list_candidate_predicates(state)
    while predicate_indices:
        proved, model = solver.solve(
            execution.encoding, assumption, logical_not(logical_and(*(predicates[i] for i in predicate_indices)))
        )
        if proved:
            break
        satisfied_indices = [
            i for i in predicate_indices if model is not None and _is_true_in_model(model, predicates[i])
        ]
        if model is None or satisfied_indices == predicate_indices:
            return [
                i
                for i in predicate_indices
                if solver.solve(execution.encoding, assumption, logical_not(predicates[i]))[0]
            ]
        predicate_indices = satisfied_indices
    return predicate_indices


def _is_true_in_model(model: z3.ModelRef, predicate: Formula) -> bool:
    return predicate if isinstance(predicate, bool) else not z3.is_false(model.eval(predicate, model_completion=True))


def _declare_reachable_state(
    execution: _SymbolicExecution, predicate_indices: Sequence[int]
) -> tuple[list[ExtendedReal], Formula]:
    """Returns an arbitrary state, and the formula that it satisfies the predicates at `predicate_indices`."""
    state = execution.declare_state(
        [(2 * i not in predicate_indices, 2 * i + 1 not in predicate_indices) for i in range(execution.state_count)]
    )
    predicates = execution.list_candidate_predicates(state)
    return state, logical_and(*(predicates[i] for i in predicate_indices))


def _infer_invariant(solver: _Solver, recurrence: Recurrence, only_finiteness: bool) -> list[int]:
    """Returns the indices of the largest inductive set of candidate predicates that hold after the first step.

    If `only_finiteness` is set, only the predicates that exclude infinities are candidates.
    """
    execution = _SymbolicExecution(recurrence)
    candidates = range(
        2 * execution.state_count
        if only_finiteness
        else len(execution.list_candidate_predicates(execution.initial_state))
    )
    predicate_indices = _filter_provable_predicates(
        solver,
        execution,
        True,
        execution.apply_steps(execution.initial_state, execution.declare_element()),
        list(candidates),
    )
    while True:
        execution = _SymbolicExecution(recurrence)
        state, assumption = _declare_reachable_state(execution, predicate_indices)
        preserved_indices = _filter_provable_predicates(
            solver, execution, assumption, execution.apply_steps(state, execution.declare_element()), predicate_indices
        )
        if preserved_indices == predicate_indices:
            return predicate_indices
        predicate_indices = preserved_indices


def _prove_commutativity_on_invariant(solver: _Solver, recurrence: Recurrence, only_finiteness: bool) -> bool:
    """Returns whether two steps provably commute on every state that satisfies the inferred invariant."""
    execution = _SymbolicExecution(recurrence)
    state, assumption = _declare_reachable_state(execution, _infer_invariant(solver, recurrence, only_finiteness))
    undefined = logical_or(*(x.is_undefined for x in execution.apply_steps(state, execution.declare_element())))
    return solver.solve(
        execution.encoding, assumption, logical_or(undefined, execution.encode_noncommutativity(state))
    )[0]


@lru_cache(maxsize=1024)
def prove_commutativity(recurrence: Recurrence) -> bool:
    """Returns whether z3 proves that `recurrence` is independent of element order. False is not a refutation."""
    if not _is_tractable(recurrence):
        return False
    solver, execution = _Solver(recurrence), _SymbolicExecution(recurrence)
    undefined = logical_or(
        *(x.is_undefined for x in execution.apply_steps(execution.initial_state, execution.declare_element()))
    )
    if not solver.solve(
        execution.encoding, logical_or(undefined, execution.encode_noncommutativity(execution.initial_state))
    )[0]:
        return False
    return _prove_commutativity_on_invariant(solver, recurrence, True) or _prove_commutativity_on_invariant(
        solver, recurrence, False
    )


def _get_model_value(model: z3.ModelRef, x: ExtendedReal) -> float:
    """Returns the float that `model` assigns to `x`."""
    if _is_true_in_model(model, x.is_infinite):
        return math.inf if _is_true_in_model(model, x.is_positive_infinity) else -math.inf
    value = model.eval(x.real, model_completion=True)
    return float((value.approx(20) if z3.is_algebraic_value(value) else value).as_fraction())


def find_candidate_sequences(recurrence: Recurrence) -> Iterator[list[list[float]]]:
    """Yields short sequences of elements for which swapping the last two may change the result of `recurrence`.

    Each element is a list with one number for each variable.
    """
    if not _is_tractable(recurrence):
        return
    solver = _Solver(recurrence)
    for length in (2, 3, 4):
        execution = _SymbolicExecution(recurrence)
        *prefix, x, y = elements = [execution.declare_element() for _ in range(length)]
        state = execution.apply_steps(execution.initial_state, *prefix)
        u, v = execution.apply_steps(state, x, y)[0], execution.apply_steps(state, y, x)[0]
        is_distinguishable = logical_or(
            logical_not(logical_and(u.is_finite, v.is_finite)), z3.Abs(u.real - v.real) > 0.01
        )
        magnitude_bounds = [z3.Abs(number.real) <= _MAX_ELEMENT_MAGNITUDE for element in elements for number in element]
        _, model = solver.solve(
            execution.encoding,
            logical_not(is_equal(u, v)),
            is_distinguishable,
            logical_not(logical_or(u.is_undefined, v.is_undefined)),
            *magnitude_bounds,
        )
        if model is not None:
            yield [
                [_get_model_value(model, number) for number in [*execution.initial_state, *element]]
                for element in elements
            ]
