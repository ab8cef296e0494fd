"""A seeded search for a small graph and an input transformation that violate a program's symmetry."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from mpcompile.analysis.counterexample_format import arrays_differ, format_array
from mpcompile.analysis.input_transformations import (
    TestInput,
    Transformation,
    generate_random_inputs,
    is_cheap_to_interpret,
)
from mpcompile.ir import InterpreterInputs, Port, Program, Value, cost_model
from mpcompile.ir.domain import find_input_domains
from mpcompile.ir.traversal import find_dependents, topological_sort

_SAMPLES_PER_GRAPH = 3
_INSTRUCTION_BUDGET = 100_000
"""The maximum number of instructions that one search interprets. 1,000 array elements count as one instruction."""


def _make_undirected(*pairs: tuple[int, int]) -> list[tuple[int, int]]:
    return [edge for u, v in pairs for edge in ((u, v), (v, u))]


_GRAPHS = [
    (2, [(0, 1)]),
    (3, [(0, 2), (1, 2)]),
    (3, _make_undirected((0, 1), (1, 2), (2, 0))),
    (4, [(0, 3), (1, 3), (2, 3)]),
    (4, _make_undirected((0, 1), (1, 2), (2, 3), (3, 0))),
    (5, _make_undirected((0, 1), (0, 2), (0, 3), (1, 2), (3, 4))),
    (6, _make_undirected(*((0, leaf) for leaf in range(1, 6)))),
]

TRANSFORMATIONS_BY_CODE: dict[str, Callable[[TestInput], list[Transformation]]] = {
    **dict.fromkeys(
        ["order-dependent", "unproven-fold", "tie-order", "node-identity"],
        lambda s: [s.reverse_edge_order(), s.reverse_node_order(), s.cycle_edge_order()],
    ),
    "batch-dependent": lambda s: [s.append_graph()],
    "rotation": lambda s: [s.rotate_in_plane(90), s.rotate_in_plane(45), s.rotate_in_plane(45, plane=1)],
    "reflection": lambda s: [s.reflect_first_axis()],
    "translation": lambda s: [s.translate_points()],
    "eigenvector-sign": TestInput.flip_eigenvector_signs,
    "eigenvector-basis": TestInput.rotate_eigenspaces,
}


def _describe_inputs(program: Program, feed: InterpreterInputs) -> str:
    """Returns text that lists the node count, the edges and the input values in `feed`."""
    order = program.instructions
    edges = next(iter(feed.edges.values()), np.zeros((2, 0), int))
    parts = [f"{max(feed.num_nodes.values(), default=0)} nodes"]
    if find_input_domains(order, "edges"):
        parts.append("edges " + " ".join(f"{u}->{v}" for u, v in edges.T))
    parts += [
        f"{x.attrs['name']} = {format_array(feed.inputs[x.attrs['name']], max_rows=6)}"
        for x in order
        if x.op == "input"
    ]
    return ", ".join(parts + ["random weights"] * any(x.op == "param" for x in order))


def _describe_row(port: Port, row_id: np.ndarray) -> str:
    """Returns a phrase such as " at node 2" for row `row_id` of output `port`, or "" for a per-graph output."""
    domain = port.value.domain
    if len(row_id) == 2:
        return f" on edge {row_id[0]}->{row_id[1]}"
    if domain is None or domain.category == "graphs":
        return ""
    return f" at {'edge' if domain.category == 'edges' else 'node'} {row_id[0]}"


def _describe_difference(test_input: TestInput, port: Port, transformation: Transformation) -> str | None:
    """Returns text that describes how `transformation` changes output `port`, or None if it is unchanged."""
    (row_ids, before), (new_row_ids, after) = (
        test_input.evaluate_output(port, x) for x in (Transformation("", test_input.feed), transformation)
    )
    if arrays_differ(row_ids, new_row_ids):
        old, new = (" ".join(f"{u}->{v}" for u, v in edges) or "no edge" for edges in (row_ids, new_row_ids))
        return f"`{port.name}` covers {old}; {transformation.description}, it covers {new}"
    rows = [
        i
        for i in range(len(row_ids))
        if np.isfinite([before[i], after[i]]).all() and arrays_differ(before[i], after[i])
    ]
    if not rows:
        return None
    old, new = format_array(before[rows[0]], after[rows[0]]), format_array(after[rows[0]], before[rows[0]])
    inverse_suffix = "" if port.geometric_type == "plain" or transformation.original_rows else " once moved back"
    row_suffix = (
        " there" if transformation.original_rows and row_ids.shape[1] and _describe_row(port, row_ids[0]) else ""
    )
    old_result = f"`{port.name}` is {old}{_describe_row(port, row_ids[rows[0]])}"
    return f"{old_result}; {transformation.description}, it is {new}{row_suffix}{inverse_suffix}"


def _generate_test_inputs(program: Program) -> Iterator[TestInput]:
    """Yields seeded random inputs for `program` on each graph of `_GRAPHS`."""
    rng = np.random.default_rng(0)
    for node_count, edges in _GRAPHS:
        for sample_index in range(_SAMPLES_PER_GRAPH):
            yield TestInput(
                program,
                generate_random_inputs(
                    program, node_count, np.array(edges).T, rng, feature_bound=(3, 2, 5)[sample_index]
                ),
                rng,
            )


def find_counterexample(program: Program, code: str, faulty_value: Value) -> str | None:
    """Returns the text of a counterexample for `code` on the first output that depends on `faulty_value`, or None."""
    reached = find_dependents(program.instructions, {faulty_value})
    port = next((port for port in program.outputs if port.value in reached), None)
    if port is None or code not in TRANSFORMATIONS_BY_CODE or any(p.value.domain for p in program.parameters):
        return None
    program = replace(program, outputs=(port,), parameters=tuple(replace(p, update=None) for p in program.parameters))
    if not is_cheap_to_interpret(program):
        return None
    order = topological_sort([port.value])
    cost = 2 * len(order) + cost_model.estimate_numel(order, 6) // 1000 + cost_model.estimate_flops(order, 6) // 20_000
    total_cost = 0
    for test_input in _generate_test_inputs(program):
        try:
            for transformation in TRANSFORMATIONS_BY_CODE[code](test_input):
                total_cost += cost
                if total_cost > _INSTRUCTION_BUDGET:
                    return None
                if difference := _describe_difference(test_input, port, transformation):
                    return f"with {_describe_inputs(program, test_input.feed)}, {difference}"
        except IndexError:
            continue  # A random lookup key was out of bounds.
    return None
