"""Exports a model to an ONNX file, which is verified in onnxruntime before it is written."""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from mpcompile.api.blueprint import Blueprint
from mpcompile.api.module import Model
from mpcompile.backends.onnx import build_model
from mpcompile.backends.onnx.bipartite import merge_bipartite_node_sets
from mpcompile.backends.onnx.serialization import save_model
from mpcompile.diagnostics import TracebackSuppressor, format_name_suggestion
from mpcompile.export.metadata import add_metadata
from mpcompile.export.optional_inputs import get_absent_inputs, select_default_inputs
from mpcompile.export.verification import ExportVerifier
from mpcompile.ir import InterpreterInputs, Program
from mpcompile.ir.structure_requirements import find_structure_requirements
from mpcompile.runtime.graph import Graph
from mpcompile.utils.atomic_write import write_atomically


def _validate_names(names: Iterable[str], valid_names: Sequence[str], noun: str) -> None:
    """Raises a ValueError if any of `names` is not in `valid_names`. `noun` describes them in the message."""
    for name in set(names) - set(valid_names):
        hint = format_name_suggestion(name, valid_names) or f"the model has {', '.join(valid_names) or 'none'}"
        raise ValueError(f"`{name}` is not an {noun}; {hint}")


def _specialize_program(
    blueprint: Blueprint, included_inputs: Sequence[str], shapes: Mapping[str, Sequence[int]]
) -> Program:
    """Returns the checked program whose only optional inputs are `included_inputs`.

    An open input that is not in `shapes` has the shape that was last passed for it.
    """
    _validate_names(included_inputs, blueprint.binder.inputs, "input")
    partners, open_inputs = blueprint.binder.partners, dict(blueprint.open_inputs)
    passed = {
        name: shape
        for name, shape in blueprint.passed_inputs.items()
        if name in included_inputs and name in open_inputs
    }
    shared = {partners[name]: shape for name, shape in shapes.items() if partners.get(name) in open_inputs}
    return blueprint.specialize_for_export(
        get_absent_inputs(blueprint, included_inputs), {**passed, **shared, **shapes}
    )


def _read_weights(model: Model) -> dict[str, np.ndarray]:
    """Returns the parameters and buffers of `model` in evaluation mode as NumPy arrays, with floats as float32."""
    keys = (p.key for p in model._blueprint.program.parameters)
    state = (x.detach().cpu() for x in model._read_evaluation_state())
    return {key: (x.float() if x.is_floating_point() else x).numpy() for key, x in zip(keys, state, strict=True)}


def _convert_fixed_graph(graph: Graph, program: Program) -> InterpreterInputs:
    """Returns the structure of `graph` as interpreter inputs for `program`. Raises an error if they do not match."""
    if not isinstance(graph, Graph):
        raise TypeError(f"`graph` must be an mpcompile.Graph, not {type(graph).__name__}")
    requirements = find_structure_requirements(program)
    endpoints = requirements.edge_sets.get("edges", requirements.node_sets[:1] * 2)
    if (
        not endpoints
        or set(requirements.node_sets) != set(endpoints)
        or (requirements.edge_sets and "edges" not in requirements.edge_sets)
    ):
        raise ValueError(f"a `Graph` gives `edges` and its nodes, but {program.name} is built on other sets")
    sizes = graph.num_nodes if isinstance(graph.num_nodes, tuple) else (graph.num_nodes,) * 2
    if endpoints[0] == endpoints[1] and sizes[0] != sizes[1]:
        raise ValueError(f"`graph` is bipartite, but {program.name} is exported for one node set")
    counts = dict(zip(endpoints, sizes, strict=True))
    batch = {
        name: np.zeros(n, np.int64) if graph.batch is None else graph.batch.cpu().numpy() for name, n in counts.items()
    }
    edges = {"edges": graph.edge_index.cpu().numpy()} if requirements.edge_sets else {}
    return InterpreterInputs(counts, edges, batch=batch, num_graphs=graph.num_graphs)


def export_onnx(
    model: Model,
    path: str | os.PathLike[str],
    target: str = "cpu",
    *,
    inputs: str | Iterable[str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    graph: Graph | None = None,
    float16: bool = False,
    include_source: bool = False,
) -> None:
    """Writes `model` in evaluation mode to `path`, for any number of nodes, edges and graphs, or for one `graph`.

    `inputs` names the optional inputs to keep; the others take their defaults. With None, the file keeps each one that
    the model has been called with or that a parameter needs. `shapes` has the feature shapes of inputs that the
    hyperparameters leave open. For the target "gpu", `float16` applies to weights and products; inputs, outputs and
    sums stay float32. The metadata holds the spec's hash, and its text only with `include_source`. Weights over 2 GB
    go into a second file, `path` with ".data" added. Nothing is replaced until onnxruntime has matched `model` on the
    new file.
    """
    if not isinstance(model, Model):
        raise TypeError(f"`export_onnx` takes a model of a loaded spec, not {type(model).__name__}")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`export_onnx(model, path)` needs no example inputs, but `path` is a {type(path).__name__}")
    blueprint, path = model._blueprint, Path(path)
    if inputs is None:
        inputs = select_default_inputs(blueprint, shapes or {})
    included_inputs = [inputs] if isinstance(inputs, str) else list(inputs)
    with TracebackSuppressor():
        checked_program = _specialize_program(blueprint, included_inputs, shapes or {})
    program, weights = (
        merge_bipartite_node_sets(checked_program, included_inputs).specialize_mode(False),
        _read_weights(model),
    )
    structure = None if graph is None else _convert_fixed_graph(graph, program)
    exported = build_model(program, weights, target, float16=float16, graph=structure)
    precision = "float16" if float16 else "float32"
    add_metadata(
        exported, blueprint.instance, checked_program, program, include_source, target=target, precision=precision
    )
    with tempfile.TemporaryDirectory() as directory:
        temporary_paths = save_model(exported, Path(directory, path.name or "model"))
        ExportVerifier(model, program, weights, structure, float16).verify_file(exported, temporary_paths[-1])
        for temporary_path in temporary_paths:
            write_atomically(
                path if temporary_path is temporary_paths[-1] else path.with_name(temporary_path.name),
                temporary_path.read_bytes(),
            )
