"""Properties of indices and values that rewrites, analyses and back ends query. A false result means "not proved"."""

import itertools
from collections.abc import Container

from mpcompile.ir import build as b
from mpcompile.ir.traversal import PredicateSet, topological_sort
from mpcompile.ir.value import Value

COMPARISONS = ("lt", "le", "eq")
LOGICAL_OPS = ("and", "or", "not", "reshape", "transpose", "broadcast", "slice", "spread", "gather")
"""The ops that combine or move the results of comparisons."""

_NON_NEGATIVE_OPS = {"exp", "abs", "relu", "sigmoid", "softplus", "sqrt", "count", "size"}
_SIGN_PRESERVING_OPS = {"add", "mul", "div", "maximum", "cast", "reshape", "broadcast", "spread", "collapse", "total"}
_MIN_POSITIVE_CONSTANT = 1e-30
"""Constants above this count as positive. It is far above the range that float32 rounds to 0."""


def has_smaller_target(index: Value) -> bool:
    """Returns whether the target of `index` is estimated to have fewer rows than its domain."""
    return index.target.info.estimated_row_count < index.row_domain.info.estimated_row_count


def is_surjective(index: Value) -> bool:
    """Returns whether `index` points to every row of its target, so that none of its segments is empty."""
    if index.op not in ("src", "dst"):
        return index.op == "ids"
    return index.row_domain.info.surjective_endpoints[index.op == "dst"]


def is_gather_by(x: Value, index: Value | None) -> bool:
    """Returns whether `x` is a gather by `index`, which is invariant in a loop over one segment of `index`."""
    return x.op == "gather" and x.args[1] is index


def is_never_negative(x: Value, depth: int = 8) -> bool:
    """Returns whether no element of `x` is negative, inspecting at most `depth` levels of its operands."""
    if x.op in ("mul", "contract") and x.args[0] is x.args[1]:
        return x.op == "mul" or len(set(b.get_subscripts(x)[:2])) == 1
    if x.op == "const":
        return bool((b.get_const_array(x) >= 0).all())
    if x.op in ("gather", "reduce", "mean"):
        return bool(depth) and x.attrs.get("kind", "sum") == "sum" and is_never_negative(x.args[0], depth - 1)
    if x.op in _SIGN_PRESERVING_OPS and x.attrs.get("kind", "sum") == "sum":
        return bool(depth) and all(is_never_negative(arg, depth - 1) for arg in x.args)
    return x.op in _NON_NEGATIVE_OPS


def is_positive(x: Value) -> bool:
    """Returns whether `x` is a positive constant plus a non-negative value, and thus positive unless it is NaN."""
    pairs = itertools.permutations(x.args) if x.op == "add" else ()
    return any(
        (b.get_scalar_constant(c) or 0) > _MIN_POSITIVE_CONSTANT and is_never_negative(rest) for c, rest in pairs
    )


def is_constant_per_segment(x: Value, index: Value, varying: Container[Value] = ()) -> bool:
    """Returns whether `x` is constant within each segment of `index`, assuming that the `varying` values are not."""
    leaves = PredicateSet(lambda y: y.domain is None or y.op_category not in ("element", "row") or y in varying)
    return all(
        y.domain is None or y.op == "spread" or is_gather_by(y, index)
        for y in topological_sort([x], leaves)
        if y in leaves
    )


def is_integer_valued(x: Value) -> bool:
    """Returns whether every element of the float value `x` is provably an integer."""
    while x.op in ("reshape", "broadcast", "spread", "gather", "slice", "neg"):
        x = x.args[0]
    return x.op == "cast" or (x.op == "const" and not (b.get_const_array(x) % 1).any())
