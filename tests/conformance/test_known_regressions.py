"""Tests on every back end for the known bugs of other graph libraries and exporters."""

from math import inf, nan

import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from torch_geometric.data import Data

import mpcompile
from tests.support.backends import Backend, assert_values, make_edge_index, make_floats

TWO_NODES = make_floats([1], [3]), make_edge_index((0, 1), (1, 0))
GCN = """
  input x: node[1]
  input w: edge = 1
  message looped over self_loops(edges) = carry(w, fill = 1)
  aggregate d = sum(looped)
  aggregate y = sum(looped * x[src] / sqrt(d[src] * d[dst]))
  output y
"""
NEIGHBOUR_SUM = "input x: node[16]\naggregate a = sum(x[src])\noutput a"


@pytest.fixture(params=[1, 19], ids="width{}".format)
def width(request):
    """Returns the feature width of a scalar, then one that fills vector registers and leaves a remainder."""
    return request.param


def build_single_segment_reducer(backend, function, width):
    """Returns a callable that sends its messages to node 0 of two nodes, and reduces them with the set `function`.

    Each message is repeated over `width` features. The callable asserts that all features agree, and returns the last.
    """
    model = backend.build(f"input m: edge[{width}]\naggregate a = {function}(m)\noutput a")

    def apply(messages):
        a = model(messages[:, None].expand(-1, width), make_edge_index(*[(1, 0)] * len(messages)), num_nodes=2)
        assert_values(a, a.detach()[:, :1].expand(-1, width), 0)
        return a[:, -1]

    return apply


@pytest.mark.parametrize(
    ("function", "cases"),
    [
        ("sum", {(-3, -1, -8): -12, (nan, 1): nan}),
        ("mean", {(-3, -1, -8): -4}),
        ("max", {(-3, -1, -8): -1, (nan, 1): nan, (1, nan): nan, (-inf,): -inf}),
        ("min", {(inf,): inf, (nan, 1): nan, (1, nan): nan}),
        ("std", {(10000, 10001): 0.5, (0, 0.006): 0.003, (2, 2): 0}),
    ],
)
def test_reductions_handle_negative_and_non_finite_messages(backend, width, function, cases):
    apply = build_single_segment_reducer(backend, function, width)
    for messages, expected in cases.items():
        assert_values(apply(make_floats(*messages)), [expected, 0], 1e-7)


def test_softmax_of_very_low_and_of_masked_logits(backend):
    model = backend.build("input m: edge\nmessage p = softmax(m)\naggregate a = sum(p * 2)\noutput p\noutput a")
    p, a = model(
        make_floats(-200, -201, -inf, -inf, -inf, 5),
        make_edge_index(*[(0, 0)] * 2, *[(0, 1)] * 2, *[(0, 2)] * 2),
        num_nodes=3,
    )
    assert_values(p, [0.7311, 0.2689, 0, 0, 0, 1])
    assert_values(a, [2, 0, 2])


def test_node_edge_and_graph_counts_are_dynamic(backend):
    model = backend.build("input x: node[2]\naggregate a = sum(x[src])\nreadout y = sum(a + x)\noutput y")
    for node_count, edge_count, graph_count in [
        (9, 20, 3),
        (1, 1, 1),
        (1, 0, 1),
        (0, 0, 1),
        (0, 0, 0),
        (40, 3, 2),
        (3, 0, 5),
    ]:
        x, batch = torch.randn(node_count, 2), torch.arange(node_count) % max(graph_count, 1)
        dst = torch.randint(max(node_count, 1), (edge_count,))
        src = batch[dst]
        expected = torch.zeros(graph_count, 2).index_add(0, batch, x.index_add(0, dst, x[src]))
        assert_values(model(x, torch.stack([src, dst]), batch=batch, num_graphs=graph_count), expected)


def test_threads_lose_no_update(backend):
    model = backend.build("input m: edge[4]\naggregate a = sum(m)\noutput a")
    ones, index = torch.ones(300_000, 4), (torch.arange(300_000) % 4).expand(2, -1)
    previous_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for _ in range(50):
            assert model(ones, index, num_nodes=4).unique().tolist() == [75_000]
    finally:
        torch.set_num_threads(previous_count)


def compute_two_derivatives(y, x):
    """Returns the gradient of `y` with respect to `x`, and the gradient of the sum of that gradient."""
    [first] = torch.autograd.grad(y, x, create_graph=True)
    [second] = torch.autograd.grad(first.sum() + 0 * x.sum(), x)
    return first, second


def test_std_and_norm_have_gradient_zero_at_zero(torch_backend, width):
    m, v = make_floats(2, 2).requires_grad_(), torch.zeros(1, 3, requires_grad=True)
    length = torch_backend.build("input v: node[3]\naggregate a = sum(norm(v[src]))\noutput a")
    for y, x in [
        (build_single_segment_reducer(torch_backend, "std", width)(m)[0], m),
        (length(v, make_edge_index((0, 0)))[0], v),
    ]:
        first, second = compute_two_derivatives(y, x)
        assert not first.any()
        assert second.isfinite().all()


@pytest.mark.parametrize(("messages", "expected"), [((2, 2), [0.5, 0.5]), ((0, -1), [1, 0])])
def test_ties_share_the_gradient(torch_backend, width, messages, expected):
    m = make_floats(*messages).requires_grad_()
    build_single_segment_reducer(torch_backend, "max", width)(m)[0].backward()
    assert_values(m.grad, expected, 0)


def test_second_derivative_of_a_sum(torch_backend, width):
    m = make_floats(1, 2).requires_grad_()
    assert_values(
        compute_two_derivatives(build_single_segment_reducer(torch_backend, "sum", width)(m)[0] ** 2, m)[1], [4, 4], 0
    )


def test_derivatives_written_in_the_spec(backend):
    """`grad` in a spec is the only way to export derivatives to ONNX."""
    model = backend.build("""
      input m: edge
      aggregate spread, top, total = std(m), max(m), sum(m)
      output flat = grad(spread, m)
      output tied = grad(top, m)
      output second = grad(grad(total ** 2, m), m)""")
    flat, tied, second = model(make_floats(2, 2, 0, -1), make_edge_index((0, 0), (0, 0), (0, 1), (0, 1)), num_nodes=2)
    assert_values(torch.stack([flat, tied, second]), [[0, 0, 0.5, -0.5], [0.5, 0.5, 1, 0], [4, 4, 4, 4]])


def test_half_precision_neither_stalls_nor_overflows(torch_backend, width):
    total = build_single_segment_reducer(torch_backend, "sum", width)(torch.ones(3000, dtype=torch.float16))
    mean = build_single_segment_reducer(torch_backend, "mean", width)(make_floats(40000, 40000).half())
    assert (total.dtype, total[0].item(), mean[0].item()) == (torch.float16, 3000, 40000)


def test_gcn_with_loops_and_direction(backend):
    model = backend.build(GCN)
    assert_values(model(TWO_NODES[0], make_edge_index((0, 1), (1, 0), (0, 0))), [[2], [2]])
    assert_values(model(TWO_NODES[0], make_edge_index((0, 1))), [[1], [2.2071]])


@pytest.mark.parametrize("loops", [(2, 5), (5, 2)])
def test_duplicate_loops_add_their_weights(backend, loops):
    y = backend.build(GCN, inputs=["w"])(
        TWO_NODES[0], make_edge_index((0, 1), (1, 0), (0, 0), (0, 0)), make_floats(1, 1, *loops)
    )
    assert_values(y, [[1.625], [1.75]])


def test_empty_and_unsorted_graphs_of_a_batch(backend):
    total = backend.build("input x: node\nreadout y = sum(x)\noutput y")
    attended = backend.build("""
      input x: node
      aggregate a over pairs = sum(softmax(0 * x[src]) * x[src])
      readout y = sum(a)
      output y""")
    for model in (total, attended):
        assert_values(model(make_floats(1, 3), batch=torch.tensor([0, 0]), num_graphs=2), [4, 0])
        assert_values(model(make_floats(1, 2, 3, 4), batch=torch.tensor([0, 1, 0, 1])), [4, 6])


def test_an_edge_index_modified_in_place_is_a_new_graph(backend):
    model, x, index = (
        backend.build("input x: node[1]\naggregate a = sum(x[src])\noutput a"),
        TWO_NODES[0],
        TWO_NODES[1].clone(),
    )
    assert_values(model(x, index), [[3], [1]])
    index[1, 0] = 0
    assert_values(model(x, index), [[4], [0]])
    index.numpy()[1] = 1
    assert_values(model(x, index), [[0], [4]])


def test_int32_and_transposed_indices(backend):
    model, x, pairs = backend.build(NEIGHBOUR_SUM), torch.randn(9, 16), torch.randint(9, (30, 2))
    expected = torch.zeros(9, 16).index_add(0, pairs[:, 1], x[pairs[:, 0]])
    for index in (pairs.t(), pairs.int().t(), pairs.t().contiguous().int()):
        assert_values(model(x, index), expected)


def expect_input_error(backend, location, value):
    """Returns a `pytest.raises` context for an error whose message contains `location` and then `value`.

    On ONNX only `location` is matched, since a model cannot format a run-time value into a message.
    """
    if backend.name == "onnx":
        return pytest.raises((Fail, InvalidArgument), match=location)
    return pytest.raises((IndexError, ValueError), match=f"(?s){location}.*{value}")


@pytest.mark.parametrize("bad", [-1, 3])
def test_an_index_out_of_range_is_an_error(backend, bad):
    model = backend.build(NEIGHBOUR_SUM)
    for edge in ((bad, 0), (0, bad)):
        with expect_input_error(backend, "edge_index", bad):
            model(torch.ones(3, 16), make_edge_index((0, 1), edge))


@pytest.mark.parametrize("bad", [-1, 4])
def test_an_out_of_range_lookup_is_an_error(backend, bad):
    model = backend.build("input k: node int\nparam table: [4, 2] = 1\naggregate a = sum(table[k[src]])\noutput a")
    with expect_input_error(backend, "4:19", bad):
        model(torch.tensor([0, bad]), TWO_NODES[1])


def test_an_edge_between_graphs_is_an_error(backend):
    model = backend.build("input x: node[1]\naggregate a = sum(x[src])\nreadout y = sum(a)\noutput y")
    with expect_input_error(backend, "edge_index", r"\[0, 1\]"):
        model(*TWO_NODES, batch=torch.tensor([0, 1]))


def test_sort_pooling_ignores_storage_order(backend):
    model, rows = backend.build("input x: node[2]\nreadout y = top_k(x, 1)\noutput y"), make_floats([1, 5], [2, 5])
    for x in (rows, rows.flip(0)):
        assert_values(model(x), [[[2, 5]]])


def test_nothing_leaks_across_graphs(backend):
    model = backend.build("""
      input x: node[4]
      aggregate a over pairs = sum(softmax(dot(x[src], x[dst])) * x[src])
      readout centre, deviation = mean(a), std(a)
      output y = (a - centre) / deviation""")
    x = torch.randn(3, 4)
    batched = model(torch.cat([x, torch.full((2, 4), nan)]), batch=torch.tensor([0, 0, 0, 1, 1]))
    assert batched[:3].isfinite().all()
    assert_values(batched[:3], model(x).detach(), 1e-5)


@pytest.mark.parametrize("name", ["kernels", "torch"])
def test_an_ignored_attribute_is_a_warning(name):
    model, data = Backend(name).build(GCN), Data(*TWO_NODES, edge_weight=make_floats(3, 3))
    with pytest.warns(UserWarning, match="`w`.*`edge_weight`"):
        assert_values(model(data), [[2], [2]])
    assert_values(model(data, w="edge_weight"), [[2.5], [1.5]])


def test_a_key_without_a_domain_is_checked_too(backend):
    model = backend.build("input x: node\ninput k: int[2]\nparam t = [1, 2, 3]\noutput y = x * t[k] + take(x * t, k)")
    assert_values(model(make_floats(1, 2), torch.tensor([2, 0])), [[6, 2], [12, 4]])
    for bad in (3, -1):
        with pytest.raises(Exception, match="outside a table of 3 rows"):
            model(make_floats(1, 2), torch.tensor([0, bad]))


def test_a_table_is_trained_through_a_key_without_a_domain(torch_backend):
    model = torch_backend.build("input x: node\ninput k: int\nparam t = [1, 2, 3]\noutput y = x * t[k]", training=True)
    model(make_floats(1, 2), torch.tensor(1)).sum().backward()
    assert_values(model.t.grad, [0, 3, 0])


@pytest.mark.parametrize("expression", ["take(x, arange(3) - 1)", "x * one_hot([0, 3], 3)", "x * eye(3)[arange(4)]"])
def test_a_constant_key_outside_its_table_is_rejected(expression):
    with pytest.raises(mpcompile.SpecError, match="outside a table of 3 rows"):
        mpcompile.loads(f"model M {{\ninput x: node[3]\noutput y = {expression}\n}}").M()


def test_an_aggregator_gives_zero_for_an_empty_set_even_if_it_returns_another_sum(backend):
    text = """aggregator other(m, s) = s
    model M {
      input x: node
      aggregate s over reverse(edges) = sum(x[src])
      aggregate a over edges = other(x[src], s)
      output a
    }"""
    assert_values(backend.build(text)(make_floats(1, 2, 4), make_edge_index((0, 1), (1, 2))), [0, 4, 0])


def test_none_is_rejected_as_the_fill_value_of_an_empty_set():
    with pytest.raises(mpcompile.SpecError, match="must be a value, but it is `none`"):
        mpcompile.loads("model M {\ninput x: node\naggregate a = max(x[src], empty = none)\noutput a\n}").M()


def test_timestamps_are_ordered_exactly(backend):
    model = backend.build(
        "input x: node\ninput t: edge int\n"
        "aggregate a = concat([top_k(x[src], 2, by = t), sort_by(x[src], t, 2, descending = false)])\n"
        "message b = top_k(stack([t, t + 1]), 1, axis = 0)[0] - t\n"
        "output a\noutput b",
        allow=["tie-order"],
    )
    for start in (1_700_000_000, -(2**44) - 1, 2**52):
        a, b = model(make_floats(1, 2, 3), make_edge_index((0, 0), (1, 0), (2, 0)), torch.tensor([2, 0, 1]) + start)
        assert a[0].tolist() == [1, 3, 2, 3] and b.tolist() == [1, 1, 1]


def test_writing_to_a_returned_degree_changes_no_gradient(torch_backend):
    model = torch_backend.build("input x: node[4]\nmessage m = x[dst] * x[src]\noutput d = degree(edges)\noutput m")
    x, index = torch.randn(3000, 4, requires_grad=True), torch.randint(3000, (2, 20_000))
    degree, y = model(x, index)
    degree.clamp_(max=3)
    [expected] = torch.autograd.grad((x[index[0]] * x[index[1]]).sum(), x)
    assert_values(torch.autograd.grad(y.sum(), x)[0], expected)
