"""Checks at each call that a module tree is unchanged."""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

from torch import nn

from mpcompile.api.hooks import GLOBAL_HOOK_TABLES
from mpcompile.api.state import Scope
from mpcompile.api.tree_building import copy_containers

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PLAIN_TYPES = (bool, int, float, str, tuple, list, type(None))


def list_watched_attributes(module: nn.Module) -> list[str]:
    """Returns the names of the attributes in `module.__dict__` that decide what it computes."""
    attributes = vars(module)
    if "_definition" in attributes:
        names = attributes["_definition"].hyperparameters.keys() - attributes["_initial_values"].keys() - {"training"}
        return ["training", "_definition", *(name for name in attributes if name in names)]
    if isinstance(module, Scope):
        return ["training"]
    return [name for name, x in attributes.items() if not name.startswith("_") and isinstance(x, _PLAIN_TYPES)]


class TreeGuard:
    """Records the attributes, children and hooks of `root` and `submodules`, to detect later edits.

    It holds no reference to the root, which owns it, so that reference counting still frees a model.
    """

    def __init__(self, root: nn.Module, submodules: Sequence[nn.Module]) -> None:
        self.empty_tables: list[Any] = []
        self.containers: list[Any] = []
        self.copies: list[Any] = []
        self.root_class, self.root_size = type(root), len(vars(root))
        self.get_root_values = self._watch_module(root, ())
        self.root_values = self.get_root_values(vars(root))
        self._watch_tables(GLOBAL_HOOK_TABLES)
        self.expected: list[tuple[Any, ...]] = []
        for module in submodules:
            attributes, get_values = vars(module), self._watch_module(module, HOOK_TABLES)
            self.expected.append(
                (module, type(module), attributes, len(attributes), get_values, get_values(attributes))
            )

    def _watch_tables(self, tables: Iterable[Any]) -> None:
        for table in tables:
            if table:
                self.containers.append(table)
                self.copies.append(dict(table))
            else:
                self.empty_tables.append(table)

    def _watch_module(self, module: nn.Module, hook_tables: Sequence[str]) -> Any:
        """Returns a getter for the watched values. The mutable ones among them are also compared with copies."""
        attributes, names = vars(module), list_watched_attributes(module)
        self._watch_tables(attributes[name] for name in ("_modules", *hook_tables))
        for value in (attributes[name] for name in names):
            if (copy := copy_containers(value)) is not value and not _is_immutable(value):
                self.containers.append(value)
                self.copies.append(copy)
        names += ["_modules", "_parameters", "_buffers", *hook_tables]
        return itemgetter(*names)

    def is_valid(self, root: nn.Module) -> bool:
        """Returns whether the tree below `root` is unchanged since the guard was created."""
        try:
            for module, module_class, attributes, size, get_values, values in self.expected:
                if get_values(attributes) != values or type(module) is not module_class or len(attributes) != size:
                    return False
            attributes = root.__dict__
            return (
                self.get_root_values(attributes) == self.root_values
                and type(root) is self.root_class
                and len(attributes) == self.root_size
                and not any(self.empty_tables)
                and self.containers == self.copies
            )
        except (KeyError, RuntimeError, ValueError):  # An attribute was deleted, or replaced by an array.
            return False


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if isinstance(value, tuple) else not isinstance(value, list | dict)
