"""Decides which values are computed in cache-sized blocks.

A *reduction step* computes the segment reductions by one index, with all the ops on their operands and some of the ops
on their results. A *map step* computes edge values that must be materialised but derive from wider ones. Every other
value is computed for all rows at once. The schedule affects only the cost: a value that it omits is still correct.

`scheduling/schedule.py` solves a different problem. A kernel must contain every op that it can, and its intermediates
are free. Here each op in a block is a separate operator call, so only wide values on edges go into blocks, and a gather
between unblocked values starts no new level. The two share the definitions in `scheduling/loop_ir.py`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from mpcompile.backends.onnx import heuristics
from mpcompile.backends.onnx.reductions import REDUCTIONS
from mpcompile.ir import Value
from mpcompile.ir.properties import is_gather_by
from mpcompile.ir.traversal import PredicateSet, find_users, topological_sort
from mpcompile.scheduling.loop_ir import get_row_operands, is_row_local

_MATMUL_OPS = ("contract", "affine")


@dataclass(eq=False)
class BlockedStep:
    """One loop over blocks, which materialises `results`."""

    index: Value | None
    """The index of a reduction step's segments, or None for a map step."""
    results: list[Value] = field(default_factory=list)
    body: set[Value] = field(default_factory=set)
    """The values that are computed block by block."""
    inputs: set[Value] = field(default_factory=set)
    """The values that must be materialised before the step."""


def is_rowwise(x: Value) -> bool:
    """Returns whether each row of `x` can be computed in a block, independently of its other rows."""
    return is_row_local(x) and x.op != "random"


def _is_on_edges(x: Value) -> bool:
    """Returns whether `x` is a row-wise value on a high-cardinality domain, such as an edge set."""
    return is_rowwise(x) and not x.row_domain.info.is_low_cardinality


def _list_same_row_operands(x: Value) -> list[Value]:
    """Returns the operands of `x` that are read at the row that is being computed."""
    return [arg for arg in get_row_operands(x) if arg.domain]


class _BlockScheduler:
    """Assigns the values that `roots` need, beyond those already `available`, to blocked steps."""

    def __init__(self, roots: Sequence[Value], available: Collection[Value]) -> None:
        self.roots, self.order = set(roots), topological_sort(roots, available)
        self.users = find_users(self.order)
        self.level: dict[Value, int] = {}
        """The number of successive reduction steps that each value depends on."""
        self.host_indices: dict[Value, Value | None] = {}
        """The index of the reduction step at each value's level that could also compute it, or None."""
        for x in self.order:
            self._assign_level(x, () if x in available else x.args)
        self.materialized: set[Value] = set()
        self.wide_values: set[Value] = set()
        """The edge values that are wide, or derive from a wide one with no materialised value in between."""
        self._choose_materialized()
        self.depth: dict[Value, int] = {}
        """The number of times that each value's longest dependency chain goes through memory."""
        for x in self.order:
            fused_operands = set(_list_same_row_operands(x)) - self.materialized if _is_on_edges(x) else set()
            self.depth[x] = max((self.depth.get(arg, 0) + (arg not in fused_operands) for arg in x.args), default=0)
        self.producer_steps: dict[Value, BlockedStep] = {}
        self.steps: dict[tuple[int, int, Value], BlockedStep] = {}
        self.fusible_values: dict[BlockedStep, set[Value]] = {}

    def _assign_level(self, x: Value, args: Sequence[Value]) -> None:
        """Records the level and the host index of `x`, from those of its operands `args`."""
        level = max((self.level[arg] for arg in args), default=0)
        hosts = {self.host_indices[arg] for arg in args if self.level[arg] == level}
        host = hosts.pop() if len(hosts) == 1 else None
        if x.op in REDUCTIONS and x.row_domain is not args[1].row_domain:
            is_dependent_reduction = host is args[1] and self.level[args[1]] < level
            level, host = level + (not is_dependent_reduction), args[1]
        elif not is_rowwise(x) or (x.op == "gather" and self.level[args[0]] == level and args[1] is not host):
            host = None
        self.level[x], self.host_indices[x] = level, host

    def _choose_materialized(self) -> None:
        """Materialises each edge value that several steps need, if it is narrow or too costly to recompute.

        A value that is compared with its own extremum is materialised too, since onnxruntime rounds `Sin` differently
        in another block.
        """
        readers: dict[Value, set[object]] = {}
        for x in reversed(self.order):
            if x.op in REDUCTIONS:
                readers[x] = {(self.level[x], x.args[1])}
            elif _is_on_edges(x):
                readers[x] = set().union(*(readers[y] for y in self.users[x]), [None] * (x in self.roots))
            else:
                readers[x] = {None}
        products: dict[Value, set[Value]] = {}
        for x in filter(_is_on_edges, self.order):
            args = [arg for arg in _list_same_row_operands(x) if arg in products]
            own_products = set().union(*(products[arg] for arg in args), [x] * (x.op in _MATMUL_OPS))
            wide = x.row_numel > heuristics.MAX_NARROW_WIDTH or not self.wide_values.isdisjoint(args)
            has_several_consumers = any(readers[y] != readers[x] for y in self.users[x])
            uses = {y.attrs.get("kind", y.op) for y in self.users[x]}
            is_argmax_operand = (
                x.dtype == "float" and x.op != "gather" and "eq" in uses and not uses.isdisjoint({"max", "min"})
            )
            should_store = (
                x.row_numel <= heuristics.MAX_NARROW_WIDTH or len(own_products) > heuristics.MAX_RECOMPUTED_PRODUCTS
            )
            if is_argmax_operand or (has_several_consumers and wide and should_store):
                self.materialized.add(x)
            else:
                products[x] = own_products
                self.wide_values.update([x] * wide)

    def _is_in_reduction_loop(self, x: Value, index: Value, level: int) -> bool:
        """Returns whether the reduction step by `index` at `level` could compute `x`."""
        return self.host_indices[x] is index and self.level[x] == level

    def _is_recomputed(self, x: Value) -> bool:
        """Returns whether each block that needs the edge value `x` computes it instead of loading it."""
        return _is_on_edges(x) and x not in self.materialized and (x.row_numel > 1 or x in self.wide_values)

    def _choose_epilogue(self, core: set[Value], candidates: Sequence[Value]) -> list[Value]:
        """Returns the cheapest prefix of `candidates` to compute while the results of the step `core` are in cache."""
        inside, best = set(core), []

        def estimate_traffic() -> int:
            rows = [x for x in inside if x.domain is candidates[0].domain]
            outputs = [x for x in rows if x in self.roots or not inside.issuperset(self.users[x])]
            inputs = {y for x in rows if x not in core for y in _list_same_row_operands(x) if y not in inside}
            stored, loaded = (sum(x.row_numel + heuristics.OPERATOR_COST for x in xs) for xs in (outputs, inputs))
            return heuristics.STORE_COST * stored + heuristics.LOAD_COST * loaded

        min_cost, saved = estimate_traffic() if candidates else 0, 0
        for i, x in enumerate(candidates):
            inside.add(x)
            savings = {"contract": 0, "reshape": heuristics.OPERATOR_COST, "select": 3 * x.row_numel}
            saved += savings.get(x.op, x.row_numel) - heuristics.OPERATOR_COST
            if estimate_traffic() - saved < min_cost:
                min_cost, best = estimate_traffic() - saved, list(candidates[: i + 1])
        return best

    def _add_reduction_step(self, index: Value, level: int, values: Sequence[Value]) -> None:
        """Adds a step for the reductions by `index` among `values`, unless they are narrow enough to scatter."""
        reductions = [x for x in values if x.op in REDUCTIONS]
        if sum(x.row_numel for x in reductions) <= heuristics.MAX_NARROW_WIDTH:
            return
        core = set(
            topological_sort(reductions, PredicateSet(lambda x: not self._is_in_reduction_loop(x, index, level)))
        ).intersection(values)
        candidates = [x for x in values if x.domain is index.target and x not in core]
        self.steps[level, 0, index] = step = BlockedStep(index)
        self.fusible_values[step] = set(values)
        self.producer_steps.update(
            {x: step for x in (*core, *self._choose_epilogue(core, candidates)) if x.domain is index.target}
        )

    def _add_result(self, step: BlockedStep, result: Value) -> Iterable[Value]:
        """Adds `result` and the values that it needs to `step`, and yields those that must be materialised first."""
        step.results.append(result)
        stack, inside = [result], self.fusible_values.get(step, set())
        while stack:
            x = stack.pop()
            is_on_segments = step.index is not None and x.domain is step.index.target
            if x in step.body:
                continue
            if x is not result and x not in inside and (is_on_segments or not self._is_recomputed(x)):
                yield x
                continue
            step.body.add(x)
            if x.op in REDUCTIONS or is_gather_by(x, step.index):
                stack.append(x.args[0])
            else:
                stack += _list_same_row_operands(x)
                yield from (arg for i, arg in enumerate(x.args) if not arg.domain or (x.op, i) == ("gather", 0))

    def _get_producer_step(self, x: Value) -> BlockedStep | None:
        """Returns the step that computes `x`, creating a map step if needed, or None if `x` is not blocked."""
        if not _is_on_edges(x) or x.op == "reshape" or x in self.producer_steps:
            return self.producer_steps.get(x)
        if any(
            self._is_recomputed(arg) and arg.row_numel > heuristics.MAX_NARROW_WIDTH
            for arg in _list_same_row_operands(x)
        ):
            return self.steps.setdefault((self.level[x], self.depth[x] + 1, x.row_domain), BlockedStep(None))
        return None

    def schedule_steps(self) -> list[BlockedStep]:
        """Returns the steps that have results, in dependency order."""
        groups: dict[tuple[Value, int], list[Value]] = defaultdict(list)
        for x in self.order:
            if index := self.host_indices[x]:
                groups[index, self.level[x]].append(x)
        for (index, level), values in groups.items():
            self._add_reduction_step(index, level, values)
        required = set(self.roots)
        for x in (x for x in reversed(self.order) if x in required):
            if step := self._get_producer_step(x):
                step.inputs.update(self._add_result(step, x), [step.index or x.row_domain, x.row_domain])
                required |= step.inputs
            else:
                required.update(x.args)
        return [self.steps[key] for key in sorted(self.steps, key=lambda key: key[:2]) if self.steps[key].results]


def schedule_blocked_steps(roots: Sequence[Value], available: Collection[Value]) -> list[BlockedStep]:
    """Returns the blocked steps for computing `roots` from the `available` values.

    Each step's inputs can be computed without blocks from the results of the steps before it.
    """
    return _BlockScheduler(roots, available).schedule_steps()
