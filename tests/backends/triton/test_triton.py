"""Tests the GPU kernels without a GPU: interprets them against the reference, and compiles them for an H100."""

import functools
import warnings

import numpy as np
import pytest
import torch

import mpcompile
from mpcompile.api.backend_registry import get_program_runner
from mpcompile.backends import triton as package
from mpcompile.ir import OPS, InterpreterInputs, make
from mpcompile.ir import build as b
from mpcompile.ir.autodiff import build_gradients
from mpcompile.ir.interpret import interpret_program
from mpcompile.ir.traversal import topological_sort
from mpcompile.runtime.program_runner import ProgramRunner
from mpcompile.runtime.structure import GraphStructure
from mpcompile.scheduling.legalize import legalize_values
from tests.support import op_cases as c
from tests.support.kernel_assertions import assert_gradients_match, cast_to_float32
from tests.support.layer_cases import elaborate_layer, sample_scaled_inputs
from tests.support.op_cases import (
    CASES,
    DST,
    GRAPHS,
    SRC,
    E,
    N,
    assert_results_close,
    build_program,
    convert_to_arguments,
    make_input,
    op,
    sample_inputs,
)

pytest.importorskip("triton")

from mpcompile.backends.triton import heuristics, legalize, load_balancing, target
from mpcompile.backends.triton.arithmetic import EXPRESSIONS
from tests.support.triton_assertions import (
    HUB_GRAPH,
    TINY_GRAPH,
    assert_compiles,
    assert_results_match,
    generate_graph_with_degrees,
    is_loop_kernel,
)


def test_every_pointwise_op_has_an_expression():
    pointwise = {name for name, x in OPS.items() if x.category == "element" and not x.decomposition}
    assert pointwise - set(EXPRESSIONS) == {"cast", "copy", "detach", "phase", "variable"}


@pytest.mark.parametrize("case", ["arithmetic", "integers", "activations", "features", "random"])
def test_row_ops_match_the_interpreter(gpu, case):
    modify_inputs = c.inject_non_finite_values if case in c.NON_FINITE_CASES else lambda feed: feed
    assert_results_match(gpu, CASES[case], [TINY_GRAPH], modify_inputs, cast_to_float32, 1e-4)
    assert_compiles(gpu)
    assert_results_match(gpu, CASES[case], [TINY_GRAPH, GRAPHS["no_nodes"]])


@pytest.mark.parametrize("case", ["products", "totals", "readouts", "lookups", "self_loops", "filter", "kth", "fold"])
def test_segment_ops_match_the_interpreter(gpu, case):
    assert_results_match(gpu, CASES[case], [TINY_GRAPH, GRAPHS["no_edges"], GRAPHS["no_nodes"]])


def test_views_of_values_in_registers_match_the_interpreter(gpu):
    x = op("sin", make_input("block", N, 3, 5))
    flat, transposed = b.reshape(x, [15]), b.transpose(x, [1, 0])
    roots = [b.reshape(transposed, [15]), b.reshape(flat, [5, 3]), b.narrow(x, 1, 2, 5), b.concat([x, x * 2], 0)]
    assert_results_match(gpu, [op("cos", y) for y in (*roots, b.concat([c.X, flat, c.Y]))], [TINY_GRAPH])
    assert_compiles(gpu)


def test_a_narrow_concat_operand_works_in_a_wide_kernel(gpu):
    joined = b.concat([c.Y, op("sin", c.X), make_input("rest", N, 20)])
    assert_results_match(
        gpu,
        [op("cos", joined), op("sin", make_input("wide", N, 500))],
        [TINY_GRAPH],
        convert=cast_to_float32,
        tolerance=1e-4,
    )
    assert_compiles(gpu)


def test_every_accumulator_merges_across_lanes_and_split_rows(gpu):
    roots = [
        *(b.reduce(x, DST, reduction_type) for reduction_type in c.REDUCTION_TYPES for x in (c.W, c.INTS)),
        make("softmax", c.M, DST),
    ]
    assert_results_match(gpu, roots, [HUB_GRAPH])
    assignment = load_balancing.assign_rows(5, load_balancing.build_csr(torch.tensor(HUB_GRAPH.edges["edges"][1]), 5))
    assert (assignment.vector_row_count, assignment.split_row_count, assignment.chunk_offsets.tolist()) == (
        2,
        1,
        [0, 3],
    )


@pytest.mark.parametrize("degrees", [(9, 0, 3, 20, 4, 5), (40, 1, 70, 9), (1,) * 30])
@pytest.mark.parametrize(("capturing", "few_elements"), [(False, 1000), (True, 1000), (False, 0)])
def test_each_load_balancing_strategy_matches_the_interpreter(gpu, monkeypatch, degrees, capturing, few_elements):
    monkeypatch.setattr(heuristics, "MAX_SMALL_CSR_ELEMENTS", few_elements)
    monkeypatch.setattr(load_balancing, "is_capturing", lambda x: capturing)
    assert_results_match(gpu, [b.reduce(make("softmax", c.M, DST) * c.M, DST)], [generate_graph_with_degrees(*degrees)])


@pytest.mark.parametrize(("rows", "num_segments"), [(0, 0), (0, 5), (300, 1), (200, 64), (5000, 100)])
def test_single_launch_csr_construction_is_a_stable_sort(gpu, rows, num_segments):
    index = (torch.rand(rows, generator=torch.Generator().manual_seed(0)) ** 3 * num_segments).long()
    starts = np.searchsorted(np.sort(index), np.arange(num_segments + 1))
    assert load_balancing.build_csr(index, num_segments).tolist() == [
        *starts,
        *np.argsort(index.numpy(), kind="stable"),
    ]


def test_arithmetic_on_weights_takes_one_launch(gpu):
    v, w = c.make_param("v", 4, 10), c.make_param("w", 3, 2, 10)
    mixed = b.concat([op("sin", v), b.reshape(b.transpose(w, [1, 0, 2]), [6, 10])], 0) * b.narrow(v, 0, 1, 2)
    assert_results_match(gpu, [b.contract(make_input("ten", N, 10), mixed, "i,io->o")], [TINY_GRAPH])
    assert len(gpu.launch_counts) == 2
    assert_results_match(gpu, [mixed, mixed > 0], [TINY_GRAPH])
    assert len(gpu.launch_counts) == 3


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_non_finite_values_propagate_through_accumulator_merges(gpu, number):
    def modify_inputs(feed):
        feed.inputs["m"][::9, 0] = feed.inputs["m"][:, 1] = number
        return feed

    assert_results_match(gpu, [b.reduce(c.M, DST, "max"), make("softmax", c.M, DST)], [HUB_GRAPH], modify_inputs)


def test_ties_share_a_gradient_across_a_split_row(gpu):
    program = build_program(
        [b.fill_empty_segments(b.reduce(c.TIED * b.gather(c.make_param("one", 1), SRC), DST, "max"), DST)]
    )
    assert_gradients_match(program, [sample_inputs(program, HUB_GRAPH)])


def test_a_row_may_have_more_partial_accumulators_than_lanes(gpu, monkeypatch):
    monkeypatch.setattr(heuristics, "MAX_CSR_VECTOR_DEGREE", 4)
    assert_results_match(gpu, [b.reduce(make_input("wide", E, 200), DST)], [generate_graph_with_degrees(40, 1)])
    assert max(function.constants[0] for function in filter(is_loop_kernel, gpu.launch_counts)) < 10


def test_a_degree_beyond_int32_is_rejected():
    with pytest.raises(ValueError, match="sets of up to"):
        load_balancing._assign_rows_by_degree(torch.tensor([1, 2**31]), 2**31 + 1, heuristics.MAX_CSR_SCALAR_DEGREE)


@pytest.mark.parametrize("name", ["narrow_heads", "mlp_max"])
def test_layer_gradients_match_the_interpreter(gpu, name):
    program = elaborate_layer(name, 24)
    assert_gradients_match(program, [sample_scaled_inputs(program, HUB_GRAPH)], 1, cast_to_float32, 2e-3)
    assert_compiles(gpu, list(filter(is_loop_kernel, gpu.launch_counts)))


def test_second_derivatives_match_the_interpreter(gpu):
    program = elaborate_layer("mlp_sum", 8)
    assert_gradients_match(program, [sample_scaled_inputs(program, TINY_GRAPH)], 2)
    assert_compiles(gpu, [x for x in gpu.launch_counts if x.stages > 1][:2])


def test_a_kernel_of_maximum_width_runs_and_compiles(gpu):
    wide = make_input("wide", N, heuristics.MAX_BLOCK_WIDTH - 1)
    assert_results_match(
        gpu, [b.reduce(b.gather(wide, SRC) * b.collapse(b.gather(wide, DST), "sum"), DST)], [TINY_GRAPH]
    )
    assert_compiles(gpu)


def test_values_over_the_maximum_width_fall_back_to_torch(gpu, monkeypatch):
    monkeypatch.setattr(heuristics, "MAX_BLOCK_WIDTH", 4)
    message = make("dropout", op("tanh", b.gather(c.CUBE, SRC)), p=0.4, site=1)
    roots = [b.fill_empty_segments(b.reduce(message, DST, reduction_type), DST) for reduction_type in ("sum", "max")]
    program = build_program([*roots, b.reduce(message, DST, "prod"), b.collapse(make("softmax", message, DST), "max")])
    assert any(x.op == "by_torch" for x in topological_sort(legalize.legalize(roots, legalize.ProductOptions("ieee"))))
    assert_gradients_match(program, [sample_inputs(program, graph) for graph in (TINY_GRAPH, GRAPHS["no_edges"])])


def test_a_nan_at_an_isolated_node_reaches_no_gradient(gpu):
    program = build_program([b.reduce(op("sin", b.gather(c.X, SRC) * c.make_param("scale", 3)), DST)])
    feed = sample_inputs(program, InterpreterInputs({"node": 3}, {"edges": np.array([[0, 1], [1, 0]])}))
    feed.inputs["x"][2] = np.nan
    structure, seed, *tensors = convert_to_arguments(feed)
    [y] = gpu.compile_program(program)(structure, seed, *tensors)
    assert all(g.isfinite().all() for g in torch.autograd.grad(y.sum(), tensors))


def test_the_gradient_of_a_lookup_materializes_no_per_edge_matrix():
    type_domain = make("table_rows", size=3)
    key = make("checked", make_input("kind", E, dtype="int"), type_domain, place="here")
    x, table = make_input("wide", E, 128), c.make_param("table", 3, 128, 128)
    y = b.contract(x, b.gather(make("as_rows", table, type_domain), key), "i,io->o")
    values = topological_sort(legalize_values(build_gradients([y], [make_input("cotangent", E, 128)], [x, table])))
    assert max(value.row_numel for value in values if value.domain is E) == 128


def test_autocast_does_not_affect_extern_kernels_in_backward(gpu):
    program = build_program(
        [b.contract(op("sin", make_input("wide", N, 300)), c.make_param("weight", 300, 9), "i,io->o")]
    )
    structure, seed, *tensors = convert_to_arguments(sample_inputs(program, TINY_GRAPH))
    tensors = cast_to_float32(tensors)
    loss = gpu.compile_program(program)(structure, seed, *tensors)[0].sum()
    expected = torch.autograd.grad(loss, tensors, retain_graph=True)
    with torch.autocast("cpu"):
        assert all(map(torch.equal, torch.autograd.grad(loss, tensors), expected))


def test_load_balancing_is_cached_per_graph(gpu, monkeypatch):
    program, calls = build_program([b.reduce(b.gather(c.X, SRC), DST)]), []
    monkeypatch.setattr(
        target.GpuTarget, "assign_rows", lambda _, *args: calls.append(args) or load_balancing.assign_rows(*args)
    )
    run, (structure, seed, x) = gpu.compile_program(program), convert_to_arguments(sample_inputs(program, TINY_GRAPH))
    for _ in range(3):
        run(structure, seed, x)[0].sum().backward()
    assert len(calls) == 2


def test_missing_triton_warns_once(monkeypatch):
    monkeypatch.setattr(package, "find_spec", lambda name: None)
    monkeypatch.setattr(package, "_is_triton_available", functools.cache(package._is_triton_available.__wrapped__))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for x in (c.X, c.Y):
            program = build_program([op("sin", x)])
            feed = sample_inputs(program, TINY_GRAPH)
            run = get_program_runner.__wrapped__(program, "auto", "cuda").executable
            assert_results_close(run(*convert_to_arguments(feed)), interpret_program(program, feed).values())
    assert ["Triton is not installed" in str(x.message) for x in caught] == [True]


def test_a_module_updates_its_buffers_between_two_calls_and_their_backward_pass(gpu):
    actual, expected = mpcompile.load("std.prelude").BatchNorm(8), torch.nn.BatchNorm1d(8)
    x = torch.randn(9, 8)
    program = actual._blueprint.program.specialize_mode(True)
    runner = ProgramRunner(program, gpu.compile_program(program), "cpu")
    state = [actual.state_dict(keep_vars=True)[parameter.key] for parameter in program.parameters]
    structure = GraphStructure({"node": 9}, {}, {}, 1)
    sum(runner(structure, [y], state, x.device)[0].sin().sum() for y in (x, 2 * x)).backward()
    sum(expected(y).sin().sum() for y in (x, 2 * x)).backward()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    torch.testing.assert_close(actual.weight.grad, expected.weight.grad)
