"""Emits tiled matmuls on tensor cores, with the row-wise computation that follows them as an epilogue."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from mpcompile.backends.triton import heuristics
from mpcompile.backends.triton.blocks import Block, get_padded_numel, pad_shape
from mpcompile.backends.triton.expression_codegen import TritonExpressionEmitter, get_block_type
from mpcompile.backends.triton.function import Function
from mpcompile.backends.triton.global_reductions import PartialSums
from mpcompile.backends.triton.precision import MIN_TILE_SIZE, Precision, get_step_depth, round_half
from mpcompile.backends.triton.source_builder import Source, TiledAxis
from mpcompile.backends.triton.task import Host, Task, divide_up
from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir.stages import TRITON
from mpcompile.ir.value import Op, Type
from mpcompile.scheduling.loop_ir import GLOBAL_SUM_OPS, Kernel


def _infer_gemm(x: Value, weights: Value, *counts: Value, precision: str) -> Type:
    return x.type.replace(shape=(x.shape[0], weights.shape[-1]))


# gemm(x: [R, K], weights: [K, M]; precision): `matmul` as a separate kernel, whose operand is materialised.
# gemm(x, weights: [types, K, M], counts; precision): the rows are sorted by edge type, with `counts` rows of each.
TRITON.register_op(Op("gemm", _infer_gemm, None, category="structure"))


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


def _get_depth(product: Value) -> int:
    """Returns the inner size of one step of `product`. It determines the rounding, so it is equal for all tilings."""
    depth = get_step_depth(product.attrs["precision"])
    return max(MIN_TILE_SIZE, min(depth, pad_shape(product.args[0].shape)[1]))


def pack_weights(product: Value) -> Value:
    """Returns the weights of `product` in the layout of `device.multiply_rows`."""
    weights, precision = product.args[1], product.attrs["precision"]
    axes = tuple(range(len(weights.shape)))
    packed = b.transpose(weights, (*axes[:-2], axes[-1], axes[-2]))
    if padding := -packed.shape[-1] % _get_depth(product):
        packed = b.concat([packed, b.broadcast(b.const(0.0), (*packed.shape[:-1], padding))])
    if precision == "tf32x3":
        return b.concat([make("tf32_high", packed), make("tf32_low", packed)], -2)
    return round_half(packed) if precision == "bf16" else packed


class _GemmWriter:
    """Writes the kernel and the launches for a sum of `gemm`s and its epilogue."""

    def __init__(self, products: Sequence[Value], epilogue: Kernel, create_source: Callable[[], Source]) -> None:
        self.products, self.epilogue, self.create_source = products, epilogue, create_source
        self.product = products[-1]
        self.rows_per_item, self.width = self.product.shape
        """The number of matrix rows for each row of the domain, and the number of columns."""
        self.counts = self.product.args[2:]
        self.partial_sums = PartialSums([x for x in epilogue.row_outputs if x.op in GLOBAL_SUM_OPS])
        self.write_source = functools.cache(self._write_source)

    def _write_source(self, tile_columns: int) -> Source:
        """Returns the source of the kernel in which each program computes `R` rows and `tile_columns` columns."""
        source = self.create_source()
        code, row_count = source.top, source.get_argument(self.product.row_domain)
        source.tiled_axis = axis = TiledAxis(self.width)
        axis.tile_size = tile_columns
        if tile_columns == get_padded_numel((self.width,)):
            source.tiled_axis = None
        column_tiles = -(-self.width // tile_columns)
        code.add_lines(f"row_tile = tl.program_id(0) // {column_tiles}")
        code.add_lines(f"column = tl.program_id(0) % {column_tiles} * {tile_columns}")
        if self.counts:
            type_count = self.product.args[1].shape[0]
            code.add_lines(
                "edge_type, first, stop = "
                f"device.locate_tile(row_tile, {source.get_argument(self.counts[0])}, {type_count}, R)"
            )
        else:
            code.add_lines(f"first, stop = row_tile.to(tl.int64) * R, {row_count} * {self.rows_per_item}")
        code.add_lines("row = first + tl.arange(0, R)", "live = row < stop")
        code.add_lines(f"total = tl.full([R, {tile_columns}], 0, {source.types['float']})")
        for product in self.products:
            inner, weights = product.args[0].shape[1], pack_weights(product)
            rows = f"{source.get_argument(product.args[0])} + row * {inner}"
            matrix = source.get_argument(weights) + f" + edge_type * {weights.row_numel // weights.shape[0]}" * bool(
                self.counts
            )
            sizes = f"{inner}, {weights.shape[-1]}, {self.width}, {_get_depth(product)}, {product.attrs['precision']!r}"
            code.add_lines(f"total = device.multiply_rows(total, {rows}, live, {matrix}, column, {sizes})")
        self._write_epilogue(source)
        return source

    def _write_epilogue(self, source: Source) -> None:
        code, flat = source.top, Block("", "float", (source.tiled_axis or self.width,))
        is_half = self.product.attrs["precision"] == "bf16"
        total = flat.emit_like(code, "total" + ".to(tl.bfloat16).to(tl.float32)" * is_half)
        emitter = TritonExpressionEmitter(code, self.epilogue, "row", "live")
        if self.rows_per_item > 1:
            stored = emitter.view_array(self.product, "row")
            pointers = f"({source.get_argument(self.product)} + row * {self.width})"
            replace(stored, pointers=pointers, shape=flat.shape, strides=(1,)).store(total)
            return
        emitter.views[self.product] = total.reshape(code, source.get_shape(self.product))
        for x in self.epilogue.row_outputs:
            if x.op == "total":
                partial = get_block_type(code, x).emit_like(
                    code, f"tl.expand_dims(tl.sum({emitter.mask_term(x).name}, 0), 0)"
                )
                self.partial_sums.store_partial(code, x, partial, "row_tile.to(tl.int64)")
            else:
                emitter.view_array(x, "row").store(emitter.get_block(x))

    def list_tilings(self, is_separable: bool, is_small: bool) -> list[Tiling]:
        """Returns the candidate tilings, with those whose epilogue fits in registers first.

        `is_small` selects small tiles, so that a small input still has many programs.
        """
        precision: Precision = self.product.attrs["precision"]
        widest = max(get_padded_numel((self.width,)), MIN_TILE_SIZE)
        if is_small or precision == "ieee":
            tilings = [(64, 64, 4, 3), (64, 64, 8, 2)]
        elif precision == "bf16":
            tilings = [(64, 128, 4, 3), (128, 128, 8, 3), (128, 256, 8, 3), (64, 64, 4, 3), (64, 128, 8, 2)]
        else:
            tilings = [(64, 128, 4, 2), (128, 64, 4, 3), (128, 128, 8, 3), (64, 64, 4, 3), (64, 128, 8, 2)]
        fitted = [Tiling(rows, min(n, widest) if is_separable else widest, *rest) for rows, n, *rest in tilings]
        fitted = [x._replace(stages=2) if is_small and x.columns > 64 else x for x in fitted]

        def count_registers(x: Tiling) -> int:
            return self.write_source(x.columns).estimate_register_pressure() * x.rows // (32 * x.warps)

        fitted = list(dict.fromkeys(fitted))
        return sorted(fitted, key=lambda x: max(count_registers(x), heuristics.MAX_EPILOGUE_WORDS))

    def emit_launches(self, host: Host, tiling: Tiling) -> None:
        """Adds the matmul's launch with `tiling` to `host`, followed by the reduction of any partial sums."""
        source = self.write_source(tiling.columns)
        parameters = {"partials": f"*fp{source.bits}"}
        function: Function = source.build_function(parameters, tiling.warps, tiling.stages, R=tiling.rows)
        row_tiles = divide_up(f"{host.get_name(self.product.row_domain)} * {self.rows_per_item}", tiling.rows)
        row_tiles = host.define_size(f"{row_tiles} + {self.product.args[1].shape[0]}" if self.counts else row_tiles)
        partials = self.partial_sums.allocate_partials(host, row_tiles, source.bits)
        programs = f"{row_tiles} * {-(-self.width // tiling.columns)}"
        host.add_launch(function, programs, [*map(host.get_name, source.arguments), partials])
        self.partial_sums.emit_reduction(host, partials, row_tiles, source.bits)


def build_gemm_task(
    products: Sequence[Value], epilogue: Kernel, is_separable: bool, create_source: Callable[[], Source]
) -> Task:
    """Returns the task that stores the outputs of `epilogue`, in which the last of `products` represents their sum.

    With `is_separable`, the epilogue can run on each tile of columns independently.
    """
    writer = _GemmWriter(products, epilogue, create_source)
    list_tilings = functools.cache(functools.partial(writer.list_tilings, is_separable))
    arguments = writer.write_source(list_tilings(True)[0].columns).arguments
    inputs = [x for x in arguments if x not in epilogue.row_outputs]
    return Task("product", inputs, epilogue.row_outputs, writer.emit_launches, list_tilings, [epilogue.domain])
