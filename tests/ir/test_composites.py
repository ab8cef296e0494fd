"""Tests the composite op matchers on decomposed IR, and checks proved properties against the interpreter."""

from dataclasses import replace

import numpy as np
import pytest

from mpcompile.elaborate.builtins.reduction_scope import AxisScope
from mpcompile.ir import build as b
from mpcompile.ir import composites, make
from mpcompile.ir.interpret import evaluate_values
from mpcompile.ir.properties import is_surjective
from mpcompile.transforms import optimize_program
from tests.support import op_cases as c


def test_softmax_over_segments():
    scores = b.gather(c.X, c.SRC)
    values = optimize_program(c.build_program([make("softmax", scores, c.DST)])).instructions
    [softmax] = filter(None, map(composites.match_softmax, values))
    assert (softmax.scores, softmax.index, softmax.maximum) == (scores, c.DST, make("peak", scores, c.DST))
    assert any(composites.is_segment_normalizer(x, c.DST) for x in values)
    assert not any(composites.is_segment_normalizer(x, c.SRC) for x in values)


def test_softmax_over_features():
    _, denominator = AxisScope(None, c.CUBE.shape, (1,), keepdims=True).softmax(c.CUBE).args
    softmax = composites.match_softmax(denominator)
    assert (softmax.scores, softmax.index, softmax.total.shape) == (c.CUBE, None, (2, 1))


def test_sum_over_other_segments_is_not_a_softmax():
    scores = b.gather(c.X, c.SRC)
    weights = b.pointwise("exp", scores - b.gather(make("peak", scores, c.DST), c.DST))
    assert composites.match_softmax(b.replace_zero(b.reduce(weights, c.DST)))
    assert not composites.match_softmax(b.replace_zero(b.reduce(weights, c.SRC)))


def test_empty_segment_fill():
    maximum = b.reduce(b.gather(c.X, c.SRC), c.DST, "max")
    match = composites.EMPTY_SEGMENT_FILL.match(b.fill_empty_segments(maximum, c.DST, 7))
    assert (match.x, match.index, b.get_scalar_constant(match.fill)) == (maximum, c.DST, 7)
    assert not composites.EMPTY_SEGMENT_FILL.match(b.select(b.count(c.DST) > 1, maximum, 7))


@pytest.mark.parametrize(("spec", "shape", "is_input_major"), [("a,ab->b", (3, 5), True), ("a,ba->b", (5, 3), False)])
def test_linear_map_with_bias(spec, shape, is_input_major):
    weight, bias = b.const(np.ones(shape)), b.const(np.ones(5))
    product = b.contract(c.X, weight, spec)
    assert composites.split_bias(product + bias) == (product, bias)
    assert composites.split_bias(product + product) == (product + product, None)
    assert composites.match_linear(product) == (c.X, weight, is_input_major)


def test_typed_matmul():
    matrices = b.lookup(b.const(np.ones((4, 3, 5))), b.count(c.DST), "w")
    match = composites.TYPED_MATMUL.match(b.contract(c.X, matrices, "a,ab->b"))
    assert (match.x, match.table, match.types) == (c.X, *matrices.args)
    assert not composites.TYPED_MATMUL.match(b.contract(b.const(np.ones(3)), matrices, "a,ab->b"))


@pytest.mark.parametrize(("axis", "axis_counts"), [(-1, [1]), (0, [])])
def test_layer_normalization_requires_trailing_axes(axis, axis_counts):
    centered = c.CUBE - b.collapse(c.CUBE, "sum", [axis], keepdims=True) / c.CUBE.shape[axis]
    variance = b.collapse(centered * centered, "sum", [axis], keepdims=True) / c.CUBE.shape[axis]
    match = composites.match_normalization(centered / b.pointwise("sqrt", variance + 1e-5))
    assert ([match.axis_count] if match else []) == axis_counts


SAMPLED = make("sample", c.LOOPED, k=1, site=0)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (c.DST, False),
        (b.src(c.LOOPED), True),
        (b.dst(make("pairs", c.N)), True),
        (b.dst(make("reverse", c.LOOPED)), True),
        (b.dst(SAMPLED), True),
        (b.src(SAMPLED), False),
        (b.src(make("reverse", SAMPLED)), True),
        (b.dst(make("reverse", SAMPLED)), False),
        (b.dst(make("sample", c.LOOPED, k=0, site=0)), False),
    ],
)
def test_surjective_index_has_no_empty_segment(index, expected):
    assert is_surjective(index) == expected
    feed = c.sample_inputs(c.build_program([b.count(index)]), c.GRAPHS["batch"])
    assert evaluate_values([b.count(index)], replace(feed, training=True))[0].all() == expected
