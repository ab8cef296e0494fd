"""Tests input forwarding, bipartite inputs, `copy`, `alias`, and node sets that are named by strings."""

import pytest

from mpcompile.ir.serial import from_json, to_json
from tests.support.front_end import (
    DST,
    NUM_NODES,
    SRC,
    assert_close,
    collect_diagnostics,
    elaborate_text,
    get_parameter_keys,
    interpret_text,
    sample_normal,
)

INNER = """
layer Inner(bias = true) {
  nodes target
  input x: node[2]
  input x_dst: target[2] = x
  input edges: node -> target
  input w: edge = 1
  param lin = Linear(2, 2, bias)
  aggregate y = sum(w * x[src]) - x_dst
  output y
}
layer Twice(conv) {
  input x: node[2]
  output y = conv(conv(x, ...), ...)
}
"""
WEIGHTS = {f"{key}.{name}": 0 for key in ("f.lin", "f.conv.lin") for name in ("weight", "bias")}


def make_spec(body):
    return f"{INNER}model M {{\n{body}\n}}"


def compute_inner_reference(x, w, x_dst):
    y = -x_dst
    for weight, sender, receiver in zip(w, SRC, DST, strict=True):
        y[receiver] += weight * x[sender]
    return y


@pytest.mark.parametrize(
    ("call", "doubled"), [("f(x, w)", False), ("f((x, 2 * x), w)", True), ("f(x, w, x_dst = 2 * x)", True)]
)
def test_dst_input_is_not_bound_by_position(call, doubled):
    x, w = sample_normal(NUM_NODES, 2), sample_normal(len(SRC))
    text = make_spec(f"input x: node[2]\ninput w: edge\nparam f = Inner()\noutput y = {call}")
    assert_close(interpret_text(text, WEIGHTS, x=x, w=w), compute_inner_reference(x, w, (1 + doubled) * x))


@pytest.mark.parametrize("body", ["output y = f(x, ...)", "input v: edge\noutput y = f(x, w = v)"])
def test_ellipsis_forwards_inputs(body):
    x, w = sample_normal(NUM_NODES, 2), sample_normal(len(SRC))
    text = make_spec(f"input x: node[2]\nparam f = Twice(Inner())\n{body}")
    once = compute_inner_reference(x, w, x)
    assert len(elaborate_text(text).inputs) == 2
    assert_close(interpret_text(text, WEIGHTS, x=x, w=w, v=w), compute_inner_reference(once, w, once))


def test_copy_has_separate_weights_and_all_original_keys():
    body = "input x: node[2]\nparam a = Linear(2, 2)\nparam b = copy(a, bias = false, other = 1)\noutput y = b(x)"
    weights, x = {"b.weight": sample_normal(2, 2), "b.bias": sample_normal(2)}, sample_normal(NUM_NODES, 2)
    assert {"b.weight", "b.bias"} <= {*get_parameter_keys(elaborate_text(make_spec(body)))}
    assert_close(interpret_text(make_spec(body), weights, x=x), x @ weights["b.weight"].T)


def test_an_alias_adds_keys_but_no_weights():
    program = elaborate_text(
        make_spec("input x: node[2]\nparam a = Linear(2, 2)\nparam b = alias(a)\noutput y = b(a(x))")
    )
    assert (get_parameter_keys(program), program.aliases) == (["a.weight", "a.bias"], (("b", "a"),))
    assert from_json(to_json(program)).aliases == program.aliases


def test_strings_name_node_sets_inputs_and_outputs():
    loop = 'for t in ["user", "sum"] {\ninput x: t[2] as "x_{t}"\noutput y = sum(x, axis = 0) as "y_{t}"\n}'
    program = elaborate_text(make_spec(loop))
    actual = [(port.name, port.value.domain.attrs["name"]) for port in (*program.inputs, *program.outputs)]
    assert actual == [("x_user", "user"), ("x_sum", "sum"), ("y_user", "user"), ("y_sum", "sum")]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("output y = relu(x, ...)", "passes inputs on"),
        ("input w: edge\noutput y = f(x, ...)", "a second input `w`"),
        ("output y = f((x, none))", "must give `x_dst`"),
        ('let z = x as "z"\noutput z', "`as` names one"),
        ('output y = x as "a b"', "is not a name"),
        ('let t = "a b"\ninput z: t[2]\noutput x', "cannot name a node set"),
        ("param g = copy(3)\noutput x", "an instance"),
        ("param g = alias(Inner())\noutput x", "that a `param` holds"),
    ],
)
def test_invalid_statement_reports_message(statement, message):
    assert message in collect_diagnostics(make_spec(f"input x: node[2]\nparam f = Inner()\n{statement}"))[0].message
