"""Generates random multigraphs and random inputs for a program."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpcompile.ir import InterpreterInputs, Program
from mpcompile.ir.structure_requirements import find_structure_requirements


def _sample_edges(senders: np.ndarray, receivers: np.ndarray, degree: float, rng: np.random.Generator) -> np.ndarray:
    """Returns about `degree` random edges per receiver, each within one graph.

    `senders` and `receivers` are batch vectors. Edges are drawn with replacement, so the result has self-loops,
    duplicates and isolated nodes.
    """
    candidate_edges = np.stack(np.nonzero(senders[:, None] == receivers))
    return candidate_edges[
        :,
        rng.integers(
            max(candidate_edges.shape[1], 1), size=int(degree * len(receivers)) if candidate_edges.size else 0
        ),
    ]


def generate_sample_inputs(
    program: Program, sizes: Sequence[int], degree: float, rng: np.random.Generator, int_bound: int = 1
) -> InterpreterInputs:
    """Returns random inputs for `program`, without parameters, on an unsorted batch of graphs of `sizes` nodes.

    `degree` is the mean in-degree, and integer inputs are in `[0, int_bound)`.
    """
    requirements = find_structure_requirements(program)
    graphs = np.arange(len(sizes))
    batch = {
        name: rng.permutation(np.repeat(graphs, [n and n + extra for n in sizes]))
        for extra, name in enumerate(requirements.node_sets)
    }
    edges = {name: _sample_edges(batch[u], batch[v], degree, rng) for name, (u, v) in requirements.edge_sets.items()}
    feed = InterpreterInputs({name: len(x) for name, x in batch.items()}, edges, batch=batch, num_graphs=len(sizes))
    return add_sample_inputs(program, feed, rng, int_bound)


def add_sample_inputs(
    program: Program, feed: InterpreterInputs, rng: np.random.Generator, int_bound: int = 1
) -> InterpreterInputs:
    """Returns `feed` with a random array for each input of `program`. Integers are in `[0, int_bound)`."""
    inputs = {}
    for x in (program_input.value for program_input in program.inputs if program_input.value.dtype != "domain"):
        shape = (feed.count_input_rows(x.domain), *x.shape) if x.domain else x.shape
        draws = {
            "float": rng.uniform(-1, 1, shape).astype(np.float32),
            "int": rng.integers(int_bound, size=shape),
            "bool": rng.uniform(size=shape) < 0.5,
        }
        inputs[x.attrs["name"]] = np.asarray(draws[x.dtype])
    return replace(feed, inputs=inputs)
