"""Parses, loads and lints an editor's buffer, which may be unsaved or contain syntax errors."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mpcompile.diagnostics import Diagnostic, SpecError
from mpcompile.driver.lint import lint_module
from mpcompile.elaborate import Declaration, Module, Source, load_module, read_imported_source
from mpcompile.syntax import ast, parse
from mpcompile.syntax.error_hints import UNCLOSED_MESSAGE

MAX_REPAIRS = 5


def _repair_syntax_error(lines: list[str], error: Diagnostic) -> None:
    """Edits `lines` in place to remove `error`, without moving any other line.

    An unclosed block is closed at the end of the file. Otherwise the invalid line is blanked, or replaced by a
    placeholder header if it opens a block.
    """
    line = lines[error.span.line - 1]
    if error.message == UNCLOSED_MESSAGE.format("{"):
        lines.append("}")
    elif line.rstrip().endswith("{"):
        lines[error.span.line - 1] = "if _ {" if line[0].isspace() else "layer _ {"
    else:
        lines[error.span.line - 1] = ""


@dataclass(frozen=True, eq=False)
class Document:
    source: Source
    open_sources: Mapping[str, Source]
    """Every open file, by its real path. Imports read these rather than the disk."""

    @cached_property
    def lines(self) -> list[str]:
        return self.source.text.split("\n")

    @cached_property
    def repaired(self) -> tuple[Source, ast.File] | None:
        """The source and its syntax tree after syntax errors are removed, or None if `MAX_REPAIRS` attempts fail."""
        lines = list(self.lines)
        for _ in range(MAX_REPAIRS):
            source = Source(self.source.file, "\n".join(lines))
            try:
                return source, parse(source.text, source.file)
            except SpecError as error:
                for diagnostic in error.diagnostics:
                    _repair_syntax_error(lines, diagnostic)
        return None

    @property
    def syntax(self) -> ast.File | None:
        return self.repaired[1] if self.repaired else None

    @cached_property
    def module(self) -> Module | None:
        with suppress(SpecError):
            return load_module(self.repaired[0], self._load_source) if self.repaired else None
        return None

    def _load_source(self, name: str, importer: Source) -> Source | None:
        """Returns the source of the module `name` that `importer` imports, preferring an open buffer to the disk."""
        sibling_path = Path(importer.file).parent / (name.replace(".", "/") + ".mp")
        return self.open_sources.get(os.path.realpath(sibling_path)) or read_imported_source(name, importer)

    def import_module(self, name: str) -> Module | None:
        """Returns the module that this document would import as `name`, or None if it is missing or invalid."""
        with suppress(SpecError):
            source = self._load_source(name, self.source)
            return load_module(source, self._load_source) if source else None
        return None

    def get_exports(self, name: str) -> Mapping[str, Declaration]:
        """Returns the declarations that can be imported from the module `name`, or none if it cannot be loaded."""
        module = self.import_module(name)
        return module.exports if module else {}

    def compute_diagnostics(self) -> list[Diagnostic]:
        try:
            return lint_module(load_module(self.source, self._load_source), {})
        except SpecError as error:
            return error.diagnostics
