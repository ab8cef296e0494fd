"""Emits the matmuls inside a fused kernel.

A matmul is fast only on many rows at once. Its operands are therefore computed for the next tile of rows (or of
elements, across segments) into buffers that stay in cache, and the row loop reads the results one row at a time.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

from mpcompile.backends.llvm import heuristics
from mpcompile.backends.llvm.expression_codegen import LlvmExpressionEmitter
from mpcompile.backends.llvm.gemm import sparse
from mpcompile.backends.llvm.gemm.microkernel import Gemm, PrefetchStream
from mpcompile.backends.llvm.ir_builder import Reg
from mpcompile.ir import Value
from mpcompile.ir.traversal import PredicateSet, topological_sort
from mpcompile.scheduling.loop_ir import TILED_OPS, get_row_operands


def _list_row_operands(product: Value) -> Sequence[Value]:
    return product.args[:1] if product.op == "matmul" else product.args


def choose_tile_rows(values: Iterable[Value]) -> int:
    """Returns the largest row count for which tiles of `values` fit in cache, or else the smallest row count."""
    width = sum(x.row_numel for x in set(values))
    row_counts = heuristics.TILE_ROW_COUNTS
    return next((n for n in row_counts if n * width <= heuristics.MAX_TILE_ELEMENTS), row_counts[-1])


class MatmulTiles:
    """Computes the matmuls that `roots` depend on, tile by tile.

    The positions from `emitter.position` to `end` must be visited in order.
    """

    def __init__(
        self,
        emitter: LlvmExpressionEmitter,
        roots: Sequence[Value],
        end: Reg,
        partial_sums: Mapping[Value, Reg],
        cached: Container[Value] = (),
    ) -> None:
        """Allocates the tile buffers.

        `partial_sums` has the address of each global sum; `cached` arrays need no prefetch.
        """
        self.emitter, self.end, self.partial_sums, self.cached = emitter, end, partial_sums, cached
        context = emitter.context
        depth: dict[Value, int] = {}
        for x in emitter.kernel.compute_backward_slice(roots):
            depth[x] = max((depth.get(arg, 0) for arg in get_row_operands(x)), default=0) + (x.op in TILED_OPS)
        self.products = [x for x in depth if x.op in TILED_OPS]
        self.stages = [[x for x in self.products if depth[x] == d] for d in sorted({depth[x] for x in self.products})]
        buffered = [y for x in self.products for y in (*_list_row_operands(x), x) if y.domain]
        self.tile_rows = choose_tile_rows(buffered)
        self.streams = self._assign_prefetch_streams(roots) if self.products and not emitter.loop else {}
        self.buffers = {
            x: context.allocate_buffer(context.types.float_type, self.tile_rows * x.row_numel)
            for x in dict.fromkeys(buffered)
            if not self._find_contiguous_array(x)
        }
        self.start, self.stop = context.fn.add_variable(emitter.position), context.fn.add_variable(emitter.position)

    def _find_contiguous_array(self, x: Value) -> Value | None:
        """Returns the materialised value that already holds the rows of `x` in iteration order, or None."""
        emitter = self.emitter
        if emitter.loop:
            return None
        x = x.args[0] if x.op == "reshape" else x
        return x if x in emitter.kernel.materialized else None

    def _assign_prefetch_streams(self, roots: Sequence[Value]) -> dict[Value, list[Value]]:
        """Returns the arrays that each matmul prefetches: a share of those that `roots` access after the matmuls."""
        kernel, matmuls = self.emitter.kernel, [x for x in self.products if x.op == "matmul"]
        consumers = topological_sort(
            roots, PredicateSet(lambda x: x in kernel.materialized or x.op in TILED_OPS), get_row_operands
        )
        arrays = [x for x in consumers if x in kernel.materialized or x in kernel.row_outputs]
        arrays = [x for x in arrays if x.domain and x.dtype == "float" and x not in self.cached]
        return {x: arrays[i :: len(matmuls)] for i, x in enumerate(matmuls)}

    def enter_row(self, emitter: LlvmExpressionEmitter) -> None:
        """Binds each buffer's current row in `emitter`, after computing the next tile if the last is exhausted."""
        if self.products:
            with emitter.context.fn.emit_if(emitter.position.compare("eq", self.stop.get())):
                self._emit_next_tile(emitter.position)
            self._bind_views(emitter, self.start.get(), self.buffers)

    def _bind_views(
        self, emitter: LlvmExpressionEmitter, start: Reg, values: Sequence[Value] | Mapping[Value, Reg]
    ) -> None:
        """Records in `emitter` the view of the current row of each of `values`, whose tile begins at `start`."""
        emitter.views.update(
            {x: emitter.context.get_row_view(x, emitter.position - start, self.buffers[x]) for x in values}
        )

    def _emit_next_tile(self, start: Reg) -> None:
        """Emits the operands and the matmuls of the tile that begins at `start`, in dependency order."""
        context, stop = self.emitter.context, (start + self.tile_rows).call_intrinsic("smin", self.end)
        self.start.set(start)
        self.stop.set(stop)
        filled: list[Value] = []
        for stage in self.stages:
            operands = dict.fromkeys(y for x in stage for y in _list_row_operands(x))
            if missing := [x for x in operands if x in self.buffers and x not in filled]:
                with context.fn.emit_loop(start, stop) as position:
                    emitter = replace(self.emitter, position=position, outer=None, views={})
                    self._bind_views(emitter, start, filled)
                    emitter.emit_values(
                        [(x, context.get_row_view(x, position - start, self.buffers[x])) for x in missing]
                    )
            for x in stage:
                self._emit_matmul(x, start, stop - start)
            filled += [*missing, *(x for x in stage if x.domain)]

    def _emit_matmul(self, x: Value, start: Reg, count: Reg) -> None:
        """Emits the matmul `x` for `count` rows from `start`, with the sparse path for the leading sparse rows."""
        context, (left, right) = self.emitter.context, x.args
        a, b = (
            self.buffers.get(y) or context.get_row_view(self._find_contiguous_array(y) or y, start).get_address()
            for y in x.args
        )
        gemm = Gemm(context.types.float_type, left.shape[1], right.shape[1], reduces_rows=x.op == "total_matmul")
        c, n = self.partial_sums[x] if gemm.reduces_rows else self.buffers[x], count * left.shape[0]
        streams = [
            PrefetchStream(context.get_row_view(y, start).get_address(), y.row_numel // left.shape[0])
            for y in self.streams.get(x, ())
        ]
        if (array := self._find_contiguous_array(left)) and array not in self.cached:
            streams.insert(
                0, PrefetchStream(a.gep(heuristics.MAX_REGISTER_BLOCK_ROWS * gemm.inner, gemm.llvm_type), gemm.inner)
            )
        gemm.emit_call(context.fn, c, a, b, sparse.emit_sparse_gemm(gemm, context, c, a, b, n), n, streams)
