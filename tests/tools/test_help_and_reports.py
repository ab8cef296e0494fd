"""Tests the diagnostic pages, SARIF output, the `list` and `new` commands, colour, and `SpecError` tracebacks."""

import json
import sys
import traceback
from pathlib import Path

import pytest

import mpcompile
from mpcompile.diagnostics import CODES
from mpcompile.diagnostics.pages import load_pages
from mpcompile.tools.library import list_models
from tests.support.paths import ROOT


@pytest.fixture
def run_cli(request):
    return request.getfixturevalue("cli")


@pytest.mark.parametrize("code", sorted(CODES.keys() - {"batch-dependent"}))
def test_page_examples_trigger_and_fix_their_diagnostic(code, run_cli):
    page = load_pages()[code]
    Path("wrong.mp").write_text(page.invalid_spec, "latin-1" if code == "file" else "utf-8")
    Path("right.mp").write_text(page.corrected_spec, "utf-8")
    assert {x.code for x in mpcompile.lint("wrong.mp")} == {code}
    assert mpcompile.lint("right.mp") == []
    printed = run_cli(f"explain {code}")
    assert page.invalid_spec in printed and page.corrected_spec in printed


def test_diagnostics_doc_is_up_to_date(run_cli):
    assert load_pages().keys() == CODES.keys(), "give each code a section in mpcompile/diagnostics/pages.md"
    current = (ROOT / "docs" / "diagnostics.md").read_text("utf-8")
    assert current == run_cli("explain codes"), "run `mpcompile explain codes > docs/diagnostics.md`"


def test_a_misspelt_code_gets_a_suggestion(run_cli):
    assert "did you mean `tie-order`?" in run_cli("explain tie-ordre", 2)
    assert "cannot read" in run_cli("explain absent.mp", 1)


def test_lint_writes_sarif(run_cli):
    Path("my specs").mkdir()
    Path("my specs/ε.mp").write_text("layer L {\n  input x: node[2]\n  output y = x + ones(3)\n}", "utf-8")
    Path("my specs/w.mp").write_text(load_pages()["unused-input"].invalid_spec)
    log = json.loads(run_cli("lint . --format sarif", 1))
    [sarif_run] = log["runs"]
    assert log["version"] == "2.1.0"
    assert [(x["ruleId"], x["level"]) for x in sarif_run["results"]] == [
        ("order-dependent", "error"),
        ("unused-input", "warning"),
        ("shape", "error"),
    ]
    assert all(sarif_run["tool"]["driver"]["rules"][x["ruleIndex"]]["id"] == x["ruleId"] for x in sarif_run["results"])
    assert sarif_run["results"][2]["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20specs/%CE%B5.mp"},
        "region": {"startLine": 3, "startColumn": 14, "endLine": 3, "endColumn": 25},
    }
    assert json.loads(run_cli("lint sum.mp --format sarif"))["runs"][0]["results"] == []


def test_list_shows_models_and_layers(run_cli):
    words = set(run_cli("list").replace(",", " ").split())
    assert {*list_models(), "std.conv", "GATConv", "Set2Set", "Linear"} <= words


def test_new_copies_every_model_with_its_imports(run_cli):
    for name, path in list_models().items():
        run_cli(f"new my_{name} --from {name}")
        assert Path(f"my_{name}.mp").read_bytes() == path.read_bytes()
        assert list(mpcompile.load(f"my_{name}.mp"))


def test_new_never_overwrites(run_cli):
    before = Path("m.mp").read_text()
    assert "m.mp already exists" in run_cli("new m.mp --from gat", 1)
    Path("link.mp").symlink_to("nowhere.mp")
    assert "already exists" in run_cli("new link", 1)
    Path("gin.mp").write_text("# mine")
    assert "nothing was written" in run_cli("new jumping --from gin_jk", 1)
    assert (Path("m.mp").read_text(), Path("gin.mp").read_text(), Path("jumping.mp").exists()) == (
        before,
        "# mine",
        False,
    )
    assert "did you mean `gat`?" in run_cli("new x --from gatt", 2)
    assert "No such file or directory" in run_cli("new absent/x", 1)


def test_colour_requires_a_terminal_and_respects_no_color(run_cli, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    plain = run_cli("lint first.mp", 1)
    assert "\x1b" not in plain
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    assert "\x1b[1;31merror[order-dependent]" in run_cli("lint first.mp", 1)
    assert "\x1b[1;31merror[order-dependent]" in run_cli("explain first.mp", 1)
    assert "\x1b" not in run_cli("lint first.mp --format json", 1) + run_cli("lint first.mp --format sarif", 1)
    monkeypatch.setenv("NO_COLOR", "1")
    assert run_cli("lint first.mp", 1) == plain


@pytest.mark.parametrize(
    "action",
    [
        lambda: mpcompile.loads(load_pages()["syntax"].invalid_spec),
        lambda: mpcompile.load("absent.mp"),
        lambda: mpcompile.loads(load_pages()["shape"].invalid_spec).M(),
        lambda: mpcompile.loads(load_pages()["tie-order"].invalid_spec).SortPooling(),
    ],
)
def test_spec_error_traceback_omits_compiler_frames(action):
    with pytest.raises(mpcompile.SpecError) as caught:
        action()
    formatted = "".join(traceback.format_exception(caught.value))
    assert formatted.count("Traceback") == 1 and str(caught.value) in formatted
    assert {frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)} == {__file__}
    assert caught.value._render_traceback_() == [str(caught.value)]
