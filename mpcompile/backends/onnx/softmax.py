"""Emits segment softmaxes that skip the max shift when all scores are of moderate size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mpcompile.backends.onnx.graph_builder import OnnxGraphBuilder, make_tensor_type
from mpcompile.backends.onnx.rewrites import ANY_SHIFTED_SCORES
from mpcompile.ir import Value
from mpcompile.ir import patterns as p
from mpcompile.ir.composites import match_softmax_sum
from mpcompile.ir.traversal import topological_sort

_MIN_SCORE, _MAX_SCORE = -40.0, 20.0
"""The range of scores whose exponentials leave enough of the range of float32 for the values that they weight."""
_LINEAR_OPS = ("reshape", "transpose", "slice", "broadcast", "neg", "add", "sub", "concat")


@dataclass(frozen=True)
class UnshiftedSoftmax:
    """A segment softmax whose max shift is computed only at run time if the scores require it."""

    scores: Value
    index: Value
    weights: Value
    """The unnormalised weights, `exp(scores - shift)`."""
    denominator: Value
    """The segment sum of `weights`, bounded away from 0."""

    def _get_scale_exponent(self, y: Value, exponents: Sequence[int]) -> int | None:
        """Returns the degree of `y` in a per-segment factor, from its operands' `exponents`, or None if it has none."""
        if y is self.denominator or (y.op in ("reduce", "gather") and y.args[1] is self.index) or y.op == "collapse":
            return exponents[0] if y.attrs.get("kind", "sum") == "sum" else None
        if y.op in ("mul", "contract", "div"):
            return exponents[0] - exponents[1] if y.op == "div" else sum(exponents)
        return exponents[0] if y.op in _LINEAR_OPS and len(set(exponents)) == 1 else None

    def is_scale_invariant(self, roots: Sequence[Value]) -> bool:
        """Returns whether a per-segment factor on `weights` cancels in `roots`, and is never raised to a power."""
        exponents = {self.weights: 1}
        for y in topological_sort(roots):
            if any(operand_exponents := [exponents.get(x, 0) for x in y.args]):
                if (exponent := self._get_scale_exponent(y, operand_exponents)) is None or abs(exponent) > 1:
                    return False
                exponents[y] = exponent
        return not any(map(exponents.get, roots))

    def emit_weights(self, g: OnnxGraphBuilder) -> None:
        """Emits `weights` and `denominator`. The maximum is computed only if some score is out of range or NaN."""
        [x] = g.emit_values([self.scores])
        g.set_name_scope(self.weights)
        low, high, total = (g.add_node(f"Reduce{operator}", [x], keepdims=0)[0] for operator in ("Min", "Max", "Sum"))
        extreme = g.Or(g.Or(g.Less(low, _MIN_SCORE), g.Greater(high, _MAX_SCORE)), g.IsNaN(total))
        types = [make_tensor_type("float", [None, *self.scores.shape])]
        [g.tensors[self.weights]] = g.emit_if(
            extreme, types, lambda g: g.emit_values([self.weights]), lambda g: [g.Exp(x)]
        )
        g.tensors[self.denominator] = g.Max(*g.emit_values(self.denominator.args[:1]), math.exp(_MIN_SCORE - 1))


def find_unshifted_softmaxes(roots: Sequence[Value]) -> Iterator[UnshiftedSoftmax]:
    """Yields the segment softmaxes of `roots` that may skip their max shift, in topological order."""
    for y in topological_sort(roots):
        match = p.maximum("total", 1).match(y)
        softmax = match_softmax_sum(match.total, ANY_SHIFTED_SCORES) if match else None
        if softmax and softmax.index:
            candidate = UnshiftedSoftmax(softmax.scores, softmax.index, softmax.weights, y)
            if candidate.is_scale_invariant(roots):
                yield candidate
