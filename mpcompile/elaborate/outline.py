"""Defines the records in which elaboration describes a model's submodules."""

from dataclasses import dataclass, field
from typing import Any

from mpcompile.elaborate.static_values import Layer
from mpcompile.ir import Value
from mpcompile.ir.value import Shape


def join_key(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part != "")


def list_prefixes(key: str) -> list[str]:
    """Returns `key` and the keys of its ancestors, longest first. The last is the root's, which is empty."""
    parts = key.split(".") if key else []
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


@dataclass
class SubmoduleCall:
    """One call of a submodule. Its arguments and result are IR values, compile-time values, or lists of them."""

    key: str
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any = None
    edges: Value | None = None
    """The edge set that the callee used, if any."""


@dataclass
class SubmoduleOutline:
    """The submodules by key, including those that are never called."""

    layers: dict[str, Layer] = field(default_factory=dict)
    lists: dict[str, list[Any]] = field(default_factory=dict)
    """The lists whose items are submodules."""
    input_shapes: dict[str, dict[str, Shape]] = field(default_factory=dict)
    """The feature shapes of each layer's inputs in its first call."""
    edge_users: set[str] = field(default_factory=set)
    """The keys of the layers that use an edge set, directly or through their submodules."""
