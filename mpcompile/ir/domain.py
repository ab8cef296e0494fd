"""The metadata that a domain's type rule declares. Passes read it instead of comparing the name of the domain's op."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from mpcompile.ir import build as b
from mpcompile.ir.value import Category, Type, Value, make, require

ESTIMATED_GRAPH_COUNT, ESTIMATED_NODE_COUNT, ESTIMATED_EDGE_COUNT = 500, 10_000, 100_000
"""The sizes that cost models assume. Only their ratios matter."""

Derivation = Literal["subset", "reversal", "extension"]
"""How a domain's rows correspond to those of its parent.

subset: some of the parent's rows; the index `origin` maps each to the parent.
reversal: all of the parent's edges with swapped endpoints, also mapped by `origin`.
extension: all of the parent's rows and new ones; the `place` op maps the parent's rows to it, possibly many to one.
"""


@dataclass(frozen=True)
class DomainInfo:
    """The static properties of a domain, which is a row space such as a node set, an edge set or a table."""

    category: Category
    estimated_row_count: int
    batch_map: Callable[[Value], Value] | None = None
    """Builds, for the domain, the index from its rows to their graphs. None if its rows belong to no graph."""
    endpoints: tuple[Value, Value] | None = None
    """For an edge set: the domains of its senders and receivers, which may be edge sets themselves."""
    surjective_endpoints: tuple[bool, bool] = (False, False)
    """For an edge set: whether every sender, and whether every receiver, is known to have an edge."""
    parent: Value | None = None
    derivation: Derivation | None = None
    is_input: bool = False
    """Whether the caller supplies the rows, so that inputs can be declared on them."""
    is_complete: bool = False
    """Whether the edges are all ordered pairs of nodes of each graph."""
    is_neighbor_search: bool = False
    """Whether the edges join the nodes of each graph by the distance between the rows of the op's first operand."""

    @property
    def reads_batch(self) -> bool:
        """Whether the edges are built per graph from the nodes, which requires the nodes' batch map."""
        return self.is_complete or self.is_neighbor_search

    @property
    def is_low_cardinality(self) -> bool:
        """Whether the domain has so few rows that back ends materialise values on it freely."""
        return self.category in ("nodes", "graphs", "table")


def make_domain_type(category: Category, estimated_row_count: int, **fields: Any) -> Type:
    return Type("domain", info=DomainInfo(category, estimated_row_count, **fields))


AUXILIARY_DOMAIN_TYPE = make_domain_type("auxiliary", ESTIMATED_EDGE_COUNT)
"""The type of a domain that lowering or a back end introduces. Cost models treat it as large."""


def _map_batch_by_receiver(edge_set: Value) -> Value:
    """Returns the index from each edge of `edge_set` to the graph of its receiver."""
    return b.gather(b.batch(edge_set.endpoints[1]), b.dst(edge_set))


def _map_batch_by_origin(node_set: Value) -> Value:
    """Returns the index from each node of the derived `node_set` to the graph of its row in the parent set."""
    origin = make("origin", node_set)
    return b.gather(b.batch(origin.target), origin)


def make_edge_set_type(senders: Value, receivers: Value, **fields: Any) -> Type:
    """Returns the type of an edge set with these endpoints. `fields` are further fields of its `DomainInfo`."""
    require({senders.category, receivers.category} <= {"nodes", "edges"}, "edges join nodes or edges")
    fields = {"estimated_row_count": ESTIMATED_EDGE_COUNT, "batch_map": _map_batch_by_receiver, **fields}
    return make_domain_type("edges", endpoints=(senders, receivers), **fields)


def make_derived_type(parent: Value, derivation: Derivation, **fields: Any) -> Type:
    """Returns the type of a node or edge set whose rows come from those of `parent`."""
    if parent.category == "nodes" and derivation == "subset":
        info = DomainInfo("nodes", parent.info.estimated_row_count, _map_batch_by_origin)
    else:
        endpoints = parent.endpoints[::-1] if derivation == "reversal" else parent.endpoints
        info = DomainInfo("edges", parent.info.estimated_row_count, _map_batch_by_receiver, endpoints)
    return Type("domain", info=replace(info, parent=parent, derivation=derivation, **fields))


def get_lineage(domain: Value) -> list[Value]:
    """Returns `domain`, its parent, the parent's parent, and so on."""
    lineage = [domain]
    while parent := lineage[-1].info.parent:
        lineage.append(parent)
    return lineage


def find_domains(values: Iterable[Value]) -> list[Value]:
    return [x for x in values if x.type.info]


def find_input_domains(values: Iterable[Value], category: Category) -> list[Value]:
    """Returns the domains of `category` among `values` that the caller supplies."""
    return [x for x in values if x.category == category and x.info.is_input]
