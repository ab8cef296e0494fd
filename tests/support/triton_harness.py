"""Runs Triton kernels in Triton's interpreter and compiles them for an H100, both without a GPU."""

import contextlib
import dataclasses
import functools
import re
import subprocess
import tempfile
import types
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle, interpreter_builder
from triton.runtime.jit import JITFunction

from mpcompile.backends.triton import driver, executable, target, task_batch, tuning
from mpcompile.backends.triton.function import ALIGNMENT, compile_function


def _wrap_numpy_function(function):
    """Returns the NumPy `function` as a function on the tensors of Triton's interpreter."""
    return lambda *xs: tl.tensor(TensorHandle(function(*(x.handle.data for x in xs)), xs[0].dtype), xs[0].type)


_LIBDEVICE = types.SimpleNamespace(
    tanh=_wrap_numpy_function(np.tanh),
    log1p=_wrap_numpy_function(np.log1p),
    pow=_wrap_numpy_function(np.power),
    atan2=_wrap_numpy_function(np.arctan2),
)
"""A NumPy replacement for libdevice, which Triton's interpreter lacks."""


@functools.cache
def _make_interpreted_function(function):
    """Returns a copy of the kernel `function` that runs in Triton's interpreter.

    `core` is added to its globals so that the interpreter also patches the functions that Triton's library calls.
    """
    names = {**function.__globals__, "libdevice": _LIBDEVICE, "core": tl.core}
    copy = types.FunctionType(function.__code__, names)
    copy.__annotations__ = function.__annotations__
    return InterpretedFunction(copy)


@functools.cache
def _rewrite_device_function(function):
    return InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _check_memory_bounds(extents):
    """Asserts within the context that each unmasked load and store is in one of the `(start, stop)` ranges `extents`.

    On a GPU, an access outside every argument would make the device unusable for the process.
    """
    starts, stops = np.array(extents, np.uint64).T

    def wrap_access(access, mask_index):
        def run(pointers, *rest):
            addresses = pointers.data[np.broadcast_to(rest[mask_index].data != 0, pointers.data.shape)][:, None]
            assert ((addresses >= starts) & (addresses < stops)).any(1).all(), "an access outside the kernel's arrays"
            return access(pointers, *rest)

        return run

    load, store = interpreter_builder.create_masked_load, interpreter_builder.create_masked_store
    wrapping = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    with mock.patch.multiple(
        interpreter_builder,
        options=wrapping,
        create_masked_load=wrap_access(load, 0),
        create_masked_store=wrap_access(store, 1),
    ):
        yield


def _widen_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _compute_dot(a, b, total, input_precision, _):
    """Returns `a @ b + total`, computed as on tensor cores.

    A BLAS may round a row differently depending on its index, which tensor cores do not. TF32 drops 13 bits of each
    operand.
    """
    a, b = (_widen_bfloat16(x.data) if x.dtype.scalar == tl.bfloat16 else x.data for x in (a, b))
    if a.dtype == np.float32 and input_precision.name == "TF32":
        a, b = ((x.view(np.int32) & -(2**13)).view(np.float32) for x in (a, b))
    summed = np.einsum("ik,kj->ij", a.astype(float), b.astype(float)) + total.data
    return TensorHandle(summed.astype(total.data.dtype), total.dtype.scalar)


def _cast_tensor(value, result_type):
    """Returns `value` cast to `result_type`. It rounds to bfloat16, where Triton's interpreter would truncate."""
    if result_type.scalar == tl.bfloat16:
        return TensorHandle(torch.tensor(value.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    if value.dtype.scalar == tl.bfloat16:
        return TensorHandle(_widen_bfloat16(value.data), tl.float32)
    return InterpreterBuilder.cast_impl(interpreter_builder, value, result_type)


def _convert_argument(entry, type_name):
    """Returns the address or number `entry` as an interpreter scalar of the Triton type `type_name`."""
    numpy_type = np.uint64 if type_name[0] == "*" else {"i32": np.int32, "i64": np.int64, "fp32": np.float32}[type_name]
    triton_type = tl.str_to_ty(type_name.replace("u1", "i8"), None)
    return tl.tensor(TensorHandle(np.array([entry], numpy_type), triton_type), triton_type)


class _HostTarget(target.GpuTarget):
    """The GPU target with CPU buffers, which are filled with a sentinel so that an unwritten element fails a test."""

    device = torch.device("cpu")

    def allocate_tensor(self, shape, size, dtype):
        return torch.full(shape, -12345).to(dtype)

    def allocate_arena(self, byte_counts):
        buffers = [torch.full((count,), 0xC7, dtype=torch.uint8) for count in byte_counts]
        return buffers, [x.data_ptr() for x in buffers]

    def make_seed_tensor(self, seed):
        return torch.tensor(seed)


class Interpreter(driver.Cuda):
    """A mock CUDA driver that runs each launch in Triton's interpreter, on CPU tensors."""

    def __init__(self):
        self.launch_counts = {}
        """The number of launches of each function."""
        self._byte_counts = {}

    def get_index(self):
        return -1

    def get_name(self):
        return "interpreter"

    def is_capturing(self):
        return False

    def get_total_memory(self, device_index):
        return 80 * 2**30

    def compile_functions(self, functions):
        pass

    def load_kernel(self, function):
        return driver.LoadedKernel(0, 0, 0)

    def measure_seconds(self, run):
        return 1.0

    def prepare_launches(self, launches, table_size):
        def run(*table):
            for function, grid, indices in launches:
                if table[grid]:
                    self.launch_counts[function] = self.launch_counts.get(function, 0) + 1
                    self.run_kernel(function, table[grid], [table[i] for i in indices])
            self._byte_counts.clear()

        return run

    def run_kernel(self, function, programs, entries):
        """Interprets `function` on a grid of `programs` with the arguments `entries`, checking alignment and bounds."""
        typed = list(zip(entries, function.types, strict=True))
        assert not any(x % ALIGNMENT for x, name in typed if name.startswith(("*fp", "*bf")))
        arrays = [(start, start + count) for start, count in self._byte_counts.items()]
        extents = [
            (x, max([x, *(stop for start, stop in arrays if start <= x)])) for x, name in typed if name[0] == "*"
        ]
        # Equivalent to TRITON_INTERPRET=1 for this launch only, so that the process can still compile kernels.
        with (
            mock.patch.object(
                JITFunction, "__call__", lambda f, *args, **kwargs: _rewrite_device_function(f.fn)(*args, **kwargs)
            ),
            mock.patch.multiple(interpreter_builder, create_dot=_compute_dot, cast_impl=_cast_tensor),
            _check_memory_bounds(extents),
            warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        ):
            _make_interpreted_function(function.jitted.fn)[programs,](
                *(_convert_argument(*x) for x in typed), *function.constants
            )

    @contextlib.contextmanager
    def patch_backend(self):
        """Makes the Triton back end use this driver and CPU buffers within the context.

        Launches take raw addresses, so `Tensor.data_ptr` is patched to record the size of each array.
        """

        def record_address(x):
            address = torch._C.TensorBase.data_ptr(x)
            self._byte_counts[address] = max(x.nbytes, self._byte_counts.get(address, 0))
            return address

        with (
            mock.patch.object(driver, "cuda", self),
            mock.patch.object(target, "GpuTarget", _HostTarget),
            mock.patch.object(task_batch, "_BUFFER_ALIGNMENT", 1),
            mock.patch.object(tuning, "_choices", {}),
            mock.patch.object(torch.Tensor, "data_ptr", record_address),
        ):
            yield self

    def compile_program(self, program):
        return executable.CudaExecutable(program)


class KernelResources(NamedTuple):
    registers: int
    spilled_bytes: int
    """Per thread."""
    shared_bytes: int
    ptx: str


def compile_for_sm90(function):
    """Compiles `function` for an H100, and returns its `KernelResources`."""
    kernel = compile_function(function, GPUTarget("cuda", 90, 32))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return KernelResources(registers, stack, kernel.metadata.shared, kernel.asm["ptx"])
