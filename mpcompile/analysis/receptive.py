"""Computes the receptive field: the part of a graph on which an output row depends.

This is a backward dataflow analysis from the outputs to the inputs. Each value gets a `_HopBound` on the distance
between the seed nodes and the rows of that value that are required.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mpcompile.analysis.defaults import generalize_optional_inputs
from mpcompile.ir import Program, Value
from mpcompile.ir.autodiff import decompose_ops
from mpcompile.ir.domain import get_lineage


class Step(NamedTuple):
    """A direction in which the receptive field grows along an edge set."""

    edges: str
    """The name of an input edge set. The default edge set is `edges`."""
    incoming: bool
    """True if a node requires its incoming edges and their sources, False for its outgoing edges and their targets."""


@dataclass(frozen=True)
class ReceptiveField:
    """The subgraph on which the outputs at a set of seed nodes depend.

    Start from the seeds and, `hops` times, add the edges that `steps` names at every node so far, with their endpoints.
    On any subgraph that contains the result, the seeds' outputs equal those on the whole graph. For an output on edges,
    keep the requested edges and make both their endpoints seeds. `dropout` and `sample` agree in distribution, and a
    model with a suppressed order dependence requires the edges in their original order.
    """

    local_hops: int
    """The longest chain of hops along edges, regardless of any non-local dependence."""
    feature_hops: int
    """The largest distance at which node inputs are read. Further hops read only edges, as for a source's degree."""
    steps: tuple[Step, ...]
    reasons: tuple[str, ...]
    """The reasons why the field is unbounded. Empty if it is bounded."""

    @property
    def hops(self) -> int | None:
        """The number of hops that the outputs depend on, or None if the field is unbounded."""
        return None if self.reasons else self.local_hops


class _HopBound(NamedTuple):
    """The maximum hop distance from the seeds to each endpoint of the required edges. For nodes, both are equal."""

    src: int = 0
    dst: int = 0

    def get_endpoint_bound(self, endpoint: str) -> "_HopBound":
        """Returns the bound for the nodes at `endpoint` ("src" or "dst") of the required edges."""
        return _HopBound(getattr(self, endpoint), getattr(self, endpoint))

    def swap_endpoints(self) -> "_HopBound":
        return _HopBound(self.dst, self.src)


_OPPOSITE_ENDPOINT = {"src": "dst", "dst": "src"}
_BATCH_STATISTICS_REASON = "statistics of the whole batch, as `BatchNorm` takes in training, depend on every row"
_SPECTRUM_REASON = "`laplacian_eigen` depends on the whole graph"
_UNBOUNDED_REASONS = {
    "pairs": "`pairs` joins all nodes of a graph",
    "radius": "`radius` joins nodes that are near in space, however many hops apart",
    "knn": "`knn` chooses neighbours among all nodes of a graph",
    "eigenvectors": _SPECTRUM_REASON,
    "eigenvalues": _SPECTRUM_REASON,
    "total": _BATCH_STATISTICS_REASON,
    "size": _BATCH_STATISTICS_REASON,
    "ids": "`node_id` and `edge_id` change when a subgraph is renumbered",
}


def _resolve_input_endpoint(edge_set: Value, endpoint: str) -> tuple[Value, str]:
    """Returns the edge set from which `edge_set` is derived, and the endpoint there that corresponds to `endpoint`."""
    lineage = get_lineage(edge_set)
    reversal_count = sum(x.info.derivation == "reversal" for x in lineage)
    return lineage[-1], _OPPOSITE_ENDPOINT[endpoint] if reversal_count % 2 else endpoint


class _DemandAnalysis:
    """The state of the backward analysis: a hop bound for each required value, and the receptive field so far."""

    def __init__(self) -> None:
        self.bounds: dict[Value, _HopBound] = {}
        self.steps: set[Step] = set()
        self.reasons: dict[str, None] = {}
        self.hops = self.feature_hops = 0

    def require_rows(self, bound: _HopBound, *values: Value) -> None:
        """Records that the rows of `values` within `bound` are required, widening any earlier bound."""
        for x in values:
            self.bounds[x] = _HopBound(*map(max, self.bounds.get(x, bound), bound))

    def mark_unbounded(self, reason: str) -> _HopBound:
        """Records `reason` why the field is unbounded, and returns a zero bound so that the analysis continues."""
        self.reasons[reason] = None
        return _HopBound()

    def add_hop(self, edge_set: Value, endpoint: str, depth: int) -> _HopBound:
        """Adds the edges of `edge_set` whose `endpoint` is within `depth` hops to the field; returns their bound."""
        input_edges, input_endpoint = _resolve_input_endpoint(edge_set, endpoint)
        if not input_edges.info.is_input:
            return _HopBound()  # The rule of the edge set's op records why the field is unbounded.
        self.steps.add(Step(input_edges.attrs["name"], input_endpoint == "dst"))
        self.hops = max(self.hops, depth + 1)
        return _HopBound(**{endpoint: depth, _OPPOSITE_ENDPOINT[endpoint]: depth + 1})

    def bound_target_rows(self, index: Value, bound: _HopBound) -> _HopBound:
        """Returns the bound for the rows that `index` points to, given the `bound` for the rows of `index`."""
        if index.op in _OPPOSITE_ENDPOINT:
            return bound.get_endpoint_bound(index.op)
        if index.op in ("origin", "place", "ids"):
            return (
                bound.swap_endpoints()
                if index.op == "origin" and index.row_domain.info.derivation == "reversal"
                else bound
            )
        if index.target.category in ("graphs", "table"):
            return _HopBound()
        return self.mark_unbounded(f"how far an index from `{index.op}` reaches is not known")

    def bound_segment_rows(self, index: Value, bound: _HopBound) -> _HopBound:
        """Returns the bound for all rows that `index` maps to the target rows within `bound`."""
        if index.op in _OPPOSITE_ENDPOINT:
            return self.add_hop(index.row_domain, index.op, bound.dst)
        if index.op == "place":
            # The new self-loop of a node replaces all its original self-loops.
            self.add_hop(index.row_domain, "dst" if bound.dst <= bound.src else "src", min(bound))
        if index.op in ("origin", "place", "ids"):
            return self.bound_target_rows(index, bound)
        if index.target.category == "graphs":
            return self.mark_unbounded("a readout ranges over the whole graph")
        return self.mark_unbounded(f"which rows an index from `{index.op}` groups is not known")

    def require_index(self, index: Value, bound: _HopBound) -> None:
        """Requires `index` within `bound` for use as an index. Any other use reads its entries as numbers."""
        self.require_rows(bound, index.args[0] if index.op in ("ids", *_OPPOSITE_ENDPOINT) else index)


_DemandRule = Callable[[_DemandAnalysis, Value, _HopBound], None]


def _propagate_same_rows(analysis: _DemandAnalysis, y: Value, bound: _HopBound) -> None:
    analysis.require_rows(bound, *y.args)


def _propagate_input(analysis: _DemandAnalysis, y: Value, bound: _HopBound) -> None:
    """Records the distance at which the input `y` is read, if it is a node input."""
    if y.domain and y.domain.category == "nodes":
        analysis.feature_hops = max(analysis.feature_hops, bound.dst)


def _propagate_gather(analysis: _DemandAnalysis, y: Value, bound: _HopBound) -> None:
    x, index = y.args
    analysis.require_index(index, bound)
    analysis.require_rows(analysis.bound_target_rows(index, bound), x)


def _make_segment_rule(index_position: int, per_element: bool = False) -> _DemandRule:
    """Returns the rule for a segment op whose operand `index_position` is the segment index.

    `per_element` states that the op has a result for each row, as softmax does, and not one for each segment.
    """

    def propagate_bound(analysis: _DemandAnalysis, y: Value, bound: _HopBound) -> None:
        index = y.args[index_position]
        segment_bound = analysis.bound_target_rows(index, bound) if per_element else bound
        element_bound = analysis.bound_segment_rows(index, segment_bound)
        if per_element:
            element_bound = _HopBound(*map(max, element_bound, bound))
        analysis.require_index(index, element_bound)
        for x in y.args[:index_position] + y.args[index_position + 1 :]:
            analysis.require_rows(element_bound if x.domain is index.row_domain else segment_bound, x)

    return propagate_bound


def _propagate_match(analysis: _DemandAnalysis, y: Value, bound: _HopBound) -> None:
    """Propagates `bound` through `match`. The edges between two required nodes are incoming edges of one of them."""
    x, *endpoints = y.args
    source_bound = _HopBound(
        **{
            source_endpoint.op: getattr(bound, target_endpoint.op)
            for source_endpoint, target_endpoint in zip(endpoints[:2], endpoints[2:], strict=True)
        }
    )
    endpoint = "dst" if _resolve_input_endpoint(x.row_domain, "dst")[1] == "dst" else "src"
    analysis.add_hop(x.row_domain, endpoint, getattr(source_bound, endpoint))
    analysis.require_rows(source_bound, x, x.row_domain)
    analysis.require_rows(bound, y.row_domain)


def _propagate_sample(analysis: _DemandAnalysis, y: Value, bound: _HopBound) -> None:
    analysis.require_rows(bound, y.args[0])
    analysis.require_rows(analysis.add_hop(y.args[0], "dst", bound.dst), y.args[0])


def _propagate_random_walk(analysis: _DemandAnalysis, y: Value, bound: _HopBound) -> None:
    analysis.require_rows(analysis.add_hop(y.args[0], "src", bound.dst + y.attrs["k"] - 1), y.args[0])


def _propagate_equality(analysis: _DemandAnalysis, y: Value, bound: _HopBound) -> None:
    """Propagates `bound` through `eq`. `src == dst` is independent of node numbering and requires only the edges."""
    analysis.require_rows(bound, *([y.row_domain] if {x.op for x in y.args} == set(_OPPOSITE_ENDPOINT) else y.args))


def _reject_numeric_endpoint(analysis: _DemandAnalysis, y: Value, bound: _HopBound) -> None:
    analysis.mark_unbounded("`src` and `dst`, used as numbers, change when a subgraph is renumbered")


_SAME_ROW_OPS = """param const seed dropout spread checked as_rows as_table table_rows nodes graphs edges batch
self_loops filter distance place"""
_RULES: dict[str, _DemandRule] = {
    **dict.fromkeys(_SAME_ROW_OPS.split(), _propagate_same_rows),
    **dict.fromkeys(["reduce", "mean", "peak"], _make_segment_rule(1)),
    **dict.fromkeys(["count", "fold"], _make_segment_rule(0)),
    **dict.fromkeys(["softmax", "rank"], _make_segment_rule(1, per_element=True)),
    **dict.fromkeys(["position", "scan"], _make_segment_rule(0, per_element=True)),
    **dict.fromkeys(_OPPOSITE_ENDPOINT, _reject_numeric_endpoint),
    "kth": _make_segment_rule(2),
    "input": _propagate_input,
    "gather": _propagate_gather,
    "match": _propagate_match,
    "sample": _propagate_sample,
    "random_walk": _propagate_random_walk,
    "eq": _propagate_equality,
    "origin": _propagate_same_rows,
    "reverse": lambda analysis, y, bound: analysis.require_rows(bound.swap_endpoints(), *y.args),
    "random": lambda analysis, y, bound: analysis.require_rows(bound, *filter(None, [y.domain])),
}


def _propagate_default(analysis: _DemandAnalysis, y: Value, bound: _HopBound) -> None:
    """Propagates `bound` to the operands of a row-wise op `y`; any other op makes the field unbounded."""
    if y.op_category not in ("element", "row"):
        bound = analysis.mark_unbounded(_UNBOUNDED_REASONS.get(y.op, f"how far `{y.op}` reaches is not known"))
    analysis.require_rows(bound, *y.args)


def receptive_field(program: Program, training: bool = False) -> ReceptiveField:
    """Returns the joint receptive field of all outputs of `program`, whether optional inputs are passed or omitted."""
    program = generalize_optional_inputs(program).specialize_mode(training)
    program = program.rewrite_values(lambda roots: decompose_ops(roots, lambda value: value.op == "grad"))
    analysis = _DemandAnalysis()
    analysis.require_rows(_HopBound(), *(port.value for port in program.outputs))
    for y in reversed(program.instructions):
        if y in analysis.bounds:
            _RULES.get(y.op, _propagate_default)(analysis, y, analysis.bounds[y])
    return ReceptiveField(analysis.hops, analysis.feature_hops, tuple(sorted(analysis.steps)), tuple(analysis.reasons))
