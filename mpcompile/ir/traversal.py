"""Traverses and rebuilds dataflow graphs. The algorithms are iterative, so graph depth is unlimited."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property

from mpcompile.ir.value import Value


class PredicateSet:
    """A container of the values that satisfy `predicate`, for use as a `stop_at` argument."""

    def __init__(self, predicate: Callable[[Value], bool]) -> None:
        self.predicate = predicate

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and self.predicate(value)


def topological_sort(
    roots: Iterable[Value],
    stop_at: Container[Value] = (),
    get_operands: Callable[[Value], Sequence[Value]] | None = None,
) -> list[Value]:
    """Returns `roots` and their transitive operands, with each value after its operands.

    Values in `stop_at` are listed, but their operands are not traversed. `get_operands(value)` selects the operands to
    traverse, by default all.
    """
    order: list[Value] = []
    visited: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, entered = stack.pop()
        if entered:
            order.append(value)
        elif value not in visited:
            visited.add(value)
            stack.append((value, True))
            if value not in stop_at:
                stack += [
                    (arg, False)
                    for arg in reversed(get_operands(value) if get_operands else value.args)
                    if arg not in visited
                ]
    return order


def topological_sort_with_bodies(roots: Iterable[Value]) -> list[Value]:
    """Returns `topological_sort(roots)` preceded by the values in the bodies of its folds and scans."""
    order = topological_sort(roots)
    attrs = [item for x in order for attr in x.attrs.values() for item in (attr if isinstance(attr, tuple) else [attr])]
    # A body holds no other body, so one round finds them all.
    return topological_sort([*(item for item in attrs if isinstance(item, Value)), *order])


def find_users(order: Iterable[Value]) -> dict[Value, list[Value]]:
    """Maps each value of `order`, and each operand of one, to the values of `order` that use it."""
    users: dict[Value, list[Value]] = {}
    for value in order:
        users.setdefault(value, [])
        for arg in dict.fromkeys(value.args):
            users.setdefault(arg, []).append(value)
    return users


class DataflowGraph:
    """The values that `roots` depend on, with the users of each."""

    def __init__(self, roots: Sequence[Value]) -> None:
        self.roots = roots

    @cached_property
    def order(self) -> list[Value]:
        return topological_sort(self.roots)

    @cached_property
    def users(self) -> dict[Value, list[Value]]:
        return find_users(self.order)

    def has_single_use(self, x: Value) -> bool:
        """Returns whether `x` has one user and is not a root."""
        return len(self.users[x]) == 1 and x not in self.roots


def find_dependents(order: Iterable[Value], sources: Container[Value]) -> set[Value]:
    """Returns the values of the topologically sorted `order` that are in `sources` or depend on one of them."""
    dependents: set[Value] = set()
    for value in order:
        if value in sources or any(arg in dependents for arg in value.args):
            dependents.add(value)
    return dependents


def rebuild_values(
    roots: Iterable[Value],
    rebuild_value: Callable[[Value, tuple[Value, ...]], Value],
    replacements: Mapping[Value, Value] | None = None,
) -> dict[Value, Value]:
    """Maps `roots` and their transitive operands to `rebuild_value(value, new_args)`, operands first.

    A key of `replacements` maps to its entry there, and its operands are not traversed.
    """
    mapping = dict(replacements or {})
    for value in topological_sort(roots, mapping):
        if value not in mapping:
            mapping[value] = rebuild_value(value, tuple(mapping[arg] for arg in value.args))
    return mapping


def substitute_values(roots: Sequence[Value], replacements: Mapping[Value, Value]) -> list[Value]:
    """Returns `roots` with each key of `replacements` substituted by its value."""
    mapping = rebuild_values(roots, lambda value, args: value.with_operands(*args), replacements)
    return [mapping[root] for root in roots]
