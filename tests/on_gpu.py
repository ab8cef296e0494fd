"""Replaces the CPU kernels with GPU kernels, so that tests written for the CPU check the Triton back end.

`pytest -p tests.on_gpu` runs the test suite this way, and `python -m tests.on_gpu [--interpret] [OPTION...]` runs the
fuzzer. With `--interpret` it needs no GPU, and `--compile` then also compiles each kernel for one.
"""

import argparse
import contextlib
import sys
import weakref

import pytest
import torch

from mpcompile.backends import llvm
from mpcompile.backends.triton import executable, heuristics
from mpcompile.runtime.structure import GraphStructure

_device_structures = weakref.WeakKeyDictionary()


def copy_structure_to_device(structure, device="cuda"):
    """Returns a cached copy of `structure` whose index tensors are on `device`."""
    if structure not in _device_structures:
        with torch.inference_mode(False):
            edges, batch = (
                {key: x.to(device) for key, x in tensors.items()} for tensors in (structure.edges, structure.batch)
            )
        _device_structures[structure] = GraphStructure(structure.num_nodes, edges, batch, structure.num_graphs)
    return _device_structures[structure]


def compile_program(program):
    """Returns an executable for `program` that takes and returns CPU tensors but runs on the GPU."""
    run = executable.CudaExecutable(program)
    return lambda structure, seed, *tensors: [
        y.cpu() for y in run(copy_structure_to_device(structure), seed, *(x.cuda() for x in tensors))
    ]


def pytest_configure():
    if not torch.cuda.is_available():
        raise pytest.UsageError("tests.on_gpu needs a GPU, and a build of PyTorch with CUDA")
    llvm.compile_program = compile_program


def run_fuzzer():
    """Runs the differential fuzzer on the GPU kernels, and returns whether any seed failed."""
    from tests.fuzz.__main__ import main
    from tests.support.triton_harness import Interpreter, compile_for_sm90

    parser, interpreter = argparse.ArgumentParser(add_help=False), Interpreter()
    parser.add_argument("--interpret", action="store_true")
    parser.add_argument("--compile", action="store_true")
    stack = contextlib.ExitStack()
    options, sys.argv[1:] = parser.parse_known_args()
    if options.interpret:
        llvm.compile_program = interpreter.compile_program
        stack.enter_context(interpreter.patch_backend())
    else:
        pytest_configure()
    # With these thresholds, the fuzzer's tiny graphs still exercise every load-balancing strategy.
    heuristics.MAX_CSR_SCALAR_DEGREE = heuristics.MAX_SMALL_CSR_SCALAR_DEGREE = 3
    heuristics.MAX_CSR_VECTOR_DEGREE, heuristics.MAX_UNBALANCED_ELEMENTS = 6, 12
    heuristics.SMALL_GRAPH = heuristics.SMALL_GRAPH._replace(nodes=7)
    sys.argv += ["--backends", "kernels"]
    failed = main()
    if compiled := [compile_for_sm90(x)[1:3] for x in interpreter.launch_counts if options.compile]:
        spilled, shared = map(max, zip(*compiled, strict=True))
        print(f"{len(compiled)} kernels compiled: at most {spilled} bytes spilled, {shared} bytes of shared memory")
    return failed


if __name__ == "__main__":
    sys.exit(run_fuzzer())
