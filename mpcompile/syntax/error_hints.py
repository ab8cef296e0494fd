"""Builds syntax diagnostics, with hints for invalid characters, unbalanced brackets and Python syntax."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from mpcompile.diagnostics import Diagnostic, Span, SpecError, format_name_suggestion
from mpcompile.syntax.keywords import CONNECTIVES, DECLARATIONS, OPERATORS, STATEMENTS

if TYPE_CHECKING:
    from mpcompile.syntax.lalr_parser import Token

MAX_ERRORS = 20
MAX_FILE_SIZE = 1_000_000
MAX_BRACKET_DEPTH = 50

UNCLOSED_MESSAGE, UNOPENED_MESSAGE = "this `{}` is never closed", "this `{}` closes nothing"
COMMENT = r"#[^\n]*"
STRING = r"\"[^\"\n]*\"|'[^'\n]*'"
UNAMBIGUOUS_STATEMENT_START = (
    rf"[ \t]*(?:{'|'.join(sorted({*STATEMENTS, *DECLARATIONS} - {'for', 'if'}))})[ \t]++"
    rf"(?!(?:{'|'.join(['for', 'if', *CONNECTIVES, *OPERATORS])})\b)\w"
)
"""Matches the start of a line that begins a statement, and so cannot be inside a `(` or `[`."""
_SCANNER = re.compile(
    rf"""{COMMENT}|{STRING}|(["']).*?(?:(?={{\n)|$)"""
    rf"""|(\n(?={UNAMBIGUOUS_STATEMENT_START})|[^-+*/%@<>=!&|~.,:A-Za-z0-9_ \t\f\n])""",
    re.MULTILINE,
)
"""Skips comments and strings. Group 1 is an unclosed quote; group 2 is a bracket or any other character to check."""
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_CONFUSABLES = {
    "“”„‘’": '"',
    "−–—‐‑": "-",
    "×·⋅∗": "*",
    "÷": "/",
    "≤": "<=",
    "≥": ">=",
    "≠": "!=",
    "→": "->",
    "…": "...",
}
_CONFUSABLES |= {"²": "** 2", "³": "** 3", "∞": "inf", "√": "sqrt", "∑": "sum"}
_UNSUPPORTED_CHARACTERS = {
    "^": ("`^` is not an operator", "write `**` for a power"),
    ";": ("`;` does not end a statement", "give each statement a line of its own"),
    "\\": ("`\\` does not continue a line", "a statement goes on while a `(` or `[` is open"),
    '"': ("this string is never closed", 'end it with `"` on the same line'),
    "'": ("this string is never closed", "end it with `'` on the same line"),
    "\0": ("the text holds a NUL character, so it is probably UTF-16", "save the file as UTF-8"),
}
_LINE_HINTS = (
    (r"def\b", "declare a function with `fn name(x) = ...`"),
    (r"class\b", "declare a layer with `layer Name(...) { ... }`"),
    (r"import\b", "write `from module import Name`"),
    (r"assert\b", "write `require`"),
    (r"while\b", "loops run at compile time: write `for i in range(n) { ... }`"),
    (r"//|/\*|\"\"", "comments start with `#`"),
    (r"(for|if|elif|\}?\s*else|layer|model|fn|aggregator)\b.*:\s*(#.*)?$", "a block stands between `{` and `}`"),
    (r".*&&", "write `and`"),
    (r".*\|\|", "write `or`"),
    (r".*!(?!=)", "write `not`"),
    (r".*[-+*/]=", "rebind the name instead: `let x = x + y`"),
    (r"[-+*/@]", "to go on with the line above, put the whole expression in `( )`"),
    (r".*[-+*/@,]\s*(#.*)?$", "a statement ends with its line unless a `(` or `[` is open"),
    (r"output\s+\w+\s*[^\w\s:=,]", "give the output a name: `output y = ...`"),
    (r"input\s+\w+\s*($|=|,)", "each input has a line and a type: `input x: node[8]`"),
    (r"from\b.*\*", "name each declaration to import"),
)


def make_error(span: Span, message: str, fix: str = "", code: str = "syntax") -> SpecError:
    """Returns a `SpecError` with one diagnostic at `span`, and with `fix` as its help note."""
    return SpecError([Diagnostic(code, message, span, notes=(("help", fix),) if fix else ())])


def make_span(text: str, file: str, offset: int, length: int = 1) -> Span:
    """Returns the span of `length` characters that starts at `offset` in `text`."""
    line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    return Span(file, line, column, line, column + length, text)


def _diagnose_character(character: str) -> tuple[str, str] | None:
    """Returns the message and fix for `character` outside comments and strings, or None if it is valid."""
    if character in _UNSUPPORTED_CHARACTERS:
        return _UNSUPPORTED_CHARACTERS[character]
    if (character.isascii() and character.isprintable()) or (f"a{character}".isidentifier() and character != "·"):
        return None
    normalized = unicodedata.normalize("NFKC", character)
    replacement = next((replacement for group, replacement in _CONFUSABLES.items() if character in group), normalized)
    name = f"U+{ord(character):04X} {unicodedata.name(character, 'control character').lower()}"
    label = f"`{character}` ({name})" if character.isprintable() else name
    fix = (
        "write a plain space"
        if replacement.isspace()
        else f"write `{replacement}`"
        if replacement != character
        else "remove it"
    )
    return f"{label} is not part of the language", fix


def _scan_lexical_errors(text: str, file: str) -> Iterator[tuple[int, str, str]]:
    """Yields the offset, message and fix of each invalid character and unmatched bracket in `text`."""
    open_offsets: list[int] = []

    def diagnose_unclosed(offset: int) -> tuple[int, str, str]:
        return offset, UNCLOSED_MESSAGE.format(text[offset]), f"add the missing `{_CLOSING_BRACKETS[text[offset]]}`"

    for match in _SCANNER.finditer(text):
        character, offset = match[1] or match[2], match.start()
        if character in _CLOSING_BRACKETS:
            open_offsets.append(offset)
            if len(open_offsets) > MAX_BRACKET_DEPTH:
                message = f"brackets nest more than {MAX_BRACKET_DEPTH} deep"
                raise make_error(make_span(text, file, offset), message, "name the inner parts with `let`", "limit")
        elif character in _CLOSING_BRACKETS.values():
            if not any(_CLOSING_BRACKETS[text[start]] == character for start in open_offsets):
                yield offset, UNOPENED_MESSAGE.format(character), ""
                continue
            while _CLOSING_BRACKETS[text[start := open_offsets.pop()]] != character:
                yield diagnose_unclosed(start)
        elif character == "\n":
            while open_offsets and text[open_offsets[-1]] != "{":
                yield diagnose_unclosed(open_offsets.pop())
        elif character and (diagnosis := _diagnose_character(character)):
            yield offset, *diagnosis
    yield from map(diagnose_unclosed, reversed(open_offsets))


def find_lexical_errors(text: str, file: str) -> list[Diagnostic]:
    """Returns the invalid characters and unmatched brackets of `text` as diagnostics, at most one per line.

    Raises `SpecError` if `text` is too long, nests too deeply or contains a NUL character, since parsing it is useless.
    """
    if len(text) > MAX_FILE_SIZE:
        message = f"the file has more than {MAX_FILE_SIZE:,} characters"
        raise make_error(Span(file, 1, 1, 1, 1), message, "split it and use imports", "limit")
    errors: dict[int, Diagnostic] = {}
    for offset, message, fix in islice(_scan_lexical_errors(text, file), 10 * MAX_ERRORS):
        error = make_error(span := make_span(text, file, offset), message, fix)
        if text[offset] == "\0":
            raise error
        errors.setdefault(span.line, error.diagnostics[0])
    return [errors[line] for line in sorted(errors)]


def _get_syntax_hint(line: str, token_text: str, expected: set[str]) -> str:
    """Returns a hint for `token_text` on `line`, where the parser `expected` other terminals. It may be empty."""
    starts = STATEMENTS if "STATEMENT" in expected else DECLARATIONS if "KIND" in expected else ()
    if starts and token_text in DECLARATIONS:
        return "declarations and imports stand outside all braces"
    if starts and token_text in STATEMENTS:
        return "statements stand inside a `layer`, `model`, `aggregator` or `fn`"
    for pattern, fix in _LINE_HINTS:
        if re.match(pattern, line):
            return fix
    if starts is STATEMENTS and re.match(r"\w+\s*[=,.]", line):
        return "a statement starts with its keyword, such as `let`, `update` or `param`"
    if starts:
        return (
            format_name_suggestion(token_text, starts)
            or f"expected one of {', '.join(f'`{start}`' for start in starts)}"
        )
    if not token_text and "LBRACE" in expected and re.match(r"(layer|model|for|if|elif|fold)\b", line):
        return "open the block with `{`"
    if "NUMBER" in expected:
        return "expected an expression"
    return "expected a name" if expected == {"NAME"} else ""


def diagnose_unexpected_token(token: "Token", expected: set[str], text: str, file: str) -> Diagnostic:
    end = {"$END": "end of file", "_NL": "end of line"}.get(token.token_type)
    token_text = "" if end else token.text
    span = Span(file, token.line, token.column, token.line, token.column + len(token_text), text)
    line = text.split("\n")[token.line - 1].strip()[:400]
    return make_error(
        span, f"unexpected {end or f'`{token_text[:40]}`'}", _get_syntax_hint(line, token_text, expected)
    ).diagnostics[0]
