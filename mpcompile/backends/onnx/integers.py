"""Emits exact int64 reductions. Providers reduce ints as floats or doubles, or by their bit patterns."""

from collections.abc import Callable

from mpcompile.backends.onnx.graph_builder import OnnxGraphBuilder

DoubleReducer = Callable[[str, str], str]
"""`combine(x, reduction_type)` emits a reduction of doubles."""

_DIGIT_BASE, _HALF_WORD_BASE = 2**22, 2**32
"""The bases into which sums and extrema split an int64. A double holds the sum of 2**31 digits below `_DIGIT_BASE`."""
_MAX_EXACT_FLOAT64_INTEGER = 2**53


def _emit_divmod(g: OnnxGraphBuilder, x: str, base: int) -> tuple[str, str]:
    low = g.Mod(x, base)
    return g.Div(g.Sub(x, low), base), low


def _emit_sum(g: OnnxGraphBuilder, x: str, combine: DoubleReducer) -> str:
    """Returns the exact sum of `x`, by summing its three digits separately as doubles."""
    rest, low = _emit_divmod(g, x, _DIGIT_BASE)
    total, *digits = (
        g.cast(combine(g.cast(digit, "double"), "sum"), "int") for digit in (*_emit_divmod(g, rest, _DIGIT_BASE), low)
    )
    for digit in digits:
        total = g.Add(g.Mul(total, _DIGIT_BASE), digit)
    return total


def _emit_extremum(
    g: OnnxGraphBuilder, x: str, reduction_type: str, combine: DoubleReducer, broadcast_back: Callable[[str], str]
) -> str:
    """Returns the exact extremum of `x`: that of the high 32 bits, and then of the low 32 bits among the ties."""

    def reduce_half(half: str, lower_bound: int) -> str:
        bounds = (g.add_constant(lower_bound + n, "double") for n in (0, _HALF_WORD_BASE - 1))
        return g.cast(g.Clip(combine(g.cast(half, "double"), reduction_type), *bounds), "int")

    high, low = _emit_divmod(g, x, _HALF_WORD_BASE)
    high_extremum = reduce_half(high, -_HALF_WORD_BASE // 2)
    candidates = g.Where(
        g.Equal(high, broadcast_back(high_extremum)), low, 0 if reduction_type == "max" else _HALF_WORD_BASE
    )
    return g.Add(g.Mul(high_extremum, _HALF_WORD_BASE), reduce_half(candidates, 0))


def _emit_product(g: OnnxGraphBuilder, x: str, combine: DoubleReducer) -> str:
    """Returns the product of `x`, computed in doubles, with a check that fails if it reaches 2**53."""
    product = combine(g.cast(x, "double"), "prod")
    is_inexact = g.Not(g.Less(g.Abs(product), g.add_constant(_MAX_EXACT_FLOAT64_INTEGER, "double")))
    inexact_count = g.cast(g.Unsqueeze(g.ReduceSum(g.cast(is_inexact, "float"), keepdims=0), [0]), "int")
    zero = g.emitters["in_range"](g, inexact_count, g.add_constant([1]), "a product of ints has reached 2 ** 53")
    return g.Add(g.cast(product, "int"), g.to_scalar(zero))


def emit_exact_int_reduction(
    g: OnnxGraphBuilder, x: str, reduction_type: str, combine: DoubleReducer, broadcast_back: Callable[[str], str] = str
) -> str:
    """Returns the exact reduction of the int64 tensor `x`, built from `combine`.

    `broadcast_back` maps a result to the rows that it reduces, where broadcasting does not.
    """
    if reduction_type in ("max", "min"):
        return _emit_extremum(g, x, reduction_type, combine, broadcast_back)
    return _emit_sum(g, x, combine) if reduction_type == "sum" else _emit_product(g, x, combine)
