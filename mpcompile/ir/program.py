"""The IR program that elaboration produces: its interface, its values and their source locations."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from mpcompile.diagnostics import Span
from mpcompile.ir.specialize_mode import specialize_mode
from mpcompile.ir.traversal import rebuild_values, topological_sort
from mpcompile.ir.value import Value

GeometricType = Literal["plain", "point", "vector", "eigenvector"]


@dataclass(frozen=True)
class SourceLocation:
    """A location in the source that produced a value."""

    span: Span
    call_stack: tuple[tuple[str, Span], ...] = ()
    """The enclosing calls, outermost first, each as the callee's name and the span of the call."""
    allowed_codes: frozenset[str] = frozenset()
    """The diagnostic codes that `@allow` suppresses at this location."""


@dataclass(frozen=True)
class Port:
    """A program input or output. For an edge set, `value` is its domain."""

    name: str
    value: Value
    geometric_type: GeometricType = "plain"
    default: Value | None = None
    """For an optional input: its default, a value of the same type."""
    location: SourceLocation | None = field(default=None, compare=False)
    optional: bool = False
    """Whether the input may be omitted. Without a `default`, omitting it requires elaborating the spec again."""
    source_input_name: str | None = None
    """For the destination half of a bipartite input, such as `x_dst`: the name of the source half, `x`."""


@dataclass(frozen=True)
class Init:
    """A parameter's initialiser.

    `numbers` holds one number or one per element for `constant`, the standard deviation for `normal`, and the two
    bounds for `uniform`.
    """

    kind: Literal["constant", "normal", "uniform"]
    numbers: tuple[float, ...]


@dataclass(frozen=True)
class Parameter:
    """A trainable parameter or a buffer."""

    key: str
    """The key in the `state_dict`, which is also the `name` attribute of `value`."""
    value: Value
    init: Init
    trainable: bool = True
    update: Value | None = None
    """For a buffer: its new value after a call in training mode."""
    location: SourceLocation | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Binding:
    """A name that a source statement binds to a value."""

    name: str
    statement: str
    value: Value
    location: SourceLocation


@dataclass(frozen=True)
class Program:
    name: str
    inputs: tuple[Port, ...]
    """The inputs in declaration order, including named edge sets. The default set `edges` is not listed."""
    parameters: tuple[Parameter, ...]
    outputs: tuple[Port, ...]
    bindings: tuple[Binding, ...] = field(default=(), compare=False)
    locations: Mapping[Value, tuple[SourceLocation, ...]] = field(default_factory=dict, compare=False)
    """The source locations of each value. Equal expressions are one value, so it can have several."""
    input_order: tuple[str, ...] = ()
    """The input names in order, if the spec also declares the position of `edges` or `batch` among them."""
    aliases: tuple[tuple[str, str], ...] = ()
    """Pairs of an additional `state_dict` prefix and the prefix whose weights it aliases."""
    layer_prefixes: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    """Pairs of a layer passed as a hyperparameter, such as `convs.0`, and each prefix assigned to it."""

    @property
    def roots(self) -> list[Value]:
        """The outputs, then the buffer updates."""
        return [port.value for port in self.outputs] + [p.update for p in self.parameters if p.update]

    @cached_property
    def instructions(self) -> Sequence[Value]:
        """The values that `roots` depend on, in topological order."""
        return topological_sort(self.roots)

    def rewrite_values(self, rewrite: Callable[[Sequence[Value]], Mapping[Value, Value]]) -> Program:
        """Returns the program with its values replaced as in the mapping `rewrite(roots)`.

        Bindings and source locations move to the replacements, and are dropped for values that the mapping lacks.
        """
        mapping = rewrite(self.roots)
        new_locations: dict[Value, tuple[SourceLocation, ...]] = {}
        for value, locations in self.locations.items():
            if value in mapping:
                new_locations[mapping[value]] = (
                    tuple(dict.fromkeys(new_locations[mapping[value]] + locations))
                    if mapping[value] in new_locations
                    else locations
                )
        return replace(
            self,
            outputs=tuple(replace(port, value=mapping[port.value]) for port in self.outputs),
            parameters=tuple(replace(p, update=mapping[p.update]) if p.update else p for p in self.parameters),
            bindings=tuple(
                Binding(x.name, x.statement, mapping[x.value], x.location) for x in self.bindings if x.value in mapping
            ),
            locations=new_locations,
        )

    def specialize_mode(self, training: bool) -> Program:
        """Returns the program for one mode. If `training` is false, it has no buffer updates."""
        parameters = self.parameters if training else tuple(replace(p, update=None) for p in self.parameters)
        return replace(self, parameters=parameters).rewrite_values(lambda roots: specialize_mode(roots, training))

    def with_defaults(self, absent: Container[str]) -> Program:
        """Returns the program in which the optional inputs named in `absent` are replaced by their defaults."""
        program = self
        for port in reversed(self.inputs):
            if port.default and port.name in absent:
                program = program.replace_values({port.value: port.default})
                program = replace(program, inputs=tuple(other for other in program.inputs if other is not port))
        return program

    def replace_values(self, replacements: Mapping[Value, Value]) -> Program:
        """Returns the program with each key of `replacements` substituted by its value."""
        return self.rewrite_values(
            lambda roots: rebuild_values(roots, lambda value, args: value.with_operands(*args), replacements)
        )
