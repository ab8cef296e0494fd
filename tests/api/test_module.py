"""A compiled model behaves like a hand-written `torch.nn.Module`."""

import copy
import inspect
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
import torch
import torch_geometric.nn as pyg
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import mpcompile
from mpcompile.export import onnx as export
from tests.support.backends import Backend, OnnxModel, assert_values
from tests.support.paths import ROOT

MODELS = ROOT / "specs" / "models"
ORDER_DEPENDENT_SPEC = "model M {\n  input x: node\n  aggregate a = first(x[src])\n  output a\n}"
build = Backend("kernels").build


@pytest.fixture
def gcn():
    return mpcompile.load(MODELS / "gcn.mp").GCN(4, 3).eval()


@pytest.fixture
def graph():
    return torch.randn(7, 4), torch.randint(7, (2, 20))


def test_submodule_parameters_are_accessible_and_assignable(gcn, graph):
    assert gcn.conv1.lin.weight is dict(gcn.named_parameters())["conv1.lin.weight"]
    assert repr(gcn).startswith("GCN(\n  features=4, classes=3\n  (conv1): GCNLayer(")
    gcn.conv2.lin.weight = torch.nn.Parameter(torch.zeros(3, 16))
    assert not gcn(*graph).any()
    gcn.conv2.bias.data = torch.zeros(2)
    with pytest.raises(ValueError, match=r"`conv2.bias` must have shape \[3\], not \[2\]"):
        gcn(*graph)


def test_copies_have_independent_weights(gcn, graph):
    copies, expected = [copy.deepcopy(gcn), pickle.loads(pickle.dumps(gcn))], gcn(*graph).detach()
    gcn.reset_parameters()
    assert not torch.allclose(gcn(*graph), expected)
    for other in copies:
        assert_values(other(*graph), expected, 0)


def test_a_saved_model_runs_in_another_process(gcn, graph, tmp_path):
    torch.save((gcn, graph, gcn(*graph)), tmp_path / "saved.pt")
    script = "import torch; m, g, y = torch.load('saved.pt', weights_only=False); torch.testing.assert_close(m(*g), y)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_layer_passed_as_a_hyperparameter_keeps_its_weights(graph):
    mlp = mpcompile.load("std.prelude").MLP([4, 5, 2], act="tanh")
    conv, (x, (src, dst)) = mpcompile.load(MODELS / "gin.mp").GINLayer(mlp), graph
    assert conv.nn is mlp
    assert set(conv.state_dict()) == {"eps", *(f"nn.{key}" for key in mlp.state_dict())}
    assert_values(conv(*graph), mlp(x.index_add(0, dst, x[src])).detach(), 1e-5)


def test_parameters_may_be_named_like_module_attributes():
    names = ("type", "to", "training", "forward", "parameters")
    model = build(
        "input x: node\n"
        + "".join(f"param {name}: [1] = 2\n" for name in names)
        + f"output y = x * {' * '.join(names)}"
    )
    model = copy.deepcopy(model).train().to(torch.float64)
    model.load_state_dict(model.state_dict())
    model(torch.ones(1)).backward()
    assert [model[name].grad.item() for name in names] == [16] * 5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_half_and_double_precision_match_float32(gcn, graph, dtype):
    x, expected = graph[0].to(dtype), gcn(*graph).detach()
    for model in (gcn, copy.deepcopy(gcn).to(dtype)):
        y = model(x, graph[1])
        y.sum().backward()
        assert (y.dtype, model.conv1.bias.grad.dtype) == (dtype, model.conv1.bias.dtype)
        assert_values(y, expected, 0.03)


def test_cpu_autocast_does_not_change_outputs(gcn, graph):
    with torch.autocast("cpu", torch.bfloat16):
        y = gcn(*graph)
    assert torch.equal(y, gcn(*graph))


def test_a_graph_first_seen_in_inference_mode_can_train(gcn, graph):
    for index in (graph[1].flip(1), mpcompile.Graph(graph[1], 7)):
        with torch.inference_mode():
            expected = gcn(graph[0], index)
        y = gcn(graph[0], index)
        y.sum().backward()
        assert_values(y, expected, 1e-6)


def test_torch_func_input_gradient_matches_autograd(gcn, graph):
    x, index = graph[0], graph[1].roll(3)
    gradient = torch.func.grad(lambda x, index: gcn(x, index).sin().sum())(x, index)
    assert_values(gradient, torch.autograd.grad(gcn(x.requires_grad_(), index).sin().sum(), x)[0], 1e-6)


def test_negated_view_matches_negated_tensor(gcn, graph):
    x, index = graph
    assert_values(gcn(torch.complex(x, x).conj().imag, index), gcn(-x, index).detach(), 1e-6)
    assert_values(gcn(torch._neg_view(x), index), gcn(-x, index).detach(), 1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_trace_raises_error(gcn, graph):
    with pytest.raises(RuntimeError, match="would freeze"):
        torch.jit.trace(gcn, graph)


def test_jacrev_matches_autograd_jacobian(gcn, graph):
    x, index = graph
    expected = torch.autograd.functional.jacobian(lambda x: gcn(x, index), x)
    assert_values(torch.func.jacrev(gcn)(x, index), expected, 1e-5)


def test_torch_func_parameter_gradients_match_autograd(gcn, graph):
    weights = dict(gcn.named_parameters())
    actual = torch.func.grad(lambda w: torch.func.functional_call(gcn, w, graph).sin().sum())(weights)
    torch.testing.assert_close(list(actual.values()), torch.autograd.grad(gcn(*graph).sin().sum(), weights.values()))


def test_the_class_has_the_models_name_signature_and_docstring(gcn):
    assert type(gcn).__name__ == "GCN"
    assert isinstance(gcn, mpcompile.Model)
    assert type(copy.deepcopy(gcn)) is type(gcn)
    assert list(inspect.signature(gcn.forward).parameters) == ["x", "edge_index"]
    assert gcn.__doc__.startswith("GCN(x, edge_index) -> logits")


def test_frozen_parameters_get_no_gradient(gcn, graph):
    expected = torch.autograd.grad(gcn(*graph).sin().sum(), gcn.conv2.lin.weight)[0]
    gcn.conv1.requires_grad_(False)
    gcn(*graph).sin().sum().backward()
    assert gcn.conv1.lin.weight.grad is None
    assert_values(gcn.conv2.lin.weight.grad, expected, 1e-6)
    assert not gcn.requires_grad_(False)(*graph).requires_grad


def test_model_trains_as_submodule_of_pyg_sequential(gcn, graph):
    outer = pyg.Sequential("x, edge_index", [(gcn, "x, edge_index -> x"), torch.nn.Linear(3, 1)]).double().train()
    output_dtypes = []
    gcn.register_forward_hook(lambda module, arguments, y: output_dtypes.append(y.dtype))
    outer(graph[0].double(), graph[1]).sum().backward()
    assert (gcn.training, output_dtypes) == (True, [torch.float64])
    assert all(x.grad is not None for x in outer.parameters())
    assert len(outer.state_dict()) == len(gcn.state_dict()) + 2


def test_weight_norm_parametrization_preserves_outputs(gcn, graph):
    expected = gcn(*graph).detach()
    torch.nn.utils.parametrizations.weight_norm(gcn.conv1.lin)
    assert_values(gcn(*graph), expected, 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_keeps_the_dropout_mask(gcn, graph, reentrant):
    def compute_gradients(call):
        torch.manual_seed(3)
        gcn.train().zero_grad()
        call(graph[0].requires_grad_(), graph[1]).sin().sum().backward()
        return [x.grad for x in gcn.parameters()]

    torch.testing.assert_close(
        compute_gradients(lambda *args: checkpoint(gcn, *args, use_reentrant=reentrant)), compute_gradients(gcn)
    )


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_forked_workers_match_parent_process(gcn):
    """The parent has already run on several threads, and the workers must also compile a new kernel."""
    graphs = [Data(torch.randn(n, 4), torch.randint(n, (2, 8 * n))) for n in (5, 30_000, 9, 30_001)]
    uncompiled = build("input x: node[4]\naggregate a = min(cos(x[src]) - x[dst])\noutput a")
    expected = [gcn(data).detach() for data in graphs]
    loader = torch.utils.data.DataLoader(
        graphs,
        batch_size=None,
        collate_fn=lambda data: (gcn(data).detach(), uncompiled(data)),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    torch.testing.assert_close(list(loader), [(y, uncompiled(data)) for y, data in zip(expected, graphs, strict=True)])


def test_pyg_data_loader_batches_match_individual_graphs(gcn):
    graphs = [Data(torch.randn(n, 4), torch.randint(n, (2, 3 * n))) for n in range(1, 8)]
    actual = torch.cat([gcn(batch) for batch in DataLoader(graphs, batch_size=3)])
    assert_values(actual, torch.cat([gcn(data) for data in graphs]).detach(), 1e-5)


def test_concurrent_calls_match_sequential_calls(gcn):
    graphs = [(torch.randn(n, 4), torch.randint(n, (2, 3 * n))) for n in range(1, 13)] * 4
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda graph: gcn(*graph), graphs))
    torch.testing.assert_close(actual, [gcn(*graph) for graph in graphs])


def test_the_seed_is_drawn_once_and_only_when_used(gcn, graph):
    def draw_after(action):
        torch.manual_seed(1)
        action()
        return torch.rand(())

    assert draw_after(lambda: gcn.eval()(*graph)) == draw_after(lambda: None)
    assert draw_after(lambda: gcn.train()(*graph)) == draw_after(lambda: torch.randint(2**31, ()))


def test_buffers_update_in_training_only(graph):
    layer, reference = mpcompile.load("std.prelude").BatchNorm(4), torch.nn.BatchNorm1d(4)
    for model in (layer, reference):
        (model(graph[0]) * model(2 * graph[0])).sum().backward()
        model.eval()(graph[0])
    torch.testing.assert_close(layer.state_dict(), reference.state_dict())
    layer.reset_parameters()
    assert (layer.num_batches_tracked, layer.running_var.tolist()) == (0, [1] * 4)


def test_equal_modules_compile_once(gcn, graph):
    other = mpcompile.load(MODELS / "gcn.mp").GCN(4, classes=3).eval()
    assert other(*graph).shape == gcn(*graph).shape
    [first], [second] = (model._blueprint.variants.values() for model in (gcn, other))
    assert first.runner is second.runner


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_violation_stops_compilation_unless_allowed(backend):
    with pytest.raises(mpcompile.SpecError) as caught:
        mpcompile.loads(ORDER_DEPENDENT_SPEC, backend=backend).M()
    assert [x.code for x in caught.value.diagnostics] == ["order-dependent"]
    model = mpcompile.loads(ORDER_DEPENDENT_SPEC, backend=backend, allow=["order-dependent"]).M()
    assert model([5.0, 6.0], [[1, 0], [0, 0]]).tolist() == [6, 0]


def test_spec_warnings_use_the_warnings_module():
    with pytest.warns(mpcompile.SpecWarning, match="unused-parameter"):
        mpcompile.loads("model M {\ninput x: node\nparam w: [2] = 0\noutput x\n}").M()


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: mpcompile.load("nowhere.mp"), mpcompile.SpecError, "cannot read `nowhere.mp`"),
        (lambda: mpcompile.loads("model {"), mpcompile.SpecError, "syntax"),
        (lambda: mpcompile.loads(ORDER_DEPENDENT_SPEC, backend="cuda"), ValueError, "'auto', 'torch'"),
        (lambda: mpcompile.loads(ORDER_DEPENDENT_SPEC, allow=["shape"]), ValueError, "not 'shape'"),
        (lambda: mpcompile.load("std.prelude").Linaer, AttributeError, "did you mean `Linear`"),
        (lambda: mpcompile.load("std.prelude").Linear(3), mpcompile.SpecError, "out_features"),
        (
            lambda: mpcompile.load(MODELS / "gin.mp").GINLayer(torch.nn.Conv1d(2, 2, 1)),
            mpcompile.SpecError,
            "Python `Conv1d`",
        ),
    ],
)
def test_invalid_loads_raise_descriptive_errors(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_export_uses_evaluation_mode_and_preserves_model_state(gcn, graph):
    expected, random_state = gcn(*graph).detach(), torch.get_rng_state()
    assert_values(OnnxModel(gcn.train())(*graph), expected, 1e-5)
    assert gcn.training
    assert torch.equal(torch.get_rng_state(), random_state)


def test_export_accepts_optional_inputs_and_open_shapes(tmp_path):
    model, path = (
        build("input x: node[d]\ninput w: edge = 1\naggregate x = sum(w * x[src])\noutput x"),
        tmp_path / "m.onnx",
    )
    with pytest.raises(ValueError, match="`x` can have any width"):
        mpcompile.export_onnx(model, path)
    for inputs in ([], ["w"]):
        mpcompile.export_onnx(model, path, "gpu", inputs=inputs, shapes={"x": [5]})
        session = onnxruntime.InferenceSession(path)
        assert [x.name for x in session.get_inputs()] == ["x", "edge_index", *inputs]
        assert [(y.name, y.shape[1]) for y in session.get_outputs()] == [("x_out", 5)]


def test_a_file_that_disagrees_with_pytorch_is_not_written(gcn, tmp_path, monkeypatch):
    (path := tmp_path / "gcn.onnx").write_text("old")
    build_model = export.build_model

    def build_faulty_model(program, weights, target, **options):
        return build_model(program, {key: x + 0.1 for key, x in weights.items()}, target, **options)

    monkeypatch.setattr(export, "build_model", build_faulty_model)
    with pytest.raises(RuntimeError, match="disagree on `logits`"):
        mpcompile.export_onnx(gcn, path)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]


def test_unsupported_pyg_and_torch_usage_raises_errors_with_hints(gcn):
    with pytest.raises(TypeError, match="only holds weights"):
        gcn.conv1.lin(torch.ones(1, 1))
    with pytest.raises(TypeError, match="no example inputs"):
        mpcompile.export_onnx(gcn, (torch.ones(1, 1),), "gcn.onnx")
    with pytest.raises(TypeError, match="from_data_list"):
        gcn([{"x": torch.ones(1, 1)}])
