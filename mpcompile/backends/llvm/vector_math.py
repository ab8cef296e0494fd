"""Emits elementary functions on float32 vectors, and `exp` on float64 too, accurate to a few ULP.

Infinities and NaN give the same results as in the C library. The polynomials are fitted at run time, not tabulated.
"""

import functools
import math
from collections.abc import Callable
from decimal import Decimal

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from mpcompile.backends.llvm.ir_builder import Reg

_LN2_HIGH = 355 / 512
"""The leading bits of log(2), few enough that their product with any exponent is exact."""
_LN2_LOW = float(Decimal(2).ln() - Decimal(_LN2_HIGH))


@functools.cache
def _fit_polynomial(f: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Returns the coefficients, lowest degree first, of the Chebyshev interpolant of `f` on `[low, high]`."""
    series = Chebyshev.interpolate(np.vectorize(f), degree, domain=[low, high])
    return list(series.convert(kind=Polynomial, domain=[-1, 1]).coef)


def _evaluate_polynomial(x: Reg, coefficients: list[float]) -> Reg:
    result = x.coerce(coefficients[-1])
    for c in reversed(coefficients[:-1]):
        result = result.fma(x, c)
    return result


@functools.cache
def _make_odd_remainder(f: Callable[[float], float], slope: float) -> Callable[[float], float]:
    """Returns the function `P` for which `f(x) = slope * x + x**3 * P(x**2)`."""
    return lambda square: (f(math.sqrt(square)) / math.sqrt(square) - slope) / square


def _approximate_odd(x: Reg, f: Callable[[float], float], limit: float, degree: int, slope: float = 1) -> Reg:
    """Returns the odd function `f` of `x` for `|x| <= limit`, as `slope * x + x**3 * P(x**2)` with `P` of `degree`."""
    square = x * x
    return x * _evaluate_polynomial(
        square, [slope, *_fit_polynomial(_make_odd_remainder(f, slope), 0, limit**2, degree)]
    )


def _compute_exp_remainder(r: float) -> float:
    """Returns `(exp(r) - 1 - r) / r**2` from its Taylor series."""
    return sum(r**i / math.factorial(i + 2) for i in range(12))


def _scale_by_power_of_two(x: Reg, n: Reg) -> Reg:
    """Returns `x * 2**n` with one AVX-512 instruction, whose operands are padded to whole registers."""
    fn, lanes = x.fn, 8 if x.lanes <= 8 else 16
    filled = [*range(x.lanes), *[-1] * (lanes - x.lanes)]
    operands = [x.shuffle(filled), n.shuffle(filled), fn.const(0, "float", lanes), fn.const(-1, f"i{lanes}")]
    rounding = [fn.const(4, "i32")] * (lanes == 16)
    result = fn.call(f"llvm.x86.avx512.mask.scalef.ps.{32 * lanes}", operands + rounding, "float", lanes)
    return result.shuffle(range(x.lanes))


def exp(x: Reg) -> Reg:
    is_float32 = x.llvm_type == "float"
    low, high, mantissa_bits, bias, integer = (-150, 89, 23, 127, "i32") if is_float32 else (-750, 710, 52, 1023, "i64")
    x = (x < low).select(low, x)
    x = (x > high).select(high, x)
    # Adding this constant rounds a float to an integer, and leaves that integer in the low mantissa bits.
    rounder = x.coerce(1.5 * 2**mantissa_bits)
    rounded = x.fma(1 / math.log(2), rounder)
    n = rounded - rounder
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    coefficients = (
        _fit_polynomial(_compute_exp_remainder, -0.35, 0.35, 4)
        if is_float32
        else [1 / math.factorial(i) for i in range(2, 14)]
    )
    mantissa = _evaluate_polynomial(r, [1, 1, *coefficients])
    if is_float32 and x.fn.module.cpu.avx512:
        return _scale_by_power_of_two(mantissa, n)
    # The exponent is applied in two halves, so that results overflow and underflow gradually.
    exponent = rounded.cast("bitcast", integer) - rounder.cast("bitcast", integer)
    half = exponent.binary_op("ashr", 1)
    first, second = (
        (part + bias).binary_op("shl", mantissa_bits).cast("bitcast", x.llvm_type) for part in (half, exponent - half)
    )
    return mantissa * first * second


def log(x: Reg) -> Reg:
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.select(x * 2.0**23, x).cast("bitcast", "i32")
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))).binary_op("ashr", 23)
    m = (bits - exponent.binary_op("shl", 23)).cast("bitcast", "float")
    n = exponent.cast("sitofp", "float") - is_subnormal.select(x.coerce(23), 0)
    result = n.fma(math.log(2), _approximate_odd((m - 1) / (m + 1), math.atanh, 0.172, 2) * 2)
    result = (x > 0).select(result, x.compare("eq", 0).select(x.coerce(-math.inf), math.nan))
    return (x < math.inf).select(result, x)


def sigmoid(x: Reg) -> Reg:
    return 1 / (exp(-x) + 1)


def softplus(x: Reg) -> Reg:
    small = exp(-x.call_intrinsic("fabs"))
    return _approximate_odd(small / (small + 2), math.atanh, 1 / 3, 3).fma(2, (x < 0).select(0, x))


def tanh(x: Reg) -> Reg:
    magnitude = x.call_intrinsic("fabs")
    tail = (1 - 2 / (exp(magnitude * 2) + 1)).call_intrinsic("copysign", x)
    return (magnitude < 0.625).select(_approximate_odd(x, math.tanh, 0.625, 4), tail)


def _compute_log_erfc(t: float) -> float:
    """Returns `log(erfc(t + 1))`."""
    return math.log(math.erfc(t + 1))


def erf(x: Reg) -> Reg:
    magnitude = x.call_intrinsic("fabs")
    tail = 1 - exp(
        _evaluate_polynomial((magnitude > 4).select(4, magnitude) - 1, _fit_polynomial(_compute_log_erfc, 0, 3, 8))
    )
    return (magnitude < 1).select(
        _approximate_odd(x, math.erf, 1, 5, 2 / math.sqrt(math.pi)), tail.call_intrinsic("copysign", x)
    )


def _emit_shifted_sine(x: Reg, quarter_turns: int) -> Reg:
    """Returns `sin(x + quarter_turns * pi / 2)`.

    The range reduction is in float64, which keeps float32 accuracy for arguments up to about 1e8.
    """
    wide, shift = x.cast("fpext", "double"), quarter_turns / 2
    rounded = wide.fma(1 / math.pi, shift) + 1.5 * 2**52
    r = (rounded - 1.5 * 2**52 - shift).fma(-math.pi, wide).cast("fptrunc", "float")
    r = (r.call_intrinsic("fabs") > 1.6).select(x - x, r)
    sign = rounded.cast("bitcast", "i64").cast("trunc", "i32").binary_op("shl", 31)
    return _approximate_odd(r, math.sin, 1.6, 4).cast("bitcast", "i32").binary_op("xor", sign).cast("bitcast", "float")


def _emit_float64_log(x: Reg) -> Reg:
    """Returns the logarithm of the non-negative float32 `x` in float64, accurate to 12 digits."""
    wide = x.cast("fpext", "double")
    bits = wide.cast("bitcast", "i64")
    exponent = (bits - int(np.float64(math.sqrt(0.5)).view(np.int64))).binary_op("ashr", 52)
    m = (bits - exponent.binary_op("shl", 52)).cast("bitcast", "double")
    n = exponent.cast("trunc", "i32").cast("sitofp", "double")
    result = n.fma(math.log(2), _approximate_odd((m - 1) / (m + 1), math.atanh, 0.172, 4) * 2)
    return (x < math.inf).select(x.compare("eq", 0).select(-math.inf, result), wide)


def power(x: Reg, p: Reg) -> Reg:
    """Returns `x ** p`. The logarithm is computed in float64, since `p` multiplies its error."""
    magnitude = x.call_intrinsic("fabs")
    t = _emit_float64_log(magnitude) * p.cast("fpext", "double")
    t = (t < -200).select(-200, t)
    t = (t > 200).select(200, t)
    high = t.cast("fptrunc", "float")
    result = exp(high) * ((t - high.cast("fpext", "double")).cast("fptrunc", "float") + 1)
    result = p.compare("eq", 0).binary_op("or", magnitude.compare("eq", 1)).select(1, result)
    is_integer, is_even = (y.call_intrinsic("floor").compare("eq", y) for y in (p, p * 0.5))
    undefined = (x < 0).binary_op("and", x > -math.inf)
    return is_integer.select(
        is_even.select(result, result.call_intrinsic("copysign", x)), undefined.select(math.nan, result)
    )


def atan2(y: Reg, x: Reg) -> Reg:
    abs_y, abs_x = y.call_intrinsic("fabs"), x.call_intrinsic("fabs")
    is_swapped = abs_y > abs_x
    ratio = abs_y.compare("eq", abs_x).select(
        (abs_y > 0).select(abs_y.coerce(1), 0), is_swapped.select(abs_x, abs_y) / is_swapped.select(abs_y, abs_x)
    )
    angle = _approximate_odd(ratio, math.atan, 1, 8)
    angle = is_swapped.select(math.pi / 2 - angle, angle)
    return (x.cast("bitcast", "i32") < 0).select(math.pi - angle, angle).call_intrinsic("copysign", y)


BINARY_FUNCTIONS: dict[str, Callable[[Reg, Reg], Reg]] = {"pow": power, "atan2": atan2}
UNARY_FUNCTIONS: dict[str, Callable[[Reg], Reg]] = {
    "exp": exp,
    "log": log,
    "sigmoid": sigmoid,
    "softplus": softplus,
    "tanh": tanh,
    "erf": erf,
    "sin": lambda x: _emit_shifted_sine(x, 0),
    "cos": lambda x: _emit_shifted_sine(x, 1),
}
