"""Implements the rules by which values of different domains and shapes are combined."""

from typing import Any

import numpy as np

from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.static_values import describe_value, format_domain
from mpcompile.elaborate.type_checks import to_tensor
from mpcompile.ir import Value
from mpcompile.ir import build as b


def get_domain_level(domain: Value | None) -> int:
    """Returns the granularity of `domain`: 0 for None, 1 for graphs, 2 for nodes and 3 for edges."""
    return 0 if domain is None else {"graphs": 1, "nodes": 2}.get(domain.info.category, 3)


def is_per_set(frame: CallFrame, x: Value) -> bool:
    """Returns whether `x` has one row per current set, and so is implicitly broadcast to the sets' elements.

    In a statement, that holds only for values computed from the results of that statement's set functions.
    """
    if frame.set_context.index:
        return x.domain is frame.set_context.index.target
    stack, seen = [x] if frame.set_context.results else [], set()
    while stack:
        if (value := stack.pop()) in frame.set_context.results:
            return True
        if value not in seen:
            seen.add(value)
            stack.extend(arg for arg in value.args if arg.domain is x.domain)
    return False


def move_to_domain(frame: CallFrame, x: Value, domain: Value | None) -> Value:
    """Returns `x` on `domain`, or raises if no implicit conversion exists. An `x` without a domain is unchanged."""
    if x.domain is None or x.domain is domain:
        return x
    if domain and x.domain.category == "graphs":
        return b.gather(x, b.batch(domain))
    if domain and get_domain_level(domain) == 3 and x.domain is domain.endpoints[1] and is_per_set(frame, x):
        return b.gather(x, b.dst(domain))
    expected = f"on `{format_domain(domain)}`" if domain else "without a domain"
    raise ElaborationError(
        "domain",
        f"a value {expected} is needed here, but this is {describe_value(x)}",
        get_domain_hint(x.domain, domain),
    )


def broadcast_to_domain(frame: CallFrame, x: Value, domain: Value | None) -> Value:
    """Like `move_to_domain`, but also broadcasts an `x` without a domain to the rows of `domain`."""
    return b.spread(move_to_domain(frame, x, domain), domain)


def get_domain_hint(source: Value | None, target: Value | None) -> str:
    """Returns a hint on how to convert a value from the domain `source` to `target`, or an empty string."""
    match get_domain_level(source), get_domain_level(target):
        case 2, 3:
            return "a node value reaches an edge as `h[src]` or `h[dst]`"
        case 3, 2:
            return "bring edge values to nodes with a set function: `aggregate a = sum(m)`"
        case 3, 3:
            return "`carry(w)` brings an edge value to the statement's edge set"
        case 2, 2:
            return "two node sets meet only along an edge set that joins them"
        case _, 1:
            return "bring values to their graph with a set function: `readout g = sum(h)`"
    return ""


def unify_domains(frame: CallFrame, *operands: Any) -> list[Value]:
    """Returns `operands` as tensors, moved to the finest of their domains."""
    values = [to_tensor(value) for value in operands]
    finest = max(values, key=lambda x: get_domain_level(x.domain))
    moved = []
    for x in values:
        try:
            moved.append(move_to_domain(frame, x, finest.domain))
        except ElaborationError as error:
            first, second = sorted([x, finest], key=values.index)
            message = f"{describe_value(first)} and {describe_value(second)} live on different domains"
            raise ElaborationError("domain", message, error.fix) from None
    return moved


def align_operands(frame: CallFrame, *operands: Any) -> list[Value]:
    """Returns the `operands` of an elementwise operation on one domain. Raises unless their shapes broadcast."""
    values = unify_domains(frame, *operands)
    for i, x in enumerate(values):
        for y in values[i + 1 :]:
            _check_shapes(x, y)
    return values


def _check_shapes(x: Value, y: Value) -> None:
    short, long = sorted([x.shape, y.shape], key=len)
    if x.domain and y.domain and len(short) != len(long) and short not in ((), (1,)):
        missing = ["None"] * (len(long) - len(short))
        existing = [":"] * len(short)
        aligns_left = long[: len(short)] == short or long[-1] not in (1, short[-1])
        index = ", ".join(existing + missing if aligns_left else missing + existing)
        fix = f"say which axes match by adding the missing ones, as in `x[{index}]`"
        raise ElaborationError("shape", f"{describe_value(x)} and {describe_value(y)} differ in rank", fix)
    try:
        np.broadcast_shapes(x.shape, y.shape)
    except ValueError:
        message = f"the shapes of {describe_value(x)} and {describe_value(y)} do not broadcast"
        raise ElaborationError("shape", message, "counted from the last axis, sizes must be equal or 1") from None


def resolve_statement_edges(frame: CallFrame, subject: str) -> Value:
    """Returns the edge set of the current `message` or `aggregate`. Errors say that `subject` needs it."""
    set_context = frame.set_context
    if set_context.keyword not in ("message", "aggregate"):
        fix = "an aggregator sees only its arguments: pass it what it needs" if set_context.index else ""
        raise ElaborationError("placement", f"{subject} exists only in `message` and `aggregate`", fix)
    if set_context.edges is None and set_context.is_ambiguous:
        message = "this statement must say which edges it runs over, since the body names more than `edges`"
        raise ElaborationError("domain", message, f"write `{set_context.keyword} name over E = ...`")
    set_context.edges = set_context.edges or frame.resolve_edges()
    return set_context.edges
