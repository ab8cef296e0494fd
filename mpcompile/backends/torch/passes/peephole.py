"""Peephole rewrites that save operator calls or passes over memory when every op is a separate call."""

import math

from mpcompile.backends.torch import heuristics
from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.composites import match_linear
from mpcompile.ir.stages import TORCH
from mpcompile.ir.value import Op, Type
from mpcompile.transforms.pass_manager import make_rewrite_pass
from mpcompile.transforms.rewriter import InstructionSelector, rule

_MAX_SIZE_CONSTANT = 2.0**30
"""Constants in arithmetic on row counts lie between this and its reciprocal, far inside the range of float32."""
_PYTHON_FORMATS = {
    "add": "({} + {})",
    "sub": "({} - {})",
    "maximum": "max({}, {})",
    "lt": "({} < {})",
    "le": "({} <= {})",
}

# number(domain; code, dtype): a Python number, from a format string over the domain's size.
TORCH.register_op(Op("number", lambda domain, code, dtype: Type(dtype, (), None), None, category="structure"))

Factor = tuple[Value, bool]
"""A factor of a product, and whether it is a divisor."""


def _is_product(x: Value) -> bool:
    """Returns whether `x` is a float product, quotient or doubling `u + u`."""
    return x.dtype == "float" and (x.op in ("mul", "div") or (x.op == "add" and x.args[0] is x.args[1]))


def _collect_factors(selector: InstructionSelector, y: Value) -> list[Factor]:
    """Returns the rewritten factors of the product `y`, expanding the single-use temporaries that have its type."""
    factors: list[Factor] = []
    pending = [(y, False)]
    while pending:
        x, divides = pending.pop()
        is_expandable = x is y or (selector.has_single_use(x) and x.type == y.type and not divides)
        if not (is_expandable and _is_product(x) and len(factors) + len(pending) < heuristics.MAX_REORDERED_FACTORS):
            factors.append((selector.rewritten[x], divides))
        elif x.op == "add":
            factors.append((b.const(2.0), False))
            pending.append((x.args[0], False))
        elif x.op == "mul" and x.args[0] is x.args[1] and x is not y:
            factors.append((selector.rewritten[x], False))
        else:
            pending += [(x.args[1], x.op == "div"), (x.args[0], False)]
    return factors


def _multiply_factors(first: Factor, second: Factor) -> Factor:
    (u, u_divides), (v, v_divides) = sorted([first, second], key=lambda factor: factor[1])
    return (u * v, u_divides) if u_divides == v_divides else (u / v, False)


def _get_size_constant(x: Value) -> float | None:
    """Returns the number of `x` if it is a scalar constant that arithmetic on row counts may use, or else None."""
    number = b.get_scalar_constant(x) if x.op == "const" and not x.shape else None
    return number if number and 1 / _MAX_SIZE_CONSTANT < abs(number) < _MAX_SIZE_CONSTANT else None


@rule(p.mul() | p.div())
def multiply_small_factors_first(selector: InstructionSelector, y: Value) -> Value | None:
    """Rewrites `x * a / s` to `x * (a / s)` if `a / s` has fewer elements than `x`."""
    if not (_is_product(y) and y.domain):
        return None
    factors = _collect_factors(selector, y)
    large = [factor for factor in factors if factor[0].type == y.type]
    small = [factor for factor in factors if factor[0].type != y.type]
    if len(small) < 2 or not large or large[0][1]:
        return None
    scale, *others = sorted(small, key=lambda factor: (factor[0].num_row_dims, factor[0].row_numel))
    for factor in others:
        scale = _multiply_factors(scale, factor)
    if scale[0].type == y.type:
        return None
    result = large[0]
    for factor in [*large[1:], scale]:
        result = _multiply_factors(result, factor)
    return result[0]


@rule(p.gather(p.gather("source", "inner_index").bind("x"), "index"))
def compose_gathers(
    selector: InstructionSelector, y: Value, source: Value, inner_index: Value, x: Value, index: Value
) -> Value | None:
    """Rewrites `source[inner_index][index]` to `source[inner_index[index]]`, which copies wide rows only once."""
    if x.row_numel < 2 or not selector.has_single_use(x):
        return None
    return b.gather(selector.rewritten[source], b.gather(selector.rewritten[inner_index], selector.rewritten[index]))


def _drop_unit_subscripts(subscripts: str, x: Value) -> str:
    """Returns `subscripts` without those of the axes of `x` that have length 1."""
    return "".join(subscript for subscript, size in zip(subscripts, x.shape, strict=True) if size != 1)


@rule(p.contract("x", "weight"))
def flatten_to_matmul(selector: InstructionSelector, y: Value, x: Value, weight: Value) -> Value | None:
    """Rewrites a contraction of `x` with a `weight` of several input or output axes to one matmul.

    `torch.einsum` would add about a dozen view operators.
    """
    left, right, out = b.get_subscripts(y)
    if not x.domain or weight.domain or match_linear(y) or len(right) < 2 or not (x.row_numel and weight.row_numel):
        return None
    input_subscripts, result_subscripts = _drop_unit_subscripts(left, x), _drop_unit_subscripts(out, y)
    batch_subscripts = "".join(subscript for subscript in input_subscripts if subscript in out)
    summed_subscripts, output_subscripts = (
        input_subscripts[len(batch_subscripts) :],
        result_subscripts[len(batch_subscripts) :],
    )
    if not (
        input_subscripts.startswith(batch_subscripts)
        and result_subscripts.startswith(batch_subscripts)
        and sorted(summed_subscripts + output_subscripts) == sorted(_drop_unit_subscripts(right, weight))
    ):
        return None
    axes = sorted(range(len(right)), key=lambda axis: (summed_subscripts + output_subscripts).find(right[axis]))
    rows, columns = (
        math.prod(weight.shape[right.index(subscript)] for subscript in part)
        for part in (summed_subscripts, output_subscripts)
    )
    matrix = b.reshape(b.transpose(selector.rewritten[weight], axes), (rows, columns))
    if batch_subscripts:
        return b.reshape(
            b.contract(b.reshape(selector.rewritten[x], (x.row_numel // rows, rows)), matrix, "ki,io->ko"), y.shape
        )
    return b.reshape(b.contract(b.reshape(selector.rewritten[x], (rows,)), matrix, "i,io->o"), y.shape)


@rule(p.op(["size", "cast", *_PYTHON_FORMATS]))
def fold_size_arithmetic(selector: InstructionSelector, y: Value) -> Value | None:
    """Rewrites arithmetic on the row count of one domain to a Python number, which needs no tensor."""
    if y.op == "size":
        return make("number", selector.rewritten[y.args[0]], code="{0}", dtype="int")
    args = [selector.rewritten[x] for x in y.args]
    domains = {x.args[0] for x in args if x.op == "number"}
    if len(domains) != 1 or y.shape or not all(x.op == "number" or _get_size_constant(x) for x in args):
        return None
    if y.op == "cast":
        is_int_to_float = (args[0].dtype, y.dtype) == ("int", "float")
        return args[0].with_attrs(dtype="float") if is_int_to_float else None
    codes = [x.attrs["code"] if x.op == "number" else repr(b.get_scalar_constant(x)) for x in args]
    code = _PYTHON_FORMATS[y.op].format(*codes)
    is_short = len(code) <= heuristics.MAX_SIZE_EXPRESSION_CHARACTERS
    return make("number", *domains, code=code, dtype=y.dtype) if is_short else None


PEEPHOLE = make_rewrite_pass(
    "peephole",
    TORCH,
    [fold_size_arithmetic, multiply_small_factors_first, compose_gathers, flatten_to_matmul],
    InstructionSelector,
)
