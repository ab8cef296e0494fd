"""Defines `carry` and `opposite`, which transfer edge values to other edges."""

from typing import Any

from mpcompile.elaborate.builtins.registry import builtin
from mpcompile.elaborate.builtins.structure import require_homogeneous_edges
from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.domains import align_operands, get_domain_level, resolve_statement_edges
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.static_values import describe_value, format_domain
from mpcompile.elaborate.type_checks import to_tensor
from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir.domain import get_lineage


def _require_edge_value(value: Any, function: str) -> Value:
    x = to_tensor(value)
    if get_domain_level(x.domain) != 3:
        raise ElaborationError("domain", f"`{function}` takes an edge value, but this is {describe_value(x)}")
    return x


def _check_summable(x: Value, function: str) -> None:
    """Raises unless `x` is a float value, because `function` sums the values of edges with equal endpoints."""
    if x.dtype != "float":
        fix = "look up or `one_hot` the value first, or convert it with `float(...)`"
        raise ElaborationError(
            "type", f"`{function}` would add the {describe_value(x)} values of edges that coincide", fix
        )


@builtin
def opposite(frame: CallFrame, m: Any) -> Value:
    """Returns, for each edge (u, v), the sum of `m` over the edges (v, u)."""
    m = _require_edge_value(m, "opposite")
    edges = require_homogeneous_edges(m.row_domain, "opposite")
    _check_summable(m, "opposite")
    return make("match", m, b.src(edges), b.dst(edges), b.dst(edges), b.src(edges))


@builtin
def carry(frame: CallFrame, w: Any, fill: Any = 0) -> Value:
    """Returns the edge value `w` on the statement's edge set, with `fill` on the edges that have no counterpart.

    Between edge sets derived from one root, `w` moves through their nearest common ancestor. Edges of unrelated sets
    are matched by their endpoints.
    """
    w, target = _require_edge_value(w, "carry"), resolve_statement_edges(frame, "`carry`")
    source_lineage, target_lineage = get_lineage(w.row_domain), get_lineage(target)
    is_related = source_lineage[-1] is target_lineage[-1]
    source_lineage, target_lineage = (
        [x for x in source_lineage if x not in target_lineage],
        [x for x in reversed(target_lineage) if x not in source_lineage],
    )
    can_merge_edges = not is_related or any(map(_is_extension, target_lineage))
    if can_merge_edges:
        _check_summable(w, "carry")

    def transfer_value(x: Value) -> Value:
        return (
            _transfer_through_ancestor(x, source_lineage, target_lineage)
            if is_related
            else _transfer_by_endpoints(x, target)
        )

    transferred = b.cast(transfer_value(b.promote_dtypes([w], "int")[0]), w.dtype)
    has_new_edges = can_merge_edges or any(edges.info.derivation == "subset" for edges in source_lineage)
    if not has_new_edges or fill == 0:
        return transferred
    is_present = transfer_value(b.full(w.type.replace(dtype="float", shape=()), 1)) > 0
    return b.where(is_present, *align_operands(frame, transferred, fill))


def _is_extension(edges: Value) -> bool:
    """Returns whether `edges` is derived by adding edges to its parent set, as `self_loops` does."""
    return edges.info.derivation == "extension"


def _transfer_through_ancestor(w: Value, source_lineage: list[Value], target_lineage: list[Value]) -> Value:
    """Returns `w` moved up `source_lineage` and down `target_lineage`, with 0 on the edges that it does not reach."""
    x = w
    for edges in source_lineage:
        x = b.gather(x, make("place", edges)) if _is_extension(edges) else b.reduce(x, make("origin", edges))
    for edges in target_lineage:
        x = b.reduce(x, make("place", edges)) if _is_extension(edges) else b.gather(x, make("origin", edges))
    if target_lineage and any(map(_is_extension, source_lineage)):
        # The common ancestor may lack a self-loop that both the source set and the target set have.
        return b.select(b.equal(b.src(x.row_domain), b.dst(x.row_domain)), _transfer_by_endpoints(w, x.row_domain), x)
    return x


def _transfer_by_endpoints(w: Value, target: Value) -> Value:
    """Returns, for each edge of `target`, the sum of `w` over the edges with the same endpoints."""
    if w.row_domain.endpoints != target.endpoints:
        raise ElaborationError(
            "domain", f"`{format_domain(w.row_domain)}` and `{format_domain(target)}` join different node sets"
        )
    return make("match", w, b.src(w.row_domain), b.dst(w.row_domain), b.src(target), b.dst(target))
