"""The loop IR of fused kernels, from which each target generates code.

    for each row of `domain`:
        for each of `loops`, in order:
            for each element of the row's segment: update the accumulators, store outputs, add to global sums
        store outputs, add to global sums

Every value that an output needs is recomputed from the materialised values. In a loop, a gather by the loop's index
reads the current row's value, which may come from an earlier loop.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir.properties import is_gather_by
from mpcompile.ir.traversal import topological_sort

SEGMENT_REDUCTION_OPS = ("reduce", "peak")
GLOBAL_SUM_OPS = ("total", "total_matmul")
TILED_OPS = ("matmul", "total_matmul")


def get_reduction_type(reduction: Value) -> str:
    """Returns "sum", "prod", "max" or "min" for `reduction`. Softmax maximum ops have no `kind`, and give "max"."""
    return str(reduction.attrs.get("kind", "max"))


def is_row_local(x: Value) -> bool:
    """Returns whether each row of `x` is computed from the same row of its `get_row_operands`, and from memory."""
    return x.domain is not None and (x.op in ("gather", "spread") or x.op_category in ("element", "row"))


def get_row_operands(x: Value) -> Sequence[Value]:
    """Returns the operands of `x` that are computed for the same row as `x`."""
    if x.op in ("ids", "count", "slot", *SEGMENT_REDUCTION_OPS):
        return ()
    return {"gather": x.args[1:], "spread": x.args[:1], "index": x.args[:1]}.get(x.op, x.args)


@dataclass(frozen=True)
class Accumulator:
    """The loop-carried state of one reduction, with its initial value, update `step` and final value."""

    result: Value
    """The reduction that it computes."""
    state: Value
    """The placeholder for the running state in `step` and `final_value`."""
    initial_value: float
    step: Value
    final_value: Value


@dataclass
class Loop:
    """A loop over the elements of one segment of `index`."""

    index: Value
    accumulators: list[Accumulator] = field(default_factory=list)
    """The accumulators in update order: a step may read the previous state of those after it."""
    outputs: list[Value] = field(default_factory=list)
    """The per-element values that the loop stores, and the global sums over its elements."""

    @property
    def csr(self) -> Value:
        """The CSR structure of `index`: its row pointers followed by its permutation."""
        return make("grouping", self.index)

    @property
    def permutation(self) -> Value:
        """The index of the elements in the order that the loop visits them."""
        return make("order", self.csr)

    @property
    def element_roots(self) -> list[Value]:
        """The values computed for each element: the accumulators' steps and the outputs."""
        return [*(a.step for a in self.accumulators), *self.outputs]

    def permute_edge_data(self, x: Value) -> Value:
        """Returns `x` permuted to the order in which the loop visits the elements."""
        return b.gather(x, self.permutation)


@dataclass
class Kernel:
    """A fused loop nest over the rows of `domain`."""

    domain: Value
    materialized: Container[Value]
    """The values that are in memory when the kernel starts."""
    permuted_edge_data: Container[Value]
    """The values that a loop reads from a copy in CSR order, which is made once per graph."""
    loops: list[Loop] = field(default_factory=list)
    row_outputs: list[Value] = field(default_factory=list)

    @property
    def results(self) -> list[Value]:
        """All values that the kernel stores: its row outputs and the outputs of its loops."""
        return [*self.row_outputs, *(x for loop in self.loops for x in loop.outputs)]

    @property
    def row_roots(self) -> list[Value]:
        """The values computed once per row, outside the loops."""
        return [*self.row_outputs, *(x for loop in self.loops for x in self.get_row_values(loop))]

    def get_row_values(self, loop: Loop) -> list[Value]:
        """Returns the values of the current row that `loop` reads through a gather by its index."""
        return [x.args[0] for x in self.compute_backward_slice(loop.element_roots) if is_gather_by(x, loop.index)]

    def reads_permuted(self, x: Value, loop: Loop) -> bool:
        """Returns whether `loop` loads `x` from `loop.column(x)`, by its position in the loop."""
        return x in self.permuted_edge_data and loop.index in self.permuted_edge_data

    def compute_backward_slice(self, roots: Iterable[Value]) -> list[Value]:
        """Returns the non-materialised values that one row or element of `roots` needs, in topological order."""
        return [x for x in topological_sort(roots, self.materialized, get_row_operands) if x not in self.materialized]
