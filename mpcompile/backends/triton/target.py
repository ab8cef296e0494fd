"""Implements the `Target` interface for an NVIDIA GPU."""

import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from mpcompile.backends.common.op_emitters import emit_op
from mpcompile.backends.fused import PlanVariant
from mpcompile.backends.triton import extern_kernels, heuristics, load_balancing, uniform_values
from mpcompile.backends.triton.cuda_graphs import IndexChecker
from mpcompile.backends.triton.function import ALIGNMENT
from mpcompile.backends.triton.legalize import ProductOptions, legalize
from mpcompile.backends.triton.partition import RenderOptions, partition_steps
from mpcompile.backends.triton.precision import ALIASING_OPS, get_storage_type, is_half
from mpcompile.backends.triton.task_batch import view_member
from mpcompile.backends.triton.task_segment import TaskSegment
from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir.traversal import PredicateSet, topological_sort
from mpcompile.runtime.structure import GraphStructure
from mpcompile.scheduling.buffer_packing import pack_values
from mpcompile.scheduling.dependency_levels import is_fusable
from mpcompile.scheduling.loop_ir import SEGMENT_REDUCTION_OPS
from mpcompile.scheduling.schedule import Step

_MAX_WEIGHT_ELEMENTS = 2**30
"""Offsets into a matmul's weights have 32 bits."""
_LOADED_VALUES = PredicateSet(lambda x: not uniform_values.is_inline(x))


class GpuTarget:
    device = torch.device("cuda")
    """The device that is current when a program runs."""
    preamble: Sequence[str] = ()
    has_nan: Callable[[Tensor], bool] | None = None
    reduce_in_order = staticmethod(extern_kernels.reduce_in_order)
    invert_permutation = staticmethod(extern_kernels.invert_permutation)
    view_member = staticmethod(view_member)
    build_csr = staticmethod(load_balancing.build_csr)
    assign_rows = staticmethod(load_balancing.assign_rows)

    def __init__(self, products: ProductOptions) -> None:
        self.products = products
        self.requires_bitwise_recompute: set[Value] = set()
        """The values that feed a `max` or `min`, whose gradient finds the argmax by recomputing them."""
        self.index_checker = IndexChecker()
        self.functions: list[Callable[..., Tensor]] = []
        """The functions that compute values without a domain. The first argument of each is the float type."""

    def legalize_values(self, values: Sequence[Value]) -> Sequence[Value]:
        legalized = legalize(values, self.products)
        operands = [x.args[0] for x in topological_sort(legalized) if x.attrs.get("kind") in ("max", "min")]
        self.requires_bitwise_recompute.update(
            topological_sort(operands, PredicateSet(lambda x: x.op in (*SEGMENT_REDUCTION_OPS, "gemm")))
        )
        return legalized

    def _emit_function_call(self, function: Callable[..., Tensor], *arguments: str) -> str:
        """Registers `function`, and returns an expression that calls it on the float type and `arguments`."""
        self.functions.append(function)
        return f"target.functions[{len(self.functions) - 1}]({', '.join(['dtype', *arguments])})"

    def _emit_constant(self, x: Value) -> str:
        """Returns the expression of the constant `x`.

        The upload is cached for each dtype and device, since a copy to the device synchronises the host.
        """

        @functools.cache
        def upload_constant(dtype: torch.dtype, device: torch.device) -> Tensor:
            return torch.tensor(b.get_const_array(x), dtype=get_storage_type(x, dtype), device=device)

        return self._emit_function_call(lambda dtype: upload_constant(dtype, torch.empty(0, device=self.device).device))

    def _emit_uniform(self, x: Value, backward_slice: Sequence[Value], get_name: Callable[[Value], str]) -> str:
        """Returns an expression that computes `x`, a value without a domain, and its `backward_slice` in one launch.

        The kernel is rendered at its first call.
        """
        sources = [y for y in backward_slice if y in _LOADED_VALUES]

        @functools.cache
        def build_segment(dtype: torch.dtype) -> TaskSegment:
            return TaskSegment([uniform_values.build_uniform_task([x], 8 * dtype.itemsize)], [x], {}, dtype, self)

        def run_segment(dtype: torch.dtype, *arguments: Any) -> Tensor:
            segment = build_segment(dtype)
            return segment(*[arguments[sources.index(y)] for y in segment.inputs])[0]

        return self._emit_function_call(
            run_segment,
            *(get_name(y) if y.dtype == "domain" else self.emit_contiguous(y, get_name(y)) for y in sources),
        )

    def emit_extern_call(self, x: Value, get_name: Callable[[Value], str]) -> str | None:
        if x.op == "lanes":
            return f"target.assign_rows({', '.join(map(get_name, x.args))})"
        if x.op == "invert_permutation":
            return f"target.invert_permutation({get_name(x.args[0])})"
        if x.op == "checked":
            return f"target.index_checker.{emit_op(x, get_name)}"
        if x.op == "const":
            return self._emit_constant(x)
        if x.op == "size":
            return f"torch.full((), {get_name(x.args[0])}, device=device)"
        backward_slice = topological_sort([x], _LOADED_VALUES) if x.row_numel else []
        arithmetic_count = sum(
            y not in _LOADED_VALUES and y.op not in (*uniform_values.VIEW_OPS, "const") for y in backward_slice
        )
        if arithmetic_count > 1 and not any(is_half(y) for y in backward_slice if y in _LOADED_VALUES):
            return self._emit_uniform(x, backward_slice, get_name)
        return extern_kernels.emit_extern_call(x, get_name) if x.op == "by_torch" else None

    def emit_operand(self, x: Value, name: str, user: Value) -> str:
        return f"{name}.float()" if is_half(x) and user.op not in ALIASING_OPS else name

    def emit_contiguous(self, x: Value, name: str) -> str:
        if x.dtype != "float":
            return f"{name}.contiguous()"
        is_usable = f"{name}.is_contiguous() and not {name}.data_ptr() % {ALIGNMENT}"
        return f"({name} if {is_usable} else {name}.clone(memory_format=torch.contiguous_format))"

    def pack_saved(self, saved: Sequence[Value], dtype: torch.dtype) -> Sequence[Value]:
        """Returns `saved` with those kernel results packed into shared buffers that stay aligned without padding."""

        def get_row_bytes(x: Value) -> int:
            if x.dtype != "float" or not (is_fusable(x) or x.op == "gemm"):
                return 0
            row_bytes = x.row_numel * get_storage_type(x, dtype).itemsize
            return 0 if row_bytes % ALIGNMENT else row_bytes

        return pack_values(saved, get_row_bytes)

    def fuse_steps(
        self,
        steps: Sequence[Step],
        roots: Sequence[Value],
        arguments: Sequence[Value],
        structure_invariant: Container[Value],
        dtype: torch.dtype,
    ) -> Sequence[Value | TaskSegment]:
        options = RenderOptions(dtype, self.products.precision, self.requires_bitwise_recompute)
        return partition_steps(steps, roots, arguments, structure_invariant, options, self)

    def load_kernel(self, kernel: TaskSegment, dtype: torch.dtype) -> tuple[TaskSegment, list[Value]]:
        return kernel, kernel.inputs

    def emit_launch(self, entry: str, arguments: Sequence[tuple[Value, str]], results: Sequence[str]) -> list[str]:
        return [f"[{', '.join(results)}] = {entry}({', '.join(name for _, name in arguments)})"]

    def allocate_tensor(self, shape: tuple[int, ...], size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def allocate_arena(self, byte_counts: Sequence[int]) -> tuple[Tensor, Sequence[int]]:
        """Returns a tensor that owns one buffer for each of `byte_counts`, and the buffers' addresses.

        The size is rounded up to 4 significant bits, so that graphs of similar sizes reuse a cached block.
        """
        total = sum(byte_counts)
        unit = 1 << max(total.bit_length() - 4, 0)
        arena = torch.empty(total + unit - 1 & -unit, dtype=torch.uint8, device=self.device)
        return arena, list(itertools.accumulate(byte_counts[:-1], initial=arena.data_ptr()))

    def make_seed_tensor(self, seed: int) -> Tensor:
        """Returns `seed` on the device, or during a CUDA graph capture a seed from the device's generator.

        A replay would repeat a number from the host, but advances the device's generator.
        """
        if torch.cuda.is_current_stream_capturing():
            return torch.randint(2**31, (), device=self.device)
        return torch.full((), seed, device=self.device)

    def select_variant(self, structure: GraphStructure, pair_count: int) -> PlanVariant:
        by_node_count = heuristics.MAX_LISTED_PAIRS_PER_NODE * sum(structure.num_nodes.values())
        max_pairs = min(heuristics.MAX_LISTED_PAIRS, max(heuristics.SMALL_GRAPH.pairs, by_node_count))
        is_small = heuristics.SMALL_GRAPH.contains_graph(structure, pair_count)
        return PlanVariant(is_small, pair_count > max_pairs, _MAX_WEIGHT_ELEMENTS)
