"""Emits register-blocked matrix multiplications of tiles."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpcompile.backends.llvm import heuristics
from mpcompile.backends.llvm.ir_builder import BYTES, Function, Module, Reg
from mpcompile.backends.llvm.kernel_context import CACHE_LINE
from mpcompile.backends.llvm.loop_nests import iterate_axis
from mpcompile.backends.llvm.views import AxisRange


class PrefetchStream(NamedTuple):
    """An array that is prefetched during a matmul, which would otherwise leave the memory bus idle."""

    start: Reg
    width: int
    """The number of elements for each row of A."""


class Gemm(NamedTuple):
    """The shape of a tile matmul, `C[n, columns] = A[n, inner] B`.

    With `reduces_rows`, it is `C[inner, columns] += A[n, inner]^T B[n, columns]`.
    """

    llvm_type: str
    inner: int
    columns: int
    reduces_rows: bool

    @property
    def name(self) -> str:
        return f"{self.inner}_{self.columns}_{int(self.reduces_rows)}"

    def emit_call(
        self, fn: Function, c: Reg, a: Reg, b: Reg, first: Reg, n: Reg, streams: Sequence[PrefetchStream]
    ) -> None:
        """Emits a call that multiplies the rows of `a` from `first` to `n`, and prefetches `streams`.

        The callee is added to the module of `fn` on first use. With `reduces_rows`, `streams` is ignored.
        """
        widths = [] if self.reduces_rows else [x.width for x in streams]
        name = "_".join(["gemm", self.name, *map(str, widths)])
        if name not in fn.module.functions:
            self._add_function(fn.module, name, widths)
        fn.call(name, [c, a, b, first, n, *(x.start for x in streams[: len(widths)])])

    def iterate_panels(self, fn: Function, max_vectors: int) -> Iterator[tuple[Reg, int, list[AxisRange]]]:
        """Splits the columns into panels of up to `max_vectors` vectors.

        Yields each panel's first column, the vector count of a full panel, and the panel's vectors.
        """
        lanes = fn.module.cpu.vector_bytes // BYTES[self.llvm_type]
        count = -(-self.columns // lanes)
        panel_vectors = -(-count // -(-count // max_vectors))
        for panel in iterate_axis(fn, self.columns, panel_vectors * lanes, unrolled=False):
            size = min(lanes, panel.extent)
            # The last vector overlaps the previous one, so that it has the full width.
            vectors = [AxisRange(None, min(i, panel.extent - size), size) for i in range(0, panel.extent, size)]
            yield (panel.base or fn.const(0)) + panel.start, panel_vectors, vectors

    def _add_function(self, module: Module, name: str, widths: Sequence[int]) -> None:
        """Adds the function `name` that computes this matmul, with one prefetch stream for each of `widths`."""
        fn, registers = module.add_function(name), module.cpu.register_count
        c, a, b, begin, end = map(fn.add_parameter, ("ptr", "ptr", "ptr", "i64", "i64"))
        streams = [PrefetchStream(fn.add_parameter("ptr"), width) for width in widths]
        for start, panel_vectors, vectors in self.iterate_panels(fn, 5 if registers >= 32 else 2):
            block_rows = min(heuristics.MAX_REGISTER_BLOCK_ROWS, (registers - panel_vectors - 1) // panel_vectors)
            c_panel, b_panel = c.gep(start, self.llvm_type), b.gep(start, self.llvm_type)
            if self.reduces_rows:
                a_rest = a.gep(begin * self.inner, self.llvm_type)
                b_rest = b_panel.gep(begin * self.columns, self.llvm_type)
                with fn.emit_if(begin < end):
                    for rows in iterate_axis(fn, self.inner, block_rows, unrolled=False):
                        self._emit_register_block(fn, c_panel, a_rest, b_rest, rows, vectors, end - begin, ())
                continue
            last, depth = begin, fn.const(self.inner)
            for step in (block_rows, 2, 1):
                first, last = last, last + (end - last) / step * step
                with fn.emit_loop(first, last, step) as row:
                    self._emit_register_block(
                        fn, c_panel, a, b_panel, AxisRange(row, 0, step), vectors, depth, streams * (step == block_rows)
                    )
        fn.emit_return()

    def _list_prefetches(
        self, streams: Sequence[PrefetchStream], first: Reg, rows: int, max_count: int
    ) -> list[tuple[Reg, int]]:
        """Returns at most `max_count` addresses, each with its byte advance for each step of the inner loop.

        Together they cover `rows` rows of `streams`, from the row `first` on.
        """
        prefetches: list[tuple[Reg, int]] = []
        for start, width in streams:
            bytes_per_step = -(-rows * width * BYTES[self.llvm_type] // self.inner)
            if len(prefetches) + (lines := -(-bytes_per_step // CACHE_LINE)) <= max_count:
                prefetches += [
                    (start.gep(first * width, self.llvm_type).gep(i * CACHE_LINE, "i8"), bytes_per_step)
                    for i in range(lines)
                ]
        return prefetches

    def _emit_register_block(
        self,
        fn: Function,
        c: Reg,
        a: Reg,
        b: Reg,
        rows: AxisRange,
        vectors: list[AxisRange],
        depth: Reg,
        streams: Sequence[PrefetchStream],
    ) -> None:
        """Emits the `rows` by `vectors` block of `c`, whose accumulators stay in registers for all `depth` terms."""
        llvm_type, first = self.llvm_type, (rows.base or fn.const(0)) + rows.start
        row_stride, depth_stride = (1, self.inner) if self.reduces_rows else (self.inner, 1)
        c, a = c.gep(first * self.columns, llvm_type), a.gep(first * row_stride, llvm_type)
        size, cells = vectors[0].extent, [(i, j) for i in range(rows.extent) for j in range(len(vectors))]
        addresses = {(i, j): c.gep(i * self.columns + vectors[j].start, llvm_type) for i, j in cells}
        sums = {
            cell: fn.add_variable(
                addresses[cell].load(llvm_type, size) if self.reduces_rows else fn.const(0, llvm_type, size)
            )
            for cell in cells
        }
        prefetches = self._list_prefetches(
            streams, first, rows.extent, len(cells) // heuristics.ACCUMULATORS_PER_PREFETCH
        )
        with fn.emit_loop(0, depth) as k:
            a_step, b_step = a.gep(k * depth_stride, llvm_type), b.gep(k * self.columns, llvm_type)
            right = [b_step.gep(vector.start, llvm_type).load(llvm_type, size) for vector in vectors]
            for i in range(rows.extent):
                left = a_step.gep(i * row_stride, llvm_type).load(llvm_type, 1).shuffle([0] * size)
                for j, x in enumerate(right):
                    sums[i, j].set(left.fma(x, sums[i, j].get()))
            for address, bytes_per_step in prefetches:
                address.gep(k * bytes_per_step, "i8").prefetch()
        for cell, total in sums.items():
            addresses[cell].store(total.get())
