"""Tests that parsing a library file one declaration at a time gives the same tree as parsing the whole file."""

from importlib.resources import files
from pathlib import Path

import pytest

from mpcompile.elaborate import Source, load_module, read_source
from mpcompile.syntax import ast

LIBRARY_FILES = sorted(Path(str(files("mpcompile.specs") / "std")).rglob("*.mp"))


def list_node_spans(module):
    return {name: [(type(x), x.span) for x in ast.walk_tree(d.syntax)] for name, d in module.declarations.items()}


@pytest.mark.parametrize("path", LIBRARY_FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_lazy_parsing_matches_whole_file_parsing(path):
    source = read_source(path)
    lazy, eager = load_module(source), load_module(Source(source.file, source.text + "\n"))
    assert lazy.imports.keys() == eager.imports.keys()
    assert list_node_spans(lazy) == list_node_spans(eager)
