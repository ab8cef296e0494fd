"""Parses text into a syntax tree, or reports all its syntax errors."""

import re

from mpcompile.diagnostics import SpecError
from mpcompile.syntax import ast, error_hints, recovery
from mpcompile.syntax.lalr_parser import LalrParser, Token, UnexpectedToken


def normalize_text(text: str) -> str:
    """Returns `text` without a byte-order mark and with LF line endings. Offsets and columns refer to this form."""
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def parse_with_tokens(text: str, file: str) -> tuple[ast.File, list[Token]]:
    text = normalize_text(text)
    lexical_errors = error_hints.find_lexical_errors(text, file)
    if not lexical_errors:
        try:
            parser = LalrParser(text, file, text)
            return parser.parse(), parser.tokens
        except (UnexpectedToken, SpecError):
            pass
    raise SpecError(recovery.collect_syntax_errors(text, file, lexical_errors))


def parse(text: str, file: str = "<spec>") -> ast.File:
    """Returns the syntax tree of `text`, or raises `SpecError`. Spans name `file`."""
    return parse_with_tokens(text, file)[0]
