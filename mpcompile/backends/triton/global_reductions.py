"""Computes global sums. Each program stores one row of partial sums, and a further launch adds the rows in order."""

from collections.abc import Sequence

from mpcompile.backends.triton import heuristics
from mpcompile.backends.triton.blocks import Block
from mpcompile.backends.triton.expression_codegen import view_rows
from mpcompile.backends.triton.source_builder import Section, Source
from mpcompile.backends.triton.task import Expression, Host
from mpcompile.ir import Value

_WARPS, _ELEMENTS_PER_STEP = 8, 4096
"""The warps of a reduction program, and the number of partial sums that it reads in one step."""


class PartialSums:
    """The layout of the partial sums of the global sums `values`, and the launch that reduces them."""

    def __init__(self, values: Sequence[Value]) -> None:
        self.offsets: dict[Value, int] = {}
        """The offset of each global sum within a row of partial sums."""
        self.width = 0
        for x in values:
            self.offsets[x] = self.width
            self.width += -(-x.row_numel // 16) * 16

    def get_max_programs(self, warps: int) -> int:
        """Returns the largest grid for a kernel with these partial sums and `warps` warps in each program."""
        return max(
            min(heuristics.MAX_TOTAL_WARPS // warps, heuristics.MAX_PARTIAL_SUMS // max(self.width, 1)),
            heuristics.MIN_TOTAL_PROGRAMS,
        )

    def store_partial(self, code: Section, x: Value, partial: Block, row: str) -> None:
        """Stores `partial`, one program's partial result of `x`, in the row `row` of the parameter `partials`."""
        view_rows(code, x, f"partials + {self.offsets[x]}", f"({row} + tl.arange(0, 1))", None, self.width).store(
            partial
        )

    def allocate_partials(self, host: Host, row_count: str, bits: int) -> Expression:
        """Returns the address of scratch memory for `row_count` rows of partial sums, or 0 if there are no sums."""
        return host.allocate_scratch(f"({row_count}) * {self.width * bits // 8}") if self.width else 0

    def emit_reduction(self, host: Host, partials: Expression, row_count: str, bits: int) -> None:
        """Adds the launch that sums `row_count` rows of `partials`."""
        if not self.width:
            return
        source, programs = Source(bits), 0
        source.top.add_lines("program = tl.program_id(0)")
        columns = 8 if self.width <= 2048 else 64
        for x, start in self.offsets.items():
            first, programs = programs, programs - (-x.row_numel // columns)
            branch = source.top.make_child(f"if (program >= {first}) & (program < {programs}):")
            sizes = f"{x.row_numel}, {self.width}, {_ELEMENTS_PER_STEP // columns}, {columns}"
            branch.add_lines(
                f"device.reduce_partial_sums({source.get_argument(x)}, partials + {start}, "
                f"sums, program - {first}, {sizes})"
            )
            source.top.add_lines(branch)
        function = source.build_function({"partials": f"*fp{bits}", "sums": "i64"}, _WARPS)
        host.add_launch(function, programs, [*map(host.get_name, self.offsets), partials, row_count])
