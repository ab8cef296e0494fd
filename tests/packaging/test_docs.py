"""Runs the examples of README.md and docs/, and follows their links. docs/testing.md states the rules."""

import contextlib
import doctest
import io
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

import mpcompile
from mpcompile.diagnostics import render_diagnostic
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GENERATED = ROOT / "docs" / "diagnostics.md"
"""tests/tools/test_help_and_reports.py checks its examples, code by code."""
ALLOWED_REQUIREMENTS = ("a GPU", "the network", "the data sets", "a quiet machine", "several machines")
UNEXECUTED_LANGUAGES = ("text", "js", "lua", "yaml")
CHECKOUT_DIRECTORIES = ("examples", "specs")


@dataclass
class Block:
    language: str
    text: str
    file: str
    line: int

    @property
    def comment(self):
        return self.text.partition("\n")[0].removeprefix("# ") if self.text.startswith("# ") else ""

    @property
    def file_name(self):
        return self.comment if re.fullmatch(r"\w+\.(mp|py)", self.comment) else None


def parse_markdown(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def list_code_blocks(page):
    code_tokens = (x for x in parse_markdown(page) if x.type in ("fence", "code_block"))
    return [Block(x.info, x.content, str(page), x.map[0] + 1) for x in code_tokens]


def lint_block(block):
    path = Path(block.file_name or "example.mp")
    path.write_text(block.text, "utf-8")
    return mpcompile.lint(path)


def run_spec(block, namespace):
    assert not (diagnostics := lint_block(block)), "\n".join(map(render_diagnostic, diagnostics))
    return ""


def run_invalid_spec(block, namespace):
    """Asserts that `block` parses but has a lint error, and returns the rendered diagnostics."""
    diagnostics = lint_block(block)
    assert any(x.severity == "error" and x.code != "syntax" for x in diagnostics), "lint accepts it, or cannot parse it"
    return "\n\n".join(map(render_diagnostic, diagnostics)) + "\n"


def run_python(block, namespace):
    """Executes `block` in `namespace` and returns its output. A block with a file name is saved instead."""
    code = compile("\n" * block.line + block.text, block.file, "exec")
    if block.file_name:
        Path(block.file_name).write_text(block.text, "utf-8")
        return ""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, namespace)
    return printed.getvalue()


def run_shell(block, namespace):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["bash", "-e", "-o", "pipefail", "-c", block.text]
    process = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PATH": path}, timeout=300)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


RUNNERS = {"mp": run_spec, "mp-wrong": run_invalid_spec, "python": run_python, "sh": run_shell}


def check_output(block, printed):
    assert printed is not None, "the block before it is not run"
    options = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(block.text, printed, options), f"it prints:\n{printed}"


def is_example_file(block):
    """Returns whether `block` is a whole file of examples/, which another test runs."""
    return any(block.text == path.read_text("utf-8") for path in (ROOT / "examples").glob("*/*.py"))


def run_block(block, namespace):
    """Runs `block` and returns its output, or None if its language or first comment exempts it from running."""
    if block.language in UNEXECUTED_LANGUAGES or is_example_file(block):
        return None
    assert block.language in RUNNERS, f"a fence names one of {[*RUNNERS, 'output', *UNEXECUTED_LANGUAGES]}"
    if block.comment.startswith("Needs "):
        assert block.comment.removeprefix("Needs ").startswith(ALLOWED_REQUIREMENTS), (
            f"a block may need one of {ALLOWED_REQUIREMENTS}"
        )
        if block.language == "python":
            compile(block.text, block.file, "exec")
        return None
    if test := re.search(r"tests/[\w/]*test_\w+\.py", block.comment):
        assert (ROOT / test[0]).is_file()
        return None
    if block.comment.startswith("In a checkout"):
        for name in CHECKOUT_DIRECTORIES:
            if not Path(name).exists():
                Path(name).symlink_to(ROOT / name)
    return RUNNERS[block.language](block, namespace)


def run_page(page):
    namespace, printed = {"__name__": "__main__"}, None
    for block in list_code_blocks(page):
        try:
            printed = check_output(block, printed) if block.language == "output" else run_block(block, namespace)
        except Exception as error:
            error.add_note(f"in the block at {block.file}:{block.line}")
            raise


@pytest.mark.parametrize("page", [x for x in PAGES if x != GENERATED and list_code_blocks(x)], ids=lambda x: x.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


@pytest.mark.parametrize(
    "text",
    [
        "```\nno language\n```",
        "```mp\nlayer L { output nothing }\n```",
        "```mp-wrong\nlayer L { input x: node\n output x }\n```",
        "```python\nprint(1)\n```\n```output\n2\n```",
        "```sh\nfalse\ntrue\n```",
        "```sh\n# Needs a good excuse\ntrue\n```",
        "```sh\n# Needs a GPU\necho 1\n```\n```output\n1\n```",
        "```sh\nls specs\n```",
    ],
)
def test_invalid_example_fails(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError):
        run_page(page)


def list_anchors(page):
    """Returns the URL fragments that GitHub generates from the headings of `page`."""
    slugs, parsed = [], parse_markdown(page)
    for title in (parsed[i + 1] for i, x in enumerate(parsed) if x.type == "heading_open"):
        slugs.append(re.sub(r"[^\w\- ]", "", "".join(x.content for x in title.children).lower()).replace(" ", "-"))
    return {f"{x}-{n}" if (n := slugs[:i].count(x)) else x for i, x in enumerate(slugs)}


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_resolve(page):
    inline = [child for token in parse_markdown(page) for child in token.children or ()]
    links = {urlsplit(x.attrs.get("href") or x.attrs["src"]) for x in inline if x.type in ("link_open", "image")}
    targets = {x: page.parent / unquote(x.path) if x.path else page for x in links if not x.scheme}
    assert not [link.geturl() for link, path in targets.items() if not path.exists()]
    anchors_by_page = {path: list_anchors(path) for path in {path for link, path in targets.items() if link.fragment}}
    assert not [
        x.geturl() for x, path in targets.items() if x.fragment and unquote(x.fragment) not in anchors_by_page[path]
    ]
