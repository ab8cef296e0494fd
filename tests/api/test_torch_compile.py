"""Tests of compiled models under `torch.compile(fullgraph=True)` and `torch.export`."""

import copy
import gc
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Batch, Data, HeteroData

import mpcompile
from mpcompile.api import operators
from tests.support.backends import Backend
from tests.support.signature_specs import BIPARTITE, POOLED, RECOMMEND, WEIGHTED

build = Backend("kernels").build
NETWORK_SPEC = """
  input x: node[4]
  param lin = Linear(4, 3)
  param norm = BatchNorm(3)
  aggregate a = sum(lin(x[src]))
  output y = dropout(tanh(norm(a)), 0.5)
"""
NODE_COUNTS = (7, 12, 31)


@pytest.fixture(autouse=True)
def _reset_dynamo():
    torch.compiler.reset()


def make_graph(n, width=4):
    return torch.randn(n, width), torch.randint(n, (2, 3 * n + 2))


def make_batch(count):
    return Batch.from_data_list([Data(*make_graph(5 + i, 1)) for i in range(count)])


def compile_with_counter(model, backend="aot_eager"):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(model, fullgraph=True, dynamic=True, backend=counter), counter


def run_training_step(model, x, index):
    torch.manual_seed(len(x))
    y = model(x.requires_grad_(), index)
    return y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()]), list(model.buffers())


class DoubleCallModule(torch.nn.Module):
    """A hand-written module that calls a compiled one twice."""

    def __init__(self, inner):
        super().__init__()
        self.first, self.inner = torch.nn.Linear(4, 4), inner

    def forward(self, x, index):
        h = self.first(x)
        return self.inner(h, index).relu() + 2 * self.inner(h.cos(), index)


@pytest.mark.parametrize(("kernels", "backend"), [("kernels", "inductor"), ("torch", "aot_eager")])
def test_training_on_changing_sizes_compiles_once(kernels, backend):
    # In float64, since Inductor rounds the hand-written part differently.
    eager = DoubleCallModule(Backend(kernels).build(NETWORK_SPEC)).double().train()
    model, counter = compile_with_counter(copy.deepcopy(eager), backend)
    with torch._inductor.config.patch(fallback_random=True):
        for n in NODE_COUNTS:
            x, index = make_graph(n)
            inputs = x.double(), index
            torch.testing.assert_close(run_training_step(model, *inputs), run_training_step(eager, *inputs))
    assert counter.frame_count == 1


@torch._functorch.config.patch(donated_buffer=False)
def test_the_backward_pass_does_not_repeat_the_forward_pass(monkeypatch):
    calls, execute = [], operators._execute_plan
    monkeypatch.setattr(operators, "_execute_plan", lambda *args: calls.append(0) or execute(*args))
    inner = build(NETWORK_SPEC).train()
    model, _ = compile_with_counter(inner)
    loss = model(*make_graph(7)).sin().sum()
    first = torch.autograd.grad(loss, inner.lin.weight, retain_graph=True)
    assert len(calls) == 1
    torch.testing.assert_close(torch.autograd.grad(loss, inner.lin.weight), first)
    assert len(calls) == 1
    del loss
    gc.collect()
    unused = model(*make_graph(7))
    assert len(operators._backward_graphs) == 1
    del unused
    gc.collect()
    assert not operators._backward_graphs


class CheckpointedModule(torch.nn.Module):
    """Inductor recomputes the layer's input, and reuses that buffer for the sum after the layer."""

    def __init__(self):
        super().__init__()
        self.encoder, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.conv = mpcompile.load("std.conv").GCNConv(4, 4)

    def forward(self, x, edge_index):
        h = checkpoint(lambda rows: self.encoder(rows).tanh(), x, use_reentrant=False)
        h = self.head(h + self.conv(h, edge_index))
        return h + checkpoint(self.conv, h, edge_index, use_reentrant=False)


def test_activation_checkpointing_gives_the_eager_gradients_in_one_graph():
    eager, counter = CheckpointedModule().double(), CompileCounterWithBackend("inductor")
    model, (x, edge_index) = torch.compile(copy.deepcopy(eager), backend=counter), make_graph(31)
    torch.testing.assert_close(
        run_training_step(model, x.double(), edge_index), run_training_step(eager, x.double(), edge_index)
    )
    assert counter.frame_count == 1


def make_hetero_arguments(n):
    data = HeteroData()
    data["user"].x, data["item"].x = torch.randn(n + 2, 1), torch.randn(n, 1)
    data["user", "buys", "item"].edge_index = torch.randint(n, (2, 2 * n))
    data["user", "queries", "item"].edge_index = torch.randint(n, (2, 3 * n))
    return (data,)


def make_graph_object_arguments(n):
    x, index = make_graph(n, 1)
    return x, mpcompile.Graph(index, n)


def make_batched_arguments(n):
    data = make_batch(n)
    return data.x, data.edge_index, data.batch


CALLS = {
    "default input": (WEIGHTED, lambda n: make_graph(n, 1)),
    "float64": (WEIGHTED, lambda n: (torch.randn(n, 1).double(), make_graph(n)[1].int())),
    "Graph": (WEIGHTED, make_graph_object_arguments),
    "Data": (WEIGHTED, lambda n: (Data(*make_graph(n, 1)),)),
    "Batch": (POOLED, lambda n: (make_batch(n),)),
    "HeteroData": (RECOMMEND, make_hetero_arguments),
    "one graph": (POOLED, lambda n: make_graph(n, 1)),
    "uncounted graphs": (POOLED, make_batched_arguments),
    "counted graphs": (POOLED, lambda n: (*make_batched_arguments(n), n + 1)),
    "pair": (BIPARTITE, lambda n: ((torch.randn(n + 2, 1), torch.randn(n, 1)), make_graph(n)[1])),
    "open width": ("input x: node[d]\naggregate a = max(x[src])\noutput a", make_graph),
    "no features": ("output d = degree(edges)", lambda n: (make_graph(n)[1], n)),
    "derived edges": (
        "input x: node[4]\nlet E = self_loops(edges)\nmessage m over E = x[src]\noutput m\noutput E",
        make_graph,
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_argument_form_compiles_once_and_matches_eager(name):
    body, arguments = CALLS[name]
    eager = build(body)
    model, counter = compile_with_counter(eager)
    for n in NODE_COUNTS:
        inputs = arguments(n)
        actual, expected = model(*inputs), eager(*inputs)
        torch.testing.assert_close(actual, expected)
        assert type(actual) is type(expected)
    assert counter.frame_count == 1


def test_separate_models_do_not_share_the_recompile_limit():
    for width in range(1, torch._dynamo.config.recompile_limit + 2):
        pool, x = mpcompile.load("std.aggr").SumAggregation(), torch.ones(3, width)
        actual = torch.compile(pool, fullgraph=True, backend="eager")(x, torch.tensor([0, 2, 2]), dim_size=4)
        assert actual[:, -1].tolist() == [1, 0, 2, 0]


def test_torch_func_grad_works_inside_compiled_function():
    model, (x, index) = build(WEIGHTED), make_graph(7, 1)
    gradient = torch.compile(torch.func.grad(lambda x: model(x, index).sum()), backend="aot_eager")(x)
    assert gradient[:, 0].tolist() == index[0].bincount(minlength=7).tolist()


def test_compile_without_fullgraph_matches_eager():
    eager, inputs = build(POOLED), make_batched_arguments(3)
    torch.testing.assert_close(torch.compile(eager, backend="aot_eager")(*inputs), eager(*inputs))


def test_indices_are_checked_at_every_call():
    model, _ = compile_with_counter(build(WEIGHTED))
    x, index = make_graph(7, 1)
    model(x, index)
    index[1, 3] = 7
    with pytest.raises(IndexError, match=r"edge_index\[1, 3\] is 7, but the 7 nodes"):
        model(x, index)
    with pytest.raises(Exception, match=r"`x` must have shape"):
        model(*make_graph(7, 2))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_accepts_any_size_and_trains(strict):
    eager = DoubleCallModule(build(NETWORK_SPEC)).train()
    shapes = ({0: Dim("nodes")}, {1: Dim("edges")})
    model = torch.export.export(copy.deepcopy(eager), make_graph(7), dynamic_shapes=shapes, strict=strict).module()
    for n in NODE_COUNTS:
        inputs = make_graph(n)
        torch.testing.assert_close(run_training_step(model, *inputs), run_training_step(eager, *inputs))
    with pytest.raises(IndexError, match=r"edge_index\[0, 0\] is -1"):
        model(inputs[0], torch.full((2, 5), -1))


def test_a_saved_program_runs_in_another_process(tmp_path):
    model, inputs = build(POOLED + "\noutput a"), make_batched_arguments(5)
    nodes = {0: Dim("nodes")}
    shapes = {"x": nodes, "edge_index": {1: Dim("edges")}, "batch": nodes}
    torch.export.save(
        torch.export.export(model, make_batched_arguments(3), dynamic_shapes=shapes), tmp_path / "model.pt2"
    )
    torch.save((inputs, tuple(model(*inputs))), tmp_path / "call.pt")
    script = """
import torch, mpcompile.api.operators
inputs, expected = torch.load("call.pt")
actual = torch.export.load("model.pt2").module()(*inputs)
torch.testing.assert_close((actual.y, actual.a), expected)"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
