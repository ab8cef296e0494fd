"""Replaces the inputs of a fused kernel group with placeholders, so that equal layers are rendered only once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mpcompile.backends.llvm.kernel_context import is_derived_weight
from mpcompile.backends.llvm.kernel_fusion import FusedKernelGroup
from mpcompile.ir import Value, make
from mpcompile.ir.stages import LLVM
from mpcompile.ir.traversal import PredicateSet, rebuild_values, substitute_values, topological_sort
from mpcompile.ir.value import Op, Type
from mpcompile.scheduling.dependency_levels import is_literal
from mpcompile.scheduling.loop_ir import Accumulator, Kernel, Loop


def _infer_placeholder(
    domain: Value | None = None, target: Value | None = None, *, number: int, **type_fields: Any
) -> Type:
    return Type(domain=domain, target=target, **type_fields)


LLVM.register_op(Op("stand_in", _infer_placeholder, None, category="leaf"))


class _StageTemplate(NamedTuple):
    materialized: frozenset[Value]
    permuted_edge_data: frozenset[Value]
    loops: tuple[tuple[Value, tuple[Accumulator, ...], tuple[Value, ...]], ...]
    row_outputs: tuple[Value, ...]


class KernelTemplate(NamedTuple):
    """A hashable form of a fused kernel group whose inputs are placeholders. It is the key of the render cache."""

    domain: Value
    stages: tuple[_StageTemplate, ...]
    intermediates: tuple[Value, ...]

    def build_kernel_group(self) -> FusedKernelGroup:
        stages = [
            Kernel(
                self.domain,
                x.materialized,
                x.permuted_edge_data,
                [Loop(i, [*a], [*outputs]) for i, a, outputs in x.loops],
                [*x.row_outputs],
            )
            for x in self.stages
        ]
        return FusedKernelGroup(self.domain, (), (), stages=stages, intermediates=[*self.intermediates])


class TemplateBinding:
    """The template of one fused kernel group, and the mapping between its values and the group's."""

    def __init__(self, group: FusedKernelGroup) -> None:
        self._placeholders: dict[Value, Value] = {}
        """The template value of each materialised input, and of each result of the stages converted so far."""
        stages = tuple(map(self._build_stage_template, group.stages))
        self.template = KernelTemplate(group.domain, stages, tuple(self._placeholders[x] for x in group.intermediates))

    def restore_values(self, values: Sequence[Value]) -> list[Value]:
        """Returns the original of each of `values`, which are template values or are derived from them."""
        domains = {x: x for x in values if x.dtype == "domain"}
        return substitute_values(values, domains | {new: x for x, new in self._placeholders.items()})

    def _get_placeholder(self, x: Value) -> Value:
        """Returns the placeholder of `x`, and creates it at the first use. A domain is its own placeholder."""
        if x.dtype != "domain" and x not in self._placeholders:
            domains = filter(None, (x.domain, x.type.target))
            self._placeholders[x] = make(
                "stand_in", *domains, number=len(self._placeholders), dtype=x.dtype, shape=x.shape
            )
        return self._placeholders.get(x, x)

    def _build_stage_template(self, kernel: Kernel) -> _StageTemplate:
        external = PredicateSet(
            lambda x: x.dtype == "domain" or (x in kernel.materialized and not (is_literal(x) or is_derived_weight(x)))
        )
        accumulators = [a for loop in kernel.loops for a in loop.accumulators]
        order = topological_sort(
            [*kernel.results, *(x for a in accumulators for x in (a.result, a.step, a.final_value))], external
        )
        mapping = rebuild_values(
            order, lambda x, args: x.with_operands(*args), {x: self._get_placeholder(x) for x in order if x in external}
        )
        self._placeholders.update({x: mapping[x] for x in kernel.results})

        def map_accumulator(a: Accumulator) -> Accumulator:
            return replace(a, result=mapping[a.result], step=mapping[a.step], final_value=mapping[a.final_value])

        loops = (
            (
                mapping[loop.index],
                tuple(map(map_accumulator, loop.accumulators)),
                tuple(mapping[x] for x in loop.outputs),
            )
            for loop in kernel.loops
        )
        materialized = [x for x in order if x in kernel.materialized]
        permuted_edge_data = frozenset(mapping[x] for x in materialized if x in kernel.permuted_edge_data)
        return _StageTemplate(
            frozenset(mapping[x] for x in materialized),
            permuted_edge_data,
            tuple(loops),
            tuple(mapping[x] for x in kernel.row_outputs),
        )
