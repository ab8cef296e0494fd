"""Graphs and assertions for the tests that run GPU kernels in Triton's interpreter."""

import re

import numpy as np
import torch

from mpcompile.ir import InterpreterInputs
from mpcompile.ir.interpret import interpret_program
from tests.support.op_cases import assert_results_close, build_program, convert_to_arguments, sample_inputs
from tests.support.triton_harness import compile_for_sm90


def generate_graph_with_degrees(*degrees):
    """Returns a graph with shuffled edges in which node `i` has the in-degree `degrees[i]`."""
    rng = np.random.default_rng(0)
    receivers = rng.permutation(np.repeat(np.arange(len(degrees)), degrees))
    return InterpreterInputs(
        {"node": len(degrees)}, {"edges": np.stack([rng.integers(0, len(degrees), len(receivers)), receivers])}
    )


HUB_GRAPH, TINY_GRAPH = generate_graph_with_degrees(2, 0, 70, 5, 1), generate_graph_with_degrees(3, 0, 6, 1)
MAX_SPILLED_BYTES, MAX_SHARED_BYTES = 256, 99 * 1024
"""The limits on spills per thread, and on shared memory per program on the smallest recent GPUs."""


def is_loop_kernel(function):
    """Returns whether the Triton `function` loops over the rows of a CSR index."""
    return "sorted_row_count" in function.jitted.arg_names


def assert_results_match(gpu, roots, graphs, modify_inputs=lambda feed: feed, convert=list, tolerance=1e-9):
    """Asserts that the GPU kernels for `roots` match the interpreter on each of `graphs`.

    `modify_inputs` maps the sampled interpreter inputs, and `convert` maps the list of input tensors of the kernels.
    """
    program = build_program(roots).specialize_mode(True)
    run = gpu.compile_program(program)
    for graph in graphs:
        feed = modify_inputs(sample_inputs(program, graph))
        structure, seed, *tensors = convert_to_arguments(feed)
        with torch.no_grad():
            assert_results_close(
                run(structure, seed, *convert(tensors)), interpret_program(program, feed).values(), tolerance
            )


def assert_compiles(gpu, functions=None):
    """Compiles `functions`, by default all that `gpu` launched, for `sm_90` and returns their `KernelResources`.

    Asserts that each is within the spill and shared memory limits and has no atomic instruction.
    """
    compiled = [compile_for_sm90(x) for x in (gpu.launch_counts if functions is None else functions)]
    assert compiled
    for kernel in compiled:
        assert kernel.spilled_bytes <= MAX_SPILLED_BYTES and kernel.shared_bytes <= MAX_SHARED_BYTES, kernel[:3]
        assert not re.search(r"\s(atom|red)\.", kernel.ptx)
    return compiled
