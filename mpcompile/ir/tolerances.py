"""Tolerances within which two numbers count as tied, because input rounding explains their difference."""

from mpcompile.ir import build as b
from mpcompile.ir.value import Value

FLOAT32_EPSILON, FLOAT64_EPSILON = 2.0**-23, 2.0**-52

POINT_EPSILONS = 2
DISTANCE_EPSILONS = 16
"""The distance d of points p and q has the tolerance eps * (POINT_EPSILONS * (|p| + |q|) + DISTANCE_EPSILONS * d)."""
MAX_RADIUS_TOLERANCE = 2.0**-6
"""The upper limit of a radius's tolerance, as a fraction of the radius, at any distance from the origin."""

EIGEN_TOLERANCE = 1e-8
"""Eigenvalues closer than this count as one repeated eigenvalue, and smaller eigenvalues count as zero."""
EIGEN_DENOMINATOR = 2**6 * 3**3 * 5**4 * 7 * 11 * 13 * 17
"""Eigenvalues are rounded to multiples of its inverse, about 5e-11, so that 1, 1.2 or 4 / 3 equals its literal."""


def make_epsilon(x: Value) -> Value:
    """Returns a value like `x` that holds the machine epsilon of the float type that the program runs in.

    It is computed from `x`, because an expression of constants would be folded in float64.
    """
    one = b.cast(b.equal(x, x), "float")
    return b.select(b.equal(one + 2.0**-30, one), FLOAT32_EPSILON, FLOAT64_EPSILON)


def make_norm(x: Value) -> Value:
    """Returns the Euclidean norm of `x` along its last axis."""
    return b.pointwise("sqrt", b.collapse(x * x, "sum", [-1]))
