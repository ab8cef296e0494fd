"""Evaluates at export time the nodes that depend only on constants, such as a fixed graph."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from mpcompile.backends.onnx.graph_builder import OnnxGraphBuilder, SubgraphEmitter, iter_node_inputs, prune_dead_nodes
from mpcompile.backends.onnx.serialization import make_model_proto

_UNFOLDED_OPERATORS = ("Expand", "Unsqueeze", "Reshape", "Transpose", "Loop", "SequenceConstruct")
"""The operators whose results are not stored, since they duplicate their operands or may not be tensors."""


def evaluate_constants(g: OnnxGraphBuilder, names: Sequence[str]) -> list[np.ndarray]:
    """Returns the values of the tensors `names`, which must depend on no input, by running onnxruntime."""
    model = make_model_proto(g.graph_stack[0], "constants", [], list(map(helper.make_empty_tensor_value_info, names)))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return list(
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(names, {})
    )


def emit_or_fold_if(
    g: OnnxGraphBuilder,
    condition: str,
    types: Sequence[onnx.TypeProto],
    then_branch: SubgraphEmitter,
    else_branch: SubgraphEmitter,
) -> Sequence[str]:
    """Emits an `If` and returns its results. If `condition` is constant, emits only the branch that it selects."""
    if condition in g.model.constant_tensors:
        return then_branch(g) if evaluate_constants(g, [condition])[0] else else_branch(g)
    return g.emit_if(condition, types, then_branch, else_branch)


def fold_constants(g: OnnxGraphBuilder, dynamic_inputs: Collection[str], outputs: Sequence[str]) -> None:
    """Replaces the nodes that `outputs` need, and that depend on none of `dynamic_inputs`, with their results."""
    dynamic_tensors, constant_producers = {*dynamic_inputs, *outputs}, dict[str, onnx.NodeProto]()
    pending: list[str] = []
    for node in prune_dead_nodes(g.nodes, outputs):
        if dynamic_tensors.isdisjoint([*iter_node_inputs(node), *node.output]):
            constant_producers.update(dict.fromkeys(node.output, node))
        else:
            dynamic_tensors.update(node.output)
            pending += iter_node_inputs(node)
    folded: dict[str, None] = {}
    while pending:
        if producer := constant_producers.pop(name := pending.pop(), None):
            if producer.op_type in _UNFOLDED_OPERATORS or len(producer.output) > 1:
                pending += iter_node_inputs(producer)
            else:
                folded[name] = None
    if folded:
        g.model.arrays.update(zip(folded, evaluate_constants(g, list(folded)), strict=True))
        g.nodes = [node for node in g.nodes if node.output[0] not in folded]
