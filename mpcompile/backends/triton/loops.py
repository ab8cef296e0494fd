"""Emits the loop over each lane's row, and merges the accumulators of lanes or programs that share a row."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from mpcompile.backends.triton.arithmetic import EXPRESSIONS
from mpcompile.backends.triton.blocks import Block, MemoryView, emit_scalar, expand_lane_vector
from mpcompile.backends.triton.expression_codegen import TritonExpressionEmitter, get_block_type, view_rows
from mpcompile.backends.triton.source_builder import Section
from mpcompile.ir import Value
from mpcompile.ir.ops.reducers import COMBINER_OPS
from mpcompile.scheduling.accumulators import build_partial_merges
from mpcompile.scheduling.loop_ir import TILED_OPS, Kernel, Loop

States = Mapping[Value, Block]
EmitOutput = Callable[[TritonExpressionEmitter, Value], None]

ROW_ASSIGNMENT_SOURCE = """
splitting = tile < chunk_tiles
phase = tl.where(splitting, launch, {last})
rank = tl.where(splitting, tl.load(chunk_ranks + tile, splitting, 0).to(tl.int32), tile - chunk_tiles + first_rank)
shared, split = rank < vector_row_count, rank < split_row_count
first = tl.load(chunk_offsets + rank, split, 0).to(tl.int32)
chunks = tl.load(chunk_offsets + rank + 1, split, 1).to(tl.int32) - first
slot = tl.where(shared, rank, vector_row_count + (rank - vector_row_count).to(tl.int64) * R) + tl.where(shared, 0, lane)
live = slot < {size}
row = tl.load(sorted_rows + slot, slot < sorted_row_count, slot)
skip = tl.where(shared, tl.where(splitting, tile - first, 0) * R + lane, 0)
stride = tl.where(shared, chunks * R, 1)
"""
"""The code that maps `tile` to each lane's row, and to the lane's first element and stride within that row.

The first `chunk_tiles` tiles run the loop with the index `launch` on chunks of split rows. The other tiles finish rows,
from `first_rank` on. `shared` marks CSR-vector and split rows. Tile and step counters have 32 bits, since each thread
holds its own copy.
"""


class PartialAccumulators:
    """The offset of each accumulator in a chunk's row of the arrays `float_states` and `int_states`."""

    def __init__(self, kernel: Kernel) -> None:
        self.widths = {"float": 0, "int": 0}
        self.offsets: dict[Value, int] = {}
        for x in (a.result for loop in kernel.loops for a in loop.accumulators):
            self.offsets[x] = self.widths[x.dtype]
            self.widths[x.dtype] += x.row_numel

    def view_accumulator(self, code: Section, x: Value, chunks: str, mask: str) -> MemoryView:
        """Returns the view of the partial accumulator of the reduction `x` for `chunks`, masked by `mask`."""
        rows = view_rows(code, x, f"{x.dtype}_states", f"{chunks}.to(tl.int64)", mask, self.widths[x.dtype])
        return replace(rows, start=self.offsets[x])


class LoopWriter:
    """Writes one segment loop of a kernel."""

    def __init__(
        self,
        row_emitter: TritonExpressionEmitter,
        loop: Loop,
        loop_index: int,
        partials: PartialAccumulators,
        unroll: int,
    ) -> None:
        """Initialises the accumulators.

        A lane loads `unroll` elements before it uses any, which hides memory latency.
        """
        self.unroll = unroll
        self.row_emitter = row_emitter
        self.code = row_emitter.code
        self.loop = loop
        self.loop_index = loop_index
        self.partials = partials
        self.states = {
            a.state: get_block_type(self.code, a.state).emit_full(self.code, a.initial_value) for a in loop.accumulators
        }

    def write_loop(self, emit_output: EmitOutput) -> None:
        """Emits the loop, which calls `emit_output` for each of its outputs, and binds its results in the row emitter.

        Lanes whose results depend on a later launch become inactive.
        """
        self._write_element_loop(emit_output)
        self._merge_chunks()
        self._merge_lanes()
        store_branch = self.code.make_child(f"if phase == {self.loop_index}:")
        for a in self.loop.accumulators:
            self.partials.view_accumulator(store_branch, a.result, "(tile + lane)", "(lane == 0)").store(
                self.states[a.state]
            )
        self.code.add_lines(store_branch)
        self.row_emitter.mask = self.code.emit_assignment(f"{self.row_emitter.mask} & (phase > {self.loop_index})")
        final_emitter = self._make_emitter(self.code, self.states)
        self.row_emitter.views.update(
            {a.result: final_emitter.get_block(a.final_value) for a in self.loop.accumulators}
        )

    def _make_emitter(self, code: Section, states: States) -> TritonExpressionEmitter:
        """Returns an emitter for the current rows in `code`, in which the accumulators have the values `states`."""
        return TritonExpressionEmitter(
            code, self.row_emitter.kernel, self.row_emitter.position, self.row_emitter.mask, views=dict(states)
        )

    def _write_element(
        self, body: Section, offset: str, start: str, remaining: str, emit_output: EmitOutput
    ) -> TritonExpressionEmitter:
        """Emits the outputs and accumulator updates for the element `start + offset`, and returns its emitter.

        Lanes in which `offset` is not below `remaining` are masked.
        """
        position = body.emit_assignment(f"{start} + ({offset})", 2)
        mask = body.emit_assignment(f"{offset} < {remaining}")
        emitter = TritonExpressionEmitter(
            body, self.row_emitter.kernel, position, mask, self.loop, self.row_emitter, dict(self.states)
        )
        for x in self.loop.outputs:
            emit_output(emitter, x)
        for a in self.loop.accumulators:
            state, active = self.states[a.state].name, expand_lane_vector(emitter.mask, len(a.state.shape))
            body.add_lines(f"{state} = tl.where({active}, {emitter.get_block(a.step).name}, {state})")
        return emitter

    def _write_element_loop(self, emit_output: EmitOutput) -> None:
        """Emits the unrolled loop over each lane's elements."""
        code, kernel = self.code, self.row_emitter.kernel
        is_active = code.emit_assignment(
            f"{self.row_emitter.mask} & (phase == tl.where(split, {self.loop_index}, {len(kernel.loops)}))"
        )
        rowptr = f"{code.source.get_argument(self.loop.csr)} + row"
        start = code.emit_assignment(f"tl.load({rowptr}, {is_active}, 0) + skip", 2)
        remaining = code.emit_assignment(f"(tl.load({rowptr} + 1, {is_active}, 0) - {start}).to(tl.int32)", 2)
        body = code.make_child(f"for step in range(0, tl.max({remaining}, 0), stride * {self.unroll}):")
        for x in kernel.get_row_values(self.loop):
            self.row_emitter.get_view(x)
        emitters = [
            self._write_element(body, f"step + stride * {i}", start, remaining, emit_output) for i in range(self.unroll)
        ]
        # Indices are loaded one step ahead, so that a step stalls on memory only once, for the gathered rows.
        for i, emitter in enumerate(emitters):
            for array, index in emitter.prefetched_indices.items():
                code.add_lines(f"{index} = tl.load({array} + {start} + stride * {i}, stride * {i} < {remaining}, 0)")
                next_offset = f"(step + stride * {i + self.unroll})"
                next_index = body.emit_assignment(
                    f"tl.load({array} + {start} + {next_offset}, {next_offset} < {remaining}, 0)"
                )
                body.add_lines(f"{index} = {next_index}")
        if not any(x.op in TILED_OPS for x in kernel.compute_backward_slice(self.loop.element_roots)):
            body.hoist_loads()
        code.add_lines(body)

    def _merge_states(self, code: Section, parts: Sequence[States], combine: Callable[[str, list[Block]], str]) -> None:
        """Sets each accumulator to `combine(reduction_type, contributions)` of the states in `parts`."""
        emitters, merged = [self._make_emitter(code, part) for part in parts], {}
        for merge in build_partial_merges(self.loop.accumulators, self.row_emitter.kernel.materialized):
            contributions = [emitter.get_block(merge.contribution) for emitter in emitters]
            merged[merge.state] = get_block_type(code, merge.state).emit_like(
                code, combine(merge.reduction_type, contributions)
            )
            for emitter in emitters:
                emitter.views[merge.merged] = merged[merge.state]
        code.add_lines(*(f"{self.states[state].name} = {x.name}" for state, x in merged.items()))
        self.code.add_lines(code)

    def _merge_chunks(self) -> None:
        """Emits the loop that merges the stored partial accumulators of a split row's chunks."""
        stop = self.code.emit_assignment(f"tl.where(split & (phase > {self.loop_index}), first + chunks, first)")
        # The minimum equals R. A constant step would unroll the loop, and raise the whole kernel's register count.
        body = self.code.make_child(f"for at in range(first, {stop}, tl.minimum(stride, R) * {self.unroll}):")
        chunks = [
            self._load_chunk_states(body, body.emit_assignment(f"at + lane + R * {i}"), stop)
            for i in range(self.unroll)
        ]

        def combine_contributions(reduction_type: str, contributions: list[Block]) -> str:
            return functools.reduce(
                lambda x, y: f"({EXPRESSIONS[COMBINER_OPS[reduction_type]].format(x, y)})",
                [x.name for x in contributions],
            )

        self._merge_states(body, [self.states, *chunks], combine_contributions)

    def _load_chunk_states(self, code: Section, chunk: str, stop: str) -> States:
        """Returns the partial accumulators of each lane's `chunk`, or their initial values from `stop` on."""
        is_valid = code.emit_assignment(f"{chunk} < {stop}")
        return {
            a.state: self.partials.view_accumulator(code, a.result, chunk, is_valid).load(
                other=emit_scalar(code.source, a.initial_value, a.state.dtype)
            )
            for a in self.loop.accumulators
        }

    def _merge_lanes(self) -> None:
        """Emits the reduction of the accumulators across lanes, for a row that the lanes share."""

        def reduce_lanes(reduction_type: str, contributions: list[Block]) -> str:
            [x] = contributions
            return f"tl.broadcast_to(tl.expand_dims(device.reduce_{reduction_type}({x.name}, 0), 0), {x.dims})"

        self._merge_states(self.code.make_child("if shared:"), [self.states], reduce_lanes)
