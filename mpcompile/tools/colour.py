"""Adds ANSI colours to output that goes to a terminal."""

import os
import re
from typing import TextIO

_BOLD, _RED, _YELLOW, _BLUE = "1", "1;31", "1;33", "1;34"


def _apply_style(text: str, style: str) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if text else text


def _supports_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def format_heading(text: str, stream: TextIO) -> str:
    """Returns `text` in bold if `stream` supports colour, and unchanged otherwise."""
    return _apply_style(text, _BOLD) if _supports_colour(stream) else text


def colourize_diagnostics(text: str, stream: TextIO) -> str:
    """Returns the rendered diagnostics `text` with ANSI colours if `stream` supports them, and unchanged otherwise."""
    if not _supports_colour(stream):
        return text
    lines, accent = [], _RED
    for line in text.split("\n"):
        if match := re.match(r"((error|warning)(?:\[[\w-]+\])?)(:.*)", line):
            accent = _RED if match[2] == "error" else _YELLOW
            line = _apply_style(match[1], accent) + _apply_style(match[3], _BOLD)
        elif match := re.match(r"( +\|)( +[\^-].*)", line):
            line = _apply_style(match[1], _BLUE) + _apply_style(
                match[2], accent if match[2].lstrip()[0] == "^" else _BLUE
            )
        elif match := re.match(r"( *\d* \|| +-->| += \w+:)(.*)", line):
            line = _apply_style(match[1], _BLUE) + match[2]
        lines.append(line)
    return "\n".join(lines)
