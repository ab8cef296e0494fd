"""Simplifies the guards against `0 * NaN` in a NaN-safe gradient.

The guards of `VjpContext` preserve a finite operand, so that they can be differentiated again. When a program is split
into kernels its derivatives have already been taken, so only the values of the products matter.
"""

from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir.autodiff import VjpContext
from mpcompile.ir.traversal import PredicateSet, topological_sort
from mpcompile.transforms.algebra import strip_reshape

_NAN_SAFE = VjpContext(nan_safe=True)


def simplify_guarded_product(y: Value) -> Value:
    """Returns the product `y` with a guard that zeroes the factor wherever the cotangent is 0, if `y` is guarded.

    This saves the finiteness test of each element.
    """
    g, guarded = y.args
    if guarded.op == "where" and _NAN_SAFE.multiply(g, guarded.args[2]) is y:
        return g * b.where(b.equal(g, 0), 0, guarded.args[2])
    return y


def strip_guard(g: Value, operand: Value) -> Value | None:
    """Returns `operand` without its guard for a contraction with the cotangent `g`, or None if it has no such guard."""
    guarded = strip_reshape(operand)
    if guarded.op != "where":
        return None
    condition, _, x = guarded.args
    tested = (y.args[0] for y in topological_sort([condition], PredicateSet(lambda y: y.op == "abs")) if y.op == "abs")
    matches = any(strip_reshape(y) is strip_reshape(g) and _NAN_SAFE.mask_non_finite(y, x) is guarded for y in tested)
    return b.reshape(x, operand.shape) if matches else None
