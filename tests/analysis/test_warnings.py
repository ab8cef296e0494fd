"""Tests that the lints report modelling mistakes and accept similar correct specs."""

import pytest

from tests.support.linting import lint_text


def collect_codes(statements):
    text = "model M {\ninput h: node[4]\n" + statements.replace("; ", "\n") + "\n}"
    return [diagnostic.code for diagnostic in lint_text(text)]


ATTENTION_STATEMENTS = "; aggregate a = sum(softmax(s) * h[src]); output a"


@pytest.mark.parametrize(
    ("score", "cancels"),
    [
        ("param f = Linear(4, 1); message s = f(h[src])", True),
        ("param f = MLP([8, 4, 1]); message s = f(concat([h[src], h[dst]]))", True),
        ("param f = Linear(8, 1, bias = false); message s = f(concat([h[src], h[dst]]))", True),
        ("param k = Linear(4, 4); message s = dot(h[dst], k(h)[src]) / 2", True),
        ("param k = Linear(4, 4); message s = dot(h[dst], k(h[src]))", True),
        ("param q = Linear(4, 4); message s = dot(q(h)[dst], h[src])", False),
        ("param f = Linear(8, 1); message s = leaky_relu(f(concat([h[src], h[dst]])))", False),
        ("param k = Linear(4, 4); let z = k(h); message s = dot(z[dst], z[src])", False),
        ("param k = Linear(4, 4); message s = dot(h[src], k(h[src]))", False),
        ("message t = dot(h[src], h[dst]); message s = t - max(t)", False),
        ("message s = dot(h[src], h[dst]) + 1", False),
    ],
)
def test_terms_that_cancel_in_softmax_are_reported(score, cancels):
    assert collect_codes(score + ATTENTION_STATEMENTS) == ["softmax-cancels"] * cancels


def test_attention_over_pairs_is_reported_unless_edges_are_read():
    scores = "message s over pairs = dot(h[src], h[dst])"
    assert collect_codes(scores + ATTENTION_STATEMENTS) == ["blind-attention"]
    assert collect_codes(scores + " - distance(edges, 3)" + ATTENTION_STATEMENTS) == []
    assert collect_codes("update h = h * degree(edges); " + scores + ATTENTION_STATEMENTS) == []


def test_a_layer_with_an_unused_result_is_reported_once():
    assert collect_codes("param f = MLP([4, 4, 4]); let y = f(h); output h") == ["unused-parameter"]


def test_the_last_loop_iteration_may_leave_values_unused():
    loop = (
        "for t in range(2) {; param f = Linear(4, 4); message m = f(g[src]); update h = h + g; aggregate g = sum(m); }"
    )
    assert collect_codes(f"update g = h; {loop}; output h") == []


def test_a_reshaped_message_is_used():
    assert collect_codes("message m = reshape(h[src], [2, 2]); aggregate a = sum(flatten(m)); output a") == []
