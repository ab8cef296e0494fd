"""Checks that a caller's indices are valid, and raises a descriptive error for each violation.

Standalone source copies these functions, so they use nothing but `torch`, `Tensor` and each other.
"""

import torch
from torch import Tensor


def is_in_range(index: Tensor, size: int) -> bool:
    if not index.numel():
        return True
    low, high = index.aminmax()
    return int(low) >= 0 and int(high) < size


def check_range(index: Tensor, location: str, size: int, row_name: str) -> None:
    """Raises an IndexError unless `index` is in `[0, size)`. `location` has a `{}` for the invalid entry's position."""
    if not is_in_range(index, size):
        position = int(((index < 0) | (index >= size)).nonzero()[0])
        valid = f"the {size} {row_name} are numbered 0 to {size - 1}" if size else f"there are no {row_name}"
        raise IndexError(f"{location.format(position)} is {int(index[position])}, but {valid}")


def check_edge_range(index: Tensor, name: str, sender_count: int, receiver_count: int) -> None:
    """Raises an IndexError unless both rows of the `[2, E]` tensor `index` name existing nodes."""
    if not is_in_range(index, min(sender_count, receiver_count)):
        is_bipartite = sender_count != receiver_count
        check_range(index[0], name + "[0, {}]", sender_count, "senders" if is_bipartite else "nodes")
        check_range(index[1], name + "[1, {}]", receiver_count, "receivers" if is_bipartite else "nodes")


def check_batch(batch: Tensor | None, name: str, node_count: int, num_graphs: int) -> None:
    """Raises an error unless `batch` names a graph for each node. It may be None for a single graph."""
    if batch is None:
        if node_count and num_graphs != 1:
            raise ValueError(f"`{name}` is needed to say which of the {num_graphs} graphs each node is in")
    elif batch.shape != (node_count,):
        raise ValueError(f"`{name}` must have shape [{node_count}], one entry per node, not {list(batch.shape)}")
    else:
        check_range(batch, name + "[{}]", num_graphs, "graphs")


def check_within_graphs(index: Tensor, name: str, sender_batch: Tensor, receiver_batch: Tensor) -> None:
    """Raises a ValueError if an edge of `index` joins nodes of two graphs."""
    first, second = sender_batch.index_select(0, index[0]), receiver_batch.index_select(0, index[1])
    if not torch.equal(first, second):
        edge = int((first != second).nonzero()[0])
        raise ValueError(
            f"{name}[:, {edge}] is {index[:, edge].tolist()}, which joins graphs {int(first[edge])} and "
            f"{int(second[edge])}; an edge must stay within one graph of the batch"
        )
