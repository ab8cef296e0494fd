"""Emits ops in place where an operand is dead. Allocating an array costs more than the arithmetic that fills it."""

from collections.abc import Container, Sequence

from mpcompile.backends.common.einsum import NameOf
from mpcompile.backends.common.op_emitters import format_literal, get_literal_number
from mpcompile.backends.torch import heuristics
from mpcompile.ir import Value
from mpcompile.ir.composites import match_linear
from mpcompile.ir.traversal import DataflowGraph

_UNSAVED_RESULT_OPS = {
    "add",
    "sub",
    "neg",
    "mul",
    "div",
    "linear",
    "add_linear",
    "gather_rows",
    "sum_segments",
    "sum_neighbors",
}
_UNSAVED_RESULT_OPS |= {"gather", "compute_extremum", "softplus", "silu", "gelu", "sin", "cos", "log"}
"""The ops that allocate their result, and whose backward pass does not read it."""
_ALLOCATING_OPS = _UNSAVED_RESULT_OPS | {"exp", "relu", "sigmoid", "tanh", "leaky_relu", "elu", "compute_edge_dot"}
"""The ops that allocate their result."""
_UNSAVED_OPERAND_OPS = {"add", "sub", "neg", "gather_rows", "gather", "peak"}
"""The ops that allocate their result, and whose backward pass does not read their operands."""
_ALIASING_OPS = {"reshape", "fill_empty_segments", "guard_empty_segments"}
"""The ops whose result either aliases their first operand or is newly allocated."""
_SHIFT_OPS = {"shift_segment_scores", "shift_axis_scores"}
"""The softmax shifts, which alias like `_ALIASING_OPS`, and whose backward pass reads no value."""
_INPLACE_UNARY_OPS = {"neg", "exp", "relu", "sigmoid", "tanh"}
"""The unary functions whose backward pass reads at most their result."""
_ARITHMETIC_OPS = {"add", "sub", "mul", "div"}


def _allocates_result(x: Value, ops: Container[str]) -> bool:
    """Returns whether `x` is a linear op or one of the allocating `ops`."""
    return x.op in ops or match_linear(x) is not None


class Reinplacer(DataflowGraph):
    """Decides which ops may overwrite an operand, and emits their in-place code."""

    def __init__(self, roots: Sequence[Value], nan_safe_values: Container[Value]) -> None:
        super().__init__(roots)
        self.nan_safe_values = nan_safe_values

    def _is_last_use(self, x: Value, y: Value, allowed_ops: Container[str]) -> bool:
        """Returns whether `y` is the last use of `x`, and has its type.

        Every other user of `x` must be one of `allowed_ops` and a dependency of `y`, so that it runs before `y`.
        """
        if x.type != y.type or x in self.roots or x in self.nan_safe_values:
            return False
        earlier = set(y.args)
        for _ in range(heuristics.MAX_INPLACE_SEARCH_DEPTH * (len(self.users[x]) > 1)):
            earlier |= {arg for value in earlier for arg in value.args}
        others = (user for user in self.users[x] if user is not y)
        return all(user in earlier and user.op in allowed_ops and user not in self.nan_safe_values for user in others)

    def _can_overwrite(self, x: Value, y: Value) -> bool:
        """Returns whether `y` may overwrite `x` under autograd. Views are excluded: writing to one is slow."""
        if x.op in _SHIFT_OPS:
            return self._is_last_use(x, y, ()) and self._can_overwrite(x.args[0], x)
        is_view = len(x.shape) != 1 and x.op in ("contract", "linear")
        is_saved = x.op == "div" and get_literal_number(x.args[0]) == 1  # The backward pass of `reciprocal` reads it.
        return (
            _allocates_result(x, _UNSAVED_RESULT_OPS)
            and not (is_view or is_saved)
            and self._is_last_use(x, y, _UNSAVED_OPERAND_OPS)
        )

    def _can_overwrite_without_grad(self, x: Value, y: Value) -> bool:
        """Returns whether `y` may overwrite `x` while autograd is disabled."""
        source = x
        while source.op in _ALIASING_OPS and self.has_single_use(source.args[0]):
            source = source.args[0]
        return (
            _allocates_result(source, _ALLOCATING_OPS)
            and source not in self.nan_safe_values
            and self._is_last_use(x, y, _ALLOCATING_OPS | _UNSAVED_OPERAND_OPS)
        )

    def _emit_arithmetic(self, y: Value, name_of: NameOf) -> str | None:
        """Returns the in-place code of the binary op `y`, or None if it can overwrite neither operand."""
        for x, other in (y.args, y.args[::-1]) if y.op in ("add", "mul") else (y.args,):
            if (number := get_literal_number(other)) is not None:
                if self._can_overwrite(x, y):
                    return f"{name_of(x)}.{y.op}_({format_literal(number)})"
            elif self._can_overwrite(x, y) if y.op in ("add", "sub") else self._can_overwrite_without_grad(x, y):
                return f"{y.op}_({name_of(x)}, {name_of(other)})"
        return None

    def emit_inplace(self, y: Value, name_of: NameOf) -> str | None:
        """Returns code that computes `y` in the memory of one of its operands, or None if that is unsafe."""
        if y.dtype != "float" or not y.domain or y in self.nan_safe_values:
            return None
        if y.op in _ARITHMETIC_OPS:
            return self._emit_arithmetic(y, name_of)
        if y.op == "add_linear" and y.args[0] is not y.args[1] and self._can_overwrite(y.args[0], y):
            return f"add_linear_({', '.join(map(name_of, y.args))})"
        if y.op == "leaky_relu" and y.attrs["slope"] > 0 and self._can_overwrite(y.args[0], y):
            return f"F.leaky_relu_({name_of(y.args[0])}, {format_literal(y.attrs['slope'])})"
        return (
            f"{name_of(y.args[0])}.{y.op}_()"
            if y.op in _INPLACE_UNARY_OPS and self._can_overwrite(y.args[0], y)
            else None
        )
