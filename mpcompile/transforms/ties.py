"""Treats geometric quantities as tied if input rounding explains their difference.

Symmetric molecules and lattices put distances and angles exactly at a discontinuity or a kink (a non-differentiable
point). Without a tolerance, the rounding error of a rotation would decide the result.
"""

import numpy as np

from mpcompile.ir import InterpreterInputs, Program, Value, make
from mpcompile.ir import build as b
from mpcompile.ir import patterns as p
from mpcompile.ir.ops.segment import iterate_segments
from mpcompile.ir.properties import COMPARISONS, LOGICAL_OPS
from mpcompile.ir.stages import OPTIMIZED
from mpcompile.ir.tolerances import make_norm
from mpcompile.ir.traversal import PredicateSet, rebuild_values, topological_sort
from mpcompile.ir.value import Op
from mpcompile.ir.variables import find_differentiated
from mpcompile.transforms.error_bounds import ErrorBounds
from mpcompile.transforms.rewriter import Rewriter, RewriteRule, rule

_MAX_KEY_COLUMNS = 4
"""Each column whose ties are merged costs a sort."""


def _evaluate_merge_ties(
    feed: InterpreterInputs, y: Value, x: np.ndarray, tolerance: np.ndarray, index: np.ndarray
) -> np.ndarray:
    merged = x.copy()
    for _, rows in iterate_segments(index, index.max(initial=-1) + 1):
        rows = rows[np.argsort(x[rows])]
        for previous, row in zip(rows, rows[1:], strict=False):  # noqa: RUF007
            if x[row] - x[previous] <= tolerance[row] + tolerance[previous]:
                merged[row] = merged[previous]
    return merged


# merge_ties(x, tolerance, index): in each segment, replaces each run of sorted scalars within tolerance by its minimum.
OPTIMIZED.register_op(Op("merge_ties", lambda x, tolerance, index: x.type, _evaluate_merge_ties, category="set"))


def _make_straight_through(x: Value, value: Value) -> Value:
    """Returns a value that equals `value` but has the derivatives of `x`, for finite `x`."""
    return b.detach(value) + (x - b.detach(x))


def _is_clamp(y: Value) -> bool:
    """Returns whether the `where` `y` clamps the value that it compares to a limit, so its test must stay exact."""
    compared = topological_sort(y.args[:1], PredicateSet(lambda x: x.dtype == "float"))
    limits = {b.get_scalar_constant(x) for x in compared}
    if any(b.get_scalar_constant(x) in {0, np.inf, -np.inf} - limits for x in y.args[1:]):
        return False
    branches = topological_sort(y.args[1:], get_operands=lambda x: x.args[1:] if x.op in ("where", "select") else ())
    sources = topological_sort(compared, get_operands=lambda x: x.args if x.op in ("abs", "neg", "mul") else ())
    return any(x.domain and x in sources for x in branches)


def _is_squared_distance(x: Value) -> bool:
    """Returns whether `x` multiplies one difference of inputs, which is exactly 0 for points that coincide."""
    leaves = PredicateSet(lambda y: y.dtype != "float")
    ops = [y.op for y in topological_sort([x], leaves) if y not in leaves]
    plain_ops = {"input", "variable", "gather", "reshape", "sub", "mul", "contract", "collapse"}
    return plain_ops.issuperset(ops) and ops.count("sub") <= 1 and ops.count("mul") + ops.count("contract") == 1


class _TieRewriter(Rewriter):
    """Adds tolerances to discontinuous and non-differentiable ops. Its rules are methods, to share error bounds."""

    def __init__(self, program: Program) -> None:
        super().__init__((x for x in vars(_TieRewriter).values() if isinstance(x, RewriteRule)), program.roots)
        self.bounds = ErrorBounds(program, ignore_unknown=True)
        self.kink_bounds = ErrorBounds(program)
        """Bounds that stop at the first product with weights, for speed, since a network has a kink in every layer."""
        self.selection_bounds = ErrorBounds(program, ignore_unknown=True, include_sums=True)
        self.differentiated = find_differentiated(program.instructions)

    def _rewrite_condition(self, condition: Value) -> Value:
        """Returns `condition` with each of its comparisons treating tied operands as equal."""

        def rewrite_value(y: Value, args: tuple[Value, ...]) -> Value:
            tied = self.bounds.find_ties(*y.args) if y.op in COMPARISONS and y.args[0] is not y.args[1] else None
            return y.with_operands(*args) if tied is None else y & ~tied if y.op == "lt" else y | tied

        leaves = PredicateSet(lambda y: y.dtype != "bool" or y.op not in (*COMPARISONS, *LOGICAL_OPS))
        unchanged = {y: y for y in topological_sort([condition], leaves) if y in leaves}
        return rebuild_values([condition], rewrite_value, unchanged)[condition]

    def _find_kink_ties(self, bounds: ErrorBounds, u: Value, v: Value) -> Value | None:
        """Returns the mask of the ties of `u` and `v` under `bounds`, or None outside a `grad`.

        A tie at a kink changes only derivatives.
        """
        return bounds.find_ties(u, v) if self.original in self.differentiated else None

    @rule(p.filter("condition"))
    def rewrite_filter(self, y: Value, condition: Value) -> Value:
        return y.with_operands(self._rewrite_condition(condition))

    @rule(p.radius("x") | p.knn("x"))
    def rewrite_search(self, y: Value, x: Value) -> Value | None:
        """Scales the tolerance of a neighbour search by the error bound of the points `x`, if they are computed.

        Computed points, such as centred ones, inherit the rounding error of their inputs.
        """
        bound = self.bounds.get_bound(x)
        if not isinstance(bound, Value) or p.optional("variable", p.input()).match(x):
            return None
        scale = b.pointwise("maximum", make_norm(x), b.collapse(b.select(b.is_finite(bound), bound, 0), "max"))
        return y.with_operands(x, b.detach(scale))

    @rule(p.cast("x"))
    def rewrite_cast(self, y: Value, x: Value) -> Value | None:
        """Adds a tolerance to the condition `x`, or to the truncation of the float `x` to an int."""
        if x.dtype == "bool":
            return y.with_operands(self._rewrite_condition(x))
        tolerance = self.bounds.build_tolerance(x) if y.dtype == "int" else None
        return tolerance and y.with_operands(x + b.select(x < 0, -tolerance, tolerance))

    @rule(p.floor("x"))
    def rewrite_floor(self, y: Value, x: Value) -> Value | None:
        """Adds its tolerance to `x`, so that a value that ties with an integer rounds to that integer."""
        tolerance = self.bounds.build_tolerance(x)
        return tolerance and y.with_operands(x + tolerance)

    @rule(p.where("exact", "on_true", "on_false"))
    def rewrite_where(self, y: Value, exact: Value, on_true: Value, on_false: Value) -> Value | None:
        """Adds a tolerance to the condition `exact`, except in a clamp or where it would select a NaN.

        For example, `sqrt(1 - c * c)` is NaN just above `c = 1`.
        """
        condition = self._rewrite_condition(exact)
        if condition is exact or _is_clamp(y):
            return None
        if y.dtype == "float":
            selected = b.select(condition, on_true, on_false)
            condition = b.select(b.equal(selected, selected), condition, exact)
        return b.where(condition, on_true, on_false)

    def _merge_columns(self, x: Value, index: Value) -> Value:
        """Returns `x` with the tied values of each feature made equal within each segment of `index`."""
        if x.op == "concat":
            return x.with_operands(*(self._merge_columns(part, index) for part in x.args))
        tolerance = self.bounds.build_tolerance(x) if x.domain and 0 < x.row_numel <= _MAX_KEY_COLUMNS else None
        if tolerance is None:
            return x

        def get_column(value: Value, column: int) -> Value:
            return b.reshape(b.narrow(b.reshape(value, [x.row_numel]), 0, column, column + 1), ())

        columns = (
            make("merge_ties", get_column(b.detach(x), i), get_column(tolerance, i), index) for i in range(x.row_numel)
        )
        merged = b.reshape(b.concat([b.reshape(column, [1]) for column in columns]), x.shape)
        return b.select(b.is_finite(x), _make_straight_through(x, merged), x)

    @rule(p.rank("keys", "index"))
    def rewrite_rank(self, y: Value, keys: Value, index: Value) -> Value:
        """Makes tied `keys` equal before they are ranked."""
        return y.with_operands(self._merge_columns(keys, index), index)

    @rule(p.fold("index"))
    def rewrite_fold(self, y: Value, index: Value) -> Value | None:
        """Makes tied operands of the fold `y` equal, if its body compares floats."""
        steps = y.attrs["steps"]
        if not any(x.op in COMPARISONS and x.args[0].dtype == "float" for x in topological_sort(steps)):
            return None
        operands = (self._merge_columns(x, index) for x in y.args[1 + len(steps) :])
        return y.with_operands(*y.args[: 1 + len(steps)], *operands)

    @rule(p.abs("x") | p.relu("x") | p.sqrt("x"))
    def rewrite_kink_at_zero(self, y: Value, x: Value) -> Value | None:
        """Gives `abs`, `relu` or `sqrt` a zero derivative where `x` ties with 0."""
        tied = self._find_kink_ties(self.kink_bounds, x, b.const(0.0))
        if not tied or (y.op == "sqrt" and _is_squared_distance(x)):
            return None
        return b.select(tied, b.detach(y), y)

    @rule(p.maximum("u", "v") | p.minimum("u", "v"))
    def rewrite_pairwise_extremum(self, y: Value, u: Value, v: Value) -> Value | None:
        """Splits the gradient of a `maximum` or `minimum` evenly where `u` ties with `v`."""
        tied = self._find_kink_ties(self.kink_bounds, u, v)
        return tied and b.select(tied, _make_straight_through(0.5 * (u + v), y), y)

    @rule(p.reduce("x", "index", kind="max") | p.reduce("x", "index", kind="min") | p.kth("x", "_", "index"))
    def rewrite_selection(self, y: Value, x: Value, index: Value) -> Value | None:
        """Splits the gradient of a segment's extremum or `kth` among the elements of `x` that tie with it."""
        selected = b.gather(y, index)
        tied = self._find_kink_ties(self.selection_bounds, x, selected)
        return tied and y.with_operands(b.select(tied, _make_straight_through(x, selected), x), *y.args[1:])

    @rule(p.collapse("x", kind="max") | p.collapse("x", kind="min"))
    def rewrite_feature_extremum(self, y: Value, x: Value) -> Value | None:
        """Splits the gradient of an extremum over feature axes among the elements of `x` that tie with it."""
        tied = self._find_kink_ties(self.kink_bounds, x, y)
        return tied and y.with_operands(b.select(tied, _make_straight_through(x, y), x))

    def run(self) -> dict[Value, Value]:
        new = super().run()
        return new | {root: self._rewrite_condition(new[root]) for root in self.roots if root.dtype == "bool"}


def resolve_ties(program: Program) -> Program:
    """Returns `program` with a tolerance at each discontinuity or differentiated kink that has an error bound."""
    has_sources = any(x.geometric_type != "plain" for x in program.inputs) or any(
        x.op in ("eigenvectors", "grad") for x in program.instructions
    )
    return program.rewrite_values(lambda _: _TieRewriter(program).run()) if has_sources else program
