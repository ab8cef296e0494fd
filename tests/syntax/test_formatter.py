"""Tests the layout that `mpcompile fmt` produces, and that it preserves trees, comments and file attributes."""

import io
import os
import random
import re
import sys

import pytest

from mpcompile.diagnostics import SpecError
from mpcompile.syntax import ast, formatter, parse
from mpcompile.syntax.formatter import format_text
from mpcompile.syntax.parser import parse_with_tokens
from mpcompile.tools.cli import main
from tests.support.paths import ROOT

UNFORMATTED = """

#Header\x20\x20
from  std . aggr  import( Set2Set as S, )
fn twice( x , ) = 2*x
# About A.
@allow( 'tie-order' ) layer A ( d,k=-1 )
{


\tinput h : node  int [ d,... ]   # trailing
\tinput w:edge=1 as'say "w"'
      input buys:user->item
  param b :[ d ]=0



  @allow("node-identity")

  let y,z=-h [ : , None ] **-2 , f (* a , p=not(b) , ** c) . x [ i+1 : -1 : 2 ]
  if(a)is not none{let y=( 1 , )}
  elif a not in[1,2,]{ let y=( 1 , 2 , )
  }
  else

  {
  # only a comment

  }
  for i in range( 3 ) {   }
  output y

}
aggregator g(m){fold x in m with s=0{let s=s+x}
return s}
# The end."""

FORMATTED = """\
#Header
from std.aggr import (Set2Set as S)
fn twice(x) = 2 * x

# About A.
@allow("tie-order")
layer A(d, k = -1) {
  input h: node int[d, ...]  # trailing
  input w: edge = 1 as 'say "w"'
  input buys: user -> item
  param b: [d] = 0

  @allow("node-identity")
  let y, z = -h[:, None] ** -2, f(*a, p = not (b), **c).x[i + 1:-1:2]
  if (a) is not none { let y = (1,) } elif a not in [1, 2] {
    let y = (1, 2)
  } else {
    # only a comment
  }
  for i in range(3) {}
  output y
}

aggregator g(m) {
  fold x in m with s = 0 { let s = s + x }
  return s
}

# The end.
"""

LAYOUTS = {
    "everything": (UNFORMATTED, FORMATTED),
    "nothing": ("\n \n", ""),
    "comments alone": ("  # a\n\n\n# b", "# a\n\n# b\n"),
    "Windows": ("\ufefffn f=1\r\nfn g=2", "fn f = 1\r\nfn g = 2\r\n"),
    "keywords as names": ("fn f(over,input)=over*input", "fn f(over, input) = over * input\n"),
    "a number's attribute": ("fn f=1 .x", "fn f = 1 .x\n"),
    "breaks in brackets": (
        "layer A(\na,   # first\n      b\n) {\nlet y = f(g([\n1, 2\n]), (\na\n+ b\n), [\nx for x in a\n])\n}",
        "layer A(\n  a,  # first\n  b,\n) {\n  let y = f(g([\n    1, 2,\n  ]), (\n    a\n    + b\n  ), [\n"
        "    x for x in a\n  ])\n}\n",
    ),
    "a bracket that closes mid-line": (
        "fn f = g(a,\n         h(b,\n           c),\n         d)",
        "fn f = g(a,\n  h(b,\n    c),\n  d)\n",
    ),
    "comments before else": (
        "fn f {\nif a {\n} # one\n# two\nelse {\n}\n}",
        "fn f {\n  if a {}  # one\n  # two\n  else {}\n}\n",
    ),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_format_text_gives_expected_layout(case):
    before, after = LAYOUTS[case]
    assert format_text(before) == after
    assert format_text(after) == after


def strip_spans(x):
    if isinstance(x, ast.Node):
        return type(x), [strip_spans(value) for name, value in vars(x).items() if name != "span"]
    return [strip_spans(item) for item in x] if isinstance(x, tuple) else (type(x), x)


def randomize_whitespace(text, rng, add_line_breaks):
    """Returns `text` with random spacing. `add_line_breaks` also inserts line breaks and comments where allowed."""
    pieces, depth, tokens = [], 0, parse_with_tokens(text, "")[1]
    for previous, token in zip([tokens[0], *tokens], tokens, strict=False):
        may_break = depth or token.token_type == "_NL" or token.text == "{" or token.rule == "_otherwise"
        may_break = may_break or token.text == "}" or previous.text == "{" or previous.rule + previous.text == "waiver)"
        if add_line_breaks and may_break and rng.random() < 0.2:
            pieces += rng.choices(["\n", "\n\n", f"# c{len(pieces)} ( ' \n", "\n\t#\n"], k=rng.randint(1, 2))
        pieces += [rng.choice([" ", "  ", "\t"]), "\n" if token.token_type == "_NL" else token.text]
        depth += (token.text in ("(", "[")) - (token.text in (")", "]"))
    return "".join(pieces)


SAMPLES = [FORMATTED, *(after for _, after in LAYOUTS.values() if "fn" in after and "\r" not in after)]
SAMPLES += [(ROOT / "specs/models" / name).read_text("utf-8") for name in ("gat.mp", "graphormer.mp")]


@pytest.mark.parametrize("seed", range(5))
def test_formatting_preserves_tree_and_comments_and_is_idempotent(seed):
    rng = random.Random(seed)
    for sample in SAMPLES * 3:
        text = randomize_whitespace(sample, rng, add_line_breaks=True)
        result = format_text(text)
        assert strip_spans(parse(result)) == strip_spans(parse(sample))
        assert re.findall(r"#.*", result) == [x.rstrip() for x in re.findall(r"#.*", text)]
        assert format_text(result) == result
        assert not re.search(r"[ \t]\n|\n\n\n|\t", result)


def test_output_is_independent_of_spaces_within_lines():
    for sample in SAMPLES:
        assert (
            len(
                {
                    format_text(randomize_whitespace(sample, random.Random(seed), add_line_breaks=False))
                    for seed in range(3)
                }
            )
            == 1
        )


def test_formatting_that_changes_the_tree_raises_spec_error(monkeypatch):
    monkeypatch.setattr(formatter, "_normalize_quotes", lambda token: token.text.replace("1", "1.0"))
    with pytest.raises(SpecError, match="its meaning would change"):
        format_text("fn f=1")


def test_fmt_rewrites_only_valid_unformatted_files(tmp_path, capsys):
    contents = {
        "bad.mp": b"fn f = )",
        "latin.mp": b"#\xe9",
        "tidy.mp": FORMATTED.encode(),
        "untidy.mp": UNFORMATTED.encode(),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "untidy.mp").chmod(0o640)
    os.utime(tmp_path / "tidy.mp", (0, 0))

    assert main(["fmt", "--check", str(tmp_path / "tidy.mp")]) == 0
    assert main(["fmt", "--check", str(tmp_path / "untidy.mp")]) == 1
    assert "would reformat" in capsys.readouterr().out
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == contents

    assert main(["fmt", str(tmp_path)]) == 1
    out, errors = capsys.readouterr()
    assert out.endswith("4 files checked: 1 reformatted, 2 with errors\n")
    assert "closes nothing" in errors and "not UTF-8" in errors
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == contents | {"untidy.mp": FORMATTED.encode()}
    assert (tmp_path / "tidy.mp").stat().st_mtime == 0
    assert (tmp_path / "untidy.mp").stat().st_mode & 0o777 == 0o640


def test_fmt_preserves_symlink(tmp_path):
    (tmp_path / "real.mp").write_text("fn f=1")
    (tmp_path / "link.mp").symlink_to("real.mp")
    assert main(["fmt", str(tmp_path / "link.mp")]) == 0
    assert (tmp_path / "link.mp").is_symlink() and (tmp_path / "real.mp").read_text() == "fn f = 1\n"


def test_full_disk_leaves_file_unchanged(tmp_path, monkeypatch, capsys):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    (tmp_path / "a.mp").write_text("fn f=1")
    assert main(["fmt", str(tmp_path)]) == 1
    assert "a.mp: No space left" in capsys.readouterr().err
    assert [x.read_text() for x in tmp_path.iterdir()] == ["fn f=1"]


def test_fmt_formats_stdin_to_stdout(monkeypatch, capsysbinary):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("fn f(ε)=ε".encode())))
    assert main(["fmt", "-"]) == 0
    assert capsysbinary.readouterr().out.decode() == "fn f(ε) = ε\n"


def test_the_library_is_formatted():
    texts = {path: path.read_text("utf-8") for path in (ROOT / "specs").rglob("*.mp")}
    assert texts
    assert not [path.name for path, text in texts.items() if format_text(text) != text], "run `mpcompile fmt specs`"
