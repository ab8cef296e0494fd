"""Defines the compile-time values other than numbers, strings and lists, and formats values for messages."""

from __future__ import annotations

import hashlib
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mpcompile.diagnostics import Span
from mpcompile.elaborate.sources import Source, strip_directory
from mpcompile.ir import Init, SourceLocation, Value
from mpcompile.ir.domain import get_lineage
from mpcompile.ir.value import Shape
from mpcompile.syntax import ast

DeclarationPath = tuple[tuple[int, ...], ...]
"""Identifies and orders declarations: for each enclosing instance, a line, a column, and list or loop indices."""


@dataclass(frozen=True)
class Hyperparameter:
    name: str
    required: bool


@dataclass(eq=False)
class Module:
    """A loaded spec file."""

    source: Source
    declarations: dict[str, Declaration] = field(default_factory=dict, repr=False)
    """The declarations of the file itself, in source order."""
    imports: dict[str, Declaration] = field(default_factory=dict, repr=False)
    imported_modules: dict[str, Module] = field(default_factory=dict, repr=False)
    """The modules that the file imports from, by dotted name."""

    @property
    def exports(self) -> Mapping[str, Declaration]:
        """The declarations that another file can import: this file's declarations and imports."""
        return ChainMap(self.declarations, self.imports)

    @property
    def files(self) -> list[str]:
        """This module's file, followed by its transitive imports from outside the standard library."""
        modules = [self]
        for module in modules:
            modules += [
                x for name, x in module.imported_modules.items() if not name.startswith("std.") and x not in modules
            ]
        return list(dict.fromkeys(module.source.file for module in modules))

    @cached_property
    def digest(self) -> str:
        """A hash of the text of this module and of its transitive imports."""
        parts = [self.source.text, *(module.digest for module in self.imported_modules.values())]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the module as text, so that a saved model depends neither on files nor on the AST classes."""
        from mpcompile.elaborate.modules import restore_module

        return restore_module, (strip_directory(self.source), self.imported_modules)

    def __deepcopy__(self, memo: Any) -> Module:
        return self


@dataclass(frozen=True, eq=False)
class Declaration:
    """A layer, model, aggregator or function of `module`. Its syntax tree is parsed on first use."""

    name: str
    read_syntax: Callable[[], ast.Declaration] = field(repr=False)
    module: Module

    @cached_property
    def syntax(self) -> ast.Declaration:
        return self.read_syntax()

    @property
    def keyword(self) -> str:
        return self.syntax.keyword

    @property
    def span(self) -> Span:
        return self.syntax.name.span

    @cached_property
    def input_names(self) -> list[str]:
        """The names of all inputs that the body may declare, in any branch."""
        return [node.name.name for node in ast.walk_tree(*self.syntax.body) if isinstance(node, ast.Input)]

    @cached_property
    def bound_names(self) -> set[str]:
        return ast.find_bound_names(self.syntax)

    @cached_property
    def param_keys(self) -> set[str]:
        """The names of the `param` and `buffer` statements that have no `as`."""
        nodes = ast.walk_tree(*self.syntax.body)
        return {node.name.name for node in nodes if isinstance(node, ast.Param) and node.key is None}

    @cached_property
    def forwards_inputs(self) -> bool:
        """Whether the declaration also accepts the inputs of a layer that it calls with `...`."""
        calls = (node for node in ast.walk_tree(*self.syntax.body) if isinstance(node, ast.Call))
        return any(isinstance(argument, ast.EllipsisLiteral) for call in calls for argument in call.arguments)

    @property
    def is_function(self) -> bool:
        """Whether a call runs the body on its arguments, instead of constructing an instance."""
        return self.keyword == "fn" or (self.keyword == "aggregator" and not self.input_names)

    @property
    def signature(self) -> list[Hyperparameter]:
        return [Hyperparameter(x.name.name, x.default is None) for x in self.syntax.parameters]

    @property
    def hyperparameters(self) -> list[Hyperparameter]:
        """The parameters of `signature`, except that a top-level function's required ones are program inputs."""
        return [x for x in self.signature if not (self.is_function and x.required)]


@dataclass(frozen=True, eq=False)
class Builtin:
    name: str
    implementation: Callable[..., Any]
    """Called as `implementation(frame, ...)`. Its other parameters are the function's signature in the language."""
    is_called_implicitly: bool = False
    """Whether the name without parentheses calls the function, as with `edges`."""


@dataclass(eq=False)
class Layer:
    """An instance of a layer, a model or an aggregator with inputs."""

    declaration: Declaration
    arguments: Mapping[str, Any]
    key: str | None = None
    """The prefix of its `state_dict` keys. None until the layer is stored, or passed to an instance that has a key."""
    declaration_path: DeclarationPath = ()
    is_stored: bool = False
    """Whether a `param` holds it."""
    location: SourceLocation | None = None
    """The source location at which the layer was assigned its key."""
    origin: str = ""
    """The name of the outermost layer's hyperparameter that supplied this layer, if any."""
    original_arguments: Mapping[str, Any] | None = None
    """For a `copy` with changed arguments: the original ones, which determine its weights."""
    is_alias: bool = False
    submodules: Mapping[str, Any] | None = None
    """Descriptions that replace the layers which the spec constructs, as in `Instance.submodules`."""

    @property
    def name(self) -> str:
        return self.declaration.name


@dataclass(frozen=True)
class KeyedFunction:
    """A function that is a submodule, as `relu` is in a `Sequential`, and that has a hook or a mode of its own."""

    function: Any
    key: str


@dataclass(frozen=True)
class Initialiser:
    make_init: Callable[[Shape], Init]


def flatten_lists(value: Any) -> list[Any]:
    """Returns the leaves of the nested list `value`, or `[value]` if it is not a list."""
    return [leaf for item in value for leaf in flatten_lists(item)] if isinstance(value, list) else [value]


def collect_ir_values(operands: Sequence[Any]) -> list[Value]:
    return [x for x in flatten_lists(list(operands)) if isinstance(x, Value)]


def format_domain(domain: Value) -> str:
    """Returns `domain` in the syntax of the language, such as `self_loops(edges)`."""
    *derived, root = get_lineage(domain)
    if root.info.is_input:
        name = str(root.attrs.get("name", "graph"))
    else:
        name = root.op if root.info.is_complete else f"{root.op}(...)"
    for x in reversed(derived):
        name = f"{x.op}({name}{', ...' if x.info.derivation == 'subset' else ''})"
    return name


def format_type(x: Value) -> str:
    """Returns the type of `x` in the syntax of the language, such as `node int[3]`."""
    domain = format_domain(x.domain) if x.domain else ""
    words = ["edge" if domain == "edges" else domain, "" if x.dtype == "float" else x.dtype]
    head = " ".join(filter(None, words))
    return head + (str(list(x.shape)) if x.shape or not head else "")


def describe_value(value: Any) -> str:
    """Returns a noun phrase that describes `value` in an error message."""
    match value:
        case Value(dtype="domain"):
            return f"the {'edge' if value.category == 'edges' else 'node'} set `{format_domain(value)}`"
        case Value():
            return f"`{format_type(value)}`"
        case Layer():
            return f"an instance of `{value.name}`"
        case Declaration():
            return f"the {value.keyword} `{value.name}`"
        case Builtin():
            return f"the function `{value.name}`"
        case KeyedFunction():
            return describe_value(value.function)
        case Initialiser():
            return "an initialiser"
        case list():
            return f"a list of {len(value)}"
        case str():
            return f'the string "{value}"'
    return f"`{str(value).lower()}`"
