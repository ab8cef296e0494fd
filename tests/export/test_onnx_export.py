"""Tests of the content of an exported ONNX file, and of the export options."""

import hashlib
import json
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import mpcompile
from mpcompile.backends.onnx import Metadata, build_model, degree_bucketing, ell_format, serialization
from mpcompile.tools.cli import main
from tests.fuzz import onnx_specs
from tests.support.model_library import CASES
from tests.support.paths import ROOT

SPEC = """\
model Net(d, heads = 2, cap = inf) {
  input x: node[d]
  param lin = Linear(d, heads * d)
  param net = MLP([2 * d, d, d])

  let z = reshape(lin(x), [heads, d])
  aggregate a over self_loops(edges) = sum(softmax(dot(z[src], z[dst]))[:, None] * z[src])
  aggregate b over edges = max(net(concat([x[src], x[dst]])))
  update h = minimum(mean(a, axis = 0) + b, cap)
  readout y = mean(h)
  output h
  output y
}
"""
CUDA_AND_TENSORRT_OPS = """
Abs Add And Cast Clip Concat Cos Div Elu Equal Erf Exp Expand Floor Gather GatherElements Greater Identity LeakyRelu
Less LessOrEqual Log MatMul Max Min Mod Mul Neg Not Or Pow Range ReduceMax ReduceMin ReduceSum Relu Reshape
ScatterElements Shape Sigmoid Sin Slice Softplus Sqrt Squeeze Sub Sum Tanh Transpose Unsqueeze Where
"""
"""The operators that onnxruntime's CUDA provider and TensorRT 10.15 list, and that have no data-dependent shape."""
SAMPLES = ROOT / "tests" / "samples"


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return mpcompile.loads(SPEC, backend="torch").Net(16, cap=math.inf).eval().requires_grad_(False)


def make_inputs(node_count, edge_count, width=16):
    rng = np.random.default_rng(0)
    index = (node_count * rng.random((2, edge_count)) ** 3).astype(np.int64)
    x = rng.normal(size=(node_count, width)).astype(np.float32)
    return {"x": x, "edge_index": index, "batch": np.zeros(node_count, np.int64), "num_graphs": np.array(2)}


def export_and_load(model, path, *args, **options):
    mpcompile.export_onnx(model, path, *args, **options)
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path)


def assert_matches(session, model, inputs, tolerance=1e-4):
    actual = session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})
    expected = model({name: torch.from_numpy(x) for name, x in inputs.items()})
    for y, expected_output in zip(actual, expected if isinstance(expected, tuple) else [expected], strict=True):
        np.testing.assert_allclose(y, expected_output.detach(), rtol=tolerance, atol=tolerance)


def collect_op_types(graph):
    return {
        x for node in graph.node for x in (node.op_type, *(y for a in node.attribute for y in collect_op_types(a.g)))
    }


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_library_models_match_reference_in_every_variant(name, settings):
    onnx_specs.check_small_graphs(*onnx_specs.build_model_program(name, settings))


@pytest.mark.parametrize("seed", [1, 69, *range(100, 105)])
def test_fuzzed_specs_match_reference_in_every_variant(seed, capfd):
    onnx_specs.check_small_graphs(*onnx_specs.build_fuzzed_program(seed))
    assert not capfd.readouterr().err


def test_repeated_runs_on_large_graph_match_reference():
    model = mpcompile.loads(SPEC, backend="torch").Net(6)
    onnx_specs.check_large_graph(model._blueprint.program, {key: x.numpy() for key, x in model.state_dict().items()})


def test_edge_features_are_not_materialized(net, tmp_path):
    mpcompile.export_onnx(net, tmp_path / "net.onnx")
    options, inputs = onnxruntime.SessionOptions(), make_inputs(20, 400_000)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx", options)
    session.run(None, inputs)
    with open(session.end_profiling()) as stream:
        sizes = [int(event["args"].get("output_size", 0)) for event in json.load(stream)]
    assert np.bincount(inputs["edge_index"][1]).max() * 32 * 4 > 2 * inputs["edge_index"].nbytes
    assert max(sizes) == inputs["edge_index"].nbytes


def test_layers_share_one_edge_sort(tmp_path):
    spec = mpcompile.load(ROOT / "specs" / "models" / "gin.mp", backend="torch")
    sort_counts = []
    for layers in (1, 3):
        mpcompile.export_onnx(spec.GIN(8, 2, layers=layers), tmp_path / "gin.onnx")
        sort_counts.append(str(onnx.load(tmp_path / "gin.onnx").graph.node).count('op_type: "TopK"'))
    assert sort_counts[0] == sort_counts[1] > 0


@pytest.mark.parametrize(("target", "edge_count"), [("cpu", 0), ("cpu", 40), ("cpu", 20_000), ("gpu", 20_000)])
def test_fixed_graph_is_embedded_as_constants(net, tmp_path, target, edge_count):
    inputs = make_inputs(50, edge_count)
    graph = mpcompile.Graph(inputs["edge_index"], 50, inputs["batch"], 2)
    session = export_and_load(net, tmp_path / "net.onnx", target, graph=graph)
    assert [x.name for x in session.get_inputs()] == ["x"]
    graph = onnx.load(tmp_path / "net.onnx").graph
    assert not collect_op_types(graph) & {"TopK", "NonZero", "Compress"}
    assert not any(node.name.startswith("by_size") for node in graph.node)
    assert (tmp_path / "net.onnx").stat().st_size < 100_000 + 50 * edge_count
    assert_matches(session, net, inputs)
    with pytest.raises(Exception, match="`x` has the wrong number of rows"):
        session.run(None, {"x": inputs["x"][1:]})


def test_large_fixed_graph_uses_blocked_loop(tmp_path):
    model, inputs = mpcompile.load("std.conv", backend="torch").SAGEConv(16, 64), make_inputs(20_000, 300_000)
    session = export_and_load(model, tmp_path / "m.onnx", graph=mpcompile.Graph(inputs["edge_index"], 20_000))
    assert "Loop" in collect_op_types(onnx.load(tmp_path / "m.onnx").graph)
    assert_matches(session, model, {name: inputs[name] for name in ("x", "edge_index")})


def test_other_edge_sets_remain_inputs_with_fixed_graph(tmp_path):
    model = mpcompile.loads(
        "model M {\ninput x: node[16]\ninput queries: node -> node\naggregate a over edges = sum(x[src])\n"
        "message score over queries = dot(a[src], a[dst])\noutput score\n}",
        backend="torch",
    ).M()
    inputs = make_inputs(50, 9000) | {"queries": np.array([[1, 49], [30, 20]])}
    session = export_and_load(model, tmp_path / "m.onnx", graph=mpcompile.Graph(inputs["edge_index"], 50))
    assert [x.name for x in session.get_inputs()] == ["x", "queries"]
    assert_matches(session, model, inputs)


def test_gpu_target_has_no_control_flow_and_supports_float16(net, tmp_path):
    assert_matches(export_and_load(net, tmp_path / "net.onnx", "gpu", float16=True), net, make_inputs(50, 300), 2e-2)
    graph = onnx.load(tmp_path / "net.onnx").graph
    assert not collect_op_types(graph) & {"Loop", "If", "TopK", "ScatterND", "SequenceInsert"}
    assert {x.data_type for x in graph.initializer if x.name.endswith("weight")} == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize("name", ["gcn", "gat", "gin", "graphsage", "mpnn", "pna", "rgcn", "egnn", "link_predictor"])
def test_gpu_target_uses_only_cuda_and_tensorrt_operators(name):
    assert collect_op_types(build_model(*onnx_specs.build_model_program(name, {}), "gpu").graph) <= set(
        CUDA_AND_TENSORRT_OPS.split()
    )


def test_gpu_target_has_no_node_that_cuda_moves_to_the_host():
    """CUDA moves a node that reads sizes and otherwise only inputs and constants, unless a size is a shape operand."""
    graph = build_model(*onnx_specs.build_model_program("rgcn", {}), "gpu").graph
    inputs, constants, sizes = {x.name for x in graph.input}, {x.name for x in graph.initializer}, set()
    for node in graph.node:
        reads = set(node.input) - constants
        if node.op_type == "Shape" or (reads <= sizes and node.op_type not in ("Range", "Expand")):
            sizes.update(node.output)
        elif node.op_type != "Reshape":
            assert not (reads & sizes and reads & inputs and reads <= sizes | inputs), node.name


def test_half_precision_sums_in_float32(tmp_path):
    text = "model M {\ninput x: node[8]\nparam w: [8, 8] = 0.125\naggregate a = sum(relu(x[src] @ w))\noutput a\n}"
    session = export_and_load(mpcompile.loads(text, backend="torch").M(), tmp_path / "m.onnx", "gpu", float16=True)
    [y] = session.run(None, {"x": np.full((1, 8), 40, np.float32), "edge_index": np.zeros((2, 3000), np.int64)})
    assert (y == 120_000).all()


def test_weights_that_overflow_float16_raise_error(tmp_path):
    text = "model M {\ninput x: node[8]\nparam w: [8, 8] = 1e6\noutput y = x @ w\n}"
    with pytest.raises(ValueError, match="needs float32"):
        mpcompile.export_onnx(mpcompile.loads(text, backend="torch").M(), tmp_path / "m.onnx", "gpu", float16=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("variant_module", [ell_format, degree_bucketing])
def test_verification_detects_fault_in_large_graph_variant(net, tmp_path, monkeypatch, variant_module):
    monkeypatch.setattr(variant_module, "group_rows_by_key", lambda g, keys, *_: g.arange(g.Shape(keys), dtype="int32"))
    with pytest.raises(RuntimeError, match="disagree on `h`"):
        mpcompile.export_onnx(net, tmp_path / "net.onnx")


def test_large_weights_are_stored_as_external_data(net, tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_FILE_BYTES", 1000)
    sizes = []
    for _ in range(2):
        session = export_and_load(net, tmp_path / "net.onnx")
        sizes.append((tmp_path / "net.onnx.data").stat().st_size)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["net.onnx", "net.onnx.data"]
    assert sizes[0] == sizes[1] >= 4 * 16 * (32 + 32 + 16)
    assert_matches(session, net, make_inputs(50, 20_000))


def test_bipartite_layer_exports_one_node_set_by_default(tmp_path):
    layer, inputs = mpcompile.load("std.conv", backend="torch").SAGEConv(16, 4), make_inputs(30, 5000)
    session = export_and_load(layer, tmp_path / "sage.onnx")
    assert [x.name for x in session.get_inputs()] == ["x", "edge_index"]
    assert_matches(session, layer, inputs)
    session, inputs["x_dst"] = export_and_load(layer, tmp_path / "sage.onnx", inputs="x_dst"), make_inputs(40, 0)["x"]
    assert_matches(session, layer, inputs)
    with pytest.raises(Exception, match="past the last node"):
        session.run(None, {"x": inputs["x"], "x_dst": inputs["x_dst"], "edge_index": np.array([[35], [0]])})


def test_metadata_matches_stored_sample(net, tmp_path):
    properties = export_and_load(net, tmp_path / "net.onnx").get_modelmeta().custom_metadata_map
    stored = json.loads((SAMPLES / "onnx-metadata-2.json").read_text())
    assert properties == stored | {"mpcompile.version": mpcompile.__version__}
    metadata = Metadata.from_properties(stored | {"mpcompile.later": "ignored"})
    assert (metadata.source, metadata.source_sha256) == (None, hashlib.sha256(SPEC.encode()).hexdigest())
    with pytest.raises(ValueError, match="in format 3"):
        Metadata.from_properties(stored | {"mpcompile.format": "3"})


def test_metadata_of_format_1_is_read_completely():
    metadata = Metadata.from_properties(json.loads((SAMPLES / "onnx-metadata-1.json").read_text()))
    assert (metadata.source, metadata.imports, metadata.symmetry.proved) == (SPEC, {}, ["permutation", "batch"])
    assert metadata.source_sha256 == hashlib.sha256(SPEC.encode()).hexdigest()
    assert metadata.hyperparameters == {"d": 16, "heads": 2, "cap": "Infinity"}
    assert metadata.inputs[1].shape == [2, "edges"]


def test_a_file_holds_no_source_text_or_path_by_default(tmp_path):
    (tmp_path / "blocks.mp").write_text(block := "# confidential\nfn twice(x) = 2 * x\n")
    (tmp_path / "m.mp").write_text(
        "from blocks import twice\n# confidential\nmodel M {\ninput k: node int\nparam table: [3, 2] = normal(1)\n"
        "output y = twice(table[k])  # confidential\n}\n"
    )
    model = mpcompile.load(tmp_path / "m.mp", backend="torch").M()
    metadata = Metadata.from_properties(export_and_load(model, tmp_path / "m.onnx").get_modelmeta().custom_metadata_map)
    assert metadata.imports_sha256 == {"blocks": hashlib.sha256(block.encode()).hexdigest()}
    content = (tmp_path / "m.onnx").read_bytes()
    assert not [text for text in ("confidential", "table[k]", str(tmp_path)) if text.encode() in content]


def test_metadata_has_imports_and_waivers_but_no_paths(tmp_path):
    (tmp_path / "blocks.mp").write_text(block := "fn twice(x) = 2 * x\n")
    (tmp_path / "m.mp").write_text(
        'from blocks import twice\nmodel M(net) {\ninput x: node[2]\n@allow("order-dependent")\n'
        "aggregate a = first(twice(net(x[src])))\noutput a\n}\n"
    )
    model = mpcompile.load(tmp_path / "m.mp", backend="torch").M(mpcompile.load("std.prelude").MLP([2, 3]))
    session = export_and_load(model, tmp_path / "m.onnx", include_source=True)
    metadata = Metadata.from_properties(session.get_modelmeta().custom_metadata_map)
    assert (metadata.source, metadata.imports) == ((tmp_path / "m.mp").read_text(), {"blocks": block})
    assert metadata.hyperparameters["net"]["hyperparameters"]["sizes"] == [2, 3]
    assert (metadata.symmetry.proved, metadata.symmetry.waived) == ([], ["order-dependent"])
    assert str(tmp_path).encode() not in (tmp_path / "m.onnx").read_bytes()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"float16": True}, ValueError, "float16 is for the target 'gpu'"),
        ({"graph": torch.zeros(2, 0)}, TypeError, "must be an mpcompile.Graph"),
        ({"graph": mpcompile.Graph([[0], [1]], (1, 2))}, ValueError, "`graph` is bipartite"),
    ],
)
def test_invalid_options_raise_errors(net, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        mpcompile.export_onnx(net, tmp_path / "net.onnx", **options)


def test_command_line_passes_graph_target_and_precision(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.mp").write_text("model M {\ninput x: node[1]\naggregate a = sum(x[src])\noutput a\n}\n")
    (tmp_path / "g.json").write_text('{"edge_index": [[0, 1], [2, 2]], "num_nodes": 3}')
    (tmp_path / "bare.json").write_text('{"edge_index": [[0], [2]]}')
    start = ["compile", "m.mp", "--to", "onnx", "-o", "m.onnx"]
    assert main([*start, "--graph", "g.json", "--target", "gpu", "--float16"]) == 0
    [y] = onnxruntime.InferenceSession("m.onnx").run(None, {"x": np.float32([[1], [2], [4]])})
    assert y.tolist() == [[0], [0], [3]]
    assert main([*start, "--graph", "bare.json"]) == 1
    assert "one of `num_nodes`" in capsys.readouterr().err
