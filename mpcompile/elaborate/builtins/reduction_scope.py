"""Abstracts over what a set function reduces, segments or feature axes, so that each function is written once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpcompile.elaborate.context import CallFrame
from mpcompile.elaborate.domains import align_operands, get_domain_level, move_to_domain, resolve_statement_edges
from mpcompile.elaborate.errors import ElaborationError
from mpcompile.elaborate.static_values import describe_value, format_domain
from mpcompile.elaborate.type_checks import check_length, normalize_axis, to_bool
from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir.ops.control_flow import make_block_arguments
from mpcompile.ir.ops.segment import make_shifted_exp


class ReductionScope(ABC):
    """The primitive operations over the sets that a set function ranges over."""

    @abstractmethod
    def reduce(self, x: Value, reduction_type: str = "sum") -> Value:
        """Returns the reduction of `x` over each set. An empty set gives the identity of `reduction_type`."""

    @abstractmethod
    def broadcast_result(self, result: Value) -> Value:
        """Returns each set's `result` at every element of that set."""

    @abstractmethod
    def count(self) -> Value: ...

    @abstractmethod
    def mean(self, x: Value) -> Value: ...

    @abstractmethod
    def max_shift(self, x: Value) -> Value:
        """Returns the detached maximum of `x` per set, which is subtracted so that `exp` does not overflow."""

    @abstractmethod
    def shifted_exp(self, x: Value) -> Value:
        """Returns `exp(x - max_shift(x))` at each element."""

    @abstractmethod
    def softmax(self, x: Value) -> Value: ...

    @abstractmethod
    def kth(self, x: Value, k: Value) -> Value:
        """Returns the `k`-th smallest element of `x` in each set, counting from 0."""

    @abstractmethod
    def position(self, function: str) -> Value:
        """Returns each element's index within its set, in storage order. `function` names the calling built-in."""

    @abstractmethod
    def rank(self, keys: Sequence[Value]) -> Value:
        """Returns, for each element, how many elements of its set have lexicographically greater `keys`."""

    @abstractmethod
    def cumsum(self, x: Value) -> Value: ...

    @abstractmethod
    def finalize_result(self, result: Value, empty: Any, empty_result: float | None) -> Value:
        """Returns the reduced `result` in its final shape, with `empty` for the empty sets.

        `empty_result` is the value that `result` already has for an empty set, or None if that is unknown.
        """

    @abstractmethod
    def finalize_slots(self, result: Value, empty: Any) -> Value:
        """Like `finalize_result`, for a `result` whose last axis indexes the slots of `top_k` or `sort_by`."""


def append_axis(x: Value) -> Value:
    """Returns `x` with a new last axis of size 1."""
    return b.reshape(x, (*x.shape, 1))


@dataclass
class SegmentScope(ReductionScope):
    """Reduces over segments: the rows that `index` maps to one target row."""

    frame: CallFrame
    index: Value

    def reduce(self, x: Value, reduction_type: str = "sum") -> Value:
        return b.reduce(x, self.index, reduction_type)

    def broadcast_result(self, result: Value) -> Value:
        return b.gather(result, self.index)

    def count(self) -> Value:
        return b.count(self.index)

    def mean(self, x: Value) -> Value:
        return make("mean", x, self.index)

    def max_shift(self, x: Value) -> Value:
        return make("peak", x, self.index)

    def shifted_exp(self, x: Value) -> Value:
        return make_shifted_exp(x, self.index)

    def softmax(self, x: Value) -> Value:
        return make("softmax", x, self.index)

    def kth(self, x: Value, k: Value) -> Value:
        return make("kth", x, k, self.index)

    def position(self, function: str) -> Value:
        return make("position", self.index, function=function)

    def rank(self, keys: Sequence[Value]) -> Value:
        return make("rank", b.concat([b.encode_as_floats(key) for key in keys]), self.index)

    def cumsum(self, x: Value) -> Value:
        state, element = make_block_arguments([x, x])
        exclusive_sum = make("scan", self.index, b.full(x.type, 0), x, step=state + element, reverse=False)
        return b.select(b.equal(self.position("cumsum"), 0), x, exclusive_sum + x)

    def finalize_result(self, result: Value, empty: Any, empty_result: float | None) -> Value:
        if empty_result is None or empty != empty_result:
            _, empty = align_operands(self.frame, result, empty)
            result = b.fill_empty_segments(result, self.index, move_to_domain(self.frame, empty, self.index.target))
        self.frame.set_context.results.add(result)
        return result

    def finalize_slots(self, result: Value, empty: Any) -> Value:
        last = len(result.shape) - 1
        return self.finalize_result(b.transpose(result, [last, *range(last)]), empty, 0)


@dataclass
class AxisScope(ReductionScope):
    """Reduces over the feature `axes` of `shape`. Results keep those axes, with size 1, until `finalize_result`."""

    frame: CallFrame
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    keepdims: bool

    @property
    def axis(self) -> int:
        if len(self.axes) != 1:
            raise ElaborationError("argument", "this function works along one axis")
        return self.axes[0]

    def reduce(self, x: Value, reduction_type: str = "sum") -> Value:
        return b.collapse(x, reduction_type, self.axes, keepdims=True)

    def broadcast_result(self, result: Value) -> Value:
        return result

    @property
    def size(self) -> int:
        return int(np.prod([self.shape[axis] for axis in self.axes]))

    def count(self) -> Value:
        return b.const(self.size)

    def mean(self, x: Value) -> Value:
        return self.reduce(x) / max(self.size, 1)

    def max_shift(self, x: Value) -> Value:
        maximum = self.reduce(b.detach(x), "max")
        return b.select(b.equal(maximum, -np.inf), 0, maximum)

    def shifted_exp(self, x: Value) -> Value:
        return b.pointwise("exp", x - self.max_shift(x))

    def softmax(self, x: Value) -> Value:
        weights = self.shifted_exp(x)
        return weights / b.replace_zero(self.reduce(weights))

    def _move_axis_to_end(self, x: Value) -> Value:
        """Returns `x` with the reduced axis swapped with a new last axis, for pairwise comparisons of elements."""
        order = list(range(len(self.shape) + 1))
        order[self.axis], order[-1] = order[-1], order[self.axis]
        return b.transpose(append_axis(b.with_rank(x, len(self.shape))), order)

    def _count_true(self, mask: Value) -> Value:
        """Returns the number of true elements along the last axis of `mask`."""
        return b.collapse(b.cast(mask, "int"), "sum", [-1])

    def kth(self, x: Value, k: Value) -> Value:
        element, others = append_axis(x), self._move_axis_to_end(x)
        is_kth = (self._count_true(others < element) <= k) & (k < self._count_true(others <= element))
        return self.reduce(b.select(is_kth, x, 0)) / self.reduce(b.cast(is_kth, "float"))

    def position(self, function: str) -> Value:
        check_length(self.size)
        return b.const(np.arange(self.size).reshape([n if i == self.axis else 1 for i, n in enumerate(self.shape)]))

    def rank(self, keys: Sequence[Value]) -> Value:
        greater = None
        for key in reversed(keys):
            key = b.broadcast(b.select(b.equal(key, key), key, np.inf) if key.dtype == "float" else key, self.shape)
            element, others = append_axis(key), self._move_axis_to_end(key)
            greater = others > element if greater is None else (others > element) | (b.equal(others, element) & greater)
        assert greater
        return self._count_true(greater)

    def cumsum(self, x: Value) -> Value:
        positions = self.position("cumsum")
        return b.collapse(
            b.select(self._move_axis_to_end(positions) <= append_axis(positions), self._move_axis_to_end(x), 0),
            "sum",
            [-1],
        )

    def finalize_result(self, result: Value, empty: Any, empty_result: float | None) -> Value:
        if not self.keepdims:
            result = b.reshape(result, [n for axis, n in enumerate(result.shape) if axis not in self.axes])
        if self.size:
            return result
        empty, result = align_operands(self.frame, empty, result)
        return b.select(b.const(True), empty, result)

    def finalize_slots(self, result: Value, empty: Any) -> Value:
        order = list(range(len(self.shape)))
        order[self.axis] = len(order)
        return b.reshape(b.transpose(result, [*order, self.axis]), [result.shape[axis] for axis in order])


def resolve_reduction_scope(frame: CallFrame, name: str, x: Value, axis: Any, keepdims: Any = False) -> ReductionScope:
    """Returns what the set function `name` reduces `x` over: `axis`, or the current segments if `axis` is None."""
    if axis is None:
        if to_bool(keepdims, "`keepdims`"):
            raise ElaborationError("argument", "`keepdims` goes with `axis`")
        return SegmentScope(frame, resolve_segment_index(frame, name, [x]))
    axes = {normalize_axis(x, item) for item in (axis if isinstance(axis, list) else [axis])}
    return AxisScope(frame, x.shape, tuple(sorted(axes)), to_bool(keepdims, "`keepdims`"))


def resolve_segment_index(frame: CallFrame, name: str, arguments: Sequence[Value], has_axis: bool = True) -> Value:
    """Returns the index whose segments the set function `name` ranges over in the current statement.

    Raises if the statement has no segments, or if none of `arguments` is on the domain of the index. `has_axis` says
    whether the error may suggest an `axis` argument.
    """
    set_context = frame.set_context
    x = max(arguments, key=lambda x: get_domain_level(x if x.dtype == "domain" else x.domain))
    domain = x if x.dtype == "domain" else x.domain
    axis_hint = f"for the features write `{name}(x, axis = -1)`" if has_axis and x.shape else ""
    if frame.declaration.keyword == "fn" or set_context.keyword in ("let", "update", "output", "fold"):
        construct = (
            "a `fn`"
            if frame.declaration.keyword == "fn"
            else "a fold"
            if set_context.keyword == "fold"
            else f"`{set_context.keyword}`"
        )
        placement_hint = "`aggregate` ranges over incoming edges and `readout` over a graph"
        if frame.declaration.keyword == "fn":
            placement_hint = "declare an `aggregator` to range over a set"
        fix = "; ".join(filter(None, [axis_hint, "" if set_context.keyword == "fold" else placement_hint]))
        raise ElaborationError("set-function", f"`{name}` has no set to range over in {construct}", fix)
    if set_context.index:
        index, expected = set_context.index, "on the set's elements"
    elif set_context.keyword == "readout":
        index = b.batch(domain if domain and get_domain_level(domain) > 1 else frame.resolve_nodes())
        expected = "on nodes or edges"
    else:
        set_context.edges = set_context.edges or (domain if get_domain_level(domain) == 3 else None)
        index = b.dst(resolve_statement_edges(frame, f"`{name}`"))
        expected = f"on `{format_domain(index.row_domain)}`"
    if domain is not index.row_domain:
        fix = {
            (2, 3): "write `h[src]` for the neighbours' values",
            (3, 3): "`carry(w)` brings an edge value to the statement's edge set",
        }.get(
            (get_domain_level(domain), get_domain_level(index.row_domain)),
            "" if x.shape else "`count(x)` gives the size of a set",
        )
        message = f"the argument of `{name}` must vary over the set, {expected}, but it is {describe_value(x)}"
        raise ElaborationError("set-function", message, "; ".join(filter(None, [fix, axis_hint])))
    return index
