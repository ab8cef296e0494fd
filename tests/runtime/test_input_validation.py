"""On every back end, each form of input or weight is accepted, or is rejected with an error that names it."""

import numpy as np
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import mpcompile
from mpcompile import Graph
from tests.support.backends import Backend, assert_values, make_edge_index, make_floats

POOLED = """
  input x: node[2]
  input w: edge
  param gain: [2] = 2
  aggregate a = sum(w * gain * x[src])
  readout y = sum(a)
  output y
"""
X, EDGES, W = (
    make_floats([1, 1], [2, 2], [4, 4], [8, 8]),
    make_edge_index((0, 2), (3, 1), (2, 0)),
    make_floats(1, 10, 100),
)
VALID = {"x": X, "edge_index": EDGES, "w": W, "batch": torch.tensor([1, 0, 1, 0])}
"""Valid arguments, with an unsorted batch vector."""
Y = [[160, 160], [802, 802]]
GRADIENT = [481, 481]
"""The gradient of the outputs' sum with respect to `gain`."""


def copy_with_resized_storage(x, size=0):
    x = x.detach().clone()
    x.untyped_storage().resize_(size)
    return x


ACCEPTED = {
    "plain": {},
    "int32": {"edge_index": EDGES.int(), "batch": VALID["batch"].int()},
    "unsigned": {"edge_index": EDGES.to(torch.uint64), "batch": VALID["batch"].to(torch.uint16)},
    "strided": {
        "x": X.t().contiguous().t(),
        "edge_index": EDGES.t().contiguous().t(),
        "w": W.repeat_interleave(2)[::2],
    },
    "expanded": {"x": X[:, :1].expand(-1, 2)},
    "numpy": {name: x.numpy() for name, x in VALID.items()},
    "numpy_reversed": {"x": X.numpy()[:, ::-1], "edge_index": EDGES.numpy().astype(">i4")},
    "lists": {name: x.tolist() for name, x in VALID.items()},
    "float64": {"x": X.double()},
    "int_features": {"x": X.long()},
}
REJECTED = {
    "pairs": ({"edge_index": EDGES.t()}, r"`edge_index` must have shape \[2, edges\], not \[3, 2\].*\.t\(\)"),
    "float_edges": ({"edge_index": EDGES.float()}, "`edge_index` must hold integers"),
    "mask_for_edges": ({"edge_index": EDGES.bool()}, "`edge_index` must hold integers"),
    "adjacency": ({"edge_index": torch.eye(4).to_sparse()}, "`edge_index` must be a dense tensor"),
    "width": ({"x": X[:, :1]}, r"`x` must have shape \[4, 2\].*not \[4, 1\]"),
    "batch_axis": ({"x": X[None]}, r"`x` must have shape \[nodes, 2\].*not \[1, 4, 2\]"),
    "batch_axis_alone": ({"x": X[None], "batch": None}, r"`x` must have shape \[nodes, 2\].*not \[1, 4, 2\]"),
    "few_weights": ({"w": W[:2]}, r"`w` must have shape \[3\]"),
    "device": ({"x": X.to("meta")}, "`x` is on meta, but the other tensors are on cpu"),
    "index_device": ({"batch": VALID["batch"].to("meta")}, "`batch` is on meta, but the other tensors are on cpu"),
    "complex": ({"x": X + 1j}, "`x` must be a dense tensor of real numbers"),
    "ragged": ({"x": [[1, 2], [3]]}, "`x` must be a tensor"),
    "float_batch": ({"batch": VALID["batch"] / 0}, "`batch` must hold integers"),
    "fraction": ({"num_graphs": 2.5}, "`num_graphs` must be an integer"),
    "negative": ({"num_graphs": -1}, "`num_graphs` must not be negative"),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted_arguments_give_expected_outputs_and_gradients(torch_backend, name):
    model, arguments = torch_backend.build(POOLED), VALID | ACCEPTED[name]
    model(**VALID)
    y = model(**arguments)
    assert_values(y, Y)
    assert y.dtype == (torch.float64 if name == "float64" else torch.float32)
    assert_values(torch.autograd.grad(y.sum(), model.gain)[0], GRADIENT)
    if torch_backend.name != "standalone":
        assert_values(model(arguments["x"], Graph(arguments["edge_index"], 4, arguments["batch"]), arguments["w"]), Y)


@pytest.mark.parametrize("name", REJECTED)
def test_rejected_arguments_raise_errors(torch_backend, name):
    model, (overrides, message) = torch_backend.build(POOLED), REJECTED[name]
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match=message):
            model(**VALID | overrides)
        assert_values(model(**VALID), Y)


@pytest.mark.parametrize("name", [name for name, (overrides, _) in REJECTED.items() if not {"x", "w"} & {*overrides}])
def test_graph_constructor_rejects_invalid_arguments(name):
    overrides, message = REJECTED[name]
    with pytest.raises((TypeError, ValueError), match=message):
        Graph(**{"edge_index": EDGES, "num_nodes": 4} | overrides)


def test_empty_graphs_give_zero_readouts(backend):
    empty_arguments = {name: x[:, :0] if name == "edge_index" else x[:0] for name, x in VALID.items()}
    assert_values(backend.build(POOLED)(**empty_arguments, num_graphs=2), [[0, 0], [0, 0]])


def test_batch_axis_on_open_shape_input_raises_error():
    with pytest.raises(mpcompile.SpecError, match=r"`x` must be `node\[channels\]`, but it is `node\[4, 2\]`"):
        mpcompile.load("std.conv").LGConv()(X[None], EDGES)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_onnx_session_validates_inputs(target):
    eager_model = Backend("torch").build(POOLED)
    session, valid_inputs = (
        Backend("onnx").wrap(eager_model, target=target).session,
        ACCEPTED["numpy"] | {"num_graphs": np.array(2)},
    )
    for overrides in ({}, {name: np.asarray(x) for name, x in ACCEPTED["strided"].items()}, ACCEPTED["lists"]):
        assert session.run(None, valid_inputs | overrides)[0].tolist() == Y
    assert session.run(None, valid_inputs | {"x": np.broadcast_to(X[:, :1], (4, 2))})[0].tolist() == Y
    for name, x in (("edge_index", EDGES.t()), ("x", X[:, :1]), ("x", X[None])):
        with pytest.raises(InvalidArgument, match=f"(?s)for input: {name} .*Expected: 2"):
            session.run(None, valid_inputs | {name: x.numpy()})
    for name, x, expected_type in (("edge_index", EDGES.int(), "int64"), ("x", X.double(), "float")):
        with pytest.raises(InvalidArgument, match=rf"expected: \(tensor\({expected_type}\)\)"):
            session.run(None, valid_inputs | {name: x.numpy()})
    with pytest.raises(Exception, match="`w` has the wrong number of rows"):
        session.run(None, valid_inputs | {"w": W[:1].numpy()})


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({}, 'Missing key.*"gain"'),
        ({"gain": torch.ones(2), "lin.bias": torch.ones(2)}, 'Unexpected key.*"lin.bias"'),
        ({"gain": torch.ones(3)}, r"size mismatch for gain.*\[3\].*\[2\]"),
        ({"gain": [1, 1]}, '"gain", expected torch.Tensor'),
    ],
)
def test_invalid_state_dict_raises_error(torch_backend, weights, message):
    with pytest.raises(RuntimeError, match=message):
        torch_backend.build(POOLED).load_state_dict(weights)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"lin_l.weight": torch.ones(3, 2)}, 'Missing key.*"lin_l.bias"'),
        ({"lin_l.weight": [[1.0]]}, '"lin_l.weight", expected torch.Tensor'),
        ({"lin_l.weight": torch.ones(7, 2)}, r"`lin_l.weight` of shape \[7, 2\]"),
    ],
)
def test_invalid_state_dict_for_lazy_model_raises_error(weights, message):
    with pytest.raises(RuntimeError, match=message):
        mpcompile.load("std.conv").SAGEConv(-1, 3).load_state_dict(weights)


@pytest.mark.parametrize(
    ("gain", "message"),
    [
        (lambda: torch.ones(1), r"`gain` must have shape \[2\], not \[1\]"),
        (lambda: torch.ones(2).to_sparse(), "`gain` must be a dense tensor"),
        (lambda: copy_with_resized_storage(torch.ones(2)), "`gain` needs 8 bytes, but its storage was resized to 0"),
    ],
)
@pytest.mark.parametrize("name", ["kernels", "torch"])
def test_invalid_replacement_parameter_raises_error(name, gain, message):
    model = Backend(name).build(POOLED)
    model(**VALID)
    model.gain = torch.nn.Parameter(gain())
    with pytest.raises((TypeError, ValueError), match=message):
        model(**VALID)
    with pytest.raises(TypeError, match="`gain` is compiled into the model"):
        model.gain = None


@pytest.mark.parametrize("size", [0, 8])
@pytest.mark.parametrize("name", VALID)
def test_resized_storage_raises_error(name, size):
    model = Backend("kernels").build(POOLED)
    model(**VALID)
    with pytest.raises(ValueError, match=f"`{name}` needs {VALID[name].nbytes} bytes"):
        model(**VALID | {name: copy_with_resized_storage(VALID[name], size)})


def test_graph_is_independent_of_its_source_tensors():
    index, batch = EDGES.clone(), VALID["batch"].clone()
    graph = Graph(index, 4, batch)
    index.resize_(2, 1000).fill_(10**9)
    batch.untyped_storage().resize_(0)
    assert_values(Backend("kernels").build(POOLED)(X, graph, W), Y)


def test_tensors_without_storage_are_accepted():
    model = Backend("kernels").build(POOLED)
    model(**VALID)
    assert_values(model(**VALID | {"x": torch._efficientzerotensor((4, 2))}), [[0, 0], [0, 0]])
    y = model(**VALID | {"x": TwoTensor(X, -X)})
    assert_values(torch.stack([y.a, -y.b]), [Y, Y])


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_forward_mode_gives_expected_tangent(torch_backend, grad_enabled):
    model = torch_backend.build(POOLED)
    model(**VALID)
    with forward_ad.dual_level(), torch.set_grad_enabled(grad_enabled):
        y = model(**VALID | {"x": forward_ad.make_dual(X, -X)})
        assert_values(-forward_ad.unpack_dual(y).tangent, Y)


def test_zero_negated_and_sparse_cotangents_work_and_batched_ones_raise():
    model = Backend("kernels").build(POOLED)

    def compute_gradient(loss, cotangent=None, **options):
        return torch.autograd.grad(loss(model(**VALID)), model.gain, cotangent, **options)[0]

    assert_values(compute_gradient(lambda y: y.sgn().sum()), [0, 0])
    assert_values(-compute_gradient(lambda y: y, torch._neg_view(torch.ones(2, 2))), GRADIENT)
    assert_values(
        compute_gradient(lambda y: torch.nn.functional.embedding(torch.arange(2), y, sparse=True).sum()), GRADIENT
    )
    with pytest.raises(TypeError, match=r'batched or wrapped.*backend="torch"'):
        compute_gradient(lambda y: y, torch.ones(3, 2, 2), is_grads_batched=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.untyped_storage().resize_(0), "`x` needs 32 bytes"),
        (lambda x: setattr(x, "data", X[:1]), "changed its shape"),
        (lambda x: setattr(x, "data", X.half()), "changed its shape, type"),
        (lambda x: x.resize_(1, 2), "modified by an inplace operation"),
    ],
)
def test_input_mutation_before_backward_raises_error(change, message):
    x = X.clone()
    y = Backend("kernels").build(POOLED)(**VALID | {"x": x})
    change(x)
    with pytest.raises((RuntimeError, ValueError), match=message):
        y.sum().backward()


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_uses_the_edges_of_the_forward_pass(create_graph):
    model = Backend("kernels").build("""
      input pos: node[1]
      input h: node
      message m over radius(pos, 1.5) = h[src] * h[dst]
      output m""")
    pos, h = make_floats([0], [1], [10], [20]), make_floats(1, 2, 3, 4).requires_grad_()
    loss = model(pos, h).sum()
    pos.numpy()[:] = 0
    assert_values(torch.autograd.grad(loss, h, create_graph=create_graph)[0], [4, 2, 0, 0])


def test_rejected_call_does_not_materialize_lazy_sizes():
    conv = mpcompile.load("std.conv").SAGEConv(-1, 3)
    with pytest.raises(IndexError, match="edge_index"):
        conv(X.t(), EDGES)
    assert conv(X, EDGES).shape == (4, 3)
    with pytest.raises((ValueError, mpcompile.SpecError), match="`x`"):
        conv((X[0, 0], None), EDGES)


def test_output_uses_default_dtype_without_float_arguments(torch_backend):
    torch.set_default_dtype(torch.bfloat16)
    try:
        y = torch_backend.build("output y = 0.5 * degree(edges)")(EDGES, 4)
    finally:
        torch.set_default_dtype(torch.float32)
    assert y.dtype == torch.bfloat16 and y.tolist() == [0.5, 0.5, 0.5, 0]
