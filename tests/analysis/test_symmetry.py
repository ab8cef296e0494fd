"""Tests the analyses on whole specs: the symmetry cases, the library's violations, `@allow` and error locations."""

import subprocess
import sys
from pathlib import Path

import pytest

from mpcompile.analysis import analyze_program, permutation
from mpcompile.analysis.equivariance import EigenvectorBasis, EigenvectorSign, Reflection, Rotation, Translation
from mpcompile.diagnostics import CODES, SUPPRESSIBLE_CODES
from mpcompile.ir import Port, Program, make
from mpcompile.ir import build as b
from mpcompile.ir.stages import CORE
from tests.support.linting import elaborate_last_model, get_counterexample, lint_text, list_analysis_errors
from tests.support.paths import ROOT

CASES = sorted((ROOT / "tests/analysis/symmetry_cases").glob("*.mp"))
VIOLATIONS = sorted((ROOT / "specs/violations").glob("*.mp"))


def read_expected_codes(path):
    """Returns the alternative codes in the `# expect:` comment on the first line of `path`."""
    return path.read_text("utf-8").splitlines()[0].removeprefix("# expect: ").split("|")


def get_excerpt(span):
    return span.text.splitlines()[span.line - 1][span.column - 1 : span.end_column - 1]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_symmetry_case_gets_its_expected_code(path):
    result = analyze_program(elaborate_last_model(path.read_text("utf-8")))
    errors = [d for d in result.diagnostics if d.severity == "error"]
    if read_expected_codes(path) == ["clean"]:
        assert result.diagnostics == ()
        assert result.proved == result.properties != ()
    else:
        assert {error.code for error in errors} & set(read_expected_codes(path))
        assert all(map(get_counterexample, errors))
        assert result.proved == ()


@pytest.mark.parametrize("path", VIOLATIONS, ids=lambda path: path.stem)
def test_violation_reports_only_its_code_and_can_be_suppressed(path):
    text, [code] = path.read_text("utf-8"), read_expected_codes(path)
    [diagnostic] = lint_text(text)
    assert (diagnostic.code, diagnostic.span.file) == (code, "spec.mp")
    assert dict(diagnostic.notes)["help"]
    if diagnostic.severity == "error" and path.stem not in ("unproven_fold", "dropout_on_vector"):
        assert get_counterexample(diagnostic)

    lines = text.splitlines()
    lines.insert(diagnostic.span.line - 1, f'@allow("{code}")')
    result = analyze_program(elaborate_last_model("\n".join(lines)))
    assert result.diagnostics == ()
    if diagnostic.severity == "error":
        assert ([suppressed.code for suppressed in result.suppressed_errors], result.proved) == ([code], ())
    else:
        assert (result.suppressed_errors, result.proved) == ((), result.properties)


def test_every_code_of_the_analyses_that_a_spec_can_cause_has_a_violation():
    assert (
        {read_expected_codes(path)[0] for path in VIOLATIONS}
        == SUPPRESSIBLE_CODES - {"batch-dependent", "unchecked"}
        <= set(CODES)
    )


@pytest.mark.parametrize(
    "rules",
    [permutation.RULES, *(x.rules for x in (Rotation, Reflection, Translation, EigenvectorSign, EigenvectorBasis))],
)
def test_every_op_has_a_rule(rules):
    assert set(rules) >= set(CORE.ops)


@pytest.mark.parametrize(("rules", "code"), [(permutation.RULES, "order-dependent"), (Rotation.rules, "rotation")])
def test_an_op_without_a_rule_is_not_proved(rules, code, monkeypatch):
    monkeypatch.delitem(rules, "tanh")
    program = elaborate_last_model("model M {\ninput v: node vector[3]\noutput y = tanh(norm(v))\n}")
    assert [error.code for error in list_analysis_errors(program)] == [code]


def make_model_spec(statements):
    return "model M {\ninput h: node[2]\ninput w: edge\n" + statements.replace("; ", "\n") + "\n}"


@pytest.mark.parametrize(
    ("statement", "code", "expected_excerpt"),
    [
        ("aggregate y = last(w)", "order-dependent", "last(w)"),
        ("aggregate y = sequence(w, 2)", "order-dependent", "sequence(w, 2)"),
        ("message y = cumsum(w)", "order-dependent", "cumsum(w)"),
        ("message y = position(w)", "order-dependent", "position(w)"),
        ("readout y = first(h)", "order-dependent", "first(h)"),
        ("readout y = argmin(h)", "tie-order", "argmin(h)"),
        ("aggregate y = sort_by(h[src], w, 1)", "tie-order", "sort_by(h[src], w, 1)"),
        ("update y = h * node_id", "node-identity", "node_id"),
        ("message y = w + edge_id", "node-identity", "edge_id"),
        ("message y = dst - src", "node-identity", "dst - src"),
        ("message y = where(w > 0, src, dst)", "node-identity", "where(w > 0, src, dst)"),
        ("aggregate y = max(src)", "node-identity", "max(src)"),
        ("message y = src", "node-identity", "output y"),
    ],
)
def test_order_and_identity_errors_point_at_the_operation(statement, code, expected_excerpt):
    [error] = list_analysis_errors(elaborate_last_model(make_model_spec(f"{statement}; output y")))
    assert (error.code, get_excerpt(error.span)) == (code, expected_excerpt)
    assert get_counterexample(error)


@pytest.mark.parametrize(
    "statement",
    [
        "message y = where(src == dst, w, 0) + (src != dst)",
        "aggregate y = top_k(h[src], 2, by = w)",
        "aggregate y over sample(edges, 2) = sum(dropout(h[src]))",
        "param bn = BatchNorm(2); update y = bn(h)",
        "aggregate unread = first(w); update y = h",
    ],
)
def test_equivariant_uses_of_indices_and_order_are_accepted(statement):
    assert list_analysis_errors(elaborate_last_model(make_model_spec(f"{statement}; output y"))) == []


def test_senders_and_receivers_of_different_node_sets_cannot_be_compared():
    user, item = b.nodes("user"), b.nodes("item")
    buys = b.edges("buys", user, item)
    program = Program("M", (Port("buys", buys),), (), (Port("y", b.equal(b.src(buys), b.dst(buys))),))
    assert [error.code for error in list_analysis_errors(program)] == ["node-identity"]


def test_only_training_may_reduce_across_graphs():
    h = make("input", b.nodes(), name="h", dtype="float", shape=())

    def collect_errors(y):
        return list_analysis_errors(Program("M", (Port("h", h),), (), (Port("y", y),)))

    assert collect_errors(make("phase", h - b.total(h), h)) == []
    [error] = collect_errors(make("phase", h, h - b.total(h)))
    assert error.code == "batch-dependent"
    assert "beside a second graph" in get_counterexample(error)


def test_a_default_is_checked():
    [error] = list_analysis_errors(
        elaborate_last_model("model M {\ninput x: node = float(node_id)\noutput y = 2 * x\n}")
    )
    assert error.code == "node-identity"


def test_equal_expressions_are_suppressed_separately():
    text = make_model_spec(
        '@allow("order-dependent"); aggregate a = first(w); aggregate c = 2 * first(w); output y = a + c'
    )
    [error] = list_analysis_errors(elaborate_last_model(text))
    assert error.span.line == 6


def test_a_suppressed_error_hides_no_other_error():
    text = (
        'model M {\ninput v: node vector[3]\n@allow("rotation")\nlet a = abs(v)[0]\nlet c = v[1]\noutput y = a + c\n}'
    )
    assert [get_excerpt(error.span) for error in list_analysis_errors(elaborate_last_model(text))] == ["v[1]"]


@pytest.mark.parametrize(
    ("annotated_prefix", "error_count"), [("model", 0), ("output y", 0), ("update", 1), ("output z", 1)]
)
def test_an_output_can_suppress_its_equivariance_error(annotated_prefix, error_count):
    text = """
    layer Clip {
      input x: node[3]
      output clipped = relu(x)
    }
    model M {
      input v: node vector[3]
      param clip = Clip()
      update c = clip(v)
      output y = c
      output z = norm(v)
    }"""
    result = analyze_program(
        elaborate_last_model(text.replace(annotated_prefix, f'@allow("rotation")\n{annotated_prefix}'))
    )
    assert (len(result.diagnostics), len(result.suppressed_errors)) == (error_count, 1 - error_count)


def test_an_error_is_traced_through_calls_and_imports(tmp_path):
    (tmp_path / "blocks.mp").write_text("layer Pick {\ninput h: node\naggregate a = first(h[src])\noutput a\n}")
    text = """
    from blocks import Pick
    model M {
      input h: node
      param pick = Pick()
      @allow("order-dependent")
      update a = pick(h)
      output fine = h
      output affected = a + 1
    }"""
    [error] = list_analysis_errors(elaborate_last_model(text, str(tmp_path / "main.mp")))
    assert (Path(error.span.file).name, get_excerpt(error.span)) == ("blocks.mp", "first(h[src])")
    assert [(get_excerpt(span), label) for span, label in error.related] == [
        ("pick(h)", "in this call of `Pick`"),
        ("output affected = a + 1", "it reaches output `affected`"),
    ]


def test_a_fold_error_points_at_the_call_and_shows_both_results():
    [error] = lint_text((ROOT / "specs/violations/decaying_fold.mp").read_text("utf-8"))
    assert error.message == "the result of `decay` depends on the order of its messages"
    assert get_excerpt(error.span) == "decay(m)"
    assert get_counterexample(error) == "messages [1, 2] give 2.5, but [2, 1] give 2"


def test_a_model_without_folds_does_not_import_z3():
    script = (
        "import sys; from tests.support.linting import *; "
        "assert not lint_text(open('specs/models/painn.mp', encoding='utf-8').read()); "
        "assert not {'z3', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
