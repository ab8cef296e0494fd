"""Validates the graph structure of a call, and caches recent structures by content."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from operator import itemgetter

import torch

from mpcompile.runtime.index_validation import (
    CPU,
    Index,
    check_edges,
    check_within_graphs,
    copy_index,
    has_same_content,
    index_to_tensor,
    infer_row_count,
    validate_batch,
)
from mpcompile.runtime.structure import GraphStructure

MAX_CACHED_STRUCTURES = 8
MAX_CACHED_INDICES = 2**25
"""Older structures are evicted once the cache holds more indices than this in total."""

Indices = Sequence[Index | None]
"""A schema's edge indices and then its batch vectors, which may be None."""


@dataclass(frozen=True, eq=False)
class StructureSchema:
    """The edge sets and batch vectors that a program reads. `get_structure_schema` interns equal schemas."""

    edges: tuple[tuple[str, str, str, str], ...]
    """For each edge set: its name, its argument, and the node sets of its senders and receivers."""
    batches: tuple[tuple[str, str], ...]
    """For each `batch`: its node set and its argument."""

    @cached_property
    def argument_names(self) -> list[str]:
        """The names of the index arguments, in the order of `Indices`."""
        return [part[1] for part in self.edges + self.batches]

    def infer_missing_counts(self, counts: dict[str, int], indices: Indices) -> dict[str, int]:
        """Returns `counts`, adding for each missing node set its largest edge endpoint in `indices` plus 1."""
        implied: dict[str, int] = {}
        for (_, _, *endpoints), index in zip(self.edges, indices, strict=False):
            for side, nodes in enumerate(endpoints):
                if nodes not in counts and index is not None:
                    implied[nodes] = max(implied.get(nodes, 0), infer_row_count(index[side]))
        return counts | implied

    def build_structure(
        self, counts: dict[str, int], num_graphs: int | None, copies: Indices, device: torch.device
    ) -> GraphStructure:
        """Validates `copies`, which are private copies of the indices, and returns their structure on `device`."""
        batch, batch_tensors, edges = {}, {}, {}
        if self.batches:
            batch_indices = copies[len(self.edges) :]
            if num_graphs is None:
                num_graphs = max([1, *[infer_row_count(x) for x in batch_indices if x is not None]])
            for (nodes, name), x in zip(self.batches, batch_indices, strict=True):
                batch[nodes] = validate_batch(name, x, counts[nodes], num_graphs)
                batch_tensors[nodes] = index_to_tensor(batch[nodes], device)
        elif num_graphs is None:
            num_graphs = 1
        for i, (edge_set, name, senders, receivers) in enumerate(self.edges):
            check_edges(name, copies[i], counts[senders], counts[receivers])
            if num_graphs > 1 and senders in batch and receivers in batch:
                check_within_graphs(name, copies[i], batch[senders], batch[receivers])
            edges[edge_set] = index_to_tensor(copies[i], device)
        return GraphStructure(counts, edges, batch_tensors, num_graphs, {})

    def get_structure(
        self, counts: dict[str, int], num_graphs: int | None, indices: Indices, device: torch.device
    ) -> GraphStructure:
        """Returns a cached structure with the same content as the arguments, or validates and caches a new one.

        A cached structure retains the data that back ends have derived from it.
        """
        size, shapes = sum(counts.values()), []
        for x in indices:
            shapes.append(x if x is None else x.shape)
            size += 0 if x is None else x.nbytes // 8
        # The stream is part of the key, since data derived on one stream may not be ready on another.
        stream = device != CPU and device.type == "cuda" and torch._C._cuda_getCurrentRawStream(device.index)
        cache_key, entries = (shapes, counts, num_graphs, self, device, stream), _cache_entries
        for entry in entries:
            if entry[0] == size and entry[1] == cache_key and all(map(has_same_content, indices, entry[2])):
                if entry is not entries[0]:
                    _replace_cache_entries([entry, *[other for other in entries if other is not entry]])
                return entry[3]
        copies = [x if x is None else copy_index(x) for x in indices]
        structure = self.build_structure(counts, num_graphs, copies, device)
        _replace_cache_entries([(size, cache_key, copies, structure), *entries[: MAX_CACHED_STRUCTURES - 1]])
        return structure


get_structure_schema = cache(StructureSchema)

_CacheEntry = tuple[int, tuple[object, ...], Indices, GraphStructure]
"""A structure's size, its cache key (every argument but the index values), its indices, and the structure."""
_get_entry_size = itemgetter(0)
_cache_entries: list[_CacheEntry] = []
"""The entries, most recently used first. The list is replaced atomically, so threads need no lock."""


def _replace_cache_entries(entries: list[_CacheEntry]) -> None:
    """Sets the cache to `entries`, evicting the oldest ones above `MAX_CACHED_INDICES` but keeping at least one."""
    global _cache_entries
    while sum(map(_get_entry_size, entries)) > MAX_CACHED_INDICES and len(entries) > 1:
        entries.pop()
    _cache_entries = entries
