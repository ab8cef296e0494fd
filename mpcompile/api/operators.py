"""Registers a whole program as one PyTorch operator, which is opaque to `torch.compile` and `torch.export`.

Importing this module registers the operator. Its first argument holds the program, so a saved graph needs no spec.
`.pt2` files store the operators' names, their parameter names and the encoding of the plan, so these must not change.
"""

import base64
import json
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._library.fake_impl import allocate_size
from torch._subclasses import FakeTensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import SequenceKey, register_pytree_node

from mpcompile.api.backend_registry import get_backend_package, get_program_runner
from mpcompile.api.residuals import Residuals
from mpcompile.ir import Program, Value
from mpcompile.ir.serial import from_json, to_json
from mpcompile.runtime.binding import GRAPH_COUNT_KEY
from mpcompile.runtime.index_validation import as_index_array
from mpcompile.runtime.input_conversion import (
    INTEGER_TYPES,
    as_count,
    as_edge_index,
    as_index,
    get_default_compute_type,
)
from mpcompile.runtime.structure_cache import StructureSchema, get_structure_schema


class OperatorPlan(NamedTuple):
    """The program that the operator runs, and the meaning of its `tensors` and `counts` arguments.

    `tensors` holds the program's inputs and parameters, then the indices, then the seed if one is needed.
    """

    program: Program
    backend: str
    schema: StructureSchema
    has_index: tuple[bool, ...]
    """For each index argument of `schema`, whether the call passed it."""
    count_keys: tuple[str, ...]
    """For each entry of the operator's `counts`, the node set's name or `GRAPH_COUNT_KEY`."""

    @property
    def leaf_count(self) -> int:
        """The number of the program's input tensors, parameters and buffers."""
        return sum(program_input.value.dtype != "domain" for program_input in self.program.inputs) + len(
            self.program.parameters
        )

    def get_indices(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        """Returns the tensor in `tensors` for each index argument of `schema`, or None where it was omitted."""
        rest = iter(tensors[self.leaf_count :])
        return [next(rest) if is_present else None for is_present in self.has_index]


@lru_cache(maxsize=256)
def encode_plan(plan: OperatorPlan) -> str:
    """Returns `plan` as compressed, Base64-encoded JSON, which is the operator's first argument."""
    program = to_json(replace(plan.program, bindings=(), locations={}))
    parts = [program, plan.backend, plan.schema.edges, plan.schema.batches, plan.has_index, plan.count_keys]
    return base64.b64encode(zlib.compress(json.dumps(parts).encode())).decode()


@lru_cache(maxsize=256)
def _decode_plan(encoded_plan: str) -> OperatorPlan:
    program, backend, edges, batches, has_index, count_keys = json.loads(
        zlib.decompress(base64.b64decode(encoded_plan))
    )
    schema = get_structure_schema(tuple(map(tuple, edges)), tuple(map(tuple, batches)))
    return OperatorPlan(from_json(program), backend, schema, tuple(has_index), tuple(count_keys))


@lru_cache(maxsize=256)
def _get_runner(encoded_plan: str, device_type: str) -> Any:
    return get_program_runner(_decode_plan(encoded_plan).program, _decode_plan(encoded_plan).backend, device_type)


@contextmanager
def _enable_autograd(device: torch.device, enabled: bool = True) -> Iterator[None]:
    """Sets the gradient mode to `enabled` inside an operator, and disables autocast on `device`.

    An operator runs with autograd's dispatch keys excluded. Leaving inference mode includes them again.
    """
    with torch.inference_mode(False), torch.set_grad_enabled(enabled), torch.autocast(device.type, enabled=False):
        yield


def _make_leaf(x: Tensor) -> Tensor:
    """Returns `x` detached, as a leaf of a new autograd graph.

    An inference tensor is copied, since it cannot be saved. An integer tensor is also copied, since the eager back end
    stores indices on its autograd nodes, where the caller's later writes would change them.
    """
    return x.detach().clone() if x.is_inference() or not x.is_floating_point() else x.detach()


def _execute_plan(
    encoded_plan: str,
    tensors: Sequence[Tensor],
    counts: Sequence[int],
    device: torch.device,
    grad_indices: Collection[int],
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """Runs the plan and returns its leaves and results, with an autograd graph from the leaves at `grad_indices`.

    A saved graph may be called with any arguments, so every tensor is validated again.
    """
    plan, runner = _decode_plan(encoded_plan), _get_runner(encoded_plan, device.type)
    sizes = {key: as_count(n, key or "num_graphs") for key, n in zip(plan.count_keys, counts, strict=True)}
    num_graphs = sizes.pop(GRAPH_COUNT_KEY, None)
    named_indices = zip(plan.schema.argument_names, plan.get_indices(tensors), strict=True)
    indices = [
        x if x is None else as_index_array(_as_index(x, name, plan.schema), name, device) for name, x in named_indices
    ]
    structure = plan.schema.get_structure(plan.schema.infer_missing_counts(sizes, indices), num_graphs, indices, device)
    leaves = [_make_leaf(x) if grad_indices else x.detach() for x in tensors[: plan.leaf_count]]
    if not runner.accepts_unconverted(structure, leaves, device):
        input_count = len(runner.input_names)
        leaves = runner.validate_and_cast_inputs(structure, leaves[:input_count], leaves[input_count:], device)[0]
    runner.clone_updated_buffers(leaves)
    for i in grad_indices:
        leaves[i].requires_grad_()
    return leaves, runner.executable(structure, int(tensors[-1]) if runner.needs_seed else 0, *leaves)


def _as_index(x: Tensor, name: str, schema: StructureSchema) -> Tensor:
    """Returns the argument `name` as an int64 tensor, and checks its shape if `schema` lists it as an edge index."""
    return as_edge_index(x, name) if name in schema.argument_names[: len(schema.edges)] else as_index(x, name)


def _detach_results(tensors: Sequence[Tensor], encoded_plan: str, device: torch.device) -> list[Tensor]:
    """Returns `tensors` detached, contiguous and without aliases, since a compiler may overwrite them.

    The results of generated kernels have no aliases, so only those of the `torch` back end are copied.
    """
    if get_backend_package(_decode_plan(encoded_plan).backend, device.type) != "torch":
        return [x.detach().contiguous() for x in tensors]
    return [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]


def _get_gradient_edges(tensors: Sequence[Tensor]) -> list[GradientEdge | None]:
    return [get_gradient_edge(x) if x.requires_grad else None for x in tensors]


class _BackwardGraph(NamedTuple):
    """The autograd nodes of one call of `run`, without the tensors that they saved."""

    plan: str
    leaves: list[GradientEdge | None]
    results: list[GradientEdge | None]
    residuals: Residuals


_backward_graphs: WeakKeyDictionary[torch.UntypedStorage, _BackwardGraph] = WeakKeyDictionary()
"""Keyed by the storage of the call's residual buffer. Without an entry, `gradients` repeats the forward pass."""


@torch.library.custom_op("mpcompile::run", mutates_args=())
def run(plan: str, tensors: list[Tensor], counts: list[int], device: torch.device, wanted: list[int]) -> list[Tensor]:
    """Runs `plan`, and returns the outputs, the buffers' new values and the residual buffer.

    `wanted` lists the indices of the `tensors` that need gradients. Saved programs pass these arguments by name, so the
    names must not change.
    """
    if not wanted:
        with _enable_autograd(device, False):
            results = _execute_plan(plan, tensors, counts, device, ())[1]
        return [*_detach_results(results, plan, device), torch.empty(0, dtype=torch.uint8, device=device)]
    tensors, residuals = [x.contiguous() for x in tensors], Residuals()
    with _enable_autograd(device), residuals.record_saved_tensors():
        leaves, results = _execute_plan(plan, tensors, counts, device, wanted)
        graph = _BackwardGraph(plan, _get_gradient_edges(leaves), _get_gradient_edges(results), residuals)
    outputs = [*_detach_results(results, plan, device), residuals.extract_buffer(tensors, device)]
    for i in wanted:
        # The graph holds its leaves, and must not keep the memory of the caller's tensors alive.
        leaves[i].data = leaves[i].new_empty(()).expand(leaves[i].shape)
    _backward_graphs[outputs[-1].untyped_storage()] = graph
    return outputs


@run.register_fake
def _create_fake_outputs(
    encoded_plan: str, tensors: list[Tensor], counts: list[int], device: torch.device, wanted: list[int]
) -> list[Tensor]:
    plan = _decode_plan(encoded_plan)
    sizes, indices = dict(zip(plan.count_keys, counts, strict=True)), plan.get_indices(tensors)
    edges = {part[0]: x.shape[1] for part, x in zip(plan.schema.edges, indices, strict=False) if x is not None}
    if not any(plan.has_index[len(edges) :]):
        sizes.setdefault(GRAPH_COUNT_KEY, 1)
    counts_by_category: dict[str, dict[str, Any]] = {"nodes": sizes, "graphs": sizes, "edges": edges}
    float_type = next((x.dtype for x in tensors if x.is_floating_point()), get_default_compute_type())

    @cache
    def get_row_count(domain: Value) -> Any:
        size = (
            counts_by_category[domain.info.category].get(domain.attrs.get("name", GRAPH_COUNT_KEY))
            if domain.info.is_input
            else None
        )
        return torch.library.get_ctx().new_dynamic_size() if size is None else size

    def create_fake_result(y: Value) -> Tensor:
        if y.dtype == "domain":
            return torch.empty((2, get_row_count(y)), dtype=torch.int64, device=device)
        shape = (get_row_count(y.domain), *y.shape) if y.domain else y.shape
        return torch.empty(shape, dtype=INTEGER_TYPES.get(y.dtype, float_type), device=device)

    # Unlike `new_dynamic_size`, this breaks no graph without `fullgraph=True`. No user code reads the buffer's size.
    shape_env = tensors[0].fake_mode.shape_env if wanted and isinstance(tensors[0], FakeTensor) else None
    byte_count = allocate_size(shape_env) if shape_env else 0
    return [*map(create_fake_result, plan.program.roots), torch.empty(byte_count, dtype=torch.uint8, device=device)]


class _Derivative(NamedTuple):
    """Describes one vector-Jacobian product."""

    input_indices: list[int]
    """The indices of the inputs whose gradients it returns."""
    output_indices: list[int]
    """The indices of the outputs that have a cotangent."""


def _parse_derivatives(derivatives_json: str) -> list[_Derivative]:
    return [_Derivative(*x) for x in json.loads(derivatives_json)]


def _compute_vjp(
    derivative: _Derivative,
    inputs: Sequence[GradientEdge | None],
    outputs: Sequence[GradientEdge | None],
    cotangents: Sequence[Tensor],
    tensors: Sequence[Tensor],
    create_graph: bool = False,
) -> list[Tensor]:
    """Returns the gradients of `tensors` at `derivative.input_indices`, whose autograd edges are in `inputs`."""
    pairs = [(outputs[i], g) for i, g in zip(derivative.output_indices, cotangents, strict=True) if outputs[i]]
    sources: list[Any] = [inputs[i] for i in derivative.input_indices]
    roots: list[Any] = [edge for edge, _ in pairs]
    results = torch.autograd.grad(
        roots, sources, [g for _, g in pairs], retain_graph=True, create_graph=create_graph, allow_unused=True
    )
    return [
        tensors[i].new_zeros(tensors[i].shape) if g is None else g
        for i, g in zip(derivative.input_indices, results, strict=True)
    ]


def _recompute_gradients(
    plan: str, tensors: list[Tensor], counts: list[int], derivatives: list[_Derivative]
) -> list[Tensor]:
    """Returns the result of `gradients` by repeating the forward pass."""
    start = len(tensors) - sum(len(x.output_indices) for x in derivatives)
    grad_indices = {i for x in derivatives for i in x.input_indices}
    leaves, results = _execute_plan(plan, tensors[:start], counts, tensors[-1].device, grad_indices & {*range(start)})
    inputs = [*leaves, *tensors[len(leaves) : start]]
    inputs += [_make_leaf(x).requires_grad_(i in grad_indices) for i, x in enumerate(tensors[start:], start)]
    edges = _get_gradient_edges(inputs)
    for derivative in derivatives:
        cotangents = inputs[start : (start := start + len(derivative.output_indices))]
        is_last = derivative is derivatives[-1]
        results = _compute_vjp(derivative, edges, _get_gradient_edges(results), cotangents, inputs, not is_last)
    return list(results)


@torch.library.custom_op("mpcompile::gradients", mutates_args=())
def gradients(plan: str, tensors: list[Tensor], counts: list[int], buffer: Tensor, derivatives: str) -> list[Tensor]:
    """Returns the result of the last of `derivatives`, a JSON list in which each differentiates its predecessor.

    The first differentiates `run`, which returned `buffer`. `tensors` are those of `run`, then the cotangents of each
    derivative in order.
    """
    chain, storage = _parse_derivatives(derivatives), buffer.untyped_storage()
    # The entry is removed while it is in use, so a concurrent call repeats the forward pass.
    graph = _backward_graphs.pop(storage, None)
    with _enable_autograd(buffer.device):
        if graph and graph.plan == plan and len(chain) == 1 and all(graph.leaves[i] for i in chain[0].input_indices):
            start = len(tensors) - len(chain[0].output_indices)
            with graph.residuals.restore_saved_tensors([x.detach().contiguous() for x in tensors[:start]], buffer):
                results = _compute_vjp(chain[0], graph.leaves, graph.results, tensors[start:], tensors)
        else:
            results = _recompute_gradients(plan, tensors, counts, chain)
    if graph:
        _backward_graphs[storage] = graph
    # Gradients may be views of each other or of a cotangent.
    pairs = zip(chain[-1].input_indices, results, strict=True)
    return [g.detach().to(tensors[i].dtype, copy=True, memory_format=torch.contiguous_format) for i, g in pairs]


@gradients.register_fake
def _create_fake_gradients(
    plan: str, tensors: list[Tensor], counts: list[int], buffer: Tensor, derivatives: str
) -> list[Tensor]:
    return [tensors[i].new_empty(tensors[i].shape) for i in _parse_derivatives(derivatives)[-1].input_indices]


def _save_context(ctx: Any, inputs: Any, buffer: Tensor, derivatives: list[_Derivative]) -> None:
    ctx.plan, tensors, ctx.counts, *_ = inputs
    ctx.derivatives = derivatives
    ctx.save_for_backward(buffer, *tensors)
    ctx.set_materialize_grads(False)


def _run_backward(ctx: Any, cotangents: list[Tensor | None]) -> tuple[Any, ...]:
    """Returns the input gradients of `run` or `gradients`, whose first three arguments are the same."""
    buffer, *tensors = ctx.saved_tensors
    input_indices = [i for i, needed in enumerate(ctx.needs_input_grad[1]) if needed]
    present = {i: g for i, g in enumerate(cotangents) if g is not None and g.is_floating_point()}
    derivatives = json.dumps([*ctx.derivatives, _Derivative(input_indices, list(present))])
    results = gradients(ctx.plan, [*tensors, *present.values()], ctx.counts, buffer, derivatives) if present else []
    by_index = dict(zip(input_indices, results, strict=False))
    # PyTorch treats an empty list argument as a list of tensors, whose gradient must also be a list.
    rest: list[Any] = [[] if needed == [] else None for needed in ctx.needs_input_grad[2:]]
    return None, [by_index.get(i) for i in range(len(tensors))], *rest


run.register_autograd(
    _run_backward, setup_context=lambda ctx, inputs, output: _save_context(ctx, inputs, output[-1], [])
)
gradients.register_autograd(
    _run_backward,
    setup_context=lambda ctx, inputs, output: _save_context(ctx, inputs, inputs[3], _parse_derivatives(inputs[4])),
)


class ExportedOutputs(tuple[Tensor, ...]):
    """A tuple of outputs with named attributes, for exported programs.

    A saved program cannot refer to a model's generated named tuple class. `.pt2` files store this class as
    "mpcompile.Outputs".
    """

    _names: list[str]

    def __new__(cls, outputs: Iterable[Tensor], names: Iterable[str] = ()) -> "ExportedOutputs":
        self = super().__new__(cls, outputs)
        self._names = list(names)
        vars(self).update(zip(self._names, self, strict=False))
        return self


register_pytree_node(
    ExportedOutputs,
    lambda outputs: (list(outputs), outputs._names),
    ExportedOutputs,
    serialized_type_name="mpcompile.Outputs",
    flatten_with_keys_fn=lambda outputs: ([(SequenceKey(i), y) for i, y in enumerate(outputs)], outputs._names),
)
