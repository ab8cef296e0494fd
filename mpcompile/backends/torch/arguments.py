"""Emits the parameter list of a standalone module's `forward`, and the statements that validate its arguments."""

from collections.abc import Iterator

from mpcompile.backends.common.op_emitters import DTYPES
from mpcompile.backends.torch.writer import RESERVED_NAMES, make_identifier
from mpcompile.ir import Program, Value
from mpcompile.ir import build as b
from mpcompile.runtime.signature import Argument, derive_signature

LOCALS = frozenset({"params", "out_dtype", "size"})
"""The local variables of the generated `forward`, which no argument may shadow."""


def _format_axes(x: Argument) -> str:
    """Returns the axes of the argument `x` as the comma-separated text that error messages show."""
    if x.role == "input":
        return ", ".join([*([x.value.row_domain.op] if x.value.domain else []), *map(str, x.value.shape)])
    return "2, edges" if x.role == "edges" else "nodes"


class ForwardArguments:
    """The variable names and the validation code of the arguments of a generated `forward`."""

    def __init__(self, program: Program) -> None:
        self.signature = derive_signature(program)
        self.used_names = {*RESERVED_NAMES, *LOCALS}
        self.names = {x.name: self.make_unique_name(x.name) for x in self.signature.arguments}
        domains = (x for x in self.signature.arguments if x.role not in ("input", "batch"))
        self.variables = {x.value: self.names[x.name] for x in domains}
        """The variable that holds each edge set and row count after validation."""
        self.batches = {x.value: self.names[x.name] for x in self.signature.get_arguments("batch")}
        for name in self.signature.node_sets:
            if b.nodes(name) not in self.variables:
                self.variables[b.nodes(name)] = self.make_unique_name("num_nodes" if name == "node" else f"num_{name}")

    def make_unique_name(self, name: str) -> str:
        """Returns an unused Python identifier that is close to `name`, and reserves it."""
        name = make_identifier(name, self.used_names)
        self.used_names.add(name)
        return name

    def format_parameter_list(self, names: list[str]) -> str:
        """Returns the parameter list of a method that takes the arguments under `names`."""
        required = [*(x.required for x in self.signature.arguments), False]
        entries = [name if all(required[: i + 1]) else f"{name}=None" for i, name in enumerate(names)]
        return ", ".join(["self", *entries])

    def emit_leaf(self, value: Value) -> str | None:
        """Returns the expression of `value` if it is a parameter, an input or graph structure, or else None."""
        match value.op:
            case "param":
                return f"params[{value.attrs['name']!r}]"
            case "input":
                return self.names[value.attrs["name"]]  # Its shape may depend on which other inputs are passed.
            case "edges":
                return f"{self.variables[value]}.shape[1]"
            case "src" | "dst":
                return f"{self.variables[value.row_domain]}[{int(value.op == 'dst')}]"
            case "batch":
                return self.batches[value.row_domain]
        return self.variables.get(value)

    def emit_input_validation(self, x: Value) -> str:
        """Returns the expression that checks the shape of the input `x` and casts it to its dtype."""
        shape = ", ".join([*([str(self.emit_leaf(x.row_domain))] if x.domain else []), *map(str, x.shape)])
        return f"validate_input({self.emit_leaf(x)}, {x.attrs['name']!r}, [{shape}], {DTYPES[x.dtype]})"

    def _list_size_sources(self, domain: Value) -> list[Argument]:
        """Returns the arguments from which the row count of `domain` can be read."""
        return [x for x in self.signature.arguments if (x.value.domain if x.role == "input" else x.value) is domain]

    def _emit_pair_splits(self) -> Iterator[str]:
        """Yields the statements that split each `(senders, receivers)` pair argument of a bipartite layer.

        If the input has no partner on the receivers, the second half of the pair gives only their row count.
        """
        partners = {x.partner: x for x in self.signature.arguments}
        senders = self._list_size_sources(b.nodes(self.signature.bipartite[0])) if self.signature.bipartite else []
        for x in (x for x in self.signature.get_arguments("input") if x in senders or x.name in partners):
            name, partner = self.names[x.name], partners.get(x.name)
            other = self.names[partner.name] if partner else "size[1]"
            if partner and partner.defaults_to_partner:
                yield from self._emit_zero_receivers(x, partner)
            shared = (
                partner and partner.value.domain is not x.value.domain and partner.geometric_type == x.geometric_type
            )
            yield f"{name}, {other} = split_bipartite_pair({name}, {other}{'' if shared else ', shared=False'})"

    def _emit_zero_receivers(self, x: Argument, receiver: Argument) -> Iterator[str]:
        """Yields the statements that set `receiver` to zeros if the pair `(x, None)` is passed.

        Points are set to NaN instead, which is an error unless the layer has a `has_` flag for them.
        """
        name, other = self.names[x.name], self.names[receiver.name]
        shape = f", {list(receiver.value.shape)}" * (receiver.value.shape != x.value.shape)
        yield f"if {other} is None and has_only_senders({name}):"
        flag, is_point = self.names.get(f"has_{receiver.name}"), receiver.geometric_type == "point"
        if is_point and not flag:
            message = f"the pair `{x.name}` has no second half, but the points `{receiver.name}` have no neutral value"
            yield f"    raise ValueError({message!r})"
            return
        rows = "size[1]" if self.signature.bipartite else None
        yield f"    {other} = make_zero_receivers({name}[0], {rows}{shape}){' + torch.nan' * is_point}"
        if flag:
            yield f"    {flag} = {other}.new_zeros((), dtype=torch.bool)"

    def _emit_conversions(self) -> Iterator[str]:
        """Yields the statements that convert the arguments to tensors and counts, and choose the dtype and device."""
        tensors = {}
        for x in self.signature.arguments:
            name = self.names[x.name]
            if x.role in ("num_nodes", "num_graphs"):
                yield f"{name} = validate_count({name}, {x.name!r})"
            else:
                index = "" if x.role == "input" else ", index=True"
                yield f"{name} = convert_to_tensor({name}, {x.name!r}, {_format_axes(x)!r}{index})"
                tensors[x.name] = name
        entries = ", ".join(f"{key!r}: {name}" for key, name in tensors.items())
        yield f"params, out_dtype, dtype, device = resolve_call_context(self, {{{entries}}})"

    def _emit_node_counts(self) -> Iterator[str]:
        """Yields the statements that infer the row count of each node set from the arguments."""
        sides = list(self.signature.bipartite or ())
        for name in dict.fromkeys([*sides, *self.signature.node_sets]):
            size_arguments = self._list_size_sources(b.nodes(name))
            sources = [self.names[x.name] for x in size_arguments]
            if name in sides:
                sources.append(f"size[{sides.index(name)}]")
            if name in sides[1:]:
                sources.append(f"default={self.variables[b.nodes(sides[0])]}")
            required_name = next((x.name for x in size_arguments if x.required or x.role == "num_nodes"), "size")
            yield f"{self.variables[b.nodes(name)]} = infer_row_count({required_name!r}, {', '.join(sources)})"

    def _emit_batch_checks(self) -> Iterator[str]:
        graphs, sources = (
            self.variables[b.graphs()],
            ", ".join(self.names[x.name] for x in self._list_size_sources(b.graphs())),
        )
        yield f"{graphs} = infer_graph_count([{', '.join(self.batches.values())}], {sources})"
        for x in self.signature.get_arguments("batch"):
            name = self.names[x.name]
            yield f"{name} = validate_batch({name}, {x.name!r}, {self.variables[x.value]}, {graphs}, device)"

    def _emit_edge_checks(self) -> Iterator[str]:
        for x in self.signature.get_arguments("edges"):
            name, ends = self.names[x.name], x.value.endpoints
            yield f"{name} = validate_edges({name}, {x.name!r}, {', '.join(self.variables[nodes] for nodes in ends)})"
            if set(ends) <= set(self.batches):
                yield f"check_within_graphs({name}, {x.name!r}, {', '.join(self.batches[nodes] for nodes in ends)})"

    def emit_checks(self, recursive_call: str) -> Iterator[str]:
        """Yields the statements that convert the arguments and validate the graph structure.

        `recursive_call` is the code that calls the enclosing method again, which they do with autocast disabled.
        """
        if self.signature.bipartite:
            yield "size = list(size or (None, None))"
        yield from self._emit_pair_splits()
        yield from self._emit_conversions()
        yield "if torch.is_autocast_enabled(device.type):"
        yield "    with torch.autocast(device.type, enabled=False):"
        yield f"        return {recursive_call}"
        yield from self._emit_node_counts()
        if b.graphs() in self.variables:
            yield from self._emit_batch_checks()
        yield from self._emit_edge_checks()
