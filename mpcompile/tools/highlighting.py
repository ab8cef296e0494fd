"""Generates the TextMate grammar from the language's keyword lists. The Pygments lexer reads that grammar too.

After adding a keyword, a built-in or a name of the prelude, run `python -m mpcompile.tools.highlighting`.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mpcompile.elaborate.builtins import BUILTINS
from mpcompile.elaborate.modules import load_prelude
from mpcompile.syntax import error_hints, keywords
from mpcompile.syntax.grammar import get_terminal_patterns
from mpcompile.tools.pygments_lexer import TEXTMATE_FILE

_NAME = r"[^\W\d]\w*"
_LINE_START = r"(?:^|(?<=[{}]))"
_EXPRESSION_KEYWORDS = ("for", "if")
"""The statement keywords that also occur in expressions."""


def _make_alternation(choices: Iterable[str]) -> str:
    """Returns a regular expression that matches any of `choices`, followed by a word boundary."""
    return f"(?:{'|'.join(sorted(choices))})\\b"


def _make_rule(pattern: str, *scopes: str) -> dict[str, Any]:
    """Returns a TextMate rule for `pattern`, with one scope for the whole match or one for each capture group.

    With several `scopes`, the groups must cover the whole match, and "" leaves a group without a scope.
    """
    if len(scopes) == 1:
        return {"match": pattern, "name": f"{scopes[0]}.mp"}
    return {"match": pattern, "captures": {str(i + 1): {"name": f"{x}.mp"} for i, x in enumerate(scopes) if x}}


def build_textmate_grammar() -> dict[str, Any]:
    """Returns the TextMate grammar of the language as JSON data.

    The patterns use only syntax that Oniguruma and Python share. As in the parser, most keywords are contextual.
    """
    declared = load_prelude().declarations
    layers = [name for name, x in declared.items() if not x.is_function]
    functions = {*declared, *(name for name, x in BUILTINS.items() if not x.is_called_implicitly)} - {*layers}
    declaration_keywords, statements = (
        {*keywords.DECLARATIONS} - {"from"},
        {*keywords.STATEMENTS} - {*_EXPRESSION_KEYWORDS},
    )
    types = _make_alternation([*keywords.DOMAINS, *keywords.ELEMENT_KINDS])
    rules = [
        _make_rule(error_hints.COMMENT, "comment.line.number-sign"),
        _make_rule(error_hints.STRING, "string.quoted"),
        _make_rule(r"@allow\b", "entity.name.function.decorator"),
        _make_rule(
            rf"^([ \t]*)({_make_alternation(declaration_keywords)})([ \t]+)({_NAME})",
            "",
            "storage.type",
            "",
            "entity.name.function",
        ),
        _make_rule(r"^([ \t]*)(from)([ \t]+)(\w[\w.]*)", "", "keyword.control", "", "entity.name.namespace"),
        _make_rule(
            rf"{_LINE_START}([ \t]*)({_make_alternation(statements)})(?=[ \t]+[^\s=]|[(\[])", "", "keyword.control"
        ),
        _make_rule(rf"\b{_make_alternation([*_EXPRESSION_KEYWORDS, *keywords.CONNECTIVES])}", "keyword.control"),
        _make_rule(rf"\b{_make_alternation(keywords.OPERATORS)}", "keyword.operator.word"),
        _make_rule(rf"\b{_make_alternation(keywords.CONSTANTS)}", "constant.language"),
        _make_rule(rf"\b{_make_alternation(functions)}(?=\()", "support.function"),
        _make_rule(rf"\b{_make_alternation(layers)}", "support.class"),
        _make_rule(
            rf"\b{_make_alternation(name for name, x in BUILTINS.items() if x.is_called_implicitly)}",
            "variable.language",
        ),
        _make_rule(rf"\b{types}", "support.type"),
        _make_rule(_NAME, "variable.other"),
        _make_rule(get_terminal_patterns()["NUMBER"], "constant.numeric"),
        _make_rule(r"\.\.\.|[-+*/%@<>=!&|~]+", "keyword.operator"),
        _make_rule(r"[(){}\[\],.:]", "punctuation"),
    ]
    return {"name": "mpcompile", "scopeName": "source.mp", "fileTypes": ["mp"], "patterns": rules}


if __name__ == "__main__":
    Path(str(TEXTMATE_FILE)).write_text(json.dumps(build_textmate_grammar(), indent=2) + "\n", "utf-8")
