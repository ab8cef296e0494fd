"""Relates IR values to the statements and calls that produced them."""

import re

from mpcompile.diagnostics import Span
from mpcompile.ir import SourceLocation, Value

_INDEX_POSITIONS = {
    **dict.fromkeys(["count", "fold", "position", "scan"], 0),
    **dict.fromkeys(["reduce", "mean", "peak", "softmax", "rank"], 1),
    "kth": 2,
}


def get_segment_index(y: Value) -> Value | None:
    """Returns the segment index of `y` if it is a set function, otherwise None. The sums in `carry` do not count."""
    index = y.args[_INDEX_POSITIONS[y.op]] if y.op in _INDEX_POSITIONS else None
    return index if index and (index.op in ("src", "dst") or index.target.category == "graphs") else None


def is_within_statement(location: SourceLocation, statement: SourceLocation) -> bool:
    """Returns whether `location` is inside `statement` or inside one of its direct or indirect callees."""
    depth = len(statement.call_stack)
    inner = location.call_stack[depth][1] if len(location.call_stack) > depth else location.span
    return location.call_stack[:depth] == statement.call_stack and statement.span.encloses(inner)


def get_source_text(span: Span) -> str:
    """Returns the text of `span` on one line, without comments or control characters."""
    lines = list(span.file_lines[span.line - 1 : span.end_line]) or [""]
    lines[-1] = lines[-1][: span.end_column - 1]
    text = re.sub(r'("[^"\n]*")|#.*', r"\1", "\n".join(lines)[span.column - 1 :])
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def get_call_path(location: SourceLocation) -> tuple[str, ...]:
    """Returns the name of each callee in the call stack of `location`, as written at its call."""
    return tuple(get_source_text(span).partition("(")[0].strip() or callee for callee, span in location.call_stack)
