"""Emits the Python expressions of the ops that only the `torch` back end introduces, and of NaN-safe gradients."""

import math
from collections.abc import Container, Iterable

from mpcompile.backends.common.einsum import NameOf
from mpcompile.backends.common.op_emitters import (
    DTYPES,
    EMITTERS,
    Emitter,
    emit_op,
    format_python_number,
    get_literal_number,
)
from mpcompile.ir import Value
from mpcompile.ir.ops.pointwise import BUILTIN_FUNCTIONS
from mpcompile.ir.traversal import find_dependents, topological_sort


def _emit_number(y: Value, name_of: NameOf) -> str:
    """Returns the code of the Python number `y` as a scalar tensor."""
    return f"torch.full((), {format_python_number(y, name_of)}, dtype={DTYPES[y.dtype]}, device=device)"


def _make_call_emitter(function: str) -> Emitter:
    """Returns an emitter that passes an op's operands to the function named `function`."""
    return lambda y, name_of: f"{function}({', '.join(map(name_of, y.args))})"


def _emit_sum_segments(y: Value, name_of: NameOf) -> str:
    return f"sum_segments({', '.join(map(name_of, y.args))}{', exposed=True' * y.attrs['exposed']})"


def _emit_norm(y: Value, name_of: NameOf) -> str:
    """Returns the call of the normalisation function named by `y.op`, with the attributes after the first operand."""
    x, *rest = map(name_of, y.args)
    return f"{y.op}({', '.join([x, *map(repr, y.attrs.values()), *rest])})"


TORCH_EMITTERS: dict[str, Emitter] = {
    **EMITTERS,
    "segment_index": lambda y, name_of: f"SegmentIndex({name_of(y.args[0])}, {name_of(y.target)})",
    **{
        op: _make_call_emitter(op)
        for op in ("gather_rows", "sum_neighbors", "guard_empty_segments", "shift_segment_scores")
    },
    "sum_segments": _emit_sum_segments,
    "shift_axis_scores": "shift_axis_scores({0}, {axes})",
    "positive_root": "{0}.sqrt()",
    "number": _emit_number,
    "segment_counts": "{0}.get_counts()",
    "compute_extremum": "compute_extremum({0}, {1}, {reduction_type}, {empty})",
    "compute_edge_dot": "compute_edge_dot({0}, {1}, {2}, {3}, {y.shape})",
    "fill_empty_segments": "fill_empty_segments({0}, {1}, {empty})",
    "linear": _make_call_emitter("F.linear"),
    "add_linear": "{0}.addmm({1}, {2}.T)",
    "parts": "{0}.split_with_sizes({sizes}, {axis})",
    "part": "{0}[{number}]",
    **dict.fromkeys(("layer_norm", "batch_norm", "frozen_batch_norm"), _emit_norm),
    "norm_output": "{0}[0]",
    "statistic": "{0}[{number}]",
    "sum_into_slots": _make_call_emitter("sum_into_slots"),
    "replace_nan": "{0}.detach().nan_to_num({number}, torch.inf, -torch.inf)",
}


_PIECEWISE_LINEAR = {"abs", "floor", "maximum", "minimum", "relu", "leaky_relu"}
_NAN_SAFE_OPTIONS = {
    **dict.fromkeys({"pow", *BUILTIN_FUNCTIONS} - _PIECEWISE_LINEAR, ", always_mask=True"),
    **dict.fromkeys(("mul", "exp", "sin", "cos", "tanh", "sigmoid", "softplus", "elu", "silu", "gelu"), ""),
    **dict.fromkeys(("div", "sqrt", "log"), ", has_pole=True"),
    **dict.fromkeys(("contract", "total_product"), ", get_masks=mask_product_operands"),
}
"""The ops whose derivative can be infinite or NaN, each with its keyword arguments for `apply_nan_safe`."""


def _emit_nan_safe(y: Value, name_of: NameOf) -> str:
    """Returns the code of `y`, wrapped in `apply_nan_safe` or `reduce_nan_safe` if its derivative can be non-finite."""
    reduction_type = y.attrs.get("kind", "sum")
    factors = [get_literal_number(x) for x in {"mul": y.args, "div": y.args[1:]}.get(y.op, ())]
    if (y.op not in _NAN_SAFE_OPTIONS and reduction_type == "sum") or any(
        number and math.isfinite(number) for number in factors
    ):
        return emit_op(y, name_of, TORCH_EMITTERS)
    names: dict[Value, str] = {}
    body = emit_op(y, lambda x: names.setdefault(x, "uvw"[len(names)]), TORCH_EMITTERS)
    call = f"lambda {', '.join(names.values())}: {body}, {', '.join(map(name_of, names))}"
    if reduction_type == "sum":
        return f"apply_nan_safe({call}{_NAN_SAFE_OPTIONS[y.op]})"
    return f"reduce_nan_safe({call}{', finite_only=True' * (reduction_type == 'prod')})"


def emit_expression(value: Value, name_of: NameOf, nan_safe: bool = False) -> str:
    """Returns the Python expression of the lowered `value`, in which `name_of` names the operands.

    With `nan_safe`, autograd maps a zero cotangent to a zero gradient even where an operand is infinite or NaN.
    """
    return (
        _emit_nan_safe(value, name_of)
        if nan_safe and value.dtype == "float"
        else emit_op(value, name_of, TORCH_EMITTERS)
    )


def find_nan_safe_values(order: Iterable[Value]) -> Container[Value]:
    """Returns the values of `order` that need NaN-safe gradients: the differentiable ones in a branch of a `where`."""
    order = list(order)
    active = find_dependents(order, {x for x in order if x.op in ("input", "param", "slot") and x.dtype == "float"})
    conditionals = {x for x in order if x.op == "where" or ("step" in x.attrs and _has_where(x.attrs["step"]))}
    branches = [arg for x in conditionals for arg in x.args[1:]]
    return active.intersection(topological_sort(branches, {x for x in order if x.dtype != "float" or x.op == "detach"}))


def _has_where(step: Value) -> bool:
    return any(x.op == "where" for x in topological_sort([step]))
