"""Loads lark's LALR parser for `mp.lark`, from the user's cache directory if it was built before."""

import hashlib
import io
import sys
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from pathlib import Path

import lark
from lark.lark import PostLex

from mpcompile.utils.cache import read_verified_cache_file, write_verified_cache_file

LINE_END = "_NL"
END = "$END"
_DEPTH_CHANGES = {"(": 1, "[": 1, ")": -1, "]": -1}


class _LineJoiner(PostLex):
    """Drops line ends while a `(` or `[` is open."""

    always_accept = (LINE_END,)

    def process(self, stream: Iterator[lark.Token]) -> Iterator[lark.Token]:
        depth = 0
        for token in stream:
            depth += _DEPTH_CHANGES.get(token.value, 0)
            if not (depth and token.type == LINE_END):
                yield token


@cache
def load_parser() -> lark.Lark:
    """Returns the parser. Lark's `cache` option is not used, since it neither writes atomically nor checks the file."""
    grammar = files("mpcompile.grammar").joinpath("mp.lark").read_text("utf-8")
    inputs = grammar, Path(__file__).read_bytes(), __name__, lark.__version__, sys.version
    name = hashlib.sha256(repr(inputs).encode()).hexdigest() + ".parser"
    if saved := read_verified_cache_file(name):
        return lark.Lark.load(io.BytesIO(saved))
    parser = lark.Lark(grammar, parser="lalr", postlex=_LineJoiner(), propagate_positions=True)
    parser.save(stream := io.BytesIO())
    write_verified_cache_file(name, stream.getvalue())
    return parser


def get_terminal_patterns() -> dict[str, str]:
    """Returns the regular expression of each terminal, by name."""
    return {terminal.name: terminal.pattern.to_regexp() for terminal in load_parser().terminals}
