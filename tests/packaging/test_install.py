"""Tests the package installed outside the checkout. Its dependencies come from the environment that runs the tests."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.paths import ROOT, require_data_file

SPEC = """from std.aggr import Set2Set
model M {
  input x: node[1]
  aggregate a = sum(x[src])
  output a = square(a)
}"""
SCRIPT = """import contextlib, sys, mpcompile
from mpcompile.tools.cli import main
assert mpcompile.__file__.startswith(sys.argv[1]) and mpcompile.lint("m.mp") == []
assert main(["compile", "m.mp", "--to", "onnx", "-o", "m.onnx"]) == main(["run", "m.mp", "g.json"]) == 0
with contextlib.redirect_stdout(sys.stderr):
    for line in ("list", "new mine --from gin_jk", "explain mine.mp --format svg", "explain tie-order"):
        assert main(line.split()) == 0
assert all(x.__file__.startswith(sys.argv[1]) for name, x in sys.modules.items() if name.startswith("mpcompile"))
"""


def run_process(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def build_wheel(source):
    run_process(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    return next((source / "dist").glob("*.whl"))


def create_git_repository(source):
    """Commits the directory `source` to a new repository, and returns its URL for pip."""
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Snapshot")):
        run_process("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [build_wheel, create_git_repository])
def test_an_installed_copy_compiles_and_runs_a_spec(package, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("mpcompile", "grammar", "specs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run_process(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package(source)
    )
    shutil.rmtree(source)
    (tmp_path / "m.mp").write_text(SPEC)
    (tmp_path / "g.json").write_text('{"x": [[1], [2]], "edge_index": [[0, 1], [1, 1]]}')
    process_options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert json.loads(run_process(sys.executable, "-c", SCRIPT, site, **process_options)) == {"a": [[0], [9]]}
    assert run_process(site / "bin" / "mpcompile", "--version", **process_options).startswith("mpcompile ")


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {".".join(x.parent.relative_to(ROOT).parts) for x in (ROOT / "mpcompile").rglob("*.py")}
    assert packages <= set(listed)


@pytest.mark.parametrize(
    ("script", "data", "options"),
    [
        ("karate", None, "--epochs 30"),
        ("cora", "cora.npz", "--epochs 2"),
        ("mutag", "mutag.npz", "--epochs 1"),
        ("fine_tune", "esol.npz", "--epochs 1"),
        ("qm9", "qm9_subset.npz", "--epochs 1 --molecules 100"),
    ],
)
def test_examples_train_and_export(script, data, options, tmp_path, monkeypatch, capsys):
    files = [str(require_data_file(data))] if data else []
    monkeypatch.setattr(sys, "argv", [script, *files, *options.split(), "--onnx", str(tmp_path / "model.onnx")])
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / f"{script}.py"))
    assert "onnxruntime agrees with PyTorch" in capsys.readouterr().out
