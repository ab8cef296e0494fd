"""Tests valid specs: parameters and their keys, calls, imports, source locations, and the prelude against torch.nn."""

import copy
import pickle
import re

import numpy as np
import pytest
import torch
from torch_geometric import nn as pyg

from mpcompile.elaborate import (
    Instance,
    Source,
    find_open_inputs,
    instantiate,
    load_module,
    read_imported_source,
    read_source,
)
from mpcompile.ir import InterpreterInputs
from mpcompile.ir.interpret import evaluate_values, interpret_program
from tests.support.front_end import (
    BATCH,
    DST,
    EDGES,
    NUM_NODES,
    SRC,
    assert_close,
    elaborate_text,
    get_parameter_keys,
    interpret_text,
    load_text_module,
    make_interpreter_inputs,
    sample_normal,
)
from tests.support.paths import ROOT

X, H = sample_normal(NUM_NODES, 3), sample_normal(NUM_NODES, 4)


def load_spec_file(path):
    return load_module(read_source(ROOT / "specs" / path), read_imported_source)


def randomize_parameters(reference):
    generator = torch.Generator().manual_seed(0)
    for parameter in reference.double().parameters():
        parameter.data.normal_(generator=generator)
    return reference


def extract_weights(program, reference):
    weights = {key: tensor.numpy().copy() for key, tensor in reference.state_dict().items()}
    assert {x.key: x.value.shape for x in program.parameters} == {key: x.shape for key, x in weights.items()}
    return weights


def sum_neighbours(x):
    return np.array([x[SRC[i == DST]].sum(0) for i in range(NUM_NODES)])


PRELUDE_CASES = {
    "Linear": ((3, 4), {"x": sample_normal(NUM_NODES, 2, 3)}),
    "Embedding": ((5, 4), {"index": np.array([[0, 4], [2, 2]] * 3 + [[1, 3]])}),
    "LayerNorm": (([2, 3],), {"x": sample_normal(NUM_NODES, 4, 2, 3)}),
    "GRUCell": ((3, 4), {"x": X, "h": H}),
    "LSTMCell": ((3, 4), {"x": X}),
}


@pytest.mark.parametrize("name", PRELUDE_CASES)
def test_prelude_layer_matches_torch_nn(name):
    args, inputs = PRELUDE_CASES[name]
    reference = randomize_parameters(getattr(torch.nn, name)(*args))
    program = instantiate(
        Instance(load_spec_file("std/prelude.mp"), name, args), {k: x.shape[1:] for k, x in inputs.items()}
    )
    expected_outputs = reference(*map(torch.tensor, inputs.values()))
    outputs = interpret_program(program, make_interpreter_inputs(inputs, extract_weights(program, reference))).values()
    for actual, expected in zip(
        outputs, expected_outputs if isinstance(expected_outputs, tuple) else [expected_outputs], strict=True
    ):
        assert_close(actual, expected.detach().numpy())


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_called_twice_updates_its_buffers_twice(momentum):
    spec = 'model M(momentum) { input x: node[3]\n param bn = BatchNorm(3, momentum = momentum) as ""\n'
    program = elaborate_text(spec + "output y = bn(exp(bn(x))) }", momentum)
    reference = randomize_parameters(torch.nn.BatchNorm1d(3, momentum=momentum))
    for training in (True, False):
        feed = make_interpreter_inputs({"x": X}, extract_weights(program, reference), training=training)
        y, *updates = evaluate_values(program.specialize_mode(training).roots, feed)
        assert_close(y, reference.train(training)(reference(torch.tensor(X)).exp()).detach().numpy())
        assert len(updates) == 3 * training
        for actual, expected in zip(updates, reference.buffers(), strict=False):
            assert_close(actual, expected.numpy())
    assert not {"total", "size"} & {x.op for x in program.specialize_mode(False).instructions}


def test_top_level_set2set_matches_pyg_readout():
    reference = randomize_parameters(pyg.Set2Set(3, 2))
    program = instantiate(Instance(load_spec_file("std/aggr.mp"), "Set2Set", (3, 2)))
    [actual] = interpret_program(
        program, make_interpreter_inputs({"x": X}, extract_weights(program, reference))
    ).values()
    expected = reference(torch.tensor(X), torch.tensor(BATCH), dim_size=3).detach().numpy()
    assert_close(actual, expected)


def test_model_library_layers_match_pyg_with_its_weights():
    mlp = Instance(load_spec_file("std/prelude.mp"), "MLP", ([3, 5, 4],))
    cases = [
        (Instance(load_spec_file("models/gcn.mp"), "GCNLayer", (3, 4)), pyg.GCNConv(3, 4)),
        (
            Instance(load_spec_file("models/graphsage.mp"), "SAGELayer", (3, 4), {"aggr": "max"}),
            pyg.SAGEConv(3, 4, "max"),
        ),
        (Instance(load_spec_file("models/gat.mp"), "GATLayer", (3, 4, 2)), pyg.GATConv(3, 4, 2)),
        (
            Instance(load_spec_file("models/gin.mp"), "GINLayer", (mlp,)),
            pyg.GINConv(pyg.MLP([3, 5, 4], norm=None), 0, True),
        ),
    ]
    for instance, reference in cases:
        program = instantiate(instance, {"h": [3]})
        actual = interpret_program(
            program, make_interpreter_inputs({"h": X}, extract_weights(program, randomize_parameters(reference)))
        )["h"]
        assert_close(actual, reference(torch.tensor(X), torch.tensor(EDGES)).detach().numpy())


@pytest.mark.parametrize(
    "text", re.findall(r"```mp\n(.*?)```", (ROOT / "docs/language.md").read_text("utf-8"), re.S)[::2]
)
def test_every_value_of_documented_spec_has_source_location(text):
    module = load_text_module(text)
    for name, declaration in module.declarations.items():
        program = instantiate(Instance(module, name, [4 for x in declaration.hyperparameters if x.required]))
        assert set(program.instructions) <= set(program.locations)


STATE_DICT_KEYS = {
    "for i in [5, 7] { for j in range(2) { param w: [1] = 0 } }": ["w.0.0", "w.0.1", "w.1.0", "w.1.1"],
    'for i in range(2) { param f = One() as "seq.{2 * i}" }': ["seq.0.w", "seq.2.w"],
    'for i in range(2) { param f = One() as "seq" }': ["seq.0.w", "seq.1.w"],
    "param fs = [One(), relu, One()]": ["fs.0.w", "fs.2.w"],
    'param f = One() as ""': ["w"],
    "param f = Apply(Apply(One()))\nlet x = f(f(x))": ["f.nn.nn.w"],
    "param shared = One()\nparam a = Apply(shared)\nparam b = Apply(shared)\nlet x = a(b(x))": ["shared.w"],
    "param f = Copies(One())\nlet x = f(x)": ["f.copy.0.w", "f.copy.1.w"],
    "param f = Extra()\nlet x = f(x) + f(x, x)": ["f.more.w", "f.last.w"],
    "param f = Linear(-1, 2)\nlet x = f(x)": ["f.weight", "f.bias"],
    "param f = One() if false else none": [],
}
HELPER_LAYERS = """
layer One { input x: any[...]
  param w: [] = 2
  output y = w * x }
layer Apply(nn) { input x: node[d]
  output y = nn(x) }
layer Copies(nn) { input x: node[d]
  for i in range(2) { param copy = nn
    let x = copy(x) }
  output x }
layer Extra { input x: node[d]
  input y: node[d] = none
  if y != none { param more = One()
    let x = x + more(y) }
  param last = One()
  output x = last(x) }
"""


@pytest.mark.parametrize("body", STATE_DICT_KEYS)
def test_parameters_have_expected_state_dict_keys(body):
    assert (
        get_parameter_keys(elaborate_text(f"{HELPER_LAYERS}model M {{ input x: node[3]\n{body}\noutput x }}"))
        == STATE_DICT_KEYS[body]
    )


def test_parameters_have_expected_initializers():
    program = elaborate_text("""
        model M {
          param a: [5, 2, 4] = glorot
          param b: [2, 2] = linspace(0, 1, 2) * 3
          param c: [9] = ones(9)
          param d: [2] = normal(0.5)
          param e = 0.25
          buffer f: int[2] = 3
          output a
        }""")
    assert [(x.init.kind, x.init.numbers, x.trainable) for x in program.parameters] == [
        ("uniform", (-1, 1), True),
        ("constant", (0, 3, 0, 3), True),
        ("constant", (1,), True),
        ("normal", (0.5,), True),
        ("constant", (0.25,), True),
        ("constant", (3,), False),
    ]


SUM_SPEC = """
layer Sum(aggr = "add") {
  input x: node[d]
  input w: edge = 1
  aggregate a = aggr(w * x[src])
  output a, d
}
layer Outer {
  input x: node[...]
  output y = Sum()(x)[0]
}
"""


def test_calls_bind_sizes_defaults_names_and_edges():
    w = sample_normal(len(SRC))
    body = """
      let a, d = Sum()(x)
      output a, d
      output b = Sum()(w = w, x = x)[0]
      output c = Outer()(x, edges = filter(edges, src == dst))
      output e = Sum("twice")(x, none)[0]"""
    spec = f"{SUM_SPEC}aggregator twice(m) = 2 * sum(m)\nmodel M {{ input x: node[3]\ninput w: edge{body} }}"
    out = interpret_text(spec, x=X, w=w)
    assert_close(out["a"], sum_neighbours(X))
    assert_close(out["b"], np.array([w[i == DST] @ X[SRC[i == DST]] for i in range(NUM_NODES)]))
    assert_close(out["c"], 2 * X * (np.arange(NUM_NODES) == 2)[:, None])
    assert_close(out["e"], 2 * sum_neighbours(X))
    assert out["d"] == 3


def test_number_does_not_shadow_function_and_scalar_broadcasts_to_nodes():
    spec = """
        model M(concat = true, dropout = 0.5, scale = 2) {
          input x: node[3]
          aggregate sum = sum(scale[src] * x[src])
          output y = concat([dropout(sum, dropout), sum(x, axis = 0)]) if concat else x
        }"""
    assert_close(interpret_text(spec, x=X), np.column_stack([2 * sum_neighbours(X), X.sum(1)]))


def test_over_is_required_only_after_second_edge_set():
    spec = """
        model M {
          input x: node[3]
          for i in range(2) {
            aggregate x = sum(x[src])
            aggregate x over reverse(reverse(filter(edges, true))) = sum(x[src])
          }
          output x
        }"""
    assert_close(interpret_text(spec, x=X), sum_neighbours(sum_neighbours(sum_neighbours(sum_neighbours(X)))))


def test_top_level_inputs_take_sample_shapes_and_defaults():
    instance = Instance(load_text_module(SUM_SPEC), "Sum")
    assert find_open_inputs(instance) == ["x"]
    assert instantiate(instance).inputs[0].value.shape == (8,)
    assert_close(
        interpret_program(instantiate(instance, {"x": [3]}), make_interpreter_inputs({"x": X}))["a"], sum_neighbours(X)
    )


BIPARTITE_SPEC = """
layer Mix {
  nodes a, b
  input xa: a[d]
  input xb: b[d] = xa
  input edges: a -> b
  aggregate s = sum(xa[src])
  update y = s + xb
  output y
}
model Shop {
  nodes user, item
  input xu: user[3]
  input xi: item[3]
  input buys: user -> item
  input follows: user -> user
  param mix = Mix()
  output items = mix(xu, xi, buys)
  output users = mix(xi, xu, edges = reverse(buys))
  output friends = mix(xu, edges = follows)
}
"""


def test_domain_variables_are_bound_at_each_call_and_may_coincide():
    items, buys = sample_normal(2, 3), np.array([[0, 1, 1], [1, 1, 0]])
    feed = InterpreterInputs({"user": NUM_NODES, "item": 2}, {"buys": buys, "follows": EDGES}, {"xu": X, "xi": items})
    out = interpret_program(elaborate_text(BIPARTITE_SPEC), feed)
    assert_close(out["items"], items + np.array([X[1], X[0] + X[1]]))
    assert_close(out["users"], X + np.vstack([items[1], items.sum(0), np.zeros((NUM_NODES - 2, 3))]))
    assert_close(out["friends"], X + sum_neighbours(X))


def test_an_absent_input_can_make_node_sets_coincide():
    program = instantiate(Instance(load_text_module(BIPARTITE_SPEC), "Mix"), {"xa": [3]}, absent=["xb"])
    assert_close(
        interpret_program(program, InterpreterInputs({"a": NUM_NODES}, {"edges": EDGES}, {"xa": X}))["y"],
        X + sum_neighbours(X),
    )


def test_fold_calls_layer_and_set_result_broadcasts_to_layer_argument():
    spec = """
        aggregator Recurrent {
          input m: any[3]
          param cell = GRUCell(3, 4) as ""
          fold x in m with h = zeros(4) { let h = cell(x, h) }
          output h
        }
        layer Minus { input a: any[d]
          input b: any[d]
          output c = a - b }
        model M {
          input x: node[3]
          param rnn = Recurrent() as ""
          aggregate a = rnn(Minus()(x[src], mean(x[src])))
          output a
        }"""
    reference = randomize_parameters(torch.nn.GRUCell(3, 4))
    h, messages = torch.zeros(4).double(), X[SRC[DST == 1]]
    for message in messages - messages.mean(0):
        h = reference(torch.tensor(message), h)
    assert_close(interpret_text(spec, extract_weights(elaborate_text(spec), reference), x=X)[1], h.detach().numpy())


SUPPRESSION_SPEC = """
aggregator head(m) = first(m)
layer Inner { input x: node
  aggregate a = last(x[src])
  output a }
model M {
  input x: node
  @allow("order-dependent")
  aggregate a = head(x[src]) + Inner()(x)
  aggregate b = first(x[src])
  output y = a + b
}
"""


def test_suppression_applies_to_aggregators_but_not_layers_or_other_statements():
    def list_locations(**options):
        program = instantiate(Instance(load_text_module(SUPPRESSION_SPEC), "M"), **options)
        locations = [location for x in program.instructions if x.op == "position" for location in program.locations[x]]
        return sorted(
            (location.span.line, [name for name, _ in location.call_stack], set(location.allowed_codes))
            for location in locations
        )

    assert list_locations() == [(1, ["head"], {"order-dependent"}), (3, ["Inner"], set()), (9, [], set())]
    assert all("tie-order" in allowed for _, _, allowed in list_locations(allow=["tie-order"]))


def test_program_records_bindings_and_geometric_types():
    program = elaborate_text(
        "model M { input p: node point[3]\nmessage d = p[src] - p[dst]\noutput d: edge vector[3] }"
    )
    assert [(x.statement, x.name, x.location.span.line) for x in program.bindings] == [
        ("input", "p", 1),
        ("message", "d", 2),
        ("output", "d", 3),
    ]
    assert [port.geometric_type for port in (*program.inputs, *program.outputs)] == ["point", "vector"]


def test_per_node_parameter_with_suppression_is_lookup_table():
    spec = '@allow("node-identity")\nmodel M(num_nodes = 7) { param table: node[3] = 0\noutput table }'
    assert_close(interpret_text(spec, {"table": X}), X)


def test_an_instance_pickles_with_its_imports(tmp_path):
    (tmp_path / "blöcke.mp").write_text(HELPER_LAYERS)
    (tmp_path / "main.mp").write_text("from blöcke import One, Apply as Wrap\n", "utf-8")
    module = load_module(read_source(tmp_path / "main.mp"), read_imported_source)
    instance = Instance(module, "Wrap", (Instance(module, "One"),))
    saved = pickle.dumps(instance)
    (tmp_path / "blöcke.mp").unlink()
    assert instantiate(pickle.loads(saved)) == instantiate(copy.deepcopy(instance)) == instantiate(instance)


CANONICAL_SPEC = """model M(é = 1) {
  input x: node[2]
  if é {
    let x = x * é
  } else {
    let x = -x
  }
  output x
}
"""
TEXT_VARIANTS = {
    "byte-order mark": "\ufeff" + CANONICAL_SPEC,
    "CRLF": CANONICAL_SPEC.replace("\n", "\r\n"),
    "tabs": CANONICAL_SPEC.replace("  ", "\t"),
    "no final newline": CANONICAL_SPEC.rstrip(),
    "spaces in place of the final newline": CANONICAL_SPEC.rstrip() + " \t",
    "else and braces on their own lines": CANONICAL_SPEC.replace("} else", "} # no\n\n  # or\n  else").replace(
        " {", "\n{"
    ),
    "comments": "# naïve “quotes” (\n\n" + CANONICAL_SPEC.replace("\n", " # x ^ [\n") + "#",
    "decomposed accents": CANONICAL_SPEC.replace("é", "e\u0301", 1),
    "open brackets": CANONICAL_SPEC.replace("x * é", "(x # one\n *\n é\n)")
    .replace("1)", "1,\n)")
    .replace("[2]", "[2,]"),
} | {
    name: CANONICAL_SPEC.replace("é", name)
    for name in ("lambda", "class", "type", "updated", "input", "model", "in", "iffy")
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variant_elaborates_to_canonical_program(variant, tmp_path):
    (tmp_path / "spec.mp").write_bytes(TEXT_VARIANTS[variant].encode())
    for source in (read_source(tmp_path / "spec.mp"), Source("spec.mp", TEXT_VARIANTS[variant])):
        assert instantiate(Instance(load_module(source, read_imported_source), "M")) == elaborate_text(CANONICAL_SPEC)


def test_long_sum_and_long_loop_stay_within_limits():
    spec = (
        "model M { input x: node[3]\nlet y = x" + " + x" * 1999 + "\nfor i in range(2000) { let y = y - x }\noutput y }"
    )
    np.testing.assert_allclose(interpret_text(spec, x=X), 0, atol=1e-8)
