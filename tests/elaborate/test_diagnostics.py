"""Tests the diagnostics of invalid specs."""

import pickle
import random
import re

import pytest

from mpcompile.diagnostics import CODES, SpecError, render_diagnostic
from mpcompile.elaborate import Instance, instantiate, read_source
from tests.support.front_end import collect_diagnostics, elaborate_text, load_text_module
from tests.support.paths import ROOT

_CASES = re.findall(
    r"===== (.*?)\n(.*?)-----\n(.*?)\n(?=\n=====|\Z)", (ROOT / "tests/elaborate/bad_specs.txt").read_text("utf-8"), re.S
)
BAD_SPECS = {title: (source, printed) for title, source, printed in _CASES}


@pytest.mark.parametrize("title", BAD_SPECS)
def test_invalid_spec_renders_expected_diagnostics(title):
    source, expected = BAD_SPECS[title]
    errors = collect_diagnostics(source)
    assert "\n\n".join(map(render_diagnostic, errors)) == expected
    assert {error.code for error in errors} <= set(CODES)


def test_import_cycle_error_lists_the_files():
    with pytest.raises(SpecError, match=r"imports form a cycle: a.mp -> b.mp -> a.mp"):
        load_text_module("from a import f", a="from b import g\nfn f = 1", b="from a import f\nfn g = 1")


@pytest.mark.parametrize(
    ("encoding", "message", "position"), [("utf-16", "is UTF-16", (1, 1)), ("cp1252", "the byte 0xE9", (2, 6))]
)
def test_non_utf8_file_reports_encoding_and_position(encoding, message, position, tmp_path):
    (tmp_path / "spec.mp").write_bytes("\n# café".encode(encoding))
    with pytest.raises(SpecError, match=message) as caught:
        read_source(tmp_path / "spec.mp")
    [error] = pickle.loads(pickle.dumps(caught.value)).diagnostics
    assert (error.span.line, error.span.column) == position


def test_python_arguments_are_validated():
    spec = "model M(d) { input x: node[d, n]\noutput x }"
    assert "cannot be a Python `dict`" in collect_diagnostics(spec, {})[0].message
    assert "needs `d`" in collect_diagnostics(spec)[0].message
    with pytest.raises(SpecError, match=r"must be `node\[2, n\]`, but it is `node\[5\]`"):
        instantiate(Instance(load_text_module(spec), "M", [2]), {"x": [5]})
    with pytest.raises(SpecError, match="did you mean `tie-order`"):
        instantiate(Instance(load_text_module(spec), "M", [2]), allow=["tie_order"])


def generate_mutants(seed, count):
    """Yields `count` specs, each with one or two tokens replaced at random."""
    rng = random.Random(seed)
    sources = [source for source, _ in BAD_SPECS.values()]
    sources += re.findall(r"```mp\n(.*?)```", (ROOT / "docs/language.md").read_text("utf-8"), re.S)
    words = re.findall(r"\w+|\S", " ".join(sources))
    for _ in range(count):
        tokens = re.findall(r"\w+|\s+|\S", rng.choice(sources))
        for _ in range(rng.randint(1, 2)):
            index = rng.choice([i for i, token in enumerate(tokens) if not token.isspace()])
            tokens[index] = rng.choice(
                [word for word in rng.sample(words, 60) if word.isalnum() == tokens[index].isalnum()]
            )
        yield "".join(tokens)


def test_mutated_spec_elaborates_or_raises_spec_error():
    codes = set()
    for text in generate_mutants(0, 500):
        try:
            elaborate_text(text + "\n" if "{" in text else text + "\nfn f = 1")
        except SpecError as error:
            assert str(error).startswith("error[")
            codes |= {diagnostic.code for diagnostic in error.diagnostics}
    assert {"syntax", "unknown-name", "shape", "domain"} <= codes <= set(CODES)


@pytest.mark.parametrize(
    ("expression", "fix"),
    [
        ("GCNConv(4, 4)(x)", "from std.conv import GCNConv"),
        ("Set2Set(4, 2)(x)", "from std.aggr import Set2Set"),
        ("torch.cat([x, x])", "`concat`"),
        ("x.unsqueeze(-1)", "`x[:, None]`"),
        ("global_mean_pool(x)", "`readout g = mean(h)`"),
        ("x * batch", "leave it out"),
    ],
)
def test_pyg_name_gets_hint_with_equivalent(expression, fix):
    [error] = collect_diagnostics(f"model M {{\n input x: node[4]\n output y = {expression}\n}}")
    assert fix in dict(error.notes)["help"]
