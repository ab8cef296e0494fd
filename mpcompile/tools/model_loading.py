"""Builds the model that a command's options select, and validates and loads its weights."""

import argparse
import json
from collections.abc import Container, Mapping
from typing import Any

import safetensors.torch
import torch
from torch.nn.parameter import is_lazy

from mpcompile.api.blueprint import Options
from mpcompile.api.lazy import defer_lazy_parameters
from mpcompile.api.module import Model
from mpcompile.tools.errors import DataError, UsageError
from mpcompile.tools.options import make_complete_instance

MAX_LISTED = 8


def _load_safetensors(content: bytes, keys: Container[str]) -> dict[str, torch.Tensor]:
    """Returns the tensors of the safetensors file `content`, including the aliases of shared tensors.

    `save_model` stores a shared tensor once, and maps each of its other keys to the stored one in the metadata. A
    metadata entry counts as an alias only if it is among the model's `keys`.
    """
    tensors = safetensors.torch.load(content)
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    aliases = (header.get("__metadata__") or {}).items()
    return {key: tensors[stored] for key, stored in aliases if stored in tensors and key in keys} | tensors


def _read_weights(path: str, keys: Container[str]) -> Any:
    """Returns the content of the safetensors or `torch.save` file at `path`, without running pickled code."""
    with open(path, "rb") as stream:
        # A safetensors file starts with the length of its JSON header.
        is_safetensors = stream.read(9)[8:] == b"{"
        stream.seek(0)
        try:
            if is_safetensors:
                return _load_safetensors(stream.read(), keys)
            return torch.load(stream, map_location="cpu", weights_only=True)
        except Exception:  # Both readers raise errors of many types on a corrupt file.
            raise DataError(
                f"{path} is neither a whole safetensors file nor a state_dict of plain tensors; "
                "write it with torch.save(model.state_dict(), FILE)"
            ) from None


def _describe_tensor_mismatch(actual: Any, expected: torch.Tensor) -> str:
    """Returns the reason that `actual` cannot be loaded into the tensor `expected`, or "" if it can."""
    if not isinstance(actual, torch.Tensor):
        return f"must be a tensor, not {type(actual).__name__}"
    if actual.is_meta or actual.is_nested or actual.is_quantized or actual.layout != torch.strided:
        return "must be a plain dense tensor that holds its numbers"
    if not is_lazy(expected) and actual.shape != expected.shape:
        return f"must have shape {list(expected.shape)}, not {list(actual.shape)}"
    return "" if torch.can_cast(actual.dtype, expected.dtype) else f"must be {expected.dtype}, not {actual.dtype}"


def _list_mismatches(expected: Mapping[str, torch.Tensor], actual: Mapping[Any, Any]) -> list[str]:
    """Returns messages for the missing, unexpected and incompatible keys of `actual`, up to `MAX_LISTED` of each."""
    groups = [
        [f"`{key}` is missing" for key in expected if key not in actual],
        [f"`{key}` is not a key of the model" for key in actual if key not in expected],
        [
            f"`{key}` {mismatch}"
            for key, x in expected.items()
            if key in actual and (mismatch := _describe_tensor_mismatch(actual[key], x))
        ],
    ]
    overflow_notes = [[f"and {len(group) - MAX_LISTED} more"] * (len(group) > MAX_LISTED) for group in groups]
    return [line for group, note in zip(groups, overflow_notes, strict=True) for line in group[:MAX_LISTED] + note]


def _diagnose_wrapped_state_dict(expected: Mapping[str, Any], actual: Mapping[Any, Any]) -> list[str]:
    """Returns one message if `actual` has the keys of `expected` under a checkpoint entry or a prefix, else none."""
    for key, x in actual.items():
        if isinstance(x, Mapping) and x.keys() == expected.keys():
            return [f"the state_dict is its entry `{key}`; save that by itself"]
    for prefix in ("module.", "_orig_mod."):
        if actual.keys() == {prefix + key for key in expected}:
            return [f"every key starts with `{prefix}`; save model.{prefix}state_dict(), from inside the wrapper"]
    return []


def load_weights(model: Model, path: str) -> None:
    """Loads the weights file at `path` into `model`, or raises a `DataError` that lists the mismatches."""
    state_dict = _read_weights(path, model.state_dict())
    if not isinstance(state_dict, Mapping):
        raise DataError(f"{path} holds a {type(state_dict).__name__}, not a state_dict")
    if mismatches := _list_mismatches(model.state_dict(), state_dict):
        mismatches = _diagnose_wrapped_state_dict(model.state_dict(), state_dict) or mismatches
        raise DataError("\n  ".join([f"{path} does not fit {model._get_name()}:", *mismatches]))
    try:
        model.load_state_dict(state_dict)
    except (RuntimeError, ValueError) as error:  # A lazy size (-1) is resolved, and so validated, only here.
        raise DataError(f"{path} does not fit {model._get_name()}: {error}") from None


def build_model(options: argparse.Namespace, backend: str, needs_weights: bool = True) -> Model:
    """Returns the model that `options` select, in evaluation mode.

    If `needs_weights` is set, a model with parameters requires `--weights` or `--seed`.
    """
    instance = make_complete_instance(options)
    torch.manual_seed(options.seed or 0)
    model = Model(instance, Options(backend, tuple(options.allow))).eval()
    if options.weights:
        load_weights(defer_lazy_parameters(model), options.weights)
    elif needs_weights and options.seed is None and any(True for _ in model.parameters()):
        raise UsageError(f"{instance.name} has parameters: give --weights FILE, or --seed N for random ones")
    return model
