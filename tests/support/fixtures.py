"""Fixtures that select a back end."""

import pytest

from tests.support.backends import BACKENDS, TORCH_BACKENDS, Backend


@pytest.fixture(params=BACKENDS)
def backend(request):
    return Backend(request.param)


@pytest.fixture(params=TORCH_BACKENDS)
def torch_backend(request):
    """Returns each back end that supports autograd."""
    return Backend(request.param)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Yields the GPU target, running in Triton's interpreter.

    The thresholds are lowered so that `HUB_GRAPH` counts as large and has a split row, a row with a whole program, and
    rows with one lane each.
    """
    from mpcompile.backends.triton import heuristics
    from tests.support import kernel_assertions
    from tests.support.triton_harness import Interpreter

    interpreter = Interpreter()
    monkeypatch.setenv("MPCOMPILE_CACHE", str(tmp_path))
    monkeypatch.setattr(heuristics, "MAX_SMALL_CSR_SCALAR_DEGREE", 4)
    monkeypatch.setattr(heuristics, "MAX_CSR_VECTOR_DEGREE", 32)
    monkeypatch.setattr(heuristics, "MAX_UNBALANCED_ELEMENTS", 20)
    monkeypatch.setattr(heuristics, "SMALL_GRAPH", heuristics.SMALL_GRAPH._replace(edges=50))
    monkeypatch.setattr(kernel_assertions, "compile_program", interpreter.compile_program)
    with interpreter.patch_backend():
        yield interpreter
