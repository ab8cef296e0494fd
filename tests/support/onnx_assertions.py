"""Runs IR programs in onnxruntime and compares their results with the reference interpreter."""

import numpy as np
import onnx

from mpcompile.backends.onnx import build_model, get_eigen_inputs
from mpcompile.ir.interpret import evaluate_values, interpret_program
from tests.support.onnx_variants import VARIANTS, start_session
from tests.support.op_cases import assert_results_close


def build_session(program, feed, variant="small"):
    """Returns an onnxruntime session of `program` in `variant`, with the parameters of `feed` as its weights."""
    model = build_model(program, feed.parameters, **VARIANTS[variant])
    onnx.checker.check_model(model, full_check=True)
    return start_session(model)


def run_session(session, program, feed, **overrides):
    """Returns the outputs of `session` on `feed`. `overrides` replace ONNX inputs by name."""
    eigen = get_eigen_inputs(program)
    arrays = {**feed.inputs, **dict(zip(eigen, evaluate_values(list(eigen.values()), feed), strict=True))}
    arrays |= {"edge_index": feed.edges.get("edges"), "batch": feed.get_batch("node"), "seed": feed.seed}
    arrays |= {"num_graphs": feed.num_graphs, "num_nodes": feed.num_nodes["node"], **overrides}
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    return session.run(None, {x.name: np.asarray(arrays[x.name], types[x.type]) for x in session.get_inputs()})


def assert_matches_interpreter(program, feeds, variant="small"):
    """Asserts that one ONNX model of `program` in `variant` matches the interpreter on each of `feeds`."""
    session = build_session(program, feeds[0], variant)
    for feed in feeds:
        assert_results_close(run_session(session, program, feed), interpret_program(program, feed).values(), 1e-4)
