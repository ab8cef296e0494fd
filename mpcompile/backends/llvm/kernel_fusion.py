"""Fuses producer and consumer kernels on the same domain, such as a segment reduction and the matmul that reads it.

A fused group is one launch that runs its stages on one row tile at a time, so its intermediates stay in cache.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from mpcompile.backends.llvm import heuristics
from mpcompile.ir import Value
from mpcompile.ir.traversal import topological_sort
from mpcompile.scheduling.loop_ir import Kernel, get_row_operands
from mpcompile.scheduling.schedule import Step

MemoryAccess = tuple[Value, Value | None]
"""A materialised value and its access pattern: the kernel's domain, a loop's index, or None for arbitrary rows."""


@dataclass
class FusedKernelGroup(Kernel):
    """Kernels on one domain that run as the `stages` of one launch."""

    stages: Sequence[Kernel] = ()
    intermediates: list[Value] = field(default_factory=list)
    """The results of a stage that only later stages of this group read."""

    @property
    def results(self) -> list[Value]:
        return [x for stage in self.stages for x in stage.results if x not in self.intermediates]


def as_kernel_group(kernel: Kernel) -> FusedKernelGroup:
    """Returns `kernel` if it is a fused group, or else a group with `kernel` as its only stage."""
    return kernel if isinstance(kernel, FusedKernelGroup) else FusedKernelGroup(kernel.domain, (), (), stages=[kernel])


def _find_reads(kernel: Kernel) -> set[MemoryAccess]:
    reads: set[MemoryAccess] = set()
    for roots, accessor in [
        (kernel.row_roots, kernel.domain),
        *((loop.element_roots, loop.index) for loop in kernel.loops),
    ]:
        for x in topological_sort(roots, kernel.materialized, get_row_operands):
            if x in kernel.materialized:
                reads.add((x, accessor if x.domain else None))
            elif x.op == "gather" and x.args[1] is not accessor:
                reads.add((x.args[0], None))
    return reads


def _find_writes(kernel: Kernel) -> set[MemoryAccess]:
    levels = [(kernel.row_outputs, kernel.domain), *((loop.outputs, loop.index) for loop in kernel.loops)]
    return {(x, accessor) for outputs, accessor in levels for x in outputs if x.domain}


def _estimate_numel(values: Iterable[Value]) -> int:
    """Returns the estimated total element count of those of `values` that have a domain."""
    return sum(x.row_numel * x.row_domain.info.estimated_row_count for x in values if x.domain)


@dataclass(frozen=True, eq=False)
class _FusionNode:
    """One extern kernel, or one or more generated kernels that have been fused."""

    kernels: list[Kernel]
    step_indices: set[int]
    """The indices of its steps in the schedule."""
    reads: set[MemoryAccess]
    writes: set[MemoryAccess]
    results: set[Value]

    def merge_with(self, other: "_FusionNode") -> "_FusionNode":
        """Returns the node that runs this node's kernels and then those of `other`."""
        parts = self.step_indices | other.step_indices, self.reads | other.reads, self.writes | other.writes
        return _FusionNode(self.kernels + other.kernels, *parts, self.results | other.results)


class _KernelFuser:
    def __init__(self, steps: Sequence[Step], roots: Collection[Value]) -> None:
        self.steps = steps
        self.nodes = [
            _FusionNode([x], {i}, _find_reads(x), _find_writes(x), {*x.results})
            if isinstance(x, Kernel)
            else _FusionNode([], {i}, {(arg, None) for arg in x.args}, set(), set())
            for i, x in enumerate(steps)
        ]
        self.readers = {x: {len(steps)} if x in roots else set() for node in self.nodes for x in node.results}
        """The indices of the steps that read each kernel result. A root is read after the last step."""
        for i, node in enumerate(self.nodes):
            for x, _ in node.reads:
                self.readers.get(x, set()).add(i)

    def _list_intermediates(self, node: _FusionNode) -> list[Value]:
        """Returns the row outputs of `node` that only its own steps read."""
        stored = [x for kernel in node.kernels for x in kernel.row_outputs if x.domain]
        return [x for x in stored if self.readers[x] and self.readers[x] <= node.step_indices]

    def _is_fusion_legal(self, first: _FusionNode, second: _FusionNode, between: Iterable[_FusionNode]) -> bool:
        """Returns whether `first` can move past `between` and run tile by tile with its consumer `second`.

        Integer results prevent fusion, since a CSR structure may be built from them before their reader starts.
        """
        dependencies = {read for read in second.reads if read[0] in first.results}
        return (
            bool(dependencies and second.kernels)
            and first.kernels[0].domain is second.kernels[0].domain
            and dependencies <= first.writes
            and all(x.dtype != "int" for x in first.results)
            and not any(x in first.results for node in between for x, _ in node.reads)
        )

    def _is_fusion_profitable(self, first: _FusionNode, second: _FusionNode) -> bool:
        """Returns whether fusing `first` into `second` stays within `MAX_FUSED_KERNELS` and saves memory.

        The arrays that `first` is the last to read become live together with the results of `second`. The eliminated
        intermediates must be at least as large as that overlap.
        """
        read = {x for x, _ in first.reads if x in self.readers and x not in first.results}
        extended = [x for x in read if max(self.readers[x]) < min(second.step_indices)]
        eliminated = [x for x in self._list_intermediates(first.merge_with(second)) if x in first.results]
        is_within_limit = len(first.kernels) + len(second.kernels) <= heuristics.MAX_FUSED_KERNELS
        return is_within_limit and min(_estimate_numel(extended), _estimate_numel(second.results)) <= _estimate_numel(
            eliminated
        )

    def _make_step(self, node: _FusionNode) -> Step:
        if not node.kernels:
            return self.steps[min(node.step_indices)]
        return FusedKernelGroup(
            node.kernels[0].domain, (), (), stages=node.kernels, intermediates=self._list_intermediates(node)
        )

    def fuse_steps(self) -> list[Step]:
        """Returns the schedule with each kernel greedily fused with its recent producers."""
        fused: list[_FusionNode] = []
        for node in self.nodes:
            for i in reversed(range(len(fused))[-heuristics.MAX_FUSION_DISTANCE :]):
                if self._is_fusion_legal(fused[i], node, fused[i + 1 :]) and self._is_fusion_profitable(fused[i], node):
                    node = fused.pop(i).merge_with(node)
            fused.append(node)
        return [self._make_step(node) for node in fused]


def fuse_kernels(steps: Sequence[Step], roots: Sequence[Value]) -> list[Step]:
    """Returns `steps` with producer and consumer kernels fused into groups. `roots` stay materialised."""
    return _KernelFuser(steps, set(roots)).fuse_steps()
