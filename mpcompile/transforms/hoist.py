"""Rewrite rules that hoist computation from edges to nodes, and from nodes to graphs."""

from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.composites import is_segment_normalizer
from mpcompile.ir.properties import has_smaller_target, is_surjective
from mpcompile.transforms.algebra import FLOAT_SEGMENT_SUM, flatten_product, multiply_factors
from mpcompile.transforms.rewriter import GreedyRewriter, rule
from mpcompile.transforms.simplify import ROW_OPS

_CONSTANT_DERIVATIVE_OPS = {"add", "sub", "neg", "reshape", "transpose", "slice", "concat", "cast", "detach", "select"}
_FINITE_DERIVATIVE_AT_ZERO_OPS = {
    "contract",
    "mul",
    "collapse",
    "relu",
    "leaky_relu",
    "elu",
    "silu",
    "gelu",
    "tanh",
    "sigmoid",
}
_GATHERED = p.optional("reshape", p.gather("source", "index"))
_RECIPROCAL = p.div(1, "divisor")


def mask_unused_rows(rewriter: GreedyRewriter, x: Value, index: Value) -> Value:
    """Returns `x`, with zeros in the rows that `index` never reads if a NaN there could reach a gradient."""
    if rewriter.nan_safe and x.dtype == "float" and not is_surjective(index) and (x, index) not in rewriter.masked:
        x = b.fill_empty_segments(x, index)
        rewriter.masked.add((x, index))
    return x


@rule(p.op(ROW_OPS))
def hoist_through_gather(rewriter: GreedyRewriter, y: Value) -> Value | None:
    """Rewrites `f(h[src])` to `f(h)[src]`, unless that increases the features loaded per edge."""
    row_operands = [x for x in y.args if x.domain]
    if not row_operands or any(x.op != "gather" or x.args[1] is not row_operands[0].args[1] for x in row_operands):
        return None
    index = row_operands[0].args[1]
    if not has_smaller_target(index) or (y.row_numel > sum(x.row_numel for x in row_operands) and y.op != "contract"):
        return None
    sources = {x: x.args[0] for x in row_operands}
    if rewriter.nan_safe and y.dtype == "float" and y.op not in _CONSTANT_DERIVATIVE_OPS and not is_surjective(index):
        if y.op not in _FINITE_DERIVATIVE_AT_ZERO_OPS:
            return None
        sources = {x: mask_unused_rows(rewriter, source, index) for x, source in sources.items()}
    result = y.with_operands(*(sources.get(x, x) for x in y.args))
    if all((source, index) in rewriter.masked for source in sources.values()):
        rewriter.masked.add((result, index))
    return b.gather(result, index)


def _match_segment_invariant(x: Value, index: Value) -> Value | None:
    """Returns `x` as one value per segment of `index` if it is constant within each segment, else None."""
    if x.domain is None:
        return x
    if match := _GATHERED.match(x, index=index):
        return b.reshape(match.source, x.shape)
    if (match := _RECIPROCAL.match(x)) and (divisor := _match_segment_invariant(match.divisor, index)):
        return 1 / divisor
    return None


@rule(FLOAT_SEGMENT_SUM)
def hoist_factor_from_segment_sum(rewriter: GreedyRewriter, y: Value, x: Value, index: Value) -> Value | None:
    """Moves the factors of `x` that are constant within each segment of `index` out of the segment sum.

    A division by a value with fewer features becomes a multiplication by its reciprocal.
    """
    if not has_smaller_target(index):
        return None
    parts = [(f, _match_segment_invariant(f, index)) for f in flatten_product(x.args[0] if x.op == "spread" else x)]
    inside = [f for f, outer in parts if outer is None]
    outside = [outer for _, outer in parts if outer]
    if rewriter.nan_safe and not is_surjective(index) and any(f.op == "div" and outer for f, outer in parts):
        return None
    if not outside:
        return b.reduce(multiply_factors(inside), index) if x.op == "div" else None
    summed = b.reduce(multiply_factors(inside), index) if inside else b.count(index)
    if all(is_segment_normalizer(f, index) for f in outside):
        return summed * multiply_factors(outside)
    scaled = summed * multiply_factors(mask_unused_rows(rewriter, f, index) if f.domain else f for f in outside)
    return scaled if is_surjective(index) else b.fill_empty_segments(scaled, index)


RULES = (hoist_through_gather, hoist_factor_from_segment_sum)
