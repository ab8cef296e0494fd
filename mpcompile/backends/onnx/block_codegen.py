"""Emits the nodes that compute one block of a blocked step.

In a reduction step, values have two row axes before their features: B for the segments and K for the rows of each. A
per-segment value has length 1 along K, so it broadcasts to the segment's rows.
"""

import string
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from mpcompile.backends.onnx import heuristics
from mpcompile.backends.onnx.block_scheduler import BlockedStep
from mpcompile.backends.onnx.graph_builder import OnnxGraphBuilder
from mpcompile.backends.onnx.matmul import emit_einsum
from mpcompile.backends.onnx.nan import emit_nan_checked_extremum
from mpcompile.backends.onnx.pointwise import emit_axis_reduction
from mpcompile.backends.onnx.reductions import REDUCTIONS, finalize_reduction, gather_scalars, sum_rows
from mpcompile.ir import Value
from mpcompile.ir.composites import IS_NONEMPTY
from mpcompile.ir.properties import is_gather_by
from mpcompile.ir.traversal import PredicateSet, topological_sort
from mpcompile.scheduling.loop_ir import get_reduction_type


def is_outer_product_sum(y: Value, step: BlockedStep) -> bool:
    """Returns whether `y` sums a product in `step` that is much wider than both factors, and so should be a matmul."""
    x = y.args[0]
    if get_reduction_type(y) != "sum" or x.op != "mul" or x.dtype != "float" or x not in step.body:
        return False
    return all(f.domain and 0 < f.row_numel * heuristics.MIN_OUTER_PRODUCT_RATIO <= x.row_numel for f in x.args)


class BlockEmitter:
    """Emits the values of `step` for one block. `load` returns the block's slice of a value in `materialized`."""

    def __init__(
        self, g: OnnxGraphBuilder, step: BlockedStep, materialized: Mapping[Value, str], load: Callable[[Value], str]
    ) -> None:
        self.g, self.step, self.materialized, self.load = g, step, materialized, load
        self.tensors: dict[Value, str] = {}
        self.has_no_empty_segments = False
        """Whether every segment of the block is known to have a row."""

    def emit_values(self, roots: Sequence[Value]) -> list[str]:
        """Adds the nodes that compute `roots` for this block, and returns their tensors."""
        for x in topological_sort(roots, PredicateSet(lambda x: x in self.tensors or x not in self.step.body)):
            if x in self.step.body and x not in self.tensors:
                self.g.set_name_scope(x)
                self.tensors[x] = self._emit_value(x)
        return list(map(self.get_block_tensor, roots))

    def get_block_tensor(self, x: Value) -> str:
        """Returns this block's tensor of `x`, which is either already emitted or materialised."""
        if x in self.tensors:
            return self.tensors[x]
        if self.step.index and x.domain is self.step.index.target:
            self.g.varying_axes[x] = "B"
        return self.load(x) if x.domain else self.materialized[x]

    def _expand_to_axes(self, x: Value, axes: str) -> str:
        """Returns this block's tensor of `x`, at full length along the row axes `axes`."""
        g, tensor = self.g, self.get_block_tensor(x)
        if g.get_varying_axes(x) == axes:
            return tensor
        return g.Expand(tensor, g.concat_shape([*(g.axis_sizes[axis] for axis in g.row_axes), [1] * len(x.shape)]))

    def _emit_value(self, y: Value) -> str:
        g, index = self.g, self.step.index
        if y.op in REDUCTIONS:
            return finalize_reduction(g, y, self.emit_reduction(y))
        if is_gather_by(y, index):
            g.varying_axes[y] = "B"
            return self.get_block_tensor(y.args[0])
        if y.op == "gather":
            table, rows = self.materialized[y.args[0]], self._expand_to_axes(y.args[1], g.row_axes)
            if y.row_numel != 1:
                return g.Gather(table, rows)
            scalars = gather_scalars(g, g.Reshape(table, [-1]), rows)
            return g.Reshape(scalars, [0] * len(g.row_axes) + list(y.shape)) if y.shape else scalars
        args = list(map(self.get_block_tensor, y.args))
        if {g.get_varying_axes(x) for x in y.args if x.domain} == {"B"}:
            g.varying_axes[y] = "B"
        if y.op in ("select", "where") and self._is_true_nonempty_test(y.args[0]) and y.args[1].type == y.type:
            return self._expand_to_axes(y.args[1], g.get_varying_axes(y))
        if y.op == "concat":
            args = [self._expand_to_axes(x, g.get_varying_axes(y)) for x in y.args]
        return g.emitters[y.op](g, y, *args)

    def _is_true_nonempty_test(self, condition: Value) -> bool:
        """Returns whether `condition` tests that a segment is not empty, which is known for this block."""
        return bool(
            self.has_no_empty_segments and self.step.index and IS_NONEMPTY.match(condition, index=self.step.index)
        )

    def emit_reduction(self, y: Value) -> str:
        """Returns the reduction `y` over this block's rows of each segment, before `finalize_reduction`."""
        g, reduction_type = self.g, get_reduction_type(y)
        g.varying_axes[y] = "B"
        if is_outer_product_sum(y, self.step):
            factors = y.args[0].args
            parts = self.emit_values(factors)
            if all(g.get_varying_axes(x) == g.row_axes for x in factors):
                return emit_einsum(g, [*factors, y], [string.ascii_lowercase[: len(y.shape)]] * 3, *parts)
        self.emit_values(y.args[:1])
        operand, x, axis = y.args[0], self._expand_to_axes(y.args[0], g.row_axes), [g.row_axes.index("K")]
        is_matmul_sum = reduction_type == "sum" and g.row_axes == "KB" and y.row_numel
        if (
            y.dtype != "float"
            or reduction_type == "prod"
            or (y.row_numel <= heuristics.MAX_PLAIN_REDUCE_WIDTH and not is_matmul_sum)
        ):
            return (
                emit_axis_reduction(g, x, y.dtype, reduction_type, axis) if y.op == "reduce" else g.ReduceMax(x, axis)
            )
        reduce_wide = partial(self._emit_wide_reduction, y.shape)
        if reduction_type == "sum" or y.op != "reduce":
            return reduce_wide(g, x, reduction_type)
        is_indirect_load = (
            operand.op == "gather" and operand in self.step.body and operand.args[1] is not self.step.index
        )
        if g.row_axes == "KB":
            # Emitted outside the `If`, so that a minimum and a maximum share it.
            self._transpose_to_segment_major(g, x)
        return emit_nan_checked_extremum(
            g, x, reduction_type, reduce_wide, self.materialized[operand.args[0]] if is_indirect_load else x
        )

    def _transpose_to_segment_major(self, g: OnnxGraphBuilder, x: str) -> str:
        """Returns `x` with its row axes changed from KB to BK and its features flattened, by a `Gather`.

        onnxruntime would fold a `Transpose` into the following reduction, which restores the slow layout.
        """
        segment_count, size = self.g.axis_sizes["B"], self.g.axis_sizes["K"]
        rows = g.Add(g.Unsqueeze(g.arange(segment_count), [1]), g.Mul(g.arange(size), segment_count))
        return g.Gather(g.Flatten(x, axis=2), rows)

    def _emit_wide_reduction(self, shape: Sequence[int], g: OnnxGraphBuilder, x: str, reduction_type: str) -> str:
        """Returns the reduction along K of `x`, whose rows have `shape`. `g` builds the block or a branch in it."""
        size, extremum = self.g.axis_sizes["K"], g.ReduceMax if reduction_type == "max" else g.ReduceMin
        if self.g.row_axes == "KB":
            rows = (
                sum_rows(g, x, size)
                if reduction_type == "sum"
                else extremum(self._transpose_to_segment_major(g, x), [1])
            )
            return g.Reshape(rows, [1, -1, *shape])
        if reduction_type != "sum":
            return extremum(x, [1])
        ones = g.Expand([[1.0]], size)
        if len(shape) == 1:
            return g.MatMul(ones, x)
        return g.Reshape(g.MatMul(ones, g.Reshape(x, [0, 0, -1])), [0, 1, *shape])
