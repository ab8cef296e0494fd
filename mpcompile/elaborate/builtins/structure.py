"""Defines the built-ins that construct edge sets or compute values from the graph structure."""

from typing import Any

from mpcompile.elaborate.builtins.registry import builtin, register_builtin
from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.domains import get_domain_level, move_to_domain, resolve_statement_edges
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.static_values import describe_value, format_domain
from mpcompile.elaborate.type_checks import (
    check_limits,
    make_type_error,
    require_edge_set,
    require_integer,
    require_number,
    to_bool,
    to_bool_tensor,
    to_float_tensor,
)
from mpcompile.elaborate.variables import make_distinct_edges
from mpcompile.ir import Value, make
from mpcompile.ir import build as b

_OPERATIONS_PER_WALK_STEP = 40
"""The approximate number of operations that each step of a `random_walk` unrolls to."""


def _resolve_node_set(frame: CallFrame, value: Any) -> Value:
    """Returns the node set `value`, or the default node set of `frame` if `value` is None."""
    if value is not None and not (isinstance(value, Value) and value.category == "nodes"):
        raise make_type_error(value, "the argument", "a node set")
    return value or frame.resolve_nodes()


def _make_edge_ids(frame: CallFrame, edges: Any = None) -> Value:
    if edges is None and frame.set_context.keyword in ("message", "aggregate"):
        edges = resolve_statement_edges(frame, "`edge_id`")
    return make("ids", frame.resolve_edges() if edges is None else require_edge_set(edges, "the argument"))


register_builtin("edges", lambda frame: frame.resolve_edges(), is_called_implicitly=True)
register_builtin("src", lambda frame: b.src(resolve_statement_edges(frame, "`src`")), is_called_implicitly=True)
register_builtin("dst", lambda frame: b.dst(resolve_statement_edges(frame, "`dst`")), is_called_implicitly=True)
register_builtin(
    "pairs", lambda frame, nodes=None: make("pairs", _resolve_node_set(frame, nodes)), is_called_implicitly=True
)
register_builtin(
    "node_id", lambda frame, nodes=None: make("ids", _resolve_node_set(frame, nodes)), is_called_implicitly=True
)
register_builtin("edge_id", _make_edge_ids, is_called_implicitly=True)


def require_homogeneous_edges(value: Any, function: str) -> Value:
    """Returns `value`. Raises unless it is an edge set whose sources and destinations are in one node set."""
    edges = require_edge_set(value, f"the first argument of `{function}`")
    if edges.endpoints[0] is not edges.endpoints[1]:
        ends = " -> ".join(map(format_domain, edges.endpoints))
        raise ElaborationError("domain", f"`{function}` needs edges within one node set, but these are `{ends}`")
    return edges


@builtin
def self_loops(frame: CallFrame, edges: Any) -> Value:
    edges = require_homogeneous_edges(edges, "self_loops")
    return edges if edges.op == "self_loops" else make("self_loops", edges)


@builtin
def reverse(frame: CallFrame, edges: Any) -> Value:
    edges = require_edge_set(edges, "the argument of `reverse`")
    return edges.args[0] if edges.op == "reverse" else make("reverse", edges)


@builtin
def filter_(frame: CallFrame, edges: Any, cond: Any) -> Value:
    edges = require_edge_set(edges, "the first argument of `filter`")
    mask = to_bool_tensor(cond, "the condition of `filter`")
    if mask.row_numel != 1:
        raise ElaborationError("shape", f"`filter` takes one `bool` per edge, but this is {describe_value(mask)}")
    return make("filter", b.spread(b.reshape(move_to_domain(frame, mask, edges), ()), edges))


@builtin
def sample(frame: CallFrame, edges: Any, k: Any) -> Value:
    edges = require_edge_set(edges, "the first argument of `sample`")
    sampled = make("sample", edges, k=require_integer(k, "`k`", 1), site=frame.allocate_rng_stream())
    return sampled if frame.can_train else make_distinct_edges(frame, edges)


def _to_coordinates(value: Any, function: str) -> Value:
    """Returns `value` as a float node value with exactly one feature axis, or raises."""
    x = to_float_tensor(value)
    if get_domain_level(x.domain) != 2 or len(x.shape) > 1:
        raise make_type_error(value, f"the first argument of `{function}`", "a list of features on nodes")
    return b.with_rank(x, 1)


@builtin
def radius(frame: CallFrame, pos: Any, r: Any) -> Value:
    if require_number(r, "`r`") <= 0:
        raise make_type_error(r, "`r`", "positive")
    return make("radius", _to_coordinates(pos, "radius"), r=float(r))


@builtin
def knn(frame: CallFrame, x: Any, k: Any) -> Value:
    return make("knn", _to_coordinates(x, "knn"), k=require_integer(k, "`k`", 1))


@builtin
def degree(frame: CallFrame, edges: Any) -> Value:
    return b.count(b.dst(require_edge_set(edges, "the argument of `degree`")))


@builtin
def distance(frame: CallFrame, edges: Any, max: Any) -> Value:
    edges = require_homogeneous_edges(edges, "distance")
    check_limits(require_integer(max, "`max`", 0) + 2)
    return make("distance", edges, make("pairs", edges.endpoints[0]), limit=max)


@builtin
def random_walk(frame: CallFrame, edges: Any, k: Any) -> Value:
    edges, k = require_homogeneous_edges(edges, "random_walk"), require_integer(k, "`k`", 1)
    frame.consume_budget(_OPERATIONS_PER_WALK_STEP * k)
    return make("random_walk", edges, k=k)


@builtin
def laplacian_eigen(frame: CallFrame, edges: Any, k: Any, normalized: Any = False) -> list[Value]:
    edges = require_homogeneous_edges(edges, "laplacian_eigen")
    attrs = {"k": require_integer(k, "`k`", 1), "normalized": to_bool(normalized)}
    return [make("eigenvectors", edges, **attrs), make("eigenvalues", edges, b.graphs(), **attrs)]
