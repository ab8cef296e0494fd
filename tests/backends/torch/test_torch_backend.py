"""Tests the eager PyTorch back end against the reference interpreter and the IR's automatic differentiation."""

import math

import numpy as np
import pytest
import torch

from mpcompile.backends.common.op_emitters import NAMESPACE, emit_structure_leaf
from mpcompile.backends.torch import compile_program
from mpcompile.backends.torch.op_emitters import TORCH_EMITTERS, emit_expression
from mpcompile.ir import InterpreterInputs, make
from mpcompile.ir import build as b
from mpcompile.ir.interpret import interpret_program
from mpcompile.ir.ops.control_flow import make_block_arguments
from mpcompile.lowering import PRESERVED_OPS, lower_values
from tests.support import op_cases as c
from tests.support.op_cases import (
    CASES,
    GRAPHS,
    assert_results_close,
    build_program,
    convert_to_arguments,
    op,
    sample_inputs,
)
from tests.support.torch_assertions import assert_derivatives_match


def test_every_op_has_an_emitter():
    assert c.list_ops_to_emit(PRESERVED_OPS) <= set(TORCH_EMITTERS)


@pytest.mark.parametrize("case", CASES)
def test_results_match_the_interpreter(case):
    program = build_program(CASES[case]).specialize_mode(True)
    run = compile_program(program)
    for graph in GRAPHS.values():
        feed = sample_inputs(program, graph)
        expected = interpret_program(program, feed).values()
        assert_results_close(run(*convert_to_arguments(feed)), expected)
        structure, seed, *tensors = convert_to_arguments(feed)
        results = run(structure, seed, *(x.detach().float() if x.is_floating_point() else x for x in tensors))
        assert_results_close(results, expected, 1e-4)
        assert torch.float64 not in {x.dtype for x in results}


@pytest.mark.parametrize("case", CASES)
def test_each_emitted_expression_evaluates_independently(case):
    program = build_program(CASES[case]).specialize_mode(True)
    feed = sample_inputs(program, GRAPHS["batch"])
    structure, seed, *tensors = convert_to_arguments(feed)
    values = dict(zip([x.value for x in (*program.inputs, *program.parameters)], tensors, strict=True))
    namespace = {**NAMESPACE, "structure": structure, "seed": seed, "dtype": torch.float64, "device": "cpu"}
    lowered = program.rewrite_values(lower_values)
    for value in (x for x in lowered.instructions if x not in values):
        names = {x: f"v{i}" for i, x in enumerate(values)}
        code = emit_structure_leaf(value) or emit_expression(value, names.__getitem__, nan_safe=True)
        values[value] = eval(code, namespace, {name: values[x] for x, name in names.items()})
    assert_results_close([values[root] for root in lowered.roots], interpret_program(program, feed).values())


@pytest.mark.parametrize(
    "case", [case for case in CASES if case not in ("empty_sets", "eigen", "random_walk", "random_products")]
)
def test_first_and_second_derivatives_match(case):
    for root in CASES[case]:
        if root.dtype == "float" and any(
            x.dtype == "float" for x in c.topological_sort([root]) if x.op in ("input", "param")
        ):
            root = b.select(b.is_finite(root), root, 0)
            for graph in ("sparse", "no_nodes") if case in ("fold", "scan") else ("batch", "no_edges", "no_nodes"):
                assert_derivatives_match(root, GRAPHS[graph])


def build_scan(x):
    state, m = make_block_arguments([x, x])
    return make("scan", make("ids", c.N), x, x, step=state * m, reverse=False) * x


BRANCHES = {
    **{name: lambda x, name=name: op(name, x) for name in (*c.UNARY, "log", "sqrt")},
    "elu": lambda x: op("elu", x, alpha=1.0),
    "mul": lambda x: x * c.make_param("scale", 3),
    "div": lambda x: c.make_param("scale", 3) / x,
    "pow": lambda x: op("pow", x, c.Y) + op("pow", x, -0.5) + op("pow", x, 2),
    "atan2": lambda x: op("atan2", x, c.Y),
    "maximum": lambda x: op("maximum", x, c.Y),
    "linear": lambda x: b.narrow(op("tanh", b.contract(x, c.WEIGHT, "i,oi->o") + c.BIAS), 0, 0, 3),
    "dot": lambda x: b.contract(x, c.Y, "i,i->"),
    "collapse": lambda x: b.collapse(x, "max") + b.collapse(x, "prod"),
    "reduce": lambda x: b.gather(b.reduce(x, c.BATCH, "min") + b.reduce(x, c.BATCH, "prod"), c.BATCH),
    "softmax": lambda x: make("softmax", x, c.BATCH),
    "scan": build_scan,
    "grad": lambda x: make("grad", b.where(b.gather(c.make_input("ok", c.G), c.BATCH) > 0, op("log", x * x), 0), x),
}


@pytest.mark.parametrize("branch", BRANCHES)
def test_the_unselected_branch_adds_no_gradient(branch):
    graph = InterpreterInputs({"node": 5}, batch={"node": np.array([0, 1, 1, 1, 0])}, num_graphs=2)
    x = [[0.5, 1, 2], [math.nan, 1, 0], [math.inf, -math.inf, 2], [0, -1, 1e-300], [1.5, 0.25, 3]]
    root = BRANCHES[branch](c.X)
    if branch != "grad":
        root = b.where(b.gather(c.make_input("ok", c.G), c.BATCH) > 0, root, 0)
    assert_derivatives_match(root, graph, x=x, ok=[1.0, -1.0])


@pytest.mark.parametrize("case", c.NON_FINITE_CASES)
def test_non_finite_inputs_match_the_interpreter(case):
    program = build_program(CASES[case])
    feed = c.inject_non_finite_values(sample_inputs(program, GRAPHS["batch"]))
    assert_results_close(
        compile_program(program)(*convert_to_arguments(feed)), interpret_program(program, feed).values()
    )


@pytest.mark.parametrize("key", [-1, 4])
def test_an_out_of_range_lookup_reports_its_source_location(key):
    program = build_program([b.lookup(c.WEIGHT, c.NODE_TYPE, "it's {__0}\n")])
    with pytest.raises(IndexError, match=f"it's {{__0}}\n: index {key} "):
        compile_program(program)(*convert_to_arguments(sample_inputs(program, GRAPHS["one_loop"], kind=[key])))


def test_knn_matches_across_blocks():
    program = build_program([make("knn", c.GRID, k=4)])
    feed = sample_inputs(program, c.generate_multigraph([150, 3, 100, 0, 20], 0, 1))
    assert_results_close(
        compile_program(program)(*convert_to_arguments(feed)), interpret_program(program, feed).values()
    )


def test_function_transforms_support_nan_safe_functions():
    scores = make("softmax", b.gather(c.X, c.SRC), c.DST) + b.gather(b.where(c.X > 0, op("log", c.X) * c.X, c.X), c.SRC)
    program = build_program([b.fill_empty_segments(b.reduce(scores, c.DST, "max"), c.DST)])
    run, (structure, seed, x) = compile_program(program), convert_to_arguments(sample_inputs(program, GRAPHS["sparse"]))

    def compute_loss(x):
        return run(structure, seed, x)[0].sin().sum()

    hessian = torch.autograd.functional.hessian(compute_loss, x)
    assert hessian.isfinite().all() and hessian.any()
    torch.testing.assert_close(torch.func.jacrev(torch.func.grad(compute_loss))(x), hessian)
    torch.testing.assert_close(torch.func.hessian(compute_loss)(x), hessian)
    expected = torch.stack([torch.func.grad(compute_loss)(x), torch.func.grad(compute_loss)(-x)])
    torch.testing.assert_close(torch.vmap(torch.func.grad(compute_loss))(torch.stack([x, -x])), expected)


def test_segment_matmul_derivatives_match():
    matrices = b.lookup(c.make_param("table", 4, 3, 30), b.gather(c.NODE_TYPE, c.DST), "table")
    for graph in ("batch", "no_edges"):
        assert_derivatives_match(b.reduce(b.contract(b.gather(c.X, c.SRC), matrices, "i,io->o"), c.DST), GRAPHS[graph])
