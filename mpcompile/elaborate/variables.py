"""Lets `grad` distinguish values that a spec declares separately but that are equal as IR expressions.

These are named constants, a layer's inputs that share a default or an argument, and a `dropout`, `sample` or `by_mode`
that has no effect. Each gets a `variable` op, which hides constants and equal edge sets from the elaborator. So a spec
is first elaborated without those ops, and again with them only if it has both a `grad` and such a value.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir.traversal import rebuild_values

if TYPE_CHECKING:
    from mpcompile.elaborate.context import CallFrame


@dataclass
class VariableState:
    """Tracks the `variable` ops of one elaboration."""

    enabled: bool = False
    has_grad: bool = False
    count: int = 0
    """The number of values that needed a `variable` op, whether or not `enabled` gave them one."""
    input_owners: dict[Value, CallFrame] = field(default_factory=dict)
    """For each `variable` op that stands for an input: the call that declares the input."""

    @property
    def requires_second_pass(self) -> bool:
        return self.has_grad and self.count > 0


def make_distinct(frame: CallFrame, x: Value) -> Value:
    """Returns a value that equals `x` and that `grad` can tell from every other."""
    if (
        x.dtype != "float"
        or not x.domain
        or any(caller.set_context.keyword == "fold" for caller in frame.iterate_frames())
    ):
        return x
    variables = frame.context.variables
    variables.count += 1
    return make("variable", x, number=variables.count) if variables.enabled else x


def make_distinct_edges(frame: CallFrame, edges: Value) -> Value:
    """Returns a set with the same edges as `edges`, whose values `grad` can tell from those on `edges`."""
    mask = make_distinct(frame, b.spread(b.const(1.0), edges))
    return make("filter", mask > 0) if frame.context.variables.enabled else edges


def separate_constant(frame: CallFrame, value: Any) -> Any:
    """Returns what a statement binds its name to: `value`, made distinct if it is the same in every row."""
    return make_distinct(frame, value) if isinstance(value, Value) and value.op == "spread" else value


def separate_input(frame: CallFrame, value: Value | None, is_default: bool) -> Value | None:
    """Returns the value of an input of `frame`, made distinct if it is a default or equals an earlier input."""
    if value is None or not (is_default or any(frame.names.get(name) is value for name in frame.input_names[:-1])):
        return value
    distinct = make_distinct(frame, value)
    if distinct is not value:
        frame.context.variables.input_owners[distinct] = frame
    return distinct


def make_grad(frame: CallFrame, y: Value, x: Value) -> Value:
    """Returns the gradient of `y` by `x`. Other inputs of the enclosing layers that equal `x` do not contribute."""
    context = frame.context
    context.variables.has_grad = True
    callers = list(frame.iterate_frames())
    equal_inputs = {v: v for v, owner in context.variables.input_owners.items() if v.args[0] is x and owner in callers}
    if not equal_inputs:
        return make("grad", y, x)
    copies = rebuild_values(
        [y], lambda value, args: value.with_operands(*args), {x: make_distinct(frame, x), **equal_inputs}
    )
    changed = {value: copy for value, copy in copies.items() if copy is not value}
    for value, copy in changed.items():
        context.locations.setdefault(copy, {}).update(context.locations.get(value, {}))
    context.bindings += [
        replace(binding, value=changed[binding.value]) for binding in context.bindings if binding.value in changed
    ]
    return make("grad", copies[y], copies[x])
