"""The inputs of the reference interpreter, and its runtime representation of domains."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpcompile.ir.value import Value


@dataclass(frozen=True)
class InterpreterInputs:
    """The graph structure, inputs, parameters and mode of one evaluation."""

    num_nodes: Mapping[str, int]
    """The node count of each node set, by name. The default set is `node`."""
    edges: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The `[2, E]` array of each edge set, by name. The default set is `edges`."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    batch: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The graph index of each node, by node set name. Without an entry, every node is in graph 0."""
    num_graphs: int = 1
    training: bool = False
    seed: int = 0
    results: dict[Value, Any] = field(default_factory=dict, repr=False)
    """The cached result of each value that the current evaluation has computed."""

    def get_row_count(self, domain: Value) -> int:
        """Returns the row count of `domain`, which must have been evaluated."""
        return int(self.results[domain].size)

    def count_input_rows(self, domain: Value) -> int:
        """Returns the row count of a domain that the caller supplies."""
        if domain.category == "graphs":
            return self.num_graphs
        name = domain.attrs["name"]
        return self.num_nodes[name] if domain.category == "nodes" else int(self.edges[name].shape[1])

    def get_batch(self, node_set: str) -> np.ndarray:
        """Returns the graph index of each node of `node_set`."""
        return np.asarray(self.batch.get(node_set, np.zeros(self.num_nodes[node_set])), np.int64)


@dataclass(frozen=True)
class DomainValue:
    """The runtime value of a domain: its row count `size` and, for an edge set, its `[2, E]` endpoints."""

    size: int
    edges: np.ndarray = field(default_factory=lambda: np.zeros((2, 0), np.int64))
    origin: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """For a derived domain: the row of the parent domain that each row corresponds to."""
