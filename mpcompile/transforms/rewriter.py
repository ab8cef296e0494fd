"""Rewrite rules, and the bottom-up traversals that apply them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from mpcompile.ir import Value
from mpcompile.ir import build as b
from mpcompile.ir.patterns import Pattern
from mpcompile.ir.traversal import DataflowGraph, topological_sort

Replace = Callable[..., Value | None]


@dataclass(frozen=True)
class RewriteRule:
    pattern: Pattern
    replace: Replace
    """`replace(rewriter, y, **captures)` returns a value equal to the matched `y`, or None to decline the match."""


def rule(pattern: Pattern) -> Callable[[Replace], RewriteRule]:
    """Returns a decorator that makes a function the `replace` of a rule. `pattern` must name the op of its root."""
    if pattern.ops is None:
        raise ValueError("the pattern of a rule must name the op of its root")
    return lambda replace: RewriteRule(pattern, replace)


class Rewriter(DataflowGraph):
    """Visits each value once, after its operands have been replaced, and applies the first rule that accepts it.

    A replacement is broadcast to the shape and domain of the value that it replaces. `users` are those of the original
    values.
    """

    def __init__(self, rules: Iterable[RewriteRule], roots: Sequence[Value]) -> None:
        super().__init__(roots)
        self.rewritten: dict[Value, Value] = {}
        """The replacement of each value visited so far."""
        self.original: Value
        """The value being visited, before its operands were replaced."""
        self._rules_by_op: dict[str, list[RewriteRule]] = defaultdict(list)
        for candidate in rules:
            for op in candidate.pattern.ops or ():
                self._rules_by_op[op].append(candidate)

    def run(self) -> dict[Value, Value]:
        """Returns a mapping from the roots, and all that they depend on, to their replacements."""
        self._rewrite(self.roots)
        return self.rewritten

    def _rewrite(self, roots: Sequence[Value]) -> None:
        """Adds to `rewritten` the replacement of each unvisited value that `roots` depend on."""
        for value in topological_sort(roots, self.rewritten):
            if value not in self.rewritten:
                self.original = value
                self.rewritten[value] = self._visit(value)

    def _visit(self, value: Value) -> Value:
        """Returns the replacement of `value`, whose operands have been visited."""
        y = self._replace_operands(value)
        return self._apply_first_rule(y) or y

    def _replace_operands(self, value: Value) -> Value:
        return value.with_operands(*map(self.rewritten.__getitem__, value.args))

    def _find_replacements(self, y: Value) -> Iterator[Value]:
        """Yields the replacement from each rule match that accepts `y`, in rule order."""
        for candidate in self._rules_by_op.get(y.op, ()):
            for captures in candidate.pattern.find_matches(y, {}):
                if replacement := candidate.replace(self, y, **captures):
                    yield replacement

    def _apply_first_rule(self, y: Value) -> Value | None:
        """Returns the first replacement that differs from `y`, broadcast to the type of `y`, or None."""
        for replacement in self._find_replacements(y):
            if replacement is not y and (replacement := b.expand_to(replacement, y.shape, y.domain)) is not y:
                return replacement
        return None


class InstructionSelector(Rewriter):
    """Matches the original values, whose users are known. A rule takes the operands of its result from `rewritten`."""

    def _visit(self, value: Value) -> Value:
        return next(self._find_replacements(value), None) or self._replace_operands(value)


class GreedyRewriter(Rewriter):
    """Also rewrites each replacement, until no rule applies. The `frozen` values are left as they are."""

    def __init__(
        self,
        rules: Iterable[RewriteRule],
        roots: Sequence[Value],
        *,
        nan_safe: bool = False,
        points: Collection[Value] = (),
        trainable: Collection[Value] = (),
        frozen: Iterable[Value] = (),
    ) -> None:
        super().__init__(rules, roots)
        self.rewritten = {value: value for value in frozen}
        self.nan_safe = nan_safe
        """Whether hoisted computation must mask NaNs at nodes without edges, so that they reach no gradient."""
        self.points = points
        """The inputs that are positions in space."""
        self.masked: set[tuple[Value, Value]] = set()
        """Pairs of a value and an index, where the value is finite in the rows that the index does not point to."""
        self._requires_grad = dict.fromkeys(trainable, True)
        self._use_counts = Counter(roots)
        self._use_counts.update({value: len(value_users) for value, value_users in self.users.items()})

    def is_shared(self, value: Value) -> bool:
        """Returns whether `value` has several uses, so that it is still computed if one of them is rewritten."""
        return self._use_counts[value] > 1

    def requires_grad(self, value: Value) -> bool:
        """Returns whether `value` depends on one of the `trained` inputs and parameters."""
        cache = self._requires_grad
        for x in topological_sort([value], cache):
            if x not in cache:
                cache[x] = any(cache[operand] for operand in x.args)
        return cache[value]

    def _visit(self, value: Value) -> Value:
        y = self._replace_operands(value)
        if y not in self.rewritten:
            if replacement := self._apply_first_rule(y):
                self._rewrite([replacement])
            self.rewritten[y] = self.rewritten[replacement] if replacement else y
        result = self.rewritten[y]
        self._use_counts[result] = max(self._use_counts[result], self._use_counts[value])
        return result
