"""Declares a model's inputs, and emits the checks that run before any node reads them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from mpcompile.backends.onnx.graph_builder import OnnxGraphBuilder, make_tensor_type
from mpcompile.ir import InterpreterInputs, Port, Program, Value, make
from mpcompile.ir import build as b
from mpcompile.ir.structure_requirements import find_structure_requirements
from mpcompile.runtime.signature import Argument, derive_signature


def get_eigen_inputs(program: Program) -> dict[str, Value]:
    """Returns the results of `laplacian_eigen` in `program`, by the name of the model input that supplies each.

    ONNX has no operator for an eigendecomposition.
    """
    names = {binding.value: binding.name for binding in reversed(program.bindings)}
    used_names = {argument.name for argument in derive_signature(program).arguments}
    inputs: dict[str, Value] = {}
    for value in (x for x in program.instructions if x.op in ("eigenvectors", "eigenvalues")):
        name = names.get(value, value.op)
        while name in used_names or name in inputs:
            name += "_"
        inputs[name] = value
    return inputs


def add_eigen_inputs(program: Program) -> Program:
    """Returns `program` with each result of `laplacian_eigen` replaced by a new input."""
    ports = {
        x: Port(
            name,
            make("input", x.row_domain, name=name, dtype=x.dtype, shape=x.shape),
            "eigenvector" if x.op == "eigenvectors" else "plain",
        )
        for name, x in get_eigen_inputs(program).items()
    }
    program = program.replace_values({x: port.value for x, port in ports.items()})
    return replace(program, inputs=(*program.inputs, *ports.values()))


def get_axis_name(domain: Value) -> str | None:
    """Returns the name of the dynamic axis of `domain`, or None unless the caller determines its size."""
    if not domain.info.is_input:
        return None
    category = domain.info.category
    name = domain.attrs.get("name", category)
    return category if name in ("node", category) else f"{name}_{category}"


def _get_input_type(argument: Argument) -> onnx.TypeProto:
    x = argument.value
    if argument.role == "input":
        return make_tensor_type(x.dtype, [get_axis_name(x.row_domain), *x.shape] if x.domain else x.shape)
    shapes: dict[str, list[int | str | None]] = {"edges": [2, get_axis_name(x)], "batch": [get_axis_name(x)]}
    return make_tensor_type("int", shapes.get(argument.role, []))


def _get_sized_domain(argument: Argument) -> Value | None:
    """Returns the domain whose row count `argument` determines, or None if it has no rows."""
    return argument.value.domain if argument.role == "input" else argument.value


def _list_model_arguments(program: Program) -> list[Argument]:
    """Returns the arguments of `program` that are model inputs.

    All model inputs are required, so a node count is omitted if the length of a tensor gives it.
    """
    signature = derive_signature(program)
    sized = {_get_sized_domain(x) for x in signature.arguments if x.role in ("input", "batch")}
    return [x for x in signature.arguments if x.role != "num_nodes" or x.value not in sized]


def _emit_size(g: OnnxGraphBuilder, argument: Argument) -> str:
    """Returns the row count that `argument` gives, with shape `[1]`."""
    if argument.role in ("num_nodes", "num_graphs"):
        return g.Unsqueeze(argument.name, [0])
    return g.Shape(argument.name, start=1) if argument.role == "edges" else g.emit_length(argument.name)


def _bind_input(g: OnnxGraphBuilder, argument: Argument) -> None:
    """Binds the value of the input `argument` to its tensor, with a check of its row count."""
    x, name = argument.value, argument.name
    has_same_size = not x.domain or g.tensors[x.row_domain] == _emit_size(g, argument)
    g.tensors[x] = name if has_same_size else g.reshape(name, g.emit_shape(x), f"`{name}` has the wrong number of rows")


def _bind_batch(g: OnnxGraphBuilder, argument: Argument) -> None:
    """Binds the batch index of `argument` to its tensor, with checks of its length and range."""
    batch = g.reshape(argument.name, g.tensors[argument.value], f"`{argument.name}` needs one entry per node")
    message = f"`{argument.name}` has an entry outside [0, num_graphs)"
    g.tensors[b.batch(argument.value)] = g.emitters["in_range"](g, batch, g.tensors[b.graphs()], message)


def _bind_edges(g: OnnxGraphBuilder, argument: Argument) -> None:
    """Binds the endpoints of the edge list `argument`, with checks of their range and that no edge joins two graphs."""
    edges, name = argument.value, argument.name
    senders, receivers = (g.tensors[nodes] for nodes in edges.endpoints)
    limits = senders if senders == receivers else g.Unsqueeze(g.Concat(senders, receivers, axis=0), [1])
    message = f"`{name}` has an index that is negative or past the last node"
    index = g.emitters["in_range"](g, name, limits, message, per_row=senders != receivers)
    src, dst = g.Gather(index, 0), g.Gather(index, 1)
    batches = [g.tensors.get(b.batch(nodes)) for nodes in edges.endpoints]
    if all(batches):
        batch_differences = g.Sub(g.GatherElements(batches[0], src), g.GatherElements(batches[1], dst))
        dst = g.Add(
            dst,
            g.emitters["in_range"](
                g, batch_differences, g.add_constant([1]), f"`{name}` has an edge between two graphs"
            ),
        )
    g.tensors[b.src(edges)], g.tensors[b.dst(edges)] = src, dst


def _embed_fixed_graph(g: OnnxGraphBuilder, arguments: list[Argument], graph: InterpreterInputs) -> list[Argument]:
    """Adds the `arguments` that the fixed `graph` supplies as constants, and returns the other arguments."""
    fixed_values: dict[str, Mapping[str, Any]] = {
        "edges": graph.edges,
        "batch": {name: graph.get_batch(name) for name in graph.num_nodes},
        "num_nodes": graph.num_nodes,
        "num_graphs": {"": graph.num_graphs},
        "input": {},
    }
    g.tensors.update({b.nodes(name): g.add_constant([size]) for name, size in graph.num_nodes.items()})
    for x in (x for x in arguments if x.ir_name in fixed_values[x.role]):
        g.add_constant(fixed_values[x.role][x.ir_name], "int", x.name)
    return [x for x in arguments if x.ir_name not in fixed_values[x.role]]


def declare_inputs(g: OnnxGraphBuilder, program: Program, graph: InterpreterInputs | None) -> list[onnx.ValueInfoProto]:
    """Binds the inputs and the graph structure of `program` in `g`, and returns the model's input declarations.

    The structure that the fixed `graph` supplies becomes constants instead of inputs.
    """
    arguments = _list_model_arguments(program)
    dynamic_arguments = _embed_fixed_graph(g, arguments, graph) if graph else arguments
    g.model.used_names.update(argument.name for argument in arguments)
    for argument in sorted(arguments, key=lambda x: x.role not in ("edges", "num_graphs")):
        domain = _get_sized_domain(argument)
        if domain and domain not in g.tensors:
            g.tensors[domain] = _emit_size(g, argument)
    for senders, receivers in (x.value.endpoints for x in arguments if x.role == "edges"):
        if receivers not in g.tensors:
            g.tensors[receivers] = g.tensors[senders]
    for role, bind in (("input", _bind_input), ("batch", _bind_batch), ("edges", _bind_edges)):
        for argument in (x for x in arguments if x.role == role):
            bind(g, argument)
    declared = [helper.make_value_info(argument.name, _get_input_type(argument)) for argument in dynamic_arguments]
    if find_structure_requirements(program).seed:
        g.tensors[make("seed")] = g.model.make_unique_name("seed")
        declared.append(helper.make_value_info(g.tensors[make("seed")], make_tensor_type("int", [])))
    return declared
