"""Edits of a compiled model's module tree have the effect that they have in PyTorch and PyG, or raise an error."""

import copy
import gc
import pickle
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import update_bn
from torch_geometric.explain import Explainer, GNNExplainer

import mpcompile
from mpcompile.api.snapshot import Snapshot
from mpcompile.api.tree_description import TreeDescription
from tests.support import conv_cases
from tests.support.backends import OnnxModel, assert_values, build_standalone_module
from tests.support.paths import ROOT
from tests.support.reference_models import EDGE_INDEX, X, build_model_and_reference

LIBRARY = mpcompile.load("std.conv", backend="torch")
GRAPH = X, EDGE_INDEX


def build_layers(name, *args, **kwargs):
    reference, layer = getattr(pyg, name)(*args, **kwargs), LIBRARY[name](*copy.deepcopy(args), **kwargs)
    layer.load_state_dict(reference.state_dict())
    return layer, reference


def build_gin(p=0.0):
    steps = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(p), nn.Linear(6, 3)
    return build_layers("GINConv", nn.Sequential(*steps))


def load_pruned_checkpoint(layer):
    prune.identity(layer.nn[4], "weight")
    pruned = {"nn.4.weight_orig": torch.randn(3, 6), "nn.4.weight_mask": torch.rand(3, 6).round()}
    layer.load_state_dict(layer.state_dict() | pruned)


def recompute_statistics(layer):
    wrapper = pyg.Sequential("x", [(lambda x: (x, EDGE_INDEX), "x -> x, index"), (layer, "x, index -> x")])
    update_bn([X + 3, X + 2], wrapper)
    layer.eval()


def widen_head(model):
    model.head[3].weight, model.head[3].bias = nn.Parameter(torch.randn(7, 6)), nn.Parameter(torch.randn(7))


def build_sage():
    return build_layers("SAGEConv", 4, 3)


EDITS = {
    "dropout_rate": (lambda: build_gin(0.5), lambda m: setattr(m.nn[3], "p", 0.0)),
    "dropout_mode": (lambda: build_gin(0.5), lambda m: m.nn[3].eval()),
    "momentum": (build_gin, lambda m: setattr(m.nn[1], "momentum", 0.9)),
    "frozen_norm": (build_gin, lambda m: m.nn[1].eval()),
    "training_norm": (build_gin, lambda m: m.eval().nn[1].train()),
    "attention_dropout": (lambda: build_layers("GATConv", 4, 3, dropout=0.5), lambda m: setattr(m, "dropout", 0.0)),
    "self_loops": (lambda: build_layers("GATConv", 4, 3), lambda m: setattr(m, "add_self_loops", False)),
    "no_bias": (lambda: build_layers("GCNConv", 4, 3), lambda m: setattr(m, "bias", None)),
    "root_weight": (build_sage, lambda m: setattr(m, "root_weight", False)),
    "activation": (build_gin, lambda m: m.nn.__setitem__(2, nn.Tanh())),
    "appended": (build_gin, lambda m: m.nn.append(nn.Sigmoid())),
    "deleted": (build_gin, lambda m: m.nn.__delitem__(1)),
    "linear_with_bias": (build_sage, lambda m: setattr(m, "lin_r", nn.Linear(4, 3))),
    "mlp_activation": (lambda: build_layers("GINConv", pyg.MLP([4, 6, 3])), lambda m: setattr(m.nn, "act", nn.ELU())),
    "pruned_checkpoint": (build_gin, load_pruned_checkpoint),
    "pruned": (build_sage, lambda m: prune.l1_unstructured(m.lin_l, "weight", 0.5)),
    "spectral_norm": (build_sage, lambda m: nn.utils.spectral_norm(m.lin_l)),
    "weight_norm": (build_gin, lambda m: parametrizations.weight_norm(m.nn[0])),
    "update_bn": (build_gin, recompute_statistics),
    "update_own_bn": (lambda: build_layers("GENConv", 4, 4), recompute_statistics),
    "new_head": (build_model_and_reference, lambda m: setattr(m, "head", nn.Linear(6, 5))),
    "named_item": (build_model_and_reference, lambda m: m.head.add_module("extra", nn.Linear(2, 3))),
    "sliced_sequential": (build_gin, lambda m: setattr(m, "nn", nn.Sequential(nn.Tanh(), *m.nn)[1:])),
    "widened_parameters": (build_model_and_reference, widen_head),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_trains_as_in_pyg(name):
    build, edit = EDITS[name]
    layers, results = build(), []
    for layer in layers:
        copy.deepcopy(layer)(*GRAPH)
        with torch.no_grad():
            layer.eval()(*GRAPH)
        torch.manual_seed(1)
        edit(layer.train())
        optimizer = torch.optim.SGD(layer.parameters(), 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            (output := layer(*GRAPH)).square().mean().backward()
            optimizer.step()
        results.append((output, dict([*layer.named_parameters(), *layer.named_buffers()])))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_assigning_the_number_of_steps_changes_the_receptive_field():
    layer = LIBRARY.APPNP(2, 0.1)
    hop_count, layer.K = layer.receptive_field().hops, 5
    assert layer.receptive_field().hops == hop_count + 3
    assert_values(layer(*GRAPH), pyg.APPNP(5, 0.1)(*GRAPH))


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_monte_carlo_dropout_preserves_running_statistics(backend):
    model = build_model_and_reference(backend)[0].eval()
    model.head[2].p, state = 0.5, copy.deepcopy(model.state_dict())
    assert torch.equal(model(*GRAPH), model(*GRAPH))
    model.head[2].train()
    for sampler in (model, pickle.loads(pickle.dumps(model))):
        assert not torch.equal(sampler(*GRAPH), sampler(*GRAPH))
    exported = OnnxModel(model).session
    samples = [
        exported.run(None, {"x": X.numpy(), "edge_index": EDGE_INDEX.numpy(), "seed": np.array(n)}) for n in (1, 2)
    ]
    assert not np.array_equal(*samples)
    torch.testing.assert_close(model.state_dict(), state)


def test_edits_apply_to_every_export_format():
    models = build_model_and_reference()
    for model in models:
        torch.manual_seed(1)
        model.head[1], model.head[3], model.conv.negative_slope = nn.Tanh(), nn.Linear(6, 5), 0.7
        model.eval().norms[0].train()
    model, expected = models[0], models[1](*GRAPH).detach()
    exported = torch.export.export(model, GRAPH).module()
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for other in (OnnxModel(model), build_standalone_module(model), exported, *copies):
        assert_values(other(*GRAPH), expected)


def test_onnx_has_the_current_weights_of_a_pruned_layer():
    layer = build_sage()[0]
    prune.l1_unstructured(layer.lin_l, "weight", 0.5)
    layer.lin_l.weight_orig.data *= 2
    assert_values(OnnxModel(layer)(*GRAPH), layer(*GRAPH).detach())


def test_torch_compile_sees_edits_after_the_first_call():
    model, reference = build_model_and_reference()
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
    edits = [
        lambda m: None,
        lambda m: m.norms[1].eval(),
        lambda m: setattr(m.conv, "negative_slope", 0.9),
        lambda m: m.head.append(nn.Tanh()),
        lambda m: prune.l1_unstructured(m.head[0], "weight", 0.5),
    ]
    for edit in edits:
        edit(model), edit(reference)
        assert_values(compiled(*GRAPH), reference(*GRAPH).detach())
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(*GRAPH)
    outputs = []
    model.head[0].register_forward_hook(lambda module, args, y: outputs.append(y))
    torch.compile(model, backend="eager")(*GRAPH)
    assert len(outputs) == 1


def test_hooks_receive_real_inputs_and_outputs():
    records = {}, {}
    for model, record in zip(build_model_and_reference(), records, strict=True):
        model(*GRAPH)
        for key in ("conv", "conv.lin", "norms.1", "head.1", "head"):
            model.get_submodule(key).register_forward_hook(lambda _, *values, r=record, k=key: r.update({k: values}))
        handle = model.head[0].register_forward_pre_hook(lambda _, args, r=record: r.update(pre=args))
        model(*GRAPH)
        record["gradient"] = torch.autograd.grad(record["conv"][1].sin().sum(), model.conv.lin.weight)
        handle.remove()
    assert list(records[0]) == list(records[1])
    torch.testing.assert_close(*records, atol=1e-4, rtol=1e-4)


def test_with_outputs_returns_named_values_and_follows_the_model():
    model, reference = build_model_and_reference()
    view = model.with_outputs("conv.alpha", "conv.E", "norms.0.y").eval()
    assert not model.training
    model.conv.negative_slope = reference.conv.negative_slope = 0.5
    edge_index, alpha = reference.eval().conv(*GRAPH, return_attention_weights=True)[1]
    for other in (view, pickle.loads(pickle.dumps(view))):
        outputs = other(*GRAPH)
        assert_values(outputs.y, reference(*GRAPH).detach())
        weights = [torch.sparse_coo_tensor(*x).to_dense() for x in ((edge_index, alpha), outputs[2:0:-1])]
        torch.testing.assert_close(*weights)
    assert_values(OnnxModel(view)(*GRAPH)[3], outputs.norms_0_y.detach())
    assert isinstance(model(*GRAPH), torch.Tensor)
    with pytest.raises(ValueError, match=r"did you mean `conv\.alpha`"):
        model.with_outputs("conv.alpa")


def test_submodules_can_be_called_and_read():
    model, reference = build_model_and_reference()
    assert (model.conv.out_channels, model.conv.heads, model.norms[0].momentum) == (3, 2, 0.1)
    hidden = reference.conv(*GRAPH).detach()
    assert_values(pickle.loads(pickle.dumps(model.conv))(*GRAPH), hidden)
    assert_values(model.conv.lin(X), reference.conv.lin(X).detach())
    for get_part in (lambda m: m.head, lambda m: m.head[:2], lambda m: m.norms[-1]):
        assert_values(get_part(model)(hidden), get_part(reference)(hidden).detach())


class LowRankLinear(nn.Linear):
    def forward(self, rows):
        return 2 * super().forward(rows)


class SkippingSequential(nn.Sequential):
    def __iter__(self):
        return iter(list(self._modules.values())[::2])


def override_forward(module):
    module.__class__ = type("Bypass", (type(module),), {"forward": lambda self, x: x})


def drop_weights_in_hook(module):
    weight = module._parameters.pop("weight")
    module.weight = weight.detach()
    module.register_forward_pre_hook(lambda module, _: setattr(module, "weight", nn.functional.dropout(weight)))


def clamp_first_weight(module, args):
    module[0].weight.data.clamp_(-0.01, 0.01)


def shadow_scale(model):
    del model.scale
    model.register_buffer("scale", torch.tensor(2.0))


def replace_bias_with_float(model):
    del model.conv.bias
    model.conv.bias = 1.0


UNSUPPORTED_EDITS = [
    (r"`head\.last` is a Python `LogSoftmax`", lambda m: m.head.add_module("last", nn.LogSoftmax(1))),
    (r"never calls the submodule `norms\.last`", lambda m: m.norms.add_module("last", nn.BatchNorm1d(6))),
    (r"`head` is a Python `SkippingSequential`", lambda m: setattr(m, "head", SkippingSequential(*m.head))),
    (r"`head` has the Python subclass `Bypass`", lambda m: override_forward(m.head)),
    (r"`head\.0` assigns a weight", lambda m: drop_weights_in_hook(m.head[0])),
    (r"`head\.2` assigns", lambda m: m.head[2].register_forward_pre_hook(lambda x, _: setattr(x, "p", 0.5))),
    (r"`norms\.0` assigns", lambda m: m.norms[0].register_forward_pre_hook(lambda x, _: x.eval() and None)),
    (r"`head` modifies a tensor", lambda m: m.head.register_forward_pre_hook(clamp_first_weight)),
    (r"has no submodule `norms\.1`", lambda m: m.norms.__delitem__(1)),
    (r"has no submodule `conv`", lambda m: delattr(m, "conv")),
    (r"`scale` cannot be a Python `Tensor`", shadow_scale),
    (r"`conv\.bias` must be a tensor", replace_bias_with_float),
    (r"`classes = 6` has no effect", lambda m: setattr(m, "classes", 6)),
    (r"`conv\.lin_l` has a size of -1", lambda m: setattr(m, "conv", LIBRARY.SAGEConv(-1, 6))),
    (r"`norms\.0` is a Python `SyncBatchNorm`", nn.SyncBatchNorm.convert_sync_batchnorm),
    (r"`head\.3` is a Python `LowRankLinear`", lambda m: m.head.__setitem__(3, LowRankLinear(6, 2))),
    (r"`conv` is a Python `GCNConv`", lambda m: setattr(m, "conv", pyg.GCNConv(4, 6))),
    (r"submodule `head`", lambda m: setattr(m, "head", nn.Linear(5, 2))),
    (r"`norms\.2`", lambda m: m.norms.append(nn.BatchNorm1d(6))),
    (r"one buffer", lambda m: m.norms.__setitem__(1, m.norms[0])),
    (r"`conv\.lin` returns a replacement", lambda m: m.conv.lin.register_forward_hook(lambda _, x, y: 2 * y)),
    (r"`head` returns a replacement", lambda m: m.head.register_forward_pre_hook(lambda _, x: (2 * x[0],))),
    (r"`conv` modifies a tensor", lambda m: m.conv.register_forward_hook(lambda _, x, y: y.data.zero_() is y or None)),
    (r"`conv` asks for the gradient", lambda m: m.conv.register_forward_hook(lambda _, x, y: y.retain_grad())),
    (r"`conv` has a backward hook", lambda m: m.conv.register_full_backward_hook(print)),
    (r"`head\.0` has a `forward`", lambda m: setattr(m.head[0], "forward", torch.sin)),
    (r"`conv\.flow` cannot be changed", lambda m: setattr(m.conv, "flow", "target_to_source")),
    (r"`classes = 9` has no effect", lambda m: setattr(m, "classes", 9)),
    (r"`conv\.dropout` cannot be", lambda m: setattr(m.conv, "dropout", nn.Parameter(torch.ones(())))),
    (r"needs `conv\.res\.weight`|`none` cannot", lambda m: setattr(m.conv, "residual", True)),
]


@pytest.mark.parametrize(("message", "edit"), UNSUPPORTED_EDITS)
def test_unsupported_edit_raises_error_naming_the_submodule(message, edit):
    model = build_model_and_reference()[0]
    model(*GRAPH)
    edit(model)
    with pytest.raises((mpcompile.SpecError, ValueError, RuntimeError, TypeError), match=message):
        model(*GRAPH)


def test_weights_that_a_spec_reads_directly_cannot_get_a_hook_or_a_bias():
    model = mpcompile.load(ROOT / "specs" / "models" / "gcn.mp", backend="torch").GCN(4, 3).eval()
    with pytest.raises(AttributeError, match="does not read `bias`"):
        model.conv1.lin.bias = nn.Parameter(torch.ones(16))
    model.conv1.lin = nn.Linear(4, 16, bias=False)
    model.criterion = nn.MSELoss()
    assert model(*GRAPH).shape == (len(X), 3)
    model.conv2.lin.register_forward_hook(print)
    with pytest.raises(RuntimeError, match=r"`conv2\.lin` would never run"):
        model(*GRAPH)
    model.conv2.lin = nn.Linear(16, 3)
    with pytest.raises(ValueError, match=r"weights of `conv2\.lin`"):
        model(*GRAPH)


def test_a_shared_norm_works_in_evaluation():
    models = build_model_and_reference()
    for model in models:
        model.eval().norms[1] = model.norms[0]
    assert_values(models[0](*GRAPH), models[1](*GRAPH).detach())


def test_an_attribute_that_pyg_derives_cannot_be_assigned():
    layer = LIBRARY.GCN2Conv(4, 0.1)
    layer.beta = 0.3
    with pytest.raises(mpcompile.SpecError, match="`beta` cannot be changed"):
        layer(X, X, EDGE_INDEX)


def test_attributes_that_only_pyg_reads_cannot_be_assigned():
    attention = LIBRARY.GPSConv(4, None, heads=2).attn
    for layer, name, value in [
        (attention, "dropout", 0.5),
        (attention, "num_heads", 1),
        (LIBRARY.TAGConv(4, 3), "aggr_module", pyg.MaxAggregation()),
        (LIBRARY.GCNConv(4, 3), "message", lambda x_j: 2 * x_j),
        (mpcompile.load("std.aggr").PowerMeanAggregation(), "min_value", 0.5),
    ]:
        with pytest.raises(AttributeError, match=f"does not read `{name}`"):
            setattr(layer, name, value)


@pytest.mark.parametrize("heads", [1, 3, 4, 5])
def test_a_hyperparameter_that_equals_another_size_is_not_ignored(heads):
    layer = LIBRARY.HEATConv(4, 5, 3, 3, 4, 3, 3, heads=2)
    layer.heads, edge_count = heads, EDGE_INDEX.shape[1]
    with pytest.raises(ValueError, match=f"`heads = {heads}` has no effect"):
        layer(*GRAPH, torch.zeros(len(X)).long(), torch.zeros(edge_count).long(), torch.ones(edge_count, 3))


def test_a_hyperparameter_may_record_the_width_of_a_new_head():
    model = build_model_and_reference()[0]
    model.head[3], model.classes = nn.Linear(6, 6), 6
    assert model(*GRAPH).shape == (len(X), 6)


def test_a_sequential_with_names_keeps_them():
    network = nn.Sequential(OrderedDict(first=nn.Linear(4, 6), act=nn.Tanh(), last=nn.Linear(6, 3)))
    layer, reference = build_layers("GINConv", network)
    expected, outputs = reference(*GRAPH).detach(), []
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    for other in (layer, compiled, OnnxModel(layer), pickle.loads(pickle.dumps(layer))):
        assert_values(other(*GRAPH), expected)
    layer.nn.last.register_forward_hook(lambda module, args, y: outputs.append(y))
    layer(*GRAPH)
    assert_values(outputs[0], expected)


def test_a_lazy_layer_takes_a_sequential_with_names():
    text = "from std.conv import SAGEConv\nmodel M(size, head) {\ninput x: node[d]\nparam conv = SAGEConv(size, 3)\n"
    head = nn.Sequential(OrderedDict(last=nn.Linear(3, 2)))
    model = mpcompile.loads(text + "output y = head(conv(x))\n}", backend="torch").M(-1, head)
    assert_values(model(*GRAPH), head(model.conv(*GRAPH)).detach())
    assert list(dict(head.named_children())) == ["last"]


def test_a_hook_may_store_values_on_its_submodule():
    model, reference = build_model_and_reference()
    model.conv.register_forward_hook(lambda module, args, y: setattr(module, "embedding", y))
    assert_values(model(*GRAPH), reference(*GRAPH).detach())
    assert_values(model.conv.embedding, reference.conv(*GRAPH).detach())


def test_convert_sync_batchnorm_preserves_model_without_batch_norm():
    layer, reference = build_layers("GINConv", nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.LayerNorm(6)))
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(nn.ModuleList([layer, nn.BatchNorm1d(6)]))
    assert isinstance(converted[1], nn.SyncBatchNorm)
    assert_values(converted[0](*GRAPH), reference(*GRAPH).detach())


def test_to_hetero_on_a_whole_compiled_model_names_the_model():
    with pytest.raises(torch.fx.proxy.TraceError, match="cannot trace into the compiled model Network"):
        pyg.to_hetero(build_model_and_reference()[0], (["a"], [("a", "to", "a")]))


def test_pygs_base_class_hides_no_submodule_or_hyperparameter():
    body = "input x: node[4]\nparam edge_update = Linear(4, 2)\naggregate y = flow * sum(edge_update(x[src]))\noutput y"
    model = mpcompile.loads(f"model M(flow = 2) {{\n{body}\n}}", backend="torch").M()
    assert (isinstance(model, pyg.MessagePassing), model.edge_update.out_features, model.flow) == (True, 2, 2)


def test_edit_that_breaks_symmetry_raises_error():
    layer = build_sage()[0]
    layer.aggr = "first"
    with pytest.raises(mpcompile.SpecError, match="order-dependent"):
        layer(*GRAPH)


def test_copies_of_a_frozen_layer_are_frozen():
    layers = [x.DirGNNConv(x.GCNConv(4, 4).requires_grad_(False)) for x in (LIBRARY, pyg)]
    actual, expected = ({key: x.requires_grad for key, x in layer.named_parameters()} for layer in layers)
    assert actual == expected


def test_a_library_layer_with_an_open_size_can_be_called_alone():
    body = "input x: node[4]\nparam conv = SAGEConv(-1, 3)\noutput y = conv(x)"
    model = mpcompile.loads(f"from std.conv import SAGEConv\nmodel M {{\n{body}\n}}", backend="torch").M()
    assert_values(model.conv(*GRAPH), model(*GRAPH).detach())


def test_hooks_on_all_submodules_do_not_change_outputs():
    layer = LIBRARY.PNAConv(4, 4, ["mean"], ["identity"], torch.tensor([1, 2]), pre_layers=2, act="prelu")
    expected, called = layer(*GRAPH).detach(), []
    for key, module in layer.named_modules():
        module.register_forward_hook(lambda *_, key=key: called.append(key))
    assert_values(layer(*GRAPH), expected)
    assert called[:4] == ["pre_nns.0.0", "act", "pre_nns.0.2", "pre_nns.0"]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_hook_for_all_modules_observes_submodules_and_cannot_replace_a_result(is_compiled):
    layer, outputs = LIBRARY.SAGEConv(4, 3), []
    run = torch.compile(lambda *args: layer(*args), backend="eager") if is_compiled else layer
    expected, register_hook = run(*GRAPH).detach(), torch.nn.modules.module.register_module_forward_hook
    with register_hook(lambda module, args, output: outputs.append(output) if module is layer.lin_r else None):
        assert_values(run(*GRAPH), expected)
    assert_values(outputs[0], layer.lin_r(GRAPH[0]).detach())
    with register_hook(lambda module, args, output: output * 2), pytest.raises(RuntimeError, match="replacement"):
        run(*GRAPH)
    assert_values(run(*GRAPH), expected)
    assert len(outputs) == 1


def test_a_list_of_names_stays_text_when_the_submodules_built_from_it_have_hooks_and_modes():
    layer = mpcompile.load("std.aggr", backend="torch").MultiAggregation(["mean", "softmax"], [{}, {"learn": True}])
    x, index, outputs = torch.randn(5, 4), torch.tensor([0, 0, 1, 1, 1]), []
    expected = layer(x, index).detach()
    layer.aggrs[1].eval().register_forward_hook(lambda module, args, output: outputs.append(output))
    assert_values(layer(x, index), expected)
    assert_values(outputs[0], expected[:, 4:])


def test_a_weight_whose_new_shape_fits_no_program_is_named():
    layer = LIBRARY.SAGEConv(4, 3)
    layer(*GRAPH)
    layer.lin_l.weight.data = torch.zeros(1, 3, 4)
    with pytest.raises(ValueError, match=r"`lin_l.weight` must have shape \[3, 4\]"):
        layer(*GRAPH)


def test_edits_of_a_lazy_layer_survive_its_first_call():
    layer, reference = LIBRARY.SAGEConv(-1, 3), pyg.SAGEConv(4, 3, normalize=True)
    layer.normalize = True
    layer.load_state_dict(reference.state_dict())
    assert layer.lin_l.in_channels == 4
    assert_values(layer(*GRAPH), reference(*GRAPH).detach())


TORCH_CLASSES = nn.Linear, nn.BatchNorm1d, nn.LayerNorm, nn.Embedding, nn.GRUCell, nn.LSTMCell


def test_library_layers_have_pyg_classes_and_descriptions_round_trip():
    """The description of an unedited tree must elaborate to the original program."""
    for case in {case.name: case for case in reversed(conv_cases.CASES) if not case.has_formula}.values():
        layer, reference = case.build(LIBRARY), case.build()
        actual, expected = (
            {
                key: torch_class
                for key, x in m.named_modules()
                for torch_class in TORCH_CLASSES
                if isinstance(x, torch_class)
            }
            for m in (layer, reference)
        )
        assert actual == expected, case.name
        original, layer._definition.origin_digest = layer._blueprint.program, ""
        assert not TreeDescription(layer).is_unedited
        assert layer._blueprint.program.roots == original.roots, case.name


def test_to_hetero_gives_pygs_results():
    class Network(nn.Module):
        def __init__(self, layer_class):
            super().__init__()
            self.first, self.second = layer_class(4, 4), layer_class(4, 4)

        def forward(self, x, edge_index):
            return self.second(self.first(x, edge_index).relu(), edge_index)

    metadata = ["a", "b"], [("a", "to", "b"), ("b", "to", "a"), ("a", "near", "a")]
    inputs = {"a": X, "b": X.flip(0)}, {edge_type: torch.randint(len(X), (2, 12)) for edge_type in metadata[1]}
    model, reference = (pyg.to_hetero(Network(x.SAGEConv), metadata) for x in (LIBRARY, pyg))
    model.load_state_dict(reference.state_dict())
    torch.testing.assert_close(model(*inputs), reference(*inputs))


def test_explainer_with_edge_mask_raises_error():
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    for model in (build_sage()[0], build_model_and_reference()[0]):
        explainer = Explainer(model, GNNExplainer(epochs=2), "model", config, edge_mask_type="object")
        with pytest.raises(NotImplementedError, match="edge mask inside the compiled layer"):
            explainer(*GRAPH, index=2)


def test_pickle_contains_source_text_but_no_paths(tmp_path):
    (tmp_path / "blocks.mp").write_text("from std.conv import GCNConv\n# A comment to keep.\n")
    (tmp_path / "network.mp").write_text("from blocks import GCNConv\n")
    model = mpcompile.load(tmp_path / "network.mp", backend="torch").GCNConv(4, 3)
    model.lin = mpcompile.loads("layer L {\ninput x: any[4]\noutput y = x[:3]\n}\n# A comment to keep.").L()
    outer = tmp_path / "outer.mp"
    outer.write_text("from blocks import GCNConv\nmodel M(f) {\ninput x: node[4]\noutput y = f(x)\n}")
    data = pickle.dumps(wrapper := mpcompile.load(outer, backend="torch").M(model))
    assert b"A comment to keep" in data
    assert not any(str(directory).encode() in data for directory in (tmp_path, ROOT))
    assert_values(pickle.loads(data)(*GRAPH), wrapper(*GRAPH).detach())


def test_alternating_modes_needs_no_new_snapshot_and_a_model_is_freed_at_once(monkeypatch):
    model = build_model_and_reference()[0]
    for training in (True, False):
        model.train(training)(*GRAPH)
    monkeypatch.setattr(Snapshot, "__init__", None)
    for training in (True, False, True):
        model.train(training)(*GRAPH)
    reference = weakref.ref(model.conv.lin.weight)
    gc.collect()
    del model
    assert reference() is None
