"""Classifies graphs by size, so that a target can select a variant of a compiled program.

Each target keeps all its tuning thresholds, including its `SMALL_GRAPH`, in the `heuristics` module of its own package.
Code reads them as `heuristics.NAME`, so that a test or a benchmark can patch them.
"""

import math
from typing import NamedTuple

from mpcompile.runtime.structure import GraphStructure


class GraphSizeLimit(NamedTuple):
    """Inclusive upper bounds on the row count of each node set, each input edge set and each `pairs` set."""

    nodes: float = math.inf
    edges: float = math.inf
    pairs: float = math.inf

    def contains_graph(self, structure: GraphStructure, pair_count: int = 0) -> bool:
        """Returns whether `structure` and `pair_count`, the size of its largest `pairs` set, are within the bounds."""
        edge_count = max([0, *[index.shape[1] for index in structure.edges.values()]])
        node_count = max([0, *structure.num_nodes.values()])
        return node_count <= self.nodes and edge_count <= self.edges and pair_count <= self.pairs
