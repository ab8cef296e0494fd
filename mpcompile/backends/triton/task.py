"""Defines the task, the unit of GPU work, and the interface through which it emits its launches."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from mpcompile.backends.triton.function import Function
from mpcompile.ir import Value

Expression = str | int
"""Python source for a size or an address, which the host evaluates at each call."""


class Host(Protocol):
    """The builder of the host code that launches a sequence of tasks."""

    def get_name(self, x: Value) -> str:
        """Returns the variable that holds the address of an array, the size of a domain, or a `RowAssignment`."""

    def define_size(self, expression: str) -> str:
        """Returns a variable for `expression`, which reads only sizes and the fields of `RowAssignment`."""

    def allocate_scratch(self, byte_count: str) -> str:
        """Returns the variable with the address of `byte_count` bytes that are valid until the current task ends."""

    def add_launch(self, function: Function, programs: Expression, arguments: Sequence[Expression]) -> None:
        """Appends a launch of `programs` programs of `function` on `arguments`."""


@dataclass(eq=False)
class Task:
    """The launches that compute `results` from `inputs`, in any one of several configurations."""

    name: str
    """The category of its kernels, for profiles."""
    inputs: Sequence[Value]
    """The arrays, domains and row assignments that `emit_launches` reads, in any configuration."""
    results: Sequence[Value]
    emit_launches: Callable[[Host, Any], None]
    """`emit_launches(host, configuration)` adds the launches to `host`."""
    list_configurations: Callable[[bool], Sequence[Hashable]] = lambda is_small: [None]
    """Returns the configurations for a small or a large input, with the static choice first."""
    extents: Sequence[Value] = field(default_factory=list)
    """The domains and row assignments among `inputs` whose sizes determine the fastest configuration."""


def divide_up(numerator: Expression, denominator: Expression) -> str:
    """Returns the Python expression of `numerator / denominator`, rounded up."""
    return f"-(-({numerator}) // {denominator})"
