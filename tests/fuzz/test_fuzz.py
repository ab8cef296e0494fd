"""A short, seeded run of the differential and misuse fuzzers, and a test of the guard pages."""

import signal
import subprocess
import sys

import pytest
import torch

from mpcompile.api.backend_registry import get_program_runner
from mpcompile.backends import llvm
from tests.fuzz.compare import FuzzCase
from tests.support.paths import ROOT


@pytest.mark.parametrize("seed", range(30))
def test_every_back_end_agrees_with_the_interpreter(seed):
    FuzzCase(seed).check_backends(thorough=seed < 10)


def test_the_kernel_back_end_of_the_fuzzer_compiles_kernels(monkeypatch):
    programs, compile_program = [], llvm.compile_program
    monkeypatch.setattr(llvm, "compile_program", lambda program: programs.append(program) or compile_program(program))
    get_program_runner.cache_clear()
    FuzzCase(0).check_backends(["kernels"])
    assert programs


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def test_misuse_causes_no_out_of_bounds_access():
    run = run_python("-m", "tests.fuzz", "--misuse", "--verbose", "--seeds", "1:7")
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("key", [-2, 4])
def test_guard_pages_catch_an_off_by_one_access(key):
    """The CSR of two keys in two segments has five elements, and the key `k` is counted in element `k + 1`."""
    script = f"""if True:
        import torch
        from mpcompile.backends.llvm import runtime_kernels
        from tests.fuzz import guards
        guards.install_guard_pages()
        print(runtime_kernels.build_csr(torch.tensor([1, 0]), 2).tolist(), flush=True)
        runtime_kernels.build_csr(torch.tensor([1, {key}]), 2)
    """
    run = run_python("-c", script)
    assert run.stdout == "[0, 1, 2, 1, 0]\n"
    assert -run.returncode in (signal.SIGSEGV, signal.SIGBUS)


@pytest.mark.parametrize("order", [1, 2])
def test_an_output_that_reads_an_input_only_through_its_edges(order):
    text = """model M {
      input pos: node[3]
      input x: node[2]
      message m over knn(pos, 1) = 1.0 + degree(edges)[dst]
      output m
      output y = 2 * pos + x[0]
    }"""
    FuzzCase(1, text, derivative_order=order, dtype=torch.float64, has_large_batch=False).check_backends(["kernels"])
