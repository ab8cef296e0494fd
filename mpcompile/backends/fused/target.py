"""Defines the interface that a device implements in order to run programs on generated kernels."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from mpcompile.ir import Value
from mpcompile.runtime.structure import GraphStructure
from mpcompile.scheduling.legalize import MAX_CACHED_WEIGHT_NUMEL
from mpcompile.scheduling.schedule import Step


class PlanVariant(NamedTuple):
    """The options that specialise a program's execution plan for the size of a graph."""

    is_small_graph: bool
    """Whether launch overhead costs more than memory traffic."""
    fused_attention: bool
    """Whether dot-product attention over `pairs` is one step, which does not materialise the pairs."""
    max_fused_weights: int = MAX_CACHED_WEIGHT_NUMEL
    """A matmul whose weights have more elements than this is a separate step."""


class Launchable(Protocol):
    """One or more kernels that the host launches with a single call."""

    @property
    def results(self) -> Sequence[Value]: ...


class Target(Protocol):
    """The device-specific part of compilation: legalization, kernel code generation, allocation and launches."""

    device: torch.device
    preamble: Sequence[str]
    """The lines that each generated wrapper function starts with."""
    has_nan: Callable[[torch.Tensor], bool] | None
    """Tests a tensor for NaN. If that would synchronise the host, it is None and gradients are always NaN-safe."""

    def legalize_values(self, values: Sequence[Value]) -> Sequence[Value]:
        """Returns `values` with extern kernels in place of the ops that generated kernels should not run.

        `values` have passed the scheduler's legalization. The result for a value depends on that value alone.
        """

    def emit_extern_call(self, x: Value, get_name: Callable[[Value], str]) -> str | None:
        """Returns this target's Python expression for the extern kernel `x`, or None to use the eager operator.

        `get_name` returns the expression of an operand. The expression may read the variable `target`.
        """

    def emit_contiguous(self, x: Value, name: str) -> str:
        """Returns an expression for the tensor `name`, which holds `x`, in the memory layout that kernels require."""

    def emit_operand(self, x: Value, name: str, user: Value) -> str:
        """Returns the expression of the tensor `name`, which holds `x`, as an operand of the extern kernel `user`."""

    def pack_saved(self, saved: Sequence[Value], dtype: torch.dtype) -> Sequence[Value]:
        """Returns the values that a forward pass stores for `saved`. Several may be packed into one buffer."""

    def fuse_steps(
        self,
        steps: Sequence[Step],
        roots: Sequence[Value],
        arguments: Sequence[Value],
        structure_invariant: Container[Value],
        dtype: torch.dtype,
    ) -> Sequence[Value | Launchable]:
        """Returns `steps` merged into fewer launches that compute `roots`.

        The `arguments` and the `structure_invariant` values are available at the start.
        """

    def load_kernel(self, kernel: Any, dtype: torch.dtype) -> tuple[Callable[..., Any], list[Value]]:
        """Returns the entry point of `kernel`, and the domains and arrays that it takes.

        `kernel` is a `Launchable` from `fuse_steps`. The wrapper allocates the results that are among those arrays.
        """

    def emit_launch(self, entry: str, arguments: Sequence[tuple[Value, str]], results: Sequence[str]) -> list[str]:
        """Returns the lines that call `entry` on `arguments` (sizes and contiguous tensors) and define `results`."""

    def allocate_tensor(self, shape: tuple[int, ...], size: int, dtype: torch.dtype) -> torch.Tensor:
        """Returns an uninitialised tensor for a kernel's result. `size` is the product of `shape`."""

    def build_csr(self, index: torch.Tensor, num_segments: int) -> torch.Tensor:
        """Returns the CSR row pointers of `index`, followed by its stable sorting permutation, in one tensor.

        `index` is contiguous, and its entries are below `num_segments` by construction.
        """

    def make_seed_tensor(self, seed: int) -> torch.Tensor:
        """Returns the RNG seed of one call, `seed`, as a scalar tensor on the device."""

    def select_variant(self, structure: GraphStructure, pair_count: int) -> PlanVariant:
        """Returns the plan variant for `structure`. `pair_count` is the size of the program's largest `pairs` set."""
