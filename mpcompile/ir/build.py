"""Constructors of IR values, which insert the casts and reshapes that the ops' strict type rules require."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mpcompile.ir.value import DType, IRError, Operand, Shape, Type, Value, make

NUMPY_TYPES: dict[str, Any] = {"float": np.float64, "int": np.int64, "bool": np.bool_}
_DTYPES_BY_NUMPY_KIND: dict[str, DType] = {"f": "float", "i": "int", "u": "int", "b": "bool"}
_PROMOTION_ORDER: tuple[DType, ...] = ("bool", "int", "float")
_RADIX = 2**22

POINTWISE_DTYPES: dict[str, tuple[DType, ...]] = {}
"""The operand types that each pointwise op accepts, narrowest first."""


def const(data: Any, dtype: DType | None = None) -> Value:
    """Returns a constant that holds the array-like `data`. By default, `dtype` is inferred from `data`."""
    array = np.asarray(data)
    dtype = dtype or _DTYPES_BY_NUMPY_KIND[array.dtype.kind]
    return make("const", dtype=dtype, shape=array.shape, data=array.astype(NUMPY_TYPES[dtype]).tobytes())


def get_const_array(constant: Value) -> np.ndarray:
    return np.frombuffer(constant.attrs["data"], NUMPY_TYPES[constant.dtype]).reshape(constant.shape)


def get_scalar_constant(x: Value) -> float | None:
    """Returns the number in `x` if `x` is a one-element constant, possibly broadcast, else None."""
    while x.op in ("spread", "broadcast", "reshape"):
        x = x.args[0]
    return get_const_array(x).item() if x.op == "const" and x.row_numel == 1 else None


def as_value(x: Operand) -> Value:
    return x if isinstance(x, Value) else const(x)


def full(like: Type, number: float) -> Value:
    """Returns a value of the type `like` whose elements all equal `number`."""
    return expand_to(const(number, like.dtype), like.shape, like.domain)


def cast(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    return const(get_const_array(x), dtype) if x.op == "const" else make("cast", x, dtype=dtype)


def promote_dtypes(operands: Iterable[Operand], min_dtype: DType = "bool") -> list[Value]:
    """Returns `operands` cast to the widest of their dtypes and `min_dtype`."""
    values = [as_value(x) for x in operands]
    dtype = max([min_dtype, *(x.dtype for x in values)], key=_PROMOTION_ORDER.index)
    return [cast(x, dtype) for x in values]


def _align_ranks(values: Sequence[Value]) -> list[Value]:
    """Returns `values`, with leading unit axes added to those that have a domain, up to the highest rank."""
    rank = max(len(x.shape) for x in values)
    return [with_rank(x, rank) if x.domain else x for x in values]


def pointwise(op: str, *operands: Operand, **attrs: Any) -> Value:
    """Returns the pointwise `op` of `operands`, with dtype promotion and NumPy broadcasting of the feature axes."""
    return make(op, *_align_ranks(promote_dtypes(operands, POINTWISE_DTYPES[op][0])), **attrs)


def equal(a: Operand, b: Operand) -> Value:
    return pointwise("eq", a, b)


def is_finite(x: Value) -> Value:
    return pointwise("abs", x) < math.inf


def select(condition: Value, a: Operand, b: Operand, op: str = "select") -> Value:
    """Returns `a` where `condition` is true and `b` elsewhere. `op` is "select" or "where"."""
    return make(op, *_align_ranks([condition, *promote_dtypes([a, b])]))


def where(condition: Value, a: Operand, b: Operand) -> Value:
    """Returns the language's `where`: a `select` whose unselected branch adds nothing to a gradient, even if NaN."""
    return select(condition, a, b, "where")


def replace_zero(total: Value) -> Value:
    """Returns `total` with 1 in place of 0: the denominator of a softmax, whose weights may all be 0."""
    return select(equal(total, 0), 1, total)


def detach(x: Value) -> Value:
    return make("detach", x) if x.dtype == "float" else x


def reshape(x: Value, shape: Iterable[int]) -> Value:
    shape = tuple(map(int, shape))
    if x.op == "reshape":
        x = x.args[0]
    return x if x.shape == shape else make("reshape", x, shape=shape)


def with_rank(x: Value, rank: int) -> Value:
    """Returns `x` with leading unit axes added, so that it has `rank` feature axes."""
    return reshape(x, (1,) * (rank - len(x.shape)) + x.shape)


def transpose(x: Value, axes: Iterable[int]) -> Value:
    axes = tuple(axes)
    return x if axes == tuple(range(len(axes))) else make("transpose", x, axes=axes)


def broadcast(x: Value, shape: Shape) -> Value:
    x = with_rank(x, len(shape))
    return x if x.shape == shape else make("broadcast", x, shape=shape)


def spread(x: Value, domain: Value | None) -> Value:
    """Returns `x` broadcast to the rows of `domain`, or `x` itself if it is on `domain` or `domain` is None."""
    return x if domain is None or x.domain is domain else make("spread", x, domain)


def expand_to(x: Value, shape: Shape, domain: Value | None) -> Value:
    """Returns `x` broadcast to the feature shape `shape` and to the rows of `domain`."""
    return spread(broadcast(x, shape), domain)


def narrow(x: Value, axis: int, start: int, stop: int) -> Value:
    """Returns the slice `start:stop` of `x` along the feature axis `axis`."""
    axis %= len(x.shape)
    return x if (start, stop) == (0, x.shape[axis]) else make("slice", x, axis=axis, start=start, stop=stop)


def concat(parts: Sequence[Value], axis: int = -1) -> Value:
    domain = next((x.domain for x in parts if x.domain), None)
    parts = [spread(x, domain) for x in promote_dtypes(parts)]
    return parts[0] if len(parts) == 1 else make("concat", *parts, axis=axis % len(parts[0].shape))


def collapse(x: Value, reduction_type: str, axes: Iterable[int] | None = None, keepdims: bool = False) -> Value:
    """Returns `x` reduced over the feature `axes`, by default all. `reduction_type` is sum, prod, max or min."""
    rank = len(x.shape)
    axes = tuple(range(rank)) if axes is None else tuple(sorted(axis % rank for axis in axes))
    non_unit_axes = tuple(axis for axis in axes if x.shape[axis] != 1)
    y = make("collapse", x, kind=reduction_type, axes=non_unit_axes) if non_unit_axes else x
    return y if keepdims else reshape(y, (n for axis, n in enumerate(x.shape) if axis not in axes))


def encode_as_floats(x: Value) -> Value:
    """Returns a float vector that encodes `x` exactly and whose lexicographic order is that of `x`.

    Each int becomes three digits that are exact in float32.
    """
    if x.dtype != "int":
        return reshape(cast(x, "float"), [x.row_numel])
    low = reshape(x, [x.row_numel, 1])
    middle, high = (pointwise("floordiv", low, _RADIX**n) for n in (1, 2))
    return reshape(cast(concat([high, middle - high * _RADIX, low - middle * _RADIX]), "float"), [3 * x.row_numel])


def decode_from_floats(floats: Value, like: Value) -> Value:
    """Returns the value that `floats` encodes, as the inverse of `encode_as_floats(like)`."""
    if like.dtype != "int":
        return cast(reshape(floats, like.shape), like.dtype)
    digits = reshape(cast(floats, "int"), [like.row_numel, 3])
    high, middle, low = (narrow(digits, 1, i, i + 1) for i in range(3))
    return reshape((high * _RADIX + middle) * _RADIX + low, like.shape)


def contract(a: Value, b: Value, spec: str) -> Value:
    """Returns the einsum `spec` of `a` and `b` over their feature axes.

    Subscripts are renamed in order of appearance, so that equal contractions are interned as one value.
    """
    subscripts = dict.fromkeys(filter(str.isalpha, spec))
    spec = spec.translate({ord(subscript): ord("a") + i for i, subscript in enumerate(subscripts)})
    return make("contract", cast(a, "float"), cast(b, "float"), spec=spec)


def get_subscripts(product: Value) -> tuple[str, str, str]:
    """Returns the einsum subscripts of the two operands and of the result of the contraction `product`."""
    a, b, out = product.attrs["spec"].replace("->", ",").split(",")
    return a, b, out


def gather(x: Value, index: Value) -> Value:
    """Returns `x[index]`: for each row of the domain of `index`, the row of `x` that it points to."""
    return make("gather", x, index) if x.domain else spread(x, index.row_domain)


def reduce(x: Value, index: Value, reduction_type: str = "sum") -> Value:
    """Returns `x` reduced over each segment of `index`. An empty segment gives the identity of `reduction_type`."""
    return make("reduce", spread(x, index.row_domain), index, kind=reduction_type)


def count(index: Value) -> Value:
    """Returns the number of rows in each segment of `index`."""
    return make("count", index)


def fill_empty_segments(x: Value, index: Value, fill_value: Operand = 0) -> Value:
    """Returns `x`, with `fill_value` in the rows whose segment of `index` is empty."""
    return select(count(index) > 0, x, fill_value)


def total(x: Value) -> Value:
    """Returns the sum of `x` over all rows of its domain, across the graphs of a batch."""
    return make("total", x)


def lookup(table: Value, key: Value, description: str) -> Value:
    """Returns `table[key]` for a table without a domain and one int per row. Range errors quote `description`."""
    rows = make("table_rows", size=table.shape[0])
    return gather(make("as_rows", table, rows), make("checked", key, rows, place=description))


def nodes(name: str = "node") -> Value:
    return make("nodes", name=name)


def graphs() -> Value:
    return make("graphs")


def edges(name: str = "edges", senders: Value | None = None, receivers: Value | None = None) -> Value:
    return make("edges", senders or nodes(), receivers or nodes(), name=name)


def src(edge_set: Value) -> Value:
    return make("src", edge_set)


def dst(edge_set: Value) -> Value:
    return make("dst", edge_set)


def batch(domain: Value) -> Value:
    """Returns the index from the rows of `domain` to their graphs."""
    if domain.info.batch_map is None:
        raise IRError(f"the rows of `{domain.op}` belong to no graph")
    return domain.info.batch_map(domain)
