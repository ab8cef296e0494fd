"""Formats a spec canonically. It changes white space, trailing commas and quotes, and preserves every other token."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from mpcompile.diagnostics import Span, SpecError
from mpcompile.syntax import ast
from mpcompile.syntax.error_hints import make_error
from mpcompile.syntax.grammar import LINE_END
from mpcompile.syntax.lalr_parser import Token
from mpcompile.syntax.parser import normalize_text, parse_with_tokens

INDENT = "  "
_OPENING_BRACKETS, _CLOSING_BRACKETS = ("(", "[", "{"), (")", "]", "}")
_ATTACHED_BRACKET_RULES = ("call", "subscript", "parameters", "waiver")
"""The grammar rules whose opening bracket follows the previous token without a space."""
_PREFIX_OPERATOR_RULES = ("unary", "starred", "keywords")
_NO_TRAILING_COMMA_RULES = ("parenthesized", "comprehension")


@dataclass(eq=False)
class _LayoutToken:
    """A token with the comments and line breaks (trivia) that precede it."""

    text: str
    rule: str
    line: int
    trailing_comment: str = ""
    """The comment that ends the line of the previous token."""
    leading_lines: list[str] = field(default_factory=list)
    """The comment lines above the token, with "" for each blank line."""
    starts_line: bool = False
    opening_bracket: "_LayoutToken | None" = None
    """For a closing bracket: the matching opening bracket."""
    comma_count: int = 0
    """For an opening bracket: the number of commas directly inside it."""


def _attach_trivia(text: str, tokens: list[Token]) -> list[_LayoutToken]:
    """Returns `tokens` with the comments and line breaks that precede each in `text`.

    A final empty token holds the comments that end the file.
    """
    result: list[_LayoutToken] = []
    open_brackets: list[_LayoutToken] = []
    terminated, end = f"{text}\n", 0
    for token in [*(x for x in tokens if x.token_type != LINE_END), Token("", "", len(text) + 1, 0, 0)]:
        gap = [line.strip(" \t\f") for line in terminated[end : token.offset].split("\n")]
        gap = gap if result else ["", *gap]
        layout_token = _LayoutToken(_normalize_quotes(token), token.rule, token.line, gap[0], gap[1:-1], len(gap) > 1)
        if layout_token.text in _OPENING_BRACKETS:
            open_brackets.append(layout_token)
        elif layout_token.text in _CLOSING_BRACKETS:
            layout_token.opening_bracket = open_brackets.pop()
        elif layout_token.text == "," and open_brackets:
            open_brackets[-1].comma_count += 1
        result.append(layout_token)
        end = token.offset + len(token.text)
    return result


def _normalize_quotes(token: Token) -> str:
    """Returns the text of `token`. A string gets double quotes, unless it contains one."""
    return f'"{token.text[1:-1]}"' if token.token_type == "STRING" and '"' not in token.text[1:-1] else token.text


def _has_comments(token: _LayoutToken) -> bool:
    return bool(token.trailing_comment or any(token.leading_lines))


def _ends_suppression(token: _LayoutToken) -> bool:
    return token.text == ")" and token.rule == "waiver"


def _normalize_line_breaks(tokens: list[_LayoutToken]) -> None:
    """Sets `starts_line` on the `tokens` around braces and suppressions.

    A block stays on one line if it is on one line in the source. Line breaks inside brackets are preserved.
    """
    multiline_blocks = {
        x.opening_bracket for x in tokens if x.text == "}" and x.opening_bracket and x.opening_bracket.line != x.line
    }
    blocks: list[_LayoutToken] = []
    for previous, token in pairwise(tokens):
        if previous.text == "{":
            blocks.append(previous)
        elif previous.text == "}":
            blocks.pop()
        joins_previous_line = token.text == "{" or (token.rule == "if_" and token.text in ("else", "elif"))
        if (joins_previous_line or (token.opening_bracket is previous)) and not _has_comments(token):
            token.starts_line, token.leading_lines = False, []
        elif previous.text == "{" or token.text == "}" or _ends_suppression(previous):
            token.starts_line = not blocks or blocks[-1] in multiline_blocks


def _normalize_trailing_commas(tokens: list[_LayoutToken]) -> list[_LayoutToken]:
    """Returns `tokens` with a trailing comma only in 1-tuples and before a closing bracket that starts a line."""
    result: list[_LayoutToken] = []
    for token in tokens:
        bracket = token.opening_bracket
        if (
            bracket
            and bracket.text != "{"
            and bracket is not result[-1]
            and bracket.rule not in _NO_TRAILING_COMMA_RULES
        ):
            last, is_single = result[-1], (bracket.text, bracket.rule, bracket.comma_count) == ("(", "list", 1)
            if last.text != "," and token.starts_line:
                result.append(_LayoutToken(",", "", last.line))
            elif last.text == "," and not (token.starts_line or last.starts_line or is_single):
                result.pop()
        result.append(token)
    return result


def _is_space_omitted(previous: _LayoutToken, token: _LayoutToken) -> bool:
    """Returns whether `token` follows `previous` without a space."""
    if token.text in (",", ")", "]") or previous.text in ("(", "[") or token.opening_bracket is previous:
        return True
    if previous.text == ",":
        return False
    if token.text == ".":
        return previous.rule != "number"
    if token.text == ":" or previous.text == "." or (previous.text, previous.rule) == (":", "slice"):
        return True
    if previous.rule in _PREFIX_OPERATOR_RULES and previous.text != "not":
        return True
    return token.text in ("(", "[") and (
        token.rule in _ATTACHED_BRACKET_RULES or (token.rule == "sizes" and previous.text != ":")
    )


class _LineWriter:
    """Accumulates the formatted lines, and tracks their indentation."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.bracket_indents: list[int] = []
        """For each open bracket, the indentation level of its closing line."""
        self.indent = 0
        self.declaration_start = 0
        """The index of the line on which the latest declaration starts, including its comments and suppressions."""

    def add_blank_line(self) -> None:
        if self.lines and self.lines[-1]:
            self.lines.append("")

    def start_line(self, previous: _LayoutToken, token: _LayoutToken) -> None:
        """Writes the comments and blank lines that precede `token`, and starts an indented line for it."""
        if token.trailing_comment:
            self.lines[-1] += f"  {token.trailing_comment}"
        inner_indent = self.bracket_indents[-1] + 1 if self.bracket_indents else 0
        leading_lines = token.leading_lines
        starts_declaration = not self.bracket_indents and not _ends_suppression(previous) and token.text != "{"
        if starts_declaration:
            leading_lines = ["", *leading_lines] if previous.text == "}" and previous.starts_line else leading_lines
        while (
            leading_lines
            and not leading_lines[0]
            and (previous.text in _OPENING_BRACKETS or _ends_suppression(previous))
        ):
            leading_lines = leading_lines[1:]
        while leading_lines and not leading_lines[-1] and (token.opening_bracket or not token.text):
            leading_lines = leading_lines[:-1]
        self.declaration_start = len(self.lines) if starts_declaration else self.declaration_start
        for comment in leading_lines:
            if comment:
                self.lines.append(INDENT * inner_indent + comment)
            else:
                self.add_blank_line()
                self.declaration_start = len(self.lines) if starts_declaration else self.declaration_start
        self.indent = self.bracket_indents[-1] if token.opening_bracket else inner_indent
        if (
            previous.text == "{"
            and len(self.bracket_indents) == 1
            and self.declaration_start
            and self.lines[self.declaration_start - 1]
        ):
            self.lines.insert(self.declaration_start, "")
        self.lines.append(INDENT * self.indent)

    def write_token(self, previous: _LayoutToken, token: _LayoutToken) -> None:
        if token.starts_line:
            self.start_line(previous, token)
        elif not _is_space_omitted(previous, token):
            self.lines[-1] += " "
        self.lines[-1] += token.text
        if token.text in _OPENING_BRACKETS:
            self.bracket_indents.append(len(self.bracket_indents) if token.text == "{" else self.indent)
        elif token.opening_bracket:
            self.indent = min(self.indent, self.bracket_indents.pop())


def _extract_content(file: ast.File, tokens: list[_LayoutToken]) -> Iterator[Any]:
    """Yields what formatting must preserve: the tree `file` without its spans, and the comments of `tokens`."""
    for node in ast.walk_tree(file):
        for value in vars(node).values():
            parts = value if type(value) is tuple else [value]
            yield [(type(x), None if isinstance(x, ast.Node | Span) else x) for x in parts]
    yield from (comment for token in tokens for comment in (token.trailing_comment, *token.leading_lines) if comment)


def _parse_with_trivia(text: str, file: str) -> tuple[ast.File, list[_LayoutToken]]:
    root, tokens = parse_with_tokens(text, file)
    return root, _attach_trivia(normalize_text(text), tokens)


def format_text(text: str, file: str = "<spec>") -> str:
    """Returns `text` in the canonical layout, with the line ending of its first line, or raises `SpecError`."""
    root, tokens = _parse_with_trivia(text, file)
    content = [*_extract_content(root, tokens)]
    _normalize_line_breaks(tokens)
    writer = _LineWriter()
    for previous, token in pairwise([_LayoutToken("", "", 0), *_normalize_trailing_commas(tokens)]):
        writer.write_token(previous, token)
    result = ("\r\n" if text.partition("\n")[0].endswith("\r") else "\n").join(writer.lines)
    try:
        if result == text or [*_extract_content(*_parse_with_trivia(result, file))] == content:
            return result
        cause = "its meaning would change"
    except SpecError as error:
        cause = f"then {error.diagnostics[0].message}"
    raise make_error(Span(file, 1, 1, 1, 1), f"the file cannot be formatted: {cause}")
