"""Computes hover text: a value's domain and shape, or a declaration's signature and comment."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice, takewhile
from typing import Any

from mpcompile.diagnostics import Span
from mpcompile.driver.lint import format_settings, generate_sample_settings
from mpcompile.elaborate import Instance, Module
from mpcompile.elaborate.instances import trace_elaboration
from mpcompile.elaborate.static_values import Builtin, describe_value, format_domain, format_type
from mpcompile.ir import Binding, Value
from mpcompile.syntax import ast
from mpcompile.tools.lsp.document import Document
from mpcompile.tools.lsp.names import (
    GlobalSymbol,
    LocalSymbol,
    Position,
    contains_position,
    find_enclosing_nodes,
    get_end,
    get_start,
    resolve_name,
)

MAX_TRIES = 12
MAX_TYPES = 4


@dataclass(frozen=True)
class _SampleElaboration:
    """The bindings of a declaration elaborated with sample values, and a note that lists those values."""

    bindings: list[Binding]
    note: str


def _get_source_text(span: Span) -> str:
    lines = span.text.split("\n")[span.line - 1 : span.end_line]
    lines[-1] = lines[-1][: span.end_column - 1]
    return "\n".join(lines)[span.column - 1 :]


def _format_default(value: Any) -> str:
    return describe_value(value).strip("`") if value is None or isinstance(value, int | float) else "..."


def format_signature(symbol: GlobalSymbol) -> str:
    if isinstance(symbol, ast.Declaration):
        arguments = ", ".join(_get_source_text(x.span) for x in symbol.parameters)
        return f"{symbol.keyword} {symbol.name.name}({arguments})"
    parameters = list(inspect.signature(symbol.implementation).parameters.values())[1:]
    prefixes: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    formatted = [
        prefixes.get(x.kind, "") + x.name + ("" if x.default is x.empty else f" = {_format_default(x.default)}")
        for x in parameters
    ]
    return symbol.name if symbol.is_called_implicitly else f"{symbol.name}({', '.join(formatted)})"


def _describe_global(symbol: GlobalSymbol) -> list[str]:
    """Returns the hover lines of `symbol`: its leading comment, its signature and its inputs."""
    if isinstance(symbol, Builtin):
        return ["# built in", format_signature(symbol)]
    preceding_lines = reversed(symbol.span.text.split("\n")[: symbol.span.line - 1])
    comment = [line for line in takewhile(lambda line: line.startswith(("#", "@")), preceding_lines) if line[0] == "#"]
    inputs = [f"  {_get_source_text(x.span)}" for x in ast.walk_tree(*symbol.body) if isinstance(x, ast.Input)]
    return [*reversed(comment), format_signature(symbol), *inputs]


@lru_cache(maxsize=32)
def _elaborate_sample(module: Module, name: str) -> _SampleElaboration:
    """Elaborates the declaration `name` with sample values for its required hyperparameters.

    Distinct sizes are tried first, so that a shape shows which hyperparameter it comes from. If every attempt has
    errors, the one with the most bindings is returned.
    """
    missing = [x.name for x in module.declarations[name].hyperparameters if x.required]
    distinct: Mapping[str, Any] = {key: 16 * (i + 1) for i, key in enumerate(missing)}
    elaborations = []
    for settings in islice(chain([distinct], generate_sample_settings(missing)), MAX_TRIES if missing else 1):
        context = trace_elaboration(Instance(module, name, (), settings))
        assumptions = [format_settings(settings), *(f"a sample shape for {x}" for x in context.open_inputs)]
        note = f"in {name} with {', '.join(filter(None, assumptions))}" if any(assumptions) else ""
        elaborations.append(_SampleElaboration(context.bindings, note))
        if not context.errors:
            return elaborations[-1]
    return max(elaborations, key=lambda x: len(x.bindings))


def _format_type(value: Value, local: LocalSymbol) -> str:
    """Returns the type of `value` in spec notation, with the geometric type that `local` is declared with."""
    if value.category == "edges":
        return f"{' -> '.join(map(format_domain, value.endpoints))}  # {format_domain(value)}"
    declared = getattr(local.binder, "type", None)
    if isinstance(declared, ast.Type) and declared.element_kind and value.dtype == "float" != declared.element_kind:
        return format_type(value).replace("[", f" {declared.element_kind}[", 1).lstrip()
    return format_domain(value) if value.dtype == "domain" else format_type(value)


def _is_binding_of(binding: Binding, local: LocalSymbol) -> bool:
    """Returns whether elaborating the binder of `local` produced `binding`."""
    span, binder_span = binding.location.span, local.binder.span
    is_contained = (
        contains_position(binder_span, get_start(span)) and contains_position(binder_span, get_end(span))
    ) or binding.statement == "fold"
    return (
        binding.name == local.name.name
        and span.file == binder_span.file
        and is_contained
        and contains_position(span, get_start(binder_span))
    )


def _describe_types(module: Module, declaration: ast.Declaration, candidates: list[LocalSymbol]) -> list[str]:
    """Returns hover lines with the types of the first of `candidates` that elaboration binds.

    Types come from the uses of `declaration` by the file's models, or else from elaborating it alone. The types in a
    function depend on its arguments, so they come from its callers.
    """
    elaborated_declaration = module.declarations[declaration.name.name]
    callers = [
        x
        for x in module.declarations.values()
        if x.keyword == "model" or (elaborated_declaration.is_function and not x.is_function)
    ]
    for caller in dict.fromkeys(
        [elaborated_declaration] * (elaborated_declaration.keyword == "model")
        + callers
        + [elaborated_declaration] * (elaborated_declaration.keyword != "fn")
    ):
        elaboration = _elaborate_sample(module, caller.name)
        for local in candidates:
            if types := dict.fromkeys(
                _format_type(x.value, local) for x in elaboration.bindings if _is_binding_of(x, local)
            ):
                lines = [f"{local.name.name}: {text}" for text in islice(types, MAX_TYPES)]
                return lines + [f"# {elaboration.note}"] * bool(elaboration.note)
    return []


def get_hover(document: Document, position: Position) -> tuple[str, Span] | None:
    """Returns the hover text, in spec notation, and the span of the name at `position`, or None if there is none."""
    path = find_enclosing_nodes(document.syntax, position) if document.syntax else []
    target = resolve_name(document, path, position)
    if target is None:
        return None
    if not isinstance(target, list):
        return "\n".join(_describe_global(target)), path[-1].span
    declaration, lines = path[0], []
    if document.module and isinstance(declaration, ast.Declaration):
        is_binder = contains_position(target[0].name.span, position)
        lines = _describe_types(document.module, declaration, target[:1] if is_binder else target)
    return "\n".join(lines) or _get_source_text(target[0].binder.span).partition("\n")[0].removesuffix(" {"), path[
        -1
    ].span
