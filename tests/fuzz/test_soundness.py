"""A seeded run of the soundness fuzzer, and mutation tests that show that it detects a missing analysis rule."""

import pytest

from mpcompile.analysis import driver, permutation
from mpcompile.analysis.commutativity import check_fold_commutativity, counterexample, proof
from mpcompile.analysis.commutativity.scalarize import FoldBody
from mpcompile.analysis.equivariance import EigenvectorBasis, EigenvectorSign, Reflection, Rotation, Translation
from mpcompile.transforms import pipeline
from tests.fuzz.compiled_symmetry import find_violations
from tests.fuzz.soundness import check_seeds, check_soundness, collect_error_codes, elaborate_texts
from tests.fuzz.symmetry_specs import generate_fold_spec, generate_single_mistakes, generate_spec
from tests.support.linting import elaborate_last_model

ANALYSES = [Rotation, Translation, Reflection, EigenvectorSign, EigenvectorBasis]


@pytest.fixture(scope="module")
def mistake_specs():
    """Returns the text, program, error codes and op names of each single-mistake spec, with every rule enabled."""
    return [
        (text, x, collect_error_codes(x), {y.op for y in x.instructions})
        for text, x in elaborate_texts(generate_single_mistakes())
    ]


def assert_fuzzer_fails(specs, codes, ops=None):
    """Asserts that the soundness check fails on the `specs` that had one of `codes` and use one of `ops`.

    Only the specs that have lost an error are checked, since no other can fail.
    """
    candidates = [
        (text, x, reported)
        for text, x, reported, used_ops in specs
        if reported & codes and (ops is None or used_ops & ops)
    ]
    with pytest.raises(AssertionError, match="changes under"):
        check_soundness((text, x) for text, x, reported in candidates if reported - collect_error_codes(x))


def test_no_accepted_spec_violates_a_symmetry():
    counts = check_soundness(elaborate_texts(map(generate_spec, range(400))))
    assert min(counts["accepted"], counts["rejected"]) > 100
    assert all(counts[code] for code in ["order-dependent", "tie-order", "node-identity", *(x.code for x in ANALYSES)])


def test_no_accepted_module_violates_a_symmetry_in_float32():
    results = list(check_seeds(range(400, 500)))
    assert [(text, violations) for _, text, _, violations in results if violations] == []
    assert sum(not codes for _, _, codes, _ in results) > 40


def test_fuzzer_detects_a_missing_tie_tolerance(monkeypatch):
    monkeypatch.setattr(pipeline, "resolve_ties", lambda program: program)
    distance = "norm(pos[src] - pos[dst])"
    text = f"model M {{\ninput pos: node point[3]\naggregate y over pairs = sum(float({distance} < 2))\noutput y\n}}"
    assert "a motion and a renumbering on the lattice" in find_violations(text, elaborate_last_model(text), 0)


def test_no_single_mistake_is_missed(mistake_specs):
    assert check_soundness((text, x) for text, x, reported, _ in mistake_specs if not reported)["accepted"] > 200


def _list_transfer_functions():
    """Yields a test parameter for each transfer function: its analysis and the ops that it handles.

    Two groups are omitted, since no spec can show that they are missing. The rules for constants only add precision.
    Before a rank or a dropout, the front end passes eigenvector columns through a `concat` or a mode selection, whose
    rules report an error first.
    """
    for analysis in (Rotation, Translation, Reflection, EigenvectorBasis):
        ops_by_rule = {}
        for op, rule in analysis.rules.items():
            ops_by_rule.setdefault(rule, []).append(op)
        for ops in ops_by_rule.values():
            if ops != ["const"] and not (analysis is EigenvectorBasis and "rank" in ops):
                yield pytest.param(analysis, ops, id=f"{analysis.__name__}-{ops[0]}")


@pytest.mark.parametrize(("analysis", "ops"), list(_list_transfer_functions()))
def test_fuzzer_detects_a_missing_transfer_function(analysis, ops, mistake_specs, monkeypatch):
    for op in ops:
        monkeypatch.setitem(analysis.rules, op, lambda *_: None)
    assert_fuzzer_fails(mistake_specs, {x.code for x in ANALYSES if x.rules is analysis.rules}, set(ops))


@pytest.mark.parametrize("analysis", ANALYSES)
def test_fuzzer_detects_a_missing_output_check(analysis, mistake_specs, monkeypatch):
    monkeypatch.setattr(analysis, "matches_output_type", lambda *_: True)
    assert_fuzzer_fails(mistake_specs, {analysis.code})


@pytest.mark.parametrize(
    ("op", "code"),
    [
        ("position", "order-dependent"),
        ("position", "tie-order"),
        *((op, "node-identity") for op in ("cast", "eq", "reduce")),
    ],
)
def test_fuzzer_detects_a_missing_permutation_rule(op, code, mistake_specs, monkeypatch):
    monkeypatch.setitem(permutation.RULES, op, lambda y: iter(()))
    assert_fuzzer_fails(mistake_specs, {code}, {op})


def test_fuzzer_detects_a_missing_fold_check(mistake_specs, monkeypatch):
    monkeypatch.setattr(driver, "PROOFS", [x for x in driver.PROOFS if x is not check_fold_commutativity])
    assert_fuzzer_fails(mistake_specs, {"order-dependent"}, {"fold"})


def count_verified_proofs(seeds):
    """Returns how many of the random folds of `seeds` z3 proves commutative without the counterexample search.

    Asserts that the search, which normally runs first, refutes none of them.
    """
    proved = 0
    for seed in seeds:
        for body in [
            FoldBody(x) for x in elaborate_last_model(generate_fold_spec(seed)).instructions if x.op == "fold"
        ]:
            if all(proof.prove_commutativity(recurrence) for recurrence, _ in body.extract_recurrences()):
                proved += 1
                for trial in [
                    *counterexample.generate_short_candidates(body),
                    *counterexample.generate_boundary_candidates(body),
                ]:
                    example = counterexample.confirm_counterexample(body, trial, body.fold)
                    assert example is None or "nan" in example or "inf" in example, generate_fold_spec(seed)
    return proved


def test_no_proved_fold_has_a_counterexample():
    assert count_verified_proofs(range(100)) > 15
