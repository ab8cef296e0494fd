"""Pointwise ops.

Feature axes broadcast as in NumPy. All operands that have a domain have the same one and the rank of the result, so
their arrays broadcast without reshaping.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mpcompile.ir import build as b
from mpcompile.ir.build import equal, pointwise, select
from mpcompile.ir.stages import CORE
from mpcompile.ir.value import DType, IRError, Op, Type, Value, require

FLOAT: tuple[DType, ...] = ("float",)
NUMBER: tuple[DType, ...] = ("int", "float")

BUILTIN_FUNCTIONS: dict[str, tuple[int, dict[str, float]]] = {}
"""The ops that are built-in functions of the language under the same name, with their arity and attribute defaults."""
_NON_BUILTIN_OPS = (
    "add",
    "sub",
    "neg",
    "mul",
    "div",
    "pow",
    "floordiv",
    "lt",
    "le",
    "eq",
    "and",
    "or",
    "not",
    "detach",
)


def get_common_domain(*args: Value) -> Value | None:
    """Returns the domain of `args`, or None if none has one. Raises an IRError if their domains differ."""
    domains = {x.domain for x in args} - {None}
    require(len(domains) <= 1, "operands live on different domains")
    return next(iter(domains), None)


def _infer_broadcast_type(dtype: DType, *args: Value) -> Type:
    try:
        shape = np.broadcast_shapes(*(x.shape for x in args))
    except ValueError as error:
        raise IRError(str(error)) from None
    require(all(len(x.shape) == len(shape) for x in args if x.domain), "an operand with a domain needs full rank")
    return Type(dtype, shape, get_common_domain(*args))


def _register_pointwise_op(
    name: str,
    arity: int,
    dtypes: tuple[DType, ...],
    numpy_function: Callable[..., Any],
    *partials: Callable[..., Value | None],
    result_dtype: DType | None = None,
    decomposition: Callable[..., Value] | None = None,
    **defaults: float,
) -> None:
    """Registers the pointwise op `name`, which takes `arity` operands of one of `dtypes`.

    Each of `partials` takes `(context, g, y, *args)` and returns the cotangent of one argument. `defaults` holds the
    op's attributes and their default values.
    """

    def infer_type(*args: Value, **attrs: float) -> Type:
        require(len(args) == arity, f"`{name}` takes {arity} operands")
        require(attrs.keys() == defaults.keys(), f"`{name}` takes the attributes {list(defaults)}")
        require({x.dtype for x in args} in [{dtype} for dtype in dtypes], f"`{name}` takes operands of one of {dtypes}")
        return _infer_broadcast_type(result_dtype or args[0].dtype, *args)

    def differentiate_op(context: Any, g: Value, y: Value, i: int) -> Value | None:
        return partials[i](context, g, y, *y.args)

    b.POINTWISE_DTYPES[name] = dtypes
    if name not in _NON_BUILTIN_OPS:
        BUILTIN_FUNCTIONS[name] = arity, defaults
    reference_impl = lambda feed, y, *arrays: numpy_function(*arrays, **y.attrs)  # noqa: E731
    CORE.register_op(
        Op(name, infer_type, reference_impl, differentiate_op if partials else None, decomposition, category="element")
    )


def _make_vjp(build_derivative: Callable[..., Value]) -> Callable[..., Value]:
    """Returns the VJP rule that multiplies the cotangent by `build_derivative(y, *args)`."""
    return lambda context, g, y, *args: context.multiply(g, build_derivative(y, *args))


def _forward_cotangent(context: Any, g: Value, *_: Value) -> Value:
    return g


def _negate_cotangent(context: Any, g: Value, *_: Value) -> Value:
    return -g


def _drop_cotangent(*_: Any) -> None:
    return None


def _differentiate_sqrt(y: Value, x: Value) -> Value:
    """Returns the derivative of `y = sqrt(x)`, which is defined as 0 at 0."""
    zero = equal(y, 0)
    return select(zero, 0, 0.5 / select(zero, 1, y))


def _differentiate_pow_base(y: Value, x: Value, p: Value) -> Value:
    """Returns the derivative of `y = x ** p` with respect to `x`. For `0 <= p < 1` it is defined as 0 at 0."""
    exponent = b.get_scalar_constant(p)
    if exponent is not None and exponent >= 1:
        return p * pointwise("pow", x, exponent - 1)
    is_root_of_zero = equal(x, 0) & (p >= 0) & (p < 1)
    return select(is_root_of_zero, 0, p * pointwise("pow", select(is_root_of_zero, 1, x), p - 1))


def _differentiate_pow_exponent(y: Value, x: Value, p: Value) -> Value:
    """Returns the derivative of `y = x ** p` with respect to `p`, taking `log(x)` as 0 where `x` is 0."""
    return y * pointwise("log", select(equal(x, 0), 1, x))


def _make_extremum_vjp(i: int) -> Callable[..., Value]:
    """Returns the VJP rule for operand `i` of `maximum` or `minimum`. Tied operands each get half the cotangent."""
    return lambda context, g, y, *args: select(equal(args[i], y), select(equal(*args), 0.5 * g, g), 0)


def _divide_by_squared_radius(numerator: Value, u: Value, v: Value) -> Value:
    """Returns `numerator / (u * u + v * v)`, or `numerator` where that denominator is 0."""
    square = u * u + v * v
    return numerator / select(equal(square, 0), 1, square)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


_erf = np.vectorize(math.erf, otypes=[float])

_register_pointwise_op("add", 2, NUMBER, np.add, _forward_cotangent, _forward_cotangent)
_register_pointwise_op("sub", 2, NUMBER, np.subtract, _forward_cotangent, _negate_cotangent)
_register_pointwise_op("neg", 1, NUMBER, np.negative, _negate_cotangent)
_register_pointwise_op("mul", 2, NUMBER, np.multiply, _make_vjp(lambda y, u, v: v), _make_vjp(lambda y, u, v: u))
_register_pointwise_op(
    "div", 2, FLOAT, np.divide, _make_vjp(lambda y, u, v: 1 / v), _make_vjp(lambda y, u, v: y * (-1 / v))
)
_register_pointwise_op(
    "pow", 2, FLOAT, np.power, _make_vjp(_differentiate_pow_base), _make_vjp(_differentiate_pow_exponent)
)
# `floordiv` rounds down, and gives 0 for a divisor of 0.
_register_pointwise_op("floordiv", 2, ("int",), np.floor_divide)
_register_pointwise_op("maximum", 2, NUMBER, np.maximum, _make_extremum_vjp(0), _make_extremum_vjp(1))
_register_pointwise_op("minimum", 2, NUMBER, np.minimum, _make_extremum_vjp(0), _make_extremum_vjp(1))
_register_pointwise_op("abs", 1, NUMBER, np.abs, lambda context, g, y, x: select(x > 0, g, select(x < 0, -g, 0)))
_register_pointwise_op("floor", 1, FLOAT, np.floor, _drop_cotangent)
_register_pointwise_op("detach", 1, FLOAT, lambda x: x, _drop_cotangent)
_register_pointwise_op("sqrt", 1, FLOAT, np.sqrt, _make_vjp(_differentiate_sqrt))
_register_pointwise_op("exp", 1, FLOAT, np.exp, _make_vjp(lambda y, x: y))
_register_pointwise_op("log", 1, FLOAT, np.log, _make_vjp(lambda y, x: 1 / x))
_register_pointwise_op("sin", 1, FLOAT, np.sin, _make_vjp(lambda y, x: pointwise("cos", x)))
_register_pointwise_op("cos", 1, FLOAT, np.cos, _make_vjp(lambda y, x: -pointwise("sin", x)))
_register_pointwise_op(
    "atan2",
    2,
    FLOAT,
    np.arctan2,
    _make_vjp(lambda y, u, v: _divide_by_squared_radius(v, u, v)),
    _make_vjp(lambda y, u, v: _divide_by_squared_radius(-u, u, v)),
)
_register_pointwise_op("tanh", 1, FLOAT, np.tanh, _make_vjp(lambda y, x: 1 - y * y))
_register_pointwise_op("sigmoid", 1, FLOAT, _sigmoid, _make_vjp(lambda y, x: y * (1 - y)))
_register_pointwise_op(
    "softplus", 1, FLOAT, lambda x: np.logaddexp(0, x), _make_vjp(lambda y, x: pointwise("sigmoid", x))
)
_register_pointwise_op(
    "erf", 1, FLOAT, _erf, _make_vjp(lambda y, x: 2 / math.sqrt(math.pi) * pointwise("exp", -(x * x)))
)
_register_pointwise_op("relu", 1, FLOAT, lambda x: np.maximum(x, 0), lambda context, g, y, x: select(y > 0, g, 0))
_register_pointwise_op(
    "leaky_relu",
    1,
    FLOAT,
    lambda x, slope: np.where(x > 0, x, slope * x),
    decomposition=lambda y, x: select(x > 0, x, y.attrs["slope"] * x),
    slope=0.01,
)
_register_pointwise_op(
    "elu",
    1,
    FLOAT,
    lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    decomposition=lambda y, x: select(x > 0, x, y.attrs["alpha"] * (pointwise("exp", select(x > 0, 0, x)) - 1)),
    alpha=1,
)
_register_pointwise_op(
    "silu", 1, FLOAT, lambda x: x * _sigmoid(x), decomposition=lambda y, x: x * pointwise("sigmoid", x)
)
_register_pointwise_op(
    "gelu",
    1,
    FLOAT,
    lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    decomposition=lambda y, x: 0.5 * x * (1 + pointwise("erf", x * math.sqrt(0.5))),
)
_register_pointwise_op("lt", 2, NUMBER, np.less, result_dtype="bool")
_register_pointwise_op("le", 2, NUMBER, np.less_equal, result_dtype="bool")
_register_pointwise_op("eq", 2, NUMBER, np.equal, result_dtype="bool")
_register_pointwise_op("and", 2, ("bool",), np.logical_and)
_register_pointwise_op("or", 2, ("bool",), np.logical_or)
_register_pointwise_op("not", 1, ("bool",), np.logical_not)


def _infer_select_type(condition: Value, u: Value, v: Value) -> Type:
    require(condition.dtype == "bool" and u.dtype == v.dtype != "domain", "a bool chooses between like values")
    return _infer_broadcast_type(u.dtype, condition, u, v)


def _differentiate_select(context: Any, g: Value, y: Value, i: int) -> Value:
    return select(y.args[0], g, 0) if i == 1 else select(y.args[0], 0, g)


# `where` is the language's function: a NaN in its unselected branch must not reach gradients. `select` has no such
# guarantee.
for _name in ("select", "where"):
    CORE.register_op(
        Op(
            _name,
            _infer_select_type,
            lambda feed, y, *arrays: np.where(*arrays),
            _differentiate_select,
            category="element",
        )
    )


def _infer_cast_type(x: Value, *, dtype: DType) -> Type:
    require(x.dtype != dtype and {x.dtype, dtype} <= set(b.NUMPY_TYPES), "`cast` changes the element type")
    return Type(dtype, x.shape, x.domain)


# cast(x; dtype): a cast from float to int truncates towards zero.
CORE.register_op(Op("cast", _infer_cast_type, lambda feed, y, x: x.astype(b.NUMPY_TYPES[y.dtype]), category="element"))
