"""The compiled program of a spec's declaration, which is elaborated again for other shapes and absent inputs.

An input is open if the hyperparameters do not determine its feature shape, and absent if a call omits it.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import Any

from mpcompile.analysis.receptive import ReceptiveField, receptive_field
from mpcompile.api.compiled_program import CompiledProgram
from mpcompile.api.extra_outputs import ObservedOutputPacker, append_named_values
from mpcompile.api.outputs import OutputPacker
from mpcompile.diagnostics import SpecError
from mpcompile.driver.elaborate_and_check import (
    Shapes,
    check_program,
    elaborate_program,
    elaborate_with_inferred_shapes,
)
from mpcompile.elaborate import Instance
from mpcompile.elaborate.instances import Elaboration
from mpcompile.ir import Program
from mpcompile.ir.structure_requirements import find_structure_requirements


@dataclass(frozen=True)
class Options:
    """The `backend` and `allow` arguments of `load`. Pickles store this class's path and field names."""

    backend: str = "auto"
    allow: tuple[str, ...] = ()


class Blueprint(CompiledProgram):
    """A checked program and the cache of its compiled variants, without weights.

    Pickles store this class's path, the order of its constructor's arguments and the attribute name `passed_inputs`, so
    these must not change.
    """

    def __init__(
        self,
        instance: Instance,
        options: Options,
        resolved_shapes: Shapes | None = None,
        extra_outputs: Sequence[str] = (),
    ) -> None:
        """Elaborates and checks `instance`, with the named intermediate values `extra_outputs` as further outputs.

        `resolved_shapes` has the feature shapes of open inputs for which the parameters were created.
        """
        self.instance, self.options, self.extra_outputs = instance, options, extra_outputs
        elaboration = elaborate_with_inferred_shapes(instance, options.allow, resolved_shapes)
        self.run_record, self.warnings = elaboration.context, check_program(elaboration.program)
        open_names = elaboration.context.open_inputs
        self.resolved_shapes = {name: shape for name, shape in (resolved_shapes or {}).items() if name in open_names}
        program = self._apply_submodule_modes(self._append_extra_outputs(elaboration).program)
        super().__init__(program, options.backend, list(open_names), instance.declaration.keyword == "aggregator")
        self.has_observers = bool(instance.observed)
        self.has_modes = any(x.op in ("phase", "sample") for x in program.instructions)
        self.receptive_field = cache(self._compute_receptive_field)

    def __reduce__(self) -> tuple[Any, ...]:
        return Blueprint, (self.instance, self.options, self.resolved_shapes), {"passed_inputs": self.passed_inputs}

    def _append_extra_outputs(self, elaboration: Elaboration) -> Elaboration:
        """Returns `elaboration` with `extra_outputs` appended.

        They are added after the symmetry check, since an intermediate value need not be symmetric.
        """
        return append_named_values(elaboration, self.extra_outputs)

    def _apply_submodule_modes(self, program: Program) -> Program:
        """Returns `program` in training mode if only submodules train, and otherwise unchanged.

        Those submodules then train in both branches of the program, and therefore also in an export.
        """
        modes = self.instance.modes
        return program.specialize_mode(True) if modes and not modes[""] else program

    def _merge_resolved_shapes(self, absent: Sequence[str], shapes: Mapping[str, Sequence[int]]) -> Shapes:
        """Returns `resolved_shapes` overridden by `shapes`, without the inputs in `absent`."""
        return {name: tuple(shape) for name, shape in {**self.resolved_shapes, **shapes}.items() if name not in absent}

    def specialize_program(self, absent: Sequence[str], shapes: Shapes) -> Program:
        """Returns the checked program for calls that omit the inputs `absent` and whose open inputs have `shapes`."""
        inputs_by_name = {program_input.name: program_input for program_input in self.program.inputs}
        for name in absent:
            if not inputs_by_name[name].optional:
                raise TypeError(f"{self.binder.format_usage()} needs `{name}`")
        shapes = self._merge_resolved_shapes(absent, shapes)
        same_shapes = all(inputs_by_name[name].value.shape == shape for name, shape in shapes.items())
        if same_shapes and all(inputs_by_name[name].default for name in absent):
            return self.program.with_defaults(absent)
        return self._apply_submodule_modes(self._elaborate_variant(absent, shapes).program)

    def _elaborate_variant(self, absent: Sequence[str], shapes: Shapes) -> Elaboration:
        """Elaborates the instance for `absent` and `shapes`, and checks that it can run on the model's weights."""
        elaboration = elaborate_with_inferred_shapes(self.instance, self.options.allow, shapes, absent)
        check_program(elaboration.program)
        causes = [*(f"no `{x}`" for x in absent), *(f"`{x}` of feature shape {list(s)}" for x, s in shapes.items())]
        self._require_compatible_variant(elaboration.program, causes)
        for key, digest in elaboration.context.replaced_digests.items():
            if self.run_record.replaced_digests.get(key, digest) != digest:
                raise ValueError(
                    f"with {' and '.join(causes)}, {self.instance.name} constructs the submodule `{key}` with other "
                    "hyperparameters, which an edited model cannot do; give the input's size as a hyperparameter"
                )
        return self._append_extra_outputs(elaboration)

    def specialize_for_export(self, absent: Sequence[str], shapes: Mapping[str, Sequence[int]]) -> Program:
        """Returns the result of `specialize_program`, with every feature shape fixed as an exported file requires.

        Raises a ValueError if `shapes` names an input that is not open, or lacks one that accepts several widths.
        """
        open_names = [name for name, _ in self.open_inputs if name not in absent]
        for name in shapes.keys() - open_names:
            raise ValueError(
                f"`{name}` is not an input with an open shape; those are: {', '.join(open_names) or 'none'}"
            )
        shapes = self._merge_resolved_shapes(absent, shapes)
        program = self.specialize_program(absent, shapes)
        sizes = {program_input.name: program_input.value.shape for program_input in program.inputs}
        for name in open_names:
            if name not in shapes and self._accepts_shapes(absent, {**shapes, name: tuple(2 * n for n in sizes[name])}):
                raise ValueError(
                    f"`{name}` can have any width, but a file needs one: pass shapes={{{name!r}: [WIDTH]}}, "
                    f"or --shape {name}=WIDTH"
                )
        return program

    def enumerate_absent_input_variants(self, shapes: Mapping[str, Sequence[int]]) -> list[Program]:
        """Returns a program for each non-empty subset of the optional inputs without defaults that a call can omit."""
        optional_without_default = [
            x.name for x in self.program.inputs if x.optional and not (x.default or x.source_input_name)
        ]
        programs = []
        for absent in (
            subset
            for n in range(len(optional_without_default))
            for subset in combinations(optional_without_default, n + 1)
        ):
            with suppress(SpecError, ValueError):
                present_shapes = {name: tuple(shape) for name, shape in shapes.items() if name not in absent}
                programs.append(self.specialize_program(absent, present_shapes))
        return programs

    def _compute_receptive_field(self, training: bool) -> ReceptiveField:
        """Returns the union of the receptive fields over all subsets of absent inputs, in the mode `training`."""
        fields = [receptive_field(x, training) for x in (self.program, *self.enumerate_absent_input_variants({}))]
        return ReceptiveField(
            max(x.local_hops for x in fields),
            max(x.feature_hops for x in fields),
            tuple(sorted({step for x in fields for step in x.steps})),
            tuple(dict.fromkeys(reason for x in fields for reason in x.reasons)),
        )

    def _accepts_shapes(self, absent: Sequence[str], shapes: Mapping[str, Sequence[int]]) -> bool:
        """Returns whether the instance elaborates without errors for `absent` and `shapes`."""
        try:
            elaborate_program(self.instance, self.options.allow, {name: tuple(x) for name, x in shapes.items()}, absent)
        except SpecError:
            return False
        return True

    def _require_compatible_variant(self, program: Program, causes: Iterable[str]) -> None:
        """Raises a ValueError if `program` needs a parameter, input, node set or edge set that the model lacks.

        A variant runs on the model's weights, and on the structure that the model's signature has validated. `causes`
        describes, for the error message, how the variant differs.
        """
        cause = f"with {' and '.join(causes)}, {self.instance.name}"
        weights = {p.value for p in self.program.parameters}
        for p in program.parameters:
            if p.value not in weights:
                raise ValueError(
                    f"{cause} needs a parameter `{p.key}` of shape {list(p.value.shape)}, which it was not built with; "
                    "give the input's size as a hyperparameter"
                )
        old, new = find_structure_requirements(self.program), find_structure_requirements(program)
        has_node_sets = {*old.node_sets} >= {*new.node_sets} and {*old.batch} >= {*new.batch}
        has_inputs = {x.name for x in self.program.inputs} >= {x.name for x in program.inputs}
        if not (has_node_sets and has_inputs and old.edge_sets.items() >= new.edge_sets.items()):
            raise ValueError(f"{cause} reads other inputs, node sets or edge sets than its arguments describe")

    def _specialize_call(self, training: bool, absent: Sequence[str], shapes: Shapes) -> tuple[Program, OutputPacker]:
        if not self.has_observers:
            program = self.specialize_program(absent, shapes).specialize_mode(training)
            return program, self._get_output_packer(program)
        elaboration = self._elaborate_variant(absent, self._merge_resolved_shapes(absent, shapes))
        observed = ObservedOutputPacker(elaboration, self._get_output_packer(elaboration.program))
        program = observed.program.specialize_mode(training)
        self._require_compatible_variant(program, ["hooks on its submodules"])
        return program, observed
