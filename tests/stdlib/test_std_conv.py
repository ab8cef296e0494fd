"""Tests `std.conv` against PyG. With MPCOMPILE_EXHAUSTIVE=1, every case runs on both back ends and in ONNX."""

import inspect
from copy import deepcopy
from functools import cache

import pytest
import torch
import torch_geometric.nn as pyg

import mpcompile
from mpcompile.elaborate import read_module
from tests.support.backends import OnnxModel
from tests.support.conv_cases import CASES, FIRST_CASES
from tests.support.conv_inputs import ConvInputs
from tests.support.pyg_comparison import (
    EXHAUSTIVE,
    assert_initialization_matches,
    assert_tensors_close,
    run_forward_backward,
)

pytestmark = pytest.mark.filterwarnings("error::mpcompile.SpecWarning")

UNSUPPORTED_LAYERS = {
    *("CuGraphSAGEConv", "CuGraphGATConv", "CuGraphRGCNConv", "FusedGATConv", "FastRGCNConv", "MessagePassing"),
    *("HeteroConv", "WLConv", "SuperGATConv", "MeshCNNConv", "XConv"),
}


@cache
def load_library(backend):
    return mpcompile.load("std.conv", backend=backend)


def make_test_param(case, *rest):
    """Returns a pytest parameter for `case` and `rest`, whose id numbers the cases of each layer."""
    occurrence = [x for x in CASES if x.name == case.name].index(case)
    return pytest.param(case, *rest, id="-".join([case.name, str(occurrence), *rest]))


def select_backends(case):
    """Returns the back ends for `case`: kernels for a layer's first case, else eager; both if exhaustive."""
    return ["auto", "torch"] if EXHAUSTIVE else ["auto" if case is FIRST_CASES[case.name] else "torch"]


def build_reference_and_layer(case, backend):
    """Returns the float64 reference layer and the compiled layer for `case`, with equal weights.

    Every weight is perturbed, since PyG initialises many to 0 or 1. Layers with dropout are in evaluation mode.
    """
    reference, compiled = case.build(), case.build(load_library(backend))
    with torch.no_grad():
        for x in reference.parameters():
            x.copy_(0.6 * torch.randn_like(x) if x.numel() > 1 else x + 0.3)
    compiled.load_state_dict(reference.state_dict())
    has_dropout = any(getattr(m, name, 0) == 0.5 for m in reference.modules() for name in ("dropout", "p"))
    return reference.double().train(not has_dropout), compiled.train(not has_dropout)


@pytest.mark.parametrize(
    ("case", "name"), [make_test_param(case, name) for case in CASES for name in select_backends(case)]
)
def test_outputs_and_gradients_match_pyg(case, name):
    reference, compiled = build_reference_and_layer(case, name)
    inputs = ConvInputs(case, 13)
    assert_tensors_close(
        run_forward_backward(compiled, inputs, torch.float32), run_forward_backward(reference, inputs, torch.float64)
    )


@pytest.mark.parametrize("case", [make_test_param(case) for case in (CASES if EXHAUSTIVE else FIRST_CASES.values())])
def test_onnx_matches_pyg_at_other_sizes(case):
    reference, compiled = (layer.eval() for layer in build_reference_and_layer(case, "torch"))
    blueprint, tensors = compiled._blueprint, ConvInputs(case, 9).tensors
    tensors |= {"x_dst": tensors["x"]} if "size" in case.inputs else {}
    passed = [name for name in tensors if name in blueprint.binder.inputs]
    shapes = {
        name: tensors[name].shape[num_row_dims:] for name, num_row_dims in blueprint.open_inputs if name in tensors
    }
    session = OnnxModel(compiled, inputs=passed, shapes=shapes).session
    for nodes in (10, 31):
        inputs = ConvInputs(case, nodes)
        counts = {"num_graphs": 1 + ("batch" in tensors), "hyperedge_num_nodes": inputs.size[1]}
        available = {name: torch.tensor(n) for name, n in counts.items()} | {"x_dst": torch.zeros(inputs.size[1], 4)}
        for name, x in inputs.tensors.items():
            available[f"{name.removeprefix('x_dict__')}_batch".removeprefix("x_")] = torch.zeros(
                len(x), dtype=torch.long
            )
        actual = session.run(None, {x.name: (available | inputs.tensors)[x.name].numpy() for x in session.get_inputs()})
        names = [x.name for x in session.get_outputs()]
        doubles = {name: x.double() if x.is_floating_point() else x for name, x in inputs.tensors.items()}
        expected = dict(zip(sorted(names), inputs.call_layer(deepcopy(reference), doubles), strict=True))
        assert_tensors_close(dict(zip(names, map(torch.from_numpy, actual), strict=True)), expected)


@pytest.mark.parametrize("case", [make_test_param(case) for case in (CASES if EXHAUSTIVE else FIRST_CASES.values())])
def test_initialization_matches_pyg(case):
    assert_initialization_matches(case, case.build(load_library("torch")))


def test_the_library_covers_all_pyg_layers():
    names = {getattr(pyg.conv, name).__name__ for name in pyg.conv.__all__} - UNSUPPORTED_LAYERS
    assert set(load_library("torch")) == names == FIRST_CASES.keys()
    assert len(names) == 56


@pytest.mark.parametrize("name", sorted(FIRST_CASES))
def test_arguments_and_defaults_match_pyg(name):
    def get_default(node):
        return inspect.Parameter.empty if node is None else node.name if hasattr(node, "name") else node.value

    compiled = [(x.name.name, get_default(x.default)) for x in read_library().imports[name].syntax.parameters]
    reference = [
        (x.name, type(x.default).__name__.lower() if isinstance(x.default, torch.nn.Module) else x.default)
        for x in inspect.signature(getattr(pyg, name)).parameters.values()
        if x.kind is not x.VAR_KEYWORD
    ]
    assert compiled[: len(reference)] == reference
    assert {extra for extra, _ in compiled[len(reference) :]} <= {"aggr", "aggr_kwargs", "return_attention_weights"}
    called = [token.partition(":")[0] for token in FIRST_CASES[name].inputs if not token.endswith("=")]
    forward = [x for x in inspect.signature(getattr(pyg, name).forward).parameters if x not in ("self", "args")]
    assert called == forward[: len(called)]


@cache
def read_library():
    return read_module("std.conv")
