"""Tests that CPU results and derivatives are bitwise equal for any number of threads."""

import pytest
import torch

import mpcompile
from mpcompile.backends.heuristics import GraphSizeLimit
from mpcompile.backends.llvm import compile_program
from tests.support import op_cases as c
from tests.support.kernel_workloads import make_sparse_matrix, run_training_step
from tests.support.layer_cases import elaborate_layer, sample_scaled_inputs


def assert_independent_of_thread_count(compute):
    """Asserts that `compute()` returns bitwise equal tensors with 1, 2, 3 and 16 threads."""
    results, previous_count = [], torch.get_num_threads()
    try:
        for count in (1, 2, 3, 16):
            torch.set_num_threads(count)
            results.append(compute())
    finally:
        torch.set_num_threads(previous_count)
    assert all(torch.equal(x, y) for other in results[1:] for x, y in zip(results[0], other, strict=True))


@pytest.mark.parametrize("name", ["attention", "mlp_max", "readout", "wide_relations"])
def test_kernels_are_deterministic(name):
    program = elaborate_layer(name, 75)
    run, feed = compile_program(program), sample_scaled_inputs(program, c.generate_multigraph([4000], 6, 1))
    assert_independent_of_thread_count(lambda: run_training_step(run, feed))


def test_a_wide_sparse_input_layer_is_deterministic():
    conv, x = mpcompile.load("std.conv").SAGEConv(2000, 150).double(), make_sparse_matrix(2500, 2000).double()
    edges = torch.randint(2500, (2, 9000))
    assert_independent_of_thread_count(
        lambda: [y := conv(x, edges), *torch.autograd.grad(y, [*conv.parameters()], y.detach())]
    )


BODIES = {
    "large_weights": "param f = Linear(40, 7000)\n param g = Linear(7000, 40)\n output y = g(tanh(f(x)))",
    "heads": "param w: [2, 20, 300] = glorot\n output y = tanh(reshape(x, [2, 1, 20]) @ w)",
    "arithmetic_on_weights": "param w: [1100003] = normal(1)\n output y = x * sum(sigmoid(w), axis = -1)",
    "attention": """let q = reshape(x, [1, 40])
      message s over pairs = dot(q[dst], tanh(q[src]))
      aggregate y = sum(softmax(s)[:, None] * q[src])
      output y""",
    "fold": """param w: [40, 40] = glorot
      aggregate y = recurrent(x[src], w)
      output y""",
    "eigenvectors": "let v, _ = laplacian_eigen(edges, 3)\n output y = x[0:3] * v",
}
PREAMBLE = """
aggregator recurrent(x, w) {
  fold element in x with state = zeros(40) {
    let state = sigmoid(state @ w + element)
  }
  return state
}
"""


@pytest.mark.parametrize(
    ("name", "dtype", "orders"),
    [
        *((name, torch.float64, 1) for name in BODIES),
        ("large_weights", torch.float32, 2),
        ("large_weights", torch.bfloat16, 1),
        ("attention", torch.float32, 1),
    ],
)
@pytest.mark.filterwarnings("ignore::mpcompile.SpecWarning")
def test_extern_kernels_are_deterministic(name, dtype, orders, monkeypatch):
    monkeypatch.setattr("mpcompile.backends.llvm.heuristics.SMALL_GRAPH", GraphSizeLimit(pairs=0))
    text = f"{PREAMBLE}model M {{\n input x: node[40]\n input edges: node -> node\n {BODIES[name]}\n}}"
    float_type = torch.promote_types(dtype, torch.float32)
    model = mpcompile.loads(text, allow=["order-dependent", "eigenvector-sign", "eigenvector-basis"]).M().to(float_type)
    x, edges = torch.randn(301, 40, dtype=float_type, requires_grad=True), torch.randint(301, (2, 1500))

    def compute():
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype != float_type):
            with torch.no_grad():
                results = [model(x, mpcompile.Graph(edges, 301))]
            last = [model(x, edges)]
        for order in range(1, orders + 1):
            results += last
            last = [y for y in last if y.requires_grad]
            leaves, cotangents = [x, *model.parameters()], [y.detach() for y in last]
            last = torch.autograd.grad(last, leaves, cotangents, create_graph=order < orders, materialize_grads=True)
        return [*results, *last]

    assert_independent_of_thread_count(compute)
