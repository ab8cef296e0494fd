"""Selects the optional inputs that an exported file includes."""

from collections.abc import Collection, Mapping, Sequence

from mpcompile.api.blueprint import Blueprint
from mpcompile.diagnostics import SpecError
from mpcompile.ir import Program, Value
from mpcompile.ir.traversal import find_dependents, topological_sort

_WEIGHT_APPLICATIONS = ("contract", "gather")


def get_absent_inputs(blueprint: Blueprint, included: Collection[str]) -> list[str]:
    """Returns the optional inputs of `blueprint` that a file with the inputs `included` omits.

    As in a call, a receivers' input that is not in `included` is absent only if its partner on the senders is.
    """
    partners = blueprint.binder.partners
    absent = [name for name in blueprint.optional_input_names if name not in included and name not in partners.values()]
    return absent + [partners[name] for name in absent if name in partners and partners[name] not in included]


def _find_used_parameters(program: Program) -> tuple[set[str], set[str]]:
    """Returns the keys of the parameters that evaluation mode reads, and of those that it applies to an input.

    The second set excludes a weight matrix or a table that is applied only to a constant, such as an input's default.
    """
    roots = program.specialize_mode(False).roots
    values = topological_sort(roots)
    input_dependent = find_dependents(values, [x for x in values if x.op == "input"])
    constant_applications = {x for x in values if x.op in _WEIGHT_APPLICATIONS and x not in input_dependent}

    def get_keys(reached: Sequence[Value]) -> set[str]:
        return {x.attrs["name"] for x in reached if x.op == "param"}

    return get_keys(values), get_keys(topological_sort(roots, constant_applications))


def select_default_inputs(blueprint: Blueprint, shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """Returns the optional inputs that a call has passed, and those without which a parameter would be unused.

    The result includes each input in `shapes`, and each one without which the model cannot run on its weights.
    """
    receivers = blueprint.binder.partners.values()
    candidates = [
        name for name in blueprint.optional_input_names if name not in (*blueprint.passed_inputs, *shapes, *receivers)
    ]
    included = [
        name for name in blueprint.optional_input_names if name in blueprint.passed_inputs or name not in receivers
    ]
    all_used = _find_used_parameters(blueprint.program)

    def is_sufficient(names: Collection[str]) -> bool:
        """Returns whether the program with only the optional inputs `names` still uses every parameter."""
        try:
            used = _find_used_parameters(blueprint.specialize_program(get_absent_inputs(blueprint, names), {}))
        except (SpecError, ValueError):
            return False
        return used[0] >= all_used[0] and used[1] >= all_used[1]

    if is_sufficient(minimal := [name for name in included if name not in candidates]):
        return minimal
    for candidate in reversed(candidates):
        if is_sufficient(remaining := [name for name in included if name != candidate]):
            included = remaining
    return included
