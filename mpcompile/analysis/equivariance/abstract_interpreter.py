"""The abstract interpreter shared by the geometric and eigenvector checks.

Each subclass handles one group of input transformations, and computes for every value an abstract state that describes
how the value transforms. The state `None` means that the value is invariant and nothing else is known. If an op has no
transfer function, or its transfer function cannot describe the result, that value and all its dependents are top.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from mpcompile.ir import Port, Program, Value
from mpcompile.ir import build as b
from mpcompile.ir.ops.control_flow import make_block_arguments
from mpcompile.ir.stages import CORE
from mpcompile.ir.traversal import topological_sort
from mpcompile.ir.variables import find_differentiated

S = TypeVar("S")
TransferFunction = Callable[..., Any]
"""`rule(interpreter, value, *operand_states)` returns the state of `value` or raises `UnprovableError`."""

_MAX_FIXPOINT_ITERATIONS = 8

POINTWISE_OPS = [name for name, op in CORE.ops.items() if op.category == "element"]
LINEAR_SEGMENT_OPS = ["gather", "spread", "mean", "match"]
"""Each feature of the result is a linear function of that feature of the first argument. So is a `sum`."""
PER_FEATURE_OPS = ["reduce", "peak", "softmax", "kth"]
INVARIANT_OPERAND_OPS = [
    *("input", "param", "const", "seed", "random", "slot", "lane", "count", "rank", "position", "total", "size"),
    *("table_rows", "as_rows", "as_table", "checked", "nodes", "graphs", "edges", "src", "dst", "batch", "ids"),
    *("self_loops", "place", "reverse", "filter", "sample", "origin", "pairs", "distance", "random_walk"),
    *("eigenvectors", "eigenvalues"),
]
"""Ops that require invariant operands. The sum over all rows is one, since each graph transforms independently."""


class UnprovableError(Exception):
    """Raised when the abstract domain cannot describe how a value transforms."""


def require_provable(condition: object) -> None:
    """Raises `UnprovableError` unless `condition` is true."""
    if not condition:
        raise UnprovableError


@dataclass(frozen=True)
class Violation:
    value: Value
    """The operation at which the symmetry was lost."""
    output: Port | None = None
    """The output, if the value's state is valid but does not match the output's declared geometric type."""


Violations = tuple[Violation, ...]


def _merge_violations(groups: Iterator[Violations]) -> Violations:
    """Returns the violations of all `groups` in order, without duplicates."""
    return tuple(dict.fromkeys(violation for group in groups for violation in group))


class AbstractInterpreter(ABC, Generic[S]):
    """The base class of the checks. `S` is the abstract state, and `rules` maps each op to its transfer function."""

    code: ClassVar[str]
    rules: ClassVar[dict[str, TransferFunction]]
    always_evaluated_ops: ClassVar[tuple[str, ...]] = ("const",)
    """The ops whose transfer function runs even when the states of all operands are None."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.order = program.instructions
        self.gradient_variables = {y.args[1] for y in self.order if y.op == "grad"}
        """The values that a `grad` differentiates by. They are perturbed freely, so their definitions are ignored."""
        self.source_states: dict[Value, S] = {}
        self.top_level_values = set(self.order)
        """The values that are not in the body of a fold or a scan."""
        self._differentiated = find_differentiated(self.order)

    def is_differentiated(self, y: Value) -> bool:
        """Returns whether a `grad` may pass through `y`. A proof must then hold for its derivative rule too."""
        return y in self._differentiated if y in self.top_level_values else bool(self.gradient_variables)

    @abstractmethod
    def is_invariant(self, state: S) -> bool:
        """Returns whether a value with `state` is unchanged by every transformation of the group."""

    @abstractmethod
    def matches_output_type(self, port: Port, state: S | None) -> bool:
        """Returns whether a value with `state` transforms as the geometric type of output `port` requires."""

    @abstractmethod
    def join_states(self, y: Value, old: S | None, new: S | None) -> S | None:
        """Returns a state of `y` that covers `old` and `new`. It is the object `old` if that already covers both."""

    def is_regular(self, y: Value, state: S) -> bool:
        """Returns False if `state` is only valid as an intermediate, such as one coordinate of a vector.

        `y` is then reported as the origin of any violation that depends on it.
        """
        return True

    def refine_state(self, y: Value, state: S | None) -> S | None:
        """Returns the state to store for `y`, given the `state` that its transfer function computed."""
        return state

    def rebind_state(self, y: Value, state: S | None) -> S | None:
        """Returns the state of `y`, a distinct value that transforms in the same way as a value with `state`."""
        return state

    def get_constant_exponent(self, power: Value) -> float | None:
        """Returns the exponent of `power`, or None if it is not a constant or a `grad` differentiates by it."""
        number = b.get_scalar_constant(power.args[1])
        return (
            None
            if number is None or not self.gradient_variables.isdisjoint(topological_sort(power.args[1:]))
            else number
        )

    def require_invariant(self, y: Value, *states: S | None) -> None:
        """Raises `UnprovableError` unless all `states` are invariant. As a transfer function, it gives None."""
        require_provable(all(state is None or self.is_invariant(state) for state in states))

    def transfer_loop(self, y: Value, index: None, *operand_states: S | None) -> S | None:
        """Returns the state of the fold or scan `y`: a fixed point that holds initially and after every step."""
        steps = y.attrs.get("steps") or (y.attrs["step"],)
        block_arguments = make_block_arguments(y.args[1:])
        states = [
            self.rebind_state(x, state) for x, state in zip(block_arguments, operand_states[: len(steps)], strict=False)
        ]
        for _ in range(_MAX_FIXPOINT_ITERATIONS):
            body = _ForwardPass(
                self,
                topological_sort(steps),
                dict(zip(block_arguments, [*states, *operand_states[len(steps) :]], strict=True)),
            )
            require_provable(not body.top_origins)
            joined = [
                self.join_states(x, old, body.states[step])
                for x, old, step in zip(block_arguments, states, steps, strict=False)
            ]
            if all(new is old for new, old in zip(joined, states, strict=True)):
                return self.rebind_state(y, states[y.attrs.get("state", 0)])
            states = joined
        raise UnprovableError

    def find_violations(self) -> Violations:
        """Interprets the program and returns the violations that affect its outputs and buffer updates."""
        forward_pass = _ForwardPass(self, self.order, self.source_states)
        buffers = [Port(p.key, p.update, location=p.location) for p in self.program.parameters if p.update]
        return _merge_violations(forward_pass.check_output(port) for port in [*self.program.outputs, *buffers])


class _ForwardPass(Generic[S]):
    """Computes the states of the values in `order`, starting from `initial_states`."""

    def __init__(
        self, interpreter: AbstractInterpreter[S], order: Sequence[Value], initial_states: Mapping[Value, S | None]
    ) -> None:
        self.interpreter = interpreter
        self.states: dict[Value, S | None] = {}
        self.top_origins: dict[Value, Violations] = {}
        """For each value that is top, the violations that caused it."""
        self.candidate_origins: dict[Value, Violations] = {}
        """For each value with an irregular state, the violations to report if a dependent value becomes top."""
        for y in order:
            try:
                require_provable(not any(x in self.top_origins for x in y.args))
                state = self.states[y] = interpreter.refine_state(
                    y, initial_states[y] if y in initial_states else self._apply_transfer_function(y)
                )
            except UnprovableError:
                self.top_origins[y] = self._find_origins(y)
            else:
                if state is not None and not interpreter.is_regular(y, state):
                    self.candidate_origins[y] = self._find_origins(y)

    def _apply_transfer_function(self, y: Value) -> S | None:
        require_provable(y.op in self.interpreter.rules)
        states = [self.states[x] for x in y.args]
        if y.row_numel == 0 or (
            y.op not in self.interpreter.always_evaluated_ops and all(state is None for state in states)
        ):
            return None
        result: S | None = self.interpreter.rules[y.op](self.interpreter, y, *states)
        return result

    def _find_origins(self, y: Value) -> Violations:
        """Returns the violations recorded for the operands of `y`, or a new one at `y` if there are none."""
        return _merge_violations(self.top_origins.get(x) or self.candidate_origins.get(x, ()) for x in y.args) or (
            Violation(y),
        )

    def check_output(self, port: Port) -> Violations:
        """Returns the violations that affect output `port`; none if it transforms as its geometric type requires."""
        y = port.value
        with suppress(UnprovableError):
            if y not in self.top_origins and self.interpreter.matches_output_type(port, self.states[y]):
                return ()
        return self.top_origins.get(y) or self.candidate_origins.get(y) or (Violation(y, port),)


def dispatch_on_reduction_type(sum_rule: TransferFunction, other_rule: TransferFunction) -> TransferFunction:
    """Returns a transfer function for a reduction op that calls `sum_rule` for a sum and `other_rule` otherwise."""
    return lambda interpreter, y, *states: (sum_rule if y.attrs["kind"] == "sum" else other_rule)(
        interpreter, y, *states
    )


def get_spatial_ports(program: Program) -> list[Port]:
    """Returns the inputs and outputs of `program` that are declared `point` or `vector`."""
    return [port for port in (*program.inputs, *program.outputs) if port.geometric_type in ("point", "vector")]


def find_eigenvector_sources(program: Program) -> list[Value]:
    """Returns the inputs of `program` that are declared `eigenvector`, followed by its `eigenvectors` ops."""
    inputs = [port.value for port in program.inputs if port.geometric_type == "eigenvector"]
    return inputs + [y for y in program.instructions if y.op == "eigenvectors"]
