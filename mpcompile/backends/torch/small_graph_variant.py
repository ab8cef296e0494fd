"""Builds a program's variant for small graphs, where call overhead exceeds the work that reordering matmuls saves."""

from typing import NamedTuple

from mpcompile import transforms
from mpcompile.backends.torch import heuristics
from mpcompile.ir import Program, Value
from mpcompile.ir.cost_model import count_row_terms


class SmallGraphVariant(NamedTuple):
    program: Program
    edge_limit: int
    """The total edge count below which the variant is faster."""


def count_operator_calls(program: Program) -> int:
    """Returns the number of instructions of `program` that compute a tensor."""
    return sum(x.op_category != "leaf" and x.dtype != "domain" for x in program.instructions)


def _estimate_row_cost(y: Value) -> int:
    """Returns the cost of one row of `y`, in multiply-adds of a matmul."""
    return count_row_terms(y) if y.op == "contract" else heuristics.ELEMENT_COST * y.row_numel


def _estimate_edge_cost(program: Program) -> int:
    """Returns the cost of `program` per edge, in multiply-adds of a matmul."""
    return sum(_estimate_row_cost(y) for y in program.instructions if y.domain and y.domain.category == "edges")


def list_input_edge_sets(program: Program) -> list[Value]:
    """Returns the input edge sets of `program`, or an empty list if it derives one whose size they do not bound."""
    edge_sets = [x for x in program.instructions if x.category == "edges"]
    return [x for x in edge_sets if x.info.is_input] if all(x.info.is_input or x.info.parent for x in edge_sets) else []


def make_small_graph_variant(program: Program, optimized: Program) -> SmallGraphVariant | None:
    """Returns `program` optimised without moving its matmuls, or None unless that saves many calls over `optimized`."""
    if not list_input_edge_sets(optimized):
        return None
    unreordered = transforms.optimize_program(program, nan_safe=True, move_linear_maps=False)
    saved_calls = count_operator_calls(optimized) - count_operator_calls(unreordered)
    extra_edge_cost = max(_estimate_edge_cost(unreordered) - _estimate_edge_cost(optimized), 1)
    edge_limit = min(saved_calls * heuristics.CALL_COST // extra_edge_cost, heuristics.MAX_SMALL_GRAPH_EDGES)
    is_profitable = saved_calls >= heuristics.MIN_SAVED_CALL_SHARE * count_operator_calls(optimized)
    return (
        SmallGraphVariant(unreordered, edge_limit)
        if is_profitable and edge_limit >= heuristics.MIN_SMALL_GRAPH_EDGES
        else None
    )
