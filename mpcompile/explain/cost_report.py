"""Estimates the cost of a forward pass in evaluation mode, and reports the effect of rewrites and fusion on it.

The field names of the dataclasses are keys in the JSON output of `mpcompile explain`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from mpcompile.analysis.source_locations import get_segment_index, get_source_text
from mpcompile.elaborate.static_values import format_domain
from mpcompile.ir import Binding, Program, Value
from mpcompile.ir.autodiff import decompose_ops
from mpcompile.ir.cost_model import count_row_terms
from mpcompile.ir.traversal import PredicateSet, find_users, topological_sort
from mpcompile.scheduling.legalize import legalize_values
from mpcompile.scheduling.loop_ir import Kernel
from mpcompile.scheduling.schedule import SchedulePolicy, make_structure_invariant_set, schedule_call
from mpcompile.transforms import optimize_program
from mpcompile.transforms.attention import ATTENTION_OPS

_UNCOUNTED_OPS = {
    **{op: f"`{op}`" for op in ("radius", "knn", "distance", "random_walk", "fold")},
    **dict.fromkeys(["eigenvectors", "eigenvalues"], "`laplacian_eigen`"),
    **dict.fromkeys(["kth", "rank", "position"], "sorting"),
    "match": "matching edges by their ends",
    "scan": "running sums and folds",
}


@dataclass(frozen=True)
class OperationCount:
    """The arithmetic operations per row of the domain `per`, before (`written`) and after (`compiled`) rewriting."""

    per: str
    written: int
    compiled: int


@dataclass(frozen=True)
class KernelLoop:
    """A group of `count` kernel loops that iterate over the segments `over` and compute the same `reductions`."""

    over: str
    reductions: tuple[str, ...]
    count: int


@dataclass(frozen=True)
class FusionSummary:
    """The scheduled forward pass: its kernels, extern calls, loops and widest materialised edge value."""

    kernels: int
    library_calls: int
    sweeps: list[KernelLoop]
    dense_attentions: int
    widest_stored_per_edge: int


@dataclass(frozen=True)
class CostReport:
    operations: list[OperationCount]
    """The operation counts by domain. A multiply-add in a matmul counts as one operation."""
    uncounted: list[str]
    hoisted: list[str]
    fusion: FusionSummary


def describe_row(domain: Value | None) -> str:
    """Returns the noun for one row of `domain`, such as "edge", or "call" for work done once per call."""
    if domain is None or domain.category == "table":
        return "call"
    name = format_domain(domain)
    return {"edges": "edge", "pairs": "pair"}.get(name, f"edge of {name}" if domain.category == "edges" else name)


def _are_low_cardinality(domains: Iterable[Value]) -> bool:
    return all(domain.info.is_low_cardinality for domain in domains)


def describe_segments(index: Value) -> str:
    """Returns a phrase for the segments that `index` defines, such as "edges into each node"."""
    source_name = format_domain(index.row_domain)
    if index.target.category == "graphs":
        qualifier = "" if source_name in ("node", "edges") else f" of {source_name}"
        return f"each graph's {'edges' if index.row_domain.category == 'edges' else 'nodes'}{qualifier}"
    direction = {"dst": "into", "src": "out of"}.get(index.op)
    return (
        f"{source_name} {direction} each {format_domain(index.target)}" if direction else f"{source_name}, for `carry`"
    )


def _count_row_operations(value: Value) -> tuple[Value | None, int]:
    """Returns the domain that computing `value` iterates over, and the arithmetic operations for each of its rows."""
    if value.op == "contract":
        return value.domain, count_row_terms(value)
    if value.op in ("reduce", "peak", "collapse", "total"):
        return value.args[0].domain, value.args[0].row_numel
    if value.op == "count":
        return value.args[0].domain, 1
    return value.domain, value.row_numel * (value.op_category == "element" and value.op not in ("cast", "detach"))


def _count_operations_by_domain(program: Program) -> Counter[str]:
    """Returns the operations per row of each domain in `program`, keyed by `describe_row`."""
    decomposed = program.rewrite_values(
        lambda roots: decompose_ops(roots, lambda y: y.op in ("mean", "softmax", "grad"))
    )
    counts: Counter[str] = Counter()
    for domain, count in map(_count_row_operations, decomposed.instructions):
        counts[describe_row(domain)] += count
    return +counts


def _find_matmul_domains(program: Program) -> dict[str, set[Value]]:
    """Returns, for each parameter name, the domains on which the parameter is an operand of a matmul."""
    domains: dict[str, set[Value]] = {}
    for y in program.instructions:
        for weights in (x for x in y.args if y.op == "contract" and y.domain and not x.domain):
            for x in topological_sort([weights], PredicateSet(lambda x: x.domain is not None)):
                if x.op == "param":
                    domains.setdefault(x.attrs["name"], set()).add(y.row_domain)
    return domains


def _describe_hoisted_matmuls(written: Program, compiled: Program) -> Iterator[str]:
    """Yields a line for each parameter whose matmul runs per edge in `written` but not in `compiled`.

    Parameters whose keys differ only in a loop index share one line if they all move to the same domains.
    """
    after = _find_matmul_domains(compiled)
    groups: dict[str, dict[str, str]] = {}
    for key, domains in _find_matmul_domains(written).items():
        is_hoisted = key in after and not _are_low_cardinality(domains) and _are_low_cardinality(after[key])
        row_names = " and ".join(sorted(set(map(describe_row, after[key])))) if is_hoisted else ""
        groups.setdefault(re.sub(r"\b\d+\b", "*", key), {})[key] = row_names
    for pattern, group in groups.items():
        is_uniform = len(group) > 2 and len(set(group.values())) == 1
        for key, row_names in group.items():
            if row_names:
                yield f"the product with `{pattern if is_uniform else key}` runs per {row_names}, not per edge"


def _describe_hoisted_expressions(written: Program, compiled: Program) -> Iterator[str]:
    """Yields a line for each maximal expression of `written` that `compiled` computes before a gather.

    `compiled` must have a binding for each instruction of `written`, named by the instruction's index.
    """
    order, compiled_values = written.instructions, set(compiled.instructions)
    hoisted = {}
    for x in compiled.bindings:
        old, new = order[int(x.name)], x.value
        has_cost = old.domain and _count_row_operations(old)[1] and old.op_category != "set"
        if (
            has_cost
            and new.op == "gather"
            and new.args[0] in compiled_values
            and new.args[1].op in ("src", "dst", "batch")
        ):
            hoisted[old] = (x.location, new.args[0].domain)
    used_by = find_users(order)
    for old, (site, domain) in hoisted.items():
        if not all(user in hoisted for user in used_by[old]):
            yield f"`{get_source_text(site.span)}` runs per {describe_row(domain)}"


def _summarize_loops(kernels: Sequence[Kernel], segment_names: dict[Value, str]) -> list[KernelLoop]:
    """Counts the loops of `kernels`, grouped by their entry in `segment_names` and by their reductions."""
    loop_counts = Counter(
        (
            segment_names.get(loop.index, "other rows"),
            tuple(x.result.attrs.get("kind", "softmax") for x in loop.accumulators),
        )
        for kernel in kernels
        for loop in kernel.loops
    )
    return [KernelLoop(*key, count) for key, count in loop_counts.items()]


def _summarize_fusion(program: Program) -> FusionSummary:
    """Returns a summary of the schedule of `program` for a large graph.

    Values that depend only on the graph structure are cached between calls, so they are excluded.
    """
    order = program.instructions
    indices = list(dict.fromkeys(y.args[1] if y.op == "reduce" else get_segment_index(y) for y in order))
    segment_indices = [index for index in indices if index]
    arguments = PredicateSet(lambda x: x.op in ("input", "param"))
    steps = schedule_call(
        legalize_values(program.roots), arguments, make_structure_invariant_set(), SchedulePolicy(is_small_graph=False)
    ).steps
    kernels = [step for step in steps if isinstance(step, Kernel)]
    calls = [step for step in steps if isinstance(step, Value) and step.op != "reshape"]
    stored = [*calls, *(x for kernel in kernels for x in kernel.results)]
    return FusionSummary(
        len(kernels),
        sum(x.domain is not None for x in calls),
        _summarize_loops(
            kernels, dict(zip(legalize_values(segment_indices), map(describe_segments, segment_indices), strict=True))
        ),
        sum(y.op in ATTENTION_OPS for y in order),
        max([0, *(x.row_numel for x in stored if x.domain and not x.domain.info.is_low_cardinality)]),
    )


def build_cost_report(program: Program) -> CostReport:
    """Returns the operation counts, hoisted computations and fusion summary of `program` in evaluation mode."""
    written = program.specialize_mode(False)
    # Bindings follow their values through the rewrites, so these map each instruction to its replacement.
    tracking_bindings = tuple(
        Binding(str(i), "let", y, sites[0])
        for i, y in enumerate(written.instructions)
        if (sites := program.locations.get(y) or written.locations.get(y))
    )
    compiled = optimize_program(replace(written, bindings=tracking_bindings), fuse_attention=False)
    before, after = _count_operations_by_domain(written), _count_operations_by_domain(compiled)
    return CostReport(
        [
            OperationCount(name, before[name], after[name])
            for name in sorted(before + after, key=lambda name: name == "call")
        ],
        list(dict.fromkeys(_UNCOUNTED_OPS[y.op] for y in compiled.instructions if y.op in _UNCOUNTED_OPS)),
        list(
            dict.fromkeys(
                [*_describe_hoisted_matmuls(written, compiled), *_describe_hoisted_expressions(written, compiled)]
            )
        ),
        _summarize_fusion(optimize_program(written)),
    )
