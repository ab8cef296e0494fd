"""The dataflow facts and helper functions that the fusion patterns share."""

from collections.abc import Callable, Sequence
from typing import Any

from mpcompile.backends.torch.op_emitters import find_nan_safe_values
from mpcompile.ir import Value, make
from mpcompile.ir import build as b
from mpcompile.ir.composites import EMPTY_SEGMENT_FILL, match_softmax
from mpcompile.ir.stages import TORCH
from mpcompile.ir.traversal import PredicateSet, topological_sort
from mpcompile.ir.value import Op, Type
from mpcompile.transforms.rewriter import InstructionSelector, RewriteRule

_VIEW_OPS = {"reshape", "transpose", "slice", "select", "where", "as_rows", "as_table", "spread", "broadcast"}


def define_ops(names: str, infer_type: Callable[..., Type]) -> None:
    """Registers an op of the `torch` stage, with the type rule `infer_type`, for each word of `names`."""
    for name in names.split():
        TORCH.register_op(Op(name, infer_type, None, category="structure"))


def get_first_operand_type(x: Value, *_: Value, **attrs: Any) -> Type:
    return x.type


def match_filled_index(y: Value) -> Value | None:
    """Returns the index whose empty segments `y` fills, if it fills float rows with a number."""
    match = EMPTY_SEGMENT_FILL.match(y)
    return match.index if match and y.dtype == "float" and b.get_scalar_constant(match.fill) is not None else None


class MatchContext(InstructionSelector):
    """The instruction selector of the fusion patterns, with facts about the program before rewriting."""

    def __init__(self, rules: Sequence[RewriteRule], roots: Sequence[Value]) -> None:
        super().__init__(rules, roots)
        self.nan_safe_values = find_nan_safe_values(self.order)
        self.returned_values = set(topological_sort(roots, PredicateSet(lambda x: x.op not in _VIEW_OPS)))
        """The values whose memory is returned to the caller, who may overwrite it."""
        self.softmaxes = {softmax.shifted_scores: softmax for softmax in map(match_softmax, self.order) if softmax}
        self.reading_indices: dict[Value, set[Value | None]] = {}
        """For each value, the indices that cover all its rows that affect a result. None stands for all rows."""
        for x in reversed(self.order):
            self.reading_indices[x] = (
                {None} if x in self.roots else {i for y in self.users[x] for i in self._get_reading_indices(y, x)}
            )

    def _get_reading_indices(self, y: Value, x: Value) -> set[Value | None]:
        """Returns the indices through which the user `y` reads rows of its operand `x`."""
        if y.op == "gather" and x is not y.args[1]:
            return {y.args[1]}
        if (index := match_filled_index(y)) and x is y.args[1]:
            return {index}
        return self.reading_indices[y] if y.op_category in ("element", "row") else {None}

    def make_segment_index(self, index: Value) -> Value:
        """Returns the value that holds the run-time `SegmentIndex` of the rewritten `index`."""
        return make("segment_index", self.rewritten[index])

    def can_fuse(self, x: Value, op: str) -> bool:
        """Returns whether `x` is an `op` that can be fused into its only user."""
        return x.op == op and self.has_single_use(x) and x not in self.nan_safe_values

    def may_alias_caller_memory(self, x: Value) -> bool:
        """Returns whether `x` may be a view of an input, a parameter or a result."""
        viewed = topological_sort([x], PredicateSet(lambda value: value.op not in _VIEW_OPS))
        return any(value in self.returned_values or value.op in ("input", "param") for value in viewed)

    def get_gather_operands(self, x: Value) -> tuple[Value, Value]:
        """Returns the rewritten source of the gather `x`, and the `SegmentIndex` value of its index."""
        return self.rewritten[x.args[0]], self.make_segment_index(x.args[1])
