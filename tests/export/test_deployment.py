"""Runs the examples of docs/deployment.md, and exported files in onnxruntime-web."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import mpcompile
from mpcompile.backends.onnx import build_model
from mpcompile.export.input_conversion import get_onnx_inputs
from mpcompile.ir.interpret import interpret_program
from tests.support.onnx_variants import CASES, VARIANTS
from tests.support.op_cases import GRAPHS, build_program, inject_non_finite_values, sample_inputs
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples" / "deploy"
needs_web = pytest.mark.skipif(not (EXAMPLES / "node_modules").is_dir(), reason="`make test` installs onnxruntime-web")
ISOLATED_PREDICT_SCRIPT = (
    "import runpy, sys; sys.modules.update(torch=None, mpcompile=None, onnx=None); runpy.run_path('predict.py')"
)


def run_and_parse_json(*command):
    return json.loads(subprocess.run(command, cwd=EXAMPLES, check=True, stdout=subprocess.PIPE).stdout)


@pytest.mark.parametrize(
    ("script", "command"),
    [
        ("predict.py", [sys.executable, "-c", ISOLATED_PREDICT_SCRIPT]),
        pytest.param("predict.mjs", ["node", "predict.mjs"], marks=needs_web),
    ],
)
def test_deployment_example_matches_model(script, command, tmp_path):
    assert (EXAMPLES / script).read_text() in (ROOT / "docs" / "deployment.md").read_text(encoding="utf-8")
    model = mpcompile.load(ROOT / "specs" / "models" / "gcn.mp", backend="torch").GCN(3, 2).eval()
    mpcompile.export_onnx(model, tmp_path / "gcn.onnx")
    x = torch.tensor([[1.0, 0, 2], [0, 1, 0], [3, 1, 1], [0, 0, 1]])
    expected = model(x, torch.tensor([[0, 1, 1, 2, 3], [1, 0, 2, 1, 1]])).detach().ravel()
    np.testing.assert_allclose(run_and_parse_json(*command, tmp_path / "gcn.onnx"), expected, atol=1e-5)


@needs_web
def test_every_variant_matches_interpreter_in_onnxruntime_web(tmp_path):
    cases, expected = [], []
    for name in ("wide_reductions", "wide_attention", "dense_attention"):
        program = build_program(CASES[name])
        feeds = [sample_inputs(program, GRAPHS[graph], training=False) for graph in ("batch", "no_edges", "batch")]
        for variant, options in VARIANTS.items():
            model, path = build_model(program, feeds[0].parameters, **options), tmp_path / f"{name}-{variant}.onnx"
            path.write_bytes(model.SerializeToString())
            for feed in [*feeds[:2], inject_non_finite_values(feeds[2])]:
                inputs = [
                    {
                        "name": key,
                        "type": x.dtype.name,
                        "shape": x.shape,
                        "data": list(map(json.dumps, x.ravel().tolist())),
                    }
                    for key, x in get_onnx_inputs(model, program, feed).items()
                ]
                cases.append({"model": str(path), "inputs": inputs})
                expected.append(interpret_program(program, feed).values())
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    results = run_and_parse_json("node", ROOT / "tests/export/run_on_web.mjs", tmp_path / "cases.json")
    for case, outputs, expected_outputs in zip(cases, results, expected, strict=True):
        assert isinstance(outputs, list), outputs
        for actual, y in zip(outputs, expected_outputs, strict=True):
            np.testing.assert_allclose(np.array(actual, float), y.ravel(), rtol=1e-4, atol=1e-4, err_msg=case["model"])
