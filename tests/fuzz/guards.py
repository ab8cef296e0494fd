"""Surrounds each array of a CPU kernel with guard pages, so that an access one byte out of bounds ends the process.

Each kernel runs twice on copies of its arrays: once with each copy starting right after a guard page, and once with
each ending right before one. Its `malloc` allocations are positioned in the same way.
"""

import ctypes
import mmap
from array import array

import llvmlite.binding as llvm
import torch

from mpcompile.backends.llvm import jit
from mpcompile.runtime.storage import get_required_storage_bytes

PAGE_SIZE = mmap.PAGESIZE
_MIN_ADDRESS = 1 << 24
"""A kernel argument of at least this value is an address, since no size in a fuzzed call is as large."""
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class GuardedBuffer:
    """`size` bytes between two inaccessible pages, adjacent to the second if `at_end` and otherwise to the first."""

    def __init__(self, size, at_end):
        usable_size = -(-size // PAGE_SIZE) * PAGE_SIZE
        self.pages = mmap.mmap(-1, usable_size + 2 * PAGE_SIZE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        for guard_address in (start, start + PAGE_SIZE + usable_size):
            assert _mprotect(guard_address, PAGE_SIZE, 0) == 0
        self.address = start + PAGE_SIZE + (usable_size - size) * at_end


class GuardedKernelRunner:
    """Runs kernels on guarded copies of their arrays, and provides them with a guarded `malloc` and `free`."""

    def __init__(self):
        self.sizes, self.recent_sizes = {}, {}
        """The byte count at each address that `data_ptr` has returned: in total, and since the last kernel call."""
        self.allocations, self.at_end = {}, False
        self.malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(self._malloc)
        self.free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._free)

    def _malloc(self, size):
        block = GuardedBuffer(size, self.at_end)
        self.allocations[block.address] = block
        return block.address

    def _free(self, address):
        del self.allocations[address]

    def record_tensor(self, x, address):
        """Records the byte count of the tensor `x` at `address`, and returns `address`.

        A tensor and a slice of it may share an address, so the larger count applies.
        """
        if x.is_cpu:
            storage_bytes = x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize
            self.recent_sizes[address] = max(
                self.recent_sizes.get(address, 0),
                min(get_required_storage_bytes(x) - x.storage_offset() * x.itemsize if x.numel() else 0, storage_bytes),
            )
        return address

    def run_kernel(self, kernel, packed):
        """Runs `kernel` twice on guarded copies of the arrays in `packed`, copies them back and returns its result."""
        arguments = array("q", packed)
        self.sizes.update(self.recent_sizes)
        self.recent_sizes.clear()
        sizes = {address: self.sizes[address] for address in arguments if address >= _MIN_ADDRESS}
        before = {address: ctypes.string_at(address, size) for address, size in sizes.items()}
        for at_end in (False, True):
            self.at_end, copies = at_end, {address: GuardedBuffer(size, at_end) for address, size in sizes.items()}
            for address, copy in copies.items():
                ctypes.memmove(copy.address, before[address], sizes[address])
            result = kernel(array("q", [copies[x].address if x in copies else x for x in arguments]).tobytes())
        for address, copy in copies.items():
            if (after := ctypes.string_at(copy.address, sizes[address])) != before[address]:
                ctypes.memmove(address, after, sizes[address])
        return result


def install_guard_pages():
    """Makes all CPU kernels of this process run with guard pages. No kernel may have been loaded yet."""
    guards, load, data_ptr = GuardedKernelRunner(), jit.load_module, torch.Tensor.data_ptr
    for name in ("malloc", "free"):
        llvm.add_symbol(name, ctypes.cast(getattr(guards, name), ctypes.c_void_p).value)

    def guarded_load(*args, **kwargs):
        kernel = load(*args, **kwargs)
        return lambda packed: guards.run_kernel(kernel, packed)

    jit.load_module = guarded_load
    torch.Tensor.data_ptr = lambda x: guards.record_tensor(x, data_ptr(x))
