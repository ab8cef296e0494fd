"""Tests that the whole-model benchmark times the same computation in each implementation, and reports it correctly."""

from dataclasses import replace

import pytest

from benchmarks.models import report
from benchmarks.models.agreement import compute_errors, take_snapshot
from benchmarks.models.cases import CASES
from tests.support.paths import require_data_file


def snapshot_first_step(case, implementation, batches):
    module, batches, run_step = case.build_training(implementation, batches=batches)
    return take_snapshot(module, run_step(batches[0]))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(("name", "implementation"), [*((name, "mpcompile-torch") for name in CASES), ("GCN", "csr")])
def test_first_step_agrees_with_pyg_eager(name, implementation):
    for dataset in ("github", "wn18rr", "qm9_subset"):
        require_data_file(f"{dataset}.npz")
    case = CASES[name].disable_dropout()
    if name == "PNA":
        # PyG rounds a small `std` to 0, but not a small `var`.
        case = replace(case, hyperparameters=case.hyperparameters | {"aggregators": ["mean", "min", "max", "var"]})
    batches = case.load_batches("cpu", "tiny")
    errors = compute_errors(*(snapshot_first_step(case, side, batches) for side in (implementation, "eager")))
    assert errors["output_error"] < 1e-5
    assert errors["gradient_error"] < 1e-4


def test_report_merges_runs_and_compares_with_the_fastest_baseline(tmp_path):
    baselines = {"eager": {"seconds": 0.016}, "compile": {"seconds": 0.008}, "reduce-overhead": {"failed": "timeout"}}
    for case, seconds in (("GINE", 0.001), ("GPS", 0.004)):
        report.merge_records(tmp_path, case, "float32", baselines | {"mpcompile": {"seconds": 1.0}})
        report.merge_records(tmp_path, case, "float32", {"mpcompile": {"seconds": seconds}})
    text = report.format_report(tmp_path, list(CASES), "float32")
    assert "| GINE | 16 | 8 | failed | 1 | 8.0x |" in text
    assert "geometric mean 4.0x over 2 of 2 cases, worst 2.0x (GPS)" in text
    assert "- GPS, reduce-overhead: timeout" in text
