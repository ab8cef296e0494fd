"""Checks that each `fold` is independent of element order. The outcome is a proof, a counterexample or neither."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain

from mpcompile.analysis.arrays import LAYOUT_OPS
from mpcompile.analysis.commutativity import counterexample
from mpcompile.analysis.commutativity.scalarize import ElementRef, FoldBody, FoldTooLargeError, Recurrence
from mpcompile.analysis.finding import Finding
from mpcompile.ir import Program, Value, cost_model
from mpcompile.ir.properties import is_constant_per_segment
from mpcompile.ir.traversal import topological_sort
from mpcompile.ir.variables import find_differentiated
from mpcompile.transforms.folds import simplify_fold

_SMOOTH_OPS = "add sub neg mul div exp log sin cos tanh sigmoid softplus erf silu gelu lane spread contract"
_MAX_ELEMENTS = 2**25
"""The maximum number of array elements in a fold's body and operands, for a segment of 32 rows."""


def _find_aggregator_result(program: Program, fold: Value) -> Value:
    """Returns the result of the aggregator that contains `fold` if it depends on this fold alone, otherwise `fold`."""
    index = fold.args[0]
    calls = {location.call_stack[-1][1] for location in program.locations.get(fold, ()) if location.call_stack}
    siblings = {x for x in program.instructions if x.op == "fold" and x.args == fold.args}
    boundary = siblings | {index, index.target}
    for value in reversed(program.instructions):
        if value.domain is index.target and any(
            location.span in calls for location in program.locations.get(value, ())
        ):
            parts = set(topological_sort([value], boundary))
            is_self_contained = all(
                x.op_category in ("element", "row") or x.op in ("const", "spread", "count") for x in parts - boundary
            )
            if is_self_contained and fold in parts:
                return value
    return fold


def _find_unproved_recurrence(body: FoldBody) -> tuple[Recurrence, Sequence[ElementRef]] | None:
    """Returns the first recurrence of `body` that z3 cannot prove commutative, with its element references, or None."""
    from mpcompile.analysis.commutativity.proof import prove_commutativity

    return next(
        (
            (recurrence, element_refs)
            for recurrence, element_refs in body.extract_recurrences()
            if not prove_commutativity(recurrence)
        ),
        None,
    )


def _generate_solver_candidates(
    body: FoldBody, recurrence: Recurrence, element_refs: Sequence[ElementRef]
) -> Iterator[counterexample.Candidate]:
    """Returns the candidate counterexamples that z3 finds for `recurrence`."""
    from mpcompile.analysis.commutativity.proof import find_candidate_sequences

    return (
        counterexample.build_solver_candidate(body, element_refs, elements)
        for elements in find_candidate_sequences(recurrence)
    )


def _refute_commutativity(
    program: Program, body: FoldBody, candidates: Iterable[counterexample.Candidate]
) -> Finding | None:
    """Returns an `order-dependent` finding for the first of `candidates` that the interpreter confirms, or None."""
    get_result = cache(lambda: _find_aggregator_result(program, body.fold))
    examples = (counterexample.confirm_counterexample(body, candidate, get_result()) for candidate in candidates)
    example = next(filter(None, examples), None)
    if example is None:
        return None
    return Finding(
        "order-dependent",
        body.fold,
        "the result of `{callee}` depends on the order of its messages",
        "the elements of a set have no order",
        "weight each message by a feature of its own, then use `sum`; break ties by value",
        report_at_call=True,
        counterexample=example,
    )


def _is_smooth(y: Value) -> bool:
    """Returns whether the op of `y` has a derivative without jumps, so that ties do not affect its gradient."""
    is_widening_cast = y.op == "cast" and y.args[0].dtype != "float"
    return (
        y.op_category == "leaf"
        or y.op in (*_SMOOTH_OPS.split(), *LAYOUT_OPS)
        or is_widening_cast
        or y.attrs.get("kind") in ("sum", "prod")
    )


def _check_gradient_smoothness(fold: Value) -> Finding | None:
    """Returns a finding if the gradient of `fold` may depend on element order at a tie, otherwise None.

    Equal functions have equal gradients only where they are smooth. At a tie, the later element gets a larger share.
    """
    reduced = simplify_fold(fold)
    if all(map(_is_smooth, topological_sort(fold.attrs["steps"]))):
        return None
    if reduced and all(x.attrs.get("kind") not in ("max", "min") for x in topological_sort([reduced], set(fold.args))):
        return None
    return Finding(
        "unproven-fold",
        fold,
        "`grad` goes through the fold in `{callee}`, whose gradient at a tie may depend on the order of its messages",
        "its steps are not smooth",
        "use `max`, `top_k` or `softmax`, which share a gradient equally among ties",
        report_at_call=True,
    )


def _check_differentiated_operands(fold: Value, gradient_variables: Container[Value]) -> Finding | None:
    """Returns a finding if `fold` is proved commutative only while a differentiated operand is segment-constant.

    A gradient with respect to one of `gradient_variables` perturbs it one row at a time, so the steps must commute in
    that case too.
    """
    body, index = FoldBody(fold, gradient_variables), fold.args[0]
    operands = fold.args[1 + len(body.steps) :]
    if simplify_fold(fold) or all(
        is_constant_per_segment(x, index) == is_constant_per_segment(x, index, gradient_variables) for x in operands
    ):
        return None
    with suppress(FoldTooLargeError):
        if _find_unproved_recurrence(body) is None:
            return None
    return Finding(
        "unproven-fold",
        fold,
        "`grad` goes through the fold in `{callee}` by a value that the fold needs to be equal throughout a set",
        "each element's share of the gradient may depend on the order",
        "differentiate by the value on the receiver, as in `grad(y, h)` for `h[dst]`",
        report_at_call=True,
    )


def _check_fold(program: Program, fold: Value) -> Finding | None:
    """Returns None if `fold` is proved commutative, otherwise an `order-dependent` or `unproven-fold` finding."""
    if simplify_fold(fold):
        return None
    unproven = Finding(
        "unproven-fold",
        fold,
        "the steps of the fold in `{callee}` could not be proved to commute",
        "may depend on the order of its messages",
        "write it with `sum`, `max` or other set functions, or keep only such running totals in the fold's state",
        report_at_call=True,
    )
    body = FoldBody(fold)
    if cost_model.estimate_numel(body.values, 32) > _MAX_ELEMENTS:
        return replace(unproven, label="too large to check")
    if finding := _refute_commutativity(program, body, counterexample.generate_short_candidates(body)):
        return finding
    solver_candidates: Iterable[counterexample.Candidate] = ()
    with suppress(FoldTooLargeError):
        unproved = _find_unproved_recurrence(body)
        if unproved is None:
            return None
        solver_candidates = _generate_solver_candidates(body, *unproved)
    return (
        _refute_commutativity(
            program, body, chain(counterexample.generate_boundary_candidates(body), solver_candidates)
        )
        or unproven
    )


def check_fold_commutativity(program: Program) -> Iterator[Finding]:
    """Yields at most one finding for each fold of `program`, however many of its states are read."""
    order, failed = program.instructions, set()
    folds = [y for y in order if y.op == "fold"]
    differentiated = find_differentiated(order) if folds else set()
    gradient_variables = {y.args[1] for y in order if y.op == "grad"}
    for fold in folds:
        if (fold.args, fold.attrs["steps"]) not in failed:
            finding = _check_fold(program, fold)
            if not finding and fold in differentiated:
                finding = _check_gradient_smoothness(fold) or _check_differentiated_operands(fold, gradient_variables)
            if finding:
                failed.add((fold.args, fold.attrs["steps"]))
                yield finding
