"""Binds a call's arguments to a signature, and derives the graph structure that they describe."""

import inspect
import keyword
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mpcompile.diagnostics import format_name_suggestion
from mpcompile.runtime.graph import Graph
from mpcompile.runtime.index_validation import CPU, as_index_array, copy_index
from mpcompile.runtime.input_conversion import as_count, as_edge_index, as_index, as_tensor
from mpcompile.runtime.pyg_aliases import ARGUMENT_ALIASES
from mpcompile.runtime.pyg_data import is_container, read_container
from mpcompile.runtime.signature import Signature
from mpcompile.runtime.structure import GraphStructure
from mpcompile.runtime.structure_cache import get_structure_schema

BoundArguments = dict[str, Any]
"""A call's arguments by name, without those that are `None`."""
GRAPH_COUNT_KEY = ""
"""The key of the number of graphs in a dict of node counts."""


def to_python_name(name: str) -> str:
    """Returns `name`, with an underscore appended if it is a Python keyword."""
    return f"{name}_" if keyword.iskeyword(name) else name


def split_dict_entry(name: str) -> tuple[str, str]:
    """Returns the dict name and key of an input or output: `x_dict__user` gives `("x_dict", "user")`.

    Any other `name` gives `(name, "")`.
    """
    group, separator, key = name.partition("_dict__")
    return (f"{group}_dict", key) if separator and key else (name, "")


def _count_rows(x: Tensor) -> int:
    """Returns the length of `x`, or 0 for a scalar, which a later check rejects with the expected shape."""
    return x.shape[0] if x.ndim else 0


class Binder:
    """Binds arguments to `signature`, using lookup tables that are computed once for all calls."""

    def __init__(self, model_name: str, signature: Signature) -> None:
        self.model_name, self.signature = model_name, signature
        arguments, get_arguments = signature.arguments, signature.get_arguments
        flat_names = [x.name for x in arguments]
        self.destination_inputs = {x.name: x for x in arguments if x.defaults_to_partner}
        edges = next((x.value for x in get_arguments("edges") if x.ir_name == "edges"), None)
        has_size = edges and (signature.bipartite or self.destination_inputs) and "size" not in flat_names
        self.bipartite_node_sets = (
            tuple(nodes.attrs["name"] for nodes in edges.endpoints) if edges and has_size else None
        )
        """The node sets of the senders and the receivers if the model takes a `size` argument, and otherwise None."""
        if self.bipartite_node_sets:
            flat_names.insert(sum(not x.partner for x in arguments), "size")
        self.names = list(dict.fromkeys(split_dict_entry(name)[0] for name in flat_names))
        """The argument names in positional order, with one name for all entries of a dict argument."""
        self.dict_names = [name for name in self.names if name not in flat_names]
        self.keywords = {
            keyword_name: name
            for name in (*flat_names, *self.dict_names)
            for keyword_name in (to_python_name(name), name)
        }
        self.keywords = {other: name for other, name in ARGUMENT_ALIASES.items() if name in self.names} | self.keywords
        self.required = [x.name for x in arguments if x.required]
        self.inputs = [x.name for x in get_arguments("input")]
        self.optional_inputs = [x for x in get_arguments("input") if not x.required]
        self.partners = {x.partner: x.name for x in arguments if x.partner}
        """Maps each senders' input to the receivers' input that it is paired with."""
        edge_sets = [
            (x.ir_name, x.name, x.value.endpoints[0].attrs["name"], x.value.endpoints[1].attrs["name"])
            for x in get_arguments("edges")
        ]
        self.schema = get_structure_schema(tuple(edge_sets), tuple((x.ir_name, x.name) for x in get_arguments("batch")))
        self.count_arguments = [
            (x.name, x.ir_name) for x in (*get_arguments("num_nodes"), *get_arguments("num_graphs"))
        ]
        domains = [(x.name, x.value.domain) for x in get_arguments("input")] + [
            (x.name, x.value) for x in get_arguments("batch")
        ]
        self.row_count_arguments = [
            (name, x.attrs.get("name", GRAPH_COUNT_KEY)) for name, x in domains if x and x.category != "edges"
        ]
        self.structure_argument_names = {*self.names} - {*self.inputs, *(name for _, name, *_ in edge_sets)}
        """The arguments other than edge sets that can affect the structure, such as `batch` and `num_graphs`."""
        self.structure_argument_names |= {
            name for name, count_key in self.row_count_arguments if count_key == GRAPH_COUNT_KEY
        }
        self.sole_graph_argument = (
            edge_sets[0][1] if len(edge_sets) == 1 and {*signature.node_sets} <= {*edge_sets[0][2:]} else None
        )
        """The name of the edge argument for which a `Graph` determines the whole structure, or None."""
        self.sender_inputs = [
            x.name
            for x in get_arguments("input")
            if x.name in self.partners or (self._is_sender_domain(x.value.domain) and not x.partner)
        ]
        self.geometric_types = {x.name: x.geometric_type for x in get_arguments("input")}
        self.shapes = {x.name: x.value.shape for x in get_arguments("input")}
        self.domains = dict(domains)
        self.implied_node_sets = {x.ir_name for x in get_arguments("num_nodes") if x.is_implied}

    def _is_sender_domain(self, domain: Any) -> bool:
        return bool(
            self.bipartite_node_sets
            and domain
            and domain.category == "nodes"
            and domain.attrs["name"] == self.bipartite_node_sets[0]
        )

    def build_python_signature(self) -> inspect.Signature:
        parameter_kind, leading = inspect.Parameter.POSITIONAL_OR_KEYWORD, True
        parameters = [inspect.Parameter("__module", inspect.Parameter.POSITIONAL_ONLY)]
        for name in self.names:
            leading = leading and name in (*self.required, *self.dict_names)
            parameters.append(
                inspect.Parameter(
                    to_python_name(name), parameter_kind, default=inspect.Parameter.empty if leading else None
                )
            )
        return inspect.Signature(parameters)

    def format_usage(self) -> str:
        """Returns the model's signature for error messages, such as `GCN(x, edge_index, edge_weight=None)`."""
        parameters = (name if name in (*self.required, *self.dict_names) else f"{name}=None" for name in self.names)
        return f"{self.model_name}({', '.join(parameters)})"

    def bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BoundArguments:
        """Returns `args` and `kwargs` by name, with every required argument present and every input a tensor."""
        container = None
        if len(args) == 1 and not isinstance(args[0], Tensor) and is_container(args[0]):
            container, args = args[0], ()
        if len(args) > len(self.names):
            raise TypeError(f"{self.format_usage()} takes at most {len(self.names)} arguments, but got {len(args)}")
        bound = {}
        for position, x in enumerate(args):
            if x is not None:
                bound[self.names[position]] = x
        for keyword_name, x in kwargs.items():
            name = self.keywords.get(keyword_name)
            if name is None:
                hint = format_name_suggestion(keyword_name, self.names)
                raise TypeError(f"{self.format_usage()} has no argument `{keyword_name}`{hint and '; '}{hint}")
            if name in bound:
                raise TypeError(f"{self.format_usage()} got `{name}` twice")
            if x is not None:
                bound[name] = x
        for name in self.dict_names:
            self._unpack_dict(name, bound)
        if container is not None:
            omitted = [self.keywords[x] for x in kwargs if self.keywords[x] not in bound]
            bound = read_container(container, self.signature, bound, omitted)
        if self.bipartite_node_sets and "size" not in bound:
            # PyG's `EdgeIndex` may store the numbers of senders and receivers. By default the two are equal.
            edge_index = bound.get("edge_index")
            if getattr(edge_index, "num_cols", None) not in (None, getattr(edge_index, "num_rows", None)):
                bound["size"] = None, edge_index.num_cols  # type: ignore[union-attr]
        if self.sender_inputs:
            self._split_pairs(bound)
        for name in self.required:
            if name not in bound:
                is_graph_list = args and isinstance(args[0], list) and any(map(is_container, args[0]))
                hint = "; join a list of graphs with `Batch.from_data_list`" if is_graph_list else ""
                raise TypeError(f"{self.format_usage()} needs `{name}`{hint}")
        for name in self.inputs:
            if name in bound:
                bound[name] = as_tensor(bound[name], name)
        return bound

    def _unpack_dict(self, name: str, bound: BoundArguments) -> None:
        """Replaces the dict argument `name` in `bound` with one argument per entry.

        The parts of a tuple key, such as an edge type, are joined by `__`.
        """
        entries = bound.pop(name, {})
        if not isinstance(entries, Mapping):
            raise TypeError(f"`{name}` must be a dict, not {type(entries).__name__}")
        for key, x in entries.items():
            flat_name = "__".join(map(str, [name, *(key if isinstance(key, tuple) else [key])]))
            if flat_name not in self.keywords:
                valid_keys = ", ".join(split_dict_entry(x)[1] for x in self.keywords if x.startswith(f"{name}__"))
                raise TypeError(f"`{name}` has the key {key!r}, but {self.model_name} takes only {valid_keys}")
            if x is not None:
                bound[flat_name] = x

    def _create_default_receivers(self, destination_name: str, name: str, bound: BoundArguments) -> Tensor:
        """Returns the value of `destination_name` for a pair `name` that has no receiver features: zeros, or NaN.

        If the two inputs have equal declared shapes, the result has the senders' actual shape, which may be open.
        Points are NaN because the origin does not translate with the senders, and the spec must use
        `has_{destination_name}` to keep them out of its outputs.
        """
        x, size = as_tensor(bound[name], name), bound.get("size")
        row_count = (
            size[1] if isinstance(size, tuple | list) and len(size) == 2 and size[1] is not None else _count_rows(x)
        )
        shape = x.shape[1:] if self.shapes[destination_name] == self.shapes[name] else self.shapes[destination_name]
        is_point = self.geometric_types[destination_name] == "point"
        if is_point and f"has_{destination_name}" not in self.inputs:
            raise ValueError(
                f"the pair `{name}` has no second half, but the points `{destination_name}` have no neutral value"
            )
        zeros = x.new_zeros(as_count(row_count, "size"), *shape)
        return zeros + torch.nan if is_point else zeros

    def _split_pairs(self, bound: BoundArguments) -> None:
        """Splits each `(senders, receivers)` pair in `bound` into two arguments. A single tensor is used for both."""
        for name in self.sender_inputs:
            x, partner = bound.get(name), self.partners.get(name)
            if isinstance(x, tuple | list) and len(x) == 2 and x[0] is None and x[1] is None:
                del bound[name]
            elif isinstance(x, tuple | list) and len(x) == 2 and hasattr(x[0], "shape"):
                bound[name], other = x
                if other is None and partner in self.destination_inputs and partner not in bound:
                    other = self._create_default_receivers(partner, name, bound)
                    if f"has_{partner}" in self.inputs:
                        bound[f"has_{partner}"] = other.new_zeros((), dtype=torch.bool)
                if other is not None and partner in bound:
                    raise TypeError(f"{self.format_usage()} got `{partner}` twice: alone, and in the pair `{name}`")
                if other is not None and partner:
                    bound[partner] = other
                elif other is not None:
                    bound.setdefault("size", (None, _count_rows(as_tensor(other, name))))
            elif partner and x is not None and self.domains[partner] is not self.domains[name]:
                if partner not in bound and self.geometric_types[partner] != self.geometric_types[name]:
                    raise TypeError(
                        f"{self.format_usage()} needs `{partner}`, which is not of the same kind as `{name}`"
                    )
                bound[name] = as_tensor(x, name)
                bound.setdefault(partner, bound[name])

    def get_optional_input_shapes(self, bound: BoundArguments) -> dict[str, tuple[int, ...]]:
        """Returns the feature shape of each optional input in `bound`, unless it is its partner's tensor."""
        return {
            x.name: tuple(map(int, bound[x.name].shape[x.value.num_row_dims :]))
            for x in self.optional_inputs
            if x.name in bound and bound[x.name] is not bound.get(x.partner or "")
        }

    def get_device(self, bound: BoundArguments) -> torch.device:
        """Returns the device of the first tensor or `Graph` in `bound`, or the CPU if there is none."""
        values = (bound.get(name) for name in self.names)
        return next((x.device for x in values if isinstance(x, Tensor | Graph)), CPU)

    def _infer_counts(self, bound: BoundArguments) -> dict[str, int]:
        """Returns the size of each node set, and the number of graphs if an argument in `bound` determines it.

        Raises a ValueError if two arguments disagree.
        """
        observations = [
            (name, key, bound[name].shape[0])
            for name, key in self.row_count_arguments
            if name in bound and bound[name].ndim
        ]
        observations += [
            (name, key, as_count(bound[name], name)) for name, key in self.count_arguments if name in bound
        ]
        for _, name, *endpoints in self.schema.edges:
            if isinstance(graph := bound[name], Graph):
                observations += [(name, key, n) for key, n in zip(endpoints, graph._size, strict=True)]
        if self.bipartite_node_sets and "size" in bound:
            size = bound["size"]
            if not isinstance(size, tuple | list) or len(size) != 2:
                raise TypeError(f"`size` must be a pair (senders, receivers), not {size!r}")
            observations += [
                ("size", key, as_count(n, "size"))
                for key, n in zip(self.bipartite_node_sets, size, strict=True)
                if n is not None
            ]
        counts: dict[str, int] = {}
        for name, key, n in observations:
            if counts.setdefault(key, n) != n:
                first = next(observation[0] for observation in observations if observation[1] == key)
                unit = {GRAPH_COUNT_KEY: "graphs", "node": "nodes"}.get(key, f"`{key}` nodes")
                destination = self.destination_inputs.get(name)
                shares_node_set = (
                    destination
                    and destination.partner
                    and self.domains[destination.partner] is destination.value.domain
                )
                hint = "; this layer has one node set, as any that adds self-loops must" if shares_node_set else ""
                raise ValueError(f"`{name}` is for {n} {unit}, but `{first}` is for {counts[key]}{hint}")
        if self.bipartite_node_sets and self.bipartite_node_sets[0] in counts:
            counts.setdefault(self.bipartite_node_sets[1], counts[self.bipartite_node_sets[0]])
        for key in self.signature.node_sets:
            if key not in counts and key not in self.implied_node_sets:
                name = next((name for name, count_key in self.count_arguments if count_key == key), "size")
                raise TypeError(
                    f"{self.format_usage()} needs `{name}`, since no other argument gives the number of nodes"
                )
        return counts

    def get_structure(self, bound: BoundArguments, device: torch.device) -> GraphStructure:
        """Returns the validated graph structure on `device` for the arguments `bound`, from a cache if possible."""
        graph = bound[self.sole_graph_argument] if self.sole_graph_argument else None
        if not (isinstance(graph, Graph) and self.structure_argument_names.isdisjoint(bound)):
            return self.schema.get_structure(*self._read_structure_arguments(bound, device), device)
        # The inputs' row counts are not checked here, since the runner validates them against the structure.
        structure = graph._structures.get((self.schema, device))
        if structure is None:
            counts, num_graphs, indices = self._read_structure_arguments(bound, device)
            copies = [x if x is None else copy_index(x) for x in indices]
            structure = graph._structures[self.schema, device] = self.schema.build_structure(
                counts, num_graphs, copies, device
            )
        return structure

    def _read_structure_arguments(
        self, bound: BoundArguments, device: torch.device
    ) -> tuple[dict[str, int], int | None, list[Any]]:
        """Returns the result of `get_structure_arguments` with each index as an `Index`, and implied counts added."""
        counts, num_graphs, tensors = self.get_structure_arguments(bound)
        named_tensors = zip(self.schema.argument_names, tensors, strict=True)
        indices = [x if x is None else as_index_array(x, name, device) for name, x in named_tensors]
        return (
            self.schema.infer_missing_counts(counts, indices) if self.implied_node_sets else counts,
            num_graphs,
            indices,
        )

    def get_structure_arguments(self, bound: BoundArguments) -> tuple[dict[str, int], int | None, list[Tensor | None]]:
        """Returns the node counts, the number of graphs or None, and the schema's index tensors from `bound`.

        The tensors are the edge indices, followed by each node set's batch vector or None. A `Graph` supplies a missing
        batch vector and number of graphs. The batch vectors in `bound` are replaced by their `as_index` conversions.
        It does not read the values of the indices, so it also works during tracing.
        """
        for _, name in self.schema.batches:
            if name in bound:
                bound[name] = as_index(bound[name], name)
        counts = self._infer_counts(bound)
        num_graphs, edges = counts.pop(GRAPH_COUNT_KEY, None), []
        batches = {nodes: bound.get(name) for nodes, name in self.schema.batches}
        for _, name, *endpoints in self.schema.edges:
            graph = bound[name]
            edges.append(graph._index if isinstance(graph, Graph) else as_edge_index(graph, name))
            if isinstance(graph, Graph) and graph._batch is not None:
                batches |= {nodes: graph._batch for nodes in endpoints if nodes in batches and batches[nodes] is None}
                num_graphs = graph.num_graphs if num_graphs is None else num_graphs
        return counts, num_graphs, [*edges, *batches.values()]
