"""Finds the graph structure inputs that a program reads."""

from dataclasses import dataclass

from mpcompile.ir import Program, Value
from mpcompile.ir import build as b
from mpcompile.ir.domain import find_input_domains
from mpcompile.ir.traversal import topological_sort


@dataclass(frozen=True)
class StructureRequirements:
    """The node sets, edge sets, batch maps, graph count and seed that a program requires from its caller."""

    node_sets: tuple[str, ...]
    edge_sets: dict[str, tuple[str, str]]
    """The names of the sender and receiver node sets of each input edge set, including `edges`."""
    batch: tuple[str, ...]
    """The node sets whose `batch` is read."""
    num_graphs: bool
    seed: bool


def _find_batched_nodes(value: Value) -> list[Value]:
    """Returns the input node sets whose `batch` the instruction `value` reads, explicitly or implicitly."""
    if value.op == "batch":
        return [value.row_domain]
    if value.op in ("eigenvectors", "eigenvalues"):
        nodes = value.args[0].endpoints[0]
    elif value.category == "edges" and value.info.reads_batch:
        nodes = value.endpoints[0]
    else:
        return []
    return [x.row_domain for x in topological_sort([b.batch(nodes)]) if x.op == "batch"]


def find_structure_requirements(program: Program) -> StructureRequirements:
    """Returns the structure inputs that a caller of `program` must provide.

    If the mode and the defaults are not specialised yet, the result covers every choice of them.
    """
    input_values = [x for port in program.inputs for x in (port.value, port.default) if x]
    values = topological_sort([*input_values, *program.roots])
    edge_sets = {x.attrs["name"]: x for x in find_input_domains(values, "edges")}
    if "edges" in program.input_order and b.nodes() in values:
        edge_sets.setdefault("edges", b.edges())
    ops = {x.op for x in values}
    batch = tuple(dict.fromkeys(nodes.attrs["name"] for x in values for nodes in _find_batched_nodes(x)))
    return StructureRequirements(
        node_sets=tuple(x.attrs["name"] for x in find_input_domains(values, "nodes")),
        edge_sets={name: (x.endpoints[0].attrs["name"], x.endpoints[1].attrs["name"]) for name, x in edge_sets.items()},
        batch=batch,
        num_graphs=bool(batch) or b.graphs() in values,
        seed=not ops.isdisjoint({"seed", "dropout", "sample"}),
    )
