"""Tests the generated CPU kernels against the reference interpreter."""

import pytest
import torch

from mpcompile.backends.heuristics import GraphSizeLimit
from mpcompile.backends.llvm import compile_program
from mpcompile.ir.interpret import interpret_program
from tests.support import op_cases as c
from tests.support.kernel_assertions import LARGE_GRAPH, assert_gradients_match, cast_to_float32
from tests.support.layer_cases import BODIES, elaborate_layer, sample_scaled_inputs
from tests.support.op_cases import (
    CASES,
    GRAPHS,
    assert_results_close,
    build_program,
    convert_to_arguments,
    sample_inputs,
)


@pytest.mark.parametrize("case", CASES)
def test_results_match_the_interpreter(case):
    program = build_program(CASES[case]).specialize_mode(True)
    run = compile_program(program)
    for graph in GRAPHS.values():
        feed = sample_inputs(program, graph)
        structure, seed, *tensors = convert_to_arguments(feed)
        with torch.no_grad():
            assert_results_close(run(structure, seed, *tensors), interpret_program(program, feed).values())
            assert_results_close(
                run(structure, seed, *cast_to_float32(tensors)), interpret_program(program, feed).values(), 1e-4
            )


@pytest.mark.parametrize("case", c.NON_FINITE_CASES)
def test_non_finite_inputs_match_the_interpreter(case):
    program = build_program(CASES[case])
    run, feed = compile_program(program), c.inject_non_finite_values(sample_inputs(program, GRAPHS["batch"]))
    structure, seed, *tensors = convert_to_arguments(feed)
    with torch.no_grad():
        assert_results_close(run(structure, seed, *tensors), interpret_program(program, feed).values())
        assert_results_close(
            run(structure, seed, *cast_to_float32(tensors)), interpret_program(program, feed).values(), 1e-4
        )


DIFFERENTIABLE_CASES = [
    x for x in CASES if x not in ("integers", "empty_sets", "eigen", "random_walk", "rank", "distance")
]


@pytest.mark.parametrize("case", DIFFERENTIABLE_CASES)
def test_gradients_match_the_interpreter(case):
    program = build_program(CASES[case]).specialize_mode(True)
    assert_gradients_match(
        program, [sample_inputs(program, GRAPHS[name]) for name in ("batch", "no_edges", "no_nodes")]
    )


@pytest.mark.parametrize("name", BODIES)
def test_layer_gradients_match_in_float32(name, monkeypatch):
    monkeypatch.setattr("mpcompile.backends.llvm.heuristics.SMALL_GRAPH", GraphSizeLimit(edges=100))
    program = elaborate_layer(name, 75)
    assert_gradients_match(
        program, [sample_scaled_inputs(program, g) for g in (LARGE_GRAPH, GRAPHS["batch"])], 1, cast_to_float32, 2e-3
    )


@pytest.mark.parametrize("name", BODIES)
def test_layer_second_derivatives_match(name):
    program = elaborate_layer(name, 24)
    assert_gradients_match(program, [sample_scaled_inputs(program, GRAPHS["batch"])], 2)
