"""The stages of compilation. Each registers the ops that it introduces, and admits those of its base stage too."""

from __future__ import annotations

from dataclasses import dataclass, field

from mpcompile.ir.value import OPS, Op


@dataclass(frozen=True, eq=False)
class Stage:
    """A compilation stage, with the ops that it adds to those of its `base`."""

    name: str
    base: Stage | None = None
    ops: dict[str, Op] = field(default_factory=dict, repr=False)
    """The ops that this stage introduces, by name."""

    def register_op(self, op: Op) -> None:
        """Registers `op`. Raises a ValueError if any stage has an op of that name, since values hold only the name."""
        if op.name in OPS:
            raise ValueError(f"the stage `{self.name}` cannot define `{op.name}`: an op of that name is registered")
        OPS[op.name] = self.ops[op.name] = op

    def admits_op(self, op_name: str) -> bool:
        """Returns whether a program at this stage may hold the op `op_name`."""
        return op_name in self.ops or (self.base is not None and self.base.admits_op(op_name))


CORE = Stage("core")
"""The ops that elaboration produces, the analyses check and IR files store. Later stages have unchecked indices."""
OPTIMIZED = Stage("optimized", CORE)
LOWERED = Stage("lowered", OPTIMIZED)
TORCH = Stage("torch", LOWERED)
ONNX = Stage("onnx", LOWERED)
KERNEL = Stage("kernel", LOWERED)
LLVM = Stage("llvm", KERNEL)
TRITON = Stage("triton", KERNEL)
