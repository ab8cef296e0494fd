"""Compiles LLVM modules for the host CPU, caches their object code on disk, and loads it."""

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable

import llvmlite
import llvmlite.binding as llvm
import torch

from mpcompile.backends.llvm.ir_builder import CpuFeatures
from mpcompile.backends.llvm.threads import ENTRY, PARALLEL_FOR
from mpcompile.utils.cache import read_verified_cache_file, write_verified_cache_file

_lock = threading.Lock()
# Otherwise a process that is forked while another thread holds the lock would deadlock.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_engines: dict[str, llvm.ExecutionEngine] = {}
_PASSES, _OPT_LEVEL = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate"), 2
"""The generated code is already vectorised and unrolled, so only clean-up passes run."""


@functools.cache
def parse_cpu_features(features: str) -> CpuFeatures:
    """Returns the `CpuFeatures` for an LLVM feature string, such as `+avx2,-avx512f`."""
    enabled = set(features.split(","))
    if "+avx512f" in enabled:
        return CpuFeatures(64, 32, avx512=True)
    return CpuFeatures(32, 16) if "+avx" in enabled else CpuFeatures(16, 16 if "+sse2" in enabled else 32)


@functools.cache
def _initialize_host() -> tuple[str, str, str]:
    """Initialises LLVM's native target, and returns the host's triple, CPU name and feature string."""
    llvm.check_jit_execution()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    parallel_for = getattr(ctypes.CDLL(torch._C.__file__), PARALLEL_FOR)
    llvm.add_symbol(PARALLEL_FOR, ctypes.cast(parallel_for, ctypes.c_void_p).value)
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def get_host_features() -> CpuFeatures:
    return parse_cpu_features(_initialize_host()[2])


def _create_target_machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=_OPT_LEVEL, jit=True)


def compile_object_code(text: str, triple: str, cpu: str, features: str) -> bytes:
    target, module = _create_target_machine(triple, cpu, features), llvm.parse_assembly(text)
    module.triple, module.data_layout = triple, str(target.target_data)
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=_OPT_LEVEL)))
    module.verify()
    return bytes(target.emit_object(module))


def _get_object_code(text: str, key: str) -> bytes:
    """Returns the object code that is cached on disk under `key`, or compiles `text` and caches the result."""
    if not (code := read_verified_cache_file(key)):
        code = compile_object_code(text, *_initialize_host())
        write_verified_cache_file(key, code)
    return code


def load_module(text: str) -> Callable[[bytes], int]:
    """Returns the entry point of the LLVM module `text`. Equal modules are loaded once.

    The entry point takes its sizes and addresses packed as int64, which costs a third of converting each with ctypes.
    """
    with _lock:
        key_fields = llvmlite.__version__, llvm.llvm_version_info, _PASSES, _OPT_LEVEL, _initialize_host()
        key = hashlib.sha256(f"{key_fields}{text}".encode()).hexdigest()
        if key not in _engines:
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine(*_initialize_host()))
            engine.add_object_file(llvm.ObjectFileRef.from_data(_get_object_code(text, key)))
            engine.finalize_object()
            _engines[key] = engine
        address = _engines[key].get_function_address(ENTRY)
    return ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)(address)
