"""Tests that the independent variables of `grad` stay distinct under defaults, modes, inlining and export."""

import pytest
import torch

from tests.support.backends import BACKENDS, TORCH_BACKENDS, Backend, assert_values, make_edge_index, make_floats

X = make_floats(1, 2)
TWO_INPUTS = """
layer Inner {{
  input x: node
  input a: node = {a}
  input b: node = {b}
  output y = grad(x * a + 10 * b, a)
}}
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_omitted_inputs_with_equal_defaults_stay_independent(backend):
    model = Backend(backend).build("""
        input x: node
        input a: node = 0
        input b: node = 0
        input c: node = a
        let shifted = a + 1
        output da = grad(x * a + 10 * b + 100 * c, a)
        output dc = grad(x * c + 10 * a, c)
        output dshifted = grad(x * shifted + 10 * (b + 1), shifted)""")
    for gradient in model(X):
        assert_values(gradient, X)


@pytest.mark.parametrize(
    ("a", "b", "arguments"),
    [("0", "0", "x"), ("0", "a", "x"), ("2 * x", "2 * x", "x"), ("0", "0", "x, h, h"), ("0", "a", "x, h")],
)
def test_the_inputs_of_a_called_layer_stay_independent(a, b, arguments):
    caller = f"model M {{\ninput x: node\nparam inner = Inner()\nlet h = x + 1\noutput y = inner({arguments})\n}}"
    assert_values(Backend("torch").build(TWO_INPUTS.format(a=a, b=b) + caller)(X), X)


def test_an_outer_gradient_passes_through_every_input_of_a_layer():
    model = Backend("torch").build("""
        layer Inner {
          input x: node
          input x_dst: node = x
          output y = grad(x * x * x_dst, x)
        }
        model M {
          input x: node
          param inner = Inner()
          output y = inner(x)
          output dy = grad(y, x)
        }""")
    y, dy = model(X)
    assert_values(y, 2 * X * X)
    assert_values(dy, 4 * X)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gradient_passes_through_a_computed_default(backend):
    text = "input x: node\ninput w: node = x * x\ninput scale: node = 1\noutput y = grad(scale * (w + x), x)"
    model = Backend(backend).build(text, inputs=["scale"])
    assert_values(model(X, scale=make_floats(1, 1)), 2 * X + 1)
    if backend in TORCH_BACKENDS:
        assert_values(model(X, w=X * X), [1, 1])


def test_named_constants_stay_independent():
    text = "input x: node\nupdate a = 0.0\nupdate b = 0.0\noutput y = grad(x * a + 10 * b, a)"
    assert_values(Backend("torch").build(text)(X), X)


def test_an_equal_expression_is_the_same_variable():
    assert_values(Backend("torch").build("input x: node\noutput y = grad(sin(x) ** 2, sin(x))")(X), 2 * X.sin())


@pytest.mark.parametrize("backend", BACKENDS)
def test_evaluation_mode_merges_no_variable(backend):
    model = Backend(backend).build("""
        input x: node
        input w: edge
        let dropped, undropped, chosen = dropout(x, 0.5), dropout(x, 0), by_mode(2 * x, x)
        message sampled over sample(edges, 1) = carry(w)
        aggregate total = sum(sampled)
        aggregate other over edges = sum(w)
        output a = grad(dropped + 10 * x, dropped)
        output b = grad(undropped + 10 * x, undropped)
        output c = grad(chosen + 10 * x, chosen)
        output d = grad(total + 10 * other, total)""")
    for gradient in model(X, make_edge_index((0, 1)), make_floats(3)):
        assert_values(gradient, [1, 1])


def test_a_submodule_in_evaluation_mode_merges_no_variable():
    model = Backend("torch").build(
        """
        layer Inner {
          input x: node
          let dropped, chosen = dropout(x, 0.5), by_mode(2 * x, x)
          aggregate sampled over sample(edges, 1) = sum(x[src])
          aggregate other over edges = sum(x[src])
          output y = sum([grad(z + 10 * (x + other), z) for z in [dropped, chosen, sampled]])
        }
        model M {
          input x: node
          param inner = Inner()
          output y = inner(x)
        }""",
        training=True,
    )
    model.inner.eval()
    assert_values(model(X, make_edge_index((0, 1))), [3, 3])


def test_decomposing_a_mean_merges_no_variable():
    text = "input x: node\naggregate s = sum(x[src])\naggregate m = mean(x[src])\noutput y = grad(s + 10 * m, s)"
    assert_values(Backend("torch").build(text)(X, make_edge_index((0, 1))), [1, 1])


def test_gradient_of_a_message_has_its_derived_edge_set_as_domain():
    model = Backend("torch").build("""
        input x: node
        readout centre = mean(x)
        message m over radius(x - centre, 2) = x[src]
        aggregate y = sum(m * grad(m * m * centre, m))
        output y""")
    assert_values(model(X), [12, 3])


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_tensor_for_both_sides_gives_the_senders_gradient(backend):
    model = Backend(backend).build("""
        nodes source, target
        input edges: source -> target
        input x: source[2]
        input x_dst: target[2] = x
        aggregate y = sum(x[src] * x_dst[dst])
        output dx = grad(y, x)""")
    assert_values(model(make_floats([1, 2], [3, 4]), make_edge_index((0, 1))), [[3, 4], [0, 0]])


def test_saliency_of_attention_dropout_is_translation_invariant():
    model = Backend("torch").build("""
        input pos: node point[3]
        input s: node
        message a over self_loops(edges) = softmax(s[src])
        aggregate c = sum(a * pos[src])
        message z = dropout(a, 0.1)
        aggregate e = sum(z * z)
        output saliency = grad(e + dot(c - pos, c - pos), z)""")
    saliency = model(torch.randn(2, 3) + 10, make_edge_index((0, 1)), make_floats(0, 0))
    assert_values(saliency, [1, 2, 1])


@pytest.mark.parametrize("backend", TORCH_BACKENDS)
@pytest.mark.parametrize(
    ("expression", "curvature"),
    [
        ("norm(x) ** 2", 2),
        ("exp(-0.5 * norm(x) * norm(x))", -1),
        ("(norm(x, keepdims = true) / 2) ** 2", 0.5),
        ("(-3 * norm(x))[None] ** 2", 18),
        ("abs(x) ** 2", 2),
    ],
)
def test_a_squared_norm_has_its_hessian_at_zero(backend, expression, curvature):
    model = Backend(backend).build(f"input x: node[3]\noutput y = {expression}")
    hessian = torch.autograd.functional.hessian(lambda x: model(x).sum(), torch.zeros(1, 3))
    assert_values(hessian.reshape(3, 3), curvature * torch.eye(3))


def test_a_squared_norm_has_its_second_grad_at_zero():
    model = Backend("torch").build("""
        input x: node[2]
        readout spread = std(x) ** 2
        output a = grad(grad(norm(x) ** 2, x)[0], x)
        output b = grad(grad(spread[0], x)[0] * [1, 0] * x[1], x)
        output root = sqrt(x[0] - 1) ** 2""")
    a, b, root = model(make_floats([0, 0], [0, 1]))
    assert_values(a, [[2, 0], [2, 0]])
    assert_values(b, [[-0.5, 0], [0.5, 0]])
    assert root.isnan().all()
