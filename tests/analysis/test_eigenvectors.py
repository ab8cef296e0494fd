"""Tests the eigenvector sign and basis checks, comparing each result with the reference interpreter."""

import pytest

from tests.support.linting import elaborate_last_model, find_broken_symmetries, get_counterexample, list_analysis_errors

SIGN, BASIS = "eigenvector-sign", "eigenvector-basis"


def make_model_spec(body):
    statements = body.replace("; ", "\n")
    return f"""
    layer Phi {{
      input x: node[3, 1]
      param mlp = MLP([1, 4, 4], tanh)
      aggregate a = max(x[src])
      output y = mlp(x + a)
    }}
    model M {{
      input h: node[2]
      input pe: node eigenvector[3]
      param a: [3] = normal(1)
      param phi = Phi()
      param g = MLP([1, 4, 2], tanh)
      param lin = Linear(3, 2)
      let v, λ = laplacian_eigen(edges, 3)
      {statements}
    }}"""


CASES = {
    "eigenvalues": ("output y = lin(λ)", set()),
    "projector": ("message y = dot(v[src], v[dst]); output y", set()),
    "heat kernel": ("message y over pairs = dot(exp(-λ) * v[src], v[dst]); output y", set()),
    "learned filters": ("message y = (v[src] * v[dst]) @ g(λ[:, None]); output y", set()),
    "resistance": ("message y = sum((v[src] - v[dst]) ** 2 / (λ + 1), axis = 0); output y", set()),
    "spectral convolution": ("readout c = sum(v[:, None] * h[None, :]); output y = v @ (g(λ[:, None]) * c)", set()),
    "softmax over the spectrum": ("output y = dot(softmax(λ, axis = 0), v * v)", set()),
    "filter of two eigenvalues": (
        "readout c = sum(v[:, None] * v[None, :] * h[0]); "
        "output y = dot(v, (c * tanh(λ[:, None] - 2 * λ[None, :])) @ v)",
        set(),
    ),
    "edges by spectral distance": ("output y = degree(radius(v, 0.77))", set()),
    "eigenvector output": ("output y: node eigenvector[3] = v * exp(-λ)", set()),
    "eigenvector input": ("message y = norm(pe[src] - pe[dst]); output y", set()),
    "one column": ("let f, μ = laplacian_eigen(edges, 1); output y = g(f) + g(-f)", set()),
    "absolute value": ("output y = abs(v)", {BASIS}),
    "square": ("output y = lin(v ** 2)", {BASIS}),
    "weight per column": ("output y = dot(a * v, v)", {BASIS}),
    "cut eigenspace": ("output y = norm(v[:1])", {BASIS}),
    "another spectrum": ("let f, μ = laplacian_eigen(self_loops(edges), 3); output y = dot(v * v, a * μ)", {BASIS}),
    "sign net": ("output y = sum(phi(v[:, None]) + phi(-v[:, None]), axis = 0)", {BASIS}),
    "sign net, added in turn": ("output y = (h[0] + phi(v[:, None])) + phi((-1 * v)[:, None])", {BASIS}),
    "sign net by maximum": ("output y = maximum(phi(pe[:, None]), phi(-pe[:, None]))", {BASIS}),
    "sign net, pooled first": ("output y = sum(phi(v[:, None]), axis = 0) + sum(phi(-v[:, None]), axis = 0)", {BASIS}),
    "sign net in a loop": ("output y = sum([g(v[j:j + 1]) + g(-v[j:j + 1]) for j in range(3)])", {BASIS}),
    "odd part times column": ("output y = (phi(v[:, None]) - phi(-v[:, None])) * v[:, None]", {BASIS}),
    "squared pairs": ("output y = (v[:, None] * v[None, :]) ** 2", {BASIS}),
    "raw": ("output y = v", {SIGN, BASIS}),
    "raw input": ("output y = lin(pe)", {SIGN, BASIS}),
    "joint flip": ("output y = tanh(lin(v)) + tanh(lin(-v))", {SIGN, BASIS}),
    "two columns": ("output y = v[0] * v[1]", {SIGN, BASIS}),
    "length of the sum": ("output y = abs(sum(v, axis = 0))", {SIGN, BASIS}),
    "unequal halves": ("output y = phi(v[:, None]) + 2 * phi(-v[:, None])", {SIGN, BASIS}),
    "odd part": ("output y = phi(v[:, None]) - phi(-v[:, None])", {SIGN, BASIS}),
    "two sources": ("output y = dot(v, pe)", {SIGN, BASIS}),
    "edges by sign": ("output y = degree(filter(edges, v[src][0] > 0.3))", {SIGN, BASIS}),
    "gradient of one half": ("let x = a * v; output y = grad(exp(x) + exp(a * -v), x) * v", {SIGN, BASIS}),
}


@pytest.mark.parametrize("name", CASES)
def test_error_codes_match_the_interpreter(name):
    body, codes = CASES[name]
    program = elaborate_last_model(make_model_spec(body))
    errors = list_analysis_errors(program)
    assert {error.code for error in errors} == codes
    assert {error.code for error in errors if get_counterexample(error)} == codes
    assert find_broken_symmetries(program, seeds=(0, 1)) - {"renumbering", "batch"} <= codes


def test_eigenvector_signs_are_independent_per_graph():
    body = "param bn = BatchNorm(1); let f, μ = laplacian_eigen(edges, 1); output y = abs(bn(f))"
    assert {error.code for error in list_analysis_errors(elaborate_last_model(make_model_spec(body)))} == {SIGN}


def test_sign_masks_support_more_than_64_columns():
    text = "model M {{\ninput pe: node eigenvector[70]\noutput y = {}\n}}"
    assert list_analysis_errors(elaborate_last_model(text.format("dot(pe, pe)"))) == []
    assert SIGN in [error.code for error in list_analysis_errors(elaborate_last_model(text.format("pe[1] * pe[65]")))]
