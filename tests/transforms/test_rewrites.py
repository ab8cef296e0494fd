"""Tests that each rewrite preserves a program's semantics and has its intended effect."""

import numpy as np
import pytest

from mpcompile.ir import build as b
from mpcompile.ir import make
from mpcompile.ir.autodiff import build_gradients
from mpcompile.ir.interpret import evaluate_values, interpret_program
from mpcompile.ir.traversal import topological_sort
from mpcompile.scheduling.legalize import legalize_values
from mpcompile.transforms import optimize_backward, optimize_program, pipeline
from mpcompile.transforms.rewriter import RewriteRule
from tests.support import op_cases as c
from tests.support.layer_cases import BODIES, elaborate_layer, sample_scaled_inputs
from tests.support.op_cases import CASES, GRAPHS, assert_results_close, build_program, op

SMALL_RULES = [
    make("reshape", b.reshape(c.CUBE, (6,)), shape=(3, 2)),
    b.transpose(b.reshape(c.CUBE, (1, 6)), (1, 0)),
    b.gather(b.spread(c.BIAS, c.N), c.SRC),
    b.select(b.const(1.0) > 2, c.X, c.Y),
    b.narrow(b.broadcast(b.const(2.0), (5,)), 0, 1, 4) * c.X + b.const([3.0, 3.0, 3.0]),
    b.reduce(b.const(1.0), c.DST),
    b.fill_empty_segments(b.reduce(b.gather(c.X, b.src(c.LOOPED)), b.dst(c.LOOPED), "max"), b.dst(c.LOOPED)),
    b.reshape(b.broadcast(c.W, (2, 3)), [6]),
    b.total(b.reshape(c.CUBE, [6])),
    b.transpose(b.transpose(c.CUBE, [1, 0]), [1, 0]) * b.narrow(c.X, 0, 0, 1),
    op("leaky_relu", c.X, slope=0.1),
    b.concat([c.X, b.narrow(c.Y, 0, 1, 1)]),
    make("fold", c.DST, c.X, c.M, steps=(sum(c.make_block_arguments([c.X, c.M])),), state=0),
]
PROGRAMS = {name: lambda name=name: elaborate_layer(name, 24) for name in BODIES} | {
    "small_rules": lambda: build_program(SMALL_RULES),
    **{
        name: lambda name=name: build_program(CASES[name]).specialize_mode(True)
        for name in ("products", "features", "grad")
    },
}


def build_leaf_gradients(program):
    """Returns the gradient of the summed sines of the outputs of `program` for each float input and parameter."""
    leaves = [x.value for x in (*program.inputs, *program.parameters) if x.value.dtype == "float"]
    outputs = [op("sin", y) for y in program.roots if y.dtype == "float"]
    return build_gradients(outputs, [b.full(y.type, 1) for y in outputs], leaves, nan_safe=False)


@pytest.mark.parametrize("name", PROGRAMS)
def test_optimization_preserves_outputs_and_gradients(name):
    program = PROGRAMS[name]()
    for graph in (GRAPHS["batch"], GRAPHS["no_edges"]):
        feed = sample_scaled_inputs(program, graph)
        for nan_safe in (False, True):
            assert_results_close(
                interpret_program(optimize_program(program, nan_safe), feed).values(),
                interpret_program(program, feed).values(),
            )
        optimized = optimize_program(program)
        assert_results_close(
            evaluate_values(optimize_backward(build_leaf_gradients(optimized), optimized.roots), feed),
            evaluate_values(build_leaf_gradients(program), feed),
        )


def test_programs_cover_every_rule(monkeypatch):
    fired = set()

    def record_firing(rule):
        def replace(rewriter, y, **captures):
            result = rule.replace(rewriter, y, **captures)
            if result is not None and result is not y:
                fired.add(rule.replace)
            return result

        return RewriteRule(rule.pattern, replace)

    rules = [*pipeline.RULES, *pipeline.ATTENTION_RULES]
    for name in ("RULES", "ATTENTION_RULES"):
        monkeypatch.setattr(pipeline, name, [record_firing(rule) for rule in getattr(pipeline, name)])
    for build in PROGRAMS.values():
        optimized = optimize_program(build())
        optimize_backward(build_leaf_gradients(optimized), optimized.roots)
    assert [rule.replace.__name__ for rule in rules if rule.replace not in fired] == []


def find_edge_ops(program, name):
    """Returns the instructions of `program` that have the op `name` and are on an edge set."""
    return [x for x in program.instructions if x.op == name and x.domain and x.domain.category == "edges"]


@pytest.mark.parametrize("name", ["normalised", "transform_first", "aggregate_first", "attention", "statistics"])
def test_no_product_is_left_on_edges(name):
    assert not find_edge_ops(optimize_program(elaborate_layer(name, 24)), "contract")


@pytest.mark.parametrize(("name", "width"), [("transform_first", 19), ("aggregate_first", 24)])
def test_segment_sum_runs_on_the_side_with_fewer_features(name, width):
    assert max(x.row_numel for x in find_edge_ops(optimize_program(elaborate_layer(name, 24)), "gather")) == width


def test_an_edge_network_forms_no_matrix_per_edge():
    assert (
        max(x.row_numel for x in optimize_program(elaborate_layer("edge_network", 24)).instructions if x.domain)
        == 8 * 24
    )


def test_fused_attention_materializes_no_pairs():
    assert "pairs" not in {x.op for x in optimize_program(elaborate_layer("all_pairs", 24)).instructions}


def test_points_are_subtracted_before_a_linear_map():
    points = c.make_input("points", c.N, 12)
    mapped = b.contract(b.gather(points, c.SRC) - b.gather(points, c.DST), c.make_param("weight", 4, 12), "i,oi->o")
    program = build_program([b.reduce(op("tanh", mapped), c.DST)])
    assert not find_edge_ops(optimize_program(program), "contract")
    declared = c.Program("M", (c.Port("points", points, "point"),), program.parameters, program.outputs)
    assert find_edge_ops(optimize_program(declared), "contract") == [mapped]


def test_an_epsilon_is_added_after_the_difference():
    shifted = b.gather(c.X, c.SRC) - b.gather(c.X, c.DST) + 1e-12
    assert shifted in topological_sort(optimize_program(build_program([shifted])).roots)


def test_backward_pass_reuses_forward_segment_sums():
    pooled = b.reduce(op("gelu", c.M * b.gather(c.X, c.SRC)), c.DST)
    optimized = optimize_program(build_program([pooled * pooled]))
    [gradient] = build_gradients(optimized.roots, [c.Y], [c.M], nan_safe=False)
    sums = [
        {x for x in topological_sort(legalize_values(roots)) if x.op == "reduce"}
        for roots in (optimized.roots, optimize_backward([gradient], optimized.roots))
    ]
    assert sums[0] == sums[1] != set()


def test_infinite_factor_of_an_empty_segment_gives_zero():
    program = build_program([b.reduce(c.M * b.gather(c.X, c.DST), c.DST)])
    feed = c.sample_inputs(program, GRAPHS["no_edges"], x=np.full((3, 3), np.inf))
    assert not interpret_program(optimize_program(program), feed)["out0"].any()
