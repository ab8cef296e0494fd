"""Selects the back end for a device type, and caches compiled programs."""

from functools import lru_cache
from importlib import import_module

from mpcompile.ir import Program
from mpcompile.runtime.program_runner import ProgramRunner

BACKENDS = {"auto": {"cpu": "llvm", "cuda": "triton"}, "torch": {}}
"""Maps a `backend` option and a device type to a package under `backends`. Other device types use `torch`."""


def validate_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"`backend` must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")


def get_backend_package(backend: str, device_type: str) -> str:
    return BACKENDS[backend].get(device_type, "torch")


@lru_cache(maxsize=256)
def get_program_runner(program: Program, backend: str, device_type: str) -> ProgramRunner:
    """Compiles `program` with `backend` for `device_type`, and returns its runner.

    Equal modules have equal programs, so they share one cached runner.
    """
    package = import_module(f"mpcompile.backends.{get_backend_package(backend, device_type)}")
    return ProgramRunner(program, package.compile_program(program), device_type)
