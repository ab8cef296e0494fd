"""Types, values and the op registry.

A value is an immutable instruction. Values are interned, so equal expressions are the same object and no pass is needed
to eliminate common subexpressions. Domains (node sets, edge sets, the graphs of a batch) are values too.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from mpcompile.ir.domain import DomainInfo

DType = Literal["float", "int", "bool", "domain"]
Category = Literal["nodes", "edges", "graphs", "table", "auxiliary"]
Shape = tuple[int, ...]
Operand: TypeAlias = "Value | float"


class IRError(Exception):
    """An instruction violates its op's type rule, or a program is invalid."""


def require(condition: object, message: str) -> None:
    """Raises an IRError with `message` unless `condition` is true."""
    if not condition:
        raise IRError(message)


@dataclass(frozen=True)
class Type:
    dtype: DType
    shape: Shape = ()
    """The feature axes. The array of a value with a domain has an additional leading row axis."""
    domain: Value | None = None
    target: Value | None = None
    """For an index: the domain whose rows it points to. An index is always in range."""
    info: DomainInfo | None = None
    """For a domain: its static properties."""

    def replace(self, **changes: Any) -> Type:
        return replace(self, **changes)


@dataclass(frozen=True)
class Op:
    """The back-end-independent definition of an op."""

    name: str
    infer_type: Callable[..., Type]
    """`infer_type(*args, **attrs)` returns the result's type, or raises an IRError."""
    reference_impl: Callable[..., Any] | None
    """`reference_impl(feed, value, *arrays)` returns the result in NumPy. None if `decomposition` defines it."""
    vjp_rule: Callable[..., Value | None] | None = None
    """`vjp_rule(context, g, value, i)` returns the cotangent of float argument i, before broadcasting is undone."""
    decomposition: Callable[..., Value] | None = None
    """`decomposition(value, *args)` returns an equal value built from other ops, so back ends need no emitter."""
    category: Literal["leaf", "element", "row", "set", "structure"] = "row"
    """What a result element depends on: corresponding elements, its row, a segment ("set"), or the graph structure."""
    is_order_dependent: bool = False
    """Whether the result can change when rows are renumbered."""


OPS: dict[str, Op] = {}
"""The ops of all stages, by name. `Stage.register_op` adds to it."""


class Value:
    """An interned instruction: an op with operands `args` and attributes `attrs`. Create values with `make`."""

    __slots__ = ("__weakref__", "args", "attrs", "op", "type")

    def __init__(self, op: str, args: tuple[Value, ...], attrs: Mapping[str, Any], type: Type) -> None:
        self.op, self.args, self.attrs, self.type = op, args, attrs, type

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def row_numel(self) -> int:
        """The number of elements in one row."""
        return math.prod(self.type.shape)

    @property
    def domain(self) -> Value | None:
        return self.type.domain

    @property
    def num_row_dims(self) -> int:
        """The number of array axes before the feature axes: 1 with a domain, else 0."""
        return int(self.type.domain is not None)

    @property
    def row_domain(self) -> Value:
        """The value's domain. Unlike `domain`, it raises an IRError if there is none."""
        if self.type.domain is None:
            raise IRError(f"`{self.op}` has no domain")
        return self.type.domain

    @property
    def target(self) -> Value:
        """The domain that this index points into. Raises an IRError if the value is not an index."""
        if self.type.target is None:
            raise IRError(f"`{self.op}` is not an index")
        return self.type.target

    @property
    def info(self) -> DomainInfo:
        """The static properties of this domain. Raises an IRError if the value is not a domain."""
        if self.type.info is None:
            raise IRError(f"`{self.op}` is not a domain")
        return self.type.info

    @property
    def category(self) -> Category | None:
        """The category of this domain, or None if the value is not a domain."""
        return self.type.info.category if self.type.info else None

    @property
    def endpoints(self) -> tuple[Value, Value]:
        """The sender and receiver domains of this edge set. Raises an IRError if the value is not an edge set."""
        if self.info.endpoints is None:
            raise IRError(f"`{self.op}` is not an edge set")
        return self.info.endpoints

    @property
    def op_category(self) -> str:
        return OPS[self.op].category

    def with_operands(self, *args: Value) -> Value:
        """Returns the value with the same op and attributes, and the operands `args`."""
        return self if args == self.args else make(self.op, *args, **self.attrs)

    def with_attrs(self, **changes: Any) -> Value:
        """Returns the value with the same op and operands, and its attributes updated by `changes`."""
        return make(self.op, *self.args, **{**self.attrs, **changes})

    def __repr__(self) -> str:
        domain_name = self.domain.op if self.domain else ""
        return f"<{self.op}: {domain_name} {self.dtype}{list(self.shape)}>"

    def __add__(self, other: Operand) -> Value:
        return _make_pointwise("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return _make_pointwise("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return _make_pointwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _make_pointwise("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return _make_pointwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return _make_pointwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return _make_pointwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _make_pointwise("div", other, self)

    def __neg__(self) -> Value:
        return _make_pointwise("neg", self)

    def __lt__(self, other: Operand) -> Value:
        return _make_pointwise("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return _make_pointwise("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return _make_pointwise("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return _make_pointwise("le", other, self)

    def __and__(self, other: Operand) -> Value:
        return _make_pointwise("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return _make_pointwise("or", self, other)

    def __invert__(self) -> Value:
        return _make_pointwise("not", self)


def _make_pointwise(op: str, *operands: Operand) -> Value:
    from mpcompile.ir.build import pointwise

    return pointwise(op, *operands)


_interned: WeakValueDictionary[tuple[Any, ...], Value] = WeakValueDictionary()
_interning_lock = threading.Lock()


def _make_attribute_key(attr: Any) -> Any:
    """Returns a key for `attr` that distinguishes 0.0 from -0.0 and 1 from True, and references no `Value`."""
    if isinstance(attr, tuple):
        return tuple(map(_make_attribute_key, attr))
    if isinstance(attr, Value):
        return (id(attr),)
    return attr if isinstance(attr, bytes) else repr(attr)


def make(op: str, /, *args: Value, **attrs: Any) -> Value:
    """Returns the interned value of `op` with `args` and `attrs`. Raises an IRError if they violate its type rule."""
    key = (op, *map(id, args), *((name, _make_attribute_key(attrs[name])) for name in sorted(attrs)))
    cached = _interned.get(key)
    if cached is not None:
        return cached
    value = Value(op, args, attrs, OPS[op].infer_type(*args, **attrs))
    with _interning_lock:
        return _interned.setdefault(key, value)
