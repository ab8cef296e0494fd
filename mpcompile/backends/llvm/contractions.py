"""Runs the contractions that are not fused into a kernel as batched matrix multiplications."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from mpcompile.backends.llvm import heuristics
from mpcompile.backends.llvm.buffer_pool import allocate_tensor
from mpcompile.backends.llvm.gemm.cache_blocked import GemmGroup, prepare_gemm
from mpcompile.backends.llvm.threads import Launch
from mpcompile.ir import Type, Value, make
from mpcompile.ir import patterns as p
from mpcompile.ir.build import get_subscripts
from mpcompile.ir.stages import LLVM
from mpcompile.ir.value import Op, Shape
from mpcompile.transforms.rewriter import Rewriter, rule
from mpcompile.transforms.stacked_weights import get_stacked_rows

_ROW, _EDGE_TYPE = "#", "*"
"""The einsum subscripts of the row axis, and of the axis of a table that has one matrix for each edge type."""
_LEADING_SUBSCRIPTS = {"kind_product": (_ROW, _EDGE_TYPE, _ROW), "kind_total": (_ROW, _ROW, _EDGE_TYPE)}


def _find_permutation(subscripts: str, target_subscripts: str) -> list[int]:
    """Returns the axis permutation that puts `subscripts` in the order of `target_subscripts`."""
    return [subscripts.index(c) for c in target_subscripts if c in subscripts]


def _reshape_to_matrices(x: Tensor, permutation: list[int], *shape: int) -> Tensor:
    """Returns `x` permuted and reshaped to `shape`: a view if its rows or columns are contiguous, else a copy."""
    x = x.permute(permutation).reshape(shape)
    return x if 1 in x.stride()[2:] else x.new_empty(shape).copy_(x)


def _infer_unstacked_matmul(x: Value, counts: Value, *matrices: Value, spec: str, shape: Shape) -> Type:
    return Type("float", shape, x.row_domain)


# listed_product(x, counts, *matrices; spec, shape): a `kind_product` whose weight matrices are separate operands.
LLVM.register_op(Op("listed_product", _infer_unstacked_matmul, None, category="structure"))


@rule(p.kind_product("x", "table", "counts"))
def unstack_weights(_: Rewriter, y: Value, x: Value, table: Value, counts: Value) -> Value | None:
    """Returns a segment matmul that reads the matrices of a large stacked `table` without copying them."""
    matrices = get_stacked_rows(table) if table.row_numel >= heuristics.MIN_UNSTACKED_WEIGHTS else []
    return make("listed_product", x, counts, *matrices, **y.attrs) if matrices else None


def _make_unstacked_matmul(y: Value) -> Callable[..., Tensor]:
    """Returns the function that computes the `listed_product` `y` with one matmul for each edge type."""
    multiply = Contraction(make("contract", y.args[0], y.args[2], spec=y.attrs["spec"]))

    def run_matmuls(x: Tensor, counts: Tensor, *matrices: Tensor) -> Tensor:
        pairs = list(zip(x.split(counts.tolist()), matrices, strict=True))
        parts = [multiply(rows, matrix) for rows, matrix in [pair for pair in pairs if len(pair[0])] or pairs]
        return torch.cat(parts, out=allocate_tensor((len(x), *y.shape), len(x) * y.row_numel, x.dtype))

    return run_matmuls


class Contraction:
    """A callable that computes the contraction `y` from the tensors of its operands, as a batched GEMM."""

    def __init__(self, y: Value) -> None:
        prefixes = _LEADING_SUBSCRIPTS.get(y.op) or [_ROW * x.num_row_dims for x in (*y.args, y)]
        left, right, out = (prefix + free for prefix, free in zip(prefixes, get_subscripts(y), strict=True))
        free = [c for c in out if c != _EDGE_TYPE and (c in left) != (c in right)]
        # The result's last axis is mapped to the GEMM's columns, so that it is contiguous.
        self.is_swapped = _ROW in right if _ROW in free else bool(free) and free[-1] in left
        left, right = (right, left) if self.is_swapped else (left, right)
        self.subscripts = left + right
        batch, inner = (
            "".join(c for c in left if c in right and (c in out) == is_in_output) for is_in_output in (True, False)
        )
        rows, columns = ("".join(c for c in free if c in side) for side in (left, right))
        # If the contracted axis lies between column axes, B is a batch of matrices and A is broadcast over it.
        self.is_repeated = not batch and len(columns) > 1 and right.lstrip(_EDGE_TYPE).startswith(columns[0] + inner)
        if self.is_repeated:
            batch, columns = columns[0], columns[1:]
        self.gemm_subscripts = (batch, rows, inner, columns)
        self.has_typed_weights = _EDGE_TYPE in right
        self.has_typed_result = _EDGE_TYPE in out
        self.operand_permutations = (
            _find_permutation(left, batch + rows + inner),
            _find_permutation(right, _EDGE_TYPE + batch + inner + columns),
        )
        self.rows_first = bool(batch and rows) and out.index(rows[0]) < out.index(batch[0])
        self.stored_subscripts = (
            _EDGE_TYPE * self.has_typed_result + (rows + batch if self.rows_first else batch + rows) + columns
        )
        self.result_permutation = _find_permutation(self.stored_subscripts, out)
        self.is_result_permuted = self.stored_subscripts != out
        self.launches: dict[object, tuple[tuple[int, ...], Launch]] = {}
        """The result shape and the prepared launch for each recent operand layout that needs no copy."""

    def __call__(self, u: Tensor, v: Tensor, counts: Tensor | None = None) -> Tensor:
        u, v = (v, u) if self.is_swapped else (u, v)
        lengths = None if counts is None else tuple(counts.tolist())
        layout = u.shape, u.stride(), v.shape, v.stride(), u.dtype, lengths, torch.get_num_threads()
        if cached := self.launches.get(layout):
            shape, launch = cached
            launch(result := allocate_tensor(shape, math.prod(shape), u.dtype), u, v)
        else:
            result = self._plan_and_run(u, v, lengths, layout)
        return result.permute(self.result_permutation) if self.is_result_permuted else result

    def _plan_and_run(self, u: Tensor, v: Tensor, counts: Sequence[int] | None, layout: object) -> Tensor:
        """Returns the contraction of `u` and `v`. Caches its launch under `layout` unless an operand was copied."""
        sizes = dict(zip(self.subscripts, (*u.shape, *v.shape), strict=True))
        type_count = sizes[_EDGE_TYPE] = 1 if counts is None else len(counts)
        batch, rows, inner, columns = [math.prod([sizes[c] for c in subscripts]) for subscripts in self.gemm_subscripts]
        shape = tuple([sizes[c] for c in self.stored_subscripts])
        result = allocate_tensor(shape, math.prod(shape), u.dtype)
        if not (result.numel() and inner):
            return result.zero_()
        a = _reshape_to_matrices(
            u, self.operand_permutations[0], 1, 1 if self.is_repeated else batch, rows, inner
        ).expand(1, batch, -1, -1)
        b = _reshape_to_matrices(
            v, self.operand_permutations[1], type_count if self.has_typed_weights else 1, batch, inner, columns
        )
        c = result.view(-1, batch, rows, columns)
        if self.rows_first:
            c = c.view(-1, rows, batch, columns).transpose(1, 2)
        if counts is None:
            groups = [GemmGroup(0, 0, 0, rows, inner)]
        else:
            groups = self._build_groups(
                c, a, b, [n * (rows if self.has_typed_weights else inner) // sizes[_ROW] for n in counts]
            )
        (launch := prepare_gemm(c, a, b, groups))(c, a, b)
        if a.data_ptr() == u.data_ptr() and b.data_ptr() == v.data_ptr():
            if len(self.launches) >= heuristics.MAX_CACHED_GEMM_LAUNCHES:
                self.launches.clear()
            self.launches[layout] = shape, launch
        return result

    def _build_groups(self, c: Tensor, a: Tensor, b: Tensor, lengths: list[int]) -> list[GemmGroup]:
        """Returns one GEMM for each edge type, over `lengths[type]` consecutive rows of `a` or terms of the sum."""
        spans = enumerate(zip(accumulate(lengths, initial=0), lengths, strict=False))
        (c_type, _, c_row, _), (_, _, a_row, a_term), (b_type, _, b_term, _) = c.stride(), a.stride(), b.stride()
        rows, depth = a.shape[2:]
        if self.has_typed_weights:
            return [
                GemmGroup(start * c_row, start * a_row, edge_type * b_type, n, depth)
                for edge_type, (start, n) in spans
                if n
            ]
        return [
            GemmGroup(edge_type * c_type, start * a_term, start * b_term, rows, n) for edge_type, (start, n) in spans
        ]


KERNEL_FACTORIES: dict[str, Callable[[Value], Callable[..., Tensor]]] = {
    **dict.fromkeys(("contract", "total_product", "kind_product", "kind_total"), Contraction),
    "listed_product": _make_unstacked_matmul,
}
"""For each op, a factory that takes a value and returns the function that computes it from its operands' tensors."""
