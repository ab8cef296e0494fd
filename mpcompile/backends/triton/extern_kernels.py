"""Runs the steps that use PyTorch operators instead of a generated kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpcompile.backends.common.op_emitters import emit_op
from mpcompile.ir import OPS, Value, make
from mpcompile.ir.stages import TRITON
from mpcompile.ir.value import Op

# by_torch(*args; inner, **attrs): the op `inner`, as an extern kernel.
TRITON.register_op(
    Op("by_torch", lambda *args, inner, **attrs: OPS[inner].infer_type(*args, **attrs), None, category="structure")
)

# invert_permutation(order): the index of each row in `order`.
TRITON.register_op(Op("invert_permutation", lambda order: order.type.replace(target=None), None, category="structure"))


def reduce_in_order(x: Tensor, csr: Tensor, num_segments: int, reduction_type: str) -> Tensor:
    """Returns the deterministic reduction of `x` over the segments of `csr`. The eager back end's uses GPU atomics."""
    if not (num_segments and len(x)):
        return x.new_full((num_segments, *x.shape[1:]), reduction_type == "prod")
    return torch.segment_reduce(
        x[csr[num_segments + 1 :]], reduction_type, offsets=csr[: num_segments + 1], unsafe=True
    )


def invert_permutation(permutation: Tensor) -> Tensor:
    return torch.empty_like(permutation).scatter_(
        0, permutation, torch.arange(len(permutation), device=permutation.device)
    )


def emit_extern_call(wrapper: Value, get_name: Callable[[Value], str]) -> str:
    """Returns the Python expression of the `by_torch` value `wrapper`. `get_name` returns that of an operand."""
    attrs: dict[str, Any] = dict(wrapper.attrs)
    y = make(attrs.pop("inner"), *wrapper.args, **attrs)
    if y.op == "matmul":
        return f"{get_name(y.args[0])} @ {get_name(y.args[1])}"
    if y.op == "total_matmul":
        left, right = (f"{get_name(x)}.reshape(-1, {x.shape[1]})" for x in y.args)
        return f"torch.mm({left}.T, {right})"
    if y.op == "copy":
        return f"{get_name(y.args[0])}.clone(memory_format=torch.contiguous_format)"
    if y.op == "draw":
        bits = f"hash_uint32({get_name(y.args[0])}.int() + {get_name(y.args[1])}.int())"
        return f"(({bits} >> 8) & {2**24 - 1}).to(dtype) * 2**-24"
    if y.op == "reduce" and y.dtype == "float" and (reduction_type := y.attrs["kind"]) in ("sum", "prod"):
        operands = ", ".join(map(get_name, (y.args[0], make("grouping", y.args[1]), y.row_domain)))
        return f"target.reduce_in_order({operands}, {reduction_type!r})"
    return emit_op(y, get_name)
