"""Selects the precision of matmuls, and identifies the values that are stored in bfloat16.

Rounding is explicit in the IR, so a value is the same whether a kernel loads it or recomputes it.
"""

from typing import Literal

import torch

from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir.stages import TRITON
from mpcompile.ir.value import Op
from mpcompile.runtime.input_conversion import INTEGER_TYPES
from mpcompile.transforms.algebra import strip_reshape

Precision = Literal["tf32x3", "tf32", "bf16", "ieee"]
"""`tf32x3` is three TF32 products of the operands' high and low parts, which have about float32's precision."""
MIN_TILE_SIZE = 16
"""The shortest axis that `tl.dot` takes."""
ALIASING_OPS = ("reshape", "as_rows", "as_table")
"""The ops whose result shares the memory and the element order of their first argument."""

# round_half(x): x rounded to bfloat16. tf32_high(x), tf32_low(x): the two parts of a `tf32x3` operand.
for _name in ("round_half", "tf32_high", "tf32_low"):
    TRITON.register_op(Op(_name, lambda x: x.type, None, category="element"))


def select_precision(dtype: torch.dtype, autocast_type: torch.dtype | None) -> Precision:
    """Returns the precision for tensors of `dtype`. TF32 has the mantissa of float16, and needs no loss scaling."""
    if dtype is torch.float64:
        return "ieee"
    if autocast_type is torch.bfloat16:
        return "bf16"
    return "tf32" if autocast_type or torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def get_step_depth(precision: Precision) -> int:
    """Returns the number of inner elements that one pipelined step of a matmul at `precision` multiplies."""
    return {"bf16": 64, "ieee": 16}.get(precision, 32)


def is_half(x: Value) -> bool:
    """Returns whether the array of `x` holds bfloat16."""
    while x.op in ALIASING_OPS:
        x = x.args[0]
    return x.op == "round_half" or (x.op == "gemm" and x.attrs["precision"] == "bf16")


def round_half(x: Value) -> Value:
    """Returns `x` rounded to bfloat16, or `x` itself if it is already stored in bfloat16."""
    return x if is_half(x) else b.reshape(make("round_half", strip_reshape(x)), x.shape)


def get_storage_type(x: Value, float_type: torch.dtype) -> torch.dtype:
    """Returns the dtype of the array that holds `x`, where unrounded floats have `float_type`."""
    return torch.bfloat16 if is_half(x) else INTEGER_TYPES.get(x.dtype, float_type)


def get_parameter_type(x: Value, bits: int) -> str:
    """Returns Triton's type of the parameter that passes `x`, where a float has `bits` bits."""
    return "*bf16" if is_half(x) else {"domain": "i64", "float": f"*fp{bits}", "int": "*i64", "bool": "*u1"}[x.dtype]
