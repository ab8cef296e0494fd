"""The ops of the kernel stage. They have no reference implementation, since kernels are tested end to end."""

from collections.abc import Callable
from typing import Literal

from mpcompile.ir.stages import KERNEL
from mpcompile.ir.value import OPS, Op, Type, Value


def _register_kernel_op(
    name: str, infer_type: Callable[..., Type], category: Literal["element", "set", "structure"]
) -> None:
    KERNEL.register_op(Op(name, infer_type, None, category=category))


def _infer_add_type(u: Value, v: Value) -> Type:
    return OPS["add"].infer_type(u, v)


# copy(x): x in a separate buffer. fma(a, b, c): a * b + c, where c has the result's type.
_register_kernel_op("copy", lambda x: x.type, "element")
_register_kernel_op("fma", lambda u, v, addend: addend.type, "element")

# `random` is split into row_key(salt, row), a hash per row, and draw(key, step), a uniform number per element.
_register_kernel_op("row_key", _infer_add_type, "element")
_register_kernel_op("draw", lambda key, step: _infer_add_type(key, step).replace(dtype="float"), "element")

# matmul(x: [R, K], weights: [K, M]), and total_matmul(a: [R, K], b: [R, M]), which is the global sum of a^T b.
# Both run on tiles of many rows, so their operands cannot depend on a reduction in the same kernel.
_register_kernel_op("matmul", lambda x, weights: x.type.replace(shape=(x.shape[0], weights.shape[1])), "set")
_register_kernel_op("total_matmul", lambda u, v: Type("float", (u.shape[1], v.shape[1])), "set")

# grouping(index), standard name csr: the row pointers, one per segment plus one, then the rows sorted by segment.
# order(grouping), standard name csr_permutation: those sorted rows, as an index from CSR positions to rows.
_register_kernel_op("grouping", lambda index: Type("int"), "structure")
_register_kernel_op(
    "order", lambda grouping: Type("int", (), grouping.args[0].row_domain, grouping.args[0].row_domain), "structure"
)
