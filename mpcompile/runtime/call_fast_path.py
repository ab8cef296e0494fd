"""The fast path for a call whose arguments have the same names and types as those of an earlier call.

On a small graph, binding arguments would cost more than the kernels. The fast path stores the position of each tensor
among the arguments. It makes the same checks as the binder but raises no errors: arguments that are invalid or need
conversion fall back to the binder.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcompile.runtime.binding import GRAPH_COUNT_KEY, Binder
from mpcompile.runtime.graph import Graph
from mpcompile.runtime.index_validation import CPU, as_index_array
from mpcompile.runtime.program_runner import ProgramRunner
from mpcompile.runtime.storage import is_in_memory
from mpcompile.runtime.structure import GraphStructure

_FAST_PATH_TYPES = {Tensor, torch.nn.Parameter, Graph, int, type(None)}
"""The argument types whose binding does not depend on their values."""
_INT64 = np.dtype(np.int64)


class CallFastPath:
    """Calls `runner` with arguments that are read by position. `positions` maps their names to those positions."""

    def __init__(self, binder: Binder, runner: ProgramRunner, positions: dict[str, int], device: torch.device) -> None:
        self.schema, self.runner, self.device, self.on_cpu = binder.schema, runner, device, device == CPU
        self.input_positions = [positions[name] for name in runner.input_names]
        self.graph_position: int | None = None
        """The position of the `Graph` argument that determines the whole structure, if there is one."""
        lengths = {key: positions[name] for name, key in reversed(binder.row_count_arguments) if name in positions}
        if binder.bipartite_node_sets and binder.bipartite_node_sets[0] in lengths:
            lengths.setdefault(binder.bipartite_node_sets[1], lengths[binder.bipartite_node_sets[0]])
        self.graph_input_position = lengths.pop(GRAPH_COUNT_KEY, None)
        self.num_graphs_position = next(
            (positions.get(name) for name, key in binder.count_arguments if key == GRAPH_COUNT_KEY), None
        )
        self.node_count_positions = list(lengths.items())
        self.edge_positions = [positions[name] for _, name, *_ in binder.schema.edges]
        self.batch_positions = [positions.get(name) for _, name in binder.schema.batches]

    def _read_index(self, x: Tensor, leading_shape: tuple[int, ...]) -> Any:
        """Returns `x` as an `Index`. Raises a TypeError unless it is int64 with the shape `(*leading_shape, n)`."""
        if not is_in_memory(x):
            raise TypeError
        if self.on_cpu:
            array = x.numpy()
            if array.dtype is _INT64 and array.ndim and array.shape[:-1] == leading_shape:
                return np.ascontiguousarray(array)
        elif x.dtype is torch.int64 and x.ndim and x.shape[:-1] == leading_shape:
            return as_index_array(x, "", self.device)
        raise TypeError

    def _get_structure(self, values: Sequence[Any]) -> GraphStructure | None:
        if self.graph_position is not None:
            return values[self.graph_position]._structures.get((self.schema, self.device))
        counts, indices, num_graphs = {}, [], None
        for key, position in self.node_count_positions:
            counts[key] = values[position].shape[0]
        for position in self.edge_positions:
            indices.append(self._read_index(values[position], (2,)))
        for batch_position in self.batch_positions:
            indices.append(batch_position if batch_position is None else self._read_index(values[batch_position], ()))
        if self.num_graphs_position is not None:
            num_graphs = values[self.num_graphs_position]
            if num_graphs < 0:
                return None
        elif self.graph_input_position is not None:
            num_graphs = values[self.graph_input_position].shape[0]
        return self.schema.get_structure(counts, num_graphs, indices, self.device)

    def __call__(self, values: Sequence[Any], state: list[Tensor]) -> list[Tensor] | None:
        """Returns the outputs for the argument `values` and `state`, or None if the call needs the binder."""
        tensors = []
        for position in self.input_positions:
            tensors.append(values[position])
        tensors += state
        try:
            structure = self._get_structure(values)
            if structure is None or not self.runner.accepts_unconverted(structure, tensors, self.device):
                return None
        except (TypeError, ValueError, IndexError, RuntimeError):
            return None
        return self.runner.run_validated(structure, tensors, state)


def create_fast_path(
    binder: Binder, runner: ProgramRunner, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device
) -> CallFastPath | None:
    """Returns a fast path for calls like the successful one with `args` and `kwargs`.

    Returns None if the fast path would not validate every one of these arguments.
    """
    values = [*args, *kwargs.values()]
    if not _FAST_PATH_TYPES.issuperset(map(type, values)):
        return None
    names = [*binder.names[: len(args)], *(binder.keywords[x] for x in kwargs)]
    positions = {name: i for i, name in enumerate(names) if values[i] is not None}
    for name, partner in binder.partners.items():
        if name in positions and partner in runner.input_names:
            positions.setdefault(partner, positions[name])
    graph = binder.sole_graph_argument
    if graph and type(values[positions[graph]]) is Graph and binder.structure_argument_names.isdisjoint(positions):
        structure_types: dict[str, type] = {graph: Graph}
    else:
        graph = None
        structure_types = {name: Tensor for _, name, *_ in (*binder.schema.edges, *binder.schema.batches)}
        structure_types |= {name: int for name, key in binder.count_arguments if key == GRAPH_COUNT_KEY}
    for name, position in positions.items():
        if not (
            isinstance(values[position], Tensor)
            if name in runner.input_names
            else type(values[position]) is structure_types.get(name)
        ):
            return None
    fast_path = CallFastPath(binder, runner, positions, device)
    fast_path.graph_position = positions[graph] if graph else None
    return (
        fast_path
        if graph or {key for key, _ in fast_path.node_count_positions} >= {*binder.signature.node_sets}
        else None
    )
