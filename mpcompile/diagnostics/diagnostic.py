"""Defines `Diagnostic`, the type of every error and warning about a spec, and `Span`, its source range."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal


@lru_cache(maxsize=16)
def _split_lines(text: str) -> tuple[str, ...]:
    return tuple(re.split(r"\r\n?|\n", text))


@dataclass(frozen=True)
class Span:
    """A range of a source file. Lines and columns are 1-based and `end_column` is exclusive."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int
    text: str = field(default="", compare=False, repr=False)
    """The text of the whole file, from which excerpts are rendered."""

    @property
    def file_lines(self) -> tuple[str, ...]:
        return _split_lines(self.text)

    def encloses(self, inner: "Span") -> bool:
        """Returns whether `inner` is in the same file and lies entirely within this span."""
        starts = (self.line, self.column) <= (inner.line, inner.column)
        ends = (inner.end_line, inner.end_column) <= (self.end_line, self.end_column)
        return self.file == inner.file and starts and ends


@dataclass(frozen=True)
class Diagnostic:
    code: str
    message: str
    span: Span
    label: str = ""
    """The text shown beside the underline."""
    notes: tuple[tuple[str, str], ...] = ()
    """(title, text) pairs such as `("help", "use sum")`, shown under the excerpt."""
    related: tuple[tuple[Span, str], ...] = ()
    """(span, label) pairs of secondary locations, such as the call stack."""
    severity: Literal["error", "warning"] = "error"
