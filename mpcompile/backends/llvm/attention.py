"""Computes dot-product attention within each graph, and its gradient, in memory that is linear in the node count.

A *panel* is a group of nodes of one graph, one for each vector lane, that iterates over all nodes of that graph. No sum
crosses lanes or panels. The gradient takes two launches: one with queries in the lanes, and one with keys.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mpcompile.backends.llvm import heuristics, jit, threads, vector_math
from mpcompile.backends.llvm.buffer_pool import allocate_tensor
from mpcompile.backends.llvm.gemm.microkernel import Gemm
from mpcompile.backends.llvm.ir_builder import BYTES, CpuFeatures, Module, Reg
from mpcompile.backends.llvm.kernel_context import CACHE_LINE
from mpcompile.backends.llvm.loop_nests import iterate_axis
from mpcompile.backends.llvm.runtime_kernels import LLVM_FLOAT_TYPES

_STATISTIC_COUNT = 3
"""The second launch reads, for each query, its softmax maximum, reciprocal weight sum and weighted mean of g . v."""
HeadArray = tuple[Reg, int]
"""The address of one head's features in the first node's row, and the number of those features."""


class _Panel:
    """Emits the operations that all attention passes share.

    A *block* is a buffer with one vector of lanes in each row.
    """

    def __init__(
        self, llvm_type: str, permutation: Reg, node_count: Reg, first: Reg, workspace: Reg, heads: int
    ) -> None:
        """Creates the panel that starts at position `first` of a graph's nodes, `permutation[:node_count]`."""
        self.fn = permutation.fn
        self.llvm_type = llvm_type
        self.permutation = permutation
        self.node_count = node_count
        self.first = first
        self.lanes = _count_panel_lanes(permutation.fn.module.cpu, BYTES[llvm_type])
        self.heads = heads
        self.next_free_address = workspace

    def allocate_buffer(self, size: Reg | int) -> Reg:
        """Returns the address of `size` floats in the workspace, aligned to a cache line."""
        start = self.next_free_address
        self.next_free_address = start.gep(
            (self.fn.coerce_integer(size) * BYTES[self.llvm_type] + (CACHE_LINE - 1)).binary_op("and", -CACHE_LINE),
            "i8",
        )
        return start

    def get_row_address(self, x: HeadArray, position: Reg) -> Reg:
        """Returns the address in `x` of the node at `position`. A position past the graph's end gives its last node."""
        node = self.permutation.gep(position.call_intrinsic("smin", self.node_count - 1), "i64").load("i64")
        return x[0].gep(node * (self.heads * x[1]), self.llvm_type)

    def load_vector(self, block: Reg, row: Reg) -> Reg:
        return block.gep(row * self.lanes, self.llvm_type).load(self.llvm_type, self.lanes)

    def store_vector(self, block: Reg, row: Reg, x: Reg) -> None:
        block.gep(row * self.lanes, self.llvm_type).store(x)

    def pack_rows(self, x: HeadArray) -> HeadArray:
        """Returns a contiguous copy of the rows of `x` that belong to the graph's nodes."""
        llvm_type, copy = self.llvm_type, self.allocate_buffer(self.node_count * x[1])
        with self.fn.emit_loop(0, self.node_count) as position:
            source, target = self.get_row_address(x, position), copy.gep(position * x[1], llvm_type)
            for axis_range in iterate_axis(
                self.fn, x[1], self.lanes // heuristics.ATTENTION_PANEL_VECTORS, unrolled=False
            ):
                i = (axis_range.base or self.fn.const(0)) + axis_range.start
                target.gep(i, llvm_type).store_vector(
                    source.gep(i, llvm_type).load_vector(llvm_type, axis_range.extent)
                )
        return copy, x[1]

    def _iterate_element_addresses(self, x: HeadArray, block: Reg, lanes: Reg | int) -> Iterator[tuple[Reg, Reg]]:
        """Yields the addresses in `x` and in the transposed `block` of each element of the first `lanes` rows."""
        with self.fn.emit_loop(0, lanes) as lane:
            row, column = self.get_row_address(x, self.first + lane), block.gep(lane, self.llvm_type)
            for axis_range in iterate_axis(self.fn, x[1], 16, unrolled=False):
                for i in range(axis_range.start, axis_range.start + axis_range.extent):
                    feature = (axis_range.base or self.fn.const(0)) + i
                    yield row.gep(feature, self.llvm_type), column.gep(feature * self.lanes, self.llvm_type)

    def compute_dot_products(self, packed: HeadArray, x: HeadArray) -> Reg:
        """Returns a block with the dot products of each row of `packed` and the panel's rows of `x`."""
        transposed, block = self.allocate_buffer(x[1] * self.lanes), self.allocate_buffer(self.node_count * self.lanes)
        for source, target in self._iterate_element_addresses(x, transposed, self.lanes):
            target.store(source.load(self.llvm_type))
        Gemm(self.llvm_type, x[1], self.lanes, False).emit_call(
            self.fn, block, packed[0], transposed, self.fn.const(0), self.node_count, ()
        )
        return block

    def store_block(self, out: HeadArray, block: Reg) -> None:
        """Stores `block`, which has one row for each feature, to the panel's rows of `out`."""
        for target, source in self._iterate_element_addresses(
            out, block, (self.node_count - self.first).call_intrinsic("smin", self.lanes)
        ):
            target.store(source.load(self.llvm_type))

    def store_weighted_sums(self, out: HeadArray, packed: HeadArray, weights: Reg, scale: Reg | None = None) -> None:
        """Stores each lane's sum of the rows of `packed`, weighted by `weights` and times `scale`, to `out`."""
        fn, width = self.fn, packed[1]
        sums = self.allocate_buffer(width * self.lanes)
        sums.zero_bytes(width * self.lanes * BYTES[self.llvm_type])
        Gemm(self.llvm_type, width, self.lanes, True).emit_call(
            fn, sums, packed[0], weights, fn.const(0), self.node_count, ()
        )
        if scale:
            with fn.emit_loop(0, width) as i:
                self.store_vector(sums, i, self.load_vector(sums, i) * scale)
        self.store_block(out, sums)

    def reduce_over_nodes(self, initial_value: float, combine: Callable[[Reg, Reg], Reg]) -> Reg:
        """Emits a loop that sets `state = combine(state, row)` for each node index `row`, and returns the final state.

        `state` is a vector whose lanes start at `initial_value`. `combine` is called once, to emit the loop body.
        """
        state = self.fn.add_variable(self.fn.const(initial_value, self.llvm_type, self.lanes))
        with self.fn.emit_loop(0, self.node_count) as row:
            state.set(combine(state.get(), row))
        return state.get()

    def exponentiate_scores(self, scores: Reg) -> tuple[Reg, Reg]:
        """Overwrites `scores` with `exp(scores - maximum)`, and returns the maximum and the reciprocal sum."""
        maximum = self.reduce_over_nodes(
            -math.inf, lambda maximum, row: ((x := self.load_vector(scores, row)) > maximum).select(x, maximum)
        )
        softmax_max = maximum.compare("eq", -math.inf).select(0, maximum)

        def accumulate_weight(total: Reg, row: Reg) -> Reg:
            self.store_vector(scores, row, weight := self.emit_exp(self.load_vector(scores, row) - softmax_max))
            return total + weight

        total = self.reduce_over_nodes(0, accumulate_weight)
        return softmax_max, 1 / total.compare("eq", 0).select(1, total)

    def emit_exp(self, x: Reg) -> Reg:
        """Returns `exp(x)`, with the instructions of the native vectors in `x` interleaved."""
        size = self.lanes // heuristics.ATTENTION_PANEL_VECTORS
        parts = (vector_math.exp(x.shuffle(range(i, i + size))) for i in range(0, self.lanes, size))
        return self.fn.concat_vectors(self.fn.interleave_instructions(parts))


def _emit_forward(p: _Panel, q: HeadArray, k: HeadArray, v: HeadArray, out: HeadArray) -> None:
    """Emits `softmax(q @ k.T) @ v` for the queries of the panel `p`, and stores it to `out`."""
    weights = p.compute_dot_products(p.pack_rows(k), q)
    p.store_weighted_sums(out, p.pack_rows(v), weights, p.exponentiate_scores(weights)[1])


def _emit_query_gradient(
    p: _Panel, q: HeadArray, k: HeadArray, v: HeadArray, g: HeadArray, statistics: HeadArray, out: HeadArray
) -> None:
    """Stores the gradient of the panel's queries for the cotangent `g` to `out`, and their `statistics`."""
    keys = p.pack_rows(k)
    weights, weight_grads = p.compute_dot_products(keys, q), p.compute_dot_products(p.pack_rows(v), g)
    softmax_max, scale = p.exponentiate_scores(weights)
    mean = (
        p.reduce_over_nodes(
            0, lambda total, row: p.load_vector(weights, row).fma(p.load_vector(weight_grads, row), total)
        )
        * scale
    )
    with p.fn.emit_loop(0, p.node_count) as row:
        p.store_vector(weight_grads, row, p.load_vector(weights, row) * (p.load_vector(weight_grads, row) - mean))
    p.store_weighted_sums(out, keys, weight_grads, scale)
    statistics_block = p.allocate_buffer(_STATISTIC_COUNT * p.lanes)
    for i, x in enumerate((softmax_max, scale, mean)):
        p.store_vector(statistics_block, p.fn.const(i), x)
    p.store_block(statistics, statistics_block)


def _emit_key_value_gradients(
    p: _Panel,
    q: HeadArray,
    k: HeadArray,
    v: HeadArray,
    g: HeadArray,
    statistics: HeadArray,
    k_grad: HeadArray,
    v_grad: HeadArray,
) -> None:
    """Emits the gradients of the panel's keys and values, from the cotangent `g` and the queries' `statistics`."""
    queries, cotangents = p.pack_rows(q), p.pack_rows(g)
    weights, weight_grads = p.compute_dot_products(queries, k), p.compute_dot_products(cotangents, v)
    with p.fn.emit_loop(0, p.node_count) as row:
        statistics_row = p.get_row_address(statistics, row)
        softmax_max, scale, mean = (
            statistics_row.gep(i, p.llvm_type).load(p.llvm_type, 1).shuffle([0] * p.lanes)
            for i in range(_STATISTIC_COUNT)
        )
        p.store_vector(weights, row, weight := p.emit_exp(p.load_vector(weights, row) - softmax_max) * scale)
        p.store_vector(weight_grads, row, weight * (p.load_vector(weight_grads, row) - mean))
    p.store_weighted_sums(k_grad, queries, weight_grads)
    p.store_weighted_sums(v_grad, cotangents, weights)


def _count_panel_lanes(cpu: CpuFeatures, itemsize: int) -> int:
    return heuristics.ATTENTION_PANEL_VECTORS * cpu.vector_bytes // itemsize


def render_module(
    emit_pass: Callable[..., None], heads: int, widths: Sequence[int], cpu: CpuFeatures, llvm_type: str
) -> str:
    """Returns the LLVM module that runs `emit_pass` on every panel, for arrays with `widths` features in each head.

    Nodes are ordered by graph. A task processes one head of the panels that start in one range of those nodes.
    """
    module, lanes = Module(cpu), _count_panel_lanes(cpu, BYTES[llvm_type])
    with threads.add_task_kernel(module) as (task, workspace, arguments):
        fn = task.fn
        types = ["ptr"] * (2 + len(widths)) + ["i64"] * 2
        batch, rowptr, *starts, node_count, graph_count = (arguments.gep(i, "i64").load(x) for i, x in enumerate(types))
        permutation = rowptr.gep(graph_count + 1, "i64")
        first_position = task / heads * lanes
        head = task.binary_op("srem", heads)
        arrays = [(x.gep(head * width, llvm_type), width) for x, width in zip(starts, widths, strict=True)]
        with fn.emit_loop(first_position, (first_position + lanes).call_intrinsic("smin", node_count)) as position:
            graph = batch.gep(permutation.gep(position, "i64").load("i64"), "i64").load("i64")
            start, stop = (rowptr.gep(graph + i, "i64").load("i64") for i in range(2))
            with fn.emit_if((position - start).binary_op("and", lanes - 1).compare("eq", 0)):
                emit_pass(
                    _Panel(llvm_type, permutation.gep(start, "i64"), stop - start, position - start, workspace, heads),
                    *arrays,
                )
    return str(module)


@functools.lru_cache(maxsize=64)
def _load_entry_point(*render_arguments: Any) -> Callable[[bytes], int]:
    return jit.load_module(render_module(*render_arguments))


def _launch_kernel(emit_pass: Callable[..., None], batch: Tensor, csr: Tensor, *arrays: Tensor) -> None:
    """Runs the kernel of `emit_pass` on `arrays`, each `[nodes, heads, width]`, for the graphs in `batch`."""
    (node_count, heads, _), itemsize, cpu = arrays[0].shape, arrays[0].itemsize, jit.get_host_features()
    if not node_count:
        return
    graph_count = len(csr) - node_count - 1
    widths = tuple(x.shape[2] for x in arrays)
    lanes = _count_panel_lanes(cpu, itemsize)
    max_graph_size, features = int(csr[: graph_count + 1].diff().max()), widths[0] + widths[2]
    workspace_elements = max_graph_size * (features + 2 * lanes) + lanes * (2 * features + _STATISTIC_COUNT)
    threads.bind_launch(
        _load_entry_point(emit_pass, heads, widths, cpu, LLVM_FLOAT_TYPES[arrays[0].dtype]),
        threads.choose_thread_count(node_count * heads * (max_graph_size + lanes) * (features + lanes)),
        -(-node_count // lanes) * heads,
        workspace_elements * itemsize + 10 * CACHE_LINE,
        node_count,
        graph_count,
    )(batch, csr, *arrays)


def _allocate_like(x: Tensor, width: int) -> Tensor:
    """Returns an uninitialised tensor with the nodes, heads and dtype of `x`, and `width` features."""
    return allocate_tensor(shape := (*x.shape[:2], width), math.prod(shape), x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, batch: Tensor, csr: Tensor) -> Tensor:
    """Returns `softmax(q @ k.T) @ v` within each graph. All tensors must be contiguous, and `csr` that of `batch`."""
    _launch_kernel(_emit_forward, batch, csr, q, k, v, out := _allocate_like(v, v.shape[2]))
    return out


def attend_gradient(g: Tensor, q: Tensor, k: Tensor, v: Tensor, batch: Tensor, csr: Tensor) -> Tensor:
    """Returns the gradients of `attend` with respect to `q`, `k` and `v` for the cotangent `g`, concatenated."""
    statistics, *gradients = (
        _allocate_like(q, width) for width in (_STATISTIC_COUNT, q.shape[2], k.shape[2], v.shape[2])
    )
    _launch_kernel(_emit_query_gradient, batch, csr, q, k, v, g, statistics, gradients[0])
    _launch_kernel(_emit_key_value_gradients, batch, csr, q, k, v, g, statistics, *gradients[1:])
    return torch.cat(gradients, -1, out=_allocate_like(q, sum(x.shape[2] for x in gradients)))
