"""Constructs the nodes of the syntax tree from the children of each grammar rule."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mpcompile.diagnostics import SUPPRESSIBLE_CODES, Span, format_name_suggestion
from mpcompile.syntax import ast
from mpcompile.syntax.error_hints import make_error
from mpcompile.syntax.keywords import CONSTANTS, ELEMENT_KINDS, normalize_name


def _make_node_callback(node: Callable[..., ast.Node]) -> Callable[..., ast.Node]:
    """Returns the method for a rule whose children are exactly the fields of `node`."""
    return lambda self, span, *parts: node(span, *parts)


def _collect_children(self: Any, span: Span, *parts: Any) -> tuple[Any, ...]:
    return parts


class AstBuilder:
    """Has one method per rule of `mp.lark`, which takes the rule's span and children and returns its node."""

    block = names = parameters = sizes = states = _collect_children
    binary = _make_node_callback(ast.Binary)
    clause = _make_node_callback(ast.Clause)
    conditional = _make_node_callback(ast.Conditional)
    ellipsis = _make_node_callback(ast.EllipsisLiteral)
    fold = _make_node_callback(ast.Fold)
    for_ = _make_node_callback(ast.For)
    input = _make_node_callback(ast.Input)
    link = _make_node_callback(ast.EdgeSetType)
    nodes = _make_node_callback(ast.Nodes)
    parameter = state = _make_node_callback(ast.Parameter)
    require = _make_node_callback(ast.Require)
    return_ = _make_node_callback(ast.Return)
    starred = _make_node_callback(ast.Starred)
    unary = _make_node_callback(ast.Unary)
    waived = _make_node_callback(ast.Suppression)

    def start(self, span: Span, *items: ast.Node) -> ast.File:
        imports = tuple(item for item in items if isinstance(item, ast.Import))
        return ast.File(span, imports, tuple(item for item in items if isinstance(item, ast.Declaration)))

    def import_(self, span: Span, module: ast.Name, *aliases: ast.Alias) -> ast.Import:
        return ast.Import(span, module, aliases)

    def dotted(self, span: Span, *parts: str) -> ast.Name:
        return ast.Name(span, normalize_name(".".join(parts)))

    def alias(self, span: Span, name: str, local: str | None) -> ast.Alias:
        return ast.Alias(span, normalize_name(name), normalize_name(local or name))

    def declaration(self, span: Span, keyword: str, name: ast.Name, parameters: Any, body: ast.Block) -> ast.Node:
        return ast.Declaration(span, keyword, name, parameters, body)

    def waived_declaration(self, span: Span, codes: frozenset[str], declaration: ast.Declaration) -> ast.Node:
        return replace(declaration, suppressed_codes=declaration.suppressed_codes | codes)

    def formula(self, span: Span, value: ast.Expression) -> ast.Block:
        return (ast.Return(value.span, value),)

    def waiver(self, span: Span, *codes: ast.Constant) -> frozenset[str]:
        for code in codes:
            if code.value not in SUPPRESSIBLE_CODES:
                fix = (
                    format_name_suggestion(str(code.value), SUPPRESSIBLE_CODES)
                    or f"the codes are {', '.join(sorted(SUPPRESSIBLE_CODES))}"
                )
                raise make_error(code.span, f"`{code.value}` is not a code that can be waived", fix, "unknown-name")
        return frozenset(str(code.value) for code in codes)

    def assign(self, span: Span, keyword: str, names: Any, type: Any, over: Any, value: Any, key: Any) -> Any:
        if key and (keyword != "output" or len(names) > 1):
            raise make_error(key.span, "`as` names one `input`, `output`, `param` or `buffer`")
        if value is None and keyword != "output":
            raise make_error(span, f"`{keyword}` needs a value", f"write `{keyword} {names[0].name} = ...`")
        if over and keyword not in ("message", "aggregate"):
            raise make_error(over.span, f"`{keyword}` takes no `over`", "only `message` and `aggregate` run over edges")
        value = value or (names[0] if len(names) == 1 else ast.List(span, names))
        return ast.Assign(span, keyword, names, type, over, value, key)

    def param(self, span: Span, keyword: str, name: ast.Name, type: Any, value: Any, key: Any) -> ast.Param:
        if value is None:
            fix = "add `= glorot`, `= normal(std)`, `= uniform(lo, hi)` or a constant"
            raise make_error(span, f"`{name.name}` has no initial value", fix)
        return ast.Param(span, keyword, name, type, value, key)

    def if_(self, span: Span, condition: ast.Expression, then: ast.Block, otherwise: Any = None) -> ast.If:
        return ast.If(span, condition, then, (otherwise,) if isinstance(otherwise, ast.If) else otherwise or ())

    def type(self, span: Span, first: ast.Name, element_kind: ast.Name | None, sizes: Any) -> ast.Type:
        if element_kind is None and first.name in ELEMENT_KINDS:
            return ast.Type(span, None, first.name, sizes or ())
        if element_kind and element_kind.name not in ELEMENT_KINDS:
            fix = (
                format_name_suggestion(element_kind.name, ELEMENT_KINDS) or f"the kinds are {', '.join(ELEMENT_KINDS)}"
            )
            raise make_error(element_kind.span, f"`{element_kind.name}` is not an element kind", fix, "unknown-name")
        return ast.Type(span, first, element_kind.name if element_kind else None, sizes or ())

    def bare_type(self, span: Span, sizes: Any) -> ast.Type:
        return ast.Type(span, None, None, sizes)

    def name(self, span: Span, word: str) -> ast.Name:
        if word in (*CONSTANTS, "not"):
            raise make_error(span, f"`{word}` cannot be used as a name")
        return ast.Name(span, normalize_name(word))

    def variable(self, span: Span, word: str) -> ast.Expression:
        return ast.Constant(span, CONSTANTS[word]) if word in CONSTANTS else ast.Name(span, normalize_name(word))

    def number(self, span: Span, digits: str) -> ast.Constant:
        if not digits.replace("_", "").isdigit():
            return ast.Constant(span, float(digits))
        if len(digits) > 40 or int(digits) >= 2**63:
            raise make_error(span, "this integer does not fit in 64 bits", "write it as a float", "limit")
        return ast.Constant(span, int(digits))

    def string(self, span: Span, quoted: str) -> ast.Constant:
        return ast.Constant(span, quoted[1:-1])

    def parenthesized(self, span: Span, value: ast.Expression) -> ast.Expression:
        return value

    def comprehension(self, span: Span, item: ast.Expression, *clauses: ast.Clause) -> ast.Comprehension:
        return ast.Comprehension(span, item, clauses)

    def comparator(self, span: Span, *words: str) -> str:
        return " ".join(words)

    def comparison(self, span: Span, *parts: Any) -> ast.Comparison:
        return ast.Comparison(span, parts[::2], parts[1::2])

    def keyword(self, span: Span, name: str, value: ast.Expression) -> ast.Keyword:
        return ast.Keyword(span, normalize_name(name), value)

    def keywords(self, span: Span, pairs: ast.Expression) -> ast.Keyword:
        return ast.Keyword(span, ast.SPLICED_KEYWORD, pairs)

    def call(self, span: Span, callee: ast.Expression, *parts: Any) -> ast.Call:
        keywords = tuple(part for part in parts if isinstance(part, ast.Keyword))
        arguments = parts[: len(parts) - len(keywords)]
        if any(isinstance(part, ast.Keyword) for part in arguments):
            raise make_error(keywords[0].span, "a named argument stands before an unnamed one", "put named ones last")
        return ast.Call(span, callee, arguments, keywords)

    def slice(self, span: Span, start: Any, stop: Any, step: Any = None) -> ast.Slice:
        return ast.Slice(span, start, stop, step)

    def subscript(self, span: Span, value: ast.Expression, *indices: ast.Expression) -> ast.Subscript:
        """Returns the subscript node. NumPy's `None` for a new axis is accepted only in `indices`."""
        new_axes = [isinstance(index, ast.Name) and index.name == "None" for index in indices]
        normalized = (
            ast.Constant(x.span, None) if is_new_axis else x for x, is_new_axis in zip(indices, new_axes, strict=True)
        )
        return ast.Subscript(span, value, tuple(normalized))

    def attribute(self, span: Span, value: ast.Expression, name: str) -> ast.Attribute:
        return ast.Attribute(span, value, normalize_name(name))

    def list(self, span: Span, *items: ast.Expression) -> ast.List:
        return ast.List(span, items)
