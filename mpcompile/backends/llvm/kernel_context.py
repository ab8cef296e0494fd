"""Manages the arguments and the scratch memory of a generated function that runs one block of a kernel's rows."""

from dataclasses import dataclass, field, replace

from mpcompile.backends.llvm import heuristics
from mpcompile.backends.llvm.ir_builder import BYTES, Function, Reg
from mpcompile.backends.llvm.loop_nests import LlvmTypes
from mpcompile.backends.llvm.views import View
from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.scheduling.dependency_levels import is_literal
from mpcompile.transforms.algebra import strip_reshape

CACHE_LINE = 64


def round_up(size: int, unit: int = CACHE_LINE) -> int:
    return -(-size // unit) * unit


def is_derived_weight(x: Value) -> bool:
    """Returns whether `x` has no domain and is so cheap that each kernel that reads it computes it in a prologue."""
    is_simple = x.op_category in ("element", "row") and x.op not in ("contract", "random")
    return is_simple and x.domain is None and max(y.row_numel for y in (x, *x.args)) <= heuristics.MAX_FUSED_WEIGHTS


@dataclass
class Workspace:
    """The layout of the scratch memory that each thread has for one launch."""

    size: int = 0
    flag_offsets: list[int] = field(default_factory=list)
    """The offsets of the one-byte flags, which are 0 at the start of a launch and persist across blocks."""

    def reserve_bytes(self, size: int) -> int:
        """Reserves `size` bytes, rounded up to a cache line, and returns their offset."""
        start, self.size = self.size, self.size + round_up(size)
        return start


@dataclass
class KernelContext:
    """The state of one generated function: its parameters, element types and workspace."""

    fn: Function
    types: LlvmTypes
    workspace_address: Reg
    """The start address of the thread's workspace."""
    workspace: Workspace
    arguments: dict[Value, Reg] = field(default_factory=dict)
    """A pointer for each array that is read or written, and the number of rows for each domain."""

    def get_argument(self, x: Value) -> Reg:
        """Returns the parameter that passes `x`, and adds it to the function at its first use."""
        if x not in self.arguments:
            self.arguments[x] = self.fn.add_parameter("i64" if x.dtype == "domain" else "ptr")
        return self.arguments[x]

    def get_row_view(self, x: Value, row: Reg | None, base: Reg | None = None) -> View:
        """Returns the view of the row `row` of `x`, in the array at `base` or by default in the argument for `x`."""
        if is_literal(x):
            return View.make_dense(b.get_const_array(x).item(), self.types.get_type(x), x.shape)
        view = View.make_dense(
            base or self.get_argument(x if x.domain else strip_reshape(x)), self.types.get_type(x), x.shape
        )
        start = view.get_address().gep(row * x.row_numel if row and x.domain else 0, view.storage_type)
        return replace(view, source=start, in_array=True)

    def allocate_buffer(self, llvm_type: str, size: int) -> Reg:
        """Returns the address of `size` elements of `llvm_type` in the workspace."""
        return self.workspace_address.gep(self.workspace.reserve_bytes(size * BYTES.get(llvm_type, 1)), "i8")

    def allocate_flag(self) -> Reg:
        """Returns the address of a byte in the workspace that is 0 when the thread starts a launch."""
        self.workspace.flag_offsets.append(self.workspace.reserve_bytes(1))
        return self.workspace_address.gep(self.workspace.flag_offsets[-1], "i8")

    def allocate_workspace_row(self, x: Value) -> View:
        """Returns a buffer for one row of `x` in the workspace."""
        return View.make_dense(
            self.allocate_buffer(self.types.get_type(x), x.row_numel), self.types.get_type(x), x.shape
        )

    def allocate_scratch_row(self, x: Value) -> View:
        """Returns a buffer for one row of `x`: in registers if it is small, or else in the workspace."""
        llvm_type, lanes = self.types.get_type(x), self.fn.module.cpu.vector_bytes // BYTES[self.types.float_type]
        if x.row_numel * BYTES.get(llvm_type, 1) > heuristics.MAX_STACK_BUFFER_BYTES:
            return self.allocate_workspace_row(x)
        view = View.make_dense(self.fn.allocate_stack(llvm_type, x.row_numel), llvm_type, x.shape)
        return replace(view, register_lanes=tuple(min(lanes, x.row_numel - i) for i in range(0, x.row_numel, lanes)))
