"""Converts interpreter inputs to the arguments of a module or the inputs of an ONNX model."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from mpcompile.backends.onnx import get_eigen_inputs
from mpcompile.ir import InterpreterInputs, Program
from mpcompile.ir.interpret import evaluate_values
from mpcompile.runtime.binding import Binder
from mpcompile.runtime.signature import Signature, derive_signature


def _get_arguments(signature: Signature, feed: InterpreterInputs) -> dict[str, Any]:
    tables: dict[str, Any] = {
        "input": feed.inputs,
        "edges": feed.edges,
        "batch": {name: feed.get_batch(name) for name in feed.num_nodes},
        "num_nodes": feed.num_nodes,
        "num_graphs": {"": feed.num_graphs},
    }
    return {x.name: tables[x.role][x.ir_name] for x in signature.arguments if x.ir_name in tables[x.role]}


def get_program_arguments(program: Program, feed: InterpreterInputs) -> dict[str, Any]:
    """Returns the arrays and counts in `feed`, keyed by the argument names of `program`."""
    return _get_arguments(derive_signature(program), feed)


def get_module_arguments(binder: Binder, feed: InterpreterInputs) -> dict[str, Any]:
    """Returns the module's arguments that correspond to `feed`, the inputs of a program exported from it.

    That program may have merged the two node sets of a bipartite layer, or dropped sets that evaluation mode does not
    read.
    """
    signature, first_set = binder.signature, next(iter(feed.num_nodes), None)
    senders = (
        binder.bipartite_node_sets[0]
        if binder.bipartite_node_sets and binder.bipartite_node_sets[0] in feed.num_nodes
        else first_set
    )
    node_sets = {name: name if name in feed.num_nodes else senders for name in signature.node_sets}
    counts = {name: feed.num_nodes[source] for name, source in node_sets.items() if source}
    batch = {name: feed.get_batch(source) for name, source in node_sets.items() if source}
    edges = {x.ir_name: np.zeros((2, 0), np.int64) for x in signature.get_arguments("edges")} | dict(feed.edges)
    arguments = _get_arguments(signature, replace(feed, num_nodes=counts, batch=batch, edges=edges))
    return arguments | (
        {"size": tuple(counts.get(name) for name in binder.bipartite_node_sets)} if binder.bipartite_node_sets else {}
    )


def get_onnx_inputs(model: onnx.ModelProto, program: Program, feed: InterpreterInputs) -> dict[str, np.ndarray]:
    """Returns the array for each input of `model`, which was exported from `program`, computed from `feed`."""
    program = program.specialize_mode(False)
    eigen_values = get_eigen_inputs(program)
    arrays = {"seed": feed.seed, **get_program_arguments(program, feed)}
    arrays |= dict(zip(eigen_values, evaluate_values(list(eigen_values.values()), feed), strict=True))
    types = {x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in model.graph.input}
    return {name: np.array(arrays[name], dtype, order="C") for name, dtype in types.items()}
