"""Tests `**pairs`, `even_if_empty`, and the built-ins that depend on the training mode."""

import numpy as np
import pytest
import torch

import mpcompile
from mpcompile.ir.interpret import evaluate_values
from tests.support.front_end import (
    BATCH,
    DST,
    SRC,
    assert_close,
    collect_diagnostics,
    elaborate_text,
    interpret_text,
    make_interpreter_inputs,
    sample_normal,
)

X = sample_normal(7, 3)
AFFINE = "fn affine(x, a = 1, b = 0) = a * x + b\n"


def test_spliced_pairs_become_keyword_arguments():
    assert_close(
        interpret_text(AFFINE + 'model M { input x: node[3]\n output y = affine(x, **[["b", 2]], a = 3) }', x=X),
        3 * X + 2,
    )


def test_dict_hyperparameter_is_converted_to_pairs():
    spec = mpcompile.loads(AFFINE + "model M(given) { input x: node[3]\n output y = affine(x, **given) }")
    assert_close(spec.M({"a": 5})(torch.tensor(X)).numpy(), 5 * X)


@pytest.mark.parametrize(
    ("call", "code", "message"),
    [
        ('affine(x, **[["c", 2]])', "argument", "no argument `c`"),
        ('affine(x, a = 1, **[["a", 2]])', "duplicate", "`a` is given twice"),
        ("affine(x, **[1, 2])", "type", "`[name, value]` pairs"),
        ("affine(x, **x)", "type", "`[name, value]` pairs"),
        ("even_if_empty(x)", "placement", "`aggregator`"),
        ("batch_mean(x, x)", "type", "`buffer`"),
    ],
)
def test_invalid_call_reports_code_and_message(call, code, message):
    [error] = collect_diagnostics(AFFINE + f"model M {{ input x: node[3]\n output y = {call} }}")
    assert error.code == code and message in error.message


@pytest.mark.parametrize(
    ("result", "arguments", "empty"),
    [("sum(m) + 5", "", 0), ("even_if_empty(sum(m) + 5)", "", 5), ("even_if_empty(sum(m) + 5)", ", empty = 0", 0)],
)
def test_aggregator_result_for_empty_set(result, arguments, empty):
    text = f"aggregator f(m) = {result}\nmodel M {{ input x: node[3]\n aggregate a = f(x[src]{arguments})\n output a }}"
    expected = [X[SRC[node == DST]].sum(0) + 5 if node in DST else np.full(3, empty) for node in range(7)]
    assert_close(interpret_text(text, x=X), np.array(expected))


def evaluate_body(body, training, **buffers):
    program = elaborate_text(f"model M {{ input x: node[3]\n{body} }}").specialize_mode(training)
    return evaluate_values(program.roots, make_interpreter_inputs({"x": X}, buffers, training=training))


def test_batch_mean_updates_buffer_only_for_features_with_unmasked_rows():
    body = "buffer m: [3] = 0\n output y = x - batch_mean(x, m, 0.25, x > [-9, 0, 9])"
    old, means = np.array([1.0, 2, 3]), np.array([X[:, 0].mean(), X[X[:, 1] > 0, 1].mean(), 0])
    y, new = evaluate_body(body, True, m=old)
    assert_close(y, X - means)
    assert_close(new, np.array([*(0.75 * old + 0.25 * means)[:2], 3]))
    [y] = evaluate_body(body, False, m=old)
    assert_close(y, X - old)


def test_by_mode_broadcasts_both_branches_to_one_type():
    body = "readout g = sum(x)\n output y = x - by_mode(g, 2)"
    assert_close(evaluate_body(body, True)[0], X - np.array([X[graph == BATCH].sum(0) for graph in BATCH]))
    assert_close(evaluate_body(body, False)[0], X - 2)


def test_batch_norm_below_min_rows_reads_buffers_without_updating_them():
    body = "buffer m: [3] = 0\n buffer v: [3] = 1\n buffer n: int = 0\n output y = batch_norm(x, m, v, n, 0.1, 0, 8)"
    y, m, v, n = evaluate_body(body, True, m=np.ones(3), v=np.full(3, 4.0), n=5)
    assert_close(y, (X - 1) / 2)
    assert (m.tolist(), v.tolist(), n) == ([1, 1, 1], [4, 4, 4], 5)
