"""Builds LLVM assembly text. Mutable variables are stack slots, which LLVM promotes to registers."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import TypeVar

import numpy as np

T = TypeVar("T")
BYTES = {"float": 4, "double": 8, "i64": 8, "i32": 4, "i8": 1}
FLOATS = ("float", "double")
_SUFFIXES = {"float": "f32", "double": "f64"}
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "sdiv": "fdiv"}
_FLOAT_PREDICATES = {"slt": "olt", "sle": "ole", "sgt": "ogt", "sge": "oge", "eq": "oeq"}


@dataclass(frozen=True)
class CpuFeatures:
    """The properties of the CPU that the generated code is tuned for."""

    vector_bytes: int
    register_count: int
    avx512: bool = False
    """Whether masked loads and stores have no extra cost, and one instruction scales by a power of two."""


@dataclass(frozen=True, eq=False)
class Reg:
    """An SSA value: a scalar if `lanes` is 0, else a vector. Its methods emit instructions into `fn`."""

    fn: Function
    name: str
    llvm_type: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return format_type(self.llvm_type, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def coerce(self, x: Reg | float) -> Reg:
        """Returns `x` if it is a register, or else the constant `x` with this register's type."""
        return x if isinstance(x, Reg) else self.fn.const(x, self.llvm_type, self.lanes)

    def binary_op(self, op: str, other: Reg | float) -> Reg:
        """Emits the integer instruction `op` with `other`, or its float counterpart if this is a float."""
        op = _FLOAT_OPS[op] if self.llvm_type in FLOATS else op
        return self.fn.emit_instruction(f"{op} {self}, {self.coerce(other).name}", self.llvm_type, self.lanes)

    def compare(self, predicate: str, other: Reg | float) -> Reg:
        """Emits a comparison with `other`. For floats, a signed integer `predicate` becomes the ordered one."""
        op = f"fcmp {_FLOAT_PREDICATES.get(predicate, predicate)}" if self.llvm_type in FLOATS else f"icmp {predicate}"
        return self.fn.emit_instruction(f"{op} {self}, {self.coerce(other).name}", "i1", self.lanes)

    def cast(self, op: str, llvm_type: str) -> Reg:
        """Emits the conversion instruction `op`, such as `zext`, to the element type `llvm_type`."""
        return self.fn.emit_instruction(f"{op} {self} to {format_type(llvm_type, self.lanes)}", llvm_type, self.lanes)

    def select(self, a: Reg | float, b: Reg | float) -> Reg:
        """Emits a selection of `a` where this mask is true, and of `b` elsewhere."""
        prototype = a if isinstance(a, Reg) else b
        assert isinstance(prototype, Reg)
        return self.fn.emit_instruction(
            f"select {self}, {prototype.coerce(a)}, {prototype.coerce(b)}", prototype.llvm_type, prototype.lanes
        )

    def call_intrinsic(self, name: str, *others: Reg | float) -> Reg:
        """Emits a call of `llvm.<name>` on this value and `others`, overloaded for this value's type."""
        suffix = (f"v{self.lanes}" if self.lanes else "") + _SUFFIXES.get(self.llvm_type, self.llvm_type)
        return self.fn.call(f"llvm.{name}.{suffix}", [self, *map(self.coerce, others)], self.llvm_type, self.lanes)

    def fma(self, factor: Reg | float, addend: Reg | float) -> Reg:
        return self.call_intrinsic("fmuladd", factor, addend)

    def extract_lane(self, i: int) -> Reg:
        return self.fn.emit_instruction(f"extractelement {self}, i32 {i}", self.llvm_type)

    def shuffle(self, lanes: Sequence[int] | np.ndarray, other: Reg | None = None) -> Reg:
        """Returns the vector of `lanes`, which index this vector followed by `other`. Lane -1 is unspecified."""
        if other is None and list(lanes) == list(range(self.lanes)):
            return self
        mask = ", ".join(f"i32 {i}" if i >= 0 else "i32 poison" for i in lanes)
        second = other.name if other else "poison"
        text = f"shufflevector {self}, {self.type} {second}, <{len(lanes)} x i32> <{mask}>"
        return self.fn.emit_instruction(text, self.llvm_type, len(lanes))

    def gep(self, offset: Reg | int, llvm_type: str) -> Reg:
        """Returns this pointer advanced by `offset` elements of `llvm_type`, with `getelementptr`."""
        if isinstance(offset, int) and not offset:
            return self
        return self.fn.emit_instruction(f"getelementptr {llvm_type}, {self}, {self.fn.coerce_integer(offset)}", "ptr")

    def load(self, llvm_type: str, lanes: int = 0) -> Reg:
        return self.fn.emit_instruction(
            f"load {format_type(llvm_type, lanes)}, {self}, align {BYTES.get(llvm_type, 8)}", llvm_type, lanes
        )

    def store(self, x: Reg) -> None:
        self.fn.lines.append(f"store {x}, {self}, align {BYTES.get(x.llvm_type, 8)}")

    def _make_prefix_mask(self, count: Reg | int, llvm_type: str, lanes: int) -> tuple[Reg, str]:
        """Returns a mask of the first `count` of `lanes` lanes, and the type suffix of the masked intrinsics."""
        fn, suffix = self.fn, f"v{lanes}{_SUFFIXES[llvm_type]}.p0"
        if isinstance(count, int):
            return Reg(fn, f"<{', '.join(f'i1 {int(i < count)}' for i in range(lanes))}>", "i1", lanes), suffix
        lane_indices = Reg(fn, f"<{', '.join(f'i32 {i}' for i in range(lanes))}>", "i32", lanes)
        return lane_indices < fn.build_vector([count.call_intrinsic("smin", lanes).cast("trunc", "i32")]).shuffle(
            [0] * lanes
        ), suffix

    def load_prefix(self, count: Reg | int, llvm_type: str, lanes: int) -> Reg:
        """Loads at most `count` floats from this pointer into a vector. The remaining lanes are 0."""
        mask, suffix = self._make_prefix_mask(count, llvm_type, lanes)
        return self.fn.call(
            f"llvm.masked.load.{suffix}", [self, mask, self.fn.const(0, llvm_type, lanes)], llvm_type, lanes
        )

    def store_prefix(self, count: Reg | int, x: Reg) -> None:
        """Stores at most the first `count` lanes of `x` at this pointer."""
        mask, suffix = self._make_prefix_mask(count, x.llvm_type, x.lanes)
        self.fn.call(f"llvm.masked.store.{suffix}", [x, self, mask])

    def _should_mask(self, lanes: int, llvm_type: str) -> bool:
        """Returns whether `lanes` is not a power of two and the CPU has masked accesses for `llvm_type`."""
        return self.fn.module.cpu.avx512 and llvm_type in FLOATS and lanes.bit_count() > 1

    def load_vector(self, llvm_type: str, lanes: int) -> Reg:
        """Loads any number of `lanes`, with one masked instruction if the CPU has one.

        A masked access prevents LLVM from promoting the memory to registers.
        """
        if not self._should_mask(lanes, llvm_type):
            return self.load(llvm_type, lanes)
        return self.load_prefix(lanes, llvm_type, 1 << lanes.bit_length()).shuffle(range(lanes))

    def store_vector(self, x: Reg) -> None:
        """Stores the vector `x` of any lane count, with one masked instruction if the CPU has one."""
        if self._should_mask(x.lanes, x.llvm_type):
            self.store_prefix(x.lanes, x.shuffle([*range(x.lanes), *[-1] * ((1 << x.lanes.bit_length()) - x.lanes)]))
        else:
            self.store(x)

    def prefetch(self) -> None:
        """Prefetches this address into the L2 cache."""
        self.fn.call("llvm.prefetch.p0", [self, *(self.fn.const(flag, "i32") for flag in (0, 2, 1))])

    def zero_bytes(self, size: Reg | int) -> None:
        fn = self.fn
        fn.call("llvm.memset.p0.i64", [self, fn.const(0, "i8"), fn.coerce_integer(size), fn.const(0, "i1")])

    def __add__(self, other: Reg | float) -> Reg:
        return self.binary_op("add", other)

    def __sub__(self, other: Reg | float) -> Reg:
        return self.binary_op("sub", other)

    def __rsub__(self, other: float) -> Reg:
        return self.coerce(other) - self

    def __mul__(self, other: Reg | float) -> Reg:
        return self.binary_op("mul", other)

    def __truediv__(self, other: Reg | float) -> Reg:
        return self.binary_op("sdiv", other)

    def __rtruediv__(self, other: float) -> Reg:
        return self.coerce(other) / self

    def __neg__(self) -> Reg:
        return (
            self.fn.emit_instruction(f"fneg {self}", self.llvm_type, self.lanes)
            if self.llvm_type in FLOATS
            else 0 - self
        )

    def __invert__(self) -> Reg:
        return self.binary_op("xor", -1)

    def __lt__(self, other: Reg | float) -> Reg:
        return self.compare("slt", other)

    def __gt__(self, other: Reg | float) -> Reg:
        return self.compare("sgt", other)


def format_type(llvm_type: str, lanes: int) -> str:
    return f"<{lanes} x {llvm_type}>" if lanes else llvm_type


def _format_literal(x: float, llvm_type: str) -> str:
    if llvm_type not in FLOATS:
        return str(bool(x)).lower() if llvm_type == "i1" else str(int(x))
    with np.errstate(over="ignore"):
        return "0x" + struct.pack(">d", float(np.float32(x)) if llvm_type == "float" else x).hex()


@dataclass
class Module:
    cpu: CpuFeatures
    functions: dict[str, Function] = field(default_factory=dict)
    declarations: dict[str, str] = field(default_factory=dict)

    def add_function(self, name: str, return_type: str = "void", public: bool = False) -> Function:
        self.functions[name] = Function(self, name, return_type, public)
        return self.functions[name]

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *map(str, self.functions.values())])


@dataclass
class Function:
    """An LLVM function under construction. Instructions are appended to `lines`."""

    module: Module
    name: str
    return_type: str
    public: bool
    attributes: str = ""
    parameters: list[Reg] = field(default_factory=list)
    allocas: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    name_count: int = 0

    def _make_name(self) -> str:
        self.name_count += 1
        return f"v{self.name_count}"

    def add_parameter(self, llvm_type: str) -> Reg:
        """Appends a parameter of `llvm_type`.

        Pointers are `noalias`: written memory must not be reachable through two.
        """
        self.parameters.append(Reg(self, "%" + self._make_name(), llvm_type))
        return self.parameters[-1]

    def emit_instruction(self, text: str, llvm_type: str, lanes: int = 0) -> Reg:
        result = Reg(self, "%" + self._make_name(), llvm_type, lanes)
        self.lines.append(f"{result.name} = {text}")
        return result

    def const(self, x: float, llvm_type: str = "i64", lanes: int = 0) -> Reg:
        """Returns the constant `x` of `llvm_type`, splatted to `lanes` lanes unless that is 0."""
        return Reg(
            self,
            f"splat ({llvm_type} {_format_literal(x, llvm_type)})" if lanes else _format_literal(x, llvm_type),
            llvm_type,
            lanes,
        )

    def coerce_integer(self, x: Reg | int) -> Reg:
        return x if isinstance(x, Reg) else self.const(x)

    def build_vector(self, scalars: Sequence[Reg]) -> Reg:
        result = Reg(self, "poison", scalars[0].llvm_type, len(scalars))
        for i, x in enumerate(scalars):
            result = self.emit_instruction(f"insertelement {result}, {x}, i32 {i}", result.llvm_type, result.lanes)
        return result

    def concat_vectors(self, vectors: Sequence[Reg]) -> Reg:
        if len(vectors) == 1:
            return vectors[0]
        a, b = self.concat_vectors(vectors[: len(vectors) // 2]), self.concat_vectors(vectors[len(vectors) // 2 :])
        size = max(a.lanes, b.lanes)
        wide_a, wide_b = (x.shuffle([i if i < x.lanes else -1 for i in range(size)]) for x in (a, b))
        return wide_a.shuffle([*range(a.lanes), *range(size, size + b.lanes)], wide_b)

    def allocate_stack(self, llvm_type: str, size: int = 1) -> Reg:
        slot = Reg(self, "%" + self._make_name(), "ptr")
        self.allocas.append(
            f"{slot.name} = alloca [{size} x {'i8' if llvm_type == 'i1' else llvm_type}], align {64 if size > 1 else 8}"
        )
        return slot

    def add_variable(self, initial_value: Reg) -> Variable:
        variable = Variable(self.allocate_stack(initial_value.llvm_type, max(initial_value.lanes, 1)), initial_value)
        variable.set(initial_value)
        return variable

    def call(self, name: str, args: Sequence[Reg], llvm_type: str = "void", lanes: int = 0) -> Reg:
        """Emits a call of `name` with the return type `llvm_type`, and declares `name` if it is external."""
        result = format_type(llvm_type, lanes)
        if name not in self.module.functions:
            self.module.declarations[name] = f"declare {result} @{name}({', '.join(x.type for x in args)})"
        text = f"call {result} @{name}({', '.join(map(str, args))})"
        if llvm_type != "void":
            return self.emit_instruction(text, llvm_type, lanes)
        self.lines.append(text)
        return Reg(self, "", llvm_type)

    def interleave_instructions(self, results: Iterable[T]) -> list[T]:
        """Returns the items of the lazy iterable `results`, and interleaves the instructions that each item emits.

        The computations must be independent. Interleaving hides their latency; it is skipped if any of them branches.
        """
        lines, self.lines = self.lines, []
        values, parts = [], []
        for x in results:
            values.append(x)
            parts.append(self.lines)
            self.lines = []
        is_branch_free = not any(line.endswith(":") for part in parts for line in part)
        self.lines = lines
        lines += filter(None, chain.from_iterable(zip_longest(*parts) if is_branch_free else parts))
        return values

    def unpack_arguments(self, types: Iterable[str]) -> list[Reg]:
        """Adds one pointer parameter, and returns the 64-bit arguments of `types` that Python packs at that address."""
        packed = self.add_parameter("ptr")
        return [packed.gep(i, "i64").load(llvm_type) for i, llvm_type in enumerate(types)]

    def emit_return(self, x: Reg | None = None) -> None:
        self.lines.append(f"ret {x or 'void'}")

    def emit_return_if(self, condition: Reg, x: Reg) -> None:
        with self.emit_if(condition):
            self.emit_return(x)
            self.lines.append(f"{self._make_name()}:")

    def _emit_label(self, label: str) -> None:
        """Ends the current basic block with a branch to a new block named `label`."""
        self.lines += [f"br label %{label}", f"{label}:"]

    @contextmanager
    def emit_if(self, condition: Reg, next_label: str | None = None) -> Iterator[None]:
        """Emits the `with` body under `condition`. The body then branches to `next_label`, if any, to form a loop."""
        body, end = self._make_name(), self._make_name()
        self.lines += [f"br {condition}, label %{body}, label %{end}", f"{body}:"]
        yield
        self.lines += [f"br label %{next_label or end}", f"{end}:"]

    def start_basic_block(self) -> str:
        """Starts a new basic block and returns its label."""
        label = self._make_name()
        self._emit_label(label)
        return label

    @contextmanager
    def emit_loop(self, start: Reg | int, stop: Reg | int, step: int = 1) -> Iterator[Reg]:
        """Emits the `with` body as a loop over `range(start, stop, step)`, and yields the counter."""
        counter = self.add_variable(self.coerce_integer(start))
        header = self.start_basic_block()
        i = counter.get()
        with self.emit_if(i < stop, next_label=header):
            yield i
            counter.set(i + step)

    def __str__(self) -> str:
        parameters = ", ".join(f"ptr noalias {x.name}" if x.llvm_type == "ptr" else str(x) for x in self.parameters)
        width = self.module.cpu.vector_bytes * 8
        header = f"define {'' if self.public else 'internal '}{self.return_type} @{self.name}({parameters})"
        attributes = f'nounwind {self.attributes} "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        return "\n".join([f"{header} {attributes} {{", *self.allocas, *self.lines, "}"])


@dataclass(frozen=True)
class Variable:
    """A mutable variable in the stack slot `slot`, with the type of `prototype`."""

    slot: Reg
    prototype: Reg

    def get(self) -> Reg:
        return self.slot.load(self.prototype.llvm_type, self.prototype.lanes)

    def set(self, x: Reg | float) -> None:
        self.slot.store(self.prototype.coerce(x))
