"""Defines the `Diagnostic` type, the diagnostic codes and their rendering as text."""

from mpcompile.diagnostics.codes import CODES, SUPPRESSIBLE_CODES
from mpcompile.diagnostics.diagnostic import Diagnostic, Span
from mpcompile.diagnostics.render import (
    SpecError,
    TracebackSuppressor,
    find_closest_name,
    format_name_suggestion,
    render_diagnostic,
)

__all__ = [
    "CODES",
    "SUPPRESSIBLE_CODES",
    "Diagnostic",
    "Span",
    "SpecError",
    "TracebackSuppressor",
    "find_closest_name",
    "format_name_suggestion",
    "render_diagnostic",
]
