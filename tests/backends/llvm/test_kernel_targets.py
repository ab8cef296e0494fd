"""Tests the accuracy, memory use, fusion and portability of the generated CPU kernels."""

import math
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

import mpcompile
from mpcompile.api.backend_registry import get_program_runner
from mpcompile.backends.llvm import (
    attention,
    buffer_pool,
    compile_program,
    heuristics,
    jit,
    kernel_codegen,
    runtime_kernels,
    vector_math,
)
from mpcompile.backends.llvm.gemm import cache_blocked, sparse
from mpcompile.ir.interpret import interpret_program
from tests.support import op_cases as c
from tests.support.kernel_assertions import LARGE_GRAPH, assert_gradients_match, cast_to_float32
from tests.support.kernel_workloads import make_sparse_matrix, run_training_step
from tests.support.layer_cases import elaborate_layer, sample_scaled_inputs
from tests.support.op_cases import build_program, convert_to_arguments, op, sample_inputs


def test_elementary_functions_are_accurate():
    sizes = np.concatenate([np.geomspace(1e-44, 1e5, 20_000), np.linspace(0, 110, 20_000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    program = build_program([op(name, c.make_input("x", c.N)) for name in vector_math.UNARY_FUNCTIONS])
    feed = sample_inputs(program, c.InterpreterInputs({"node": len(x)}), x=x.astype(float))
    results = compile_program(program)(*convert_to_arguments(feed)[:2], torch.from_numpy(x))
    for name, actual, expected in zip(
        vector_math.UNARY_FUNCTIONS, results, interpret_program(program, feed).values(), strict=True
    ):
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(actual, expected.astype(np.float32), rtol=5e-7, atol=1e-38, err_msg=name)


def test_exp_is_accurate_in_float64():
    sizes = np.concatenate([np.geomspace(1e-300, 1e300, 20_000), np.linspace(0, 760, 200_000), [np.inf, np.nan]])
    x, program = np.concatenate([sizes, -sizes]), build_program([op("exp", c.make_input("x", c.N))])
    feed = sample_inputs(program, c.InterpreterInputs({"node": len(x)}), x=x)
    [actual] = compile_program(program)(*convert_to_arguments(feed))
    np.testing.assert_allclose(actual.detach(), interpret_program(program, feed)["out0"], rtol=3e-16, atol=5e-324)


@pytest.mark.parametrize("name", vector_math.BINARY_FUNCTIONS)
def test_binary_functions_are_accurate(name):
    special = [0, 1e-44, 1e-20, 0.3, 0.5, 1, 1.0000001, 2, 3, 2.5, 7, 80, 1e7, 1e30, np.inf, np.nan]
    sizes = np.concatenate([special, np.geomspace(1e-3, 100, 120)])
    x, y = (v.ravel() for v in np.meshgrid(*[np.concatenate([sizes, -sizes]).astype(np.float32)] * 2))
    program = build_program([op(name, c.make_input("x", c.N), c.make_input("y", c.N))])
    feed = sample_inputs(program, c.InterpreterInputs({"node": len(x)}), x=x.astype(float), y=y.astype(float))
    structure, seed, *tensors = convert_to_arguments(feed)
    actual = compile_program(program)(structure, seed, *cast_to_float32(tensors))[0].detach().numpy()
    with np.errstate(over="ignore"):
        expected = interpret_program(program, feed)["out0"].astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=5e-7, atol=1e-38)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize(
    ("dtype", "autocast", "float_type", "tolerance"),
    [(torch.float64, False, "double", 1e-13), (torch.bfloat16, True, "float", 0.03)],
)
def test_other_float_types_run_on_the_kernels(dtype, autocast, float_type, tolerance, monkeypatch):
    float_types, load = [], kernel_codegen.load_kernel
    monkeypatch.setattr(
        kernel_codegen,
        "load_kernel",
        lambda group, float_type: float_types.append(float_type) or load(group, float_type),
    )
    get_program_runner.cache_clear()
    torch.manual_seed(0)
    conv, eager = (mpcompile.load("std.conv", backend=x).GATv2Conv(12, 5, heads=3) for x in ("auto", "torch"))
    eager.double().load_state_dict(conv.state_dict())
    x, edges = torch.randn(30, 12).to(dtype).requires_grad_(), torch.randint(30, (2, 90))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = conv(x, edges)
        forward = len(float_types)
        [gradient] = torch.autograd.grad(y.sum(), x)
    assert 0 < forward < len(float_types) and set(float_types) == {float_type} and y.dtype == gradient.dtype == dtype
    exact = eager(wide := x.detach().double().requires_grad_(), edges)
    expected = [exact, *torch.autograd.grad(exact.sum(), wide)]
    torch.testing.assert_close([y.double(), gradient.double()], expected, rtol=0, atol=tolerance)


def test_attention_allocates_no_edges_by_features_buffer(monkeypatch):
    sizes, allocate = [], buffer_pool.allocate_tensor
    conv = mpcompile.load("std.conv").GATv2Conv(128, 16, heads=8)
    monkeypatch.setattr(
        "mpcompile.backends.llvm.target._CpuTarget.allocate_tensor",
        lambda _, shape, size, dtype: sizes.append(size) or allocate(shape, size, dtype),
    )
    edges = torch.randint(1000, (2, 150_000), generator=torch.Generator().manual_seed(0))
    conv(torch.randn(1000, 128, requires_grad=True), edges).sum().backward()
    assert 1000 * 128 <= max(sizes) <= 151_000 * 8


@pytest.mark.parametrize("index", [[], [3], [1, 1, 2, 4, 4], [0, 0, 5], [1, 2, 4, 3], [2, 0, 2, 0]])
def test_csr_construction_is_a_stable_sort(index):
    index = torch.tensor(index, dtype=torch.int64)
    bounds = [0, *index.bincount(minlength=6).cumsum(0).tolist()]
    assert runtime_kernels.build_csr(index, 6).tolist() == bounds + index.argsort(stable=True).tolist()


@pytest.mark.parametrize("dtype", runtime_kernels.LLVM_FLOAT_TYPES)
@pytest.mark.parametrize("size", [0, 5, 16, 2**16, 5 * 2**16 + 19])
def test_has_nan_detects_a_nan_at_any_index(size, dtype):
    x = torch.full([size + 1], math.inf, dtype=dtype)
    x[-1] = math.nan
    assert not runtime_kernels.has_nan(x[:-1])
    for index in {0, size // 2, size - 1} if size else ():
        assert runtime_kernels.has_nan(x[:-1].index_fill(0, torch.tensor(index), math.nan))


def test_the_free_list_shrinks_with_the_allocated_bytes():
    buffer_pool.clear_free_lists()
    size, in_use = 2**30, sum(buffer.size for _, buffer in buffer_pool._allocated.values())
    buffers = [buffer_pool.allocate_tensor((size,), size, torch.bool) for _ in range(4)]
    address = buffers.pop().data_ptr()
    assert buffer_pool.allocate_tensor((size,), size, torch.bool).data_ptr() == address
    buffers.clear()
    assert buffer_pool._count_free_bytes() <= max(heuristics.MAX_FREE_POOL_BYTES, in_use)


def test_a_buffer_is_reused_only_when_nothing_refers_to_it():
    buffer_pool.clear_free_lists()
    first = buffer_pool.allocate_tensor((100_000,), 100_000, torch.float32).fill_(1)
    address, view = first.data_ptr(), first[5:10]
    del first
    second = buffer_pool.allocate_tensor((100_000,), 100_000, torch.float32).fill_(2)
    assert view.tolist() == [1] * 5 and second.data_ptr() != address
    del view
    assert buffer_pool.allocate_tensor((50_000,), 50_000, torch.int64).data_ptr() == address


@pytest.mark.parametrize("features", ["+avx,+sse2", "+neon"])
@pytest.mark.parametrize("name", ["attention", "narrow_heads", "mlp_max"])
def test_gradients_match_at_other_vector_widths(name, features, monkeypatch):
    monkeypatch.setattr(jit, "get_host_features", lambda: jit.parse_cpu_features(features))
    program = elaborate_layer(name, 75)
    assert_gradients_match(program, [sample_scaled_inputs(program, LARGE_GRAPH)], 1, cast_to_float32, 2e-3)


@pytest.mark.parametrize(
    ("triple", "cpu", "features"),
    [
        ("x86_64-unknown-linux-gnu", "haswell", "+avx,+sse2"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
        ("arm64-apple-darwin", "apple-m1", "+neon"),
    ],
)
def test_kernels_compile_for_other_machines(triple, cpu, features, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    load, symbols, machine = kernel_codegen.load_kernel, set(), jit.parse_cpu_features(features)

    def record_symbols(text):
        code = jit.compile_object_code(text, triple, cpu, features)
        symbols.update(re.findall(rb"(?<=\0)_?(__[a-z]\w{3,}|fmaf?|malloc)(?=\0)", code))

    def cross_compile(kernel, float_type):
        record_symbols(kernel_codegen.render_kernel(kernel, float_type, machine)[0])
        return load(kernel, float_type)

    monkeypatch.setattr(kernel_codegen, "load_kernel", cross_compile)
    wide, weight = c.make_input("wide", c.N, 75), c.make_param("weight", 20, 75)
    mapped = c.b.contract(wide, weight, "i,oi->o")
    for program in (elaborate_layer("forces", 24), build_program([op("atan2", op("pow", mapped, mapped), mapped)])):
        run_training_step(compile_program(program), sample_scaled_inputs(program, c.GRAPHS["batch"]))
    for text in (
        cache_blocked.render_module(machine, "double"),
        attention.render_module(attention._emit_forward, 2, [5] * 4, machine, "float"),
    ):
        record_symbols(text)
    # The JIT does not link a compiler runtime library, so kernels must not call its routines.
    assert symbols - {
        b"__text",
        b"__const",
        b"__literal4",
        b"__literal8",
        b"__literal16",
        b"__compact_unwind",
        b"__eh_frame",
    } == {b"malloc"}


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("message", ["tanh(lin(h[src]))", "lin(h[src])", "log(h[src] * h[src]) * w", "w * h[dst]"])
def test_a_nan_at_an_isolated_node_reaches_no_gradient(backend, message):
    text = f"""model M {{
      input h: node[12]
      param lin = Linear(12, 9)
      param w: [12] = 1
      aggregate a = mean({message})
      output a
    }}"""
    with pytest.warns(UserWarning, match="unused"):
        model = mpcompile.loads(text, backend=backend).M()
    results = []
    for isolated_value in (math.nan, 1):
        h = torch.linspace(1, 2, 36).view(3, 12)
        h[2] = isolated_value
        leaves = [h.requires_grad_(), *model.parameters()]
        out = model(h, torch.tensor([[0, 1], [1, 0]]))
        results.append([out, *torch.autograd.grad(out.sum(), leaves, materialize_grads=True)])
    torch.testing.assert_close(*results)


def test_a_matmul_is_fused_with_the_preceding_reduction(monkeypatch):
    results, load = [], kernel_codegen.load_kernel
    monkeypatch.setattr(
        kernel_codegen, "load_kernel", lambda group, float_type: results.append(group) or load(group, float_type)
    )
    pooled = c.b.reduce(c.b.gather(c.make_input("h", c.N, 24), c.SRC), c.DST)
    program = build_program([c.b.contract(op("tanh", pooled), c.make_param("weight", 9, 24), "i,oi->o")])
    feed = sample_scaled_inputs(program, c.generate_multigraph([4000], 3, 1))
    with torch.no_grad():
        c.assert_results_close(
            compile_program(program)(*convert_to_arguments(feed)), interpret_program(program, feed).values()
        )
    assert [(group.intermediates, len(group.results)) for group in results] == [([pooled], 1)]


def test_equal_layers_are_rendered_once():
    def count_renderings(layers):
        text = f"""model M {{
          input x: node[10]
          for t in range({layers}) {{
            param f = MLP([20, 10, 10], tanh)
            aggregate x = max(f(concat([x[src], x[dst]])))
          }}
          output x
        }}"""
        kernel_codegen._render_template.cache_clear()
        with torch.no_grad():
            mpcompile.loads(text).M()(torch.ones(3, 10), torch.tensor([[0, 1], [1, 2]]))
        return kernel_codegen._render_template.cache_info().misses

    assert count_renderings(9) == count_renderings(3)


@pytest.mark.parametrize(
    ("width", "out", "dtype"), [(333, 75, torch.float32), (64, 150, torch.float64), (2000, 150, torch.float32)]
)
def test_skipping_zeros_changes_no_bit(width, out, dtype, monkeypatch):
    torch.manual_seed(0)
    x, cotangent = make_sparse_matrix(300, width).to(dtype), torch.randn(300, out, dtype=dtype)
    text = f"model M {{\n input x: node[{width}]\n param f = Linear({width}, {out})\n output y = f(x)\n}}"
    model = mpcompile.loads(text).M().to(dtype)

    def run_forward_backward(model):
        y = model(x)
        return y, *torch.autograd.grad(y, model.f.weight, cotangent)

    skipping = run_forward_backward(model)
    torch.testing.assert_close(skipping, (x @ model.f.weight.T + model.f.bias, cotangent.T @ x), atol=1e-4, rtol=0)
    monkeypatch.setattr(sparse, "MASK_BITS", math.inf)
    kernel_codegen._render_template.cache_clear()
    get_program_runner.cache_clear()
    dense = mpcompile.loads(text).M().to(dtype)
    dense.load_state_dict(model.state_dict())
    assert all(map(torch.equal, skipping, run_forward_backward(dense)))
    kernel_codegen._render_template.cache_clear()
    get_program_runner.cache_clear()


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_zero_times_a_non_finite_value_is_not_skipped(bad):
    torch.manual_seed(0)
    model = mpcompile.loads("model M {\n input x: node[333]\n param f = Linear(333, 75)\n output y = f(x)\n}").M()
    x, cotangent, weight = make_sparse_matrix(300, 333), torch.randn(300, 75), model.f.weight
    x[5, 7], weight.data[74, 332], cotangent[9, 74] = bad, bad, bad
    y = model(x)
    torch.testing.assert_close(y, x @ weight.T + model.f.bias, equal_nan=True)
    torch.testing.assert_close(torch.autograd.grad(y, weight, cotangent)[0], cotangent.T @ x, equal_nan=True)
