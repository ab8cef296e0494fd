"""Emits a program's variants for each target, and the `If` nodes that select one by the size of the input graph."""

from collections.abc import Collection, Sequence
from functools import partial, reduce

import onnx

from mpcompile.backends.onnx import (
    arrays,
    attention,
    bounds_checks,
    cpu,
    heuristics,
    incidence,
    matmul,
    pointwise,
    reductions,
    segment_matmul,
)
from mpcompile.backends.onnx.block_scheduler import schedule_blocked_steps
from mpcompile.backends.onnx.blocked_loops import emit_in_blocks
from mpcompile.backends.onnx.constant_folding import emit_or_fold_if
from mpcompile.backends.onnx.ell_reductions import emit_with_ell_tables
from mpcompile.backends.onnx.graph_builder import OnnxEmitter, OnnxGraphBuilder, SubgraphEmitter
from mpcompile.backends.onnx.reductions import REDUCTIONS
from mpcompile.ir import Value
from mpcompile.ir.traversal import find_users, topological_sort

BASE_EMITTERS: dict[str, OnnxEmitter] = {
    **pointwise.EMITTERS,
    **matmul.EMITTERS,
    **reductions.EMITTERS,
    **arrays.EMITTERS,
    **segment_matmul.EMITTERS,
    "attend": attention.emit_padded_attention,
    "in_range": bounds_checks.emit_unsigned_range_check,
}
"""The emitter of each op, free of loops where the op allows. `in_range` is not an op: it emits an index check."""


VARIANT_LIMIT_NAMES = ("by_size/tiny", "by_size/cached")
"""The initializers that hold the row counts, nodes plus edges, at which the incidence and ELL variants end."""


def _estimate_row_count(g: OnnxGraphBuilder, domains: Collection[Value]) -> str:
    """Returns the total row count of `domains`. Derived domains are estimated from the node and edge counts."""
    sizes = [g.tensors[x] for x in g.tensors if x in domains]
    if len(sizes) < len(domains):
        sizes += [g.tensors[x] for x in g.tensors if x.category in ("nodes", "edges")]
    if any(x.op in ("listed", "repeat") for x in domains) or any(
        x.op == "owner" for x in topological_sort(domains, g.tensors)
    ):
        sizes += [g.Mul(g.tensors[x], g.tensors[x]) for x in g.tensors if x.category == "nodes"]
    return reduce(g.Add, dict.fromkeys(sizes))


def emit_flat(g: OnnxGraphBuilder, roots: Sequence[Value]) -> list[str]:
    """Emits `roots` as one variant in which every reduction is a scatter, and returns their tensors."""
    g.emitters = {**g.emitters, "add": partial(reductions.emit_add_as_scatter, find_users(topological_sort(roots)))}
    return g.emit_values(roots)


def _compute_variant_limits(
    order: Sequence[Value], blocked_reductions: Sequence[Value], blocking: heuristics.Blocking
) -> tuple[int, int]:
    """Returns the row counts below which the incidence variant and the ELL variant run.

    On a small graph, a sum by the incidence matrix costs about a quarter of a scatter.
    """
    widest = max(
        heuristics.MIN_ESTIMATED_WIDTH,
        *(x.row_numel for x in order if x.domain and not x.row_domain.info.is_low_cardinality),
        0,
    )
    scatter_cost = sum(x.row_numel / (4 if x.attrs.get("kind") == "sum" else 1) for x in blocked_reductions)
    fixed_cost = heuristics.ELL_BUILD_COST * len(
        {x.args[-1] for x in blocked_reductions}
    ) + heuristics.ELL_READ_COST * len(blocked_reductions)
    return min(blocking.small_graph_rows, int(fixed_cost / max(scatter_cost, 1))), blocking.cached_elements // widest


def _emit_with_local_weights(variant: SubgraphEmitter, g: OnnxGraphBuilder) -> Sequence[str]:
    """Emits `variant` with its own copies of the small parameters if it is in a branch, and returns its results.

    onnxruntime makes the copies when it loads the model. Each run would pay for weights read from the outer graph.
    """
    parameters = [x for x in g.tensors if x.op == "param" and 0 < x.row_numel <= heuristics.MAX_COPIED_WEIGHTS]
    for x in parameters if len(g.graph_stack) > 1 else ():
        [g.tensors[x]] = g.append_node(
            "Reshape", [g.tensors[x], g.add_constant(x.shape, "int")], 1, f"{x.attrs['name']}/own"
        )
    return variant(g)


def _emit_variant_dispatch(
    g: OnnxGraphBuilder,
    row_count: str,
    types: Sequence[onnx.TypeProto],
    variants: Sequence[tuple[str, SubgraphEmitter]],
    fallback: SubgraphEmitter,
) -> Sequence[str]:
    """Emits nested `If` nodes that run the first of `variants` whose limit exceeds `row_count`, or else `fallback`."""
    if not variants:
        return fallback(g)
    (limit, variant), g.name_scope = variants[0], "by_size"
    is_below_limit, others = (
        g.Less(row_count, limit),
        partial(_emit_variant_dispatch, row_count=row_count, types=types, variants=variants[1:], fallback=fallback),
    )
    return emit_or_fold_if(g, is_below_limit, types, variant, others)


def emit_for_cpu(
    g: OnnxGraphBuilder, roots: Sequence[Value], types: Sequence[onnx.TypeProto], blocking: heuristics.Blocking
) -> Sequence[str]:
    """Emits `roots` in up to three variants, selected by the graph's size, and returns their tensors.

    Small graphs use incidence matrices, graphs whose edge values fit in cache use ELL tables, and larger ones use
    blocks.
    """
    steps, order = schedule_blocked_steps(roots, g.tensors), topological_sort(roots, g.tensors)
    cpu_emitters: dict[str, OnnxEmitter] = {
        **cpu.EMITTERS,
        "attend": partial(attention.emit_blocked_attention, blocking.block_elements),
    }

    def emit_incidence_variant(g: OnnxGraphBuilder) -> list[str]:
        g.emitters = {**BASE_EMITTERS, **incidence.make_emitters(find_users(order))}
        return g.emit_values(roots)

    def emit_ell_variant(g: OnnxGraphBuilder) -> list[str]:
        g.emitters = {**BASE_EMITTERS, **cpu_emitters}
        return emit_with_ell_tables({x.index for x in steps if x.index}, g, roots)

    def emit_blocked_variant(g: OnnxGraphBuilder) -> list[str]:
        g.emitters = {**BASE_EMITTERS, **cpu_emitters}
        return emit_in_blocks(g, roots, steps, blocking.block_elements)

    blocked_reductions = [
        x for x in order if x.op == "attend" or (x.op in REDUCTIONS and any(x in step.body for step in steps))
    ]
    if not blocked_reductions:
        return emit_blocked_variant(g)
    g.name_scope = "by_size"
    row_count = _estimate_row_count(
        g, {domain for x in blocked_reductions for domain in (x.args[-1].row_domain, x.row_domain)}
    )
    candidates = zip(
        _compute_variant_limits(order, blocked_reductions, blocking),
        VARIANT_LIMIT_NAMES,
        (emit_incidence_variant, emit_ell_variant),
        strict=True,
    )
    variants = [
        (g.add_constant(limit, name=name), partial(_emit_with_local_weights, variant))
        for limit, name, variant in candidates
        if limit
    ]
    return _emit_variant_dispatch(
        g, row_count, types, variants, partial(_emit_with_local_weights, emit_blocked_variant)
    )
