"""Gives each independent variable of a `grad` an identity that no substitution can merge with another value.

Values are interned, so replacing two inputs by equal defaults, or `dropout(x)` by `x`, merges two values. All uses of
an independent variable therefore read it through a uniquely numbered `variable` op. These ops are removed only after
every `grad` has been decomposed.
"""

from collections.abc import Sequence
from dataclasses import replace

from mpcompile.ir.program import Program
from mpcompile.ir.traversal import find_dependents, rebuild_values, topological_sort
from mpcompile.ir.value import Value, make
from mpcompile.ir.verify import collect_all_values


def find_differentiated(order: Sequence[Value]) -> set[Value]:
    """Returns the values that the `grad` ops in `order` backpropagate through, and their independent variables."""
    return {
        x
        for y in order
        if y.op == "grad"
        for x in find_dependents(topological_sort(y.args[:1], y.args[1:]), y.args[1:])
    }


def mark_variables(program: Program) -> Program:
    """Returns `program` with a `variable` op around exactly the independent variables of its `grad` ops.

    An input whose default is such a value bypasses the op, so it stays independent, as it is when the caller passes it.
    """
    values = collect_all_values(program)
    differentiated = dict.fromkeys(y.args[1] for y in values if y.op == "grad")
    roots = [*values, *(x.value for x in program.bindings)]
    if not differentiated and not any(y.op == "variable" for y in roots):
        return program
    numbers = {x: number for number, x in enumerate(x for x in values if x in differentiated)}
    unmarked: dict[Value, Value] = {}

    def mark_value(value: Value, args: tuple[Value, ...]) -> Value:
        unmarked[value] = args[0] if value.op == "variable" else value.with_operands(*args)
        return make("variable", unmarked[value], number=numbers[value]) if value in numbers else unmarked[value]

    rebuild_values(roots, mark_value)
    # The values of a fold's body have source locations too, but are not operands of any instruction.
    locations = {value: x for value, x in program.locations.items() if value.op != "variable"}
    mapping = {value: value for value in locations} | unmarked
    inputs = tuple(replace(port, default=port.default and unmarked[port.default]) for port in program.inputs)
    return replace(program, inputs=inputs, locations=locations).rewrite_values(lambda _: mapping)


def remove_variables(roots: Sequence[Value]) -> dict[Value, Value]:
    """Maps each value to an equal one without `variable` ops. `roots` must hold no `grad`."""
    return rebuild_values(roots, lambda value, args: args[0] if value.op == "variable" else value.with_operands(*args))
