"""Runs lark's parser over a text and converts its parse tree to the syntax tree."""

from dataclasses import dataclass
from typing import Any

import lark
from lark.tree import Meta

from mpcompile.diagnostics import Span
from mpcompile.syntax import ast
from mpcompile.syntax.ast_builder import AstBuilder
from mpcompile.syntax.grammar import END, load_parser


@dataclass(slots=True)
class Token:
    token_type: str
    """The name of the grammar's terminal, or "" for a character that starts no terminal."""
    text: str
    offset: int
    line: int
    column: int
    rule: str = ""
    """The innermost grammar rule that contains the token. It distinguishes a sign from a subtraction, for example."""


class UnexpectedToken(Exception):
    """The grammar admits only the terminals `expected` in the position of the lookahead token."""

    def __init__(self, expected: set[str]) -> None:
        self.expected = expected


def _convert_token(token: Any) -> Token:
    return Token(token.type, token.value, token.start_pos, token.line, token.column)


class LalrParser(lark.visitors.Transformer_NonRecursive):
    """Parses `text` once. Spans quote `original`, which has the same lines and columns."""

    def __init__(self, text: str, file: str, original: str) -> None:
        super().__init__()
        self._text, self._file, self._original, self._builder = text, file, original, AstBuilder()
        self._stream: list[Token] = []
        """Every token up to the end of the text or the first unexpected one, inclusive."""
        self.tokens: list[Token] = []
        """The tokens that were consumed."""
        self._tokens_without_rule: list[Token] = []

    @property
    def lookahead(self) -> Token:
        """The first token that was not consumed."""
        return self._stream[len(self.tokens)]

    def parse(self) -> ast.File:
        """Returns the syntax tree. Raises the text's first error: `UnexpectedToken`, or the builder's `SpecError`."""
        text, parser = self._text, load_parser().parse_interactive(self._text)
        last = Token(END, "", len(text), text.count("\n") + 1, len(text) - text.rfind("\n"))
        try:
            for token in parser.lexer_thread.lex(parser.parser_state):
                parser.feed_token(token)
                self._stream.append(_convert_token(token))
            root = parser.feed_eof()
        except lark.UnexpectedCharacters as error:
            last = Token("", error.char, error.pos_in_stream or 0, error.line, error.column)
        except lark.UnexpectedToken as error:
            last = last if error.token.type == END else _convert_token(error.token)
        else:
            self._stream.append(last)
            return self.transform(root)
        self._stream.append(last)
        # The builder may reject a subtree that was complete before the unexpected token.
        self.transform(lark.Tree("_stack", parser.parser_state.value_stack))
        self.tokens = self._stream[:-1]
        raise UnexpectedToken({symbol for symbol in parser.choices() if symbol.isupper()} - {END})

    def __default_token__(self, token: lark.Token) -> str:
        return token.value

    def __default__(self, data: str, children: list[Any], meta: Meta) -> Any:
        """Builds the node of the rule `data`. Lark calls this for each subtree, in postorder."""
        if data.startswith("_"):
            return children
        span = Span(self._file, 1, 1, 1, 1, self._original)
        if not meta.empty:
            self._consume_tokens(str(data), meta)
            span = Span(self._file, meta.line, meta.column, meta.end_line, meta.end_column, self._original)
        return getattr(self._builder, data)(span, *children)

    def _consume_tokens(self, rule: str, meta: Meta) -> None:
        """Consumes the tokens up to the end of `meta`, and assigns `rule` to those in it that have none yet."""
        while self.lookahead.offset < meta.end_pos:
            self._tokens_without_rule.append(self.lookahead)
            self.tokens.append(self.lookahead)
        while self._tokens_without_rule and self._tokens_without_rule[-1].offset >= meta.start_pos:
            self._tokens_without_rule.pop().rule = rule
