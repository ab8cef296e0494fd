"""Finds every syntax error of a file by restarting the parser at the statement after each error."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from mpcompile.diagnostics import Diagnostic, SpecError
from mpcompile.syntax import error_hints
from mpcompile.syntax.grammar import END, LINE_END
from mpcompile.syntax.keywords import DECLARATIONS, STATEMENTS
from mpcompile.syntax.lalr_parser import LalrParser, UnexpectedToken

_UNCLOSED_BRACE_MESSAGE, _UNOPENED_BRACE_MESSAGE = (
    error_hints.UNCLOSED_MESSAGE.format("{"),
    error_hints.UNOPENED_MESSAGE.format("}"),
)
_STATEMENT_STARTS = (*STATEMENTS, *DECLARATIONS, "@allow")
_COMMENT_OR_STRING = re.compile(f"{error_hints.COMMENT}|{error_hints.STRING}")
_UNAMBIGUOUS_START = re.compile(rf"\s*(@allow\b|}})|{error_hints.UNAMBIGUOUS_STATEMENT_START}")
_BLOCK_HEADER = re.compile(r"[\s}]*(layer|model|aggregator|fn|for|if|elif|else|fold)\b")
_CONTINUATION_LINE = re.compile(r"\s*($|(else|elif|and|or|in|is|as|over|with)\b|@(?!allow)|[-+*/%<>=&|:.,{)\]])")


@dataclass(frozen=True)
class _ParseFailure:
    error: Diagnostic
    lines: range
    """The line numbers from the start of the invalid statement up to where parsing resumes."""
    is_misplaced: bool
    """Whether a missing or extra brace elsewhere could have caused the error."""
    lacks_brace: bool
    """Whether the statement looks like a block header without its `{`."""


def _count_open_brackets(code: str, openers: str, closers: str) -> int:
    """Returns the number of `openers` in `code` minus the number of `closers`."""
    return sum(map(code.count, openers)) - sum(map(code.count, closers))


def _measure_indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _find_next_statement(code: list[str], first: int, earliest: int, is_unfinished: bool) -> int:
    """Returns the index of the line of `code` that follows the invalid statement starting at index `first`.

    The result is at least `earliest`. `is_unfinished` says that the error is an unexpected end of line.
    """
    brackets = braces = 0
    for index in range(first + 1, len(code)):
        previous, line = code[index - 1], code[index]
        brackets += _count_open_brackets(previous, "([", ")]")
        braces += _count_open_brackets(previous, "{", "}")
        if index < earliest or _CONTINUATION_LINE.match(line):
            continue
        opened_block = braces > 0 or previous.rstrip().endswith("{")
        is_indented = _measure_indent(line) > _measure_indent(code[first]) and not opened_block
        is_continued = (brackets > 0 and not opened_block) or previous.rstrip().endswith(tuple("+-*/@,=\\"))
        is_remainder = (
            is_unfinished and index == earliest + 1 and not line.lstrip().startswith((*_STATEMENT_STARTS, "}"))
        )
        if not is_indented and not is_remainder and (not is_continued or _UNAMBIGUOUS_START.match(line)):
            return index
    return len(code)


def _find_statement_start(parser: LalrParser) -> int:
    """Returns the line number on which the statement that `parser` stopped in starts."""
    line = parser.lookahead.line
    for token in reversed(parser.tokens):
        if token.token_type == LINE_END:
            break
        line = token.line
    return line


def _is_misplaced(parser: LalrParser) -> bool:
    """Returns whether a missing or extra brace elsewhere could explain the token that `parser` stopped at."""
    token = parser.lookahead
    starts_line = not parser.tokens or parser.tokens[-1].token_type == LINE_END
    return (
        token.token_type == END
        or token.text in ("}", "else", "elif")
        or (starts_line and token.text in _STATEMENT_STARTS)
    )


def _make_resumed_text(lines: list[str], code: list[str], start: int) -> str:
    """Returns the text of `lines` from index `start` on, after placeholder headers for the blocks open there."""
    depth = 0
    for line in code[:start]:
        depth = max(0, depth + _count_open_brackets(line, "{", "}"))
    blocks = "".join("if _ {" if level else "layer _ {" for level in range(depth))
    return blocks + "\n" * start + "\n".join(lines[start:])


def _iterate_failures(text: str, file: str) -> Iterator[_ParseFailure]:
    """Yields a failure for each statement of `text` that does not parse."""
    lines, code = text.split("\n"), _COMMENT_OR_STRING.sub(lambda x: "" if x[0][0] == "#" else "_", text).split("\n")
    start = 0
    while start < len(lines):
        parser = LalrParser(_make_resumed_text(lines, code, start), file, text)
        try:
            parser.parse()
            return
        except UnexpectedToken as unexpected:
            error = error_hints.diagnose_unexpected_token(parser.lookahead, unexpected.expected, text, file)
            is_unexpected = True
        except SpecError as spec_error:
            error, is_unexpected = spec_error.diagnostics[0], False
        first = max(_find_statement_start(parser) - 1, start)
        start = _find_next_statement(
            code, first, error.span.line - 1, parser.lookahead.token_type == LINE_END and is_unexpected
        )
        lacks_brace = bool(_BLOCK_HEADER.match(code[first])) and not any(
            "{" in line for line in code[first : error.span.line]
        )
        yield _ParseFailure(error, range(first + 1, start + 1), is_unexpected and _is_misplaced(parser), lacks_brace)


def collect_syntax_errors(text: str, file: str, lexical_errors: list[Diagnostic]) -> list[Diagnostic]:
    """Returns one diagnostic per invalid statement of `text`. One in `lexical_errors` takes precedence."""
    errors = {x.span.line: x for x in lexical_errors}
    has_unbalanced_braces = any(x.message in (_UNCLOSED_BRACE_MESSAGE, _UNOPENED_BRACE_MESSAGE) for x in lexical_errors)
    previous: _ParseFailure | None = None
    for count, failure in enumerate(_iterate_failures(text, file)):
        is_cascading = previous and previous.is_misplaced and previous.lines.stop == failure.lines.start
        error_lines = [line for line in errors if line in failure.lines]
        for line in error_lines[1:]:
            del errors[line]
        if not error_lines and not (failure.is_misplaced and (has_unbalanced_braces or is_cascading)):
            errors.setdefault(failure.error.span.line, failure.error)
        if failure.lacks_brace and errors.keys() & failure.lines:
            unopened_lines = [
                line
                for line, x in errors.items()
                if x.message == _UNOPENED_BRACE_MESSAGE and line >= failure.lines.stop
            ]
            errors.pop(min(unopened_lines, default=0), None)
        previous = failure
        if count >= 2 * error_hints.MAX_ERRORS:
            break
    return [errors[line] for line in sorted(errors)][: error_hints.MAX_ERRORS]
