"""Defines the nodes of the abstract syntax tree, and its traversal."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, dataclass_transform

from mpcompile.diagnostics import Span


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True, eq=False)
class Node:
    span: Span

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)


class Expression(Node):
    pass


class Constant(Expression):
    value: bool | int | float | str | None


class Name(Expression):
    name: str


class List(Expression):
    """A list or a tuple."""

    items: tuple[Expression, ...]


class Starred(Expression):
    value: Expression


class Clause(Node):
    """One `for names in items if condition` clause of a comprehension."""

    names: tuple[Name, ...]
    items: Expression
    condition: Expression | None


class Comprehension(Expression):
    item: Expression
    clauses: tuple[Clause, ...]


class Unary(Expression):
    operator: str
    operand: Expression


class Binary(Expression):
    left: Expression
    operator: str
    right: Expression


class Comparison(Expression):
    operands: tuple[Expression, ...]
    operators: tuple[str, ...]


class Conditional(Expression):
    then: Expression
    condition: Expression
    otherwise: Expression


SPLICED_KEYWORD = "**"
"""The name of the `Keyword` node for `**pairs`, whose value is a list of `[name, value]` pairs."""


class Keyword(Node):
    name: str
    value: Expression


class Call(Expression):
    callee: Expression
    arguments: tuple[Expression, ...]
    keywords: tuple[Keyword, ...]


class Slice(Expression):
    start: Expression | None
    stop: Expression | None
    step: Expression | None


class EllipsisLiteral(Expression):
    """The token `...` in a subscript, a shape or an argument list."""


class Subscript(Expression):
    value: Expression
    indices: tuple[Expression, ...]


class Attribute(Expression):
    value: Expression
    name: str


class Type(Node):
    domain: Name | None
    element_kind: str | None
    sizes: tuple[Expression, ...]


class EdgeSetType(Node):
    """The type of an edge set: `user -> item`."""

    senders: Name
    receivers: Name


class Statement(Node):
    pass


Block = tuple[Statement, ...]


class Assign(Statement):
    """A `let`, `message`, `aggregate`, `update`, `readout` or `output` statement."""

    keyword: str
    names: tuple[Name, ...]
    type: Type | None
    over: Expression | None
    value: Expression
    key: Expression | None


class Input(Statement):
    name: Name
    type: Type | EdgeSetType
    default: Expression | None
    key: Expression | None


class Param(Statement):
    """A `param` or `buffer` statement."""

    keyword: str
    name: Name
    type: Type | None
    value: Expression
    key: Expression | None


class Nodes(Statement):
    names: tuple[Name, ...]


class For(Statement):
    names: tuple[Name, ...]
    items: Expression
    body: Block


class If(Statement):
    condition: Expression
    then: Block
    otherwise: Block


class Require(Statement):
    condition: Expression
    message: Expression | None


class Return(Statement):
    value: Expression


class Parameter(Node):
    """A parameter of a declaration, or a state of a fold."""

    name: Name
    default: Expression | None


class Fold(Statement):
    names: tuple[Name, ...]
    elements: Expression
    states: tuple[Parameter, ...]
    body: Block


class Suppression(Statement):
    """A statement under `@allow`, which suppresses the diagnostics `codes`."""

    codes: frozenset[str]
    statement: Statement


class Declaration(Node):
    keyword: str
    name: Name
    parameters: tuple[Parameter, ...]
    body: Block
    """The statements. The short form `= expr` is stored as a block that returns `expr`."""
    suppressed_codes: frozenset[str] = frozenset()


class Alias(Node):
    name: str
    local_name: str


class Import(Node):
    module: Name
    aliases: tuple[Alias, ...]


class File(Node):
    imports: tuple[Import, ...]
    declarations: tuple[Declaration, ...]


def get_children(node: Node) -> list[Node]:
    parts: Iterator[Any] = (x for field in vars(node).values() for x in (field if type(field) is tuple else [field]))
    return [part for part in parts if isinstance(part, Node)]


def walk_tree(*roots: Node, expand: Callable[[Node], list[Node]] = get_children) -> Iterator[Node]:
    """Yields `roots` and their descendants in preorder. `expand` returns the children to visit."""
    stack = list(reversed(roots))
    while stack:
        yield (node := stack.pop())
        stack.extend(reversed(expand(node)))


def find_bound_names(*roots: Node) -> set[str]:
    """Returns the names that `roots` or their descendants bind."""
    names: set[str] = set()
    for node in walk_tree(*roots):
        if isinstance(node, Assign | Nodes | For | Fold | Clause):
            names.update(name.name for name in node.names)
        elif isinstance(node, Input | Param | Parameter):
            names.add(node.name.name)
    return names
