"""Renders diagnostics as text, suggests names for typos, and defines the exception that carries diagnostics."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice

from mpcompile.diagnostics.diagnostic import Diagnostic, Span

EXCERPT_WIDTH = 160
"""A longer source line is truncated to this many characters around the start of the span."""
_MAX_CANDIDATES, _MAX_NAME_LENGTH = 1000, 50
"""These limits bound the cost of one name suggestion, however many names a file defines."""


class SpecError(Exception):
    """Raised when a spec cannot be compiled. `diagnostics` lists the problems."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = list(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return "\n\n".join(map(render_diagnostic, self.diagnostics))

    def clear_traceback(self) -> "SpecError":
        """Removes the traceback and chained exceptions, which would obscure the diagnostics, and returns `self`."""
        self.__traceback__, self.__cause__, self.__suppress_context__ = None, None, True
        return self

    def _render_traceback_(self) -> list[str]:
        """Returns the lines that IPython and Jupyter display instead of a traceback."""
        return [str(self)]


class TracebackSuppressor:
    """A context manager that removes the compiler's stack frames from a `SpecError` propagating out of it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, exception_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, SpecError):
            error.clear_traceback()


def find_closest_name(name: str, candidates: Iterable[str], cutoff: float = 0.7) -> str:
    """Returns the candidate most similar to `name`, ignoring case, or "" if no similarity reaches `cutoff`."""
    return (
        _find_closest_name_cached(name, tuple(islice(candidates, _MAX_CANDIDATES)), cutoff)
        if len(name) <= _MAX_NAME_LENGTH
        else ""
    )


@lru_cache(maxsize=128)
def _find_closest_name_cached(name: str, candidates: tuple[str, ...], cutoff: float) -> str:
    """Implements `find_closest_name` with a cache, since a typo in a function is reported again at each call."""
    by_lowercase = {word.lower(): word for word in sorted(candidates)}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else ""


def format_name_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Returns a "did you mean" hint with the candidate most similar to `name`, or "" if none is similar."""
    return f"did you mean `{closest}`?" if (closest := find_closest_name(name, candidates)) else ""


def _sanitize_text(text: str) -> str:
    """Returns `text` with tabs, control characters and surrogates replaced by spaces.

    This prevents strings in a spec, and file names, from injecting terminal escape sequences.
    """
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text.replace("\t", "  "))


def _get_display_width(text: str) -> int:
    """Returns the number of terminal columns that `text` occupies."""
    characters = (character for character in _sanitize_text(text) if not unicodedata.combining(character))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in characters)


def _render_excerpt(span: Span, label: str, gutter_width: int, marker: str) -> list[str]:
    """Returns the output lines that show the location and first source line of `span`, underlined with `marker`."""
    gutter = " " * gutter_width
    location = f"{gutter}--> {span.file}:{span.line}:{span.column}"
    lines = span.file_lines
    if not span.text or not 1 <= span.line <= len(lines):
        return [f"{location} {label}".rstrip()]
    line = lines[span.line - 1]
    offset = max(0, span.column - EXCERPT_WIDTH // 2) if len(line) > EXCERPT_WIDTH else 0
    line = line[offset : offset + EXCERPT_WIDTH]
    start = span.column - 1 - offset
    stop = span.end_column - 1 - offset if span.end_line == span.line else len(line)
    underline = " " * _get_display_width(line[:start]) + marker * max(1, _get_display_width(line[start:stop]))
    return [
        location,
        f"{gutter} |",
        f"{span.line:>{gutter_width}} | {_sanitize_text(line)}".rstrip(),
        f"{gutter} | {underline} {label}".rstrip(),
    ]


def render_diagnostic(diagnostic: Diagnostic) -> str:
    """Returns `diagnostic` as multi-line text: a heading, the source excerpts and the notes."""
    gutter_width = max(len(str(span.line)) for span in (diagnostic.span, *(span for span, _ in diagnostic.related)))
    lines = [f"{diagnostic.severity}[{diagnostic.code}]: {diagnostic.message}"]
    lines += _render_excerpt(diagnostic.span, diagnostic.label, gutter_width, "^")
    for span, label in diagnostic.related:
        lines += _render_excerpt(span, label, gutter_width, "-")
    lines += [f"{' ' * gutter_width} = {title}: {text}" for title, text in diagnostic.notes]
    return "\n".join(map(_sanitize_text, lines))
