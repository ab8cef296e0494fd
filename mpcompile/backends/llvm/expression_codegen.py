"""Emits the LLVM code that computes values for one row, or for one element of a row's segment."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mpcompile.backends.llvm import heuristics
from mpcompile.backends.llvm.ir_builder import BYTES, Reg
from mpcompile.backends.llvm.kernel_context import CACHE_LINE, KernelContext
from mpcompile.backends.llvm.loop_nests import LoopNest
from mpcompile.backends.llvm.views import View, get_dense_strides
from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir.ops.tensor import get_concat_bounds
from mpcompile.ir.traversal import PredicateSet, find_users, topological_sort
from mpcompile.scheduling.loop_ir import Kernel, Loop, get_row_operands

StoreTarget = tuple[Value, View]
"""A value and the view to which it is stored."""

_VIEW_RULES: dict[str, Callable[[Value, View], View | None]] = {
    "reshape": lambda y, x: x.reshape(y.shape),
    "transpose": lambda y, x: x.transpose(y.attrs["axes"]),
    "broadcast": lambda y, x: x.broadcast(y.shape),
    "slice": lambda y, x: x.slice_axis(y.attrs["axis"], y.attrs["start"], y.attrs["stop"]),
    "spread": lambda y, x: x,
    "index": lambda y, x: x,
}


@dataclass
class LlvmExpressionEmitter:
    """Emits the values of `kernel` at one `position`, and records a view of each in `views`."""

    context: KernelContext
    kernel: Kernel
    position: Reg
    """The row index, or in a loop the element's position in CSR order."""
    loop: Loop | None = None
    outer: LlvmExpressionEmitter | None = None
    """The emitter of the row whose segment `loop` iterates over. It is None in a matmul tile, which spans rows."""
    views: dict[Value, View] = field(default_factory=dict)
    prefetching: bool = True

    @property
    def row(self) -> Reg:
        """The row index at `position`. In a loop it is loaded from the CSR permutation."""
        if self.loop is None:
            return self.position
        permutation = self.context.get_argument(self.loop.csr).gep(
            self.context.get_argument(self.kernel.domain) + 1, "i64"
        )
        return permutation.gep(self.position, "i64").load("i64")

    def get_destination(self, x: Value) -> View:
        """Returns the view of the current row in the output array of `x`."""
        self._prefetch_segment_row(x)
        return self.context.get_row_view(x, self.row)

    def fill_view(self, out: View, fill_value: float) -> None:
        filler = b.const(0)
        LoopNest(
            self.context.fn,
            self.context.types,
            filler,
            {filler: View.make_dense(fill_value, out.llvm_type, ())},
            out.shape,
        ).emit_store(out)

    def copy_values(self, transfers: Mapping[Value, tuple[View, View]]) -> None:
        """Emits a copy of each value in `transfers` from its first view to its second."""
        for x, (source, out) in transfers.items():
            LoopNest(self.context.fn, self.context.types, x, {x: source}, out.shape).emit_store(out)

    def emit_values(self, stores: Sequence[StoreTarget] = (), bound_values: Iterable[Value] = ()) -> None:
        """Computes `bound_values` and records them in `views`, and then emits `stores` in order."""
        bound_values = list(bound_values)
        ready = PredicateSet(lambda x: x in self.views or x in self.kernel.materialized)
        order = [
            x
            for x in topological_sort([*bound_values, *(x for x, _ in stores)], ready, get_row_operands)
            if x not in self.views
        ]
        inline = _find_inlined_values([x for x in order if x not in ready], stores, bound_values)
        for x in order:
            if x not in inline and x not in self.views:
                self.views[x] = self._compute_value(x)
        for x, out in stores:
            self._store_value(x, out)

    def get_view(self, x: Value) -> View:
        """Returns the view of `x`, and first emits its computation if necessary."""
        self.emit_values(bound_values=[x])
        return self.views[x]

    def _store_value(self, x: Value, out: View) -> None:
        LoopNest(self.context.fn, self.context.types, x, self.views, out.shape).emit_store(out)

    def _compute_value(self, x: Value) -> View:
        """Emits `x`, whose operands have been computed or are inlined, and returns its view."""
        if x in self.kernel.materialized:
            return self._load_value(x)
        if x.op == "gather":
            return self._gather_row(*x.args)
        if x.op in _VIEW_RULES and (view := _VIEW_RULES[x.op](x, self.views[x.args[0]])):
            return view
        out = self.context.allocate_scratch_row(x)
        if x.op == "ids":
            out.get_address().store(self.row)
        elif x.op == "count":
            rowptr = self.context.get_argument(make("grouping", x.args[0])).gep(self.row, "i64")
            out.get_address().store(rowptr.gep(1, "i64").load("i64") - rowptr.load("i64"))
        elif x.op == "reshape":
            self._store_value(
                x.args[0], replace(out, shape=x.args[0].shape, strides=get_dense_strides(x.args[0].shape))
            )
        elif x.op == "concat":
            for part, span in zip(x.args, get_concat_bounds(x), strict=True):
                self._store_value(part, out.slice_axis(x.attrs["axis"], *span))
        elif x.op == "collapse":
            LoopNest(self.context.fn, self.context.types, x.args[0], self.views, x.args[0].shape).emit_reduction(
                out, x.attrs["kind"], x.attrs["axes"]
            )
        else:
            self._store_value(x, out)
        return out

    def _load_value(self, x: Value) -> View:
        """Returns the view of the current row of the materialised value `x`."""
        if x.domain is None:
            return self.context.get_row_view(x, None)
        if self.loop and self.kernel.reads_permuted(x, self.loop):
            return self.context.get_row_view(self.loop.permute_edge_data(x), self.position)
        self._prefetch_segment_row(x)
        return self.context.get_row_view(x, self.row)

    def _load_integer(self, x: Value) -> Reg:
        view = self.get_view(x)
        return view.get_address().load("i64") if isinstance(view.source, Reg) else self.context.fn.const(view.source)

    def _gather_row(self, source: Value, index: Value) -> View:
        """Returns the view of the row of `source` that `index` selects at the current position."""
        is_loop_index = self.loop is not None and index is self.loop.index
        if is_loop_index and self.outer:
            return self.outer.views[source]
        if not is_loop_index and index in self.kernel.materialized:
            self._prefetch_row(source, index.row_domain, lambda future: future._load_integer(index))
        return self.context.get_row_view(source, self._load_integer(index))

    def _prefetch_segment_row(self, x: Value) -> None:
        """Prefetches a later row of `x` in a loop, since CSR order visits the rows of edge data non-sequentially."""
        if self.loop and self.prefetching:
            self._prefetch_row(x, x.row_domain, lambda future: future.row)

    def _prefetch_row(self, source: Value, domain: Value, get_row: Callable[[LlvmExpressionEmitter], Reg]) -> None:
        """Prefetches the row of `source` that `get_row` returns `PREFETCH_DISTANCE` positions ahead in `domain`."""
        size = source.row_numel * BYTES.get(self.context.types.get_type(source), 1)
        if not size or source.row_domain.category in ("graphs", "table"):
            return
        position = (self.position + heuristics.PREFETCH_DISTANCE).call_intrinsic(
            "smin", self.context.get_argument(domain) - 1
        )
        pointer = self.context.get_row_view(
            source, get_row(replace(self, position=position, views={}, prefetching=False))
        ).get_address()
        lines = -(-size // CACHE_LINE) + (size % CACHE_LINE > 0 and CACHE_LINE % size > 0)
        for line in range(min(lines, heuristics.MAX_PREFETCHED_LINES)):
            pointer.gep(line * CACHE_LINE, "i8").prefetch()


def _find_inlined_values(
    order: Sequence[Value], stores: Sequence[StoreTarget], bound_values: Sequence[Value]
) -> set[Value]:
    """Returns the pointwise values in `order` that need no buffer: one loop nest uses them, without broadcasting."""
    used_by = find_users(order)
    nests: dict[Value, set[object]] = {x: set() for x in order}
    for i, (x, out) in enumerate(stores):
        nests.setdefault(x, set()).add(i if x.shape == out.shape else None)
    for x in bound_values:
        nests.setdefault(x, set()).add(None)
    inline = set()
    for x in reversed(order):
        for user in used_by[x]:
            if user.op in ("collapse", "concat") or (user.op_category == "element" and user.row_numel == x.row_numel):
                nests[x] |= nests[user] if user in inline else {user}
            else:
                nests[x].add(None)
        if x.op_category == "element" and len(nests[x]) == 1 and None not in nests[x]:
            inline.add(x)
    return inline
