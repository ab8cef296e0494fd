"""Tests that the IR files that release 0.1.0 wrote from `samples/ir-1-ops.mp` load and give the expected values."""

import numpy as np
import pytest

from mpcompile.backends.torch import compile_program
from mpcompile.ir import InterpreterInputs
from mpcompile.ir.interpret import interpret_program
from mpcompile.ir.serial import from_json, to_json
from tests.support.op_cases import assert_results_close, convert_to_arguments
from tests.support.paths import ROOT

PATH_GRAPH = {"edges": np.array([[0, 1, 1, 2], [1, 0, 2, 1]])}
X = {"x": np.array([1.0, 2.0, 4.0])}
CASES = {
    "gradients": (X, {"da": [1, 2, 4], "dz": [2, 4, 8], "d2x": [6, 12, 24]}),
    "neighbours": (
        {"pos": np.array([[0.0, 0], [3, 0], [0, 4]])},
        {"nearest": [3, 3, 4], "forces": [[12, 16], [-12, 0], [0, -16]]},
    ),
    "spectrum": (X, {"values": [[1, 3]], "y": [2 / 3, 4 / 3, 8 / 3]}),
    "folds": (X, {"y": [2, 2.5, 2], "dx": [0.5, 2, 0.5]}),
}


@pytest.mark.parametrize("name", CASES)
def test_stored_program_gives_expected_values(name):
    program = from_json((ROOT / f"tests/samples/ir-1-{name}.json").read_text())
    inputs, outputs = CASES[name]
    feed, expected = InterpreterInputs({"node": 3}, PATH_GRAPH, inputs), [np.array(x, float) for x in outputs.values()]
    assert [port.name for port in program.outputs] == list(outputs)
    assert_results_close(interpret_program(program, feed).values(), expected)
    assert_results_close(
        compile_program(program.with_defaults(["a", "b"]).specialize_mode(False))(*convert_to_arguments(feed)), expected
    )
    assert from_json(to_json(program)) == program
