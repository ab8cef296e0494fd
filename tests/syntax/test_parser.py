"""Tests the parser cache, and the recovery that reports several syntax errors in one run."""

import random
import subprocess
import sys
from unittest import mock

import lark
import pytest

from mpcompile.diagnostics import SpecError
from mpcompile.syntax import grammar, parse
from mpcompile.syntax.error_hints import MAX_ERRORS
from tests.support.paths import ROOT


def test_parser_is_cached_and_rebuilt_if_cache_is_corrupted(monkeypatch, tmp_path):
    monkeypatch.setenv("MPCOMPILE_CACHE", str(tmp_path))
    text, load_parser = "fn f(x) = (x +\n 1)", grammar.load_parser.__wrapped__
    expected = load_parser().parse(text)
    with mock.patch.object(lark.Lark, "__init__", side_effect=AssertionError):
        assert load_parser().parse(text) == expected
    [path] = tmp_path.iterdir()
    path.write_bytes(corrupted := path.read_bytes()[:-100])
    assert load_parser().parse(text) == expected
    assert path.read_bytes() != corrupted


def test_lint_imports_no_heavy_dependency():
    script = "import sys; from mpcompile.tools.cli import main; main(['lint', sys.argv[1]]); print(*sys.modules)"
    command = [sys.executable, "-c", script, ROOT / "specs/models/mpnn.mp"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "no problems" in printed
    assert not {"llvmlite", "onnx", "pydantic", "pygls", "torch", "z3"} & set(printed.split())


def collect_parse_errors(text):
    with pytest.raises(SpecError) as caught:
        parse(text)
    return caught.value.diagnostics


# Each line that ends in `#!` gets one error, and no other line gets any.
ERROR_CASES = {
    "of every sort": """
        from a import #!
        layer A(d) {
          input h node[d] #!
          param b: [d] #!
          let y = h ^ 2 ^ 3 #!
          @allow(“tie-order”) #!
          let z = relu(h #!
          let w = 1
          agregate a = sum(m) #!
          let s = "open #!
          let t = f(h)) #!
          output y
        }
        fn f(x) = x + #!
        fn g(x) = x
    """,
    "in headers and in their blocks": """
        layer A(d d) { #!
          for i range(3) { #!
            let x = = 1 #!
          }
          if a b { #!
            let y = 1
          } elif { #!
            let y 2 #!
          }
          else {
            let y = 3
          }
          output y
        }
    """,
    "in a long header": """
        layer A(
          a b, #!
          c d,
        ) {
          output = 1 #!
        }
    """,
    "inside brackets": """
        fn f {
          let a = [
          x x for x in b #!
          for y in c
          ]
          let b = g(1,, #!
            2)
          return a
        }
    """,
    "broken lines": """
        fn f {
          let a = b + #!
          c
          let d = a
            + b #!
            + c
          return d
        }
    """,
    "Python's blocks": """
        def f(x): #!
          y = x
          return y
        layer A {
          if a: #!
            let y = 1
          output y y #!
        }
    """,
    "a missing closing brace": """
        layer A { #!
          output y
        layer B {
          output y y #!
        }
    """,
    "an extra closing brace": """
        layer A {
          let y = 1 }
          let z = 2
          output y
        } #!
        fn f = #!
    """,
    "a missing opening brace": """
        layer A(d) #!
          output y
        }
        fn f = #!
        fn g = 1
    """,
    "no declaration": """
        input x: node[3] #!
        let y = x
        output y
    """,
    "two unclosed brackets": """
        layer A {
          let y = f(x #!
          for i in a {
            let z = g[x #!
          }
          output y y #!
        }
    """,
}


@pytest.mark.parametrize("case", ERROR_CASES)
def test_each_syntax_error_is_reported_once(case):
    marked = [i + 1 for i, line in enumerate(ERROR_CASES[case].split("\n")) if line.endswith("#!")]
    assert [error.span.line for error in collect_parse_errors(ERROR_CASES[case])] == marked


def test_error_count_is_limited_to_max_errors():
    assert len(collect_parse_errors("fn f = = 1\n" * 5000)) == MAX_ERRORS


def test_one_deleted_character_gives_one_error():
    rng, counts = random.Random(0), []
    for name in ("gat.mp", "graphormer.mp", "painn.mp"):
        text = (ROOT / "specs/models" / name).read_text("utf-8")
        for offset in rng.sample([i for i, x in enumerate(text) if x in "()[]{}=:,"], 40):
            try:
                parse(text[:offset] + text[offset + 1 :])
            except SpecError as error:
                counts.append(len(error.diagnostics))
    assert len(counts) > 60 and set(counts) == {1}
