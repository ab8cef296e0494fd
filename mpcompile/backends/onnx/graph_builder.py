"""Builds ONNX graphs. A tensor is represented by its name."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from mpcompile.ir import Value
from mpcompile.ir.traversal import topological_sort

NUMPY_DTYPES: dict[str, Any] = {
    "float": np.float32,
    "half": np.float16,
    "double": np.float64,
    "int": np.int64,
    "int32": np.int32,
    "uint64": np.uint64,
    "uint8": np.uint8,
    "bool": np.bool_,
}
ONNX_DTYPES = {name: helper.np_dtype_to_tensor_dtype(np.dtype(x)) for name, x in NUMPY_DTYPES.items()}

OnnxEmitter = Callable[..., str]
"""`emitter(builder, value, *operands)` adds the nodes for `value` and returns its tensor.

A domain is represented by its row count, an int64 tensor of shape `[1]`.
"""

SubgraphEmitter = Callable[["OnnxGraphBuilder"], Sequence[str]]
"""A function that adds nodes to a builder and returns the tensors of their results."""

TypedTensor = tuple[str, onnx.TypeProto]


def make_tensor_type(dtype: str, shape: Sequence[int | str | None] | None) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(ONNX_DTYPES[dtype], shape)


def iter_node_inputs(node: onnx.NodeProto) -> Iterator[str]:
    """Yields the tensors that `node` reads, including those that its subgraphs read."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from iter_node_inputs(inner)


def prune_dead_nodes(nodes: Sequence[onnx.NodeProto], results: Iterable[str]) -> list[onnx.NodeProto]:
    """Returns the `nodes` that the tensors `results` depend on, in their original order."""
    live, live_nodes = set(results), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.output):
            live.update(iter_node_inputs(node))
            live_nodes.append(node)
    return live_nodes[::-1]


@dataclass
class ModelState:
    """The state that the builders of a model's main graph and of its subgraphs share."""

    labels: Mapping[Value, str] = field(default_factory=dict)
    """The name that the spec gives each value."""
    used_names: set[str] = field(default_factory=set)
    counters: dict[str, Iterator[int]] = field(default_factory=lambda: defaultdict(lambda: itertools.count(1)))
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    literals: dict[Any, str] = field(default_factory=dict)
    constant_tensors: set[str] = field(default_factory=set)
    """The initializers, and the tensors that depend only on them."""
    depths: dict[str, int] = field(default_factory=dict)
    """The nesting depth of the graph that defines each tensor."""
    index_error_counts: list[str] = field(default_factory=list)
    """The tensors that count invalid indices which raised no error, and must turn the outputs into NaN."""

    def make_unique_name(self, stem: str) -> str:
        """Returns an unused tensor name, `stem` or `stem` with a number, and reserves it."""
        name = stem
        while name in self.used_names:
            name = f"{stem}_{next(self.counters[stem])}"
        self.used_names.add(name)
        return name


class OnnxGraphBuilder:
    """The builder of one graph or subgraph. `g.Add(x, 1.0)` adds a node, or reuses an equal one.

    Inputs that are not tensor names become constants. A node is hoisted out of every loop that it does not depend on,
    and a node on constants is hoisted out of branches too.
    """

    def __init__(
        self, emitters: Mapping[str, OnnxEmitter], outer: OnnxGraphBuilder | None = None, is_branch: bool = False
    ) -> None:
        self.emitters = emitters
        self.model: ModelState = outer.model if outer else ModelState()
        self.graph_stack: list[OnnxGraphBuilder] = [*outer.graph_stack, self] if outer else [self]
        self.min_hoist_depth: int = outer.min_hoist_depth if outer and not is_branch else len(self.graph_stack) - 1
        self.name_scope: str = outer.name_scope if outer else "inputs"
        self.nodes: list[onnx.NodeProto] = []
        self.node_cache: dict[Any, list[str]] = {}
        self.tensors: dict[Value, str] = {}
        """The tensor of each value that has been emitted."""
        self.row_axes = "N"
        """One letter for each axis that precedes the feature axes of a value with a domain."""
        self.axis_sizes: dict[str, str] = {}
        """The length of each row axis, where it is not the row count of the whole domain."""
        self.varying_axes: dict[Value, str] = {}
        """For a value that has length 1 along some row axes, the other row axes."""

    def __getattr__(self, op: str) -> Callable[..., str]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self._add_single_output_node, op)

    def _add_single_output_node(self, op: str, *inputs: Any, **attrs: Any) -> str:
        return self.add_node(op, inputs, **attrs)[0]

    def add_node(
        self, op: str, inputs: Sequence[Any], output_count: int = 1, label: str = "", **attrs: Any
    ) -> list[str]:
        """Adds an `op` node to the outermost graph that can hold it, or reuses an equal one. Returns its outputs."""
        input_names = [x if isinstance(x, str) else self.add_constant(x) for x in inputs]
        key = (op, *input_names, repr(attrs))
        for graph in self.graph_stack:
            if key in graph.node_cache:
                return graph.node_cache[key]
        is_constant = self.model.constant_tensors.issuperset(input_names) and not op.startswith("Sequence")
        owner = self.graph_stack[
            0 if is_constant else max(self.min_hoist_depth, *(self.model.depths.get(x, 0) for x in input_names))
        ]
        results = owner.node_cache[key] = owner.append_node(
            op, input_names, output_count, label or f"{self.name_scope}/{op}", **attrs
        )
        self.model.constant_tensors.update(results if is_constant else ())
        return results

    def emit_cached(self, key: Any, emit_subgraph: SubgraphEmitter) -> list[str]:
        """Returns the results of `emit_subgraph`, which is called only if `key` is not yet cached.

        `add_node` does not deduplicate branches and loops.
        """
        for graph in self.graph_stack:
            if key in graph.node_cache:
                return graph.node_cache[key]
        return self.node_cache.setdefault(key, list(emit_subgraph(self)))

    def append_node(self, op: str, inputs: Sequence[str], output_count: int, label: str, **attrs: Any) -> list[str]:
        """Appends an `op` node to this graph, without hoisting or deduplication, and returns its outputs."""
        results = [self.declare_tensor(label) for _ in range(output_count)]
        self.nodes.append(helper.make_node(op, inputs, results, results[0], **attrs))
        return results

    def declare_tensor(self, stem: str) -> str:
        """Returns a new tensor name based on `stem`, and records that this graph defines it."""
        name = self.model.make_unique_name(stem)
        self.model.depths[name] = len(self.graph_stack) - 1
        return name

    def add_constant(self, data: Any, dtype: str | None = None, name: str | None = None) -> str:
        """Returns the initializer that holds `data`. Without `dtype`, floats become float32 and integers int64."""
        array, model = np.asarray(data), self.model
        with np.errstate(over="ignore"):
            array = np.asarray(
                array, NUMPY_DTYPES[dtype or {"f": "float", "b": "bool"}.get(array.dtype.kind, "int")], "C"
            )
        key = name or (array.dtype, array.shape, array.tobytes())
        if key not in model.literals:
            model.literals[key] = unique_name = model.make_unique_name(name or f"{self.name_scope}/constant")
            model.arrays[unique_name] = array
            model.constant_tensors.add(unique_name)
        return model.literals[key]

    def set_name_scope(self, value: Value) -> None:
        """Makes the spec's name for `value`, or else its op, the prefix of the names of subsequent nodes."""
        self.name_scope = self.model.labels.get(value, value.op)

    def emit_values(self, roots: Sequence[Value]) -> list[str]:
        """Adds the nodes that compute `roots` from the values already in `tensors`, and returns their tensors."""
        scope = self.name_scope
        for value in topological_sort(roots, self.tensors):
            if value not in self.tensors:
                self.set_name_scope(value)
                self.tensors[value] = self.emitters[value.op](self, value, *map(self.tensors.get, value.args))
        self.name_scope = scope
        return [self.tensors[root] for root in roots]

    def count_row_axes(self, y: Value) -> int:
        """Returns the number of axes that precede the feature axes in the tensor of `y`."""
        return len(self.row_axes) * y.num_row_dims

    def get_varying_axes(self, y: Value) -> str:
        """Returns the letters of the row axes along which the tensor of `y` has full length."""
        return self.varying_axes.get(y, self.row_axes * y.num_row_dims)

    def get_axis_size(self, y: Value, axis: str) -> str:
        """Returns the tensor that holds the full length of the row axis `axis` of `y`."""
        return self.axis_sizes.get(axis) or self.tensors[y.row_domain]

    def emit_shape(self, y: Value) -> str:
        """Returns the run-time shape of the tensor of `y`."""
        leading = [
            self.get_axis_size(y, axis) if axis in self.get_varying_axes(y) else [1]
            for axis in self.row_axes * y.num_row_dims
        ]
        return self.concat_shape([*leading, list(y.shape)])

    def concat_shape(self, parts: Sequence[str | list[int]]) -> str:
        """Returns one int64 vector that concatenates `parts`, which are tensors or Python lists."""
        merged: list[str] = []
        for is_tensor, run in itertools.groupby(filter(None, parts), lambda part: isinstance(part, str)):
            items: list[Any] = list(run)
            merged += items if is_tensor else [self.add_constant(np.concatenate(items), "int")]
        return (
            self.Concat(*merged, axis=0) if len(merged) > 1 else merged[0] if merged else self.add_constant([], "int")
        )

    def cast(self, x: str, dtype: str) -> str:
        return self.Cast(x, to=ONNX_DTYPES[dtype])

    def reshape(self, x: str, shape: Any, label: str = "") -> str:
        """Returns `x` reshaped to `shape`, in which 0 is a literal length, by a node named `label`.

        onnxruntime merges a plain `Reshape` into the next one, but not this one, so it can serve as a check.
        """
        return self.add_node("Reshape", [x, shape], label=label, allowzero=1)[0]

    def emit_full(self, shape: str, number: float, dtype: str) -> str:
        """Returns a tensor of `shape` and `dtype` that is filled with `number`."""
        return self.Expand(self.add_constant(number, dtype), shape)

    def emit_length(self, x: str) -> str:
        """Returns the length of the first axis of `x`, with shape `[1]`."""
        return self.Shape(x, end=1)

    def to_scalar(self, count: str) -> str:
        """Returns `count`, which has shape `[1]`, as a scalar."""
        return self.Squeeze(count, [0])

    def arange(self, stop: str, start: str | None = None, dtype: str = "int") -> str:
        """Returns the integers from `start`, by default 0, up to `stop`. Both bounds have shape `[1]`."""
        # onnxruntime propagates a static size through `Cast` and `Squeeze`, and then treats it as an int64.
        stop = self.to_scalar(stop) if dtype == "int" else self.ReduceMax(self.cast(stop, dtype), keepdims=0)
        return self.Range(
            self.to_scalar(start) if start else self.add_constant(0, dtype), stop, self.add_constant(1, dtype)
        )

    def find_nonzero(self, mask: str) -> str:
        """Returns the indices of the nonzero elements of the vector `mask`."""
        return self.Squeeze(self.NonZero(mask), [0])

    def count_true(self, mask: str) -> str:
        return self.ReduceSum(self.cast(mask, "int"), keepdims=0)

    def ceil_divide(self, x: Any, divisor: Any) -> str:
        return self.Div(self.Sub(self.Add(x, divisor), 1), divisor)

    def _build_subgraph(
        self, inputs: Sequence[TypedTensor], results: Sequence[str], types: Sequence[onnx.TypeProto]
    ) -> onnx.GraphProto:
        """Returns this builder's nodes as a subgraph with the given `inputs` and `results`.

        Each output of a subgraph must come from a separate node in it, so `Identity` nodes are added where needed.
        """
        local_outputs, outputs = {name for node in self.nodes for name in node.output}, []
        for x in results:
            outputs += [x] if x in local_outputs else self.append_node("Identity", [x], 1, f"{self.name_scope}/result")
            local_outputs.discard(x)
        return helper.make_graph(
            prune_dead_nodes(self.nodes, outputs),
            self.model.make_unique_name(f"{self.name_scope}/body"),
            list(itertools.starmap(helper.make_value_info, inputs)),
            list(map(helper.make_value_info, outputs, types)),
        )

    def emit_loop(
        self, trip_count: Any, states: Sequence[TypedTensor], body: Callable[..., Sequence[str]]
    ) -> list[str]:
        """Emits a `Loop` of at most `trip_count` iterations from the initial `states`, and returns the final states.

        `body(builder, iteration, *states)` returns the condition to continue, or "" for true, and then the next states.
        """
        inner, types = (
            OnnxGraphBuilder(self.emitters, self),
            [make_tensor_type("bool", []), *(state_type for _, state_type in states)],
        )
        iteration, *body_inputs = (inner.declare_tensor(f"{self.name_scope}/state") for _ in range(len(types) + 1))
        condition, *next_states = body(inner, iteration, *body_inputs[1:])
        inputs = [(iteration, make_tensor_type("int", [])), *zip(body_inputs, types, strict=True)]
        graph = inner._build_subgraph(inputs, [condition or body_inputs[0], *next_states], types)
        start = [trip_count if isinstance(trip_count, str) else self.add_constant(trip_count), self.add_constant(True)]
        return self.append_node(
            "Loop", [*start, *(x for x, _ in states)], len(states), f"{self.name_scope}/Loop", body=graph
        )

    def emit_if(self, condition: str, types: Sequence[onnx.TypeProto], *branches: SubgraphEmitter) -> list[str]:
        """Emits an `If` on `condition` whose then and else `branches` have the result `types`, and returns them."""
        graphs, label = [], f"{self.name_scope}/If"
        for branch in branches:
            inner = OnnxGraphBuilder(self.emitters, self, is_branch=True)
            inner.tensors = dict(self.tensors)
            graphs.append(inner._build_subgraph([], branch(inner), types))
        return self.append_node("If", [condition], len(types), label, then_branch=graphs[0], else_branch=graphs[1])


class ChunkAccumulator:
    """Collects the chunks that loops compute for several arrays, and concatenates them along `axis`."""

    def __init__(self, g: OnnxGraphBuilder, initial_types: Sequence[tuple[str, Sequence[int]]], axis: int) -> None:
        """Starts each array empty. `initial_types` has its dtype and its shape before the first chunk."""
        self.g, self.axis = g, axis
        self.sequences = [g.SequenceConstruct(g.add_constant(np.zeros(shape), dtype)) for dtype, shape in initial_types]
        self.types = [
            helper.make_sequence_type_proto(make_tensor_type(dtype, [None] * len(shape)))
            for dtype, shape in initial_types
        ]

    def append_chunks(
        self, trip_count: str, body: Callable[[OnnxGraphBuilder, str], Sequence[str]]
    ) -> ChunkAccumulator:
        """Emits a loop in which `body(builder, iteration)` returns the next chunk of each array. Returns `self`."""

        def emit_step(g: OnnxGraphBuilder, iteration: str, *sequences: str) -> list[str]:
            return ["", *map(g.SequenceInsert, sequences, body(g, iteration))]

        self.sequences = self.g.emit_loop(trip_count, list(zip(self.sequences, self.types, strict=True)), emit_step)
        return self

    def concat_chunks(self) -> list[str]:
        return [self.g.ConcatFromSequence(x, axis=self.axis) for x in self.sequences]
