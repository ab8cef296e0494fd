"""Tests each fusion pattern of the eager back end, at the sizes and in the modes that select it."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mpcompile import transforms
from mpcompile.backends.common.runtime.heuristics import Heuristics
from mpcompile.backends.common.runtime.segment_index import SegmentIndex
from mpcompile.backends.common.runtime.spmm import compute_extremum, gather_rows, sum_neighbors, sum_segments
from mpcompile.backends.torch import compile_program, generate_standalone_source, small_graph_variant
from mpcompile.backends.torch import heuristics as torch_heuristics
from mpcompile.ir import build as b
from mpcompile.ir import make
from mpcompile.ir.interpret import interpret_program
from mpcompile.ir.ops.segment import make_shifted_exp
from tests.support import op_cases as c
from tests.support.op_cases import GRAPHS, assert_results_close, build_program, convert_to_arguments, op, sample_inputs
from tests.support.standalone_modules import call_standalone, instantiate_standalone
from tests.support.torch_assertions import assert_derivatives_match

CUBE_SRC, OTHER_DST = b.gather(c.CUBE, c.SRC), b.gather(c.make_input("other", c.N, 2, 3), c.DST)
WIDE = c.make_input("broad", c.N, 16)
SQUARE, GAIN, SHIFT = c.make_param("square", 3, 3), c.make_param("gain", 3), c.make_param("shift", 3)
ROW_COUNT = b.cast(make("size", c.N), "float")
THRESHOLD_OVERRIDES = {
    "few": {},
    "unsorted": {"MIN_THREADED_ROWS": 0},
    "seen_before": {"MIN_THREADED_ROWS": 0, "MIN_SORTED_ROWS": 1, "MIN_USES_BEFORE_SORT": 1},
    "huge": {"MIN_THREADED_ROWS": 0, "MIN_SORTED_ROWS": 1, "ALWAYS_SORTED_ROWS": 1, "MAX_EDGE_ELEMENTS": 0},
}


def apply_linear(x, weight=SQUARE):
    return b.contract(x, weight, "i,oi->o")


def standardise_value(x, average):
    """Returns `x` centred and divided by its standard deviation, where the function `average` computes means."""
    centred = x - average(x)
    return centred / op("sqrt", average(centred * centred) + 0.1)


def average_rows(x):
    return b.total(x) / op("maximum", ROW_COUNT, 1)


def average_features(x):
    return b.collapse(x, "sum", [-1], keepdims=True) / 3


def build_feature_softmax(x):
    maximum = b.collapse(b.detach(x), "max", [-1], keepdims=True)
    weights = op("exp", x - b.select(b.equal(maximum, -math.inf), 0, maximum))
    total = b.collapse(weights, "sum", [-1], keepdims=True)
    return weights / b.select(b.equal(total, 0), 1, total)


def build_edge_network():
    hidden = apply_linear(
        b.concat([b.gather(x, end) for x in (c.X, c.Y) for end in (c.SRC, c.DST)]), c.make_param("wide", 4, 12)
    )
    return b.reduce(apply_linear(op("tanh", hidden + c.BIAS), c.make_param("narrow", 3, 4)) + SHIFT, c.DST)


PATTERNS = {
    "plain": ("sum_neighbors(", b.reduce(CUBE_SRC, c.DST)),
    "weighted": ("sum_neighbors(", b.reduce(CUBE_SRC * c.W, c.DST)),
    "heads": ("sum_neighbors(", b.reduce(CUBE_SRC * b.reshape(c.TIED, [2, 1]), c.DST)),
    "by_feature": ("sum_segments(", b.reduce(CUBE_SRC * b.reshape(c.M, [1, 3]), c.DST)),
    "dot": ("compute_edge_dot(", b.collapse(CUBE_SRC * OTHER_DST, "sum", [1])),
    "contracted": ("compute_edge_dot(", b.contract(CUBE_SRC, OTHER_DST, "hi,hi->")),
    "ties": ("compute_extremum(", b.fill_empty_segments(b.reduce(c.TIED, c.DST, "min"), c.DST, 2.0)),
    "softmax": ("sum_segments(", b.reduce(make("softmax", c.M, c.DST) * b.gather(c.X, c.SRC), c.DST)),
    "slots": ("sum_into_slots(", b.reduce(b.select(b.reshape(c.TIED, [1, 2]) > 0, b.reshape(c.M, [3, 1]), 0), c.DST)),
    "accumulated": ("add_linear_(", apply_linear(op("sin", c.X)) + SHIFT + apply_linear(c.Y)),
    "parts": ("split_with_sizes(", b.narrow(c.X, 0, 0, 1) * b.narrow(c.X, 0, 2, 3)),
    "mixture": ("[..., None]).sum(-2)", b.contract(CUBE_SRC, c.TIED, "hi,h->i")),
    "nan": ("nan_to_num(2.0", b.select(b.equal(c.X, c.X), b.detach(c.X), 2.0) * c.X),
    "attention": ("reciprocal()", b.reduce(make("softmax", c.W, c.DST) * b.gather(WIDE, c.SRC), c.DST)),
    "factors": ("gain'] / params['shift']", c.X * GAIN / SHIFT * c.Y),
    "reciprocal": ("reciprocal()", 1 / (c.X * c.X + 1) + 2),
    "read_again": ("exp_()", op("exp", c.X + c.Y) + 1),
    "batch_norm": ("batch_norm(x, 0.1, params", standardise_value(c.X, average_rows) * GAIN + SHIFT),
    "used_mean": ("batch_norm(x, 0.1)", standardise_value(c.X, average_rows) + average_rows(c.X)),
    "fixed_mean": ("norm[1]", standardise_value(c.X, average_rows) * b.detach(average_rows(c.X))),
    "layer_norm": ("layer_norm(cube, (3,), 0.1, params", standardise_value(c.CUBE, average_features) * GAIN),
    "mapped_batch_norm": ("batch_norm(F.linear(", standardise_value(apply_linear(c.X), average_rows)),
    "set_scores": ("shift_segment_scores(", make("softmax", c.M + c.W, c.DST)),
    "steep_set_scores": ("shift_segment_scores(", make("softmax", c.M + 800, c.DST)),
    "feature_scores": ("shift_axis_scores(", build_feature_softmax(c.X + c.Y)),
    "steep_feature_scores": ("shift_axis_scores(", build_feature_softmax(c.X - 800)),
    "positive_root": (".sqrt()", op("sqrt", b.reduce(c.M * c.M, c.DST) + 0.1)),
    "to_several_axes": (".reshape(3, 8)", b.contract(c.X, c.make_param("stack", 2, 3, 4), "i,hio->ho")),
    "over_several_axes": ("reshape(num_nodes, 6) @", b.contract(c.CUBE, c.make_param("stack", 3, 4, 2), "hi,ioh->o")),
    "size": ("max(num_nodes - 1.0, 1.0)", c.X / op("maximum", ROW_COUNT - 1, 1)),
    "shielded_size": ("u / v", b.where(c.X > 0, c.Y * ROW_COUNT + c.X / op("maximum", ROW_COUNT, 1), 0)),
    "by_size": ("select_branch(2.0 <= num_nodes", b.select(ROW_COUNT >= 2, c.X, c.Y)),
    "edge_network": ("guard_empty_segments(", build_edge_network()),
}
"""For each pattern: a substring that its generated source must contain, and an IR value that it matches."""


@pytest.fixture(params=THRESHOLD_OVERRIDES)
def sizes(request, monkeypatch):
    """Patches the size thresholds with each entry of `THRESHOLD_OVERRIDES` in turn."""
    for name, limit in THRESHOLD_OVERRIDES[request.param].items():
        monkeypatch.setattr(Heuristics, name, limit)
    monkeypatch.setattr(torch_heuristics, "MAX_SMALL_GRAPH_EDGES", 0)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_pattern_appears_in_the_generated_source(pattern):
    text, root = PATTERNS[pattern]
    assert text in generate_standalone_source(build_program([root])).split("\n\n\n")[1]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_results_and_derivatives_match_the_interpreter(pattern, sizes):
    root = PATTERNS[pattern][1]
    run = compile_program(program := build_program([root]))
    for graph in GRAPHS.values():
        feed = sample_inputs(program, graph)
        structure, seed, *tensors = convert_to_arguments(feed)
        with torch.no_grad():
            assert_results_close(run(structure, seed, *tensors), interpret_program(program, feed).values())
        assert_results_close(tensors, [*feed.inputs.values(), *feed.parameters.values()], 0)
    assert_derivatives_match(root, GRAPHS["batch"])


@pytest.mark.parametrize("sizes", ["few", "huge"], indirect=True)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_vmap_works_over_each_argument(pattern, sizes):
    program = build_program([PATTERNS[pattern][1]])
    run, (structure, seed, *tensors) = (
        compile_program(program),
        convert_to_arguments(sample_inputs(program, GRAPHS["batch"])),
    )
    for i, x in enumerate(tensors):

        def f(x, i=i):
            return run(structure, seed, *tensors[:i], x, *tensors[i + 1 :])[0]

        with torch.no_grad():
            torch.testing.assert_close(torch.vmap(f)(torch.stack([x, -x])), torch.stack([f(x), f(-x)]))
    y = f(x)
    cotangents = torch.randn(2, *y.shape, dtype=y.dtype)
    expected = torch.stack([torch.autograd.grad(y, x, g, retain_graph=True)[0] for g in cotangents])
    torch.testing.assert_close(torch.autograd.grad(y, x, cotangents, is_grads_batched=True)[0], expected)


@pytest.mark.parametrize("case", c.NON_FINITE_CASES)
def test_non_finite_inputs_match_the_interpreter(case, sizes):
    program = build_program(c.CASES[case])
    feed = c.inject_non_finite_values(sample_inputs(program, GRAPHS["batch"]))
    with torch.no_grad():
        assert_results_close(
            compile_program(program)(*convert_to_arguments(feed)), interpret_program(program, feed).values()
        )


@pytest.mark.parametrize("pattern", ["plain", "heads", "ties", "slots"])
def test_a_result_can_be_modified_in_place(pattern, sizes):
    program = build_program([PATTERNS[pattern][1]])
    run, (structure, seed, *tensors) = (
        compile_program(program),
        convert_to_arguments(sample_inputs(program, GRAPHS["batch"])),
    )
    losses = run(structure, seed, *tensors)[0].relu_().sum(), run(structure, seed, *tensors)[0].relu().sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, tensors[-1]) for loss in losses))


@pytest.mark.parametrize(("edges", "nodes"), [(3000, 50), (7000, 2**15 - 1), (20_000, 2**15), (40_000, 900)])
def test_sorted_sums_follow_the_content_of_the_index(edges, nodes):
    """The result is bitwise equal however often an index has been used, and so whether or not it has been sorted."""
    x, (src, dst) = torch.randn(nodes, 20), torch.randint(nodes, (2, edges))
    for last in (nodes - 1, 0):
        dst.numpy()[-1] = last
        expected = torch.zeros_like(x).index_add(0, dst, x[src])
        for _ in range(Heuristics.MIN_USES_BEFORE_SORT + 1):
            assert torch.equal(
                sum_neighbors(x, SegmentIndex(src, nodes), segments := SegmentIndex(dst, nodes)), expected
            )
        assert "csr" in segments.get_shared_cache()


@pytest.mark.parametrize("last", [0, 49])
def test_an_index_with_a_sorted_prefix_is_not_assumed_sorted(last):
    x, index = (
        torch.randn(Heuristics.MIN_SORTED_ROWS, 20),
        torch.randint(50, (Heuristics.MIN_SORTED_ROWS,)).sort().values,
    )
    index[-1] = last
    assert torch.equal(sum_segments(x, segments := SegmentIndex(index, 51)), torch.zeros(51, 20).index_add(0, index, x))
    assert segments.is_ascending() == (last == 49)


def test_a_summed_input_can_be_modified_before_backward():
    program = build_program([b.reduce(b.reshape(c.M, [1, 3]), c.DST)])
    structure, seed, m = convert_to_arguments(sample_inputs(program, GRAPHS["batch"]))
    y = compile_program(program)(structure, seed, doubled := m * 2)[0]
    doubled.zero_()
    assert torch.autograd.grad(y.sum(), m)[0].unique().tolist() == [2]


def test_a_softmax_max_with_another_user_stays_the_maximum():
    peak = make("peak", c.M, c.DST)
    program = build_program(
        [make("softmax", c.M, c.DST), op("log", b.reduce(make_shifted_exp(c.M, c.DST), c.DST)) + peak]
    )
    feed = sample_inputs(program, GRAPHS["batch"])
    assert_results_close(
        compile_program(program)(*convert_to_arguments(feed)), interpret_program(program, feed).values()
    )


@pytest.mark.parametrize("learned", [False, True])
def test_normalization_with_fixed_statistics_is_fused(learned):
    variance = c.make_param("variance", 3)
    program = build_program([(c.X - SHIFT) / op("sqrt", variance + 0.1) * GAIN])
    assert "frozen_batch_norm(" in generate_standalone_source(program)
    feed = sample_inputs(program, GRAPHS["batch"])
    feed.parameters["variance"] **= 2
    structure, seed, x, *state = convert_to_arguments(feed)
    operands = dict(zip(feed.parameters, (value.detach().requires_grad_(learned) for value in state), strict=True))
    [y], leaves = (
        compile_program(program)(structure, seed, x, *operands.values()),
        [x, *operands.values()][: 1 + 3 * learned],
    )
    expected = (x - operands["shift"]) / (operands["variance"] + 0.1).sqrt() * operands["gain"]
    torch.testing.assert_close(*([z, *torch.autograd.grad(z.sin().sum(), leaves)] for z in (y, expected)))


def test_checkpoint_recomputation_takes_the_same_path():
    x, (src, dst) = torch.ones(9, 2, requires_grad=True), torch.randint(9, (2, Heuristics.MIN_SORTED_ROWS))

    def f(x):
        return sum_neighbors(x, SegmentIndex(src, 9), SegmentIndex(dst, 9)).square().sum()

    y = checkpoint(f, x, use_reentrant=False)
    expected = [torch.autograd.grad(f(x), x) for _ in range(Heuristics.MIN_USES_BEFORE_SORT)]
    torch.testing.assert_close(torch.autograd.grad(y, x), expected[-1])


def test_modifying_an_index_before_backward_raises():
    index = torch.zeros(Heuristics.ALWAYS_SORTED_ROWS, dtype=torch.int64)
    y = gather_rows(torch.ones(2, 2, requires_grad=True), SegmentIndex(index, 2))
    index += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_maximum_that_is_nan_has_no_gradient():
    x = torch.tensor([1, math.nan, 0, 0, -1], requires_grad=True)
    compute_extremum(x, SegmentIndex(torch.tensor([0, 0, 2, 2, 2]), 3), "amax", 0).sum().backward()
    assert x.grad.tolist() == [0, 0, 0.5, 0.5, 0]


def test_the_small_graph_variant_matches_on_both_sides_of_its_limit():
    program = build_program([build_edge_network()])
    limit = small_graph_variant.make_small_graph_variant(
        program, transforms.optimize_program(program, nan_safe=True)
    ).edge_limit
    assert f"if edge_index.shape[1] < {limit}:" in generate_standalone_source(program)
    run, module = compile_program(program), instantiate_standalone(program).double()
    for edges in (limit - 1, limit):
        feed = sample_inputs(program, c.InterpreterInputs({"node": 9}, {"edges": torch.randint(8, (2, edges)).numpy()}))
        expected = interpret_program(program, feed).values()
        assert_results_close(run(*convert_to_arguments(feed)), expected)
        assert_results_close([call_standalone(module, feed)], expected)


def test_standalone_source_can_be_compiled():
    program = build_program(
        [PATTERNS[name][1] for name in ("attention", "ties", "accumulated", "batch_norm", "by_size")]
    )
    module, feed = instantiate_standalone(program).double(), sample_inputs(program, GRAPHS["batch"])
    module.compile(backend="eager")
    assert_results_close(call_standalone(module, feed), interpret_program(program, feed).values())
