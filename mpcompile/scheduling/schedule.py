"""Partitions a program into fused kernels and extern calls, and selects the values to materialise between them.

Edge values are recomputed wherever they are needed, so that no edges x features tensor is allocated, unless a later
kernel would recompute more than the `SchedulePolicy` allows.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass

from mpcompile.ir import Value
from mpcompile.ir.properties import is_gather_by
from mpcompile.ir.traversal import PredicateSet, find_dependents, find_users, topological_sort
from mpcompile.scheduling.accumulators import build_accumulators, is_online_reduction
from mpcompile.scheduling.dependency_levels import compute_dependency_levels, is_fusable, is_literal
from mpcompile.scheduling.loop_ir import (
    GLOBAL_SUM_OPS,
    SEGMENT_REDUCTION_OPS,
    TILED_OPS,
    Kernel,
    Loop,
    get_row_operands,
)

_MAX_SMALL_ROW_NUMEL = 16
"""An edge value with at most this many elements per row is small relative to the node features."""
_MAX_RECOMPUTED_MATMULS = 4
_MAX_RECOMPUTED_NODE_OPS, _MAX_RECOMPUTED_EDGE_OPS = 12, 100
"""The number of ops that may be recomputed for one value. Above it, the value is materialised."""
_CALL_DEPENDENT_OPS = ("copy", "input", "param", "seed")

Step = Kernel | Value
"""A schedule step. A `Value` represents the extern call that computes it."""


@dataclass(frozen=True)
class SchedulePolicy:
    """The settings that trade recomputation against materialisation."""

    is_small_graph: bool
    """Whether an edges x features tensor stays in cache, so that a kernel launch costs more than a cache miss."""
    is_backward: bool = False

    @property
    def max_recomputed_matmuls(self) -> int:
        """The number of matmuls that a later kernel may recompute for one edge value."""
        return _MAX_RECOMPUTED_MATMULS if self.is_backward and not self.is_small_graph else 0


@dataclass(frozen=True)
class Schedule:
    steps: list[Step]
    materialized: Collection[Value]
    """All values that are in memory at some point of the schedule."""


def make_structure_invariant_set() -> Container[Value]:
    """Returns a lazily evaluated container of the values that depend only on the graph structure."""
    cache: dict[Value, bool] = {}

    def is_structure_invariant(value: Value) -> bool:
        for x in () if value in cache else topological_sort([value], cache):
            cache[x] = x.op not in _CALL_DEPENDENT_OPS and all(cache[arg] for arg in x.args)
        return cache[value]

    return PredicateSet(is_structure_invariant)


def is_structure_cached(x: Value) -> bool:
    """Returns whether the structure-invariant value `x` is cached with the graph instead of being recomputed."""
    if not is_fusable(x) or x.op in (*SEGMENT_REDUCTION_OPS, *GLOBAL_SUM_OPS):
        return True
    if x.op in ("ids", "spread", "reshape", "count"):
        return False
    return bool(x.type.target) or (
        x.row_numel <= _MAX_SMALL_ROW_NUMEL and x.op != "gather" and not x.row_domain.info.is_low_cardinality
    )


def is_view(x: Value) -> bool:
    """Returns whether `x` aliases the buffer of its operand."""
    return x.op == "reshape"


def _get_row_roots(output: Value) -> Sequence[Value]:
    """Returns the values computed per row for `output`: the operands of a global sum, else `output` itself."""
    return output.args if output.op in GLOBAL_SUM_OPS else [output]


class _Scheduler:
    def __init__(
        self,
        roots: Sequence[Value],
        inputs: Collection[Value],
        structure_invariant: Container[Value],
        policy: SchedulePolicy,
    ):
        self.roots, self.policy, self.permuted_edge_data = (
            roots,
            policy,
            () if policy.is_small_graph else structure_invariant,
        )
        inputs = dict.fromkeys(inputs)  # It may be a list, and is searched for every value.
        self.order = topological_sort(roots, inputs)
        self.topo_index = {x: i for i, x in enumerate(self.order)}
        self.level = compute_dependency_levels(self.order, inputs)
        self.users = find_users(x for x in self.order if x not in inputs)
        self.producer_step = dict.fromkeys(inputs, -1)
        """The index of the step that materialises each value, or -1 for an input."""
        self.scheduled: set[Value] = set(inputs)
        self.steps: list[Step] = []
        self.extern_calls = [x for x in self.order if x not in inputs and not is_fusable(x) and not is_literal(x)]
        self.must_materialize: set[Value] = set()
        """The fusable values that must be materialised."""
        self.visited: set[tuple[Value, Value | None]] = set()

    def run(self) -> Schedule:
        """Returns the schedule, with the kernels and then the extern calls of each dependency level in turn."""
        pending = [x for x in self.order if x not in self.producer_step and is_fusable(x)]
        reductions = [x for x in pending if x.op in SEGMENT_REDUCTION_OPS]
        self._require_materialized(
            [
                *self.roots,
                *(arg for x in self.extern_calls for arg in x.args),
                *(x for x in pending if x.op in GLOBAL_SUM_OPS),
            ]
        )
        self._require_materialized(x.args[0] for x in pending if x.op == "count")
        for x in reductions:
            self._require_materialized([x.args[1], *self._find_indirect_loads(x.args[0], x.args[1])])
        by_level: dict[int, list[Value]] = defaultdict(list)
        for x in sorted({*self.must_materialize, *reductions, *self.extern_calls}, key=self.topo_index.__getitem__):
            by_level[self.level[x]].append(x)
        for _, values in sorted(by_level.items()):
            self._add_kernels([x for x in values if is_fusable(x) and not is_view(x)])
            for x in values:
                if (is_view(x) or not is_fusable(x)) and x not in self.producer_step:
                    self._add_step(x, [x])
        return Schedule(self.steps, self.producer_step.keys())

    def _require_materialized(self, values: Iterable[Value]) -> None:
        """Adds the fusable `values` to `must_materialize`, with their view bases and indirect loads, transitively."""
        stack = list(values)
        while stack:
            x = stack.pop()
            if x not in self.must_materialize and x not in self.producer_step and is_fusable(x):
                self.must_materialize.add(x)
                if is_view(x):
                    stack.append(x.args[0])
                    continue
                for root in _get_row_roots(x):
                    stack += self._find_indirect_loads(root, None)

    def _is_slice_boundary(self, x: Value) -> bool:
        """Returns whether a per-row backward slice ends at `x`, which is materialised or combines several rows."""
        return x in self.producer_step or not is_fusable(x) or x.op in (*SEGMENT_REDUCTION_OPS, *GLOBAL_SUM_OPS)

    def _find_indirect_loads(self, root: Value, index: Value | None) -> list[Value]:
        """Returns the gather sources that must be materialised to compute `root` in a loop over `index`.

        `index` is None outside any loop. Values that an earlier call visited are skipped.
        """
        loads, stack = [], [(root, index)]
        while stack:
            x, index = visit = stack.pop()
            if visit in self.visited or self._is_slice_boundary(x):
                continue
            self.visited.add(visit)
            if is_gather_by(x, index):
                stack.append((x.args[0], None))
                continue
            if x.op == "gather":
                loads.append(x.args[0])
            stack += [(arg, None if x.op in TILED_OPS else index) for arg in get_row_operands(x)]
        return loads

    def _compute_backward_slice(self, roots: Iterable[Value], index: Value | None = None) -> set[Value]:
        """Returns the values that a kernel computes or loads for `roots`, down to the slice boundaries.

        Gathers by the loop's `index` are traversed.
        """

        def get_operands(x: Value) -> Sequence[Value]:
            return x.args if is_gather_by(x, index) else get_row_operands(x)

        return set(topological_sort(roots, PredicateSet(self._is_slice_boundary), get_operands))

    def _add_step(self, step: Step, results: Iterable[Value]) -> None:
        """Appends `step` to the schedule, and records it as the producer of `results`."""
        self.producer_step.update(dict.fromkeys(results, len(self.steps)))
        self.scheduled.update(results)
        self.steps.append(step)

    def _add_kernels(self, values: Sequence[Value]) -> None:
        """Schedules `values`, which have the same dependency level, as one kernel per domain where possible.

        A value on the elements of a segment is fused into the reduction loop with which it shares the most computation.
        """
        reductions = [x for x in values if x.op in SEGMENT_REDUCTION_OPS]
        slices = {x: self._compute_backward_slice([x.args[0]]) for x in reductions}
        groups: dict[Value, list[Value]] = defaultdict(list)
        loop_outputs: dict[Value, list[Value]] = defaultdict(list)
        for x in values:
            domain, backward_slice = _get_row_roots(x)[0].row_domain, self._compute_backward_slice(_get_row_roots(x))
            row_values = {y for y in backward_slice if y.domain is domain and y not in self.producer_step}
            candidates = [
                y
                for y in reductions
                if y.args[1].row_domain is domain and not domain.info.is_low_cardinality and row_values & slices[y]
            ]
            if candidates and not any(y in slices for y in backward_slice):
                loop_outputs[max(candidates, key=lambda y: len(row_values & slices[y]))].append(x)
            else:
                groups[domain].append(x)
        for domain, group in groups.items():
            while first := self._find_producer_loop(group):
                self._add_kernel(domain, first, loop_outputs)
                group = [x for x in group if x not in first]
            self._add_kernel(domain, group, loop_outputs)

    def _find_producer_loop(self, values: Sequence[Value]) -> list[Value]:
        """Returns the reductions of the first loop of `values` if that loop should be a separate kernel, else [].

        A separate kernel can materialise an expensive value that a later loop also needs.
        """
        first, *later = self._group_into_loops(
            [x for x in values if x.op in SEGMENT_REDUCTION_OPS], self.producer_step
        ) or [[]]
        shared = self._compute_backward_slice(x.args[0] for x in first) & self._compute_backward_slice(
            x.args[0] for loop_reductions in later for x in loop_reductions
        )
        candidates = (
            x
            for x in shared
            if x.domain
            and not self._is_slice_boundary(x)
            and (self.policy.is_small_graph or x.row_numel <= _MAX_SMALL_ROW_NUMEL)
        )
        return first if any(self._should_materialize(x, ()) for x in candidates) else []

    def _add_kernel(self, domain: Value, values: Sequence[Value], loop_outputs: dict[Value, list[Value]]) -> None:
        """Appends the kernel over `domain` that computes `values`, unless it has no results.

        `loop_outputs` maps a reduction to the additional values that its loop stores.
        """
        step_index = len(self.steps)
        kernel = Kernel(
            domain,
            PredicateSet(lambda x: is_literal(x) or self.producer_step.get(x, step_index) < step_index),
            self.permuted_edge_data,
        )
        kernel.row_outputs = [x for x in values if x in self.must_materialize and x not in self.producer_step]
        reductions = [x for x in values if x.op in SEGMENT_REDUCTION_OPS]
        computed = self._compute_backward_slice(
            [*reductions, *(y for x in kernel.row_outputs for y in _get_row_roots(x))]
        )
        store_targets = dict.fromkeys(computed, kernel.row_outputs)
        for loop_reductions in self._group_into_loops(reductions, kernel.materialized):
            outputs = [x for y in loop_reductions for x in loop_outputs.get(y, ()) if x not in self.producer_step]
            loop = Loop(loop_reductions[0].args[1], build_accumulators(loop_reductions, kernel.materialized), outputs)
            kernel.loops.append(loop)
            backward_slice = self._compute_backward_slice(
                [*(y.args[0] for y in loop_reductions), *(y for x in outputs for y in _get_row_roots(x))], loop.index
            )
            computed |= backward_slice
            if loop.index.row_domain is not domain:
                unfinished = find_dependents(sorted(backward_slice, key=self.topo_index.__getitem__), loop_reductions)
                store_targets.update(
                    {x: kernel.row_outputs if x.domain is domain else outputs for x in backward_slice - unfinished}
                )
        computed = {x for x in computed if x not in self.producer_step and is_fusable(x)}
        self.scheduled.update(computed, kernel.results)
        for x in self._select_values_to_materialize(computed, store_targets, set(kernel.results)):
            store_targets[x].append(x)
        if kernel.results:
            self._add_step(kernel, kernel.results)

    def _group_into_loops(self, reductions: Sequence[Value], materialized: Container[Value]) -> list[list[Value]]:
        """Returns `reductions` grouped into loops, in execution order.

        Reductions by the same index share a loop, unless one needs the final result of the other.
        """
        loop_number: dict[Value, int] = {}
        loops: dict[tuple[int, Value], list[Value]] = defaultdict(list)
        for x in reductions:
            earlier = [y for y in self._compute_backward_slice([x.args[0]], x.args[1]) if y in loop_number]
            loop_number[x] = max(
                [0, *(loop_number[y] + (not is_online_reduction(x, y, materialized)) for y in earlier)]
            )
            if sum(loop_number[y] == loop_number[x] for y in earlier) > 1:
                loop_number[x] += 1
            loops[loop_number[x], x.args[1]].append(x)
        return [loops[key] for key in sorted(loops, key=lambda key: key[0])]

    def _select_values_to_materialize(
        self, computed: set[Value], store_targets: Container[Value], stored: set[Value]
    ) -> list[Value]:
        """Returns the `computed` values of a kernel that later steps should load instead of recomputing.

        Only values in `store_targets` can be selected. They are also added to `stored`.
        """
        recomputed: set[Value] = set()
        selected = []
        for x in sorted(computed - stored, key=self.topo_index.__getitem__, reverse=True):
            if x in self.must_materialize or any(
                user in recomputed or user not in self.scheduled for user in self.users[x]
            ):
                if (
                    x in store_targets
                    and not is_view(x)
                    and (x in self.must_materialize or self._should_materialize(x, stored))
                ):
                    selected.append(x)
                    stored.add(x)
                else:
                    recomputed.add(x)
        return selected[::-1]

    def _should_materialize(self, x: Value, stored: Container[Value]) -> bool:
        """Returns whether storing `x` is estimated to be cheaper than recomputing it from the `stored` values."""
        if x.op in SEGMENT_REDUCTION_OPS:
            return True
        if x.op in ("broadcast", "spread", "gather") or (x.op == "eq" and is_literal(x.args[1])):
            return False
        loads = PredicateSet(lambda y: self._is_slice_boundary(y) or y in stored or y.op == "gather")
        backward_slice = [y for y in topological_sort([x], loads) if y.domain]
        recomputed = [y for y in backward_slice if y not in self.producer_step and y not in stored]
        matmul_count = sum(y.op == "matmul" for y in recomputed)
        if not x.row_domain.info.is_low_cardinality:
            reduces_numel = x.row_numel <= _MAX_SMALL_ROW_NUMEL and max(y.row_numel for y in backward_slice) >= max(
                8 * x.row_numel, 2 * _MAX_SMALL_ROW_NUMEL
            )
            streamed_numel = sum(
                y.row_numel
                for y in backward_slice
                if y.domain is x.domain and (y in stored or self._is_slice_boundary(y))
            )
            saves_loads = x.row_numel > _MAX_SMALL_ROW_NUMEL and streamed_numel >= 2 * x.row_numel
            return (
                reduces_numel
                or saves_loads
                or matmul_count > self.policy.max_recomputed_matmuls
                or len(recomputed) > _MAX_RECOMPUTED_EDGE_OPS
            )
        loaded_numel = sum(
            y.row_numel for y in backward_slice if y not in recomputed or y.op in (*SEGMENT_REDUCTION_OPS, "gather")
        )
        return (
            matmul_count > 0
            or len(recomputed) > _MAX_RECOMPUTED_NODE_OPS
            or loaded_numel >= 2 * x.row_numel + _MAX_SMALL_ROW_NUMEL
        )


def schedule_call(
    roots: Sequence[Value], arguments: Container[Value], structure_invariant: Container[Value], policy: SchedulePolicy
) -> Schedule:
    """Returns the schedule of one call, which computes `roots` from `arguments` and the structure-cached values."""
    inputs = PredicateSet(
        lambda x: x in arguments or (x in structure_invariant and is_structure_cached(x) and not is_literal(x))
    )
    return schedule_values(
        roots, [x for x in topological_sort(roots, inputs) if x in inputs], structure_invariant, policy
    )


def schedule_values(
    roots: Sequence[Value], inputs: Collection[Value], structure_invariant: Container[Value], policy: SchedulePolicy
) -> Schedule:
    """Returns the schedule that materialises `roots`, starting from the materialised `inputs`."""
    return _Scheduler(roots, inputs, structure_invariant, policy).run()
