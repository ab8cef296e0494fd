"""Builds the source of a Triton kernel, and estimates its register pressure."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mpcompile.backends.triton.function import NAME, Function
from mpcompile.backends.triton.precision import get_parameter_type
from mpcompile.ir import Value
from mpcompile.ir.value import Shape

_VARIABLE_PATTERN = re.compile(r"\bt\d+\b")


class TiledAxis(int):
    """The size of a feature axis of which a program holds `tile_size` elements, from the variable `column` on."""

    tile_size: int


@dataclass
class Section:
    """An indented block of source. Until it is added to its parent, the parent can gain lines that run before it."""

    source: Source
    header: str
    lines: list[str | Section] = field(default_factory=list)

    def add_lines(self, *lines: str | Section) -> None:
        self.lines += lines

    def emit_assignment(self, expression: str, words: int = 0) -> str:
        """Assigns `expression` to a new variable that takes `words` words for each lane, and returns its name."""
        name = self.source.make_variable(words)
        self.add_lines(f"{name} = {expression}")
        return name

    def make_child(self, header: str) -> Section:
        """Returns a new section under `header`, which the caller adds to this one when it is complete."""
        return Section(self.source, header)

    def hoist_loads(self) -> None:
        """Moves loads and their address computations to the start, since the assembler moves none past a barrier."""
        needed: set[str] = set()
        hoisted: list[str] = []
        remaining: list[str] = []
        for line in reversed(self.lines):
            assert isinstance(line, str)
            is_hoisted = "tl.load(" in line or line.partition(" = ")[0] in needed
            needed.update(_VARIABLE_PATTERN.findall(line) if is_hoisted else ())
            (hoisted if is_hoisted else remaining).append(line)
        self.lines = [*reversed(hoisted), *reversed(remaining)]

    def render_lines(self) -> Iterator[str]:
        yield self.header
        for line in self.lines:
            yield from (f"    {x}" for x in (line.render_lines() if isinstance(line, Section) else [line]))


class Source:
    """The source of one Triton kernel under construction, with its arguments and variables."""

    def __init__(
        self, bits: int, requires_bitwise_recompute: Container[Value] = (), absorbed: Container[Value] = ()
    ) -> None:
        """Creates an empty kernel whose floats have `bits` bits.

        A value in `requires_bitwise_recompute` is bitwise equal in every kernel that computes it. An `absorbed` matmul
        reads as zero, since it has been accumulated into another term of the only sum that reads it.
        """
        self.bits, self.requires_bitwise_recompute, self.absorbed = bits, requires_bitwise_recompute, absorbed
        self.types = {"float": f"tl.float{bits}", "int": "tl.int64", "bool": "tl.int1"}
        self.load_conversions = {"float": f".to(tl.float{bits})", "int": "", "bool": " != 0"}
        self.tiled_axis: TiledAxis | None = None
        """The tiled axis, which replaces every feature axis of the same size."""
        self.words: dict[str, int] = {}
        self.resident_weight_count = 0
        """The number of weights that the matmuls in loops would keep in shared memory."""
        self.arguments: dict[Value, str] = {}
        self.top = Section(self, "")
        self._constants: dict[str, str] = {}

    def make_variable(self, words: int) -> str:
        """Returns the name of a new variable that takes `words` 32-bit words for each lane."""
        name = f"t{len(self.words)}"
        self.words[name] = words
        return name

    def get_argument(self, x: Value) -> str:
        """Returns the name of the parameter that passes `x`, and adds the parameter at its first use."""
        return self.arguments.setdefault(x, f"{'n' if x.dtype == 'domain' else 'a'}{len(self.arguments)}")

    def emit_constant(self, expression: str) -> str:
        """Returns a variable that is assigned `expression` once, at the start of the kernel."""
        if expression not in self._constants:
            self._constants[expression] = self.top.emit_assignment(expression)
        return self._constants[expression]

    def count_words(self, dtype: str) -> int:
        """Returns the number of 32-bit words in one element of `dtype`."""
        return {"float": self.bits // 32, "int": 2, "bool": 1}[dtype]

    def get_shape(self, x: Value) -> Shape:
        """Returns the shape of `x`, with `tiled_axis` substituted for each axis of its size."""
        return tuple(self.tiled_axis if self.tiled_axis and n == self.tiled_axis else n for n in x.shape)

    def build_function(self, parameters: Mapping[str, str], warps: int, stages: int = 1, **constants: Any) -> Function:
        """Returns the kernel, which takes the arguments, then `parameters` (names and types), then `constants`."""
        types = {name: get_parameter_type(x, self.bits) for x, name in self.arguments.items()} | dict(parameters)
        names = [name + ": tl.int64" * (x == "i64") for name, x in types.items()]
        self.top.header = f"def {NAME}({', '.join(names + [f'{name}: tl.constexpr' for name in constants])}):"
        text = "\n".join(self.top.render_lines()) + "\n"
        return Function(text, tuple(types.values()), warps, tuple(constants.values()), stages)

    def estimate_register_pressure(self) -> int:
        """Returns the maximum number of words for each lane that are live at one line.

        A variable that a loop reads from outside is live until the end of the loop.
        """
        lines = list(self.top.render_lines())
        spans: dict[str, tuple[int, int]] = {}
        for i, line in enumerate(lines):
            spans.update({name: (spans.get(name, (i,))[0], i) for name in _VARIABLE_PATTERN.findall(line)})
        for start, stop in _find_loop_spans(lines):
            spans.update({name: (i, stop) for name, (i, j) in spans.items() if i < start <= j < stop})
        changes = [0] * (len(lines) + 1)
        for name, (first, last) in spans.items():
            changes[first] += self.words[name]
            changes[last + 1] -= self.words[name]
        return max(1, *itertools.accumulate(changes))


def _find_loop_spans(lines: list[str]) -> Iterator[tuple[int, int]]:
    """Yields the indices of the first and the last line of each loop in `lines`."""
    depths = [len(line) - len(line.lstrip()) for line in lines] + [0]
    for i, line in enumerate(lines):
        if line.lstrip().startswith("for "):
            yield i, next(j for j in range(i, len(lines)) if depths[j + 1] <= depths[i])
