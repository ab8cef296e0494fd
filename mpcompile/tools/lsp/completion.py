"""Computes completions. The current line is usually incomplete, so its context is matched from text, not parsed."""

import os
import re
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Literal, NamedTuple

from mpcompile.diagnostics import CODES, SUPPRESSIBLE_CODES
from mpcompile.elaborate.static_values import Builtin
from mpcompile.syntax import ast, error_hints, keywords
from mpcompile.tools.lsp.document import Document
from mpcompile.tools.lsp.hover import format_signature
from mpcompile.tools.lsp.names import GlobalSymbol, Position, collect_globals, find_visible_locals

_COMMENT_OR_STRING = re.compile(f"{error_hints.COMMENT}|{error_hints.STRING}")
_ALLOW_CODE = re.compile(r"""@allow\((\s*["'][\w-]*["'],)*\s*["']([\w-]*)$""")
_MODULE = re.compile(r"\s*from\s+([\w.]*)$")
_IMPORT = re.compile(r"^from\s+([\w.]+)\s+import\b(\s*\([\w\s,]*|[\w ,]*)\Z", re.MULTILINE)
_TYPE = re.compile(r"\s*(input|output|param|buffer|let|update)\s+\w+\s*:\s*(\w+\s+)?\w*$")


class Suggestion(NamedTuple):
    text: str
    item_kind: Literal["Keyword", "Variable", "Function", "Class", "Module", "Constant", "Property"]
    detail: str = ""


def _suggest_global(name: str, symbol: GlobalSymbol) -> Suggestion:
    if isinstance(symbol, Builtin):
        return Suggestion(name, "Constant" if symbol.is_called_implicitly else "Function", format_signature(symbol))
    return Suggestion(name, "Class" if symbol.keyword in ("layer", "model") else "Function", format_signature(symbol))


def _suggest_modules(document: Document) -> Iterator[Suggestion]:
    """Yields the importable modules: the standard library, and the specs beside `document` or one level below."""
    library, current_path = Path(str(files("mpcompile.specs"))), Path(document.source.file)
    paths = [x.relative_to(library) for x in (library / "std").rglob("*.mp")]
    if os.path.isabs(current_path):
        paths += [
            x.relative_to(current_path.parent)
            for glob in ("*.mp", "*/*.mp")
            for x in current_path.parent.glob(glob)
            if x != current_path
        ]
    return (Suggestion(".".join(path.with_suffix("").parts), "Module") for path in sorted(paths))


def _find_open_brackets(code: str) -> list[tuple[str, str]]:
    """Returns each unclosed bracket in `code`, outermost first, with the identifier that precedes it."""
    stack: list[tuple[str, str]] = []
    for name, bracket in re.findall(r"(\w*+)([][(){}]?)", code):
        if bracket in ("(", "[", "{"):
            stack.append((bracket, name))
        elif bracket and stack:
            stack.pop()
    return stack


def _suggest_names(document: Document, file: ast.File | None, position: Position, callee: str) -> Iterator[Suggestion]:
    """Yields the completions in an expression: parameters of `callee`, locals, globals, constants and keywords."""
    global_symbols = collect_globals(document, file)
    if isinstance(called := global_symbols.get(callee), ast.Declaration):
        yield from (Suggestion(f"{x.name.name} = ", "Property", f"of {callee}") for x in called.parameters)
    for declaration in [x for x in (file.declarations if file else ()) if x.span.line <= position[0]][-1:]:
        yield from (
            Suggestion(x.name.name, "Variable")
            for x in find_visible_locals(declaration, position)
            if x.visible_from < position
        )
    yield from (_suggest_global(name, symbol) for name, symbol in global_symbols.items())
    yield from (Suggestion(word, "Constant") for word in keywords.CONSTANTS)
    yield from (Suggestion(word, "Keyword") for word in (*keywords.CONNECTIVES, *keywords.OPERATORS))


def get_completions(
    document: Document, position: Position, previous_syntax: ast.File | None
) -> tuple[list[Suggestion], int]:
    """Returns the suggestions at `position`, best first, and the length of the prefix that they replace.

    `previous_syntax` is the file's most recent syntax tree, which is used if the current text cannot be parsed.
    """
    line = document.lines[position[0] - 1][: position[1] - 1]
    if match := _ALLOW_CODE.search(line):
        return [Suggestion(code, "Constant", CODES[code]) for code in sorted(SUPPRESSIBLE_CODES)], len(match[2])
    if match := _MODULE.match(line):
        return list(_suggest_modules(document)), len(match[1])
    if re.search(r"""[#"']""", re.sub(error_hints.STRING, "", line)):
        return [], 0
    prefix_length = len(re.split(r"\W", line)[-1])
    code = _COMMENT_OR_STRING.sub("", "\n".join([*document.lines[: position[0] - 1], line]))
    if match := _IMPORT.search(code):
        return [_suggest_global(name, x.syntax) for name, x in document.get_exports(match[1]).items()], prefix_length
    bracket, callee = [("", ""), *_find_open_brackets(code)][-1]
    if len(line.lstrip()) == prefix_length and bracket in ("", "{"):
        return [
            Suggestion(word, "Keyword") for word in (keywords.STATEMENTS if bracket else keywords.DECLARATIONS)
        ], prefix_length
    if match := _TYPE.match(line):
        return [
            Suggestion(word, "Keyword") for word in (*(() if match[2] else keywords.DOMAINS), *keywords.ELEMENT_KINDS)
        ], prefix_length
    names = _suggest_names(document, document.syntax or previous_syntax, position, callee if bracket == "(" else "")
    first_by_text: dict[str, Suggestion] = {}
    return [x for x in names if first_by_text.setdefault(x.text, x) is x], prefix_length
