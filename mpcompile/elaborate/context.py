"""Holds the state of one elaboration, of one call within it, and of one statement."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mpcompile.diagnostics import Diagnostic, Span, SpecError
from mpcompile.elaborate.errors import MAX_DEPTH, MAX_ERRORS, MAX_STEPS, TOO_MANY_STEPS, ElaborationError
from mpcompile.elaborate.modules import load_prelude
from mpcompile.elaborate.outline import SubmoduleCall, SubmoduleOutline, list_prefixes
from mpcompile.elaborate.static_values import Declaration, DeclarationPath, Layer, collect_ir_values
from mpcompile.elaborate.type_checks import check_shape_limits
from mpcompile.elaborate.variables import VariableState, make_distinct
from mpcompile.ir import Binding, Parameter, Port, SourceLocation, Value, make
from mpcompile.ir import build as b
from mpcompile.ir.value import Shape


@dataclass
class ElaborationContext:
    """The options of one model's elaboration, and the state that all its calls share."""

    input_shapes: Mapping[str, Shape] = field(default_factory=dict)
    absent_inputs: frozenset[str] = frozenset()
    suppressed_codes: frozenset[str] = frozenset()
    errors: dict[Span, Diagnostic] = field(default_factory=dict)
    failure_count: int = 0
    inputs: list[Port] = field(default_factory=list)
    input_order: list[str] = field(default_factory=list)
    """The names of the inputs, including `edges` and `batch` where the spec declares them."""
    open_inputs: list[str] = field(default_factory=list)
    """The names of the inputs whose feature shapes the hyperparameters do not determine."""
    parameters: dict[str, Parameter] = field(default_factory=dict)
    parameter_count: int = 0
    key_owners: dict[str, DeclarationPath] = field(default_factory=dict)
    """The path of the declaration that owns each `state_dict` key."""
    layers: dict[DeclarationPath, Layer] = field(default_factory=dict)
    """The layer instances that have a key."""
    used_layers: set[DeclarationPath] = field(default_factory=set)
    """The instances that were called, or that a `param` stored under a new key."""
    original_layers: list[Layer] = field(default_factory=list)
    """For each `copy` that changed hyperparameters: the unchanged instance, which determines the copy's weights."""
    aliases: dict[str, str] = field(default_factory=dict)
    bindings: list[Binding] = field(default_factory=list)
    locations: dict[Value, dict[SourceLocation, None]] = field(default_factory=dict)
    variables: VariableState = field(default_factory=VariableState)
    rng_stream_count: int = 0
    step_count: int = 0
    nesting_depth: int = 0
    outline: SubmoduleOutline = field(default_factory=SubmoduleOutline)
    keyed_bindings: list[tuple[str | None, Binding]] = field(default_factory=list)
    """The bindings that statements made, each with the key of the layer that contains the statement."""
    modes: Mapping[str, bool] = field(default_factory=dict)
    observed_keys: frozenset[str] = frozenset()
    current_key: str = ""
    """The key of the innermost submodule that is being called."""
    called_keys: set[str] = field(default_factory=set)
    observed_calls: list[SubmoduleCall] = field(default_factory=list)
    """The distinct calls of the submodules in `observed_keys`, in the order in which they returned."""
    replaced_digests: dict[str, str] = field(default_factory=dict)
    """For each key at which a description replaced what the spec constructs: a digest of the latter."""
    removed_keys: list[str] = field(default_factory=list)
    """The keys at which the spec constructs a layer and the model has no submodule."""


@dataclass
class SetContext:
    """Describes what set functions range over in one statement, or in the body of an aggregator or a fold."""

    keyword: str
    edges: Value | None = None
    """The statement's edge set, or None until it is resolved."""
    is_ambiguous: bool = False
    """Whether the body has named another edge set, so that the statement must not default to `edges`."""
    index: Value | None = None
    """In an aggregator or a fold: the index that maps each element to its set."""
    results: set[Value] = field(default_factory=set)
    """The results of the statement's set functions. These are implicitly broadcast to the elements of their sets."""
    valid_if_empty: set[Value] = field(default_factory=set)
    """In an aggregator: the results that `even_if_empty` marked as valid for an empty set."""


@dataclass
class Argument:
    value: Any
    span: Span


@dataclass
class Arguments:
    positional: list[Argument]
    named: dict[str, Argument]
    forwards_inputs: bool = False
    """Whether the call has a `...`, which makes the inputs that it omits inputs of the caller."""

    @property
    def all(self) -> list[Argument]:
        return [*self.positional, *self.named.values()]


@dataclass(eq=False)
class CallFrame:
    """The state of one call of a declaration."""

    context: ElaborationContext
    declaration: Declaration
    span: Span
    """The source span that is being evaluated."""
    parent: CallFrame | None = None
    call_stack: tuple[tuple[str, Span], ...] = ()
    suppressed_codes: frozenset[str] = frozenset()
    layer: Layer | None = None
    pending_arguments: Arguments | None = None
    """The arguments that no `input` has consumed yet. None in the outermost call, whose inputs are the program's."""
    names: dict[str, Any] = field(default_factory=dict)
    domains: dict[str, Value | None] = field(default_factory=dict)
    """The domains bound to `node`, `edge` and the names that `nodes` declares. An unbound name maps to None."""
    set_context: SetContext = field(default_factory=lambda: SetContext("let"))
    loop_indices: tuple[int, ...] = ()
    """The iteration index of each enclosing `for`."""
    first_other_edges_line: float = math.inf
    """The first line that names an edge set other than `edges`."""
    input_names: list[str] = field(default_factory=list)
    input_shapes: dict[str, Shape] = field(default_factory=dict)
    forwarded_arguments: dict[str, Argument | None] = field(default_factory=dict)
    """The argument for each input that is forwarded to the calls with a `...`."""
    open_sizes: set[str] = field(default_factory=set)
    """The size names that were bound from the shape of a value."""
    outputs: dict[str, Port] = field(default_factory=dict)

    def resolve_edges(self) -> Value:
        """Returns the default edge set, and binds it to the caller's or the program's if it is still unbound."""
        edges = self.domains.get("edge") or (self.parent.resolve_edges() if self.parent else b.edges())
        self.domains["edge"] = edges
        return edges

    def resolve_nodes(self) -> Value:
        """Returns the default node set. If unbound, binds it to the default edges' destinations or the caller's."""
        edges = self.domains.get("edge")
        nodes = self.domains.get("node") or (edges and edges.endpoints[1])
        self.domains["node"] = nodes = nodes or (self.parent.resolve_nodes() if self.parent else b.nodes())
        return nodes

    @property
    def can_train(self) -> bool:
        """False inside a submodule that is in evaluation mode while others are in training mode."""
        modes = self.context.modes
        return next((modes[key] for key in list_prefixes(self.context.current_key) if key in modes), True)

    def select_by_mode(self, training: Value, evaluation: Value) -> Value:
        """Returns a value that equals `training` in training mode and `evaluation` otherwise."""
        return make("phase", training, evaluation) if self.can_train else make_distinct(self, evaluation)

    def allocate_rng_stream(self) -> int:
        """Returns a new identifier for the random number stream of one `dropout` or `sample`."""
        self.context.rng_stream_count += 1
        return self.context.rng_stream_count

    def get_location(self) -> SourceLocation:
        """Returns the current source location. Inside a prelude function it is the location of the call."""
        span, calls, frame = self.span, self.call_stack, self
        while frame.parent and frame.declaration.keyword == "fn" and frame.declaration.module is load_prelude():
            span, calls, frame = calls[-1][1], calls[:-1], frame.parent
        return SourceLocation(span, calls, self.suppressed_codes | self.context.suppressed_codes)

    def record_location(self, result: Any, *operands: Any) -> Any:
        """Records the current location for every value between `operands` and `result`, and returns `result`.

        It also checks the shape limits of `result`, and charges the new values to the step budget.
        """
        stack = collect_ir_values([result])
        if not stack:
            return result
        operand_values = collect_ir_values(operands)
        # IR constructors fold these ops away, so `result` may use their operands directly.
        seen = {*operand_values, *(x.args[0] for x in operand_values if x.op in ("reshape", "transpose"))}
        location, locations = self.get_location(), self.context.locations
        for root in stack:
            if root.dtype != "domain":
                check_shape_limits(root.shape)
        while stack:
            if (value := stack.pop()) not in seen:
                seen.add(value)
                locations.setdefault(value, {})[location] = None
                self.consume_budget(1 + (value.row_numel // 1000 if value.op == "const" else 0))
                stack.extend(x for x in value.args if x.dtype != "domain" or x not in locations)
        return result

    def bind_name(self, name: str, value: Any, statement: str) -> None:
        """Binds `name` to `value`. An IR value is also recorded as a binding made by the keyword `statement`."""
        self.names[name] = value
        if isinstance(value, Value):
            self.context.bindings.append(Binding(name, statement, value, self.get_location()))
            self.context.keyed_bindings.append((self.layer.key if self.layer else None, self.context.bindings[-1]))
            if value.category == "edges":
                self.record_edge_set(value)

    def record_edge_set(self, edges: Value) -> None:
        """Records that the current line names `edges`. If that is not the default set, later lines need `over`."""
        if edges is not self.domains.get("edge"):
            self.first_other_edges_line = min(self.first_other_edges_line, self.span.line)

    def consume_budget(self, steps: int) -> None:
        """Adds `steps` to the step count, and raises `SpecError` once it exceeds `MAX_STEPS`."""
        self.context.step_count += steps
        if self.context.step_count > MAX_STEPS:
            raise self._make_fatal_error(
                ElaborationError("limit", TOO_MANY_STEPS, "check the counts of its loops and how its layers nest")
            )

    @contextmanager
    def enter_span(self, span: Span) -> Iterator[None]:
        """Makes `span` the current span within the block, and assigns it to errors that have no span.

        Each entry consumes one step, and counts toward `MAX_DEPTH`.
        """
        outer, self.span = self.span, span
        self.context.nesting_depth += 1
        try:
            self.consume_budget(1)
            if self.context.nesting_depth > MAX_DEPTH:
                message = f"expressions, blocks and calls nest more than {MAX_DEPTH} deep"
                raise self._make_fatal_error(
                    ElaborationError("limit", message, "look for a function that is passed to itself")
                )
            yield
        except ElaborationError as error:
            error.span = error.span or span
            raise
        finally:
            self.span = outer
            self.context.nesting_depth -= 1

    def iterate_frames(self) -> Iterator[CallFrame]:
        """Yields this frame and then its callers, innermost first."""
        frame: CallFrame | None = self
        while frame:
            yield frame
            frame = frame.parent

    def skip_prelude_calls(self, span: Span) -> tuple[Span, list[tuple[str, Span]]]:
        """Returns `span`, or the innermost call site outside the prelude, with the call stack at that point."""
        calls = list(self.call_stack)
        while calls and span.file == load_prelude().source.file:
            span = calls.pop()[1]
        return span, calls

    def report_error(self, error: ElaborationError) -> None:
        """Records `error` as a diagnostic, at most one per span. Raises `SpecError` at `MAX_ERRORS` diagnostics."""
        span, calls = self.skip_prelude_calls(error.span or self.span)
        self.context.failure_count += 1
        self.context.errors.setdefault(span, _make_diagnostic(error, span, calls))
        if len(self.context.errors) >= MAX_ERRORS:
            raise SpecError(self.context.errors.values())

    def _make_fatal_error(self, error: ElaborationError) -> SpecError:
        """Reports `error` in place of any other at the current span, and returns a `SpecError` with all errors."""
        self.context.errors.pop(self.span, None)
        self.report_error(error)
        return SpecError(self.context.errors.values())


def _make_diagnostic(error: ElaborationError, span: Span, calls: Sequence[tuple[str, Span]]) -> Diagnostic:
    shown = calls if len(calls) <= 3 else [calls[0], *calls[-2:]]
    related = tuple((call_span, f"in this call of `{name}`") for name, call_span in dict.fromkeys(reversed(shown)))
    notes = (("help", error.fix),) if error.fix else ()
    return Diagnostic(error.code, error.message, span, notes=notes, related=related)
