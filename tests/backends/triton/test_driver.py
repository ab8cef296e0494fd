"""Tests kernel launches through the CUDA driver API, against a mock of its library."""

import ctypes
import re
import struct
import types

import pytest
import torch

pytest.importorskip("triton")

from mpcompile.backends.triton import csr_kernels, driver
from tests.support.triton_harness import compile_for_sm90

STREAM, HANDLE, SHARED_BYTES = 2**40 + 8, 2**41 + 16, 1024
LAUNCH_CONFIG = struct.Struct("7IQQI4x")
"""`CUlaunchConfig` of cuda.h: the grid, the block, shared memory, the stream, the attributes and their count."""
PARAMETER_COUNT = len(csr_kernels.build_csr.types) + 2


@pytest.fixture
def library(monkeypatch):
    """Returns a mock CUDA library that records each launch, and fails a launch whose grid has 13 programs."""
    launches = []

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)
    def launch_kernel(config, handle, parameters, extra):
        fields = LAUNCH_CONFIG.unpack(ctypes.string_at(config, LAUNCH_CONFIG.size))
        values = [ctypes.c_int64.from_address(parameters[i]).value for i in range(PARAMETER_COUNT)]
        launches.append((fields, handle, values, extra))
        return 700 * (fields[0] == 13)

    mock = types.SimpleNamespace(cuLaunchKernelEx=launch_kernel, cuGetErrorString=lambda *_: 0, launches=launches)
    monkeypatch.setattr(driver, "_load_library", lambda: mock)
    monkeypatch.setattr(driver, "_ensure_context", lambda: None)
    monkeypatch.setattr(driver, "_load_kernel", lambda *_: driver.LoadedKernel(HANDLE, SHARED_BYTES, 0))
    monkeypatch.setattr(driver.Cuda, "get_index", lambda _: 0)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM, raising=False)
    return mock


def prepare_two_launches():
    launches = [
        driver.Launch(csr_kernels.build_csr, 0, [2, 3, 2, 3, 3]),
        driver.Launch(csr_kernels.build_csr, 1, [3, 3, 3, 2, 0]),
    ]
    return driver.cuda.prepare_launches(launches, 4)


def test_each_call_launches_with_its_arguments_and_skips_empty_grids(library):
    run = prepare_two_launches()
    run(5, 0, 2**47, 7)
    run(0, 9, 11, 2**46)
    rest = 1, 1, 32 * csr_kernels.build_csr.warps, 1, 1, SHARED_BYTES, STREAM, 0, 0
    assert library.launches == [
        ((5, *rest), HANDLE, [2**47, 7, 2**47, 7, 7, 0, 0], None),
        ((9, *rest), HANDLE, [2**46, 2**46, 2**46, 11, 0, 0, 0], None),
    ]


def test_a_failed_launch_raises_and_ends_the_sequence(library):
    with pytest.raises(RuntimeError, match="CUDA error 700"):
        prepare_two_launches()(13, 1, 0, 0)
    assert len(library.launches) == 1


def test_triton_appends_two_parameters():
    entry = re.search(r"\.entry \w+\((.*?)\)", compile_for_sm90(csr_kernels.build_csr).ptx, re.DOTALL)[1]
    assert entry.count(".param") == PARAMETER_COUNT
