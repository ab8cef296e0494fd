"""Parameter registration, input validation and buffer updates for standalone modules."""

from typing import Any

import torch
from torch import Tensor

from mpcompile.runtime.index_checks import check_batch, check_edge_range


class ParameterContainer(torch.nn.Module):
    """A module that allows a parameter or a submodule named `training`."""

    def __setattr__(self, name: str, value: Any) -> None:
        (object if name == "training" else torch.nn.Module).__setattr__(self, name, value)


def declare_parameter(module: Any, key: str, value: Tensor, trainable: bool = True) -> None:
    """Registers `value` in `module` under the `state_dict` key `key`, as a buffer unless it is `trainable`.

    The parts of `key` may be names that `torch.nn.Module` itself uses.
    """
    *path, name = key.split(".")
    for part in path:
        module = module._modules.setdefault(part, ParameterContainer())
    if trainable:
        module._parameters[name] = torch.nn.Parameter(value)
    else:
        module._buffers[name] = value


def declare_alias(module: Any, key: str, source: str) -> None:
    """Registers the submodule `source` of `module` under a second `state_dict` prefix, `key`."""
    submodule, (*path, name) = dict(module.named_modules())[source], key.split(".")
    for part in path:
        module = module._modules.setdefault(part, ParameterContainer())
    module._modules[name] = submodule


def convert_to_tensor(x: Any, name: str, shape: str, index: bool = False) -> Any:
    """Returns the argument `x` as a dense tensor with as many axes as the text `shape` lists, or None if it is None.

    With `index`, the result is int64. `name` is the argument's name in error messages.
    """
    if x is None:
        return None
    if not isinstance(x, Tensor):
        try:
            x = torch.as_tensor(x.astype(x.dtype.newbyteorder("="), order="C") if hasattr(x, "astype") else x)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"`{name}` must be a tensor, not {type(x).__name__}") from None
    if x.layout is not torch.strided or x.is_complex():
        raise TypeError(f"`{name}` must be a dense tensor of real numbers, not {x.layout} of {x.dtype}")
    if x.dim() != (shape.count(",") + 1 if shape else 0):
        raise ValueError(f"`{name}` must have shape [{shape}], not {list(x.shape)}")
    if not index or x.dtype is torch.int64:
        return x
    if x.numel() and (x.is_floating_point() or x.dtype is torch.bool):
        raise TypeError(f"`{name}` must hold integers, not {x.dtype}")
    return x.long()


def validate_count(count: Any, name: str) -> Any:
    """Returns the argument `count`, or raises an error about `name` unless it is None or a non-negative integer."""
    if count is not None and (isinstance(count, float) or not hasattr(count, "__index__")):
        raise TypeError(f"`{name}` must be an integer, not {count!r}")
    if count is not None and count < 0:
        raise ValueError(f"`{name}` must not be negative, but is {count}")
    return count


def collect_state(module: Any, prefix: str, copy: bool, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adds the parameters and buffers of `module` to `state`, under `prefix`, and returns `state`.

    With `copy`, buffers are cloned, so that a later in-place update does not change them.
    """
    for name, x in module._parameters.items():
        state[prefix + name] = x
    for name, x in module._buffers.items():
        state[prefix + name] = x.clone() if copy else x
    for name, child in module._modules.items():
        collect_state(child, f"{prefix}{name}.", copy, state)
    return state


def resolve_call_context(module: Any, arguments: dict[str, Tensor | None]) -> Any:
    """Returns the parameters and buffers, the result dtype, the compute dtype and the device for a call of `module`.

    Half precision is computed in float32. Raises a `ValueError` if one of `arguments` is on another device.
    """
    inputs, state = [x for x in arguments.values() if x is not None], collect_state(module, "", module.training, {})
    device = ([*state.values()] or inputs or [torch.empty(0)])[0].device
    for name, x in arguments.items():
        if x is not None and x.device != device:
            raise ValueError(f"`{name}` is on {x.device}, but the other tensors are on {device}")
    input_dtypes = {x.dtype for x in inputs if x.is_floating_point()}
    state_dtypes = {x.dtype for x in state.values() if x.is_floating_point()}
    result_dtypes = input_dtypes or state_dtypes or {torch.get_default_dtype()}
    dtype = torch.float64 if torch.float64 in result_dtypes | state_dtypes else torch.float32
    if state_dtypes - {dtype}:
        state = {key: x.to(dtype) if x.is_floating_point() else x for key, x in state.items()}
    return state, result_dtypes.pop() if len(result_dtypes) == 1 and dtype == torch.float32 else dtype, dtype, device


def cast_to_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def update_buffers(module: torch.nn.Module, values: dict[str, Tensor]) -> None:
    """Copies each of `values` into the buffer of `module` that has its `state_dict` key."""
    buffers = collect_state(module, "", False, {})
    for key, value in values.items():
        buffers[key].copy_(value.detach())


def is_pair(x: Any) -> bool:
    """Returns whether `x` is a bipartite pair `(senders, receivers)` rather than a list of numbers or rows."""
    return isinstance(x, tuple | list) and len(x) == 2 and not isinstance(x[0], list | int | float)


def has_only_senders(x: Any) -> bool:
    """Returns whether `x` is a bipartite pair of the form `(senders, None)`."""
    return is_pair(x) and x[0] is not None and x[1] is None


def make_zero_receivers(senders: Any, row_count: int | None, shape: list[int] | None = None) -> Tensor:
    """Returns zero receiver features. `row_count` and the row `shape` default to those of `senders`."""
    x = torch.as_tensor(senders)
    return x.new_zeros([len(x) if row_count is None else row_count, *(x.shape[1:] if shape is None else shape)])


def split_bipartite_pair(senders: Any, receivers: Any, shared: bool = True) -> Any:
    """Returns the senders' and the receivers' values of a bipartite input.

    They are passed as two arguments, as a pair in `senders`, or, if `shared` is true, as one tensor for both.
    """
    first, second = senders if is_pair(senders) else (senders, senders if shared else None)
    return first, second if receivers is None else receivers


def infer_row_count(name: str, *sources: Any, default: int | None = None) -> int:
    """Returns the row count that all `sources`, which are counts, tensors or None, agree on, or else `default`.

    Raises an error that names the argument `name` if they disagree, or if there is neither a source nor a default.
    """
    counts = {x.shape[0] if isinstance(x, Tensor) and x.ndim else int(x) for x in sources if x is not None}
    if len(counts) > 1:
        raise ValueError(f"`{name}` and the other arguments disagree on the number of rows: {sorted(counts)}")
    if counts:
        return counts.pop()
    if default is None:
        raise TypeError(f"`{name}` is required")
    return default


def validate_input(x: Any, name: str, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Returns the argument `x` cast to `dtype`. Raises an error unless it is a tensor of `shape` that can be cast."""
    if not isinstance(x, Tensor):
        raise TypeError(f"`{name}` must be a tensor, not {type(x).__name__}")
    if list(x.shape) != shape:
        raise ValueError(f"`{name}` must have shape {shape}, not {list(x.shape)}")
    if x.dtype == dtype:
        return x
    if x.is_floating_point() and not dtype.is_floating_point:
        raise TypeError(f"`{name}` must hold {dtype}, not {x.dtype}")
    return x.to(dtype)


def validate_edges(index: Any, name: str, sender_count: int, receiver_count: int) -> Tensor:
    """Returns the edge list `index` as a contiguous tensor, after checking its shape and the range of its entries."""
    if index is None:
        raise TypeError(f"`{name}` is required")
    if index.shape[0] != 2:
        hint = f"; for a list of pairs, pass `{name}.t()`" if index.shape[1] == 2 else ""
        raise ValueError(f"`{name}` must have shape [2, edges], not {list(index.shape)}{hint}")
    index = index.contiguous()
    check_edge_range(index, name, sender_count, receiver_count)
    return index


def infer_graph_count(batches: list[Tensor | None], *sources: Any) -> int:
    """Returns the graph count that `sources` agree on or, if all are None, the one that the `batches` imply."""
    if any(x is not None for x in sources):
        return infer_row_count("num_graphs", *sources)
    return max([1, *(int(batch.max()) + 1 for batch in batches if batch is not None and len(batch))])


def validate_batch(batch: Tensor | None, name: str, node_count: int, num_graphs: int, device: torch.device) -> Tensor:
    """Returns `batch` after checking its length and range, or a batch index of one graph if it is None."""
    check_batch(batch, name, node_count, num_graphs)
    return torch.zeros(node_count, dtype=torch.int64, device=device) if batch is None else batch
