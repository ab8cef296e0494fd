"""Computes the earliest dependency level at which each value can be computed.

Kernels of one level are independent of each other. A level ends where a value must be materialised for all rows before
its users can run: at a gather by an index other than the loop's, a tiled matmul, a global sum or an extern call.
"""

from collections.abc import Container, Iterable

from mpcompile.ir import Value
from mpcompile.scheduling.loop_ir import GLOBAL_SUM_OPS, SEGMENT_REDUCTION_OPS, TILED_OPS, is_row_local

_ROW, _MEMORY = "the same row", "memory"
LevelDependencies = dict[Value | str, int]
"""The highest level that a value reads through each access path: an index, the same row, or memory."""

_FUSABLE_OPS = {"ids", "count", "index", "matmul", *SEGMENT_REDUCTION_OPS}


def is_literal(x: Value) -> bool:
    """Returns whether `x` is a one-element constant, which kernels embed in their code."""
    return x.op == "const" and x.row_numel == 1


def is_fusable(x: Value) -> bool:
    """Returns whether a kernel can compute `x`. Any other value is computed by an extern call."""
    if x.op in GLOBAL_SUM_OPS:
        return x.dtype == "float"
    return (is_row_local(x) and x.op != "contract") or (x.domain is not None and x.op in _FUSABLE_OPS)


def _merge_dependencies(parts: Iterable[LevelDependencies]) -> LevelDependencies:
    """Returns the highest level of each access path in `parts`."""
    merged: LevelDependencies = {}
    for part in parts:
        for access, level in part.items():
            merged[access] = max(level, merged.get(access, level))
    return merged


def _compute_earliest_level(dependencies: LevelDependencies, local_access: Value | str | None) -> int:
    """Returns the lowest level that satisfies `dependencies`, where only `local_access` may read the same level."""
    return max([0, *(level + (access is not local_access) for access, level in dependencies.items())])


def compute_dependency_levels(order: Iterable[Value], materialized: Container[Value]) -> dict[Value, int]:
    """Returns the dependency level of each value of the topologically sorted `order`.

    The `materialized` values have level -1. The extern calls of a level run after its kernels.
    """
    level: dict[Value, int] = {}
    dependencies: dict[Value, LevelDependencies] = {}
    for x in order:
        if x in materialized or not is_fusable(x):
            level[x] = -1 if x in materialized else max([-1, *(level[y] for y in (*x.args, x.domain) if y in level)])
            dependencies[x] = {_MEMORY: level[x]}
            continue
        size_dependency: LevelDependencies = {_MEMORY: level.get(x.domain, -1)} if x.domain else {}
        if x.op == "gather":
            source, index = x.args
            access = index if source not in materialized and is_fusable(source) else _MEMORY
            dependencies[x] = _merge_dependencies([{access: level[source]}, dependencies[index], size_dependency])
        elif x.op == "count":
            dependencies[x] = _merge_dependencies([{_MEMORY: level[x.args[0]]}, size_dependency])
        elif x.op in SEGMENT_REDUCTION_OPS:
            element, index = x.args
            dependencies[x] = {
                _ROW: _compute_earliest_level(
                    _merge_dependencies([dependencies[element], {_MEMORY: level[index]}, size_dependency]), index
                )
            }
        else:
            dependencies[x] = _merge_dependencies([*(dependencies[arg] for arg in x.args), size_dependency])
        if x.op in TILED_OPS:
            dependencies[x] = {_MEMORY: _compute_earliest_level(dependencies[x], None) - 1}
        level[x] = _compute_earliest_level(dependencies[x], _ROW)
        if x.op in GLOBAL_SUM_OPS:
            dependencies[x] = {_MEMORY: level[x]}
    return level
