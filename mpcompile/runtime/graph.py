"""The public `Graph`, which is validated once and reused across calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcompile.runtime.index_checks import check_range
from mpcompile.runtime.index_validation import as_index_array, copy_to_plain_tensor
from mpcompile.runtime.input_conversion import as_count, as_edge_index, as_index
from mpcompile.runtime.sampling import Adjacency, expand_neighborhood, relabel_nodes
from mpcompile.runtime.structure import GraphStructure
from mpcompile.runtime.structure_cache import StructureSchema

_HOMOGENEOUS_SCHEMA = StructureSchema((("edges", "edge_index", "node", "node"),), (("node", "batch"),))
_BIPARTITE_SCHEMA = StructureSchema((("edges", "edge_index", "senders", "receivers"),), ())


class Subgraph(NamedTuple):
    """The result of `Graph.sample`. `model(x[n_id], graph, edge_attr[e_id])[seeds]` are the seeds' outputs."""

    graph: "Graph"
    n_id: Tensor
    """Each node's index in the original graph. The seeds come first."""
    e_id: Tensor
    """Each edge's index in the original graph, in ascending order."""
    seeds: Tensor
    """Each seed's index in the subgraph."""


def _plan_sampling(model: Any, fanout: Sequence[int] | None) -> tuple[list[bool], list[int]]:
    """Returns the edge directions to follow (True for incoming) and each hop's limit, for `model` and `fanout`."""
    if not isinstance(fanout, list | tuple | None):
        raise TypeError(f"`fanout` must be a list with a number for each hop, not {fanout!r}")
    limits = [-1 if n == -1 else as_count(n, "fanout") for n in fanout or ()]
    if model is None and fanout is not None:
        return [True], limits
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    if not hasattr(model, "receptive_field"):
        raise TypeError(f"`sample` needs `fanout=[...]` or a model of a loaded spec, not {type(model).__name__}")
    field = model.receptive_field()
    if len(edge_sets := sorted({step.edges for step in field.steps})) > 1:
        raise ValueError(f"a `Graph` is one edge set, but this model follows {' and '.join(edge_sets)}")
    if all(n < 0 for n in limits):
        if field.reasons:
            raise ValueError(
                f"no part of a graph gives this model's outputs: {'; '.join(field.reasons)}. "
                "Run it on the whole graph, or limit `fanout` to accept other outputs"
            )
        limits = [-1] * max(field.hops, len(limits))
    return [step.incoming for step in field.steps], limits


class Graph:
    """A validated copy of a graph's structure, to pass instead of `edge_index`.

    It caches what the kernels derive from the structure, such as edges grouped by receiver. `num_nodes` is a pair
    `(senders, receivers)` for a bipartite graph. Later changes to the argument tensors do not affect it.

    Pickles store this class's path and the order of its constructor's arguments, so these must not change.
    """

    def __init__(self, edge_index: Any, num_nodes: Any, batch: Any = None, num_graphs: int | None = None) -> None:
        index = as_edge_index(edge_index, "edge_index")
        sides = num_nodes if isinstance(num_nodes, tuple | list) else (num_nodes, num_nodes)
        if len(sides) != 2:
            raise ValueError(f"`num_nodes` must be a number or a pair (senders, receivers), not {num_nodes!r}")
        senders, receivers = self._size = as_count(sides[0], "num_nodes"), as_count(sides[1], "num_nodes")
        graph_count = None if num_graphs is None else as_count(num_graphs, "num_graphs")
        device = index.device
        edges = as_index_array(copy_to_plain_tensor(index), "edge_index", device)
        if senders == receivers:
            batch_index = (
                None
                if batch is None
                else as_index_array(copy_to_plain_tensor(as_index(batch, "batch")), "batch", device)
            )
            structure = _HOMOGENEOUS_SCHEMA.build_structure(
                {"node": senders}, graph_count, [edges, batch_index], device
            )
        elif batch is None and graph_count is None:
            structure = _BIPARTITE_SCHEMA.build_structure(
                {"senders": senders, "receivers": receivers}, None, [edges], device
            )
        else:
            raise ValueError("a bipartite `Graph` takes no `batch`; pass each node set's batch to the model")
        self._index, self._num_graphs = structure.edges["edges"], structure.num_graphs
        self._batch = None if batch is None else structure.batch["node"]
        self._structures: dict[Any, GraphStructure] = {}
        self._adjacency: dict[bool, Adjacency] = {}

    @property
    def num_nodes(self) -> int | tuple[int, int]:
        return self._size[0] if self._size[0] == self._size[1] else self._size

    @property
    def num_edges(self) -> int:
        return self._index.shape[1]

    @property
    def num_graphs(self) -> int:
        return self._num_graphs

    @property
    def device(self) -> torch.device:
        return self._index.device

    @property
    def edge_index(self) -> Tensor:
        """A copy of the `[2, E]` edge index."""
        return self._index.clone()

    @property
    def batch(self) -> Tensor | None:
        """A copy of the batch vector, or None if the graph was constructed without one."""
        return None if self._batch is None else self._batch.clone()

    def to(self, device: torch.device | str) -> "Graph":
        batch = None if self._batch is None else self._batch.to(device)
        return Graph(self._index.to(device), self._size, batch, self._get_constructor_arguments()[3])

    def sample(
        self,
        seeds: Any,
        model: torch.nn.Module | None = None,
        *,
        fanout: Sequence[int] | None = None,
        generator: torch.Generator | None = None,
    ) -> Subgraph:
        """Returns the neighbourhood of the nodes `seeds` as a `Subgraph`.

        `fanout` has, for each hop, the maximum number of edges per node, which are sampled uniformly; -1 keeps all.
        With no limit, the subgraph covers the receptive field of `model` in its current mode, so the seeds' outputs are
        exact.
        """
        size, directions, limits = self._size[0], *_plan_sampling(model, fanout)
        if size != self._size[1]:
            raise ValueError("a bipartite `Graph` cannot be sampled, since its senders have no neighbours of their own")
        seeds = as_index(seeds, "seeds").to(self.device)
        if seeds.ndim != 1:
            raise ValueError(f"`seeds` must be a list of node numbers, not of shape {list(seeds.shape)}")
        check_range(seeds, "seeds[{}]", size, "nodes")
        for incoming in set(directions) - self._adjacency.keys():
            self._adjacency[incoming] = Adjacency(self._index, size, incoming)
        nodes, edges = expand_neighborhood(
            seeds, [self._adjacency[incoming] for incoming in directions], limits, generator
        )
        batch = None if self._batch is None else self._batch[nodes]
        subgraph = Graph(relabel_nodes(self._index[:, edges], nodes), len(nodes), batch, self._num_graphs)
        return Subgraph(subgraph, nodes, edges, relabel_nodes(seeds, nodes))

    def _get_fields(self) -> tuple[Any, ...]:
        return self._index, self._size, self._batch, self._num_graphs

    @classmethod
    def _from_fields(cls, *fields: Any) -> "Graph":
        """Returns an unvalidated graph from the result of `_get_fields`, for use in a trace only.

        Its indices cannot be read there, and no program can run on it.
        """
        graph = cls.__new__(cls)
        graph._index, graph._size, graph._batch, graph._num_graphs = fields
        return graph

    def _get_constructor_arguments(self) -> tuple[Any, ...]:
        return self.edge_index, self._size, self.batch, None if self._num_graphs == 1 else self._num_graphs

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, self._get_constructor_arguments()

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, num_graphs={self.num_graphs})"
