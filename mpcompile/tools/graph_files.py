"""Reads graph files and encodes output files. Both hold arrays keyed by name."""

import io
import json
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mpcompile.syntax.keywords import normalize_name
from mpcompile.tools.errors import DataError

OUTPUT_SUFFIXES = (".npz", ".npy", ".json", "")
"""A path without a suffix, such as a pipe, is written as JSON."""


def _read_npz(path: str) -> dict[str, Any]:
    with open(path, "rb") as stream:
        try:
            with np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
                return dict(archive)
        except Exception as error:  # The readers raise errors of many types on a corrupt file.
            raise DataError(f"{path} is not an .npz file of plain arrays: {error}") from None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns the key-value `pairs` of a JSON object as a dict, or raises `ValueError` if a key is repeated."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'"{key}" is given {count} times')
    return dict(pairs)


def _read_json(path: str) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_bytes(), object_pairs_hook=_reject_duplicate_keys)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path} is not UTF-8 text, at line {line}; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        excerpt = error.doc[error.pos : error.pos + 12].partition("\n")[0]
        location = f"line {error.lineno}, column {error.colno}, at {repr(excerpt) if excerpt else 'the end'}"
        raise DataError(f"{path} is not JSON: {location}: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise DataError(f'{path} must hold an object keyed by input name, as in {{"x": [[1], [2]], "edge_index": ...}}')
    return content


def read_graph(path: str) -> dict[str, Any]:
    """Returns the entries of the .npz or .json file at `path`, keyed by their Unicode-normalised names."""
    reader = {".npz": _read_npz, ".json": _read_json}.get(Path(path).suffix.lower())
    if reader is None:
        raise DataError(f"{path}: a graph file is .npz or .json")
    return {normalize_name(name): x for name, x in reader(path).items()}


def _describe_first_non_number(value: Any, name: str) -> str:
    """Returns the index and content of the first non-numeric element of the nested lists `value`, for an error."""
    elements = np.ndenumerate(np.asarray(value, object))
    index, element = next(((i, element) for i, element in elements if not _is_number(element)), ((), value))
    return f"{name}{''.join(f'[{i}]' for i in index)} is {json.dumps(element, default=str)[:40]}"


def _is_number(element: Any) -> bool:
    return isinstance(element, float) or (isinstance(element, int) and abs(element) < 2**63)


def convert_to_array(value: Any, name: str, empty_shape: tuple[int, ...], prefer_integers: bool) -> np.ndarray:
    """Returns the graph file entry `value` as a numeric array, or raises a `ValueError` that mentions `name`.

    JSON floats become float32, or int64 if `prefer_integers` is set and all are integral. An empty list gets
    `empty_shape`, because JSON cannot represent its other axes.
    """
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"`{name}` has rows of different lengths") from None
    if array.dtype.kind not in "fiub":
        raise ValueError(f"`{name}` must hold only numbers, but {_describe_first_non_number(value, name)}")
    if array is value:
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.shape == (0,):
        return np.zeros(empty_shape, np.int64)
    if array.dtype.kind != "f":
        return array
    is_integral = prefer_integers and bool(np.all((array == np.floor(array)) & (abs(array) <= 2**53)))
    return array.astype(np.int64 if is_integral else np.float32)


def encode_outputs(arrays: Mapping[str, np.ndarray], suffix: str) -> bytes:
    """Returns `arrays` in the file format of `suffix`, one of `OUTPUT_SUFFIXES`. ".npy" requires exactly one array."""
    if suffix not in (".npz", ".npy"):
        return json.dumps({name: x.tolist() for name, x in arrays.items()}).encode() + b"\n"
    buffer = io.BytesIO()
    if suffix == ".npy":
        [array] = arrays.values()
        np.save(buffer, array)
        return buffer.getvalue()
    with zipfile.ZipFile(buffer, "w") as archive:  # `np.savez` keeps some names, such as `file`, for itself.
        for name, x in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, x)
    return buffer.getvalue()
