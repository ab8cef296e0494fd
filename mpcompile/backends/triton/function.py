"""Describes a Triton function with its compile-time options, and compiles it."""

import functools
import hashlib
import linecache
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from mpcompile.backends.triton import device_functions

NAME = "kernel"
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
"""Without FMA contraction, a value is rounded identically in every kernel that computes it."""
MAX_REGISTERS = 255
ALIGNMENT = 16
"""Every array of floats starts at a multiple of this many bytes."""


@functools.cache
def jit_source(text: str) -> Any:
    """Returns the `JITFunction` of `text`. Triton reads source through `inspect`, which finds it in the line cache."""
    file = f"<mpcompile kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    namespace = {"__name__": __name__, "tl": tl, "libdevice": libdevice, "device": device_functions}
    exec(compile(text, file, "exec", dont_inherit=True), namespace)
    return triton.jit(namespace[NAME])


@dataclass(frozen=True)
class Function:
    """A Triton kernel with its signature and compile-time options."""

    source: Any
    """Generated text, or a `JITFunction`."""
    types: tuple[str, ...]
    """Triton's type of each run-time parameter."""
    warps: int
    constants: tuple[Any, ...] = ()
    """The values of the `tl.constexpr` parameters, which come last."""
    stages: int = 1
    """The depth of the software pipeline in loops that feed `tl.dot`."""
    max_registers: int = MAX_REGISTERS
    """Fewer registers for each thread let more programs run at once."""

    @property
    def jitted(self) -> Any:
        return jit_source(self.source) if isinstance(self.source, str) else self.source

    def describe(self) -> str:
        """Returns a text that identifies this function among all functions of one release."""
        text = self.source if isinstance(self.source, str) else self.source.src
        return f"{text}{self.types, self.warps, self.constants, self.stages, self.max_registers}"


@functools.cache
def compile_function(function: Function, target: Any) -> Any:
    """Returns Triton's `CompiledKernel` for the `GPUTarget` `target`. Triton caches it on disk."""
    names, count = function.jitted.arg_names, len(function.types)
    signature = dict(zip(names, [*function.types, *["constexpr"] * len(function.constants)], strict=True))
    constants = dict(zip(names[count:], function.constants, strict=True))
    aligned = {(i,): [["tt.divisibility", ALIGNMENT]] for i, x in enumerate(function.types) if x[:3] in ("*fp", "*bf")}
    # Without `maxnreg`, the assembler may fall back to very few registers under high register pressure.
    registers = min(function.max_registers, 2048 // function.warps)
    limits = {"num_warps": function.warps, "num_stages": function.stages, "maxnreg": registers}
    try:
        return triton.compile(ASTSource(function.jitted, signature, constants, aligned), target, _OPTIONS | limits)
    except (RuntimeError, triton.TritonError) as error:
        advice = 'use Triton 3.7, or load the spec with backend="torch"'
        raise RuntimeError(f"Triton {triton.__version__} could not compile a kernel; {advice}") from error
