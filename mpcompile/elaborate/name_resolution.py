"""Resolves a name to a local, a declaration or import of the file, a prelude declaration, or a built-in."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from mpcompile.diagnostics import format_name_suggestion
from mpcompile.elaborate.builtins import BUILTINS
from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.errors import CascadingError, ElaborationError, ErrorValue
from mpcompile.elaborate.hints import get_name_hint
from mpcompile.elaborate.modules import load_prelude
from mpcompile.elaborate.operators import AGGREGATOR_ALIASES
from mpcompile.elaborate.static_values import Builtin, Declaration, Module
from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.syntax import ast
from mpcompile.syntax.keywords import normalize_name


def _look_up_global(module: Module, name: str) -> Declaration | Builtin | None:
    declared = module.declarations.get(name) or module.imports.get(name)
    return declared or load_prelude().declarations.get(name) or BUILTINS.get(name)


def _iterate_global_names(module: Module) -> Iterator[str]:
    return chain(BUILTINS, load_prelude().declarations, module.imports, module.declarations)


def iterate_visible_names(frame: CallFrame) -> Iterator[str]:
    """Iterates over the names in scope, latest locals first, since those are the likeliest spelling suggestions."""
    return chain(reversed(frame.names), _iterate_global_names(frame.declaration.module))


def is_visible(frame: CallFrame, name: str) -> bool:
    return name in frame.names or _look_up_global(frame.declaration.module, name) is not None


def resolve_name(frame: CallFrame, name: str) -> Any:
    if name in frame.names:
        if frame.names[name] is ErrorValue:
            raise CascadingError
        return frame.names[name]
    if definition := _look_up_global(frame.declaration.module, name):
        return definition
    fix = get_name_hint(name) or format_name_suggestion(name, iterate_visible_names(frame))
    if name in frame.declaration.bound_names:
        fix = "the statement that defines it comes later, or stands in a branch that is not taken"
    raise ElaborationError("unknown-name", f"`{name}` is not defined", fix)


def resolve_callee(frame: CallFrame, name: str) -> Any:
    """Returns what `name` refers to in a call.

    A number or IR value is not callable, so it shadows no function: `dropout(x, dropout)` calls the built-in.
    """
    value = resolve_name(frame, name)
    return (isinstance(value, int | float | Value) and _look_up_global(frame.declaration.module, name)) or value


def resolve_function_name(frame: CallFrame, name: str) -> Declaration | Builtin:
    """Returns the function or aggregator that a string `name`, such as "mean", refers to.

    The string may have been passed as an argument, so the callers' modules are searched too.
    """
    modules = dict.fromkeys(caller.declaration.module for caller in frame.iterate_frames())
    for module in modules:
        if function := _look_up_global(module, name) or _look_up_global(module, AGGREGATOR_ALIASES.get(name, name)):
            return function
    candidates = chain.from_iterable(map(_iterate_global_names, modules))
    raise ElaborationError(
        "unknown-name", f'"{name}" names no function or aggregator', format_name_suggestion(name, candidates)
    )


def resolve_domain_variable(frame: CallFrame, node: ast.Name) -> str:
    """Returns the key of the domain name `node` in `frame.domains`.

    A name that holds a string refers to the node set of that name. Its key is quoted, so that it collides with no other
    name.
    """
    if not isinstance(text := frame.names.get(node.name), str):
        return node.name
    if not text.isidentifier():
        raise ElaborationError("argument", f'"{text}" cannot name a node set', "use letters, digits and `_`", node.span)
    frame.domains.setdefault(quoted := f'"{normalize_name(text)}"', None)
    return quoted


def resolve_domain(frame: CallFrame, node: ast.Name) -> Value:
    """Returns the domain that the name `node` refers to in a type."""
    name = resolve_domain_variable(frame, node)
    if name in frame.domains and name not in ("node", "edge"):
        if frame.domains[name] is None and frame.pending_arguments is not None:
            raise ElaborationError("domain", f"no input has said yet which nodes `{name}` stands for", span=node.span)
        domain = frame.domains[name] = frame.domains[name] or b.nodes(name.strip('"'))
        return domain
    local = frame.names.get(name)
    if local is ErrorValue and name not in ("node", "edge", "graph"):
        raise CascadingError
    if isinstance(local, Value) and local.dtype == "domain":
        return local
    builtin_domains = {
        "node": frame.resolve_nodes,
        "edge": frame.resolve_edges,
        "edges": frame.resolve_edges,
        "graph": b.graphs,
    }
    if name in builtin_domains:
        return builtin_domains[name]()
    if name == "pairs":
        return BUILTINS[name].implementation(frame)
    fix = (
        format_name_suggestion(name, ["node", "edge", "graph", *frame.domains])
        or f"declare a node set with `nodes {name}`"
    )
    raise ElaborationError("unknown-name", f"`{name}` is not a domain", fix, node.span)
