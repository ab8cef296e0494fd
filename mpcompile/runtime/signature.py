"""Derives the arguments that a program is called with, in PyG's order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from mpcompile.ir import Port, Program, Value
from mpcompile.ir import build as b
from mpcompile.ir.program import GeometricType
from mpcompile.ir.structure_requirements import StructureRequirements, find_structure_requirements

Role = Literal["input", "edges", "batch", "num_graphs", "num_nodes"]


@dataclass(frozen=True)
class Argument:
    name: str
    """Unique in its signature, and possibly a Python keyword."""
    role: Role
    value: Value
    """The input, or the domain that the argument describes."""
    required: bool = False
    """If omitted, an input takes its default, `batch` is one graph and `num_graphs` is `batch.max() + 1`."""
    partner: str | None = None
    """For a receivers' input, the senders' argument, which is used for both or holds both as a pair."""
    defaults_to_partner: bool = False
    """Whether `partner` is also its declared default. If so, the pair `(x, None)` sets it to zeros."""
    is_implied: bool = False
    """For a count: whether it can be inferred from the largest index, since no result depends on isolated nodes."""
    geometric_type: GeometricType = "plain"

    @property
    def ir_name(self) -> str:
        """The program's name for the input, edge set or node set."""
        return str(self.value.attrs.get("name", ""))


@dataclass(frozen=True)
class Signature:
    arguments: tuple[Argument, ...]
    """The first input, `edge_index`, other inputs, batches, counts, then receivers' inputs that have a partner.

    A spec that declares `edges` or `batch` puts them where it declares them.
    """
    node_sets: tuple[str, ...]
    bipartite: tuple[str, str] | None
    """The senders and receivers of `edges`, if they differ. Such a layer also takes `size=(senders, receivers)`."""

    def get_arguments(self, role: Role) -> list[Argument]:
        return [argument for argument in self.arguments if argument.role == role]


def derive_signature(program: Program) -> Signature:
    """Returns the signature of `program`, which is valid in both modes, with or without its optional inputs."""
    requirements = find_structure_requirements(program)
    sides = requirements.edge_sets.get("edges")
    edges = b.edges("edges", *map(b.nodes, sides)) if sides else None
    endpoints = edges.endpoints if edges and edges.endpoints[0] is not edges.endpoints[1] else None

    inputs = list(
        _create_input_arguments(
            [program_input for program_input in program.inputs if program_input.value is not edges], endpoints
        )
    )
    structure = [Argument("edge_index", "edges", edges, required=True)] if edges else []
    structure += _create_batch_and_count_arguments(program, requirements, inputs, endpoints)
    used_names = {argument.name for argument in inputs}
    structure = [replace(argument, name=_make_unique_name(argument.name, used_names)) for argument in structure]
    edge_argument_count, trailing = int(edges is not None), [x for x in inputs if x.partner]
    trailing += [x for x in inputs if x.name in {f"has_{destination.name}" for destination in trailing}]
    unpaired = [x for x in inputs if x not in trailing]
    arguments = _sort_by_declaration_order(
        [*unpaired[:1], *structure[:edge_argument_count], *unpaired[1:], *structure[edge_argument_count:]],
        program.input_order,
    )
    return Signature((*arguments, *trailing), requirements.node_sets, sides if endpoints else None)


def _sort_by_declaration_order(arguments: list[Argument], order: tuple[str, ...]) -> list[Argument]:
    """Returns `arguments` with those named in `order` permuted into that order. `edge_index` never moves first."""
    names = [x.ir_name if x.role == "edges" else x.name for x in arguments]
    ranks = {
        i: order.index(name) for i, name in enumerate(names) if name in order and (name, order[0]) != ("edges",) * 2
    }
    moved = iter(sorted(ranks, key=ranks.__getitem__))
    return [arguments[next(moved) if i in ranks else i] for i in range(len(arguments))]


def _create_input_arguments(program_inputs: list[Port], endpoints: tuple[Value, Value] | None) -> Iterator[Argument]:
    """Yields an `Argument` for each of `program_inputs`.

    If `endpoints` are the node sets of a bipartite layer, an input on the receivers is paired with an input on the
    senders that is declared immediately before it.
    """
    for previous, program_input in pairwise([None, *program_inputs]):
        assert program_input is not None
        partner = (
            previous.name if previous and (previous.value.domain, program_input.value.domain) == endpoints else None
        )
        role: Role = "edges" if program_input.value.dtype == "domain" else "input"
        required = not (program_input.optional or program_input.default or partner)
        yield Argument(
            program_input.name,
            role,
            program_input.value,
            required,
            program_input.source_input_name or partner,
            program_input.source_input_name is not None,
            geometric_type=program_input.geometric_type,
        )


def _is_read_only_through_edges(program: Program, nodes: Value) -> bool:
    """Returns whether `program` uses values on `nodes` only by gathering them onto edges."""
    consumers = [y for y in program.instructions if y.domain is not nodes and any(x.domain is nodes for x in y.args)]
    is_gathered_on_edges = all(
        y.op == "gather" and y.row_domain.category == "edges" and not y.row_domain.info.is_complete for y in consumers
    )
    edge_sets = [y for y in program.instructions if y.category == "edges" and nodes in y.endpoints]
    derived = any(y.info.reads_batch or y.info.derivation == "extension" for y in edge_sets)
    return is_gathered_on_edges and not derived and all(y.domain is not nodes for y in program.roots)


def _create_batch_and_count_arguments(
    program: Program, requirements: StructureRequirements, inputs: list[Argument], endpoints: tuple[Value, Value] | None
) -> Iterator[Argument]:
    """Yields the `batch`, `num_graphs` and `num_nodes` arguments that `program` needs in addition to `inputs`."""

    def create_argument(name: str, role: Role) -> Argument:
        return Argument(role if len(requirements.node_sets) == 1 else f"{name}_{role}", role, b.nodes(name))

    yield from (create_argument(name, "batch") for name in requirements.node_sets if name in requirements.batch)
    if requirements.num_graphs:
        yield Argument("num_graphs", "num_graphs", b.graphs())
    counted = {argument.value.domain for argument in inputs if argument.required or argument.defaults_to_partner}
    if endpoints and endpoints[0] in counted:
        counted.add(endpoints[1])
    for name in (name for name in requirements.node_sets if b.nodes(name) not in counted):
        is_implied = len(requirements.node_sets) > 1 and _is_read_only_through_edges(program, b.nodes(name))
        yield replace(create_argument(name, "num_nodes"), is_implied=is_implied)


def _make_unique_name(name: str, used_names: set[str]) -> str:
    """Returns `name` with underscores appended until it is not in `used_names`."""
    while name in used_names:
        name += "_"
    return name
