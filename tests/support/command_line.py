"""A fixture that runs the command line in a temporary directory with sample files."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

from mpcompile.tools.cli import main

FILES = {
    "m.mp": """model M(d, aggr = sum) {
      input x: node[d]
      param scale: [d] = normal(1)
      aggregate a = aggr(scale * x[src])
      output a
    }""",
    "sum.mp": "layer Sum {\n  input x: node[1]\n  aggregate a = sum(x[src])\n  output a\n}",
    "first.mp": "model M(d) {\n  input x: node[d]\n  aggregate a = first(x[src])\n  output a\n}",
    "g.json": '{"x": [[1], [2.5]], "edge_index": [[0, 1], [1, 1]], "title": "ignored"}',
}
WEIGHTS = {"scale": torch.tensor([2.0])}


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Returns a function that runs a command line, asserts its exit status and returns its stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    torch.save(WEIGHTS, "w.pt")
    safetensors.torch.save_file(WEIGHTS, "w.safetensors")

    def run(line, status=0):
        try:
            actual_status = main(line.split())
        except SystemExit as exit:
            actual_status = exit.code
        printed = "".join(capsys.readouterr())
        assert actual_status == status, printed
        return printed

    return run
