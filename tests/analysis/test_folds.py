"""Tests proofs and refutations of fold commutativity, and the rewriting of folds into reductions."""

import numpy as np
import pytest

from mpcompile.analysis.commutativity import proof
from mpcompile.ir import InterpreterInputs
from mpcompile.ir.interpret import evaluate_values
from mpcompile.transforms.folds import simplify_fold
from tests.support.linting import elaborate_last_model, find_broken_symmetries, get_counterexample, list_analysis_errors


def make_fold_spec(states, body, result, width=2, message="h[src]"):
    """Returns a spec whose aggregator folds `message` with the initial `states` and the steps `body` into `result`."""
    steps = "\n".join(f"let {step}" for step in body.split("; "))
    return f"""
    aggregator Combine {{
      input m: any[{width}]
      param p: [{width}] = normal(1)
      param t = 1.0
      param lin = Linear({width}, {width})
      let centre = mean(m)
      fold x in m with {states} {{
        {steps}
      }}
      output y = {result}
    }}
    model M {{
      input h: node[{width}]
      param combine = Combine()
      aggregate a = combine({message})
      output a
    }}"""


REDUCTIONS = {
    "sum": ("s = 1", "s = s + x * x - p", "s"),
    "sum of layers": ("s = 0", "s = tanh(lin(x)) + s", "s"),
    "count above the mean": ("n = 0", "n = where(x > centre, n + 1, n)", "n"),
    "product": ("s = 2", "s = s * x / (1 + x * x)", "s"),
    "maximum": ("s = -inf", "s = maximum(x, s)", "s"),
    "minimum from a parameter": ("s = p", "s = minimum(s, x)", "s"),
    "maximum by comparison": ("s = -inf", "s = where(x > s, x, s)", "s"),
    "minimum by comparison": ("s = 1", "s = where(x <= s, x, s)", "s"),
    "count": ("n = 0", "n = n + 1", "n"),
    "beside an unread state": ("s = 0, previous = 0", "s = s + x; previous = x", "s"),
}

PROVED = {
    "noisy or": ("s = 0", "s = s + sigmoid(x) - s * sigmoid(x)", "s"),
    "top two": ("a = -inf, b = -inf", "b = maximum(b, minimum(a, x)); a = maximum(a, x)", "maximum(b, -9)"),
    "top three": (
        "a = -inf, b = -inf, c = -inf",
        "c = maximum(c, minimum(b, x)); b = maximum(b, minimum(a, x)); a = maximum(a, x)",
        "maximum(c, -9)",
    ),
    "top four in one state": (
        "s = zeros(4) - inf",
        "s = maximum(s, minimum(concat([[inf], s[:3]]), x[0]))",
        "maximum(s, -9)",
    ),
    "first or larger": ("n = 0, s = 0", "s = where(n == 0, x, maximum(s, x)); n = n + 1", "s"),
    "seen flag": ("seen = false, s = 0", "s = where(seen, minimum(s, x), x); seen = true", "s"),
    "any": ("s = false", "s = s or x > 1", "float(s)"),
    "ties of the maximum": ("a = -inf, n = 0", "n = where(x > a, 1, where(x == a, n + 1, n)); a = maximum(a, x)", "n"),
    "log add exp": ("s = -inf", "s = log(exp(s) + exp(x))", "s"),
    "hypotenuse": ("s = 0", "s = sqrt(s * s + x * x)", "s"),
    "saturating sum": ("s = 0", "s = minimum(s + abs(x), 5)", "s"),
    "weighted mean": ("w = 0, s = 0", "w = w + exp(x[0]); s = s + exp(x[0]) / w * (x - s)", "s"),
    "mean as a blend": ("n = 0, s = 0", "s = (n * s + x) / (n + 1); n = n + 1", "s"),
    "covariance": (
        "n = 0, a = 0, b = 0, c = 0",
        "n = n + 1; d = x[0] - a; a = a + d / n; b = b + (x[1] - b) / n; c = c + d * (x[1] - b)",
        "c",
    ),
    "pair products": ("a = 0, b = 0", "b = b + a * x; a = a + x", "b"),
    "pair dot products": ("a = zeros(2), b = 0", "b = b + dot(a, x); a = a + x", "b"),
    "any parameter": ("s = 0", "s = s + x + p * s * x", "s"),
    "softmax with a temperature": (
        "top = -inf, z = 0, s = 0",
        "new = maximum(top, t * x[0]); z = z * exp(top - new) + exp(t * x[0] - new); "
        "s = s * exp(top - new) + exp(t * x[0] - new) * x; top = new",
        "s / z",
    ),
    "mean of layers": ("n = 0, s = 0", "n = n + 1; s = s + (relu(lin(x)) - s) / n", "s"),
    "mean of positives": ("n = 0, s = 0", "n = n + (x > 0); s = where(x > 0, s + (x - s) / n, s)", "s"),
    "per-set factor": ("s = 0", "s = s * centre + 1", "s"),
    "maximum of a saturating key": (
        "k = -inf, s = -inf",
        "key = tanh(x[0]); s = where(key > k, x[1], where(key == k, maximum(s, x[1]), s)); k = maximum(k, key)",
        "s",
    ),
    "top two of rounded values": (
        "a = -inf, b = -inf",
        "y = x / 3; b = where(y > a, a, maximum(b, y)); a = where(y > a, y, a)",
        "maximum(b, -9)",
    ),
    "sign of a difference": ("s = 0", "s = where(x - s > 0, x, s)", "s"),
    "complex product": ("a = 1, b = 0", "a, b = a * x[0] - b * x[1], a * x[1] + b * x[0]", "stack([a, b])"),
}

REFUTED = {
    "last": ("s = 0", "s = x", "s"),
    "learned decay": ("s = 0", "s = t * s + x", "s"),
    "clipped sum": ("s = 0", "s = relu(s + x)", "s"),
    "recurrent layer": ("s = zeros(2)", "s = tanh(lin(s) + x)", "s"),
    "alternating": ("s = 0", "s = x - s", "s"),
    "largest magnitude": ("s = 0", "s = where(abs(x) > abs(s), x, s)", "s"),
    "one magic number": ("s = 0", "s = where(x == 3.75, 0, s + x)", "s"),
    "a magic line": ("s = 0", "s = where(7 * x[0] - 3 * x[1] == 12345.5, 0, s + x[0])", "s"),
    "after two hundred": ("n = 0, s = 0", "s = where(n == 200, 2 * s, s) + x; n = n + 1", "s"),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_fold_simplifies_to_an_equivalent_reduction(name):
    [fold] = [x for x in elaborate_last_model(make_fold_spec(*REDUCTIONS[name])).instructions if x.op == "fold"]
    reduced, rng = simplify_fold(fold), np.random.default_rng(0)
    h = rng.normal(size=(6, 2))
    h[1, 0] = np.nan
    weights = {
        f"combine.{key}": rng.normal(size=size) for key, size in {"p": 2, "lin.weight": (2, 2), "lin.bias": 2}.items()
    }
    feed = InterpreterInputs({"node": 6}, {"edges": rng.integers(0, 5, (2, 12))}, {"h": h}, weights)
    assert reduced.type == fold.type
    np.testing.assert_allclose(*evaluate_values([reduced, fold], feed))


@pytest.mark.parametrize("case", [*PROVED.values(), *REFUTED.values()], ids=[*PROVED, *REFUTED])
def test_other_folds_are_not_simplified(case):
    program = elaborate_last_model(make_fold_spec(*case))
    assert any(x.op == "fold" and simplify_fold(x) is None for x in program.instructions)


@pytest.mark.parametrize("name", PROVED)
def test_commutative_fold_is_proved(name):
    program = elaborate_last_model(make_fold_spec(*PROVED[name]))
    assert list_analysis_errors(program) == []
    assert find_broken_symmetries(program) == set()


@pytest.mark.parametrize("name", REFUTED)
def test_order_dependent_fold_gets_a_counterexample(name):
    [error] = list_analysis_errors(elaborate_last_model(make_fold_spec(*REFUTED[name])))
    assert error.code == "order-dependent"
    assert "messages [" in get_counterexample(error)


@pytest.mark.parametrize(
    "condition",
    [
        "tanh(x) > tanh(s)",
        "sigmoid(x) >= sigmoid(s)",
        "exp(x) > exp(s)",
        "softplus(x) > softplus(s)",
        "x + 1e8 > s + 1e8",
        "x / 3 > s / 3",
        "tanh(x) - tanh(s) > 0",
    ],
)
def test_a_key_that_rounding_can_tie_does_not_identify_its_element(condition):
    [error] = list_analysis_errors(elaborate_last_model(make_fold_spec("s = 0", f"s = where({condition}, x, s)", "s")))
    assert error.code in ("order-dependent", "unproven-fold")


def test_a_rounded_key_in_a_state_does_not_identify_its_element():
    fold = ("k = -inf, s = 0", "s = where(tanh(x) > k, x, s); k = maximum(k, tanh(x))", "s")
    assert [error.code for error in list_analysis_errors(elaborate_last_model(make_fold_spec(*fold)))] == [
        "order-dependent"
    ]


@pytest.mark.parametrize(
    ("operand", "variable", "codes"),
    [("g", "g", ["unproven-fold"]), ("2 * g", "g", ["unproven-fold"]), ("g", "h", []), ("g", "w", [])],
)
def test_a_gradient_by_a_per_set_operand_varies_it_by_element(operand, variable, codes):
    program = elaborate_last_model(f"""
    aggregator coupled_sum(m, g) {{
      fold x, c in m, g with acc = 0 {{ let acc = acc + x + c * acc * x }}
      return acc
    }}
    model M {{
      input h: node
      input w: edge
      message g = h[dst]
      aggregate y = coupled_sum(w, {operand})
      output dy = grad(y, {variable})
    }}""")
    assert [error.code for error in list_analysis_errors(program)] == codes
    assert find_broken_symmetries(program, (0, 1, 2)) == ({"renumbering"} if codes else set())


def test_a_counterexample_beyond_the_search_still_prevents_a_proof():
    [error] = list_analysis_errors(
        elaborate_last_model(make_fold_spec("n = 0, s = 0", "s = where(n < 1000000, s + x, s); n = n + 1", "s"))
    )
    assert (error.code, get_counterexample(error)) == ("unproven-fold", None)


def test_a_body_of_high_degree_skips_the_solver(monkeypatch):
    monkeypatch.delattr(proof._Solver, "solve")
    [error] = list_analysis_errors(
        elaborate_last_model(
            make_fold_spec("n = 0, s = 0", "s = where(n > 9999, (s * x + 1) ** 7, s + x); n = n + 1", "s")
        )
    )
    assert error.code == "unproven-fold"


def test_states_that_differ_are_no_counterexample_if_the_result_agrees():
    [error, *_] = list_analysis_errors(elaborate_last_model(make_fold_spec("a = 0, b = 0", "a, b = b + x, a", "a + b")))
    assert error.code == "unproven-fold"


@pytest.mark.parametrize(
    ("case", "is_order_independent"),
    [
        (REDUCTIONS["maximum"], False),
        (PROVED["top two"], False),
        (("a = 0, b = 0", "b = b + a * detach(x); a = a + x", "b"), False),
        (("s = 0", "s = s + relu(x)", "s"), True),
        (PROVED["weighted mean"], True),
    ],
)
def test_a_gradient_through_a_fold_must_not_depend_on_order_either(case, is_order_independent):
    program = elaborate_last_model(make_fold_spec(*case).replace("output a", "output g = grad(a, h)"))
    assert [(x.code, bool(get_counterexample(x))) for x in list_analysis_errors(program)] == [
        ("unproven-fold", True)
    ] * (not is_order_independent)
    assert not is_order_independent or find_broken_symmetries(program) == set()


def test_masked_messages_may_be_infinite():
    online = ("top = -inf, z = 0", "new = maximum(top, x); z = z * exp(top - new) + exp(x - new); top = new", "z")
    assert list_analysis_errors(elaborate_last_model(make_fold_spec(*online))) == []
    [error] = list_analysis_errors(
        elaborate_last_model(make_fold_spec(*online, message="where(h[src] > 0, h[src], -inf)"))
    )
    assert error.code == "order-dependent"
    assert "-inf" in get_counterexample(error)


def test_the_features_of_a_wide_fold_share_one_proof():
    proof.prove_commutativity.cache_clear()
    assert list_analysis_errors(elaborate_last_model(make_fold_spec(*PROVED["weighted mean"], width=128))) == []
    assert proof.prove_commutativity.cache_info().misses <= 2


def test_diagnostics_are_deterministic():
    texts = [make_fold_spec(*REFUTED["a magic line"]), make_fold_spec(*PROVED["top two"])]
    first = [list_analysis_errors(elaborate_last_model(text)) for text in texts]
    proof.prove_commutativity.cache_clear()
    assert [list_analysis_errors(elaborate_last_model(text)) for text in reversed(texts)] == first[::-1]


def test_a_wall_clock_timeout_does_not_fail_the_proof(monkeypatch):
    """Every query first exceeds its wall-clock timeout. Only the CPU time limit may abort it."""
    welford = make_fold_spec(
        "n = 0, mu = 0, s = 0", "n = n + 1; d = x - mu; mu = mu + d / n; s = s + d * (x - mu)", "s"
    )
    monkeypatch.setattr(proof, "prove_commutativity", proof.prove_commutativity.__wrapped__)
    monkeypatch.setattr(proof, "QUERY_CPU_TIMEOUT_SECONDS", 1e-4)
    monkeypatch.setattr(proof, "thread_time", lambda: 0)
    assert not list_analysis_errors(elaborate_last_model(welford))
