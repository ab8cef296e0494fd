"""Adds intermediate values to a program's outputs: those that `with_outputs` names, and those that hooks read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from mpcompile.analysis.source_locations import get_call_path
from mpcompile.api.outputs import OutputPacker
from mpcompile.diagnostics import format_name_suggestion
from mpcompile.elaborate.instances import Elaboration
from mpcompile.elaborate.outline import SubmoduleCall, join_key
from mpcompile.elaborate.type_checks import is_edge_set
from mpcompile.ir import Port, Value
from mpcompile.syntax.keywords import normalize_name


def append_named_values(elaboration: Elaboration, names: Sequence[str]) -> Elaboration:
    """Returns `elaboration` with an output for each of `names`. A name that is rebound has its last value."""
    program, bindings = elaboration.unmarked_program, elaboration.context.keyed_bindings
    if not names:
        return elaboration
    values = {join_key(*get_call_path(x.location), x.name): x.value for _, x in bindings}
    depths: dict[str, int] = {}
    for key, x in bindings:
        # A layer that is stored `as ""` has its parent's key, and must not hide its parent's names.
        if key is not None and depths.setdefault(name := join_key(key, x.name), len(x.location.call_stack)) >= len(
            x.location.call_stack
        ):
            values[name], depths[name] = x.value, len(x.location.call_stack)
    program_outputs = list(program.outputs)
    for name in names:
        if normalize_name(name) not in values:
            hint = format_name_suggestion(name, values) or "`mpcompile explain` lists its values"
            raise ValueError(f"{program.name} has no value `{name}`; {hint}")
        value, field = values[normalize_name(name)], normalize_name(name).replace(".", "_")
        if value.dtype == "domain" and not is_edge_set(value):
            raise ValueError(f"`{name}` is a node set, which cannot be an output")
        while any(output.name == field for output in program_outputs):
            field += "_"
        program_outputs.append(Port(field, value, location=program_outputs[0].location))
    return elaboration.append_outputs(program_outputs[len(program.outputs) :])


class ObservedResult(NamedTuple):
    """A model's result together with the values that the hooks of its submodules receive."""

    result: Any
    calls: list[tuple[str, tuple[Any, ...], dict[str, Any], Any]]
    """For each call of a submodule that has hooks: its key, `args`, `kwargs` and result."""


class ObservedOutputPacker(OutputPacker):
    """Splits a program's outputs into the model's result and the values that hooks read."""

    def __init__(self, elaboration: Elaboration, outputs: OutputPacker) -> None:
        self.result_packer, self.fields, self.calls = (
            outputs,
            outputs.fields,
            list(map(_insert_edges, elaboration.context.observed_calls)),
        )
        self.indices: dict[Value, int] = {}
        for call in self.calls:
            self._collect_values([call.args, list(call.kwargs.values()), call.result])
        program_outputs = (Port(f"_observed{index}", x) for x, index in self.indices.items())
        self.program = elaboration.append_outputs(program_outputs).program

    def _collect_values(self, value: Any) -> None:
        """Assigns an output index to each IR value in `value`, which may be a nested list."""
        if isinstance(value, Value):
            self.indices.setdefault(value, len(self.fields) + len(self.indices))
        for item in value if isinstance(value, list) else ():
            self._collect_values(item)

    def pack_outputs(self, outputs: Sequence[Tensor]) -> ObservedResult:
        def resolve_value(value: Any) -> Any:
            if isinstance(value, list):
                return tuple(map(resolve_value, value))
            return outputs[self.indices[value]] if isinstance(value, Value) else value

        calls = [
            (
                call.key,
                resolve_value(call.args),
                {name: resolve_value(x) for name, x in call.kwargs.items()},
                resolve_value(call.result),
            )
            for call in self.calls
        ]
        return ObservedResult(self.result_packer.pack_outputs(outputs[: len(self.fields)]), calls)


def _insert_edges(call: SubmoduleCall) -> SubmoduleCall:
    """Returns `call` with its edge set as the second argument, as in a call from Python."""
    if call.edges is None or any(x is call.edges for x in call.args):
        return call
    kwargs = {name: x for name, x in call.kwargs.items() if name != "edges"}
    return replace(call, args=[*call.args[:1], call.edges, *call.args[1:]], kwargs=kwargs)
