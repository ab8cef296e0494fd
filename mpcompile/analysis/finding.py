"""Defines `Finding`, the result of an analysis before it is attributed to a source location."""

from dataclasses import dataclass
from typing import Literal

from mpcompile.ir import SourceLocation, Value


@dataclass(frozen=True)
class Finding:
    code: str
    value: Value
    """The operation that causes the error or warning."""
    message: str
    """The placeholder `{callee}` is replaced by the name of the function or layer that contains the operation."""
    label: str
    help: str
    locations: tuple[SourceLocation, ...] = ()
    """The source locations at which to report the finding. If empty, those of `value` are used."""
    report_at_call: bool = False
    """Whether to report the finding at the call of the function or layer that contains the operation."""
    suppressible_at_outputs: bool = False
    """Whether an `@allow` on all outputs that depend on `value` also suppresses it, since it violates their types."""
    counterexample: str | None = None
    """If None, the driver searches for a counterexample graph when it reports the finding."""
    cause: tuple[Value, str] | None = None
    """An earlier operation that explains the finding, with its label."""
    severity: Literal["error", "warning"] = "error"
