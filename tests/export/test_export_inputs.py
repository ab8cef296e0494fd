"""Tests which optional inputs an ONNX file includes, and its verification against the module."""

import pickle

import numpy as np
import onnxruntime
import pytest
import torch

import mpcompile
from mpcompile.export import onnx as export

library = mpcompile.load("std.conv", backend="torch")
X, EDGE_INDEX = torch.linspace(-1, 1, 20).view(5, 4), torch.tensor([[0, 1, 2, 4, 4, 3], [1, 2, 0, 1, 2, 0]])
EDGE_WEIGHT, EDGE_ATTR = torch.linspace(1, 2, 6), torch.linspace(-1, 1, 18).view(6, 3)


def build_model(body):
    return mpcompile.loads(f"model M {{\n{body}\n}}", backend="torch").M()


@pytest.fixture
def export_session(tmp_path):
    def create_session(model, **options):
        mpcompile.export_onnx(model, tmp_path / "m.onnx", **options)
        return onnxruntime.InferenceSession(tmp_path / "m.onnx")

    return create_session


def get_input_names(session):
    return [x.name for x in session.get_inputs()]


def assert_matches_module(session, model, **arguments):
    [actual] = session.run(None, {name: x.numpy() for name, x in arguments.items()})
    torch.testing.assert_close(torch.from_numpy(actual), model.eval()(**arguments))


def test_input_that_a_parameter_needs_is_kept_unless_inputs_is_empty(export_session):
    model = library.GATConv(4, 2, edge_dim=3)
    assert_matches_module(export_session(model), model, x=X, edge_index=EDGE_INDEX, edge_attr=EDGE_ATTR)
    assert_matches_module(export_session(model, inputs=[]), model, x=X, edge_index=EDGE_INDEX)


def test_input_with_a_default_is_kept_if_a_weight_is_applied_only_to_it(export_session):
    model = build_model(
        """input x: node[4]
        input w: edge = 1
        input e: edge[3] = 0
        input kind: node int = 0
        param lin = Linear(4, 2)
        param lin_edge = Linear(3, 2)
        param embedding = Embedding(3, 2)
        aggregate a = sum(lin(w * x[src]) + lin_edge(e))
        output y = a + embedding(kind)"""
    )
    assert get_input_names(export_session(model)) == ["x", "edge_index", "e", "kind"]


def test_input_is_kept_once_a_call_has_passed_it(export_session):
    model = library.GCNConv(4, 2)
    model(X, EDGE_INDEX)
    assert get_input_names(export_session(model, inputs="edge_weight")) == ["x", "edge_index", "edge_weight"]
    assert get_input_names(export_session(model)) == ["x", "edge_index"]
    model(X, EDGE_INDEX, EDGE_WEIGHT)
    model(X, EDGE_INDEX)
    restored = pickle.loads(pickle.dumps(model))
    assert_matches_module(export_session(restored), model, x=X, edge_index=EDGE_INDEX, edge_weight=EDGE_WEIGHT)
    assert get_input_names(export_session(library.GCNConv(4, 2))) == ["x", "edge_index"]


def test_input_passed_to_a_lazy_or_compiled_model_is_kept(export_session):
    lazy, eager = library.GCNConv(-1, 2), library.GCNConv(4, 2)
    lazy(X, EDGE_INDEX, EDGE_WEIGHT)
    torch.compile(eager, backend="eager", fullgraph=True)(X, EDGE_INDEX, EDGE_WEIGHT)
    for model in (lazy, eager):
        assert get_input_names(export_session(model)) == ["x", "edge_index", "edge_weight"]


def test_receivers_input_is_kept_only_after_a_call_with_a_pair(export_session):
    model = library.SAGEConv(4, 2)
    model(X.numpy(), EDGE_INDEX)
    assert get_input_names(export_session(model)) == ["x", "edge_index"]
    model((X, X[:3]), EDGE_INDEX)
    assert_matches_module(export_session(model), model, x=X, edge_index=EDGE_INDEX, x_dst=X[:3])


def test_kept_input_of_open_shape_has_the_shape_that_was_passed(export_session):
    model = build_model(
        "input x: node[4]\ninput e: edge[d] = 0\naggregate a = sum(x[src] + sum(e, axis = 0))\noutput a"
    )
    model(X, EDGE_INDEX, EDGE_ATTR)
    assert_matches_module(export_session(model), model, x=X, edge_index=EDGE_INDEX, e=EDGE_ATTR)


def test_fault_in_the_reduced_program_is_detected(tmp_path, monkeypatch):
    model = build_model("input x: node[4]\noutput y = x + 1")
    faulty = build_model("input x: node[4]\noutput y = x + 2")._blueprint.program
    monkeypatch.setattr(export, "merge_bipartite_node_sets", lambda *_: faulty)
    with pytest.raises(RuntimeError, match="onnxruntime and the module disagree on `y`"):
        mpcompile.export_onnx(model, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "register_hook",
    [
        lambda model: model.register_forward_hook(lambda module, args, output: 2 * output),
        lambda model: model.register_forward_pre_hook(lambda module, args: (2 * args[0], *args[1:])),
    ],
)
def test_hook_that_replaces_a_value_fails_verification(tmp_path, register_hook):
    register_hook(model := library.GCNConv(4, 2))
    with pytest.raises(ValueError, match="hook that replaces"):
        mpcompile.export_onnx(model, tmp_path / "m.onnx")


def test_export_changes_no_mode_buffer_or_random_state(export_session):
    model = build_model("input x: node[4]\nparam norm = BatchNorm(4)\noutput y = dropout(norm(x), 0.5)")
    state, random_state = {key: x.clone() for key, x in model.state_dict().items()}, torch.get_rng_state()
    [actual] = export_session(model).run(None, {"x": X.numpy()})
    assert all(module.training for module in model.modules()) and torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), state)
    np.testing.assert_allclose(actual, X, atol=1e-4)
