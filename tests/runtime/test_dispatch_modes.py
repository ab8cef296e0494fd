"""A call under a `TorchDispatchMode` is visible to that mode."""

from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import mpcompile

library = mpcompile.load("std.conv")


def make_graph(node_count=20, edge_count=60):
    return torch.randn(node_count, 8), torch.randint(node_count, (2, edge_count))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_features_and_indices_as_inputs(pre_dispatch):
    model = library.SAGEConv(8, 4).requires_grad_(False)
    traced = make_fx(lambda x, edge_index: model(x, edge_index), pre_dispatch=pre_dispatch)(*make_graph())
    arguments = make_graph()
    torch.testing.assert_close(traced(*arguments), model(*arguments))


def compute_force_loss_gradients(model, parameters, x, edge_index):
    """Returns a second derivative: the gradient by `parameters` of a loss on the gradient by `x`."""
    energy = torch.func.functional_call(model, parameters, (x, edge_index)).sin().sum()
    [force] = torch.autograd.grad(energy, x, create_graph=True)
    return torch.autograd.grad(force.square().sum(), list(parameters.values()))


@pytest.mark.parametrize(("tracing_mode", "node_count"), [("real", 20), ("symbolic", 13)])
def test_make_fx_records_first_and_second_derivatives(tracing_mode, node_count):
    model = library.SAGEConv(8, 4)
    function, parameters = partial(compute_force_loss_gradients, model), dict(model.named_parameters())
    x, edge_index = make_graph()
    traced = make_fx(function, tracing_mode=tracing_mode)(parameters, x.requires_grad_(), edge_index)
    x, edge_index = make_graph(node_count, 3 * node_count)
    arguments = parameters, x.requires_grad_(), edge_index
    torch.testing.assert_close(traced(*arguments), function(*arguments))


def test_make_fx_of_a_function_transform_rejects_other_indices():
    model, (x, edge_index) = library.SAGEConv(8, 4), make_graph()
    function = torch.func.grad(lambda x, edge_index: model(x, edge_index).sin().sum())
    traced = make_fx(function)(x, edge_index)
    torch.testing.assert_close(traced(2 * x, edge_index), function(2 * x, edge_index))
    with pytest.raises(RuntimeError, match="`edge_index` differs from the value that `make_fx` traced"):
        traced(x, edge_index.flip(0))


def test_fake_tensor_mode_gives_shapes_of_outputs_and_gradients():
    with FakeTensorMode():
        model = library.SAGEConv(8, 4)
        y = model(*make_graph())
        y.sum().backward()
    assert (y.shape, model.lin_l.weight.grad.shape) == ((20, 4), (4, 8))


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE])
def test_selective_checkpointing_gives_the_eager_gradients(policy):
    model, arguments = library.SAGEConv(8, 4), make_graph()
    context_fn = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    outputs = checkpoint(model, *arguments, use_reentrant=False, context_fn=context_fn), model(*arguments)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), list(model.parameters())) for y in outputs))


def count_flops(model, *arguments):
    with FlopCounterMode(display=False) as counter:
        model(*arguments).sum().backward()
    return counter.get_total_flops()


def test_flop_counter_counts_the_same_products_as_in_pyg():
    model, arguments = library.SAGEConv(8, 8), make_graph()
    model(*arguments)
    assert count_flops(model, *arguments) == count_flops(pyg.SAGEConv(8, 8), *arguments) == 4 * 2 * 20 * 8 * 8


def test_a_mode_around_the_backward_pass_alone_is_an_error():
    model = mpcompile.load("std.conv").SAGEConv(4, 4)
    loss = model(torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]])).sum()
    with FlopCounterMode(display=False), pytest.raises(RuntimeError, match="forward pass inside the mode"):
        loss.backward()
