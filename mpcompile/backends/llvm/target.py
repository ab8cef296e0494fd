"""Implements the `Target` interface for the CPU."""

import struct
from collections.abc import Callable, Container, Sequence

import torch

from mpcompile.backends.fused import PlanVariant, compile_for_target
from mpcompile.backends.llvm import (
    buffer_pool,
    extern_kernels,
    heuristics,
    kernel_codegen,
    kernel_fusion,
    runtime_kernels,
)
from mpcompile.backends.llvm.gemm import sparse_input_rewrite
from mpcompile.ir import Program, Value
from mpcompile.runtime.structure import Executable, GraphStructure
from mpcompile.scheduling.loop_ir import Kernel
from mpcompile.scheduling.schedule import Step


class _CpuTarget:
    device = torch.device("cpu")
    preamble: Sequence[str] = ("threads = torch.get_num_threads()",)
    has_nan: Callable[[torch.Tensor], bool] | None = staticmethod(runtime_kernels.has_nan)
    legalize_values = staticmethod(sparse_input_rewrite.legalize_values)
    allocate_tensor = staticmethod(buffer_pool.allocate_tensor)
    build_csr = staticmethod(runtime_kernels.build_csr)
    pack = staticmethod(struct.pack)

    def __init__(self, max_parameter_numel: int) -> None:
        self.has_large_weights = max_parameter_numel > heuristics.MAX_TINY_GRAPH_WEIGHTS
        self.functions: list[Callable[..., torch.Tensor]] = []

    def _register_function(self, function: Callable[..., torch.Tensor]) -> str:
        """Returns an expression that evaluates to `function` in the generated wrapper."""
        self.functions.append(function)
        return f"target.functions[{len(self.functions) - 1}]"

    def emit_extern_call(self, x: Value, get_name: Callable[[Value], str]) -> str | None:
        return extern_kernels.emit_extern_call(self, x, get_name, self._register_function)

    def emit_contiguous(self, x: Value, name: str) -> str:
        return f"{name}.contiguous()"

    def emit_operand(self, x: Value, name: str, user: Value) -> str:
        return name

    def pack_saved(self, saved: Sequence[Value], dtype: torch.dtype) -> Sequence[Value]:
        return saved

    def fuse_steps(
        self,
        steps: Sequence[Step],
        roots: Sequence[Value],
        arguments: Sequence[Value],
        structure_invariant: Container[Value],
        dtype: torch.dtype,
    ) -> Sequence[Step]:
        return kernel_fusion.fuse_kernels(steps, roots)

    def load_kernel(self, kernel: Kernel, dtype: torch.dtype) -> tuple[Callable[..., int], list[Value]]:
        return kernel_codegen.load_kernel(kernel, runtime_kernels.LLVM_FLOAT_TYPES[dtype])

    def emit_launch(self, entry: str, arguments: Sequence[tuple[Value, str]], results: Sequence[str]) -> list[str]:
        call_arguments = ", ".join(name + ".data_ptr()" * (x.dtype != "domain") for x, name in arguments)
        call = f"{entry}(target.pack('{len(arguments) + 1}q', threads, {call_arguments}))"
        return [f"if {call}:", "    raise MemoryError('no memory for a kernel')"]

    def make_seed_tensor(self, seed: int) -> torch.Tensor:
        return torch.tensor(seed, device="cpu")

    def select_variant(self, structure: GraphStructure, pair_count: int) -> PlanVariant:
        small = heuristics.SMALL_GRAPH.contains_graph(structure, pair_count)
        if small and self.has_large_weights and heuristics.TINY_GRAPH.contains_graph(structure):
            return PlanVariant(True, False, heuristics.MAX_TINY_GRAPH_WEIGHTS)
        return PlanVariant(small, not small)


def compile_program(program: Program) -> Executable:
    """Returns the executable that runs `program` on CPU kernels. Its mode and defaults must be specialised."""
    return compile_for_target(program, _CpuTarget(max([0, *(p.value.row_numel for p in program.parameters)])))
