"""Tests that require a GPU. `make test-gpu` also runs the other tests on one."""

import copy

import pytest
import torch

import mpcompile
from tests.support.cuda_settings import allow_tf32

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LAYERS = {
    "GCN": lambda conv, mlp: conv.GCNConv(32, 32),
    "GATv2": lambda conv, mlp: conv.GATv2Conv(32, 8, 4),
    "EdgeConv": lambda conv, mlp: conv.EdgeConv(mlp([64, 48, 32])),
}
NUM_NODES = 30_000
SUM_SPEC = "model M(d) {\n input h: node[d]\n aggregate a = sum(dropout(h[src], 0.5))\n output a\n}"
LOOKUP_SPEC = """model M(d) {
  input h: node[d]
  input kind: edge int
  param table: [5, d] = glorot
  aggregate a = sum(h[src] * table[kind])
  output a
}"""


@pytest.fixture(params=LAYERS)
def model(request):
    return LAYERS[request.param](mpcompile.load("std.conv"), mpcompile.load("std.prelude").MLP).cuda()


@pytest.fixture
def x():
    return torch.randn(NUM_NODES, 32, device="cuda", requires_grad=True)


@pytest.fixture
def graph():
    """Returns a GPU graph whose degrees range from 0 to tens of thousands."""
    return mpcompile.Graph((torch.rand(2, 300_000) ** 4 * (NUM_NODES - 1)).long().cuda(), NUM_NODES)


def run_training_step(model, x, graph):
    """Returns the output of `model`, and the gradients of `sum(sin(output))` for `x` and the parameters."""
    y = model(x, graph)
    return y.detach(), *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


class PartialLayer(torch.nn.Module):
    """Calls `layer` with `argument` bound as its third argument, after the features and the graph."""

    def __init__(self, layer, argument):
        super().__init__()
        self.layer, self.argument = layer, argument

    def forward(self, x, graph):
        return self.layer(x, graph, self.argument)


def assert_identical(actual, expected):
    assert all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))


def test_training_agrees_with_the_cpu(model, x, graph):
    model, x = model.double(), x.double()
    expected = run_training_step(copy.deepcopy(model).cpu(), x.cpu(), graph.to("cpu"))
    torch.testing.assert_close(run_training_step(model, x, graph), expected, check_device=False)


def test_training_repeats_bit_for_bit(model, x, graph):
    assert_identical(run_training_step(model, x, graph), run_training_step(model, x, graph.to("cuda")))


@pytest.mark.parametrize("allowed", [False, True])
def test_the_gradient_of_a_max_reaches_every_argmax(x, graph, allowed):
    """Each maximum passes a gradient of 1 to the last bias, provided that its recomputed operand is bitwise equal."""
    model = LAYERS["EdgeConv"](mpcompile.load("std.conv"), mpcompile.load("std.prelude").MLP).cuda()
    with allow_tf32(allowed):
        model(x, graph).sum().backward()
    [bias] = [p for p in model.parameters() if p.shape == (32,)]
    receivers = len(graph.edge_index[1].unique())
    torch.testing.assert_close(bias.grad, torch.full_like(bias, receivers), atol=0.25, rtol=0)


def test_a_prepared_graph_causes_no_host_synchronization(model, x, graph):
    expected = run_training_step(model, x, graph)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run_training_step(model, x, graph)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(actual, expected)


def capture_cuda_graph(run):
    """Calls `run` once as a warm-up, captures a second call, and returns the CUDA graph and that call's results."""
    stream, cuda_graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(cuda_graph, stream=stream):
        results = run()
    return cuda_graph, results


def test_a_cuda_graph_captures_a_training_step(model, x, graph):
    cuda_graph, results = capture_cuda_graph(lambda: run_training_step(model, x, graph))
    x.detach().normal_()
    cuda_graph.replay()
    torch.testing.assert_close(results, run_training_step(model, x, graph))


def test_a_captured_lookup_gives_nan_for_a_bad_key(x, graph):
    model, edge_types = mpcompile.loads(LOOKUP_SPEC).M(32).cuda(), torch.randint(5, (graph.num_edges,), device="cuda")

    def run():
        y = model(x.detach().double(), graph, edge_types)
        return y.detach(), *torch.autograd.grad(y.sum(), model.parameters())

    model.double()
    cuda_graph, results = capture_cuda_graph(run)
    edge_types.random_(3)
    cuda_graph.replay()
    torch.testing.assert_close(results, run())
    edge_types[7] = 5
    cuda_graph.replay()
    assert results[0].isnan().all()
    with pytest.raises(IndexError):
        run()


def test_unaligned_weights_and_features_give_identical_results(model, x, graph):
    expected = run_training_step(model, x, graph)
    for p in model.parameters():
        p.data = p.new_empty(p.numel() + 1)[1:].view_as(p).copy_(p.data)
    assert_identical(run_training_step(model, x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x), graph), expected)


def test_products_on_tensor_cores_have_full_precision(model, x, graph):
    expected = copy.deepcopy(model).double()(x.double(), graph)
    assert (model(x, graph) - expected).norm() < 2e-6 * expected.norm()


@pytest.mark.parametrize(("nodes", "edges"), [(1, 0), (20, 40), (2000, 5000), (3000, 40_000), (10, 60_000)])
def test_small_graphs_agree_with_the_cpu(model, nodes, edges):
    index, x = (
        (torch.rand(2, edges) ** 2 * nodes).long(),
        torch.randn(nodes, 32, dtype=torch.float64, requires_grad=True),
    )
    expected = run_training_step(copy.deepcopy(model).cpu().double(), x, index)
    torch.testing.assert_close(run_training_step(model.double(), x.cuda(), index.cuda()), expected, check_device=False)


def test_autocast_is_as_accurate_as_bfloat16_products(model, x, graph):
    expected = model(x, graph)
    with torch.autocast("cuda", torch.bfloat16):
        actual, *gradients = run_training_step(model, x, graph)
    assert actual.dtype is torch.float32 and 0 < (actual - expected).norm() < 1e-2 * expected.norm()
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("width", [100, 300])
def test_wide_and_typed_products_agree_with_the_cpu(graph, width):
    model = mpcompile.load("std.conv").RGCNConv(width, width, 5)
    x, edge_types = torch.randn(NUM_NODES, width, requires_grad=True), torch.randint(4, (graph.num_edges,))
    expected = run_training_step(PartialLayer(copy.deepcopy(model).double(), edge_types), x.double(), graph.to("cpu"))
    for actual, reference in zip(
        run_training_step(PartialLayer(model.cuda(), edge_types.cuda()), x.cuda(), graph), expected, strict=True
    ):
        assert (actual.cpu() - reference).norm() < 1e-5 * reference.norm()


def test_batch_norm_updates_its_statistics(x):
    model, expected = mpcompile.load("std.prelude").BatchNorm(32).cuda(), torch.nn.BatchNorm1d(32).cuda()
    for module in (model, expected):
        (module(x).sin().sum() + module(x * 2).sin().sum()).backward()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    torch.testing.assert_close(model.weight.grad, expected.weight.grad, rtol=1e-4, atol=1e-2)


def test_the_lowest_int_can_be_a_maximum():
    model = mpcompile.loads("model M {\n input k: node int\n aggregate a = max(k[src])\n output a\n}").M()
    keys, index = torch.tensor([-(2**63), 2**63 - 1]).cuda(), torch.tensor([[0, 0, 1], [0, 1, 1]]).cuda()
    assert torch.equal(model(keys, index), keys)


def test_each_replay_drops_other_elements(x, graph):
    model = mpcompile.loads(SUM_SPEC).M(32).cuda()
    cuda_graph, y = capture_cuda_graph(lambda: model(x.detach(), graph))
    cuda_graph.replay()
    first = y.clone()
    cuda_graph.replay()
    assert not torch.equal(first, y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(dtype):
    model, edges = mpcompile.loads(SUM_SPEC).M(4).eval(), torch.zeros(2, 8192, dtype=torch.int64, device="cuda")
    assert model(torch.ones(1, 4, dtype=dtype, device="cuda"), edges).tolist() == [[8192] * 4]


def test_a_bad_index_leaves_the_device_usable(model, x, graph):
    with pytest.raises(IndexError):
        model(x, torch.tensor([[0], [NUM_NODES]], device="cuda"))
    assert model(x, graph).isfinite().all()


def test_offsets_beyond_int32_do_not_overflow():
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GB of free memory")
    x = torch.zeros(2**21 + 2, 1024, device="cuda")
    x[-1] = 3
    y = mpcompile.loads(SUM_SPEC).M(1024).eval()(x, torch.tensor([[len(x) - 1], [len(x) - 2]], device="cuda"))
    assert y[-2].eq(3).all() and not y[:2].any()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_non_current_device_gives_the_same_results(model, x, graph):
    expected = run_training_step(model, x, graph)
    actual = run_training_step(copy.deepcopy(model).to("cuda:1"), x.to("cuda:1"), graph.to("cuda:1"))
    torch.testing.assert_close(actual, expected, check_device=False)
