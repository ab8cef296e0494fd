"""Patterns that look like the expressions they match. Import the module as `p`.

    SHIFTED = "x" - p.gather(p.peak("x", "index"), "index")
    if match := SHIFTED.match(y):
        print(match.x, match.index)

`p.NAME(*operands, **attrs)` matches the op NAME with those attributes. Trailing operands may be left out. An operand is
a pattern, a constant number, or the name of a capture. A name that occurs twice matches the same value
twice, and `"_"` captures nothing. `+`, `-`, `*` and `/` match their ops, and `|` tries two patterns in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias

from mpcompile.ir.build import get_scalar_constant
from mpcompile.ir.value import OPS, Value

Captures = Mapping[str, Value]
PatternLike: TypeAlias = "Pattern | str | float"


@dataclass(frozen=True, eq=False)
class Pattern:
    ops: frozenset[str] | None = None
    """The ops that the root may have, or None for any op."""
    operands: tuple[Pattern, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    alternatives: tuple[Pattern, ...] = ()
    """If there are any, the root must match one of them."""
    predicate: Callable[[Value], object] | None = None
    name: str | None = None

    def find_matches(self, value: Value, captures: Captures) -> list[Captures]:
        """Returns `captures`, extended by those of the pattern, once for each way in which `value` matches."""
        if self.ops is not None and (value.op not in self.ops or len(value.args) < len(self.operands)):
            return []
        if self.attrs and not self.attrs.items() <= value.attrs.items():
            return []
        if self.predicate and not self.predicate(value):
            return []
        if self.name:
            if captures.get(self.name, value) is not value:
                return []
            captures = {**captures, self.name: value}
        if self.alternatives:
            return [match for pattern in self.alternatives for match in pattern.find_matches(value, captures)]
        matches = [captures]
        for pattern, operand in zip(self.operands, value.args, strict=False):
            matches = [extended for match in matches for extended in pattern.find_matches(operand, match)]
        return matches

    def match(self, value: Value, /, **bound: Value) -> SimpleNamespace | None:
        """Returns the captures of the first match as attributes, or None. `bound` fixes captures in advance."""
        matches = self.find_matches(value, bound)
        return SimpleNamespace(**matches[0]) if matches else None

    def bind(self, name: str) -> Pattern:
        """Returns a pattern that also captures its root as `name`."""
        return Pattern(self.ops, alternatives=(self,), name=name)

    def require(self, predicate: Callable[[Value], object]) -> Pattern:
        """Returns a pattern that matches only if `predicate` holds for its root."""
        return Pattern(self.ops, alternatives=(self,), predicate=predicate)

    def __or__(self, other: PatternLike) -> Pattern:
        other = make_pattern(other)
        return Pattern(self.ops and other.ops and self.ops | other.ops, alternatives=(self, other))

    def __add__(self, other: PatternLike) -> Pattern:
        return op("add", self, other)

    def __radd__(self, other: PatternLike) -> Pattern:
        return op("add", other, self)

    def __sub__(self, other: PatternLike) -> Pattern:
        return op("sub", self, other)

    def __rsub__(self, other: PatternLike) -> Pattern:
        return op("sub", other, self)

    def __mul__(self, other: PatternLike) -> Pattern:
        return op("mul", self, other)

    def __rmul__(self, other: PatternLike) -> Pattern:
        return op("mul", other, self)

    def __truediv__(self, other: PatternLike) -> Pattern:
        return op("div", self, other)

    def __rtruediv__(self, other: PatternLike) -> Pattern:
        return op("div", other, self)


def make_pattern(operand: PatternLike) -> Pattern:
    """Returns the pattern that `operand`, which may be a capture name or a number, stands for."""
    if isinstance(operand, Pattern):
        return operand
    if isinstance(operand, str):
        return Pattern() if operand == "_" else capture(operand)
    return Pattern(predicate=lambda value: get_scalar_constant(value) == operand)


def capture(name: str, predicate: Callable[[Value], object] | None = None) -> Pattern:
    """Returns a pattern that captures as `name` any value for which `predicate` holds."""
    return Pattern(name=name, predicate=predicate)


def op(names: str | Iterable[str], /, *operands: PatternLike, **attrs: Any) -> Pattern:
    """Returns a pattern for any of the ops `names`. Raises a ValueError if one of them is not registered."""
    ops = frozenset([names] if isinstance(names, str) else names)
    if unknown := ops - OPS.keys():
        raise ValueError(f"the pattern names unregistered ops: {sorted(unknown)}")
    return Pattern(ops, tuple(map(make_pattern, operands)), attrs)


def commutative(pattern: Pattern) -> Pattern:
    """Returns a pattern that matches the two operands of `pattern` as written, and then swapped."""
    first, second = pattern.operands
    return pattern | replace(pattern, operands=(second, first))


def optional(name: str, operand: PatternLike) -> Pattern:
    """Returns a pattern for `operand`, either as the first operand of the op `name` or by itself."""
    return op(name, operand) | operand


def __getattr__(name: str) -> Callable[..., Pattern]:
    if name not in OPS:
        raise AttributeError(f"no op is registered as `{name}`")
    return partial(op, name)
