"""Decides whether a model's expressiveness is bounded by the 1-dimensional Weisfeiler-Leman test (1-WL).

The test here is colour refinement that starts from all inputs, follows edges in both directions and marks self-loops.
In evaluation mode, a bounded model gives the same results on graphs that the test cannot distinguish.
"""

from dataclasses import dataclass, replace

import numpy as np

from mpcompile.analysis.counterexample_format import arrays_differ
from mpcompile.analysis.defaults import generalize_optional_inputs
from mpcompile.analysis.driver import AnalysisResult
from mpcompile.analysis.input_transformations import generate_random_inputs, is_cheap_to_interpret
from mpcompile.ir import Program
from mpcompile.ir.interpret import evaluate_values

_COLOUR_PRESERVING_OPS = """input param const nodes graphs edges src dst batch ids self_loops place reverse filter
origin pairs radius knn gather reduce count mean peak softmax kth rank fold spread table_rows as_rows as_table
checked grad"""
"""The ops, other than row-wise ones, that give rows of the same colour the same result."""
_NUMBERING_CODES = ("order-dependent", "unproven-fold", "tie-order", "node-identity", "batch-dependent")
_OP_DISPLAY_NAMES = {
    "match": "`opposite`, or `carry` between unrelated sets",
    **dict.fromkeys(["eigenvectors", "eigenvalues"], "`laplacian_eigen`"),
}
_CYCLE, _TRIANGLES = (1, 2, 3, 4, 5, 0), (1, 2, 0, 4, 5, 3)
"""The successor of each node in two graphs that colour refinement cannot distinguish."""


@dataclass(frozen=True)
class ExpressivenessBound:
    holds: bool | None
    """Whether the model is bounded by 1-WL, or None if that is undecided."""
    reason: str


def _evaluate_on_cycles(program: Program, successors: tuple[int, ...]) -> list[np.ndarray]:
    """Returns the row-sorted outputs of `program` with constant features on the undirected graph of `successors`."""
    one_way = np.array([range(6), successors])
    feed = generate_random_inputs(program, 6, np.hstack([one_way, one_way[::-1]]), np.random.default_rng(0))
    feed = replace(feed, inputs={name: np.full_like(x, x.dtype.kind == "f") for name, x in feed.inputs.items()})
    values = [port.value for port in program.outputs if port.value.domain]
    return [np.sort(x, 0) for x in evaluate_values(values, feed)]


def _distinguishes_cycle_from_triangles(program: Program) -> bool:
    try:
        pairs = list(zip(_evaluate_on_cycles(program, _CYCLE), _evaluate_on_cycles(program, _TRIANGLES), strict=True))
    except IndexError:  # These inputs produce an out-of-bounds table lookup.
        return False
    return any(np.isfinite(x).all() and np.isfinite(y).all() and arrays_differ(x, y) for x, y in pairs)


def check_1wl_bound(program: Program, analysis_result: AnalysisResult) -> ExpressivenessBound:
    """Returns whether `program` is at most as expressive as 1-WL, with the reason."""
    codes = {x.code for x in analysis_result.diagnostics} | {x.code for x in analysis_result.suppressed_errors}
    if codes.intersection(_NUMBERING_CODES):
        return ExpressivenessBound(None, "its results may depend on how nodes and edges are numbered")
    values = generalize_optional_inputs(program).specialize_mode(False).instructions
    unbounded_ops = (
        y.op for y in values if y.op_category not in ("element", "row") and y.op not in _COLOUR_PRESERVING_OPS.split()
    )
    op_names = " and ".join(dict.fromkeys(_OP_DISPLAY_NAMES.get(op, f"`{op}`") for op in unbounded_ops))
    if not op_names:
        return ExpressivenessBound(
            True, "graphs that colour refinement on their inputs cannot tell apart get the same results"
        )
    if is_cheap_to_interpret(program) and _distinguishes_cycle_from_triangles(program):
        return ExpressivenessBound(
            False, f"it uses {op_names}, and with random weights it tells a 6-cycle from two triangles"
        )
    return ExpressivenessBound(None, f"it uses {op_names}, which may see more than colour refinement does")
