"""Reads a call's arguments from a dict or from PyG's `Data`, `Batch` or `HeteroData`."""

import math
import warnings
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch

from mpcompile.ir import Value
from mpcompile.runtime.signature import Argument, Signature

_NON_INPUT_ATTRIBUTES = ("y", "batch", "ptr", "n_id", "e_id", "input_id", "edge_label")
_INDEX_SUFFIXES = ("_index", "_type", "_id", "_batch", "_ptr")
Store = Mapping[str, Any]


def is_container(x: Any) -> bool:
    """Returns whether `x` is a mapping or a PyG data object."""
    return isinstance(x, Mapping) or hasattr(x, "edge_stores")


def _list_stores(data: Any, domain: Value | None) -> list[Store]:
    """Returns the stores of `data` that may hold values on `domain`, starting with the domain's dedicated store."""
    if isinstance(data, Mapping):
        return [data]
    if not hasattr(data, "edge_types"):
        return data.stores
    shared = data.stores[0]
    if domain is None or domain.category == "graphs":
        return [shared]
    name = domain.attrs["name"]
    if domain.category == "nodes":
        return [*(data[key] for key in data.node_types if key == name), shared]
    candidate_keys = [
        key for key in data.edge_types if key[::2] == tuple(nodes.attrs["name"] for nodes in domain.endpoints)
    ]
    matching_keys = [key for key in candidate_keys if key[1] == name or (name == "edges" and len(candidate_keys) == 1)]
    return [
        *(data[key] for key in matching_keys),
        shared,
        *(data[key] for key in candidate_keys if key not in matching_keys),
    ]


def _get_domain(argument: Argument) -> Value | None:
    return argument.value.domain if argument.role == "input" else argument.value


def _list_candidate_attributes(data: Any, argument: Argument, signature: Signature) -> Iterator[tuple[Store, str]]:
    """Yields each store of `data` and key from which `argument` may be read, in order of priority."""
    domain = _get_domain(argument)
    stores = _list_stores(data, domain)
    named_edges = argument.role == "edges" and argument.ir_name != "edges"
    # PyG offsets only attributes named `..._index` when it batches, so its containers must use that suffix.
    yield from (
        (store, f"{argument.name.removesuffix('_index')}_index" if named_edges else argument.name) for store in stores
    )
    if isinstance(data, Mapping):
        yield data, argument.name
    elif domain and hasattr(data, "edge_types") and stores[0] is not data.stores[0]:
        if argument.role != "input":
            yield stores[0], "edge_index" if named_edges else argument.role
        elif sum(x.value.domain is domain for x in signature.get_arguments("input")) == 1 and argument.required:
            yield stores[0], "edge_attr" if domain.category == "edges" else "x"


def _get_derived_count(data: Any, argument: Argument) -> Any:
    """Returns the node or graph count for `argument` that PyG computes and does not store, or None."""
    if argument.role == "num_graphs":
        return getattr(data, "num_graphs", None)
    stores = _list_stores(data, argument.value)
    has_dedicated_store = len(stores) > 1 if hasattr(data, "edge_types") else argument.name == "num_nodes"
    return getattr(stores[0], "num_nodes", None) if has_dedicated_store else None


def _format_attribute_names(data: Any) -> str:
    if not hasattr(data, "edge_types"):
        return ", ".join(f"`{key}`" for key in _list_stores(data, None)[0]) or "nothing"
    return ", ".join(f"`{'' if s is data.stores[0] else f'{s._key}.'}{key}`" for s in data.stores for key in s)


def read_container(
    data: Any, signature: Signature, explicit: dict[str, Any], omitted: Container[str]
) -> dict[str, Any]:
    """Returns all arguments of `signature`, read from `data` unless they are in `explicit` or `omitted`.

    A string in `explicit` names the attribute of `data` to read.
    """
    bound, read_attributes = dict(explicit), set()
    # A traced call gives no warning, and `id` would specialise its graph on this object.
    should_warn = not torch.compiler.is_compiling()
    for argument in signature.arguments:
        name, attribute_name = argument.name, explicit.get(argument.name)
        if name in omitted or not (attribute_name is None or isinstance(attribute_name, str)):
            continue
        candidates = (
            [(s, attribute_name) for s in _list_stores(data, _get_domain(argument))]
            if attribute_name
            else _list_candidate_attributes(data, argument, signature)
        )
        location = next(((store, key) for store, key in candidates if key in store and store[key] is not None), None)
        if location:
            bound[name] = location[0][location[1]]
            if should_warn:
                read_attributes.add((id(location[0]), location[1]))
        elif attribute_name or argument.required:
            expected_key = attribute_name or next(_list_candidate_attributes(data, argument, signature))[1]
            hint = "" if attribute_name else f'; pass {name}="..." to name the attribute that it reads'
            requirement = "is needed" if expected_key == name else f"reads `{expected_key}`"
            raise ValueError(f"`{name}` {requirement}, but the data has only {_format_attribute_names(data)}{hint}")
        elif argument.role in ("num_nodes", "num_graphs") and (count := _get_derived_count(data, argument)) is not None:
            bound[name] = count
    for argument in signature.get_arguments("input") if should_warn else ():
        if argument.name not in bound and argument.name not in omitted and not argument.partner:
            _warn_if_ignored(_list_stores(data, argument.value.domain)[0], argument, signature, bound, read_attributes)
    return bound


def _infer_row_count(domain: Value, signature: Signature, bound: dict[str, Any]) -> int | None:
    """Returns the row count of `domain` from the first argument in `bound` on that domain, or None."""
    for argument in signature.arguments:
        x = bound.get(argument.name)
        if x is not None and _get_domain(argument) is domain:
            shape = getattr(x, "shape", None)
            return shape[-1 if argument.role == "edges" else 0] if shape else getattr(x, "num_edges", x)
    return None


def _has_compatible_dtype(key: str, x: Any, value: Value) -> bool:
    """Returns whether the dtype of the attribute `x` suits the input `value`.

    Integers, such as counts, suit a float input, unless the suffix of `key` marks them as indices or categories.
    """
    dtype = str(getattr(x, "dtype", ""))
    return value.dtype in dtype or (value.dtype == "float" and "int" in dtype and not key.endswith(_INDEX_SUFFIXES))


def _warn_if_ignored(
    store: Store,
    argument: Argument,
    signature: Signature,
    bound: dict[str, Any],
    read_attributes: Container[tuple[int, str]],
) -> None:
    """Warns of each unread attribute of `store` that matches `argument`, an optional input that takes its default."""
    value = argument.value
    row_count = value.domain and _infer_row_count(value.domain, signature, bound)
    for key, x in store.items() if row_count else ():
        shape = tuple(getattr(x, "shape", ()))
        is_compatible = (
            shape[:1] == (row_count,)
            and math.prod(shape[1:]) == value.row_numel
            and _has_compatible_dtype(key, x, value)
        )
        if (
            is_compatible
            and (id(store), key) not in read_attributes
            and key not in _NON_INPUT_ATTRIBUTES
            and not key.endswith("_mask")
        ):
            warnings.warn(
                f"the optional input `{argument.name}` takes its default, and the data's `{key}` is ignored; "
                f'pass {argument.name}="{key}" to use it, or {argument.name}=None to say that the default is meant',
                stacklevel=7,
            )
