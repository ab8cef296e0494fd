"""Prints the IR of any stage as text, with one instruction per line."""

from collections.abc import Mapping
from typing import Any

from mpcompile.ir import build as b
from mpcompile.ir.program import Program
from mpcompile.ir.traversal import topological_sort_with_bodies
from mpcompile.ir.value import Value

_MAX_PRINTED_ELEMENTS = 8


def _format_attribute(y: Value, attr: Any, labels: Mapping[Value, str]) -> str:
    if isinstance(attr, tuple):
        return f"[{', '.join(_format_attribute(y, item, labels) for item in attr)}]"
    if isinstance(attr, bytes):
        return str(b.get_const_array(y).tolist()) if y.row_numel <= _MAX_PRINTED_ELEMENTS else "..."
    return labels[attr] if isinstance(attr, Value) else repr(attr)


def _format_type(y: Value, labels: Mapping[Value, str]) -> str:
    if y.category:
        return f"{y.category} domain"
    element = f"index into {labels[y.target]}" if y.type.target else f"{y.dtype}{list(y.shape)}"
    return f"{element} on {labels[y.domain]}" if y.domain else element


def _format_instruction(y: Value, labels: Mapping[Value, str]) -> str:
    attrs = {name: attr for name, attr in y.attrs.items() if name not in ("dtype", "shape")}
    arguments = [labels[x] for x in y.args]
    arguments += [f"{name}={_format_attribute(y, attr, labels)}" for name, attr in sorted(attrs.items())]
    return f"{labels[y]} = {y.op}({', '.join(arguments)}) : {_format_type(y, labels)}"


def format_program(program: Program) -> str:
    """Returns the instructions, outputs and buffer updates of `program`. The bodies of folds and scans come first."""
    order = topological_sort_with_bodies(program.roots)
    labels = {y: f"%{number}" for number, y in enumerate(order)}
    comments = {binding.value: f"  # {binding.name}" for binding in reversed(program.bindings)}
    lines = [_format_instruction(y, labels) + comments.get(y, "") for y in order]
    lines += [f"output {port.name} = {labels[port.value]}" for port in program.outputs]
    lines += [f"update {p.key} = {labels[p.update]}" for p in program.parameters if p.update]
    return "\n".join(lines)
