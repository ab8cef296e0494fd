"""Builds a model's data-flow diagram, with one box for each statement, however many times a loop executes it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from mpcompile.analysis.source_locations import get_call_path, get_source_text
from mpcompile.elaborate.modules import load_prelude
from mpcompile.elaborate.static_values import format_domain, format_type
from mpcompile.ir import Binding, Program, SourceLocation, Value
from mpcompile.ir.traversal import topological_sort

COLOURS = {
    "input": ("#f1f3f5", "#495057"),
    "message": ("#fff4e0", "#a35b00"),
    "aggregate": ("#e3f0ff", "#1659a8"),
    "update": ("#e6f6ea", "#1e7336"),
    "readout": ("#f3eaff", "#6a34b5"),
    "output": ("#f1f3f5", "#212529"),
}
"""The fill and stroke colours for each statement keyword that gets a box."""


@dataclass
class Box:
    statement: str
    name: str
    formula: str
    layer: str
    """The label of the enclosing layer call, or "" in the model's body."""
    types: list[str] = field(default_factory=list)
    """The value's type in each loop iteration."""

    @property
    def title(self) -> str:
        return self.name + (f" ×{len(self.types)}" if len(self.types) > 1 else "")

    @property
    def type(self) -> str:
        distinct = list(dict.fromkeys(self.types))
        return ", ".join(distinct if len(distinct) <= 2 else [distinct[0], "…", self.types[-1]])


@dataclass(frozen=True)
class Diagram:
    title: str
    boxes: list[Box]
    arrows: list[tuple[int, int]]
    """Pairs of source and target box indices. An arrow whose target is not a later box is a loop's back edge."""


def is_outside_prelude(binding: Binding) -> bool:
    """Returns whether `binding` is outside calls to the prelude's layers, which reports treat as built-ins."""
    return not binding.location.call_stack or binding.location.span.file != load_prelude().source.file


def make_type_formatter(program: Program) -> Callable[[Binding], str]:
    """Returns a function that formats the type of a binding of `program` in spec notation.

    Only the program's inputs and outputs have geometric types such as `point`.
    """
    geometric_types = {
        (x.name, x.value): x.geometric_type for x in (*program.inputs, *program.outputs) if x.geometric_type != "plain"
    }

    def format_binding_type(binding: Binding) -> str:
        if binding.value.dtype == "domain":
            return " -> ".join(map(format_domain, binding.value.info.endpoints or [binding.value]))
        name, geometric_type = format_type(binding.value), geometric_types.get((binding.name, binding.value))
        head, bracket, shape = name.rpartition("[")
        return f"{head} {geometric_type}{bracket}{shape}".lstrip() if geometric_type and bracket else name

    return format_binding_type


def _is_drawn(binding: Binding) -> bool:
    """Returns whether `binding` gets a box. The inputs and outputs of called layers do not."""
    return (
        binding.statement in COLOURS
        and is_outside_prelude(binding)
        and not (binding.location.call_stack and binding.statement in ("input", "output"))
    )


def _get_right_hand_side(statement: str) -> str:
    """Returns the text after the assignment's `=` in `statement`, or "" if it has none.

    An `=` inside brackets is skipped: it belongs to the type, or to the edge set after `over`.
    """
    depths = accumulate((character in "([") - (character in ")]") for character in statement)
    return next((statement[i + 1 :].strip() for i, depth in enumerate(depths) if statement[i] == "=" and not depth), "")


def _make_box(binding: Binding) -> Box:
    formula = "" if binding.statement == "input" else _get_right_hand_side(get_source_text(binding.location.span))
    layer = (
        f"{'.'.join(get_call_path(binding.location))}: {binding.location.call_stack[-1][0]}"
        if binding.location.call_stack
        else ""
    )
    return Box(binding.statement, binding.name, formula, layer)


def build_diagram(program: Program) -> Diagram:
    format_binding_type = make_type_formatter(program)
    boxes: list[Box] = []
    box_indices: dict[tuple[str, SourceLocation], int] = {}
    box_by_value: dict[Value, int] = {}
    arrows: dict[tuple[int, int], None] = {}
    for x in filter(_is_drawn, program.bindings):
        box_index = box_indices.setdefault((x.name, x.location), len(boxes))
        if box_index == len(boxes):
            boxes.append(_make_box(x))
        boxes[box_index].types.append(format_binding_type(x))
        # A loop-invariant value is the same object in every iteration, and gets no back edge.
        if x.statement != "input" and box_by_value.get(x.value) != box_index:
            arrows |= {
                (box_by_value[y], box_index): None
                for y in topological_sort([x.value], box_by_value)
                if y in box_by_value
            }
        box_by_value[x.value] = box_index
        if x.value.op == "reshape":
            # Consecutive reshapes are merged, so a later value may refer directly to this reshape's operand.
            box_by_value.setdefault(x.value.args[0], box_index)
    parameter_count = sum(p.value.row_numel for p in program.parameters if p.trainable)
    return Diagram(f"{program.name}: {parameter_count:,} parameter{'s' * (parameter_count != 1)}", boxes, list(arrows))
