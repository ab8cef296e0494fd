"""Converts a finished graph to a `ModelProto`, and writes a model to files."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, helper

from mpcompile.backends.onnx.graph_builder import OnnxGraphBuilder, iter_node_inputs, prune_dead_nodes

OPSET = 18
IR_VERSION = 8
MAX_FILE_BYTES = 2_000_000_000
"""The limit on the weights in one file. It leaves room for the nodes below the 2 GiB limit of protocol buffers."""
_MIN_EXTERNAL_BYTES = 1024


def _avoid_warnings(graph: onnx.GraphProto) -> None:
    """Inserts a no-op `Reshape` after each `Cast` or `Expand` whose input and output a subgraph both reads.

    onnxruntime prints a warning for such a node, which it might remove. The `Reshape` costs nothing.
    """
    nested = [set(iter_node_inputs(node)) for node in graph.node if node.op_type in ("If", "Loop")]
    for i, node in reversed(list(enumerate(graph.node))):
        for attribute in node.attribute:
            _avoid_warnings(attribute.g)
        has_both = any(node.output[0] in names and not names.isdisjoint(node.input) for names in nested)
        if node.op_type in ("Cast", "Expand") and has_both:
            name, raw, shape = (node.output[0] + suffix for suffix in ("", "/raw", "/shape"))
            node.output[0] = raw
            graph.node.insert(i + 1, helper.make_node("Reshape", [raw, shape], [name], f"{name}/same", allowzero=1))
            graph.node.insert(i + 1, helper.make_node("Shape", [raw], [shape], shape))


def _add_initializer(graph: onnx.GraphProto, name: str, array: np.ndarray) -> None:
    """Adds `array` to `graph` as the initializer `name`. It is filled in place: copying a message fails past 2 GiB."""
    tensor = graph.initializer.add(name=name, dims=array.shape)
    tensor.data_type, tensor.raw_data = helper.np_dtype_to_tensor_dtype(array.dtype), array.tobytes()


def _add_initializers(graph: onnx.GraphProto, arrays: Mapping[str, np.ndarray], pinned: Container[str]) -> None:
    """Adds each of `arrays` to `graph` if it is `pinned` or used there, or else to the branches that use it.

    Each run pays for every initializer of the graphs that it enters.
    """
    local_inputs = {x for node in graph.node for x in (node.input if node.op_type == "If" else iter_node_inputs(node))}
    for name in dict.fromkeys(x for node in graph.node for x in iter_node_inputs(node)):
        if name in arrays and (name in local_inputs or name in pinned):
            _add_initializer(graph, name, arrays[name])
    remaining = {name: array for name, array in arrays.items() if name not in local_inputs and name not in pinned}
    for branch in (x.g for node in graph.node if node.op_type == "If" for x in node.attribute):
        _add_initializers(branch, remaining, ())


def make_model_proto(
    g: OnnxGraphBuilder, name: str, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
) -> onnx.ModelProto:
    """Returns the model named `name` that has the nodes and initializers of `g` that `outputs` need."""
    nodes = prune_dead_nodes(g.nodes, (x.name for x in outputs))
    graph, opsets = helper.make_graph(nodes, name, inputs, outputs), [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="mpcompile")
    _avoid_warnings(model.graph)
    arrays, named = g.model.arrays, {x for key, x in g.model.literals.items() if isinstance(key, str)}
    _add_initializers(
        model.graph, arrays, named | {x for x, array in arrays.items() if array.nbytes >= _MIN_EXTERNAL_BYTES}
    )
    return model


def save_model(model: onnx.ModelProto, path: Path) -> list[Path]:
    """Writes `model` to `path`, and returns the files written. Oversized weights go to `NAME.data` beside it."""
    sizes = [len(tensor.raw_data) for tensor in model.graph.initializer]
    files = [path.with_name(f"{path.name}.data"), path] if sum(sizes) > MAX_FILE_BYTES else [path]
    for tensor, size in zip(model.graph.initializer, sizes, strict=True):
        if len(files) > 1 and size >= _MIN_EXTERNAL_BYTES:
            external_data_helper.set_external_data(tensor, files[0].name)
    onnx.save_model(model, path, "protobuf")
    return [file for file in files if file.exists()]
