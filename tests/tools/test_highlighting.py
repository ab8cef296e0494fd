"""Tests the TextMate grammar, the Pygments lexer, and the files that editors and pre-commit read."""

import json
import re
import tomllib
from importlib.metadata import EntryPoint

from pygments.token import Comment, Error, Keyword, Name, Number, Operator, String

from mpcompile.syntax import keywords
from mpcompile.syntax.grammar import get_terminal_patterns
from mpcompile.tools.cli import COMMANDS
from mpcompile.tools.highlighting import build_textmate_grammar
from mpcompile.tools.pygments_lexer import TEXTMATE_FILE, SpecLexer
from tests.support.paths import ROOT


def test_keyword_lists_match_the_grammar():
    patterns = [pattern.removesuffix(r"\b") for pattern in get_terminal_patterns().values() if pattern.endswith(r"\b")]
    listed = {*keywords.DECLARATIONS, *keywords.STATEMENTS, *keywords.CONNECTIVES, *keywords.OPERATORS, "allow"}
    assert set(re.findall(r"\w+", " ".join(patterns))) == listed


def test_the_textmate_grammar_is_up_to_date():
    is_current = json.loads(TEXTMATE_FILE.read_bytes()) == build_textmate_grammar()
    assert is_current, "run `python -m mpcompile.tools.highlighting`"


def test_lexer_assigns_token_types():
    text = (
        '@allow("tie-order")  # why\nlayer GCN(d) {\n  input h: node[d]\n  param lin = Linear(d, 8, false)\n'
        "  if not d { message updated over edges = sum(h[src]) * 1e-3 + ε2 + nodes }\n}\n"
    )
    token_types = {word: token_type for token_type, word in SpecLexer().get_tokens(text)}
    expected = {
        Name.Decorator: ["@allow"],
        String: ['"tie-order"'],
        Comment.Single: ["# why"],
        Keyword.Declaration: ["layer"],
        Name.Function: ["GCN"],
        Keyword: ["input", "param", "if", "message", "over"],
        Keyword.Type: ["node"],
        Keyword.Constant: ["false"],
        Name.Class: ["Linear"],
        Name.Builtin: ["sum"],
        Name.Builtin.Pseudo: ["edges", "src"],
        Operator.Word: ["not"],
        Number: ["8", "1e-3"],
        Name: ["updated", "ε2", "nodes"],
    }
    assert {
        token_type: [x for x in listed if token_types[x] is token_type] for token_type, listed in expected.items()
    } == expected


def test_lexer_tokenizes_the_library_without_errors():
    for path in (ROOT / "specs").rglob("*.mp"):
        tokens = list(SpecLexer().get_tokens(text := path.read_text("utf-8")))
        assert "".join(word for _, word in tokens) == text
        assert not [word for token_type, word in tokens if token_type is Error], path


def test_the_lexer_is_registered():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    [(name, target)] = project["entry-points"]["pygments.lexers"].items()
    assert EntryPoint(name, target, "pygments.lexers").load() is SpecLexer


def test_the_extension_names_files_that_exist():
    manifest = json.loads((ROOT / "grammar/package.json").read_bytes())
    [language], [grammar] = manifest["contributes"]["languages"], manifest["contributes"]["grammars"]
    assert (ROOT / "grammar" / manifest["main"]).is_file()
    assert json.loads((ROOT / "grammar" / language["configuration"]).read_bytes())["comments"] == {"lineComment": "#"}
    assert json.loads((ROOT / "grammar" / grammar["path"]).read_bytes())["scopeName"] == grammar["scopeName"]


def test_the_hooks_run_commands_that_exist():
    commands = re.findall(r"entry: mpcompile (\w+)", (ROOT / ".pre-commit-hooks.yaml").read_text("utf-8"))
    assert commands == ["fmt", "lint"] and set(commands) <= set(COMMANDS)
