"""Tests ONNX models in onnxruntime against the reference interpreter."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from mpcompile.backends.onnx import build_model
from mpcompile.backends.onnx.targets import BASE_EMITTERS
from mpcompile.ir import InterpreterInputs, Port, make
from mpcompile.ir import build as b
from mpcompile.ir.ops.control_flow import make_block_arguments
from tests.support import op_cases as c
from tests.support.onnx_assertions import assert_matches_interpreter, build_session, run_session
from tests.support.onnx_variants import BLOCK_CASES, CASES, VARIANTS, WIDE_CASES, WIDE_EDGES, WIDE_SRC
from tests.support.op_cases import GRAPHS, build_program, sample_inputs


def test_every_op_has_an_emitter():
    assert c.list_ops_to_emit(BASE_EMITTERS) - {"seed", "spectrum"} <= set(BASE_EMITTERS)


def parametrize_variants(cases):
    """Returns a mark that runs the wide `cases` in every variant, and narrow ones, which do not vary, in one."""
    return pytest.mark.parametrize(
        ("case", "variant"), [(x, variant) for x in cases for variant in (VARIANTS if x in WIDE_CASES else ["blocks"])]
    )


@parametrize_variants(CASES)
def test_one_file_runs_at_every_size(case, variant, capfd):
    program = build_program(CASES[case])
    assert_matches_interpreter(
        program, [sample_inputs(program, graph, training=False) for graph in GRAPHS.values()], variant
    )
    assert not capfd.readouterr().err


@parametrize_variants([*c.NON_FINITE_CASES, *BLOCK_CASES])
def test_non_finite_inputs_match_the_interpreter(case, variant):
    program = build_program(CASES[case])
    assert_matches_interpreter(
        program, [c.inject_non_finite_values(sample_inputs(program, GRAPHS["batch"], training=False))], variant
    )


def generate_graph_with_degrees(degrees):
    """Returns a graph with shuffled edges in which node `i` has the in-degree `degrees[i]`."""
    rng = np.random.default_rng(0)
    receivers = rng.permutation(np.repeat(np.arange(len(degrees)), degrees))
    return InterpreterInputs(
        {"node": len(degrees)}, {"edges": np.stack([rng.integers(0, len(degrees), len(receivers)), receivers])}
    )


@pytest.mark.parametrize("case", ["wide_reductions", "wide_attention", "weighted_long_rows", "extrema_with_defaults"])
def test_ell_reductions_match_for_every_degree_distribution(case):
    """Covers segments that all fit in a prime or a round number of columns, that are all long, and that overflow."""
    degrees = [[0, 4, 1, 3, 2, 4, 2], [10, 9, 0, 7, 10] * 26, [11, 12, 10], [0, 1, 70, 5, 2, 9, 4] + [1] * 53]
    program = build_program(CASES[case])
    feeds = [partial(sample_inputs, program, generate_graph_with_degrees(x), training=False) for x in degrees]
    assert_matches_interpreter(
        program, [x for feed in feeds for x in (feed(), c.inject_non_finite_values(feed()))], "tables"
    )


@pytest.mark.parametrize("power", [1, 4])
def test_softmax_is_stable_at_any_score_offset(power):
    """In the last scores, a NaN masks an overflow. A weight must be normalised before it is raised to `power`."""
    weights = make("softmax", WIDE_EDGES, c.DST)
    program = build_program([b.reduce(math.prod([weights] * power, start=WIDE_SRC), c.DST)])
    graph, noise = generate_graph_with_degrees([3, 0, 1, 4, 2]), np.random.default_rng(0).uniform(0, 2, (10, 20))
    scores = [noise + offset for offset in (-200, -41, -39.5, 17.5, 19, 200, -np.inf)]
    scores += [np.vstack([noise[:1] + 200, noise[1:2], noise[2:5] * np.nan, noise[5:]])]
    assert_matches_interpreter(
        program, [sample_inputs(program, graph, training=False, on_edges=x) for x in scores], "tables"
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_ints_are_reduced_exactly(variant):
    m = make("input", c.E, name="m", dtype="int", shape=(6,))
    reductions = {"sum": np.sum, "max": np.max, "min": np.min}
    program = build_program(
        [
            y
            for reduction_type in reductions
            for y in (b.reduce(m, c.DST, reduction_type), b.collapse(m, reduction_type))
        ]
    )
    messages = np.random.default_rng(0).integers(-3, 3, (20, 6)) * 2**57 + np.arange(120).reshape(20, 6) - 60
    feed = InterpreterInputs({"node": 2}, {"edges": np.tile([0, 1], (2, 10))}, {"m": messages})
    expected = [y for f in reductions.values() for y in (f(messages.reshape(10, 2, 6), 0), f(messages, 1))]
    np.testing.assert_equal(run_session(build_session(program, feed, variant), program, feed), expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_product_of_ints_is_exact_or_an_error(variant):
    program = build_program([b.reduce(make("input", c.E, name="m", dtype="int", shape=(5,)), c.DST, "prod")])
    feed = InterpreterInputs({"node": 1}, {"edges": np.zeros((2, 3), int)}, {"m": np.full((3, 5), -(2**17) - 1)})
    session = build_session(program, feed, variant)
    assert (run_session(session, program, feed)[0] == -((2**17 + 1) ** 3)).all()
    with pytest.raises(Exception, match="a product of ints has reached"):
        run_session(session, program, feed, m=np.full((3, 5), 2**18 + 1))


def test_a_scan_over_long_segments_matches_the_interpreter():
    state, m = make_block_arguments([c.M, c.M])
    program = build_program([make("scan", c.DST, c.M, c.M, step=0.5 * state + m, reverse=False)])
    assert_matches_interpreter(program, [sample_inputs(program, c.generate_multigraph([2], 270, 1), training=False)])


def test_neighbour_search_matches_across_blocks():
    program = build_program([make("knn", c.GRID, k=4), make("radius", c.X, r=0.8), make("rank", c.GRID, c.BATCH)])
    assert_matches_interpreter(
        program, [sample_inputs(program, c.generate_multigraph([150, 3, 100, 0, 20], 0, 1), training=False)]
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"edge_index": [[0, -1], [1, 0]]}, "`edge_index` has an index that is negative"),
        ({"edge_index": [[0, 1], [1, 3]]}, "`edge_index` has an index that is negative or past the last node"),
        ({"edge_index": [[0, 1], [1, 2]]}, "`edge_index` has an edge between two graphs"),
        ({"edge_index": [[-(2**63), -(2**63)], [2**63 - 1, 0]]}, "`edge_index` has an index that is negative"),
        ({"edge_index": [[0, 2**32], [1, 0]]}, "`edge_index` has an index that is negative or past"),
        ({"batch": [0, 0, -1]}, "`batch` has an entry outside"),
        ({"num_graphs": 1}, "`batch` has an entry outside"),
        ({"batch": [0, 0]}, "`batch` needs one entry per node"),
        ({"kind": [0, -1, 0]}, "table: an index is outside a table of 4 rows"),
        ({"kind": [0, 4, 0]}, "table: an index is outside a table of 4 rows"),
        ({"m": np.ones((1, 3))}, "`m` has the wrong number of rows"),
    ],
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_bad_structure_is_an_error_or_nan(overrides, message, variant):
    messages = b.gather(b.lookup(c.WEIGHT, c.NODE_TYPE, "table"), c.SRC) * c.M
    program = build_program([b.reduce(b.reduce(messages, c.DST), c.BATCH)])
    graph = InterpreterInputs(
        {"node": 3}, {"edges": np.array([[0, 1], [1, 0]])}, batch={"node": np.array([0, 0, 1])}, num_graphs=2
    )
    feed = sample_inputs(program, graph, training=False)
    session = build_session(program, feed, variant)
    if variant == "gpu" and not message.endswith(("per node", "number of rows")):
        assert np.isnan(run_session(session, program, feed, **overrides)[0]).all()
    else:
        with pytest.raises(Exception, match=message):
            run_session(session, program, feed, **overrides)


@pytest.mark.parametrize(("operand", "variant"), [(c.M, "small"), (c.make_input("m", c.E, 8), "small"), (c.M, "gpu")])
def test_threads_lose_no_updates(operand, variant):
    program = build_program([b.reduce(operand, c.DST)])
    ones = np.ones((300_000, operand.row_numel), np.float32)
    feed = InterpreterInputs({"node": 4}, {"edges": np.tile(np.arange(4), (2, 75_000))}, {"m": ones})
    session = build_session(program, feed, variant)
    for _ in range(50):
        assert (run_session(session, program, feed)[0] == 75_000).all()


@pytest.mark.parametrize(
    ("root", "inputs"),
    [
        (b.reduce(b.gather(c.X, c.SRC), c.DST), ["x", "edge_index"]),
        (b.reduce(c.X, c.BATCH), ["x", "batch", "num_graphs"]),
        (b.gather(c.X, b.src(c.PAIRS)), ["x", "batch", "num_graphs"]),
        (c.X * make("eigenvectors", c.E, k=3, normalized=False), ["x", "eigenvectors"]),
    ],
)
def test_input_and_output_names(root, inputs):
    model = build_model(replace(build_program([root]), outputs=(Port("x", root), Port("y", root))), {})
    assert [x.name for x in model.graph.input] == inputs
    assert [x.name for x in model.graph.output] == ["x_out", "y"]
