"""Tests every back end against values computed by hand on a graph of five nodes."""

import math

import pytest
import torch

from tests.support.backends import assert_values, make_edge_index, make_floats
from tests.support.paths import ROOT


def make_undirected_edges(*pairs):
    return make_edge_index(*pairs, *(pair[::-1] for pair in pairs))


X = make_floats([1], [2], [4], [3], [0])
EDGES = make_undirected_edges((1, 0), (2, 0), (3, 0), (1, 2), (3, 4))
GCN = """
  message m over self_loops(edges) = h[src] / sqrt(degree(self_loops(edges))[src] * degree(self_loops(edges))[dst])
  aggregate h = sum(m)
"""
TWO_GCN_LAYERS = f"input h: node[1]\n{GCN}\nlet once = h\n{GCN}\noutput twice = h\noutput once"


def test_node_state_plus_neighbour_sum(backend):
    model = backend.build("input x: node[1]\naggregate a = sum(x[src])\noutput y = x + a")
    assert_values(model(X, EDGES)[:, 0], [10, 7, 7, 4, 3])


ONE, ZERO = [[1.0]], [0.0]
LIBRARY_LAYERS = {
    "gin": (
        lambda spec, prelude: spec.GINLayer(prelude.MLP([1, 1])),
        {"eps": ZERO, "nn.lins.0.weight": ONE, "nn.lins.0.bias": ZERO},
        [10, 7, 7, 4, 3],
    ),
    "gcn": (
        lambda spec, prelude: spec.GCNLayer(1, 1),
        {"lin.weight": ONE, "bias": ZERO},
        [2.8481, 2.2887, 2.2887, 1.2887, 1.2247],
    ),
    "graphsage": (
        lambda spec, prelude: spec.SAGELayer(1, 1),
        {"lin_l.weight": ONE, "lin_l.bias": ZERO, "lin_r.weight": ONE},
        [4, 4.5, 5.5, 3.5, 3],
    ),
}


@pytest.mark.parametrize("name", LIBRARY_LAYERS)
def test_library_layers_with_unit_weights(backend, name):
    build, weights, expected = LIBRARY_LAYERS[name]
    layer = build(backend.load(ROOT / "specs" / "models" / f"{name}.mp"), backend.load(ROOT / "specs/std/prelude.mp"))
    layer.load_state_dict({key: torch.tensor(x) for key, x in weights.items()})
    assert_values(backend.wrap(layer)(X, EDGES)[:, 0], expected)


def test_attention_by_the_senders_feature(backend):
    model = backend.build("""
      input x: node[1]
      message weight = softmax(x[src])
      aggregate a = sum(weight * x[src])
      output a
      output weight""")
    a, weight = model(X, EDGES)
    assert_values(a[:, 0], [3.5752, 3.8577, 1.7311, 0.7311, 3])
    assert_values(weight[:3, 0], [0.090, 0.665, 0.245], 5e-4)


def test_two_layers_have_a_two_hop_receptive_field(backend):
    model, perturbed = backend.build(TWO_GCN_LAYERS), X.clone()
    perturbed[4] = 5
    changes = [(after - before)[0, 0] for after, before in zip(model(perturbed, EDGES), model(X, EDGES), strict=True)]
    assert_values(torch.stack(changes), [5 / math.sqrt(72), 0])


def test_the_derivative_across_two_hops(torch_backend):
    x = X.clone().requires_grad_()
    outputs = torch_backend.build(TWO_GCN_LAYERS)(x, EDGES)
    derivatives = [torch.autograd.grad(y[0, 0], x, retain_graph=True)[0][4, 0] for y in outputs]
    assert_values(torch.stack(derivatives), [1 / math.sqrt(72), 0], 1e-6)


SAMPLED = "input x: node[1]\naggregate a over sample(edges, 1) = mean(x[src])\noutput a"


def test_sampling_one_neighbour_is_uniform(torch_backend):
    copies = 6000
    edge_index = torch.cat([EDGES + 5 * i for i in range(copies)], 1)
    sampled = torch_backend.build(SAMPLED, training=True)(X.repeat(copies, 1), edge_index)[::5, 0]
    values, counts = sampled.unique(return_counts=True)
    assert values.tolist() == [2, 3, 4]
    assert_values(counts / copies, [1 / 3] * 3, 0.025)
    assert_values(torch.stack([sampled.mean(), sampled.var()]), [3, 2 / 3], 0.04)


def test_evaluation_samples_every_neighbour(backend):
    assert_values(backend.build(SAMPLED)(X, EDGES)[0], [3])


def test_sum_readout_scales_with_node_count_and_mean_does_not(backend):
    model = backend.build("input x: node[1]\nreadout y = concat([sum(x), mean(x)])\noutput y")
    assert_values(model(X), [[10, 2]])
    assert_values(model(X.repeat(2, 1)), [[20, 2]])


def test_attention_over_all_pairs(backend):
    model = backend.build("""
      input x: node[1]
      message plain over pairs = softmax(dot(x[src], x[dst]))
      message biased over pairs = softmax(dot(x[src], x[dst]) - log(2) * distance(edges, 4))
      output plain
      output biased
      output links = pairs""")
    plain, biased, links = model(torch.ones(5, 1), EDGES)
    assert_values(plain, [1 / 5] * 25)
    into_v = links[1] == 0
    assert_values(biased[into_v][links[0, into_v].argsort()], [4 / 11, 2 / 11, 2 / 11, 2 / 11, 1 / 11])


def test_only_the_sum_distinguishes_a_multiset_from_its_double(backend):
    model = backend.build("""
      input m: node[1]
      aggregate y = concat([sum(m[src]), mean(m[src]), max(m[src]), sum(softmax(m[src]) * m[src])])
      output y""")
    y = model(make_floats([1], [3]), make_edge_index((0, 0), (1, 0), (0, 1), (0, 1), (1, 1), (1, 1)))
    attended = 1 + 2 / (1 + math.exp(-2))
    assert_values(y, [[4, 2, 3, attended], [8, 2, 3, attended]])


def test_global_attention_has_500_times_the_messages(backend):
    """Pairs are counted on 500 nodes. Their number is quadratic, and too large for a test at 10,000 nodes."""
    local = backend.build("input x: node\nmessage m = x[src]\nreadout messages = count(m)\noutput messages")
    all_pairs = backend.build(
        "input x: node\nmessage m over pairs = x[src]\nreadout messages = count(m)\noutput messages"
    )
    assert local(torch.ones(10_000), torch.randint(10_000, (2, 200_000))).tolist() == [200_000]
    assert all_pairs(torch.ones(500)).tolist() == [500**2]


def test_structural_encodings_distinguish_a_hexagon_from_two_triangles(backend):
    model = backend.build("""
      input x: node[3]
      update h = x
      for i in range(3) {
        param mlp = MLP([6, 8, 3], act = tanh)
        aggregate a = sum(h[src])
        update h = mlp(concat([h, a]))
      }
      message hops over pairs = float(distance(edges, 5))
      readout passed = sum(h)
      readout far = sum(hops)
      readout walks = sum(random_walk(edges, 3))
      output passed
      output far
      output walks""")
    hexagon = model(torch.ones(6, 3), make_undirected_edges(*((i, (i + 1) % 6) for i in range(6))))
    triangles = model(torch.ones(6, 3), make_undirected_edges((0, 1), (1, 2), (2, 0), (3, 4), (4, 5), (5, 3)))
    assert_values(hexagon[0], triangles[0].detach(), 1e-6)
    assert (hexagon[1].item(), triangles[1].item()) == (54, 120)
    assert_values(torch.cat([hexagon[2], triangles[2]]), [[0, 3, 0], [0, 3, 1.5]])
