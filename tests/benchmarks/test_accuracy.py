"""Tests the accuracy benchmark on real data."""

import sys

import pytest
import torch
from torch_geometric.data import Batch

from benchmarks.accuracy import __main__ as command
from benchmarks.accuracy import citations, molecules
from tests.support.backends import OnnxModel
from tests.support.paths import require_data_file


def test_gcn_learns_cora_on_the_kernels_and_its_onnx_file_predicts_the_same():
    file, model = require_data_file("cora.npz"), citations.GCN.implementations["mpcompile"]()
    assert citations.GCN.train(model, file, 0) >= 80
    cora = citations.read_cora(file)
    logits, exported = (run(cora["x"], cora["edge_index"]) for run in (model, OnnxModel(model)))
    torch.testing.assert_close(exported, logits, rtol=0, atol=1e-4)
    assert torch.equal(exported.argmax(1), logits.argmax(1))


def test_molecules_are_batched_as_pyg_batches_them():
    data = molecules.Molecules(require_data_file("esol.npz"))
    graph_indices = torch.tensor([7, int(data.ptr.diff().argmin()), 1127, 0])
    actual, expected = (
        data.make_batch(graph_indices),
        Batch.from_data_list([data.make_batch(one) for one in graph_indices.split(1)]),
    )
    for key in ("x", "z", "edge_index", "edge_attr", "batch"):
        assert torch.equal(actual[key], expected[key])
    assert torch.equal(data.make_batch(torch.arange(1128)).edge_index, data.arrays["edge_index"])


def run_benchmark(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["accuracy", *map(str, arguments)])
    monkeypatch.setattr(torch, "set_num_threads", lambda n: None)
    command.main()


def test_saved_results_are_not_trained_again(tmp_path, monkeypatch, capsys):
    (tmp_path / "esol.npz").touch()
    for seed, result in enumerate([0.5, 0.6, 0.7]):
        (tmp_path / f"dmpnn-mpcompile-{seed}.txt").write_text(str(result))
    run_benchmark(monkeypatch, "--tasks", "dmpnn", "--data", tmp_path, "--results", tmp_path)
    assert "| 3 | 0.600 ± 0.100 |" in capsys.readouterr().out


def test_error_names_the_missing_data_file(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run_benchmark(monkeypatch, "--data", tmp_path)
    assert "cora.npz" in capsys.readouterr().err
