"""Tests of neighbourhood sampling with `Graph.sample`."""

import pytest
import torch

import mpcompile
from mpcompile import Graph
from tests.support.backends import Backend, assert_values
from tests.support.paths import ROOT

build = Backend("kernels").build
NODE_COUNT = 300


@pytest.fixture
def index():
    """Returns a directed edge index with duplicates, self-loops, a high-degree node and isolated nodes."""
    index = torch.randint(NODE_COUNT - 10, (2, 500))
    index[1, :30] = 0
    return torch.cat([index, index[:, :20], torch.arange(0, 100, 3).expand(2, -1)], 1)


MODEL_FACTORIES = {
    "degrees of senders": lambda: mpcompile.load(ROOT / "specs" / "models" / "gcn.mp").GCN(4, 3),
    "attention": lambda: mpcompile.load("std.conv").GATConv(4, 3),
    "two sides": lambda: mpcompile.load("std.conv").SAGEConv(4, 3),
    "both directions": lambda: build("""
        input x: node[4]
        aggregate a over reverse(edges) = sum(x[src] / (1 + degree(edges)[src]))
        aggregate b over edges = max(a[src])
        output b"""),
    "order": lambda: mpcompile.loads(
        "model M {\ninput x: node[4]\naggregate a = last(x[src])\noutput a\n}", allow="order-dependent"
    ).M(),
}


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_unlimited_fanout_reproduces_full_graph_outputs(name, index):
    model, graph, x = MODEL_FACTORIES[name]().eval(), Graph(index, NODE_COUNT), torch.randn(NODE_COUNT, 4)
    expected = model(x, graph).detach()
    for seeds in ([0], [NODE_COUNT - 1], [17, 3, 17, 250], [], *torch.randperm(NODE_COUNT)[:40].split(4)):
        subgraph = graph.sample(seeds, model)
        assert subgraph.graph.num_nodes < NODE_COUNT
        assert_values(model(x[subgraph.n_id], subgraph.graph)[subgraph.seeds], expected[seeds], 1e-5)


def test_e_id_selects_matching_edge_inputs(index):
    model, graph = mpcompile.load("std.conv").GCNConv(4, 3), Graph(index, NODE_COUNT)
    x, w, subgraph = torch.randn(NODE_COUNT, 4), torch.rand(graph.num_edges), graph.sample([5, 2], model, fanout=[-1])
    assert subgraph.n_id[:2].tolist() == [5, 2]
    assert torch.equal(subgraph.n_id[subgraph.graph.edge_index], index[:, subgraph.e_id])
    assert_values(
        model(x[subgraph.n_id], subgraph.graph, w[subgraph.e_id])[:2], model(x, graph, w)[[5, 2]].detach(), 1e-5
    )


def test_each_hop_respects_its_fanout(index):
    graph, degree, seeds = (
        Graph(index, NODE_COUNT),
        index[1].bincount(minlength=NODE_COUNT),
        torch.tensor([0, 7, 9, NODE_COUNT - 1]),
    )
    subgraph = graph.sample(seeds, fanout=[3, 1], generator=torch.Generator().manual_seed(1))
    src, dst = index[:, subgraph.e_id]
    expected = torch.zeros(NODE_COUNT, dtype=torch.int64)
    first = src[torch.isin(dst, seeds)]
    expected[first], expected[seeds] = degree[first].clamp(max=1), degree[seeds].clamp(max=3)
    assert torch.equal(dst.bincount(minlength=NODE_COUNT), expected)
    repeated = graph.sample(seeds, fanout=[3, 1], generator=torch.Generator().manual_seed(1))
    assert torch.equal(repeated.e_id, subgraph.e_id)


def test_edge_subsets_are_sampled_uniformly():
    star_count = 20_000
    graph = Graph(torch.arange(star_count).repeat_interleave(5).expand(2, -1), star_count)
    sampled = graph.sample(torch.arange(star_count), fanout=[3]).e_id.view(star_count, 3) % 5
    _, counts = sampled.unique(dim=0, return_counts=True)
    assert len(counts) == 10
    assert (counts - star_count / 10).abs().max() < 200


def test_unbounded_receptive_field_raises_descriptive_error(index):
    graph = Graph(index, NODE_COUNT)
    normed = build("input x: node[4]\nparam norm = BatchNorm(4)\naggregate a = sum(x[src])\noutput y = norm(a)")
    with pytest.raises(ValueError, match="BatchNorm"):
        graph.sample([1], normed.train())
    assert graph.sample([0], normed, fanout=[2]).graph.num_edges == 2
    assert graph.sample([0], normed.eval()).graph.num_edges == (index[1] == 0).sum()
    with pytest.raises(ValueError, match="a readout ranges over the whole graph"):
        graph.sample([1], build("input x: node[4]\nreadout g = mean(x)\noutput y = x - g"))
    with pytest.raises(ValueError, match="a readout"):
        graph.sample(
            [1], build("input x: node\ninput g: graph = none\nif g == none { readout g = max(x) }\noutput y = x - g")
        )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: g.sample([1]), TypeError, "needs `fanout"),
        (lambda g: g.sample([1], torch.nn.ReLU()), TypeError, "not ReLU"),
        (lambda g: g.sample([1], fanout=5), TypeError, "a number for each hop"),
        (lambda g: g.sample([1], fanout=[-2]), ValueError, "must not be negative"),
        (lambda g: g.sample([1, NODE_COUNT], fanout=[2]), IndexError, r"seeds\[1\] is 300"),
        (lambda g: g.sample([[1]], fanout=[2]), ValueError, "list of node numbers"),
        (lambda g: g.sample([True], fanout=[2]), TypeError, "must hold integers"),
        (lambda g: Graph(g.edge_index, (NODE_COUNT, NODE_COUNT + 1)).sample([1], fanout=[2]), ValueError, "bipartite"),
    ],
)
def test_invalid_sample_arguments_raise_descriptive_errors(call, error, message, index):
    with pytest.raises(error, match=message):
        call(Graph(index, NODE_COUNT))
