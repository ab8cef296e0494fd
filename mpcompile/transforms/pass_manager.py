"""Defines named passes, and runs pipelines of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mpcompile.ir import Port, Program, Value
from mpcompile.ir.stages import Stage
from mpcompile.transforms.rewriter import Rewriter, RewriteRule

Condition = Callable[[Program], object]


@dataclass(frozen=True)
class Pass:
    name: str
    stage: Stage
    """The stage whose ops the pass may introduce."""
    transform: Callable[[Program], Program]
    condition: Condition | None = None
    """A predicate on the program. The pass is skipped if it is false."""


def make_value_pass(
    name: str,
    stage: Stage,
    map_values: Callable[[Sequence[Value]], Mapping[Value, Value]],
    condition: Condition | None = None,
) -> Pass:
    """Returns a pass that replaces a program's values as in the mapping `map_values(roots)`."""
    return Pass(name, stage, lambda program: program.rewrite_values(map_values), condition)


def make_rewrite_pass(
    name: str,
    stage: Stage,
    rules: Sequence[RewriteRule],
    driver: type[Rewriter] = Rewriter,
    condition: Condition | None = None,
    **options: Any,
) -> Pass:
    """Returns a pass that applies `rules` with a `driver`, whose constructor takes the `options`."""
    return make_value_pass(name, stage, lambda roots: driver(rules, roots, **options).run(), condition)


def has_any_op(*op_names: str) -> Condition:
    """Returns the condition that a program holds one of `op_names`."""
    return lambda program: any(x.op in op_names for x in program.instructions)


Observer = Callable[[Pass, Program, Program], None]
_observers: list[Observer] = []


@contextmanager
def observe_passes(observer: Observer) -> Iterator[None]:
    """Calls `observer(completed_pass, before, after)` after each pass that any thread runs within the context."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def run_passes(passes: Iterable[Pass], program: Program) -> Program:
    """Returns `program` after each of `passes` whose condition holds, and notifies the observers after each."""
    for current in passes:
        if current.condition is None or current.condition(program):
            before, program = program, current.transform(program)
            for observer in _observers:
                observer(current, before, program)
    return program


def run_passes_on_values(passes: Iterable[Pass], roots: Sequence[Value]) -> list[Value]:
    """Returns the replacement of each of `roots` after `passes`. `roots` need not form a whole program."""
    outputs = tuple(Port(f"result{i}", root) for i, root in enumerate(roots))
    return run_passes(passes, Program("values", (), (), outputs)).roots
