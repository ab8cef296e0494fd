"""Generates the Python wrapper that runs a schedule: its allocations, kernel launches and extern kernel calls."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mpcompile.backends.common.op_emitters import DTYPES, NAMESPACE, emit_op, emit_structure_leaf
from mpcompile.backends.fused.target import Launchable, Target
from mpcompile.ir import Value
from mpcompile.ir.traversal import topological_sort
from mpcompile.runtime.structure import GraphStructure
from mpcompile.scheduling.buffer_packing import map_members, unpack_values
from mpcompile.scheduling.schedule import (
    Schedule,
    SchedulePolicy,
    make_structure_invariant_set,
    schedule_call,
    schedule_values,
)

WrapperFunction = Callable[..., Sequence[Any]]
"""`run(structure, *arguments)` returns a tensor for each root, or the row count for a root that is a domain."""


class ExecutionPlan:
    """The schedule that computes `roots` from `arguments`. Structure-invariant values are cached on the graph."""

    def __init__(self, roots: Sequence[Value], arguments: Sequence[Value], policy: SchedulePolicy) -> None:
        self.roots, self.arguments = roots, arguments
        self.structure_invariant = make_structure_invariant_set()
        roots, arguments = unpack_values(roots), unpack_values(arguments)
        reachable = set(topological_sort(roots, set(arguments)))
        roots = [*roots, *(x.domain for x in arguments if x.domain and x in reachable)]
        self.schedule = schedule_call(roots, set(arguments), self.structure_invariant, policy)

    def compile_wrapper(self, target: Target, dtype: torch.dtype) -> WrapperFunction:
        return _WrapperWriter(target, dtype, self.arguments, self.structure_invariant).compile_function(
            self.schedule, self.roots
        )


class _StructureCacheLoader:
    """Loads structure-invariant `values` from a graph's cache, and computes those that are missing."""

    def __init__(self, values: Sequence[Value], target: Target, dtype: torch.dtype) -> None:
        self.values, self.target, self.dtype = values, target, dtype
        self.candidates = [x for x in topological_sort(values) if x.domain or x.dtype == "domain" or x in values]
        self.plans: dict[tuple[Value, ...], tuple[WrapperFunction, list[Value]]] = {}

    def __call__(self, structure: GraphStructure) -> list[Any]:
        cache = structure.cache.setdefault(self.dtype, {})
        cached = tuple([x for x in self.candidates if x in cache])
        if cached not in self.plans:
            self.plans[cached] = self._compile_missing(cached)
        run, missing = self.plans[cached]
        cache.update(zip(missing, run(structure, *[cache[x] for x in cached]), strict=True))
        results = structure.cache[self] = [cache[x] for x in self.values]
        return results

    def _compile_missing(self, cached: Sequence[Value]) -> tuple[WrapperFunction, list[Value]]:
        """Returns a function that computes the values that are not in `cached`, and the list of those values.

        Intermediate indices and domains are included, since the gradient's CSR structures are built from them.
        """
        order = topological_sort(self.values, cached)
        reusable = [x for x in order if x.dtype == "domain"]
        reusable += [x.args[0] for x in order if x.op == "gather" and x.args[1].op == "order" and x.type.target]
        missing = [x for x in dict.fromkeys([*self.values, *reusable]) if x not in cached]
        return _WrapperWriter(self.target, self.dtype, cached, ()).compile_function(
            schedule_values(missing, cached, (), SchedulePolicy(True)), missing
        ), missing


@dataclass(frozen=True)
class _Statement:
    lines: list[str]
    reads: list[Value]
    writes: list[Value]


class _WrapperWriter:
    """Writes and compiles the Python source of one wrapper function."""

    def __init__(
        self, target: Target, dtype: torch.dtype, arguments: Sequence[Value], structure_invariant: Container[Value]
    ) -> None:
        self.target = target
        self.dtype = dtype
        self.arguments = arguments
        self.structure_invariant = structure_invariant
        self.names = {x: f"v{i}" for i, x in enumerate(arguments)}
        self.contiguous: set[Value] = set()
        """The values whose tensors are known to be contiguous."""
        self.structure_cached: list[Value] = []
        self.statements: list[_Statement] = []
        self.namespace = {**NAMESPACE, "dtype": dtype, "device": target.device}
        self.namespace.update(target=target, allocate_result=target.allocate_tensor, group_index=target.build_csr)

    def _bind_variable(self, x: Value) -> str:
        """Returns the variable of `x`, and assigns a new one if `x` has none."""
        return self.names.setdefault(x, f"v{len(self.names)}")

    def _read_variable(self, x: Value, reads: list[Value]) -> str:
        """Returns the variable that holds `x`, and appends `x` to `reads`.

        A value that the schedule does not list, such as a CSR structure, is computed at its first read.
        """
        if x not in self.names and x in self.structure_invariant:
            self.structure_cached.append(x)
        elif x not in self.names:
            self._emit_extern_call(x)
        reads.append(x)
        return self._bind_variable(x)

    def _emit_extern_call(self, x: Value) -> None:
        """Appends the statement that computes `x` without a generated kernel."""
        reads: list[Value] = []

        def get_name(y: Value) -> str:
            return self.target.emit_operand(y, self._read_variable(y, reads), x)

        if x in self.packs:
            pack = self.packs[x]
            text = (
                f"target.view_member({get_name(pack)}, "
                f"{self._define_constant(pack)}, {self._define_constant(x)}, dtype)"
            )
        elif x.op == "grouping":
            text = f"group_index({get_name(x.args[0])}.contiguous(), {get_name(x.args[0].target)})"
        elif x.op == "order":
            [csr] = x.args
            text = f"{get_name(csr)}[{get_name(csr.args[0].target)} + 1 :]"
        elif target_expression := self.target.emit_extern_call(x, get_name):
            text = target_expression
        elif x.op == "checked":
            # The bounds check runs on a copy, so that a later write to the caller's tensor cannot reach a kernel.
            text = emit_op(x, lambda y: get_name(y) + ".clone()" * (y is x.args[0]))
        elif x.op == "copy":
            text = f"{get_name(x.args[0])}.clone(memory_format=torch.contiguous_format)"
        else:
            text = emit_structure_leaf(x) or emit_op(x, get_name)
        self.statements.append(_Statement([f"{self._bind_variable(x)} = {text}"], reads, [x]))

    def _define_constant(self, constant: object) -> str:
        """Returns a name for `constant` in the generated function."""
        name = f"constant{len(self.namespace)}"
        self.namespace[name] = constant
        return name

    def _emit_launch(self, kernel: Launchable) -> None:
        """Appends the statements that allocate the results of `kernel`, make its inputs contiguous and launch it."""
        entry, arguments = self.target.load_kernel(kernel, self.dtype)
        reads: list[Value] = []
        lines, results, call_arguments = [], list(kernel.results), []
        for x in arguments:
            if x in results and x not in self.names:
                sizes = [self._read_variable(x.row_domain, reads)] if x.domain else []
                shape, size = "".join(f"{n}, " for n in (*sizes, *x.shape)), " * ".join([*sizes, str(x.row_numel)])
                lines.append(f"{self._bind_variable(x)} = allocate_result(({shape}), {size}, {DTYPES[x.dtype]})")
            elif (
                x.dtype != "domain"
                and (name := self._read_variable(x, reads))
                and x not in self.contiguous
                and x not in self.structure_invariant
            ):
                self.contiguous.add(x)
                self.statements.append(_Statement([f"{name} = {self.target.emit_contiguous(x, name)}"], [x], [x]))
            call_arguments.append((x, self._read_variable(x, reads)))
        lines += self.target.emit_launch(
            self._define_constant(entry), call_arguments, [self._bind_variable(x) for x in results]
        )
        self.contiguous.update(results)
        self.statements.append(_Statement(lines, reads, results))

    def compile_function(self, steps: Schedule, roots: Sequence[Value]) -> WrapperFunction:
        """Returns the compiled wrapper that runs `steps` and returns `roots`."""
        self.packs = map_members([*self.arguments, *roots])
        for step in self.target.fuse_steps(steps.steps, roots, self.arguments, self.structure_invariant, self.dtype):
            if not isinstance(step, Value):
                self._emit_launch(step)
            elif step not in self.names:
                self._emit_extern_call(step)
        results = [
            name if x.dtype == "domain" or x in self.contiguous else self.target.emit_contiguous(x, name)
            for x, name in ((x, self._read_variable(x, [])) for x in roots)
        ]
        lines = [*self.target.preamble, *self._list_live_lines(roots), f"return [{', '.join(results)}]"]
        if self.structure_cached:
            self.namespace["load_cached"] = _StructureCacheLoader(self.structure_cached, self.target, self.dtype)
            names = ", ".join(self.names[x] for x in self.structure_cached)
            lines.insert(0, f"[{names}] = structure.cache.get(load_cached) or load_cached(structure)")
        header = f"def run(structure, {', '.join(self.names[x] for x in self.arguments)}):"
        exec(compile("\n    ".join([header, *lines]), "<mpcompile kernels>", "exec"), self.namespace)
        run: WrapperFunction = self.namespace["run"]
        return run

    def _list_live_lines(self, roots: Sequence[Value]) -> list[str]:
        """Returns the lines of the statements that `roots` depend on, with each array deleted after its last use."""
        live, blocks = set(roots), []
        for statement in reversed(self.statements):
            if live.intersection(statement.writes):
                dead_variables = [self.names[x] for x in dict.fromkeys(statement.reads) if x not in live and x.domain]
                blocks.append([*statement.lines, *([f"del {', '.join(dead_variables)}"] if dead_variables else [])])
                live.update(statement.reads)
        return [line for block in reversed(blocks) for line in block]
