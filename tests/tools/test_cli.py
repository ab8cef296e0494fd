"""Tests the `lint`, `run` and `compile` commands and their error messages."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch

import mpcompile
from mpcompile.ir.serial import from_json
from tests.support.backends import assert_values
from tests.support.command_line import FILES, WEIGHTS
from tests.support.paths import ROOT


def test_version_and_help(cli):
    assert cli("--version") == f"mpcompile {mpcompile.__version__}\n"
    for command in ("lint", "compile", "run"):
        assert command in cli("--help")
        assert f"  mpcompile {command} " in cli(f"{command} --help")


def test_lint(cli):
    assert cli("lint m.mp sum.mp") == "2 files checked: no problems\n"
    assert "error[order-dependent]" in cli("lint m.mp --set aggr=last", 1)
    [diagnostic] = json.loads(cli("lint . --format json", 1))
    expected = {"code": "order-dependent", "severity": "error", "file": "first.mp", "line": 3, "column": 17}
    assert diagnostic.items() >= expected.items()


@pytest.mark.parametrize(
    ("hyperparameters", "statement", "codes"),
    [
        ("sizes", "param f = MLP(sizes)\noutput y = f(x)", []),
        ("f, act", "output y = act(f(x))", []),
        ("p", "output y = dropout(x, p)", []),
        ("f", "aggregate a = first(f(x[src]))\noutput a", ["order-dependent"]),
        ("d", "output y = x + nothing", ["unknown-name"]),
        ("d", "output y = x + zeros(d + 20)", ["shape"]),
        ("d", "output y = relu(x, d, 1)", ["argument"]),
        ("d", "input h: node[d]\noutput y = h.relu()", ["type"]),
        ("d", "input h: node[d]\noutput y = concat(h, x)", ["type"]),
        ("d", "require d == 1000\noutput x", ["unchecked"]),
        ("d", "input h: node[d]\noutput y = x[:, None] * h", ["unchecked"]),
        ("a = none, b = none", "require a != none or b != none\noutput x", ["unchecked"]),
        ("d = 1", "require d == 1000\noutput x", ["requirement"]),
    ],
)
def test_lint_tries_sample_values_and_reports_unchecked_declarations(tmp_path, hyperparameters, statement, codes):
    (path := tmp_path / "a.mp").write_text(f"layer L({hyperparameters}) {{\ninput x: node[8]\n{statement}\n}}")
    assert [x.code for x in mpcompile.lint(path)] == codes


def test_lint_does_not_import_torch():
    script = "import sys; from mpcompile.tools.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "lint", ROOT / "specs/models/gat.mp"], check=True)


def test_run(cli):
    assert json.loads(cli("run sum.mp g.json")) == {"a": [[0], [3.5]]}
    for weights in ("w.pt", "w.safetensors"):
        assert json.loads(cli(f"run m.mp g.json --set d=1 --set aggr=max --weights {weights}")) == {"a": [[0], [5]]}
    seeded = [cli(f"run m.mp g.json --set d=1 --seed {seed}") for seed in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]
    np.savez("g.npz", x=[[1.0], [2.0]], edge_index=[[0], [1]], names=["a", "b"])
    cli("run sum.mp g.npz -o out.npz")
    assert np.load("out.npz")["a"].tolist() == [[0], [1]]
    Path("empty.json").write_text('{"x": [], "edge_index": []}')
    assert json.loads(cli("run sum.mp empty.json")) == {"a": []}


def test_compile(cli):
    x, index = np.float32([[1], [3]]), np.array([[0, 1], [1, 1]])
    cli("compile m.mp --to onnx -o m.onnx --set d=1 --weights w.pt")
    assert onnxruntime.InferenceSession("m.onnx").run(None, {"x": x, "edge_index": index})[0].tolist() == [[0], [8]]
    cli("compile m.mp --to torch -o m.py --set d=1")
    module = runpy.run_path("m.py")["M"]()
    module.load_state_dict(WEIGHTS)
    assert_values(module(torch.tensor(x), torch.tensor(index)), [[0], [8]])
    cli(f"compile {ROOT}/specs/models/gin.mp --to ir -o m.json --model GINLayer --set nn=MLP([3,2],bias=false)")
    assert [p.value.shape for p in from_json(Path("m.json").read_text()).parameters if "nn" in p.key] == [(2, 3)]


@pytest.mark.parametrize(("to", "last_pass"), [("torch", "select-idioms (torch)"), ("onnx", "fuse-bias (onnx)")])
def test_compile_dumps_passes(cli, to, last_pass):
    output = cli(f"compile sum.mp --to {to} -o out --dump-passes")
    assert output.startswith("== input\n%0 = nodes(name='node') : nodes domain\n")
    assert f"== after {last_pass}" in output
    assert "== after" not in cli(f"compile sum.mp --to {to} -o out")
    assert "runs no passes" in cli("compile sum.mp --to ir -o out --dump-passes", 2)


@pytest.mark.parametrize("to", ["torch", "onnx", "ir"])
def test_symmetry_error_preserves_the_output_file(cli, to):
    Path("out").write_text("old")
    assert "order-dependent" in cli(f"compile first.mp --set d=1 --to {to} -o out", 1)
    assert Path("out").read_text() == "old"


def test_failed_write_preserves_the_output_file(cli, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    before = {x: x.read_bytes() for x in Path().iterdir()}
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert "g.json: No space left" in cli("compile sum.mp --to ir -o g.json", 1)
    assert {x: x.read_bytes() for x in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("lint m", 1, "did you mean `m.mp`"),
        ("lint nowhere.mp", 1, "cannot read `nowhere.mp`"),
        ("lint m.mp --set agr=max", 2, "did you mean `aggr`"),
        ("lint m.mp --set d", 2, "expected NAME=VALUE"),
        ("lint m.mp --set d=1+", 2, "`1+` is not a number"),
        ("run m.mp g.json", 2, "needs --set d=VALUE"),
        ("run m.mp g.json --model N", 2, "has no `N`"),
        ("run m.mp g.json --set d=1", 2, "--weights FILE, or --seed N"),
        ("run m.mp g.json --set d=2 --seed 0", 1, "`x` must have shape [2, 2]"),
        ("run m.mp g.json --set d=2 --weights w.pt", 1, "`scale` must have shape [2], not [1]"),
        ("run m.mp g.json --set d=1 --weights g.json", 1, "neither a whole safetensors file nor"),
        ("run sum.mp g.json --weights w.pt", 1, "`scale` is not a key of the model"),
        ("run sum.mp nowhere.npz", 1, "nowhere.npz: No such file"),
        ("run sum.mp w.pt", 1, "a graph file is .npz or .json"),
        ("run first.mp g.json --set d=1", 1, "order-dependent"),
        ("compile m.mp --to onnx -o out --set d=1", 2, "--weights FILE, or --seed N"),
        ("compile sum.mp --to ir -o sum.mp", 2, "would overwrite sum.mp"),
        ("compile sum.mp --to ir -o no/out", 1, "no/out: No such file"),
    ],
)
def test_invalid_commands_report_status_and_cause(cli, line, status, message):
    assert message in cli(line, status)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bad.json", "{", "is not JSON"),
        ("bad.json", "[1]", "an object keyed by input name"),
        ("bad.json", '{"h": [[1]]}', "`x` is needed, but the data has only `h`"),
        ("bad.json", '{"x": [[1], []], "edge_index": []}', "`x` has rows of different lengths"),
        ("bad.json", '{"x": [["a"]], "edge_index": []}', "`x` must hold only numbers"),
        ("bad.json", '{"x": [[1]], "edge_index": [[0], [7]]}', "edge_index[1, 0] is 7"),
        ("bad.npz", "text", "is not an .npz file"),
    ],
)
def test_invalid_graph_files_are_rejected(cli, name, content, message):
    Path(name).write_text(content)
    assert message in cli(f"run sum.mp {name}", 1)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({}, "`scale` is missing"),
        ([1], "holds a list"),
        ({"epoch": 3, "model": {"scale": torch.ones(1)}}, "its entry `model`"),
        ({"module.scale": torch.ones(1)}, "save model.module.state_dict()"),
        (torch.nn.Linear(1, 1), "torch.save(model.state_dict(), FILE)"),
    ],
)
def test_invalid_weights_files_are_rejected(cli, saved, message):
    torch.save(saved, "bad.pt")
    assert message in cli("run m.mp g.json --set d=1 --weights bad.pt", 1)


@pytest.mark.parametrize(("suppression", "lines"), [("", [10]), ('@allow("order-dependent")', [])])
def test_aggregator_is_reported_once_and_suppressed_at_its_call_site(tmp_path, suppression, lines):
    path = tmp_path / "decay.mp"
    path.write_text(
        "aggregator decay(m) {\n  fold x in m with acc = 0 {\n    let acc = 0.5 * acc + x\n  }\n  return acc\n}\n"
        f"model M {{\n  input h: node\n  {suppression}\n  aggregate a = decay(h[src])\n  output a\n}}\n"
    )
    assert [x.span.line for x in mpcompile.lint(path)] == lines


def test_run_writes_the_format_that_the_suffix_names(cli):
    cli("run sum.mp g.json -o out.npy")
    assert np.load("out.npy").tolist() == [[0], [3.5]]
    Path("two.mp").write_text("layer Two {\n  input x: node[1]\n  output a = x\n  output b = 2 * x\n}")
    assert "use .npz for a, b" in cli("run two.mp g.json -o two.npy", 2)
    assert "not .pt" in cli("run sum.mp g.json -o out.pt", 2)
    assert not Path("two.npy").exists() and not Path("out.pt").exists()


@pytest.mark.parametrize("marker", ["env/pyvenv.cfg", "env/conda-meta/history", "node_modules/x", "site-packages/x"])
def test_lint_and_fmt_skip_installed_packages_unless_named(cli, marker):
    directory = Path("project", marker.partition("/")[0])
    Path("project", marker).parent.mkdir(parents=True)
    Path("project", marker).touch()
    (directory / "first.mp").write_text(text := FILES["first.mp"].replace("  ", " "))
    Path("project/sum.mp").write_text(FILES["sum.mp"])
    assert "1 file checked: no problems" in cli("lint project")
    cli("fmt project")
    assert (directory / "first.mp").read_text() == text
    assert "order-dependent" in cli(f"lint {directory}", 1)


def test_weights_file_of_save_model_restores_shared_weights(cli):
    model = mpcompile.load("std.conv").GATv2Conv(1, 2, share_weights=True)
    safetensors.torch.save_model(model, "shared.safetensors")
    assert len(safetensors.torch.load_file("shared.safetensors")) < len(model.state_dict())
    settings = "--model GATv2Conv --set in_channels=1 --set out_channels=2 --set share_weights=true"
    outputs = json.loads(cli(f"run std.conv g.json {settings} --weights shared.safetensors --backend torch"))
    assert_values(model([[1], [2.5]], [[0, 1], [1, 1]]), *outputs.values())


def test_compile_options_for_optional_inputs_and_source(cli):
    Path("e.mp").write_text(
        "model M {\ninput x: node[1]\ninput e: node[1] = 0\nparam lin = Linear(1, 1)\noutput y = x + lin(e)\n}"
    )
    for options, names in (("", ["x", "e"]), ("--no-optional-inputs --include-source", ["x"])):
        cli(f"compile e.mp --to onnx -o e.onnx --seed 0 {options}")
        session = onnxruntime.InferenceSession("e.onnx")
        assert [x.name for x in session.get_inputs()] == names
        assert ("mpcompile.source" in session.get_modelmeta().custom_metadata_map) == bool(options)
