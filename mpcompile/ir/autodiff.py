"""Reverse-mode automatic differentiation of IR values, and the decomposition of composite ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mpcompile.ir import build as b
from mpcompile.ir.traversal import find_dependents, rebuild_values, topological_sort
from mpcompile.ir.value import OPS, Value


@dataclass(frozen=True)
class VjpContext:
    """Builds the products in VJP rules. If `nan_safe`, a zero cotangent times an infinity or a NaN is zero."""

    nan_safe: bool

    def multiply(self, g: Value, partial_derivative: Value) -> Value:
        """Returns the cotangent `g` times `partial_derivative`."""
        if self.nan_safe and b.get_scalar_constant(partial_derivative) is None:
            partial_derivative = b.where(b.equal(g, 0) & ~b.is_finite(partial_derivative), 0, partial_derivative)
        return g * partial_derivative

    def mask_non_finite(self, g: Value, other: Value) -> Value:
        """Returns `other`, with non-finite elements zeroed in the rows where `g` is all zero if `nan_safe`.

        `other` is the operand that the cotangent `g` is contracted with, or the result of that contraction.
        """
        if not (self.nan_safe and other.domain):
            return other
        is_zero_cotangent = b.equal(b.collapse(b.pointwise("abs", g), "sum"), 0)
        return b.where(is_zero_cotangent & ~b.is_finite(other), 0, other)


def decompose_ops(
    roots: Sequence[Value], should_decompose: Callable[[Value], bool], frozen: Sequence[Value] = ()
) -> dict[Value, Value]:
    """Maps each value to an equal one in which the ops that satisfy `should_decompose` are decomposed.

    The `frozen` values and their transitive operands are left unchanged.
    """
    unchanged = {value: value for value in topological_sort(frozen)}

    def decompose_value(value: Value, args: tuple[Value, ...]) -> Value:
        value = value.with_operands(*args)
        if "step" in value.attrs:
            body = value.attrs["step"]
            value = value.with_attrs(step=decompose_ops([body], should_decompose)[body])
        decomposition = OPS[value.op].decomposition
        if decomposition is None or not should_decompose(value):
            return value
        result = decomposition(value, *args)
        return rebuild_values([result], decompose_value, unchanged | {arg: arg for arg in args})[result]

    return rebuild_values(roots, decompose_value, unchanged)


def _unbroadcast(g: Value, x: Value) -> Value:
    """Returns the cotangent `g` with the type of `x`, by summing broadcast axes and broadcasting missing ones."""
    rank = max(len(g.shape), len(x.shape))
    padded = (1,) * (rank - len(x.shape)) + x.shape
    g = b.collapse(b.with_rank(g, rank), "sum", [axis for axis, n in enumerate(padded) if n == 1], keepdims=True)
    g = b.reshape(b.broadcast(g, padded), x.shape)
    return b.total(g) if g.domain and not x.domain else b.spread(g, x.domain)


def build_gradients(
    outputs: Sequence[Value],
    cotangents: Sequence[Value],
    inputs: Sequence[Value],
    nan_safe: bool = True,
    frozen: Sequence[Value] = (),
) -> list[Value]:
    """Returns the cotangent of each of `inputs`, for the `cotangents` of `outputs`.

    No `phase` op may lie between the inputs and the outputs. For `nan_safe`, see `VjpContext`. The `frozen` values,
    which must not depend on `inputs`, are not decomposed.
    """
    decomposed = decompose_ops([*outputs, *inputs], lambda value: OPS[value.op].vjp_rule is None, frozen)
    outputs, sources = [decomposed[y] for y in outputs], [decomposed[x] for x in inputs]
    order = topological_sort(outputs)
    active = find_dependents(order, set(sources))
    accumulated: dict[Value, Value] = {}

    def accumulate_cotangent(x: Value, g: Value | None) -> None:
        if g is not None:
            g = _unbroadcast(g, x)
            accumulated[x] = accumulated[x] + g if x in accumulated else g

    for y, g in zip(outputs, cotangents, strict=True):
        accumulate_cotangent(y, g)
    context = VjpContext(nan_safe)
    for y in reversed(order):
        vjp_rule = OPS[y.op].vjp_rule
        if y in accumulated and vjp_rule:
            for i, x in enumerate(y.args):
                if x in active and x.dtype == "float":
                    accumulate_cotangent(x, vjp_rule(context, accumulated[y], y, i))
    return [accumulated.get(x) or b.full(x.type, 0) for x in sources]
