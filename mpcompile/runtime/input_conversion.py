"""Converts a caller's arguments to tensors and counts of the required types, or raises an error that names them."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcompile.runtime.storage import materialize_tensor

INTEGER_TYPES = {"int": torch.int64, "bool": torch.bool}


def as_tensor(x: Any, name: str) -> Tensor:
    """Returns the argument `x` as a dense, real tensor, or raises a TypeError that names `name`."""
    if not isinstance(x, Tensor):
        try:
            # The copy has native byte order and forward strides, which torch needs.
            x = torch.as_tensor(x.astype(x.dtype.newbyteorder("="), order="C") if isinstance(x, np.ndarray) else x)
        except (TypeError, ValueError, RuntimeError):
            hint = "; an array or a list will do if it has numbers in rows of one length"
            hint = hint if isinstance(x, np.ndarray | list | tuple) else ""
            raise TypeError(f"`{name}` must be a tensor, not {type(x).__name__}{hint}") from None
    if x.layout is not torch.strided or x.is_nested or x.is_complex() or x.is_quantized:
        layout = "nested" if x.is_nested else x.layout
        raise TypeError(f"`{name}` must be a dense tensor of real numbers, not {layout} of {x.dtype}")
    return x


def as_count(count: Any, name: str) -> int:
    """Returns `count` as a non-negative integer that fits in int64, or raises an error that names `name`."""
    try:
        number: Any = count if type(count) in (int, torch.SymInt) else operator.index(count)
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {count!r}") from None
    if number < 0:
        raise ValueError(f"`{name}` must not be negative, but is {number}")
    if type(number) is int and number >= 2**63:
        raise ValueError(f"`{name}` must fit in 64 bits, but is {number}")
    return number


def as_index(x: Any, name: str) -> Tensor:
    """Returns the argument `x` as an int64 tensor, or raises a TypeError that names `name`."""
    index = materialize_tensor(as_tensor(x, name), name)
    if index.dtype is not torch.int64:
        if index.numel() and (index.is_floating_point() or index.dtype is torch.bool):
            raise TypeError(f"`{name}` must hold integers, not {index.dtype}")
        index = index.long()
    return index


def as_edge_index(x: Any, name: str) -> Tensor:
    """Returns the argument `x` as an int64 tensor of shape `[2, E]`, or raises an error that names `name`."""
    index = as_index(x, name)
    shape = index.shape
    if len(shape) != 2 or shape[0] != 2:
        hint = f"; for a list of pairs, pass `{name}.t()`" if shape[1:] == (2,) else ""
        raise ValueError(f"`{name}` must have shape [2, edges], not {list(shape)}{hint}")
    return index


def select_float_types(inputs: Sequence[Tensor], state: Sequence[Tensor]) -> tuple[torch.dtype, torch.dtype]:
    """Returns the compute type and the result type for `inputs` and `state`. Half precision computes in float32."""
    input_types, state_types = ({x.dtype for x in tensors if x.dtype.is_floating_point} for tensors in (inputs, state))
    types = input_types or state_types or {torch.get_default_dtype()}
    if torch.float64 in types or torch.float64 in state_types:
        return torch.float64, torch.float64
    return torch.float32, types.pop() if len(types) == 1 else torch.float32


def get_default_compute_type() -> torch.dtype:
    """Returns the compute type of a program that has no floating-point input or parameter."""
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


def cast_float_outputs(outputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [y.to(dtype) if y.is_floating_point() else y for y in outputs]


def cast_input(x: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    """Returns `x` as `dtype`. Raises a TypeError if that would convert floats to integers or booleans."""
    if x.is_floating_point() and not dtype.is_floating_point and x.numel():
        raise TypeError(f"`{name}` must hold {'booleans' if dtype is torch.bool else 'integers'}, not {x.dtype}")
    return x.to(dtype)
