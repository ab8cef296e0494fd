"""Tests of the argument forms that pass a graph to a model, and of the errors for invalid arguments."""

import inspect
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData

import mpcompile
from mpcompile import Graph
from mpcompile.runtime import structure_cache
from mpcompile.runtime.binding import Binder
from tests.support.backends import Backend, assert_values, make_edge_index, make_floats
from tests.support.signature_specs import BIPARTITE, POOLED, RECOMMEND, WEIGHTED

X, EDGES, W = make_floats([1], [2], [4]), make_edge_index((0, 1), (2, 1), (1, 0)), make_floats(1, 10, 100)
build = Backend("kernels").build


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (WEIGHTED, "(x, edge_index, w=None)"),
        (POOLED, "(x, edge_index, batch=None, num_graphs=None)"),
        (RECOMMEND, "(xu, xi, buys, queries)"),
        (BIPARTITE, "(x, edge_index, w=None, size=None, x_dst=None)"),
        ("output d = degree(edges)", "(edge_index, num_nodes=None)"),
        ("input lambda: node\noutput y = lambda", "(lambda_)"),
    ],
)
def test_signature_lists_only_used_arguments(body, expected):
    assert str(inspect.signature(build(body).forward)) == expected


def test_all_argument_forms_give_equal_outputs():
    model = build(WEIGHTED)
    results = [
        model(X, EDGES, W),
        model(w=W, edge_index=EDGES, x=X),
        model(X, Graph(EDGES, 3), W),
        model(X.numpy()[::-1].copy()[::-1], EDGES.numpy().astype(">i4"), W.tolist()),
        model(X.long(), EDGES.to(torch.uint8), W),
        model({"x": X, "edge_index": EDGES, "w": W}),
        model(Data(X, EDGES, w=W)),
        model(Data(X, EDGES, strength=W), w="strength"),
        model(Data(X, EDGES), w=W),
    ]
    assert_values(torch.cat(results, 1), make_floats([200], [41], [0]).expand(-1, len(results)))
    assert_values(model(X, EDGES), [[2], [5], [0]])


def test_a_batch_keeps_its_trailing_empty_graph():
    model, batch = (
        build(POOLED),
        Batch.from_data_list([Data(X, EDGES), Data(2 * X, EDGES), Data(X[:0], make_edge_index())]),
    )
    graph = Graph(batch.edge_index, 6, batch.batch, 3)
    for y in (model(batch), model(batch.x, graph), model(batch.x, pickle.loads(pickle.dumps(graph.to("cpu"))))):
        assert_values(y, [[7], [14], [0]])


def test_featureless_graph_requires_num_nodes():
    model = build("output d = degree(edges)")
    for d in (model(EDGES, 4), model(Graph(EDGES, 4)), model(Data(edge_index=EDGES, num_nodes=4))):
        assert d.tolist() == [1, 2, 0, 0]
    with pytest.raises(TypeError, match="needs `num_nodes`"):
        model(EDGES)


def test_bipartite_layer_accepts_pairs_and_x_dst():
    model, x_dst = build(BIPARTITE), make_floats([1000], [2000])
    for y in (
        model((X, x_dst), EDGES, W),
        model((X, x_dst), Graph(EDGES, (3, 2)), W, size=(3, 2)),
        model(X, EDGES, W, x_dst=x_dst),
    ):
        assert_values(y, [[1200], [2041]])
    assert_values(model(X, EDGES, W), [[201], [43], [4]])
    with pytest.raises(IndexError, match=r"edge_index\[1, 0\] is 1, but the 1 receivers"):
        model((X, x_dst[:1]), EDGES)
    with pytest.raises(TypeError, match="needs `x_dst`"):
        model((X, None), EDGES, size=(3, 2))


def test_size_gives_the_receivers_that_have_no_features():
    model = build("nodes a, b\ninput x: a[1]\ninput edges: a -> b\naggregate y = sum(x[src])\noutput y")
    assert_values(model((X, None), EDGES, size=(3, 2)), [[2], [5]])
    assert_values(model((X, torch.ones(2, 7)), EDGES), [[2], [5]])
    assert_values(model(X, EDGES), [[2], [5], [0]])


def test_named_sets_bind_from_tensors_data_and_hetero_data():
    model, items, queries = build(RECOMMEND), make_floats([10], [20]), make_edge_index((2, 0), (0, 1))
    data = HeteroData()
    data["user"].x, data["item"].x = X, items
    data["user", "buys", "item"].edge_index, data["user", "buys", "item"].edge_label_index = EDGES, queries
    flat = Data(xu=X, xi=items, buys_index=EDGES, queries_index=queries)
    for score in (model(X, items, EDGES, Graph(queries, (3, 2))), model(data, queries="edge_label_index"), model(flat)):
        assert_values(score, [48, 22.5])
    assert_values(model(Batch.from_data_list([data, data]), queries="edge_label_index"), [48, 22.5] * 2)
    with pytest.raises(ValueError, match=r"`queries` reads `queries_index`.*edge_label_index"):
        model(data)


def test_input_with_default_none_is_optional():
    model = build("input x: node[1]\ninput y: node[1] = none\noutput z = x if y == none else x * y")
    assert_values(torch.cat([model(X), model(X, X)], 1), [[1, 1], [2, 4], [4, 16]])


def test_open_width_is_resolved_per_call():
    model = build("input x: node[d]\naggregate a = sum(x[src]) / d\noutput a")
    for width in (1, 5, 8):
        assert_values(model(X.expand(-1, width), EDGES), make_floats([2], [5], [0]).expand(-1, width) / width)
    with pytest.raises(ValueError, match=r"needs a parameter `w` of shape \[3\]"):
        build("input x: node[d]\nparam w: [d] = 1\noutput y = w * x")(torch.ones(2, 3))


def test_several_outputs_are_a_named_tuple():
    out = build("input x: node[1]\noutput class = x\noutput loops = self_loops(edges)")(X, EDGES)
    assert out._fields == ("class_", "loops")
    assert pickle.loads(pickle.dumps(out)).loops.shape == (2, 6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m(X), TypeError, "needs `edge_index`"),
        (lambda m: m(X, EDGES, bacth=0), TypeError, "no argument `bacth`; did you mean `batch`"),
        (lambda m: m(X, EDGES, x=X), TypeError, "got `x` twice"),
        (lambda m: m(X, EDGES, None, None, 1), TypeError, "at most 4 arguments"),
        (lambda m: m("x", EDGES), TypeError, "`x` must be a tensor, not str"),
        (lambda m: m(X.expand(-1, 2), EDGES), ValueError, r"`x` must have shape \[3, 1\].*not \[3, 2\]"),
        (lambda m: m(X, EDGES.t()), ValueError, r"\[2, edges\], not \[3, 2\].*edge_index.t\(\)"),
        (lambda m: m(X, EDGES.float()), TypeError, "`edge_index` must hold integers"),
        (lambda m: m(X, EDGES.to_sparse()), TypeError, "`edge_index` must be a dense tensor"),
        (lambda m: m(X, EDGES.to("meta")), ValueError, "`edge_index` is on meta"),
        (lambda m: m(X[:2], EDGES), IndexError, r"edge_index\[0, 1\] is 2, but the 2 nodes"),
        (lambda m: m(X, Graph(EDGES, 4)), ValueError, "`edge_index` is for 4 nodes, but `x` is for 3"),
        (lambda m: m(X, EDGES, [0, 0]), ValueError, "`batch` is for 2 nodes, but `x` is for 3"),
        (lambda m: m(X, EDGES, [0, -1, 0]), IndexError, r"batch\[1\] is -1"),
        (lambda m: m(X, EDGES, [1, 1, 1], 1), IndexError, r"batch\[0\] is 1"),
        (lambda m: m(X, EDGES, num_graphs=2), ValueError, "`batch` is needed"),
        (lambda m: m(X, EDGES, num_graphs=1.5), TypeError, "`num_graphs` must be an integer"),
        (
            lambda m: m(Data(edge_index=EDGES, h=X)),
            ValueError,
            "`x` is needed, but the data has only `edge_index`, `h`",
        ),
        (lambda m: Graph(EDGES, 2), IndexError, r"edge_index\[0, 1\] is 2"),
        (lambda m: Graph(EDGES, 3, [0, 0, 1]), ValueError, "joins graphs 1 and 0"),
        (lambda m: Graph(EDGES, -1), ValueError, "must not be negative"),
    ],
)
def test_invalid_calls_raise_descriptive_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(build(POOLED))


@pytest.mark.parametrize("name", ["kernels", "torch"])
@pytest.mark.parametrize("prepare", [lambda index: index, lambda index: Graph(index, 3)], ids=["tensor", "Graph"])
def test_validated_structure_is_isolated_from_writes(name, prepare):
    model = Backend(name).build("""
      input x: node[1]
      let d = float(degree(edges))
      aggregate a = sum(x[src] * d[dst])
      output a
      output d
      output again = concat([x, d[None]])[1:]
      output links = edges""")
    index = EDGES.clone()
    graph = prepare(index)
    before = [y.clone() for y in model(X, graph)]
    for y in model(X, graph):
        y.numpy()[...] = 10**9
    index.numpy()[...] = 10**9
    if isinstance(graph, Graph):
        graph.edge_index.fill_(10**9)
    torch.testing.assert_close(list(model(X, graph if isinstance(graph, Graph) else EDGES)), before)


def test_structure_cache_is_keyed_by_content_and_bounded(monkeypatch):
    binder = build(WEIGHTED)._blueprint.binder

    def get_structure(index, x=X):
        return binder.get_structure({"x": x, "edge_index": index}, x.device)

    first = get_structure(EDGES)
    assert get_structure(EDGES.flip(0)) is not first
    assert get_structure(EDGES, torch.ones(4, 1)) is not first
    assert get_structure(EDGES.int()) is first
    for n in range(structure_cache.MAX_CACHED_STRUCTURES):
        get_structure(EDGES.repeat(1, n + 2))
    assert get_structure(EDGES) is not first
    monkeypatch.setattr(structure_cache, "MAX_CACHED_INDICES", 10)
    get_structure(np.zeros((2, 50), int))
    assert len(structure_cache._cache_entries) == 1


def test_structure_cache_compares_every_index_entry():
    model, index = build(WEIGHTED), torch.zeros(2, 10_000, dtype=torch.int64)
    assert_values(model(X, index), [[10_000], [0], [0]])
    index.numpy()[1, -1] = 2
    assert_values(model(X, index), [[9_999], [0], [1]])
    assert_values(torch.func.grad(lambda x, index: model(x, index)[2, 0])(X, index), [[1], [0], [0]])


def test_input_shapes_are_validated_with_graph_object():
    model, graph = build(WEIGHTED), Graph(EDGES, 3)
    model(X, graph, W)
    with pytest.raises(ValueError, match=r"`x` must have shape \[3, 1\]"):
        model(X[:2], graph, W)
    with pytest.raises(ValueError, match=r"`w` must have shape \[3\], one row per edge"):
        model(X, graph, W[:2])


def test_explicit_none_selects_default_without_warning(recwarn):
    model = mpcompile.loads(f"model M {{\n{WEIGHTED}\n}}").M()
    assert_values(model(Data(X, EDGES, edge_weight=W), w=None), [[2], [5], [0]])
    assert not recwarn


def test_a_repeated_call_skips_the_binder(monkeypatch):
    pooled, paired, prepared = build(POOLED), build(BIPARTITE), Graph(EDGES, 3)
    calls = [
        lambda x, index: pooled(x, index),
        lambda x, index: pooled(x[:3], prepared),
        lambda x, index: pooled(x, index, batch=torch.ones(len(x), dtype=torch.int64), num_graphs=3),
        lambda x, index: paired(x, index, x_dst=x[:2] + 1),
        lambda x, index: paired(x, index, torch.ones(index.shape[1])),
    ]
    graphs = [(X, EDGES), (make_floats([3], [5], [7], [9]), torch.tensor([[3, 0], [2, 1]]).t())]
    expected = [call(x.double(), index).float() for call in calls for x, index in graphs]
    monkeypatch.setattr(Binder, "bind_arguments", None)
    torch.testing.assert_close([call(*graph) for call in calls for graph in graphs], expected)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"x": X[:, 0]}, ValueError, r"`x` must have shape \[3, 1\]"),
        ({"x": X.to_sparse()}, TypeError, "`x` must be a dense tensor"),
        ({"x": X.to("meta")}, ValueError, "is on cpu"),
        ({"edge_index": EDGES - 1}, IndexError, r"edge_index\[0, 0\] is -1"),
        ({"edge_index": EDGES + 1}, IndexError, r"edge_index\[0, 1\] is 3"),
        ({"edge_index": torch._neg_view(EDGES)}, IndexError, r"edge_index\[0, 1\] is -2"),
        ({"edge_index": EDGES.t()}, ValueError, r"\[2, edges\]"),
        ({"edge_index": EDGES.double()}, TypeError, "must hold integers"),
        ({"batch": torch.tensor([0, 0, 1])}, ValueError, "joins graphs 1 and 0"),
        ({"batch": torch.tensor([0, 0])}, ValueError, "`batch` is for 2 nodes"),
        ({"batch": torch.tensor([2, 2, 2])}, IndexError, r"batch\[0\] is 2"),
        ({"num_graphs": -1}, ValueError, "must not be negative"),
    ],
)
def test_fast_path_raises_same_errors_as_binder(overrides, error, message):
    model = build(POOLED)
    valid_arguments = {"x": X, "edge_index": EDGES, "batch": torch.ones(3, dtype=torch.int64), "num_graphs": 2}
    assert_values(model(**valid_arguments), [[0], [7]])
    with pytest.raises(error, match=message):
        model(**valid_arguments | overrides)


def test_pyg_edge_index_class_is_accepted():
    model, index = build(WEIGHTED), EdgeIndex(EDGES.repeat(1, 5000))
    for _ in range(2):
        assert_values(model(X, index), [[10_000], [25_000], [0]])


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_integer_weights_under_another_name_give_a_warning(dtype):
    model, edge_index = mpcompile.load("std.conv", backend="torch").GCNConv(1, 1), torch.tensor([[0, 1, 1], [1, 0, 1]])
    counts = torch.tensor([1, 2, 3], dtype=dtype)
    with pytest.warns(UserWarning, match="the data's `weight` is ignored"):
        model(Data(x=torch.ones(2, 1), edge_index=edge_index, weight=counts))
    with warnings.catch_warnings(action="error"):
        model(Data(x=torch.ones(2, 1), edge_index=edge_index, edge_type=counts))


def test_sparse_size_of_an_edge_index_gives_the_number_of_receivers():
    model, x = mpcompile.load("std.conv", backend="torch").SAGEConv((6, 6), 3), torch.randn(4, 6)
    edge_index = EdgeIndex([[0, 2, 3], [0, 1, 1]], sparse_size=(4, 2))
    torch.testing.assert_close(model((x, None), edge_index), model((x, None), edge_index.as_tensor(), size=(4, 2)))
    with pytest.raises(ValueError, match="`size` is for 2"):
        model(x, edge_index)
