"""Rewrites that depend on the costs of ONNX operators, or on the values of the weights.

In onnxruntime a `Where` costs as much as four additions, and a `Concat` of features as much as one.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from mpcompile.backends.onnx.reductions import is_extremum
from mpcompile.backends.onnx.segment_matmul import make_grid_index
from mpcompile.ir import OPS, InterpreterInputs, Type, Value, make
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.composites import (
    EMPTY_SEGMENT_FILL,
    SHIFTED_SCORES,
    Linear,
    make_shifted_scores_pattern,
    match_linear,
    match_softmax,
    split_bias,
)
from mpcompile.ir.interpret import evaluate_values
from mpcompile.ir.ops.reducers import get_identity
from mpcompile.ir.ops.tensor import get_concat_bounds
from mpcompile.ir.stages import ONNX
from mpcompile.ir.traversal import PredicateSet, substitute_values, topological_sort
from mpcompile.ir.value import Op
from mpcompile.transforms.algebra import is_linear_map, sum_terms
from mpcompile.transforms.pass_manager import Pass, make_rewrite_pass
from mpcompile.transforms.rewriter import GreedyRewriter, Replace, Rewriter, RewriteRule, rule

Weights = Mapping[str, np.ndarray]

# affine(x, matrix, bias; transposed): a linear op on one vector per row, plus its bias.
ONNX.register_op(Op("affine", lambda x, matrix, bias, transposed: Type("float", bias.shape, x.row_domain), None))
# shift(x, index): a softmax maximum that is only subtracted from x, so any finite number may replace -inf.
ONNX.register_op(Op("shift", lambda x, index: OPS["peak"].infer_type(x, index), None, category="set"))

ANY_SHIFTED_SCORES = make_shifted_scores_pattern(["peak", "shift"])


def _evaluate_constant(weights: Weights, x: Value) -> np.ndarray | None:
    """Returns the array of `x` if it depends only on constants and `weights`, or else None."""
    if not all(y.args or y.op in ("const", "param") or y.category == "table" for y in topological_sort([x])):
        return None
    return np.asarray(evaluate_values([x], InterpreterInputs({}, parameters=weights))[0])


def _get_empty_segment_value(x: Value, index: Value) -> Value | None:
    """Returns the uniform value of `x` in an empty segment of `index`, or None if it depends on other per-row data."""
    boundary, empty_values = (
        PredicateSet(lambda y: not y.domain or y.op == "spread" or y.op_category not in ("element", "row")),
        {},
    )
    for y in (y for y in topological_sort([x], boundary) if y in boundary):
        if y.op in ("count", "reduce") and y.args[-1] is index:
            empty_values[y] = b.broadcast(b.const(get_identity(y.attrs.get("kind", "sum"), y.dtype), y.dtype), y.shape)
        elif y.op == "spread" or not (y.domain or y.dtype == "domain"):
            empty_values[y] = y.args[0] if y.domain else y
        else:
            return None
    return substitute_values([x], empty_values)[0]


def _strip_redundant_fill(weights: Weights, y: Value, signed_zeros: bool) -> Value:
    """Returns `y` without its fill of empty segments if they already have the fill value, or else `y` itself.

    With `signed_zeros`, 0.0 and -0.0 count as different.
    """
    match = EMPTY_SEGMENT_FILL.match(y)
    empty = _get_empty_segment_value(match.x, match.index) if match and y.dtype == "float" else None
    actual, expected = (
        (_evaluate_constant(weights, empty), _evaluate_constant(weights, y.args[2])) if empty else (None, None)
    )
    if actual is None or expected is None or (actual != expected).any():
        return y
    return y if signed_zeros and (np.signbit(actual) != np.signbit(expected)).any() else y.args[1]


def _remove_redundant_fill(weights: Weights, _: Rewriter, y: Value) -> Value:
    """Removes a redundant fill of empty segments from `y` or, if `y` is an addition, from its operands."""
    if y.op == "add":
        return y.with_operands(*(_strip_redundant_fill(weights, x, False) for x in y.args))
    return _strip_redundant_fill(weights, y, True)


def _remove_unit_factor(weights: Weights, _: Rewriter, y: Value, factor: Value, x: Value) -> Value | None:
    """Rewrites `factor * x` to `x` if the scalar `factor` is 1 for these `weights`."""
    return (
        x
        if x.domain and not factor.domain and factor.row_numel == 1 and _evaluate_constant(weights, factor) == 1
        else None
    )


def _is_finite_bias(weights: Weights, bias: Value) -> bool:
    """Returns whether `bias` is uniform, and finite for these `weights`."""
    numbers = None if bias.domain else _evaluate_constant(weights, bias)
    return numbers is not None and bool(np.isfinite(numbers).all())


_BIASED = p.add("x", "bias").bind("biased")


def _hoist_bias_from_extremum(
    weights: Weights, rewriter: GreedyRewriter, y: Value, x: Value, bias: Value, biased: Value, index: Value
) -> Value | None:
    """Rewrites the segment extremum of `x + bias` to the extremum of `x`, plus the finite `bias`."""
    if y.attrs["kind"] not in ("max", "min") or y.dtype != "float" or rewriter.is_shared(biased):
        return None
    return y.with_operands(x, index) + bias if _is_finite_bias(weights, bias) else None


def _hoist_bias_from_fill(
    weights: Weights, rewriter: GreedyRewriter, y: Value, condition: Value, x: Value, bias: Value, biased: Value
) -> Value | None:
    """Rewrites `select(condition, x + bias, 0)` to `select(condition, x, -bias) + bias` for an extremum `x`.

    The fill value for empty segments can then be fused into the extremum.
    """
    if not is_extremum(x) or rewriter.is_shared(biased) or not _is_finite_bias(weights, bias):
        return None
    return b.select(condition, x, -bias) + bias


_SEGMENT_TOTALS = p.gather(p.reduce("code", "index", kind="sum"), "index")
_DOT_WITH_TOTALS = p.collapse(p.commutative("code" * _SEGMENT_TOTALS), kind="sum")


def _count_equal_keys(weights: Weights, _: Rewriter, y: Value, code: Value, index: Value) -> Value | None:
    """Rewrites `dot(code, sum(code))`, where `code` is a key's one-hot code, to the segment's count of that key."""
    if y.dtype != "float" or y.row_numel != 1:
        return None
    boundary = PredicateSet(lambda z: z.op in ("gather", "spread") or z.op_category not in ("element", "row"))
    reads = [z for z in topological_sort([code], boundary) if z in boundary and z.domain]
    if len(reads) != 1 or reads[0].op != "gather" or reads[0].args[0].row_domain.category != "table":
        return None
    table, key = reads[0].args
    codes = _evaluate_constant(weights, substitute_values([code], {reads[0]: table})[0])
    if codes is None or not np.array_equal(codes, np.eye(len(codes))):
        return None
    cell = make_grid_index(index, key)
    return b.cast(b.gather(b.count(cell), cell), "float")


@rule(SHIFTED_SCORES)
def _relax_softmax_shift(
    rewriter: GreedyRewriter, y: Value, scores: Value, maximum: Value, index: Value
) -> Value | None:
    """Replaces a softmax maximum that is only subtracted from `scores` with the cheaper `shift` op."""
    if rewriter.is_shared(maximum) or rewriter.is_shared(y.args[1]):
        return None
    return scores - b.gather(make("shift", scores, index), index)


@rule(p.select())
def _clamp_softmax_denominator(_: Rewriter, y: Value) -> Value | None:
    """Rewrites a segment softmax's guarded denominator to `maximum(sum, 1)`: the sum has a term of 1 unless it is 0."""
    softmax = match_softmax(y, ANY_SHIFTED_SCORES)
    return b.pointwise("maximum", softmax.total, 1) if softmax and softmax.index else None


def _match_vector_linear(y: Value) -> Linear | None:
    """Returns the operands of `y` if it is a linear op on one vector per row, or else None."""
    linear = match_linear(y)
    return linear if linear and is_linear_map(y) and len(y.shape) == 1 and linear.weight.row_numel else None


def _get_weight_matrix(y: Value) -> Value | None:
    """Returns the `[inputs, outputs]` weights of `y` if it is a linear op on one vector per row, or else None."""
    linear = _match_vector_linear(y)
    return b.transpose(linear.weight, (0, 1) if linear.is_input_major else (1, 0)) if linear else None


def _multiply_by_matrix(x: Value, matrix: Value) -> Value:
    return b.contract(x, matrix, "a,ab->b" if len(x.shape) == 1 else "ab,bc->ac")


@rule(p.contract("x"))
def _compose_linears(rewriter: GreedyRewriter, y: Value, x: Value) -> Value | None:
    """Merges two consecutive linear ops into one, unless the inner width is so small that this adds multiplications."""
    second = _get_weight_matrix(y)
    inner, bias = split_bias(x)
    first = _get_weight_matrix(inner)
    if not (first and second and inner.shape == x.shape) or rewriter.is_shared(x) or rewriter.is_shared(inner):
        return None
    if inner.args[0].row_numel * y.row_numel >= first.row_numel + second.row_numel:
        return None
    product = _multiply_by_matrix(inner.args[0], _multiply_by_matrix(first, second))
    return product + _multiply_by_matrix(bias, second) if bias else product


@rule(p.contract(p.concat().bind("x")))
def _distribute_linear_over_concat(rewriter: GreedyRewriter, y: Value, x: Value) -> Value | None:
    """Rewrites a linear op on the concatenation `x` to a sum of linear ops on its parts, if a part is wide.

    Adding narrow products costs less than concatenating wide operands.
    """
    matrix = _get_weight_matrix(y)
    if not matrix or rewriter.is_shared(x) or max(part.row_numel for part in x.args) < 2 * y.row_numel:
        return None
    spans = zip(x.args, get_concat_bounds(x), strict=True)
    return sum_terms(
        (1, _multiply_by_matrix(part, b.narrow(matrix, 0, *span))) for part, span in spans if part.row_numel
    )


@rule(p.contract(p.mul().bind("x")))
def _sink_scale_past_linear(rewriter: GreedyRewriter, y: Value, x: Value) -> Value | None:
    """Rewrites `(scale * rows) @ W` to `scale * (rows @ W)` if the result is at most half as wide as `rows`."""
    if not _get_weight_matrix(y) or rewriter.is_shared(x) or x.row_numel < 2 * y.row_numel:
        return None
    scale, rows = sorted(x.args, key=lambda factor: factor.row_numel)
    return scale * y.with_operands(rows, y.args[1]) if scale.row_numel == 1 and rows.domain else None


@rule(p.add())
def _fuse_bias(rewriter: GreedyRewriter, y: Value) -> Value | None:
    """Fuses the addition of a bias and a linear op into one `affine` op.

    onnxruntime does this only where it can infer ranks, which it cannot in loops or after them.
    """
    x, bias = split_bias(y)
    if not bias or rewriter.is_shared(x):
        return None
    terms = x.args if x.op == "add" else (x,)
    for i, term in enumerate(terms):
        if (linear := _match_vector_linear(term)) and term.shape == y.shape and not rewriter.is_shared(term):
            fused = make("affine", *term.args, bias, transposed=not linear.is_input_major)
            return sum_terms((1, part) for part in (*terms[:i], fused, *terms[i + 1 :]))
    return None


def list_peephole_passes(weights: Weights, target: str) -> list[Pass]:
    """Returns the passes for a lowered program whose parameters have the values `weights`."""
    weight_dependent: list[tuple[p.Pattern, Replace]] = [
        (p.select() | p.add(), _remove_redundant_fill),
        (p.select("condition", _BIASED, 0), _hoist_bias_from_fill),
        (p.commutative(p.mul("factor", "x")), _remove_unit_factor),
        (p.reduce(_BIASED, "index"), _hoist_bias_from_extremum),
        (_DOT_WITH_TOTALS, _count_equal_keys),
    ]
    rules = [RewriteRule(pattern, partial(replace, weights)) for pattern, replace in weight_dependent]
    return [
        make_rewrite_pass(
            "peephole",
            ONNX,
            [*rules, _relax_softmax_shift, _clamp_softmax_denominator, _compose_linears],
            GreedyRewriter,
        ),
        make_rewrite_pass(
            "reorder-matmuls", ONNX, [_distribute_linear_over_concat, _sink_scale_past_linear], GreedyRewriter
        ),
        make_rewrite_pass("fuse-bias", ONNX, [_fuse_bias], GreedyRewriter, lambda _: target == "cpu"),
    ]
