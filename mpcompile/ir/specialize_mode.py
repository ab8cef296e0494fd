"""Specialises values to training or evaluation mode."""

from collections.abc import Sequence

from mpcompile.ir.traversal import rebuild_values
from mpcompile.ir.value import Value, make


def specialize_mode(roots: Sequence[Value], training: bool) -> dict[Value, Value]:
    """Maps each value to its form in the mode `training`, with no `phase` op and, in evaluation, no `sample` op."""

    def specialize_value(value: Value, args: tuple[Value, ...]) -> Value:
        if value.op == "phase":
            return args[0 if training else 1]
        if not training and value.op == "sample":
            return args[0]
        if not training and value.op == "origin" and value.args[0].op == "sample":
            return make("ids", args[0])
        if value.op == "gather" and args[1].op == "ids":
            return args[0]
        return value.with_operands(*args)

    return rebuild_values(roots, specialize_value)
