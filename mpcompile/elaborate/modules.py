"""Parses a file and its imports, and runs the checks that need no hyperparameters."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from graphlib import CycleError, TopologicalSorter
from typing import cast

from mpcompile.diagnostics import Diagnostic, Span, SpecError, find_closest_name, format_name_suggestion
from mpcompile.elaborate.errors import MAX_ERRORS
from mpcompile.elaborate.sources import (
    Loader,
    Source,
    is_library,
    read_imported_source,
    read_library_source,
    read_source,
    restore_source,
)
from mpcompile.elaborate.static_values import Declaration, Module
from mpcompile.syntax import ast, parse
from mpcompile.syntax.error_hints import make_error

MAX_IMPORT_DEPTH = 50
_LIBRARY_MODULES_HINT = "the library has `std.conv`, `std.aggr`, `std.norm` and `std.nn`; `mpcompile list` shows them"
_DECLARATION_START = re.compile(r"^(?:[#@].*\n)*(?:layer|model|aggregator|fn) (\w+)", re.MULTILINE)

DeclarationReader = Callable[[], ast.Declaration]


@cache
def load_prelude() -> Module:
    source = read_library_source("std.prelude")
    assert source is not None
    return load_module(source)


def load_module(source: Source, loader: Loader = read_imported_source) -> Module:
    return _Importer(loader).load_source(source, ())


def read_module(path: str | os.PathLike[str]) -> Module:
    """Loads the module at `path`, which is a file or a standard library name such as `std.aggr`."""
    is_dotted = isinstance(path, str) and re.fullmatch(r"std(\.\w+)+", path)
    source = read_library_source(str(path)) if is_dotted else None
    if is_dotted and not source and not os.path.exists(path):
        module, member = _split_module_and_member(str(path))
        fix = f'write `load("{module}").{member}`, or `{module} --model {member}` in a command' if member else ""
        raise make_error(
            Span(str(path), 1, 1, 1, 1), f"there is no module `{path}`", fix or _LIBRARY_MODULES_HINT, "file"
        )
    return load_module(source or read_source(path))


def load_library_exports(module: str) -> Mapping[str, Declaration]:
    """Returns the exports of the standard library module `module`, or an empty mapping if it does not exist."""
    source = read_library_source(module)
    return load_module(source).exports if source else {}


def _split_module_and_member(name: str) -> tuple[str, str]:
    """Splits a `name` such as `std.conv.GCNConv` into its module and the most similar export, which may be empty."""
    module, _, member = name.rpartition(".")
    return module, find_closest_name(member, load_library_exports(module))


def restore_module(source: Source, loaded: dict[str, Module]) -> Module:
    """Rebuilds a pickled module from its `source` and the modules `loaded` by its imports."""
    source = restore_source(source)
    if source == load_prelude().source:
        return load_prelude()
    importer = _Importer(lambda name, _: loaded[name].source)
    importer.loaded_modules = {module.source: module for module in loaded.values()}
    return importer.load_source(source, ())


def _parse_declaration(source: Source, start: int, stop: int) -> ast.Declaration:
    """Parses the declaration between the offsets `start` and `stop` of `source`, preserving its line numbers."""
    [declaration] = parse("\n" * source.text.count("\n", 0, start) + source.text[start:stop], source.file).declarations
    return declaration


def _split_library_source(source: Source) -> tuple[str, dict[str, DeclarationReader]]:
    """Returns the text of the imports of the library file `source`, and a lazy parser for each declaration.

    A model uses few of the declarations, and parsing is slow.
    """
    matches = list(_DECLARATION_START.finditer(source.text))
    bounds = [*(match.start() for match in matches), len(source.text)]
    readers: dict[str, DeclarationReader] = {
        m[1]: partial(_parse_declaration, source, *bounds[i : i + 2]) for i, m in enumerate(matches)
    }
    return source.text[: bounds[0]], readers


class _Importer:
    """Loads modules recursively through `loader`, and caches the module or the error of each source."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.loaded_modules: dict[Source, Module] = {}
        self.load_errors: dict[Source, SpecError] = {}

    def load_source(self, source: Source, importers: tuple[Source, ...]) -> Module:
        """Returns the module of `source`. `importers` is the chain of imports that led to it, for cycle detection."""
        if source in self.loaded_modules:
            return self.loaded_modules[source]
        if source in self.load_errors:
            raise self.load_errors[source]
        header, lazy_readers = _split_library_source(source) if is_library(source) else (source.text, {})
        file, module = parse(header, source.file), Module(source)
        errors: list[Diagnostic] = []
        for statement in file.imports:
            try:
                self._run_import(statement, module, (*importers, source))
            except SpecError as error:
                errors += error.diagnostics
            if len(errors) >= MAX_ERRORS:
                break
        readers = {x.name.name: cast(DeclarationReader, lambda x=x: x) for x in file.declarations} | lazy_readers
        module.declarations = {name: Declaration(name, read, module) for name, read in readers.items()}
        errors += [diagnostic for error in _find_declaration_errors(file) for diagnostic in error.diagnostics]
        if errors:
            raise self.load_errors.setdefault(source, SpecError(dict.fromkeys(errors)))
        return self.loaded_modules.setdefault(source, module)

    def _run_import(self, statement: ast.Import, module: Module, chain: tuple[Source, ...]) -> None:
        """Loads the module that `statement` names, and adds the imported declarations to `module`."""
        name, span = statement.module.name, statement.module.span
        source = self.loader(name, module.source)
        if source is None:
            fix = f"it would be `{name.replace('.', '/')}.mp`, beside this file"
            if name.partition(".")[0] == "std":
                parent, member = _split_module_and_member(name)
                fix = f"write `from {parent} import {member}`" if member else _LIBRARY_MODULES_HINT
            if name.partition(".")[0] in ("torch", "torch_geometric"):
                fix = "PyG's layers are in `std.conv`, `std.aggr`, `std.norm` and `std.nn`; `Linear` needs no import"
            raise make_error(span, f"there is no module `{name}`", fix, "import")
        if source in chain:
            cycle = " -> ".join(item.file for item in (*chain[chain.index(source) :], source))
            raise make_error(span, f"imports form a cycle: {cycle}", "move what both need into a third file", "import")
        if len(chain) > MAX_IMPORT_DEPTH:
            raise make_error(span, f"imports nest more than {MAX_IMPORT_DEPTH} deep", code="limit")
        imported = module.imported_modules[name] = self.load_source(source, chain)
        exports = imported.exports
        for alias in statement.aliases:
            if alias.name not in exports:
                raise make_error(
                    alias.span, f"`{name}` has no `{alias.name}`", format_name_suggestion(alias.name, exports), "import"
                )
            module.imports[alias.local_name] = exports[alias.name]


def _find_declaration_errors(file: ast.File) -> Iterator[SpecError]:
    """Yields an error for each duplicate name in `file`, and for recursion among its declarations."""
    imported = [(alias.local_name, alias.span) for statement in file.imports for alias in statement.aliases]
    yield from _find_duplicate_names(imported + [(x.name.name, x.name.span) for x in file.declarations])
    for declaration in file.declarations:
        yield from _find_duplicate_names((x.name.name, x.name.span) for x in declaration.parameters)
    yield from _find_recursion(file.declarations)


def _find_duplicate_names(names: Iterable[tuple[str, Span]]) -> Iterator[SpecError]:
    first_spans: dict[str, Span] = {}
    for name, span in names:
        if first_spans.setdefault(name, span) is not span:
            yield make_error(span, f"`{name}` is already declared on line {first_spans[name].line}", code="duplicate")


def _find_recursion(declarations: Iterable[ast.Declaration]) -> Iterator[SpecError]:
    uses: dict[str, dict[str, Span]] = {}
    for declaration in declarations:
        local = ast.find_bound_names(declaration)
        callees = (node.callee for node in ast.walk_tree(declaration) if isinstance(node, ast.Call))
        uses[declaration.name.name] = {
            callee.name: callee.span for callee in callees if isinstance(callee, ast.Name) and callee.name not in local
        }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        message = f"`{cycle[0]}` calls itself" + (f": {' -> '.join(cycle)}" if len(cycle) > 2 else "")
        yield make_error(uses[cycle[0]][cycle[1]], message, "repeat with `for i in range(n)`", "recursion")
