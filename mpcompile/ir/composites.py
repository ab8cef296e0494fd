"""Matchers for composite operations in their decomposed form, shared by the rewrites and all back ends.

These operations are decomposed early, so that the rewrites and the scheduler can move their sums and products. A pass
that emits one of them as a unit uses the matcher here, and adds only its own profitability conditions.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.value import Value, make

# Softmax

NONZERO_SUM = p.select(p.eq("total", 0), 1, "total").require(lambda y: y.type == y.args[2].type)
"""Matches the result of `build.replace_zero(total)`."""
_SEGMENT_NORMALIZER = p.optional("reshape", 1 / NONZERO_SUM)
_AXIS_MAXIMUM = p.collapse(p.detach("scores"), kind="max").bind("maximum")
_AXIS_WEIGHTS = p.exp("scores" - p.select(p.eq("maximum", -math.inf), 0, _AXIS_MAXIMUM))


def make_shifted_scores_pattern(maximum_ops: str | Iterable[str] = "peak") -> p.Pattern:
    """Returns a pattern for `scores` minus their per-segment `maximum`, whose op is one of `maximum_ops`."""
    return "scores" - p.gather(p.op(maximum_ops, "scores", "index").bind("maximum"), "index")


SHIFTED_SCORES = make_shifted_scores_pattern()


@dataclass(frozen=True)
class Softmax:
    """The components of a softmax `weights / replace_zero(total)`, where `weights` is `exp(scores - shift)`."""

    scores: Value
    index: Value | None
    """The index of a softmax over segments, or None for one over feature axes."""
    maximum: Value
    """The reduction of `scores` from which the shift is computed."""
    weights: Value
    total: Value

    @property
    def shifted_scores(self) -> Value:
        return self.weights.args[0]

    @property
    def shift(self) -> Value:
        return self.shifted_scores.args[1]


def match_softmax_sum(total: Value, shifted_scores: p.Pattern = SHIFTED_SCORES) -> Softmax | None:
    """Returns the softmax whose sum of weights is `total`. Over segments, its exponents match `shifted_scores`."""
    if match := p.reduce(p.exp(shifted_scores), "index", kind="sum").match(total):
        return Softmax(match.scores, match.index, match.maximum, total.args[0], total)
    match = p.collapse(_AXIS_WEIGHTS, kind="sum").match(total)
    if match and match.maximum.attrs["axes"] == total.attrs["axes"]:
        return Softmax(match.scores, None, match.maximum, total.args[0], total)
    return None


def match_softmax(denominator: Value, shifted_scores: p.Pattern = SHIFTED_SCORES) -> Softmax | None:
    """Returns the softmax whose `replace_zero(total)` is `denominator`."""
    match = NONZERO_SUM.match(denominator)
    return match_softmax_sum(match.total, shifted_scores) if match else None


def is_segment_normalizer(x: Value, index: Value) -> bool:
    """Returns whether `x` is the reciprocal of a sum over each segment of `index`, or 1 where that sum is 0."""
    match = _SEGMENT_NORMALIZER.match(x)
    return bool(match and p.reduce("_", "index", kind="sum").match(match.total, index=index))


# Empty segments

IS_NONEMPTY = p.optional("reshape", p.lt(0, p.count("index"))).require(lambda y: y.row_numel == 1)
"""Matches the per-segment test of whether a segment of `index` has a row."""
EMPTY_SEGMENT_FILL = p.select(IS_NONEMPTY, "x", "fill").require(lambda y: y.type == y.args[1].type)
"""Matches the result of `build.fill_empty_segments(x, index, fill)`, where `x` is not broadcast."""


# Matmuls

TYPED_MATMUL = p.contract(p.capture("x", lambda x: x.domain), p.gather(p.as_rows().bind("table"), "types"))
"""Matches `x @ table[types]`, which contracts each row of `x` with the row of `table` for its type."""


class Linear(NamedTuple):
    """A contraction of the last axis of `x` with a matrix that has no domain."""

    x: Value
    weight: Value
    is_input_major: bool
    """Whether `weight` has the shape `[inputs, outputs]`, and not `[outputs, inputs]`."""


def match_linear(y: Value) -> Linear | None:
    """Returns the operands of `y` if it is a linear map of a last axis, whichever of them comes first."""
    if y.op != "contract":
        return None
    left, right, out = b.get_subscripts(y)
    for (x, weight), x_axes, weight_axes in ((y.args, left, right), (y.args[::-1], right, left)):
        maps_last_axis = len(weight_axes) == 2 and x_axes and out and x_axes[:-1] == out[:-1]
        if maps_last_axis and not weight.domain and {*weight_axes} == {x_axes[-1], out[-1]}:
            return Linear(x, weight, weight_axes[0] == x_axes[-1])
    return None


def split_bias(y: Value) -> tuple[Value, Value | None]:
    """Returns `x` and `bias` if `y` adds a vector without a domain to the last axis of `x`, else `y` and None."""
    if y.op == "add" and not y.args[1].domain and y.args[1].shape == y.args[0].shape[-1:]:
        return y.args[0], y.args[1]
    return y, None


# Normalisation

_NORMALIZATION = (("x" - p.capture("mean")).bind("centered")) / p.sqrt(p.add("variance", "epsilon"))
_MEAN = p.op(["total", "collapse"], "x").bind("total") / "count"


class Normalization(NamedTuple):
    """The components of a normalisation `(x - mean) / sqrt(variance + epsilon)`."""

    x: Value
    mean: Value
    variance: Value
    epsilon: float
    statistics: Literal["parameters", "rows", "features"]
    """The source of `mean` and `variance`: parameters, all rows of `x`, or its last `axis_count` axes."""
    axis_count: int = 1


def match_normalization(y: Value) -> Normalization | None:
    """Returns the components of `y` if it is a layer normalisation, or a batch normalisation of vectors.

    Batch normalisation is matched in both training and evaluation mode.
    """
    match = _NORMALIZATION.match(y)
    epsilon = b.get_scalar_constant(match.epsilon) if match else None
    if not match or epsilon is None or not y.domain or match.x.type != y.type or not y.row_numel:
        return None
    x, mean, variance = match.x, match.mean, match.variance
    if mean.op == variance.op == "param" and mean.shape == variance.shape == x.shape == (x.row_numel,):
        return Normalization(x, mean, variance, epsilon, "parameters")
    average = _MEAN.match(mean, x=x)
    if not average or variance is not average.total.with_operands(match.centered * match.centered) / average.count:
        return None
    total, count = average.total, average.count
    if total.op == "total":
        row_count = b.pointwise("maximum", b.cast(make("size", x.row_domain), "float"), 1)
        return Normalization(x, mean, variance, epsilon, "rows") if len(x.shape) == 1 and count is row_count else None
    reduced_shape = total.shape[total.attrs["axes"][0] :]
    if (
        total.attrs["kind"] != "sum"
        or math.prod(reduced_shape) != 1
        or b.get_scalar_constant(count) != x.row_numel // total.row_numel
    ):
        return None
    return Normalization(x, mean, variance, epsilon, "features", len(reduced_shape))
