"""Loads compiled kernels and launches them through the CUDA driver API.

Triton's launcher converts every argument of every launch, which takes longer than a kernel on a small graph. Here all
grids and arguments of a sequence of launches are entries of one table, which each call overwrites.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from mpcompile.backends.triton.function import Function, compile_function

_LAUNCH_CONFIG = np.dtype(
    [("grid", "u4", 3), ("block", "u4", 3), ("shared", "u4"), ("stream", "u8"), ("attrs", "u8"), ("attr_count", "u4")],
    align=True,
)
"""The driver's `CUlaunchConfig`."""
_SCRATCH_POINTERS = 2
"""Triton appends this many parameters to each kernel. These kernels do not use them."""
_TIMED_RUNS, _QUEUE_CYCLES = 4, 1_000_000


class Launch(NamedTuple):
    function: Function
    grid: int
    """The table index of the number of programs. A launch of 0 programs is skipped."""
    arguments: Sequence[int]
    """The table index of each size or address."""


class LoadedKernel(NamedTuple):
    handle: int
    shared_bytes: int
    spilled_bytes: int


@functools.cache
def _load_library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _check_status(status: int) -> None:
    if status:
        message = ctypes.c_char_p()
        _load_library().cuGetErrorString(status, ctypes.byref(message))
        raise RuntimeError(f"CUDA error {status}: {(message.value or b'unknown').decode()}")


def _ensure_context() -> None:
    """Makes the device's primary CUDA context current if this thread has no context.

    A thread that has not yet called the CUDA runtime, such as autograd's, has none.
    """
    library, context = _load_library(), ctypes.c_void_p()
    _check_status(library.cuCtxGetCurrent(ctypes.byref(context)))
    if not context:
        _check_status(library.cuDevicePrimaryCtxRetain(ctypes.byref(context), torch.cuda.current_device()))
        _check_status(library.cuCtxSetCurrent(context))


@functools.cache
def _get_shared_memory_limit(device_index: int) -> int:
    return int(triton.runtime.driver.active.utils.get_device_properties(device_index)["max_shared_mem"])


@functools.cache
def _load_kernel(function: Function, device_index: int) -> LoadedKernel | None:
    """Compiles and loads `function` on the device `device_index`. Returns None if it needs too much shared memory."""
    active = triton.runtime.driver.active
    kernel = compile_function(function, active.get_current_target())
    if kernel.metadata.shared > _get_shared_memory_limit(device_index):
        return None
    loaded = active.utils.load_binary(kernel.name, kernel.kernel, kernel.metadata.shared, device_index)
    return LoadedKernel(loaded[1], kernel.metadata.shared, 4 * loaded[3])


class Cuda:
    """The operations that need a real device. They act on the current device."""

    get_index = staticmethod(torch.cuda.current_device)
    get_name = staticmethod(torch.cuda.get_device_name)
    is_capturing = staticmethod(torch.cuda.is_current_stream_capturing)

    @staticmethod
    @functools.cache
    def get_total_memory(device_index: int) -> int:
        return int(torch.cuda.get_device_properties(device_index).total_memory)

    def compile_functions(self, functions: Iterable[Function]) -> None:
        """Compiles `functions` in parallel. `load_kernel` reports any failure."""
        target = triton.runtime.driver.active.get_current_target()

        def try_compile(function: Function) -> None:
            with contextlib.suppress(Exception):
                compile_function(function, target)

        # Triton hashes its own binaries in its first compilation, which every thread would otherwise repeat.
        pending = iter(dict.fromkeys(functions))
        for function in itertools.islice(pending, 1):
            try_compile(function)
        with ThreadPoolExecutor() as pool:
            list(pool.map(try_compile, pending))

    def load_kernel(self, function: Function) -> LoadedKernel | None:
        """Returns the loaded kernel of `function`, or None if it needs more shared memory than the device has."""
        return _load_kernel(function, self.get_index())

    def measure_seconds(self, run: Callable[[], object]) -> float:
        """Returns the shortest device time of `run`. A spin kernel goes first, so that host time is not counted."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_RUNS + 1)]
        torch.cuda._sleep(_QUEUE_CYCLES)
        events[0].record()
        for event in events[1:]:
            run()
            event.record()
        events[-1].synchronize()
        return min(start.elapsed_time(stop) for start, stop in itertools.pairwise(events)) / 1000

    def prepare_launches(self, launches: Sequence[Launch], table_size: int) -> Callable[..., None]:
        """Returns a function of the table's entries that runs `launches` in order on the current stream."""
        library, device_index, lock = _load_library(), self.get_index(), threading.Lock()
        table, configs = np.zeros(table_size + 1, np.int64), np.zeros(len(launches), _LAUNCH_CONFIG)
        calls: list[tuple[Any, ...]] = []
        for i, (function, _, arguments) in enumerate(launches):
            kernel = self.load_kernel(function)
            if kernel is None:
                raise RuntimeError(f'a kernel needs more shared memory than {self.get_name()} has; use backend="torch"')
            configs[i] = (1, 1, 1), (32 * function.warps, 1, 1), kernel.shared_bytes, 0, 0, 0
            addresses = [table.ctypes.data + 8 * index for index in (*arguments, *[table_size] * _SCRATCH_POINTERS)]
            config = ctypes.c_void_p(configs.ctypes.data + i * _LAUNCH_CONFIG.itemsize)
            calls.append((config, ctypes.c_void_p(kernel.handle), (ctypes.c_void_p * len(addresses))(*addresses), None))
        fill_table = functools.partial(struct.Struct(f"{table_size}q").pack_into, table.data, 0)
        grid_indices = np.array([launch.grid for launch in launches], np.intp)
        grids, streams = configs["grid"][:, 0], configs["stream"]

        def run_launches(*entries: int) -> None:
            _ensure_context()
            with lock:
                fill_table(*entries)
                grids[:], streams[:] = table[grid_indices], torch._C._cuda_getCurrentRawStream(device_index)
                statuses = itertools.starmap(library.cuLaunchKernelEx, itertools.compress(calls, grids.tolist()))
                _check_status(next(filter(None, statuses), 0))

        return run_launches


cuda = Cuda()


@functools.cache
def _prepare_launch(runtime: Cuda, function: Function, device_index: int) -> Callable[..., None]:
    """Returns a function of the program count and the arguments that launches `function` on `device_index`."""
    count = len(function.types)
    return runtime.prepare_launches([Launch(function, 0, range(1, count + 1))], count + 1)


def launch_function(function: Function, programs: int, *arguments: torch.Tensor | int) -> None:
    """Launches `programs` programs of `function` on `arguments`, outside any task segment."""
    entries = [x if isinstance(x, int) else x.data_ptr() for x in arguments]
    _prepare_launch(cuda, function, cuda.get_index())(programs, *entries)
