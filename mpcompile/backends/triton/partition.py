"""Partitions a schedule into as few task segments as its extern kernels allow."""

import functools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from mpcompile.backends.triton import heuristics
from mpcompile.backends.triton.epilogues import FusedGemm, fuse_epilogues
from mpcompile.backends.triton.gemm import build_gemm_task
from mpcompile.backends.triton.kernel_codegen import build_kernel_task
from mpcompile.backends.triton.precision import ALIASING_OPS, Precision
from mpcompile.backends.triton.source_builder import Source
from mpcompile.backends.triton.task import Task
from mpcompile.backends.triton.task_batch import Allocator
from mpcompile.backends.triton.task_segment import TaskSegment
from mpcompile.backends.triton.uniform_values import build_uniform_task, is_inline
from mpcompile.backends.triton.weight_gradients import build_weight_gradient_task
from mpcompile.ir import Value
from mpcompile.ir.traversal import PredicateSet, topological_sort
from mpcompile.scheduling.buffer_packing import map_members, unpack_values
from mpcompile.scheduling.loop_ir import Kernel
from mpcompile.scheduling.schedule import Step


@dataclass(frozen=True)
class RenderOptions:
    dtype: torch.dtype
    precision: Precision
    requires_bitwise_recompute: Container[Value]
    """The values that must be bitwise equal in every kernel that computes them."""

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize


def _list_results(step: Step | FusedGemm) -> Sequence[Value]:
    """Returns the values that the generated kernels of `step` store."""
    if isinstance(step, Value):
        return [step] if step.op == "total_gemm" else []
    return step.results if isinstance(step, Kernel) else step.epilogue.row_outputs


def _list_operands(x: Value) -> list[Value]:
    """Returns the operands and the domain that the host needs in order to compute `x`."""
    return [*x.args, *filter(None, [x.domain])]


class _Partitioner:
    """Collects tasks into segments.

    Extern kernels and values without a domain are computed on demand, before the open segment unless they read it.
    """

    def __init__(
        self,
        available: Container[Value],
        produced: Container[Value],
        absorbed: Container[Value],
        options: RenderOptions,
    ) -> None:
        self.options, self.absorbed = options, absorbed
        self.materialized = PredicateSet(lambda x: x in produced or (x in available and not self._is_foldable(x)))
        """The values that need no extern kernel."""
        self.closed: list[Value | list[Task]] = []
        self.done: set[Value] = set()
        self._open_segment()

    @staticmethod
    def _is_foldable(x: Value) -> bool:
        """Returns whether `x` is cheaper to compute with the other inline values than to cache on the graph."""
        return is_inline(x) and bool(x.args)

    def _open_segment(self) -> None:
        self.open: list[Task | list[Value]] = [[]]
        """Tasks, and lists of inline values that share a launch. The first list reads nothing of this segment."""
        self.open_results: set[Value] = set()

    def close_segment(self) -> None:
        """Appends the open segment, with its inline values converted to tasks, to `closed`, and opens a new one."""
        tasks = []
        for item in self.open:
            if isinstance(item, Task):
                tasks.append(item)
                continue
            for i in range(0, len(item), heuristics.MAX_UNIFORM_RESULTS):
                tasks.append(
                    self.resolve_inputs(
                        build_uniform_task(item[i:][: heuristics.MAX_UNIFORM_RESULTS], self.options.bits)
                    )
                )
        if tasks:
            self.closed.append(tasks)
        self._open_segment()

    def get_base(self, x: Value) -> Value:
        """Returns the value whose memory `x` aliases, which is `x` itself if it is no alias."""
        while x not in self.materialized and x.op in ALIASING_OPS:
            x = x.args[0]
        return x

    def resolve_inputs(self, task: Task) -> Task:
        """Returns `task` with each alias among its inputs replaced by its base, and with its results' domains."""
        inputs = [*map(self.get_base, task.inputs), *(x.row_domain for x in task.results if x.domain)]
        return replace(task, inputs=list(dict.fromkeys(inputs)))

    def list_dependencies(self, values: Iterable[Value]) -> list[Value]:
        """Returns `values` and their transitive operands, as far as the materialised values."""
        return topological_sort(values, self.materialized, _list_operands)

    def list_sources(self, x: Value) -> list[Value]:
        """Returns the arrays that `x` is computed from, through aliases and inline values."""
        is_source = PredicateSet(
            lambda y: y is not x and (y in self.materialized or not (is_inline(y) or y.op in ALIASING_OPS))
        )
        return [y for y in topological_sort([x], is_source, _list_operands) if y in is_source]

    def materialize_values(self, values: Iterable[Value]) -> None:
        """Adds the steps that materialise `values`, none of which may be an alias."""
        is_ready = PredicateSet(lambda x: x in self.materialized or x in self.done)
        for x in topological_sort(values, is_ready, self.list_sources):
            if x in is_ready:
                continue
            self.done.add(x)
            reads_open_segment = not self.open_results.isdisjoint(self.list_sources(x))
            if not is_inline(x) or not x.args:
                if reads_open_segment:
                    self.close_segment()
                self.closed.append(x)
                continue
            if reads_open_segment and isinstance(self.open[-1], Task):
                self.open.append([])
            group = self.open[-1 if reads_open_segment else 0]
            assert isinstance(group, list)
            group.append(x)
            self.open_results.add(x)

    def add_task(self, task: Task) -> None:
        self.materialize_values(task.inputs)
        self.open.append(task)
        self.open_results.update(task.results)

    def build_task(self, step: Step | FusedGemm, live: Container[Value]) -> Task:
        """Returns the task that runs `step`. A GEMM's epilogue stores only the outputs that are in `live`."""
        options = self.options
        if isinstance(step, Value):
            return build_weight_gradient_task(step, options.bits)
        create_source = functools.partial(Source, options.bits, options.requires_bitwise_recompute, self.absorbed)
        if isinstance(step, Kernel):
            return build_kernel_task(step, create_source, options.precision)
        epilogue = replace(step.epilogue, row_outputs=[x for x in step.epilogue.row_outputs if x in live])
        return build_gemm_task(step.products, epilogue, step.is_separable, create_source)


def partition_steps(
    steps: Sequence[Step],
    roots: Sequence[Value],
    arguments: Sequence[Value],
    structure_invariant: Container[Value],
    options: RenderOptions,
    allocator: Allocator,
) -> list[Value | TaskSegment]:
    """Returns the task segments and extern kernels that compute `roots`. The wrapper creates aliases on demand."""
    packs, roots, available = map_members([*roots, *arguments]), unpack_values(roots), set(unpack_values(arguments))
    fused, absorbed = fuse_epilogues(steps, roots)
    produced = {x for step in fused for x in _list_results(step)}
    partitioner = _Partitioner(
        PredicateSet(lambda x: x in available or x in structure_invariant), produced, absorbed, options
    )
    live, tasks = set(partitioner.list_dependencies(roots)), []
    for step in reversed(fused):
        if not live.isdisjoint(_list_results(step)):
            tasks.append(partitioner.resolve_inputs(partitioner.build_task(step, live)))
            live.update(partitioner.list_dependencies(tasks[-1].inputs))
    for task in reversed(tasks):
        partitioner.add_task(task)
    partitioner.materialize_values(map(partitioner.get_base, roots))
    partitioner.close_segment()
    result: list[Value | TaskSegment] = []
    read_later = set(map(partitioner.get_base, roots))
    for item in reversed(partitioner.closed):
        if isinstance(item, Value):
            result.append(item)
            read_later.update(partitioner.list_sources(item))
        else:
            result.append(TaskSegment(item, read_later, packs, options.dtype, allocator))
            read_later.update(x for task in item for x in task.inputs)
    return result[::-1]
