"""Defines a Pygments lexer that is derived from the TextMate grammar, so that the two cannot diverge."""

import json
import re
from importlib.resources import files
from typing import Any, ClassVar

from pygments.lexer import RegexLexer, bygroups
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Text, Whitespace

TEXTMATE_FILE = files("mpcompile.grammar") / "mp.tmLanguage.json"

_TOKENS = {
    "comment.line.number-sign.mp": Comment.Single,
    "constant.language.mp": Keyword.Constant,
    "constant.numeric.mp": Number,
    "entity.name.function.decorator.mp": Name.Decorator,
    "entity.name.function.mp": Name.Function,
    "entity.name.namespace.mp": Name.Namespace,
    "keyword.control.mp": Keyword,
    "keyword.operator.mp": Operator,
    "keyword.operator.word.mp": Operator.Word,
    "punctuation.mp": Punctuation,
    "storage.type.mp": Keyword.Declaration,
    "string.quoted.mp": String,
    "support.class.mp": Name.Class,
    "support.function.mp": Name.Builtin,
    "support.type.mp": Keyword.Type,
    "variable.language.mp": Name.Builtin.Pseudo,
    "variable.other.mp": Name,
}


def _convert_rule(rule: dict[str, Any]) -> tuple[str, Any]:
    """Returns the Pygments pattern and action that are equivalent to the TextMate `rule`."""
    if "name" in rule:
        return rule["match"], _TOKENS[rule["name"]]
    scopes = (rule["captures"].get(str(i + 1)) for i in range(re.compile(rule["match"]).groups))
    return rule["match"], bygroups(*(_TOKENS[scope["name"]] if scope else Whitespace for scope in scopes))


class SpecLexer(RegexLexer):
    """Lexer for `.mp` specs of graph neural networks."""

    name = "mpcompile"
    aliases: ClassVar[list[str]] = ["mp", "mpcompile"]
    filenames: ClassVar[list[str]] = ["*.mp"]
    tokens: ClassVar[dict[str, Any]] = {
        "root": [
            *map(_convert_rule, json.loads(TEXTMATE_FILE.read_bytes())["patterns"]),
            (r"\n|[^\S\n]+", Whitespace),
            (r"[^\x00-\x7f]", Text),
        ]
    }
