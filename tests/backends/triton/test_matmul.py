"""Tests the GPU's matmuls without a GPU: tiles, epilogues, weight gradients and precisions."""

import numpy as np
import pytest
import torch

from mpcompile.ir import build as b
from mpcompile.ir import make
from tests.support import op_cases as c
from tests.support.cuda_settings import allow_tf32
from tests.support.kernel_assertions import assert_gradients_match, cast_to_float32
from tests.support.layer_cases import elaborate_layer, sample_scaled_inputs
from tests.support.op_cases import (
    DST,
    GRAPHS,
    SRC,
    E,
    N,
    build_program,
    convert_to_arguments,
    make_input,
    op,
    sample_inputs,
)

pytest.importorskip("triton")

from mpcompile.backends.triton import heuristics
from tests.support.triton_assertions import (
    HUB_GRAPH,
    MAX_SHARED_BYTES,
    TINY_GRAPH,
    assert_compiles,
    assert_results_match,
    generate_graph_with_degrees,
    is_loop_kernel,
)
from tests.support.triton_harness import compile_for_sm90


def apply_linear(x, name, width):
    return b.contract(x, c.make_param(name, x.shape[-1], width) / 4, "i,io->o")


def count_launches(gpu, text):
    """Returns the number of launches on `gpu` of the kernels whose source contains `text`."""
    return sum(count for function, count in gpu.launch_counts.items() if text in function.jitted.src)


@pytest.fixture
def fused_edge_products(monkeypatch):
    """Forces the matmuls on edges to be fused into loop kernels."""
    monkeypatch.setattr(heuristics, "MAX_EDGE_PRODUCT_SHARE", 0)


@pytest.mark.parametrize("width", [9, 64, 75, 200])
def test_elementwise_work_and_totals_run_in_the_epilogue(gpu, width):
    y = apply_linear(make_input("wide", E, 40), "weight", width) + c.make_param("bias", width)
    y = op("tanh", y) * b.gather(make_input("gate", N, width), SRC) * make_input("scale", E, 1)
    assert_results_match(gpu, [y, b.total(y * y)], [HUB_GRAPH])
    assert count_launches(gpu, "tanh") == count_launches(gpu, "multiply_rows") == 1
    assert not [f for f in gpu.launch_counts if "tanh" in f.jitted.src and "multiply_rows" not in f.jitted.src]
    assert_results_match(
        gpu, [y, b.total(y * y)], [HUB_GRAPH, GRAPHS["no_edges"]], convert=cast_to_float32, tolerance=1e-4
    )


@pytest.mark.parametrize(("width", "kernel_count"), [(100, 1), (130, 2)])
def test_an_epilogue_reduces_a_row_only_if_it_fits_in_one_tile(gpu, width, kernel_count):
    y = apply_linear(make_input("wide", N, 20), "weight", width)
    assert_results_match(
        gpu, [y - b.collapse(y, "max", keepdims=True)], [TINY_GRAPH], convert=cast_to_float32, tolerance=1e-4
    )
    assert count_launches(gpu, "live") == kernel_count
    assert_compiles(gpu)


@pytest.mark.parametrize("reader", ["rows", "loop", "two_readers"])
def test_products_that_are_only_added_share_an_accumulator(gpu, reader):
    first, second = (apply_linear(make_input(f"x{i}", N, 10 + i), f"weight{i}", 24) for i in range(2))
    other = make_input("other", N, 24)
    total = first + (b.reduce(b.gather(other, SRC), DST) if reader == "loop" else other) + second
    assert_results_match(gpu, [op("sin", total), *[op("cos", first)] * (reader == "two_readers")], [HUB_GRAPH])
    assert count_launches(gpu, "multiply_rows") == 1 + (reader == "two_readers")


def test_a_matmul_with_several_rows_per_node_has_correct_gradients(gpu):
    y = b.contract(make_input("vectors", N, 3, 20), c.make_param("weight", 20, 70), "di,io->do")
    program = build_program([op("sin", y)])
    assert_gradients_match(program, [sample_inputs(program, generate_graph_with_degrees(*[1] * 30))])


@pytest.mark.parametrize("spec", ["i,io->o", "i,oi->o"])
def test_typed_weights_take_one_grouped_product(gpu, monkeypatch, spec):
    """Edge type 1 has no edge, and edge type 2 spans several tiles and chunks."""
    monkeypatch.setattr(heuristics, "MIN_CHUNK_ROWS", 16)
    type_domain = make("table_rows", size=4)
    key = make("checked", make_input("kind", E, dtype="int"), type_domain, place="here")
    table = c.make_param("table", 4, *({"i": 90, "o": 100}[letter] for letter in spec[2:4]))
    y = b.contract(b.gather(make_input("wide", N, 90), SRC), b.gather(make("as_rows", table, type_domain), key), spec)
    program = build_program([b.reduce(y * make_input("scale", E, 1), DST)])
    feed = sample_inputs(program, HUB_GRAPH)
    feed.inputs["kind"] = np.random.default_rng(0).permutation([0] * 5 + [2] * 70 + [3] * 3)
    assert_gradients_match(program, [feed])
    assert count_launches(gpu, "locate_tile") >= 3


def test_products_follow_the_tf32_setting(gpu):
    product, counts = apply_linear(op("sin", make_input("wide", E, 20)), "weight", 12), []
    for allowed, tolerance in ((False, 1e-5), (True, 1e-2)):
        with allow_tf32(allowed):
            assert_results_match(
                gpu, [b.reduce(op("sin", product), DST)], [TINY_GRAPH], convert=cast_to_float32, tolerance=tolerance
            )
        [kernel] = assert_compiles(gpu, [x for x in gpu.launch_counts if x.stages > 1][-1:])
        counts.append(kernel.ptx.count("wgmma.mma_async"))
    assert counts[0] >= 3 * counts[1] > 0


def test_a_tf32x3_matmul_has_the_precision_of_float32(gpu):
    """All terms are positive, so that the truncation errors of the TF32 parts accumulate."""
    x, weight = op("abs", make_input("wide", N, 64)), op("abs", c.make_param("weight", 64, 16))
    assert_results_match(
        gpu, [op("log", b.contract(x, weight, "i,io->o") / 40)], [TINY_GRAPH], convert=cast_to_float32, tolerance=5e-7
    )


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_a_tf32x3_matmul_propagates_non_finite_values(gpu, number):
    def inject_number(feed):
        feed.inputs["wide"][1, 3] = number
        return feed

    product = b.contract(make_input("wide", N, 20), c.make_param("weight", 20, 12), "i,io->o")
    assert_results_match(gpu, [product], [TINY_GRAPH], inject_number, cast_to_float32, 1e-4)


@pytest.mark.parametrize("name", ["mlp_sum", "mlp_max"])
def test_edge_matmuls_stay_fused_if_their_operands_exceed_the_memory_limit(gpu, fused_edge_products, name):
    program = elaborate_layer(name, 24)
    assert_gradients_match(program, [sample_scaled_inputs(program, HUB_GRAPH)], 1, cast_to_float32, 2e-3)
    assert_compiles(gpu, [x for x in filter(is_loop_kernel, gpu.launch_counts) if "device.dot" in x.source][:1])


def test_many_matmuls_in_a_fused_kernel_fit_in_shared_memory(gpu, fused_edge_products):
    x = make_input("wide", E, 64)
    for i in range(4):
        x = op("relu", apply_linear(x, f"weight{i}", 64) / 2)
    assert_results_match(gpu, [b.reduce(x, DST)], [TINY_GRAPH], convert=cast_to_float32, tolerance=1e-4)
    [kernel] = filter(is_loop_kernel, gpu.launch_counts)
    assert "device.dot" in kernel.source and compile_for_sm90(kernel).shared_bytes <= MAX_SHARED_BYTES


@pytest.mark.parametrize("spec", ["i,io->o", "i,oi->o"])
def test_a_weight_gradient_is_nan_only_where_the_cotangent_is_nonzero(gpu, spec):
    weight = c.make_param("weight", *({"i": 11, "o": 9}[letter] for letter in spec[2:4]))
    program = build_program([b.contract(make_input("wide", N, 11), weight, spec)])
    structure, seed, x, w = convert_to_arguments(sample_inputs(program, TINY_GRAPH))
    g = torch.rand(4, 9, dtype=x.dtype).index_fill(0, torch.tensor([2]), 0)
    expected = torch.einsum(f"ni,no->{spec[2:4]}", x.detach().index_fill(1, torch.tensor([10]), torch.nan), g)
    x.detach()[2, :5], x.detach()[3, 10] = torch.inf, torch.nan
    [y] = gpu.compile_program(program)(structure, seed, x, w)
    torch.testing.assert_close(torch.autograd.grad(y, w, g)[0], expected, equal_nan=True)
    assert not count_launches(gpu, "tl.abs"), "a guarded copy"
    assert_compiles(gpu, [x for x in gpu.launch_counts if not isinstance(x.source, str)])


def run_training_step(gpu, program, autocast_type, graph=HUB_GRAPH):
    """Returns the output and the gradients, and the bytes that the forward pass saves."""
    structure, seed, *tensors = convert_to_arguments(sample_scaled_inputs(program, graph))
    tensors, saved = cast_to_float32(tensors), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        [y] = gpu.compile_program(program).run_under_autocast(autocast_type, structure, seed, *tensors)
    saved_bytes = sum(x.nbytes for x in saved if not any(x is leaf for leaf in tensors))
    return [y, *torch.autograd.grad(y.sum(), tensors)], saved_bytes


def build_edge_mlp(activation):
    hidden = op(activation, apply_linear(make_input("wide", E, 32), "first", 64) + c.make_param("bias", 64))
    return build_program([b.reduce(op("sin", apply_linear(hidden, "second", 32)), DST)])


def test_autocast_multiplies_in_bfloat16(gpu):
    expected, _ = run_training_step(gpu, build_edge_mlp("tanh"), None)
    gpu.launch_counts.clear()
    actual, _ = run_training_step(gpu, build_edge_mlp("tanh"), torch.bfloat16)
    for x, y in zip(actual, expected, strict=True):
        assert x.dtype is torch.float32 and 0 < (x - y).norm() < 2e-2 * y.norm()
    assert all("bf16.bf16" in x.ptx for x in assert_compiles(gpu, [x for x in gpu.launch_counts if x.stages > 1]))


def test_autocast_saves_the_operands_and_results_of_products_in_bfloat16(gpu):
    """Only the bfloat16 run saves a copy of the input."""
    saved_bytes = [run_training_step(gpu, build_edge_mlp("relu"), x)[1] for x in (None, torch.bfloat16)]
    assert saved_bytes == [78 * (64 + 32) * 4, 78 * (32 + 64 + 32) * 2]


def test_the_gradient_of_a_max_reaches_every_argmax_in_bfloat16(gpu):
    hidden = op(
        "relu", b.gather(apply_linear(make_input("wide", N, 16), "first", 16), SRC) + make_input("shift", E, 16)
    )
    message = apply_linear(hidden, "second", 16) + c.make_param("last_bias", 16)
    program = build_program([b.fill_empty_segments(b.reduce(message, DST, "max"), DST)])
    [bias_gradient] = [x for x in run_training_step(gpu, program, torch.bfloat16)[0] if x.shape == (16,)]
    torch.testing.assert_close(bias_gradient, torch.full((16,), 4.0))


def test_an_extern_kernel_reads_a_value_stored_in_bfloat16(gpu, monkeypatch):
    monkeypatch.setattr(heuristics, "MAX_BLOCK_WIDTH", 16)
    program = build_program([op("sin", apply_linear(make_input("wide", E, 16), "weight", 24))])
    actual, expected = (run_training_step(gpu, program, x, TINY_GRAPH)[0] for x in (torch.bfloat16, None))
    assert all((x - y).norm() < 3e-2 * y.norm() for x, y in zip(actual, expected, strict=True))
