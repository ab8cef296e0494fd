"""Builds one program that covers every combination of passed and omitted optional inputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mpcompile.ir import Port, Program, Value, make
from mpcompile.ir import build as b
from mpcompile.ir.traversal import topological_sort


def _is_covered_by_input(port: Port, default: Value) -> bool:
    """Returns whether `default` is a finite constant for a plain `port`, and so a value that a caller could pass."""
    number = b.get_scalar_constant(default)
    return number is not None and math.isfinite(number) and port.geometric_type == "plain"


def _make_presence_flag(x: Value) -> Value:
    """Returns a new boolean input that is true when the caller passes the optional input `x`."""
    return make("input", name=f"`{x.attrs['name']}` is passed", dtype="bool", shape=())


def _get_dependencies(defaults: dict[Value, Value], y: Value) -> Sequence[Value]:
    """Returns the operands of `y`, followed by its default if `y` is in `defaults`."""
    return [*y.args, defaults[y]] if y in defaults else y.args


def generalize_optional_inputs(program: Program) -> Program:
    """Returns `program` with an added boolean input that selects between each optional input and its default."""
    defaults = {x.value: x.default for x in program.inputs if x.default and not _is_covered_by_input(x, x.default)}
    if not defaults:
        return program
    replacements: dict[Value, Value] = {}
    for y in topological_sort(program.roots, get_operands=partial(_get_dependencies, defaults)):
        replacements[y] = (
            b.select(_make_presence_flag(y), y, replacements[defaults[y]])
            if y in defaults
            else y.with_operands(*(replacements[x] for x in y.args))
        )
    presence_flags = [_make_presence_flag(x) for x in reversed(defaults) if x in replacements]
    inputs = (*program.inputs, *(Port(x.attrs["name"], x) for x in presence_flags))
    return replace(program.rewrite_values(lambda _: replacements), inputs=inputs)
