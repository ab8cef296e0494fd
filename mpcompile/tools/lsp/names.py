"""Finds and resolves the name at a position in a spec. A position is a 1-based line and column."""

from collections.abc import Iterator
from dataclasses import dataclass

from mpcompile.diagnostics import Span
from mpcompile.elaborate.builtins import BUILTINS
from mpcompile.elaborate.modules import load_prelude
from mpcompile.elaborate.static_values import Builtin
from mpcompile.syntax import ast
from mpcompile.tools.lsp.document import Document

Position = tuple[int, int]
GlobalSymbol = ast.Declaration | Builtin


@dataclass(frozen=True)
class LocalSymbol:
    """One binding of a name inside a declaration."""

    name: ast.Name
    binder: ast.Node
    """The statement, parameter or clause that binds the name."""
    visible_from: Position


def get_start(span: Span) -> Position:
    return span.line, span.column


def get_end(span: Span) -> Position:
    return span.end_line, span.end_column


def contains_position(span: Span, position: Position) -> bool:
    return get_start(span) <= position <= get_end(span)


def find_enclosing_nodes(file: ast.File, position: Position) -> list[ast.Node]:
    """Returns the syntax nodes of `file` that contain `position`, outermost first."""
    path: list[ast.Node] = [file]
    while inner := [node for node in ast.get_children(path[-1]) if contains_position(node.span, position)]:
        path.append(inner[-1])
    return path[1:]


def _list_bound_locals(node: ast.Node, position: Position) -> Iterator[LocalSymbol]:
    """Yields the locals that `node` binds. A comprehension's variables are yielded only if it contains `position`."""
    match node:
        case ast.Assign() if not set(ast.walk_tree(node.value)) & set(node.names):
            yield from (LocalSymbol(name, node, get_end(node.span)) for name in node.names)
        case ast.Input() | ast.Param() | ast.Parameter():
            yield LocalSymbol(node.name, node, get_end(node.span))
        case ast.Nodes() | ast.For() | ast.Fold():
            yield from (LocalSymbol(name, node, get_end(name.span)) for name in node.names)
        case ast.Comprehension() if contains_position(node.span, position):
            yield from (LocalSymbol(name, clause, position) for clause in node.clauses for name in clause.names)


def find_visible_locals(declaration: ast.Declaration, position: Position) -> list[LocalSymbol]:
    """Returns the locals of `declaration` that are bound at or before `position`, nearest first.

    An unbound size name in an input's type also binds a local.
    """
    symbols: list[LocalSymbol] = []
    for node in ast.walk_tree(declaration):
        if isinstance(node, ast.Input) and isinstance(node.type, ast.Type):
            bound_names = {x.name.name for x in symbols}
            sizes = [x for x in node.type.sizes if isinstance(x, ast.Name) and x.name not in bound_names]
            symbols += [LocalSymbol(size, node, get_end(size.span)) for size in sizes]
        symbols += _list_bound_locals(node, position)
    visible = [x for x in symbols if x.visible_from <= position or contains_position(x.name.span, position)]
    return sorted(visible, key=lambda x: (contains_position(x.name.span, position), x.visible_from), reverse=True)


def collect_globals(document: Document, file: ast.File | None) -> dict[str, GlobalSymbol]:
    """Returns the built-ins, the prelude, and the imports and declarations of `file`, keyed by name."""
    symbols: dict[str, GlobalSymbol] = {
        **BUILTINS,
        **{name: x.syntax for name, x in load_prelude().declarations.items()},
    }
    for statement in file.imports if file else ():
        exports = document.get_exports(statement.module.name)
        symbols |= {x.local_name: exports[x.name].syntax for x in statement.aliases if x.name in exports}
    return symbols | {x.name.name: x for x in (file.declarations if file else ())}


def _may_be_called(local: LocalSymbol) -> bool:
    """Returns whether `local` may be callable. A number or a tensor does not shadow a global function in a call."""
    if isinstance(local.binder, ast.Parameter):
        default = local.binder.default
        return isinstance(default.value, str) if isinstance(default, ast.Constant) else default is not None
    return isinstance(local.binder, ast.Param | ast.For | ast.Clause)


def resolve_name(
    document: Document, path: list[ast.Node], position: Position
) -> list[LocalSymbol] | GlobalSymbol | None:
    """Returns the global symbol or the candidate locals that the name at the end of `path` refers to, or None.

    Locals are ordered nearest first. The name refers to the first of them whose binder is executed.
    """
    match path:
        case [ast.Import() as statement, ast.Alias(name=name)]:
            imported = document.get_exports(statement.module.name).get(name)
            return imported.syntax if imported else None
        case [ast.Declaration() as declaration, name] if name is declaration.name:
            return declaration
        case [*_, ast.Call(callee=ast.Name() as callee), ast.Keyword(name=name)]:
            called = collect_globals(document, document.syntax).get(callee.name)
            parameters = called.parameters if isinstance(called, ast.Declaration) else ()
            return [LocalSymbol(x.name, x, position) for x in parameters if x.name.name == name] or None
        case [ast.Declaration() as declaration, *_, ast.Name(name=name) as node]:
            matching_locals = [x for x in find_visible_locals(declaration, position) if x.name.name == name]
            is_called = isinstance(path[-2], ast.Call) and path[-2].callee is node
            if matching_locals and (not is_called or _may_be_called(matching_locals[0])):
                return matching_locals
            return collect_globals(document, document.syntax).get(name) or matching_locals or None
    return None


def find_definition(document: Document, position: Position) -> Span | None:
    """Returns the span that defines the name at `position`, or None for a built-in or an unresolved name."""
    path = find_enclosing_nodes(document.syntax, position) if document.syntax else []
    match path:
        case [ast.Import(), ast.Name(name=name)]:
            module = document.import_module(name)
            return Span(module.source.file, 1, 1, 1, 1) if module else None
    target = resolve_name(document, path, position)
    if isinstance(target, list):
        return target[0].name.span
    return target.name.span if isinstance(target, ast.Declaration) else None
