"""Tests of modules that are constructed from an IR program."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from torch.nn.utils import prune

import mpcompile
from mpcompile.ir import Init, Parameter, Port, Program, make
from mpcompile.ir import build as b
from mpcompile.ir.serial import from_json, to_json
from mpcompile.ir.value import IRError

SPEC = """
from std.conv import GCNConv

model Net(d) {
  input x: node[d]
  input scale: node = 2.0
  param conv = GCNConv(d, 3)
  param norm = BatchNorm(3)
  output y = norm(conv(x * scale))
}
"""
EDGE_INDEX = torch.tensor([[0, 1, 2, 2, 4], [1, 2, 0, 3, 3]])


def build_pair(backend="torch"):
    """Returns a spec's model, and the module of its IR JSON with the same weights."""
    model = mpcompile.loads(SPEC, backend="torch").Net(4)
    module = mpcompile.from_program(from_json(to_json(model._blueprint.program)), backend=backend)
    module.load_state_dict(model.state_dict())
    return model, module


def build_scaling_program():
    x = make("input", b.nodes(), name="x", dtype="float", shape=(2,))
    gain = make("param", name="gain", dtype="float", shape=(2,))
    return Program(
        "Scale", (Port("x", x),), (Parameter("gain", gain, Init("constant", (3.0,))),), (Port("y", x * gain),)
    )


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_outputs_gradients_and_buffers_match_the_spec(backend):
    x, scale, results = torch.randn(5, 4), torch.rand(5), []
    for module in build_pair(backend):
        y = module(x, EDGE_INDEX, scale)
        gradients = torch.autograd.grad(y.sin().sum(), list(module.parameters()))
        results.append([y, gradients, module.state_dict(), module.eval()(x, EDGE_INDEX)])
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)


def test_program_built_in_python_runs():
    module = mpcompile.from_program(build_scaling_program(), backend="torch")
    assert module(torch.ones(1, 2)).tolist() == [[3, 3]]


def test_copies_compilation_and_export_give_the_same_result():
    module, arguments = build_pair()[1].eval(), (torch.randn(5, 4), EDGE_INDEX)
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    exported = torch.export.export(module, arguments).module()
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled, exported):
        torch.testing.assert_close(other(*arguments), module(*arguments))


def test_a_pruned_weight_is_recomputed_at_each_call():
    modules, x = build_pair(), torch.randn(5, 4)
    for module in modules:
        prune.l1_unstructured(module.conv.lin, "weight", 0.5)
        module.conv.lin.weight_orig.data.add_(1)
    torch.testing.assert_close(*(module(x, EDGE_INDEX) for module in modules))


def test_a_replaced_submodule_is_an_error():
    module = build_pair()[1]
    module.conv.lin = torch.nn.Linear(4, 3)
    with pytest.raises(TypeError, match=r"`conv\.lin` was replaced"):
        module(torch.randn(5, 4), EDGE_INDEX)


def test_an_optional_input_without_a_default_must_be_passed():
    program = mpcompile.load("std.conv").GATConv(4, 2, edge_dim=3)._blueprint.program
    with pytest.raises(TypeError, match="`edge_attr`, which has no default"):
        mpcompile.from_program(program, backend="torch")(torch.randn(5, 4), EDGE_INDEX)


def test_invalid_arguments_raise_errors():
    program = build_scaling_program()
    with pytest.raises(TypeError, match="not str"):
        mpcompile.from_program(to_json(program))
    with pytest.raises(ValueError, match="`backend` must be"):
        mpcompile.from_program(program, backend="cuda")
    with pytest.raises(IRError, match="`gain` is used but not declared"):
        mpcompile.from_program(replace(program, parameters=()))
