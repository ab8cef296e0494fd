"""Ops for a program's inputs, parameters and constants, its training mode, and random numbers."""

import math
from typing import Any

import numpy as np

from mpcompile.ir import build as b
from mpcompile.ir.interpreter_inputs import InterpreterInputs
from mpcompile.ir.stages import CORE
from mpcompile.ir.value import DType, Op, Shape, Type, Value, make, require


def infer_leaf_type(domain: Value | None = None, *, dtype: DType, shape: Shape, **_: Any) -> Type:
    """Returns the type that a leaf's `domain`, `dtype` and `shape` declare. Raises an IRError if it is invalid."""
    require(domain is None or domain.dtype == "domain", "a value lives on a domain")
    require(dtype in b.NUMPY_TYPES and all(n >= 0 for n in shape), "no such type")
    return Type(dtype, shape, domain)


def _infer_input_type(domain: Value | None = None, *, name: str, dtype: DType, shape: Shape) -> Type:
    return infer_leaf_type(domain, dtype=dtype, shape=shape)


def _infer_const_type(*, dtype: DType, shape: Shape, data: bytes) -> Type:
    require(np.frombuffer(data, b.NUMPY_TYPES[dtype]).size == math.prod(shape), "a constant's data fills its shape")
    return infer_leaf_type(dtype=dtype, shape=shape)


def _get_named_array(arrays: Any, y: Value) -> np.ndarray:
    """Returns the entry of `arrays` for the `name` attribute of `y`, converted to the dtype of `y`."""
    return np.asarray(arrays[y.attrs["name"]], b.NUMPY_TYPES[y.dtype])


# input([domain]; name, dtype, shape), param(; name, dtype, shape), const(; dtype, shape, data)
CORE.register_op(Op("input", _infer_input_type, lambda feed, y, *_: _get_named_array(feed.inputs, y), category="leaf"))
CORE.register_op(Op("param", _infer_input_type, lambda feed, y: _get_named_array(feed.parameters, y), category="leaf"))
CORE.register_op(Op("const", _infer_const_type, lambda feed, y: b.get_const_array(y), category="leaf"))

# seed(): an int in [0, 2**31), drawn once per call.
CORE.register_op(Op("seed", lambda: Type("int"), lambda feed, y: np.asarray(feed.seed), category="leaf"))


def _infer_phase_type(training: Value, evaluation: Value) -> Type:
    require(training.type == evaluation.type, "both phases give the same type")
    return training.type


# phase(training, evaluation), standard name select_mode: selects an operand by the training mode. `specialize_mode`
# removes it before any back end runs.
CORE.register_op(Op("phase", _infer_phase_type, lambda feed, y, a, b: a if feed.training else b, category="element"))

HASH_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))
"""Each round is `x ^= x >> shift; x *= factor` on 32 bits (Wellons's lowbias32 constants)."""
HASH_STEP = 0x9E3779B9


def _hash_uint32(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.uint32)
    for shift, factor in HASH_ROUNDS:
        x = (x ^ (x >> np.uint32(shift))) * np.uint32(factor)
    return x.astype(np.int64)


def generate_uniform(seed: int, rng_stream_id: int, rows: np.ndarray, row_numel: int) -> np.ndarray:
    """Returns `row_numel` uniform numbers in [0, 1) for each of `rows`, from a counter-based generator.

    Each number depends only on `seed`, `rng_stream_id`, the row and the feature index.
    """
    row_keys = _hash_uint32(_hash_uint32(np.array([seed + rng_stream_id * HASH_STEP])) ^ rows.reshape(-1, 1))
    return (_hash_uint32(row_keys + np.arange(row_numel) * HASH_STEP) >> 8) / 2**24


def _infer_random_type(seed: Value, row: Value, *, site: int, shape: Shape) -> Type:
    require(seed.type == Type("int") and (row.dtype, row.shape) == ("int", ()), "`random` takes a seed and row numbers")
    return Type("float", shape, row.domain)


def _evaluate_random(feed: InterpreterInputs, y: Value, seed: np.ndarray, row: np.ndarray) -> np.ndarray:
    return generate_uniform(int(seed), y.attrs["site"], row, y.row_numel).reshape(row.shape + y.shape)


# random(seed, row; site, shape): uniform numbers in [0, 1). The standard name of `site` is rng_stream_id.
CORE.register_op(Op("random", _infer_random_type, _evaluate_random))


def random(domain: Value | None, shape: Shape, rng_stream_id: int) -> Value:
    """Returns uniform numbers in [0, 1) of `shape` for each row of `domain`, from the stream `rng_stream_id`."""
    return make("random", make("seed"), make("ids", domain) if domain else b.const(0), site=rng_stream_id, shape=shape)


def _infer_dropout_type(x: Value, *, p: float, site: int) -> Type:
    require(x.dtype == "float" and 0 <= p <= 1, "`dropout` takes floats and a probability")
    return x.type


def _decompose_dropout(y: Value, x: Value) -> Value:
    p = y.attrs["p"]
    # A multiple of 2**-24 is exact in float32 and float64, so both dtypes drop the same elements.
    keep_mask = random(x.domain, x.shape, y.attrs["site"]) >= round(p * 2**24) / 2**24
    return x * b.select(keep_mask, 1 / (1 - p) if p < 1 else 0.0, 0.0)


# dropout(x; p, site): drops in both modes, so it is built as phase(dropout(x), x). Each use has a distinct `site` (RNG
# stream).
CORE.register_op(Op("dropout", _infer_dropout_type, None, decomposition=_decompose_dropout, category="set"))
