"""Tests what docs/pyg.md states of `std.conv`: the PyG bugs that it avoids, what it rejects, and how it is called."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.testing import assert_close

import mpcompile
from tests.support.backends import OnnxModel, assert_values, build_standalone_module, make_edge_index, make_floats
from tests.support.conv_cases import build_mlp
from tests.support.conv_inputs import generate_edge_index

conv = mpcompile.load("std.conv", backend="torch")
BIDIRECTIONAL, ONE_AND_THREE = [(0, 1), (1, 0)], make_floats([1], [3])


def set_unit_weights(layer):
    """Sets the weights of `layer` to 1 and its biases to 0, and returns `layer`."""
    layer.load_state_dict({key: torch.full_like(x, "bias" not in key) for key, x in layer.state_dict().items()})
    return layer


def build_reference_and_layer(name, *args, **kwargs):
    """Returns PyG's layer `name` and the compiled layer of that name, with equal weights."""
    reference, compiled = getattr(pyg, name)(*args, **kwargs), conv[name](*args, **kwargs)
    compiled.load_state_dict(reference.state_dict())
    return reference, compiled


@pytest.mark.parametrize("loops", [(2, 5), (5, 2)])
def test_duplicate_self_loop_weights_are_summed(loops):
    actual = set_unit_weights(conv.GCNConv(1, 1))(
        ONE_AND_THREE, make_edge_index(*BIDIRECTIONAL, (0, 0), (0, 0)), make_floats(1, 1, *loops)
    )
    assert_values(actual, [[1.625], [1.75]])


def test_improved_applies_without_edge_weights():
    assert_values(
        set_unit_weights(conv.GCNConv(1, 1, improved=True))(ONE_AND_THREE, make_edge_index(*BIDIRECTIONAL)),
        [[5 / 3], [7 / 3]],
    )


def test_cached_never_serves_a_stale_graph():
    layer = set_unit_weights(conv.GCNConv(1, 1, cached=True))
    assert_values(layer(ONE_AND_THREE, make_edge_index(*BIDIRECTIONAL)), [[2], [2]])
    assert_values(layer(ONE_AND_THREE, make_edge_index((0, 1))), [[1], [2.2071]])


def test_a_loop_counts_once():
    assert_values(
        conv.SimpleConv(combine_root="self_loop")(ONE_AND_THREE, make_edge_index(*BIDIRECTIONAL, (0, 0))), [[4], [4]]
    )


def test_appnp_resamples_dropout_at_each_step():
    """With only self-loops, a node is nonzero after three steps with probability 1/8, and then has the value 8.

    Compounded dropout masks would give 64.
    """
    actual = conv.APPNP(3, 0.0, dropout=0.5)(torch.ones(4000, 1), make_edge_index())
    assert actual.unique().tolist() == [0, 8]
    assert float(actual.mean()) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    "build", [lambda: conv.ChebConv(4, 4, 3, None), lambda: conv.GPSConv(4, None, norm=None, attn_type="performer")]
)
def test_outputs_are_independent_of_the_batch(build):
    layer, x, path = build(), torch.randn(9, 4), [(0, 1), (1, 2)]
    batched = layer(x, make_edge_index(*path, *((3, i) for i in range(4, 9))), batch=torch.tensor([0] * 3 + [1] * 6))
    assert_close(batched[:3], layer(x[:3], make_edge_index(*path)))


def test_a_small_standard_deviation_is_not_zeroed():
    layer = set_unit_weights(conv.EGConv(1, 1, ["std"], num_heads=1, num_bases=1, add_self_loops=False))
    assert_values(layer(make_floats([0], [0.006], [1]), make_edge_index((0, 2), (1, 2))), [[0], [0], [0.003]], 1e-7)


def test_a_trailing_isolated_node_gets_its_loop():
    layer = set_unit_weights(conv.EGConv(1, 1, ["sum"], num_heads=1, num_bases=1))
    assert_values(layer(make_floats([1], [3], [2]), make_edge_index(*BIDIRECTIONAL)), [[4], [12], [4]])


def test_cluster_gcn_scales_a_self_loop_by_its_node_degree():
    layer = set_unit_weights(conv.ClusterGCNConv(1, 1, diag_lambda=1.0, add_self_loops=False))
    assert_values(layer(ONE_AND_THREE, make_edge_index(*BIDIRECTIONAL, (1, 1))), [[4], [6.5]])


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
def test_returned_attention_weights_match_pyg(name):
    reference, x, graph = getattr(pyg, name)(4, 3, heads=2), torch.randn(9, 4), generate_edge_index(9, 9, True)
    compiled = conv[name](4, 3, heads=2, return_attention_weights=True)
    compiled.load_state_dict(reference.state_dict())
    out, attention = reference(x, graph, return_attention_weights=True)
    assert_close(tuple(compiled(x, graph)), (out, *attention))


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
def test_attention_is_dropped_in_training(name):
    layer, x, graph = conv[name](4, 3, dropout=0.5), torch.randn(9, 4), generate_edge_index(9, 9, True)
    assert not torch.allclose(layer(x, graph), layer(x, graph))


def test_shared_weights_load_into_pyg():
    reference, compiled = build_reference_and_layer("GATv2Conv", 4, 3, share_weights=True)
    compiled.reset_parameters()
    reference.load_state_dict(copy.deepcopy(compiled).state_dict())
    x, graph = torch.randn(9, 4), generate_edge_index(9, 9, True)
    assert_close(compiled(x, graph), reference(x, graph))
    assert_close(build_standalone_module(compiled)(x, graph), reference(x, graph))


def test_scalar_and_one_dimensional_inputs_are_accepted():
    x, graph = torch.randn(9, 4), generate_edge_index(9, 9, True)
    reference, compiled = build_reference_and_layer("ChebConv", 4, 3, 3)
    assert_close(compiled(x, graph, lambda_max=1.5), reference(x, graph, lambda_max=1.5))
    reference, compiled = build_reference_and_layer("GATConv", 4, 3, edge_dim=1)
    lengths = torch.rand(graph.shape[1])
    assert_close(compiled(x, graph, lengths), reference(x, graph, lengths))


@pytest.mark.parametrize("name", ["GCNConv", "GraphConv"])
def test_exported_models_take_the_same_arguments(name):
    (reference, compiled), x, graph = (
        build_reference_and_layer(name, 4, 3),
        torch.randn(9, 4),
        generate_edge_index(9, 9, False),
    )
    for weights in ([], [torch.rand(graph.shape[1])]):
        assert_close(build_standalone_module(compiled)(x, graph, *weights), reference(x, graph, *weights))
    assert [x.name for x in OnnxModel(compiled).session.get_inputs()] == ["x", "edge_index"]


def test_a_network_becomes_a_submodule_or_initializes_its_copies():
    network = build_mlp(4, 4, 4)
    assert conv.GINConv(network).nn is network
    film = conv.FiLMConv(4, 2, num_relations=2, nn=network)
    assert film.films[0][0].weight is not film.films[1][0].weight
    assert_close(film.film_skip.state_dict(), network.state_dict())


def test_a_spec_calls_the_library():
    spec = mpcompile.loads(
        """
        from std.conv import GINEConv, GPSConv, SAGEConv
        from std.nn import Sequential
        model M {
          nodes item
          input x: node[4]
          input e: edge[3]
          input y: item[6]
          input buys: node -> item
          param gps = GPSConv(4, GINEConv(Sequential([Linear(4, 4), relu, Linear(4, 4)]), edge_dim = 3))
          param sage = SAGEConv((-1, -1), 5)
          output out = sage((gps(x, e), y), edges = buys)
        }""",
        backend="torch",
    )
    reference = nn.ModuleDict(
        {"gps": pyg.GPSConv(4, pyg.GINEConv(build_mlp(4, 4, 4), edge_dim=3)), "sage": pyg.SAGEConv((4, 6), 5)}
    )
    compiled, graph, buys = spec.M(), generate_edge_index(9, 9, True), generate_edge_index(9, 6, True)
    compiled.load_state_dict(reference.state_dict())
    x, e, y = torch.randn(9, 4), torch.randn(graph.shape[1], 3), torch.randn(6, 6)
    assert_close(compiled(x, graph, e, y, buys), reference.sage((reference.gps(x, graph, edge_attr=e), y), buys))


X, GRAPH = torch.ones(3, 4), make_edge_index((0, 1))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: conv.GCNConv(4, 4, flow="target_to_source"), "`flow`"),
        (lambda: conv.GCNConv(4, 4, add_self_loops=True, normalize=False), "`normalize`"),
        (lambda: conv.GATConv((4, 6), 4), "add_self_loops = false"),
        (lambda: conv.GATConv(4, 4)((X, X[:2]), GRAPH), "self-loops"),
        (lambda: conv.GATConv(4, 4)(X, GRAPH, edge_attr=X[:1]), "`edge_attr`"),
        (lambda: conv.GATConv(4, 4)(X, GRAPH, return_attention_weights=True), "`return_attention_weights`"),
        (lambda: conv.GPSConv(4, None, attn_kwargs={"add_zero_attn": True}), "`add_zero_attn`"),
        (lambda: conv.GINConv(nn.Sequential(nn.Linear(4, 4), nn.Mish())), "`Mish`"),
        (lambda: conv.RGCNConv(4, 4, 2)(None, GRAPH, torch.tensor([0])), "needs `x`"),
        (lambda: conv.RGCNConv(4, 4, 2)(X, GRAPH, torch.tensor([2])), "2"),
        (lambda: conv.HANConv(4, 4, (["a"], [("a", "to", "a")]))({"b": X}, {}), "'b'"),
    ],
)
def test_unsupported_arguments_are_rejected_by_name(attempt, message):
    with pytest.raises((mpcompile.SpecError, TypeError, ValueError, IndexError), match=message):
        attempt()


@pytest.mark.parametrize(
    ("name", "args", "options"), [("WLConvContinuous", (), {}), ("GENConv", (4, 6), {"bias": True})]
)
def test_receivers_without_features(name, args, options):
    reference, compiled = (getattr(library, name)(*args, **options).eval() for library in (pyg, conv))
    compiled.load_state_dict(reference.state_dict())
    x, index = (torch.randn(3, 4), None), make_edge_index((0, 1), (2, 1), (1, 0))
    assert_close(compiled(x, index, size=(3, 2)), reference(x, index, size=(3, 2)))


def test_pna_takes_the_histogram_of_a_graph_with_a_hub():
    histogram = torch.zeros(50_001, dtype=torch.int64)
    histogram[[1, 50_000]] = torch.tensor([3, 1])
    layer = mpcompile.load("std.conv").PNAConv(4, 4, ["mean"], ["amplification"], histogram)
    expected = torch.tensor([2.0, 2, 2, 50_001]).log().mean()
    torch.testing.assert_close(layer.state_dict()["aggr_module.avg_deg_log"], expected[None])
