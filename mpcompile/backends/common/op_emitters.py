"""Emits the Python expression of each lowered op.

A domain is represented by its row count. Expressions read the variables `dtype` (the float type), `device` and `seed`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mpcompile.backends.common.einsum import NameOf, emit_contraction, emit_summed_product
from mpcompile.backends.common.runtime import RUNTIME_DEFINITIONS
from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir.ops.reducers import get_identity
from mpcompile.ir.tolerances import DISTANCE_EPSILONS, EIGEN_DENOMINATOR, EIGEN_TOLERANCE, POINT_EPSILONS
from mpcompile.ir.traversal import topological_sort

Emitter = str | Callable[[Value, NameOf], str]
"""A function that returns an op's code, or a format string over its operands, its attributes, `rows` and `shape`."""

NAMESPACE: dict[str, Any] = {"torch": torch, "F": torch.nn.functional, "Tensor": torch.Tensor, **RUNTIME_DEFINITIONS}
"""The globals in which generated expressions are evaluated."""

DTYPES = {"float": "dtype", "int": "torch.int64", "bool": "torch.bool"}


def format_literal(data: Any) -> str:
    """Returns the Python source of a number or a nested list of numbers, including infinities and NaN."""
    if isinstance(data, list):
        return f"[{', '.join(map(format_literal, data))}]"
    return repr(data) if math.isfinite(data) else repr(data).replace("inf", "torch.inf").replace("nan", "torch.nan")


def is_representable_literal(number: float) -> bool:
    """Returns whether `number` can be a literal operand. PyTorch rejects a finite scalar that overflows float32."""
    return not torch.finfo(torch.float32).max < abs(number) < math.inf


def get_literal_number(x: Value) -> Any:
    """Returns the Python number of `x` if it is a scalar constant that can be a literal operand, or else None."""
    number = b.get_const_array(x).item() if x.op == "const" and not x.shape else None
    return number if number is None or is_representable_literal(number) else None


def _is_python_number(x: Value) -> bool:
    """Returns whether `x` can be emitted as a Python number instead of a tensor."""
    return x.op == "number" or get_literal_number(x) is not None


def format_python_number(x: Value, name_of: NameOf) -> str:
    """Returns the code of `x`, a scalar constant or arithmetic on a row count, as a Python number."""
    return (
        str(x.attrs["code"].format(name_of(x.args[0]))) if x.op == "number" else format_literal(get_literal_number(x))
    )


def format_operands(operands: Sequence[Value], name_of: NameOf) -> list[str]:
    """Returns the code of each of `operands`. A number is a literal if another operand gives the result its type."""
    has_tensor_operand = not all(map(_is_python_number, operands))
    return [
        f"({format_python_number(x, name_of)})" if has_tensor_operand and _is_python_number(x) else name_of(x)
        for x in operands
    ]


def make_infix_emitter(operator: str) -> Emitter:
    return lambda y, name_of: f" {operator} ".join(format_operands(y.args, name_of))


def _emit_divide(y: Value, name_of: NameOf) -> str:
    if get_literal_number(y.args[0]) == 1:
        return f"{name_of(y.args[1])}.reciprocal()"
    return " / ".join(format_operands(y.args, name_of))


def _format_shape(y: Value, name_of: NameOf) -> str:
    """Returns the comma-separated axis lengths of `y`, starting with its row count if it has a domain."""
    return ", ".join([*([name_of(y.row_domain)] if y.domain else []), *map(str, y.shape)]) or "()"


def _emit_const(y: Value, name_of: NameOf) -> str:
    array, options = b.get_const_array(y), f"dtype={DTYPES[y.dtype]}, device=device"
    if not array.size:
        return f"torch.zeros({list(y.shape)}, {options})"
    return f"torch.tensor({format_literal(array.tolist())}, {options})"


def _emit_pow(y: Value, name_of: NameOf) -> str:
    x, p = y.args[0], get_literal_number(y.args[1])
    if p is None:
        return f"compute_power({name_of(x)}, {name_of(y.args[1])})"
    return f"compute_root({name_of(x)}, {p})" if p > 0 and p % 1 > 0 else f"{name_of(x)} ** {format_literal(p)}"


def _emit_floordiv(y: Value, name_of: NameOf) -> str:
    x, divisor = y.args
    if get_literal_number(divisor):
        return f"{name_of(x)} // {get_literal_number(divisor)}"
    return f"floor_divide({name_of(x)}, {name_of(divisor)})"


def _make_extremum_emitter(clamp_keyword: str) -> Emitter:
    """Returns the emitter of `maximum` or `minimum`, which passes a literal int bound to `clamp` as `clamp_keyword`."""

    def emit_extremum(y: Value, name_of: NameOf) -> str:
        u, v = y.args
        if y.dtype == "int" and get_literal_number(v) is not None:
            return f"{name_of(u)}.clamp({clamp_keyword}={get_literal_number(v)})"
        return f"torch.{y.op}({name_of(u)}, {name_of(v)})"

    return emit_extremum


def _emit_select(y: Value, name_of: NameOf) -> str:
    if y.args[0].op == "number" and y.args[1].type == y.args[2].type:
        return f"select_branch({format_python_number(y.args[0], name_of)}, {name_of(y.args[1])}, {name_of(y.args[2])})"
    return f"torch.where({name_of(y.args[0])}, {', '.join(format_operands(y.args[1:], name_of))})"


def _emit_reshape(y: Value, name_of: NameOf) -> str:
    x = y.args[0]
    if y.shape == (*x.shape, 1):
        return f"{name_of(x)}[..., None]"
    if x.shape == (*y.shape, 1):
        return f"{name_of(x)}.squeeze(-1)"
    return f"{name_of(x)}.reshape({_format_shape(y, name_of)})"


def _emit_transpose(y: Value, name_of: NameOf) -> str:
    axes = [*range(y.num_row_dims), *(axis + y.num_row_dims for axis in y.attrs["axes"])]
    return name_of(y.args[0]) + (".T" if axes == [1, 0] else f".permute({axes})")


def _emit_slice(y: Value, name_of: NameOf) -> str:
    return f"{name_of(y.args[0])}[{':, ' * (y.attrs['axis'] + y.num_row_dims)}{y.attrs['start']}:{y.attrs['stop']}]"


def _emit_reduce_axes(y: Value, name_of: NameOf) -> str:
    x, reduction_type, axes = name_of(y.args[0]), y.attrs["kind"], [axis + y.num_row_dims for axis in y.attrs["axes"]]
    if reduction_type == "prod":
        return x + "".join(f".prod({axis}, keepdim=True)" for axis in axes)
    if reduction_type != "sum" and not y.args[0].row_numel:
        return f"{x}.sum({axes}, keepdim=True) + {format_literal(get_identity(reduction_type, y.dtype))}"
    method = "sum" if reduction_type == "sum" else "a" + reduction_type
    return f"{x}.{method}({axes[0] if len(axes) == 1 else axes}, keepdim=True)"


def _emit_segment_reduce(y: Value, name_of: NameOf) -> str:
    reduction_type, operands = y.attrs["kind"], ", ".join(map(name_of, (*y.args, y.row_domain)))
    if reduction_type == "sum" or (reduction_type, y.dtype) == ("prod", "float"):
        return f"segment_{reduction_type}({operands})"
    torch_reduction = "prod" if reduction_type == "prod" else "a" + reduction_type
    identity = format_literal(get_identity(reduction_type, y.dtype))
    return f"segment_reduce({operands}, '{torch_reduction}', {identity})"


def _emit_segment_matmul(y: Value, name_of: NameOf) -> str:
    (left, right, out), (x, weights, counts) = b.get_subscripts(y), map(name_of, y.args)
    if len(left) == len(out) == 1 and left != out:
        return f"segment_matmul({x}, {weights}{'.mT' * (right != left + out)}, {counts})"
    return f"segment_einsum('N{left},{right}->N{out}', {x}, {weights}, {counts})"


def _emit_segment_matmul_weight_grad(y: Value, name_of: NameOf) -> str:
    return "segment_matmul_weight_grad('N{},N{}->{}', {}, {}, {})".format(*b.get_subscripts(y), *map(name_of, y.args))


def order_step_arguments(y: Value) -> list[int]:
    """Returns the block argument numbers of the `unroll` op `y` in its step function's order: per-row ones first."""
    return sorted(range(len(y.args) - 1), key=lambda number: -y.args[number + 1].num_row_dims)


def emit_step_leaf(value: Value) -> str | None:
    """Returns the expression of `value` if it is a block argument or the row domain of a loop body, or else None."""
    return {"slot": f"x{value.attrs.get('number')}", "lane": "len(x0)"}.get(value.op)


def emit_unroll_call(y: Value, name_of: NameOf, step: str) -> str:
    """Returns the `scan_segments` call that runs the `unroll` op `y`. `step` is the code of its step function."""
    widths, start, *rest = y.args
    operands, constants = (", ".join(name_of(x) for x in rest if x.num_row_dims == lead) for lead in (1, 0))
    return f"scan_segments({step}, {name_of(widths)}, {name_of(start)}, [{operands}], [{constants}])"


def _emit_unroll(y: Value, name_of: NameOf) -> str:
    """Returns the code of the `unroll` op `y` as one expression, with a lambda as its step function."""
    order = topological_sort([y.attrs["step"]])
    names = {x: f"t{i}" for i, x in enumerate(order)}
    steps = [f"{names[x]} := {emit_step_leaf(x) or emit_op(x, names.__getitem__)}" for x in order]
    slots = ", ".join(f"x{number}" for number in order_step_arguments(y))
    return emit_unroll_call(y, name_of, f"lambda {slots}, dtype=dtype, device=device: ({', '.join(steps)},)[-1]")


EMITTERS: dict[str, Emitter] = {
    "const": _emit_const,
    "seed": "seed",
    "random": "generate_uniform({0}, {site}, {1}, {y.shape}, dtype)",
    # Pointwise
    "add": make_infix_emitter("+"),
    "sub": make_infix_emitter("-"),
    "mul": make_infix_emitter("*"),
    "div": _emit_divide,
    "lt": make_infix_emitter("<"),
    "le": make_infix_emitter("<="),
    "eq": make_infix_emitter("=="),
    "and": make_infix_emitter("&"),
    "or": make_infix_emitter("|"),
    "neg": "-{0}",
    "not": "~{0}",
    "pow": _emit_pow,
    "floordiv": _emit_floordiv,
    "maximum": _make_extremum_emitter("min"),
    "minimum": _make_extremum_emitter("max"),
    **{op: f"torch.{op}({{0}})" for op in ("abs", "floor", "exp", "log", "sin", "cos", "tanh", "sigmoid", "erf")},
    **{op: f"F.{op}({{0}})" for op in ("relu", "silu", "gelu")},
    "sqrt": "compute_root({0})",
    "atan2": "compute_atan2({0}, {1})",
    "softplus": "F.softplus({0}, threshold=40)",
    "leaky_relu": "F.leaky_relu({0}, {slope})",
    "elu": "F.elu({0}, {alpha})",
    "detach": "{0}.detach()",
    "select": _emit_select,
    "where": _emit_select,
    "cast": lambda y, name_of: f"{name_of(y.args[0])}.to({DTYPES[y.dtype]})",
    # Feature axes
    "reshape": _emit_reshape,
    "transpose": _emit_transpose,
    "broadcast": "{0}.expand({shape})",
    "slice": _emit_slice,
    "concat": lambda y, name_of: f"torch.cat([{', '.join(map(name_of, y.args))}], {y.attrs['axis'] + y.num_row_dims})",
    "collapse": _emit_reduce_axes,
    "contract": emit_contraction,
    "total_product": emit_summed_product,
    # Gathers and segment reductions
    "gather": "{0}.index_select(0, {1})",
    "reduce": _emit_segment_reduce,
    "count": "segment_count({0}, {rows})",
    "peak": "segment_softmax_max({0}, {1}, {rows})",
    "attend": "compute_attention({0}, {1}, {2}, {3})",
    "attend_gradient": "compute_attention_gradient({0}, {1}, {2}, {3}, {4})",
    "kind_product": _emit_segment_matmul,
    "kind_total": _emit_segment_matmul_weight_grad,
    "spread": "{0}.expand({shape})",
    "total": "{0}.sum(0)",
    "size": "torch.tensor({0}, device=device)",
    "ids": "torch.arange({0}, device=device)",
    "table_rows": "{size}",
    "as_rows": "{0}",
    "as_table": "{0}",
    "checked": "check_table_index({0}, {1}, {place})",
    "require_zero": "require_zero({0}, {message})",
    # Array primitives
    "subset": "int({0}.count_nonzero())",
    "chosen": "{1}.nonzero()[:, 0]",
    "repeat": "int({0}.sum())",
    "owner": "torch.repeat_interleave({1}, output_size={0})",
    "union": "{0} + {1}",
    "join": "torch.cat([{1}, {2}])",
    "index": "{0}",
    "prefix": "{0}.cumsum(0) - {0}",
    "argsort": lambda y, name_of: ("lexsort({})" if y.args[0].shape else "{}.argsort(stable=True)").format(
        name_of(y.args[0])
    ),
    "sort_sets": "sort_segments({0}, {1})",
    "relax": "relax_distances({0}, {1}, {2}, {rounds})",
    "unroll": _emit_unroll,
    "spectrum": f"compute_spectrum({{0}}, {{1}}, {{2}}, {{k}}, {{normalized}}, {EIGEN_TOLERANCE}, {EIGEN_DENOMINATOR})"
    ".to(device, dtype)",
    "nearest": f"find_nearest_neighbors({{0}}, {{1}}, {{2}}, {{3}}, {{k}}, {POINT_EPSILONS}, {DISTANCE_EPSILONS})",
    "edge_list": "torch.stack([{0}, {1}])",
    "listed": "{0}.shape[1]",
    "end": "{1}[{side}]",
}


class _LazyName:
    """A format-string field whose text is computed only if the format string uses it."""

    def __init__(self, text: Callable[[], str]) -> None:
        self.get_text = text

    def __format__(self, spec: str) -> str:
        return self.get_text()


def emit_op(y: Value, name_of: NameOf, emitters: Mapping[str, Emitter] = EMITTERS) -> str:
    """Returns the expression of `y`, in which `name_of` names the operands."""
    emitter = emitters[y.op]
    if callable(emitter):
        return emitter(y, name_of)

    def make_lazy_name(x: Value) -> _LazyName:
        return _LazyName(lambda: name_of(x))

    fields = {key: format_literal(attr) if isinstance(attr, float) else repr(attr) for key, attr in y.attrs.items()} | {
        "rows": _LazyName(lambda: name_of(y.row_domain)),
        "shape": _LazyName(lambda: _format_shape(y, name_of)),
    }
    return emitter.format(*map(make_lazy_name, y.args), y=y, **fields)


def emit_structure_leaf(value: Value, structure: str = "structure") -> str | None:
    """Returns the expression that reads `value` from the graph structure in the variable `structure`.

    Returns None if `value` is not a node, edge or graph count, an edge endpoint index or a batch index.
    """
    match value.op:
        case "nodes":
            return f"{structure}.num_nodes[{value.attrs['name']!r}]"
        case "graphs":
            return f"{structure}.num_graphs"
        case "edges":
            return f"{structure}.edges[{value.attrs['name']!r}].shape[1]"
        case "src" | "dst":
            return f"{structure}.edges[{value.row_domain.attrs['name']!r}][{int(value.op == 'dst')}]"
        case "batch":
            return f"{structure}.batch[{value.row_domain.attrs['name']!r}]"
    return None
