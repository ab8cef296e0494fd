"""Tests that linting any spec, however large, finishes within limits on memory and CPU time."""

import json
import os
import subprocess
import sys

import pytest

from mpcompile.analysis.driver import MAX_DIAGNOSTICS
from mpcompile.driver.lint import MAX_FILE_ERRORS, lint_module
from tests.support.front_end import load_text_module
from tests.support.linting import lint_text
from tests.support.paths import ROOT


def make_spec(*statements, prefix=""):
    return prefix + "\nmodel M {\n" + "\n".join(statements) + "\n}"


DOUBLING_CALLS = "fn f0(x) = x\n" + "".join(f"fn f{i + 1}(x) = f{i}(f{i}(x))\n" for i in range(25))
DOUBLING_LAYERS = "layer L0 { input x: node\n output x }\n" + "".join(
    f"layer L{i + 1} {{ input x: node\n param a = L{i}()\n param b = L{i}()\n output y = a(b(x)) }}\n"
    for i in range(30)
)
DECAY = "aggregator decay(m) {\n fold x in m with s = 0 { let s = 0.5 * s + x }\n return s }"
WRAPPER = "layer W(f) { input x: node\n output x }"
ONES = "[" + "1, " * 3000 + "]"

OVER_LIMIT_SPECS = {
    "range": make_spec("let a = range(10 ** 9)"),
    "tower": make_spec("let a = 9 ** 9 ** 9"),
    "brackets": "fn f = " + "(" * 100_000 + "1" + ")" * 100_000,
    "signs": make_spec("let a = " + "-" * 5000 + "1"),
    "file": "#" * 1_000_001,
    "digits": "fn f = " + "9" * 5000,
    "loops": make_spec("for i in range(9999) { for j in range(9999) { } }"),
    "doubling calls": make_spec("output y = f25(1)", prefix=DOUBLING_CALLS),
    "doubling layers": DOUBLING_LAYERS,
    "doubling list": make_spec("let a = [1]", "for i in range(99) { let a = [a, a] }"),
    "doubling string": make_spec('let a = "a"', "for i in range(99) { let a = a + a }"),
    "doubling shape": make_spec("input x: node[1]", "for i in range(99) { let x = concat([x, x]) }"),
    "nested instances": make_spec(
        "param f = W(1)", "for i in range(999) { param f = W(f) }", "param g = copy(f)", prefix=WRAPPER
    ),
    "initial value": make_spec("param w: [2 ** 31] = zeros(2 ** 31) + 1", "output w"),
    "constant product": make_spec("param w = ones(2 ** 16, 2 ** 16) @ ones(2 ** 16, 64)", "output w"),
    "parameters": make_spec("for i in range(99) { param w: [2 ** 30] = 0 }", "output w"),
    "long key": make_spec(f'for i in range(9999) {{ param w = 0 as "w{{i if true else {ONES}}}" }}', "output w"),
    "long walk": make_spec("output y = random_walk(edges, 10 ** 6)"),
    "coordinates": make_spec("input v: node vector[10 ** 5]", "output y = norm(v)"),
    "wide beside a vector": make_spec("input v: node vector[3]", "input x: node[2 ** 30]", "output y = norm(v) * x"),
    "eigenvectors": make_spec("let v, values = laplacian_eigen(edges, 10 ** 6)", "output y = norm(v)"),
}
LARGE_SPECS = {
    "wide, with no counterexample": (
        make_spec("input x: node[2 ** 31]", "aggregate a = first(x[src])", "output a"),
        ["order-dependent"],
    ),
    "wide fold": (
        make_spec("input x: node[2 ** 31]", "aggregate a = decay(x[src])", "output a", prefix=DECAY),
        ["unproven-fold"],
    ),
    "far distance": (make_spec("aggregate a = first(distance(edges, 10 ** 15))", "output a"), ["order-dependent"]),
    "long branch not taken": (
        make_spec("input x: node", f"for i in range(5000) {{ message m = x[src] if true else {ONES} }}", "output m"),
        [],
    ),
    "long module name": (f"from std.{'a' * 300} import b", ["import"]),
}
CASES = {name: (text, ["limit"]) for name, text in OVER_LIMIT_SPECS.items()} | LARGE_SPECS

RESOURCE_LIMITED_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
from mpcompile.tools.cli import main
main(["lint", sys.argv[1], "--format", "json"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_lint_reports_expected_codes_within_resource_limits(tmp_path):
    for name, (text, _) in CASES.items():
        (tmp_path / f"{name}.mp").write_text(text)
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    process = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, tmp_path], capture_output=True, cwd=ROOT, env=environment
    )
    assert not process.returncode and not process.stderr, process.stderr.decode()
    diagnostics = json.loads(process.stdout)
    codes = {name: [x["code"] for x in diagnostics if x["file"] == str(tmp_path / f"{name}.mp")] for name in CASES}
    assert codes == {name: expected for name, (_, expected) in CASES.items()}


@pytest.mark.parametrize("case", ["range", "doubling calls"])
def test_limit_error_does_not_hide_errors_in_other_declarations(case):
    diagnostics = lint_module(
        load_text_module("layer Other { input x: node\n output y = rellu(x) }\n" + OVER_LIMIT_SPECS[case]), {}
    )
    assert sorted(x.code for x in diagnostics) == ["limit", "unknown-name"]


def test_unknown_name_errors_are_truncated_and_retain_hints():
    diagnostics = lint_module(load_text_module("".join(f"fn f{i}(x) = rellu(x)\n" for i in range(1500))), {})
    assert [x.notes for x in diagnostics] == [(("help", "did you mean `relu`?"),)] * MAX_FILE_ERRORS


def test_warnings_are_truncated_without_dropping_errors():
    unused = [f"param w{i} = 0" for i in range(MAX_DIAGNOSTICS + 10)]
    diagnostics = lint_text(make_spec("input x: node", *unused, "aggregate a = first(x[src])", "output a"))
    assert [x.code for x in diagnostics] == ["order-dependent", *["unused-parameter"] * MAX_DIAGNOSTICS]
