"""Tests that lowered programs give the same results as the originals in the reference interpreter."""

import itertools

import numpy as np
import pytest

from mpcompile.ir import InterpreterInputs, make
from mpcompile.ir import build as b
from mpcompile.ir.interpret import evaluate_values, interpret_program
from mpcompile.ir.stages import CORE, LOWERED
from mpcompile.ir.traversal import topological_sort
from mpcompile.lowering import FUSE_TOTALS, lower_values
from tests.support.op_cases import CASES, GRAPHS, M, X, assert_results_close, build_program, make_input, sample_inputs


def lower_program(program):
    return FUSE_TOTALS.transform(program.specialize_mode(True).rewrite_values(lower_values))


def test_cases_cover_every_op():
    programs = [build_program(roots) for roots in CASES.values()]
    values = [x for program in programs for x in (*program.instructions, *lower_program(program).instructions)]
    values += topological_sort(x.attrs["step"] for x in values if "step" in x.attrs)
    assert {x.op for x in values} >= set(CORE.ops)
    assert {x.op for x in values} >= LOWERED.ops.keys() - {"kind_product", "kind_total"}


@pytest.mark.parametrize("case", CASES)
def test_lowering_preserves_semantics(case):
    program = build_program(CASES[case])
    for graph in GRAPHS.values():
        feed = sample_inputs(program, graph)
        assert_results_close(
            interpret_program(lower_program(program), feed).values(), interpret_program(program, feed).values()
        )


@pytest.mark.parametrize("width", [1, 2, 5])
@pytest.mark.parametrize("offset", [0, -1e7, 1e15])
def test_radius_and_knn_with_far_and_non_finite_points(width, offset):
    points = np.random.default_rng(width).uniform(0, 3, (60, width)) + offset
    points[:8, 0] = [np.nan, np.inf, np.inf, -np.inf, 1e300, 1e300, -1e30, 1e19]
    x = make_input("x", b.nodes(), width)
    program = build_program([make("radius", x, r=0.9), make("knn", x, k=3)])
    feed = InterpreterInputs({"node": 60}, inputs={"x": points})
    assert_results_close(
        interpret_program(lower_program(program), feed).values(), interpret_program(program, feed).values()
    )


def measure_max_row_count(root, feed):
    """Returns the largest row count on `feed` of any domain that the lowered `root` depends on."""
    domains = [x for x in topological_sort([lower_values([root])[root]]) if x.dtype == "domain"]
    return max(rows.size for rows in evaluate_values(domains, feed))


def test_radius_has_a_bounded_candidate_count_per_point():
    lattice = np.array(list(itertools.product(range(12), repeat=3)), float) + 1e9
    lattice[0] = -1e30
    feed = InterpreterInputs({"node": len(lattice)}, inputs={"x": lattice})
    assert measure_max_row_count(make("radius", X, r=1.1), feed) < 100 * len(lattice)


def test_pairs_row_count_is_quadratic_per_graph():
    feed = InterpreterInputs({"node": 3000}, batch={"node": np.arange(3000) % 1000}, num_graphs=1000)
    assert measure_max_row_count(make("pairs", b.nodes()), feed) == 9000


def test_reverse_makes_no_new_edges():
    reversed_edges = make("reverse", b.edges())
    root = b.reduce(b.gather(M, make("origin", reversed_edges)), b.dst(reversed_edges))
    assert lower_values([root])[root] is b.reduce(M, b.src(b.edges()))
