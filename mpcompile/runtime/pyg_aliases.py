"""Translates PyG's alternative arguments for `batch` and `num_graphs`."""

from typing import Any

import torch

from mpcompile.runtime.input_conversion import as_index

ARGUMENT_ALIASES = {"index": "batch", "dim_size": "num_graphs", "batch_size": "num_graphs"}
"""Maps an alias to an argument name. It applies only if the model has that argument and none named like the alias."""

_TRAILING_AGGREGATION_ARGUMENTS = ("ptr", "dim_size", "dim")


def convert_aggregation_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Converts `args` and `kwargs` from PyG's `(x, index, ptr, dim_size, dim)` to `(x, batch, num_graphs)`.

    A scalar as the third and last positional argument is already `num_graphs`.
    """
    kwargs = dict(kwargs)
    if len(args) > 2 + len(_TRAILING_AGGREGATION_ARGUMENTS):
        raise TypeError(f"an aggregator takes (x, index, ptr, dim_size, dim), but got {len(args)} arguments")
    if len(args) > 3 or (len(args) == 3 and (args[2] is None or getattr(args[2], "ndim", 0) > 0)):
        for name, x in zip(_TRAILING_AGGREGATION_ARGUMENTS, args[2:], strict=False):
            if name in kwargs:
                raise TypeError(f"an aggregator got `{name}` twice")
            kwargs[name] = x
        args = args[:2]
    ptr, dim = kwargs.pop("ptr", None), kwargs.pop("dim", 0)
    if dim not in (0, -getattr(args[0] if args else kwargs.get("x"), "ndim", 2)):
        raise ValueError(f"an aggregator reduces the first axis, so `dim` cannot be {dim}")
    if ptr is not None:
        ptr = as_index(ptr, "ptr")
        if ptr.ndim != 1 or not len(ptr) or ptr[0] != 0 or (ptr.diff() < 0).any():
            raise ValueError("`ptr` must start at 0, never fall, and have one axis")
        if _are_all_absent(kwargs, "index", "batch") and all(x is None for x in args[1:]):
            args, kwargs["index"] = args[:1], torch.repeat_interleave(ptr.diff())
        if _are_all_absent(kwargs, "dim_size", "num_graphs"):
            kwargs["dim_size"] = len(ptr) - 1
    return args, kwargs


def _are_all_absent(kwargs: dict[str, Any], *names: str) -> bool:
    return all(kwargs.get(name) is None for name in names)
