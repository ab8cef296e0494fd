"""Compares every built-in function, run by the reference interpreter, with NumPy and PyTorch."""

import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import erf, log_softmax, logsumexp, softmax

from mpcompile.elaborate.builtins import BUILTINS
from mpcompile.elaborate.modules import load_prelude
from mpcompile.ir.interpret import interpret_program
from tests.support.front_end import (
    BATCH,
    DST,
    EDGES,
    NUM_NODES,
    SRC,
    assert_close,
    elaborate_text,
    interpret_text,
    make_interpreter_inputs,
    sample_normal,
)
from tests.support.paths import ROOT

X, Y, M = sample_normal(NUM_NODES, 3), sample_normal(NUM_NODES, 3, seed=1), sample_normal(NUM_NODES, 2, 3)
K = np.array([0, 2, 1, 1, 0, 2, 2])
T, G = sample_normal(3, 4), sample_normal(3, 3)
W = sample_normal(len(SRC), 3)
TIED = np.round(W)
INPUT_DECLARATIONS = """
  input x: node[3]
  input y: node[3]
  input m: node[2, 3]
  input k: node int
  input t: [3, 4]
  input g: graph[3]
  input w: edge[3]
  input tied: edge[3]
"""


def interpret_body(body, declarations=""):
    return interpret_text(
        f"{declarations}\nmodel M {{{INPUT_DECLARATIONS}{body}\n}}", x=X, y=Y, m=M, k=K, t=T, g=G, w=W, tied=TIED
    )


def apply_torch_function(function, *args):
    return function(torch.tensor(X), *args).numpy()


ROW_WISE_CASES = {
    "x + y * 2 - 1 / x": X + Y * 2 - 1 / X,
    "-x ** 2": -(X**2),
    "abs(x) ** 0.5 + 2 ** x + x ** 3": abs(X) ** 0.5 + 2**X + X**3,
    "x // 0.3 + x % 0.3": X // 0.3 + X % 0.3,
    "(k - 1) // 2 + (k - 1) % 2": (K - 1) // 2 + (K - 1) % 2,
    "k / 2": K / 2,
    "(x < y) & ~(x >= 0) | (y > 1)": (X < Y) & ~(X >= 0) | (Y > 1),
    "-1 < x <= 0.5 or not y != y and k == 2": ((X > -1) & (X <= 0.5)) | (K == 2)[:, None],
    "x * k + g": X * K[:, None] + G[BATCH],
    "x * [1, 2, 3] * pi": X * [1, 2, 3] * math.pi,
    "m * x[None]": M * X[:, None],
    "m * x[:1]": M * X[:, :1, None],
    "x[:, None] * t": X[:, :, None] * T,
    "exp(x) + log(abs(x)) + sqrt(abs(y))": np.exp(X) + np.log(abs(X)) + np.sqrt(abs(Y)),
    "sin(x) * cos(y) + atan2(x, y)": np.sin(X) * np.cos(Y) + np.arctan2(X, Y),
    "floor(x) + 2 * ceil(y) + sign(x)": np.floor(X) + 2 * np.ceil(Y) + np.sign(X),
    "tanh(x) + erf(y)": np.tanh(X) + erf(Y),
    "square(x) + rsqrt(abs(y)) + identity(x)": X**2 + abs(Y) ** -0.5 + X,
    "sigmoid(x)": apply_torch_function(F.sigmoid),
    "relu(x)": apply_torch_function(F.relu),
    "leaky_relu(x) + leaky_relu(x, 0.2)": apply_torch_function(F.leaky_relu) + apply_torch_function(F.leaky_relu, 0.2),
    "elu(x) + elu(x, alpha = 2)": apply_torch_function(F.elu) + apply_torch_function(F.elu, 2),
    "silu(x)": apply_torch_function(F.silu),
    "gelu(x)": apply_torch_function(F.gelu),
    "softplus(x)": apply_torch_function(F.softplus),
    "minimum(x, y) * maximum(x, 0.5)": np.minimum(X, Y) * np.maximum(X, 0.5),
    "clamp(x, -0.5, 0.5) + clamp(y, max = 0)": X.clip(-0.5, 0.5) + Y.clip(None, 0),
    "where(x > 0, y, -inf)": np.where(X > 0, Y, -np.inf),
    "dropout(detach(x), 0.5)": X,
    "int(3 * x) + float(k)": np.trunc(3 * X) + K[:, None],
    "x[-1]": X[:, -1],
    "x[1:]": X[:, 1:],
    "x[::-2]": X[:, ::-2],
    "x[2:1]": X[:, 2:1],
    "m[1, None, [2, 0, 1]]": M[:, 1, [2, 0, 1]][:, None],
    "m[..., 0, None]": M[..., :1],
    "t[k]": T[K],
    "t[k, 1:3]": T[K, 1:3],
    "t[stack([k, 2 - k])]": T[np.stack([K, 2 - K], 1)],
    "[5, 6, 7][k]": K + 5,
    "reshape(m, [3, -1])": M.reshape(-1, 3, 2),
    "flatten(transpose(m))": M.transpose(0, 2, 1).reshape(-1, 6),
    "transpose(m[None], [2, 0, 1])": M[:, None].transpose(0, 3, 1, 2),
    "transpose(m[None], 0, -1)": M[:, None].swapaxes(1, 3),
    "concat([x, k, g, ones(2)])": np.hstack([X, K[:, None], G[BATCH], np.ones((NUM_NODES, 2))]),
    "concat([m, x[None]], axis = 0)": np.concatenate([M, X[:, None]], 1),
    "stack([x, y]) + transpose(stack([x, y], axis = -1))": 2 * np.stack([X, Y], 1),
    "split(m, 3)[1] + split(m, [2, 1])[1]": M[..., 1:2] + M[..., 2:],
    "take(m, [2, 2, 0])": M[..., [2, 2, 0]],
    "take(m, k)": M[np.arange(NUM_NODES), :, K],
    "take(transpose(t), k, axis = 1) + take(t, k, axis = 0)": 2 * T[K],
    "one_hot(k, 4)": np.eye(4)[K],
    "x @ eye(3) + arange(3) + linspace(1, 2, 3) + zeros(3)": X + np.arange(3) + np.linspace(1, 2, 3),
    "x @ t": X @ T,
    "m @ t": M @ T,
    "transpose(t) @ x": X @ T,
    "x @ y": (X * Y).sum(1),
    "m @ transpose(m)": M @ M.swapaxes(1, 2),
    "m[:, None, :] @ t[None]": M[:, :, None] @ T,
    "m[None, :, None] @ stack([t, t * 2, t * 3])[:, None]": M[:, None, :, None] @ np.stack([T, T * 2, T * 3])[:, None],
    "dot(m, x[None])": (M * X[:, None]).sum(-1),
    "norm(m)": np.linalg.norm(M, axis=-1),
    "norm(x, 1) + norm(x, inf) + norm(x, 3)": sum(np.linalg.norm(X, p, axis=-1) for p in (1, np.inf, 3)),
    "normalize(x)": apply_torch_function(F.normalize),
    "cross(x, y)": np.cross(X, Y),
    "sum(m, axis = 0) + prod(m, axis = 0)": M.sum(1) + M.prod(1),
    "mean(m, axis = [0, 1], keepdims = true)": M.mean((1, 2), keepdims=True),
    "max(m, axis = -1) - min(m, axis = 1) + count(m, axis = 1)": np.ptp(M, axis=2) + 3,
    "var(m, axis = 1) + std(m, axis = 1)": M.var(2) + M.std(2),
    "median(m, axis = 1)": np.median(M, 2),
    "median(floor(m), axis = 0)": np.floor(M).min(1),
    "quantile(m, 0.3, axis = -1)": np.quantile(M, 0.3, 2),
    "logsumexp(1000 * m, axis = 0)": logsumexp(1000 * M, 1),
    "softmax(1000 * m, axis = -1)": softmax(1000 * M, -1),
    "log_softmax(x, axis = -1)": log_softmax(X, -1),
    "top_k(floor(m), 2, axis = 1)": np.sort(np.floor(M), 2)[..., :0:-1],
    "top_k(m, 3, axis = 0)": np.concatenate([np.sort(M, 1)[:, ::-1], 0 * M[:, :1]], 1),
    "top_k(x, 3, by = y, axis = 0)": np.take_along_axis(X, np.argsort(-Y), 1),
    "sort_by(x, floor(y), 3, axis = 0)": np.take_along_axis(X, np.argsort(-np.floor(Y), kind="stable"), 1),
    "argmax(floor(m), axis = 1) + 3 * argmin(m, axis = 1)": np.floor(M).argmax(2) + 3 * M.argmin(2),
    "cumsum(m, axis = 0) + cumsum(m, axis = 1)": M.cumsum(1) + M.cumsum(2),
    "first(m, axis = 0) - last(m, axis = 0) + position(x, axis = 0)": M[:, 0] - M[:, 1] + np.arange(3),
    "sequence(m, 2, axis = 1)": M[..., :2],
    "sum([x, y, g])": X + Y + G[BATCH],
    "grad(sin(x) * y, x)": np.cos(X) * Y,
    "degree(edges) + 10 * degree(reverse(edges))": np.bincount(DST) + 10 * np.bincount(SRC),
    "degree(self_loops(edges))": np.bincount(DST[SRC != DST]) + 1,
    "degree(filter(edges, src != dst))": np.bincount(DST[SRC != DST]),
    "degree(filter(edges, w[0] > 0))": np.bincount(DST[W[:, 0] > 0], minlength=NUM_NODES),
    "degree(sample(edges, 1))": np.bincount(DST),
    "degree(pairs)": np.bincount(BATCH)[BATCH],
    "degree(knn(x, 2))": np.minimum(np.bincount(BATCH)[BATCH] - 1, 2),
    "degree(radius(x, 2))": ((np.linalg.norm(X[:, None] - X, axis=-1) < 2) & (BATCH[:, None] == BATCH)).sum(1) - 1,
    "node_id": np.arange(NUM_NODES),
    "edge_id": np.arange(len(SRC)),
}


@pytest.mark.parametrize("expression", ROW_WISE_CASES)
def test_row_wise_function_matches_reference(expression):
    assert_close(interpret_body(f"output out = {expression}"), ROW_WISE_CASES[expression])


def pad_rows(rows, k):
    return np.concatenate([rows, np.zeros((k, *rows.shape[1:]))])[:k]


def sort_descending(rows, key):
    return np.array(sorted(rows.tolist(), key=lambda row: (key(row), *row), reverse=True))


PER_SET_CASES = {
    "sum(v)": (lambda v: v.sum(0), 0),
    "sum(v, empty = 7)": (lambda v: v.sum(0), 7),
    "sum(v > 0)": (lambda v: (v > 0).sum(0), 0),
    "mean(v)": (lambda v: v.mean(0), 0),
    "max(v)": (lambda v: v.max(0), 0),
    "max(v - inf)": (lambda v: v.max(0) - np.inf, 0),
    "min(v, empty = inf)": (lambda v: v.min(0), np.inf),
    "prod(v)": (lambda v: v.prod(0), 1),
    "count(v)": (len, 0),
    "var(v + 1000)": (lambda v: (v + 1000).var(0), 0),
    "std(v)": (lambda v: v.std(0), 0),
    "mean((v - 2 * mean(v)) ** 2)": (lambda v: ((v - 2 * v.mean(0)) ** 2).mean(0), 0),
    "median(v)": (lambda v: torch.tensor(v).median(0).values.numpy(), 0),
    "logsumexp(900 * v)": (lambda v: logsumexp(900 * v, 0), 0),
    "sum(softmax(v[0]) * v)": (lambda v: softmax(v[:, 0]) @ v, 0),
    "top_k(v, 3)": (lambda v: pad_rows(sort_descending(v, lambda row: row[-1]), 3), 0),
    "top_k(v, 2, by = -v[0])": (lambda v: pad_rows(sort_descending(v, lambda row: -row[0]), 2), 0),
    "top_k(v[1], 3)": (lambda v: pad_rows(np.sort(v[:, 1])[::-1], 3), 0),
    "first(v) - 2 * last(v)": (lambda v: v[0] - 2 * v[-1], 0),
    "sequence(v, 3)": (lambda v: pad_rows(v, 3), 0),
    "argmax(v) + 10 * argmin(v)": (lambda v: v.argmax(0) + 10 * v.argmin(0), 0),
    "sort_by(v, v[0], 3)": (lambda v: pad_rows(v[np.argsort(-v[:, 0], kind="stable")], 3), 0),
    "sort_by(v, v[0], 3, descending = false)": (lambda v: pad_rows(v[np.argsort(v[:, 0], kind="stable")], 3), 0),
    "sum(cumsum(v) ** 2 * position(v))": (lambda v: np.arange(len(v)) @ v.cumsum(0) ** 2, 0),
    "spread(v)": (lambda v: np.ptp(v, axis=0), 0),
    "spread(v, empty = -1)": (lambda v: np.ptp(v, axis=0), -1),
    "power_mean(abs(v), p = 3)": (lambda v: (abs(v) ** 3).mean(0) ** (1 / 3), 0),
    "weighted(v, exp(v[0]))": (lambda v: softmax(v[:, 0]) @ (v - v.mean(0)), 0),
    "sum(centred(v) ** 2)": (lambda v: len(v) * v.var(0), 0),
}
PER_SET_CASES |= {
    f'quantile(v, {q}, interpolation = "{how}")': (lambda v, q=q, how=how: np.quantile(v, q, 0, method=how), 0)
    for q in (0, 0.3, 0.5, 1)
    for how in ("linear", "lower", "higher", "nearest", "midpoint")
}
AGGREGATORS = """
aggregator power_mean(m, p = 2) = mean(m ** p) ** (1 / p)
aggregator centred(m) = m - mean(m)
aggregator spread(m) {
  fold x in m with lo = inf, hi = -inf {
    let lo = minimum(lo, x)
    let hi = maximum(hi, x)
  }
  return hi - lo
}
aggregator weighted(m, weights) {
  let centre = mean(m)
  fold x, w in m, weights with total = 0, norm = 0 {
    let total, norm = total + w * (x - centre), norm + w
  }
  return total / norm
}
"""
SET_STATEMENTS = {
    "let v = w\naggregate": (W, DST, NUM_NODES),
    "let v = tied\naggregate": (TIED, DST, NUM_NODES),
    "let v = x\nreadout": (X, BATCH, 3),
    "let v = tied\nreadout": (TIED, BATCH[DST], 3),
}


@pytest.mark.parametrize("expression", PER_SET_CASES)
def test_set_function_matches_reference(expression):
    reference, empty = PER_SET_CASES[expression]
    for statement, (values, index, size) in SET_STATEMENTS.items():
        sample_result = reference(values)
        expected = [
            reference(values[index == i]) if i in index else np.full(np.shape(sample_result), empty)
            for i in range(size)
        ]
        assert_close(interpret_body(f"{statement} out = {expression}\noutput out", AGGREGATORS), np.array(expected))


def test_tied_rows_share_the_gradient_of_top_k():
    spec = "model M { input x: node[1]\n readout y = top_k(x, 1)\n output g = grad(y, x) }"
    assert_close(interpret_text(spec, x=np.array([[2, 1, 2, 0, 2, 5, 4.0]]).T)[:, 0], [1 / 3, 0, 1 / 3, 0, 1 / 3, 1, 0])


def test_empty_set_adds_no_nan_to_gradient_of_aggregator_argument():
    aggregator = "aggregator scaled(m, by) = by * (sum(m) / count(m))"
    gradient = interpret_body("aggregate a = scaled(w, x)\noutput out = grad(a, x)", aggregator)
    assert_close(gradient, interpret_body("aggregate out = mean(w)\noutput out"))


def sum_matching_edges(values, edges):
    return np.array([values[(u == SRC) & (v == DST)].sum(0) for u, v in edges.T])


def test_opposite_sums_over_reverse_edges():
    assert_close(interpret_body("output out = opposite(w)"), sum_matching_edges(W, EDGES[::-1]))


def interpret_carry(source, target, value="carry(w)", fill="9"):
    body = f"""let from, to = {source}, {target}
      message v over from = {value}
      message out over to = carry(v, fill = {fill})
      output to, out"""
    return interpret_body(body).values()


FILTER_MASK, NON_LOOP_MASK = W[:, 0] > 0, SRC != DST
LOOP_SUMS = np.where(np.arange(NUM_NODES)[:, None] == 2, W[~NON_LOOP_MASK].sum(0), 0)


def test_carry_is_one_to_one_through_reverse_and_filter():
    edges, out = interpret_carry("edges", "reverse(filter(edges, w[0] > 0))")
    assert_close(edges, EDGES[::-1, FILTER_MASK])
    assert_close(out, W[FILTER_MASK])
    _, out = interpret_carry("filter(edges, w[0] > 0)", "reverse(edges)", "carry(int(5 * w))")
    assert_close(out, np.where(FILTER_MASK[:, None], np.trunc(5 * W), 9))


def test_carry_sums_merged_loops_and_fills_new_loops():
    _, out = interpret_carry("edges", "self_loops(edges)", fill="x[dst]")
    assert_close(out, np.vstack([W[NON_LOOP_MASK], np.where(LOOP_SUMS, LOOP_SUMS, X)]))


def test_carry_from_self_loops_preserves_duplicate_edges_and_loop_values():
    _, out = interpret_carry("self_loops(edges)", "edges")
    assert_close(out, np.where(NON_LOOP_MASK[:, None], W, LOOP_SUMS[2]))
    _, out = interpret_carry("self_loops(filter(edges, w[0] > 0))", "self_loops(edges)", "x[src] + 0 * carry(w)")
    assert_close(out, np.vstack([np.where(FILTER_MASK[:, None], X[SRC], 9)[NON_LOOP_MASK], X]))


def test_carry_to_pairs_sums_duplicate_edges():
    edges, out = interpret_carry("edges", "pairs")
    sums = sum_matching_edges(W, edges)
    assert_close(out, np.where(sums, sums, 9))


def test_distance_determines_edge_set_of_statement():
    out = interpret_body("message b = distance(edges, 2) + 0 * x[src][0]\noutput b, pairs")
    hops = dict(zip(map(tuple, out["pairs"].T), out["b"], strict=True))
    assert [hops[4, target] for target in range(5)] == [1, 2, 3, 3, 0]


def test_random_walk_and_laplacian_eigen_match_expected_values():
    out = interpret_body(
        "let vectors, values = laplacian_eigen(edges, 1)\noutput vectors, values\noutput walk = random_walk(edges, 2)"
    )
    assert_close(out["walk"][5:], [[0, 1], [0, 1]])
    assert_close(out["values"][1:], [[2], [0]])
    assert_close(abs(out["vectors"][5:]), [[0.5**0.5]] * 2)


def test_each_dropout_and_sample_call_has_separate_rng_stream():
    program = elaborate_text("""
        model M {
          input x: node[64]
          output a, b = dropout(x, 0.5), dropout(x, 0.5)
          output e, f = sample(edges, 2), sample(edges, 2)
        }""")
    out = interpret_program(program, make_interpreter_inputs({"x": np.ones((NUM_NODES, 64))}, training=True))
    assert set(out["a"].flat) == {0, 2} and (out["a"] != out["b"]).any()
    assert np.bincount(out["e"][1]).max() == 2
    assert program.outputs[2].value is not program.outputs[3].value


COMPILE_TIME_CASES = {
    "7 // 2 + 7 % 4 + 2 ** 3 + 2 ** -1": 14.5,
    "sqrt(16) + int(-2.5) + abs(-3) + floor(1.5)": 6,
    "min(3, 1, 2) + max([4, 9]) + sum([1, 2]) + prod([2, 3])": 19,
    "len(range(1, 10, 4)) + len([1] * 3 + [2])": 7,
    "shape(m)[0] + shape(m)[-1]": 5,
    "[a * b for a, b in zip([1, 2], reversed([3, 4]))]": [4, 6],
    "[i + j for i, n in enumerate([1, 2]) for j in range(n) if j != 7]": [0, 1, 2],
    "[0, *range(3)][1:]": [0, 1, 2],
    "1 if 2 in (1, 2) and 3 not in [1] else missing": 1,
    "all([true, 1]) and not any([false]) and is_list([]) and x is not none": True,
    '["add" == sum, max == "max", mean == "max", "a" + str(1) == "a1", "sym" in ["sym", none]]': [1, 1, 0, 1, 1],
    "false and missing or none or 5": 5,
}


@pytest.mark.parametrize("expression", COMPILE_TIME_CASES)
def test_compile_time_expression_has_expected_value(expression):
    assert_close(interpret_body(f"output out = {expression}"), COMPILE_TIME_CASES[expression])


def test_language_reference_mentions_every_function():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "language.md").read_text("utf-8")))
    assert {*BUILTINS, *load_prelude().declarations} <= words
