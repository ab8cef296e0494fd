"""Generates small random inputs for a program, and the transformations under which it must be equivariant."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mpcompile.analysis.counterexample_format import format_array
from mpcompile.analysis.equivariance.abstract_interpreter import find_eigenvector_sources
from mpcompile.ir import InterpreterInputs, Port, Program, Value, cost_model, make
from mpcompile.ir import build as b
from mpcompile.ir.domain import find_input_domains
from mpcompile.ir.interpret import evaluate_values
from mpcompile.ir.tolerances import EIGEN_TOLERANCE
from mpcompile.ir.traversal import topological_sort
from mpcompile.ir.value import Category
from mpcompile.ir.verify import collect_all_values

Random = np.random.Generator


def _find_domains(program: Program, category: Category) -> list[Value]:
    """Returns the input domains of `program` that have `category`, including those of unused inputs."""
    return find_input_domains(topological_sort([*program.roots, *(port.value for port in program.inputs)]), category)


def _get_tensor_inputs(program: Program) -> list[Port]:
    return [port for port in program.inputs if port.value.dtype != "domain"]


def is_cheap_to_interpret(program: Program) -> bool:
    """Returns whether the interpreter can run `program` on a small complete graph in little time and memory."""
    values = collect_all_values(program)
    return cost_model.estimate_numel(values, 36) <= 2**25 and cost_model.estimate_flops(values, 36) <= 2**30


def generate_random_inputs(
    program: Program, node_count: int, edges: np.ndarray, rng: Random, feature_bound: int = 3
) -> InterpreterInputs:
    """Returns random features and weights for `program` on the graph with `node_count` nodes and `edges`.

    Float features are integers below `feature_bound`, so that ties occur.
    """
    feed = InterpreterInputs(
        {x.attrs["name"]: node_count for x in _find_domains(program, "nodes")},
        {x.attrs["name"]: edges for x in _find_domains(program, "edges")},
    )
    inputs = {}
    for port in _get_tensor_inputs(program):
        x = port.value
        shape = ((feed.count_input_rows(x.domain),) if x.domain else ()) + x.shape
        inputs[x.attrs["name"]] = rng.integers(0, feature_bound if x.dtype == "float" else 2, shape).astype(
            b.NUMPY_TYPES[x.dtype]
        )
    weights = {
        p.key: rng.normal(0, max(p.value.shape[-1:], default=1) ** -0.5, p.value.shape) + 2 * (not p.trainable)
        for p in program.parameters
    }
    return replace(feed, inputs=inputs, parameters=weights)


@dataclass(frozen=True)
class Transformation:
    """A group action applied to a test input: the transformed inputs, and the means to map outputs back."""

    description: str
    feed: InterpreterInputs
    overrides: Mapping[Value, Any] = field(default_factory=dict)
    """Eigenvectors that replace those that the interpreter would compute."""
    original_rows: Mapping[Value, np.ndarray] = field(default_factory=dict)
    """For each domain, the index that each row had before the transformation, or -1 for a new row."""
    invert_output: Callable[[Port, np.ndarray], np.ndarray] = lambda port, array: array
    """Maps an output array back to the coordinate frame of the untransformed input."""


@dataclass(frozen=True)
class TestInput:
    """A program with concrete inputs. Its methods build transformations of those inputs and evaluate outputs."""

    program: Program
    feed: InterpreterInputs
    rng: Random

    def _permute_inputs(self, original_rows: Mapping[Value, np.ndarray]) -> InterpreterInputs:
        """Returns the inputs with the rows of each domain reordered by its permutation in `original_rows`."""
        feed = self.feed
        edges, batch, inputs = dict(feed.edges), dict(feed.batch), dict(feed.inputs)
        for domain, permutation in original_rows.items():
            name = domain.attrs["name"]
            if domain.category == "nodes":
                batch[name] = feed.get_batch(name)[permutation]
            else:
                endpoints = zip(domain.endpoints, feed.edges[name][:, permutation], strict=True)
                edges[name] = np.stack(
                    [np.argsort(original_rows[endpoint])[row_indices] for endpoint, row_indices in endpoints]
                )
        for x in (port.value for port in _get_tensor_inputs(self.program)):
            if x.domain in original_rows:
                inputs[x.attrs["name"]] = inputs[x.attrs["name"]][original_rows[x.row_domain]]
        return replace(feed, edges=edges, batch=batch, inputs=inputs)

    def _make_permutation(
        self, description: str, permute_nodes: Callable[[int], Any], permute_edges: Callable[[int], Any]
    ) -> Transformation:
        """Returns a permutation of the inputs. `permute_nodes` and `permute_edges` map a row count to a row order."""
        original_rows = {x: permute_nodes(self.feed.count_input_rows(x)) for x in _find_domains(self.program, "nodes")}
        original_rows |= {x: permute_edges(self.feed.count_input_rows(x)) for x in _find_domains(self.program, "edges")}
        return Transformation(description, self._permute_inputs(original_rows), original_rows=original_rows)

    def reverse_edge_order(self) -> Transformation:
        return self._make_permutation("with the edges listed in reverse", np.arange, lambda n: np.arange(n)[::-1])

    def cycle_edge_order(self) -> Transformation:
        return self._make_permutation("with the last edge listed first", np.arange, lambda n: np.roll(np.arange(n), 1))

    def reverse_node_order(self) -> Transformation:
        return self._make_permutation("with the nodes numbered in reverse", lambda n: np.arange(n)[::-1], np.arange)

    def permute_randomly(self) -> Transformation:
        return self._make_permutation("renumbered at random", self.rng.permutation, self.rng.permutation)

    def append_graph(self) -> Transformation:
        """Returns the transformation that appends a second, random graph to the batch."""
        feed, size = self.feed, 3
        second_graph = generate_random_inputs(
            self.program, size, self.rng.integers(0, size, (2, 4)), self.rng, feature_bound=9
        )
        edges = {}
        for x in _find_domains(self.program, "edges"):
            name, offsets = x.attrs["name"], [[feed.count_input_rows(end)] for end in x.endpoints]
            edges[name] = np.hstack([feed.edges[name], second_graph.edges[name] + offsets])
        per_row_inputs = [port.value.attrs["name"] for port in _get_tensor_inputs(self.program) if port.value.domain]
        batched = replace(
            feed,
            num_nodes={name: count + size for name, count in feed.num_nodes.items()},
            edges=edges,
            inputs={
                **feed.inputs,
                **{name: np.concatenate([feed.inputs[name], second_graph.inputs[name]]) for name in per_row_inputs},
            },
            batch={name: np.r_[feed.get_batch(name), [feed.num_graphs] * size] for name in feed.num_nodes},
            num_graphs=feed.num_graphs + 1,
        )
        domains = [b.graphs(), *_find_domains(self.program, "nodes"), *_find_domains(self.program, "edges")]
        counts = {x: (feed.count_input_rows(x), batched.count_input_rows(x)) for x in domains}
        original_rows = {x: np.r_[np.arange(old), np.full(new - old, -1)] for x, (old, new) in counts.items()}
        return Transformation("beside a second graph", batched, original_rows=original_rows)

    def _apply_isometry(
        self, description: str, make_matrix: Callable[[int], np.ndarray], translation_scale: float = 0
    ) -> Transformation:
        """Returns the transformation that multiplies points and vectors by the orthogonal `make_matrix(size)`.

        Points are then translated by `translation_scale * [1, 2, ...]`.
        """
        ports = [
            port for port in (*self.program.inputs, *self.program.outputs) if port.geometric_type in ("point", "vector")
        ]
        matrices = {size: make_matrix(size) for size in sorted({port.value.shape[-1] for port in ports})}

        def get_offset(port: Port) -> np.ndarray:
            return translation_scale * (port.geometric_type == "point") * np.arange(1, port.value.shape[-1] + 1)

        def invert_output(port: Port, array: np.ndarray) -> np.ndarray:
            return (array - get_offset(port)) @ matrices[array.shape[-1]] if port in ports else array

        inputs = dict(self.feed.inputs)
        for port in (port for port in ports if port in self.program.inputs):
            name = port.value.attrs["name"]
            inputs[name] = inputs[name] @ matrices[port.value.shape[-1]].T + get_offset(port)
        return Transformation(description, replace(self.feed, inputs=inputs), invert_output=invert_output)

    def rotate_in_plane(self, degrees: int, plane: int = 0) -> Transformation:
        """Returns the rotation of all points and vectors by `degrees` from axis `plane` towards axis `plane + 1`."""
        description = f"turned by {degrees}° from axis {plane} towards axis {plane + 1}"
        return self._apply_isometry(description, lambda size: _make_rotation_matrix(size, [plane, plane + 1], degrees))

    def rotate_randomly(self) -> Transformation:
        def sample_rotation(size: int) -> np.ndarray:
            matrix = np.linalg.qr(self.rng.normal(size=(size, size)))[0]
            return np.asarray(matrix * np.r_[np.sign(np.linalg.det(matrix)), np.ones(size - 1)])

        return self._apply_isometry("turned at random", sample_rotation)

    def reflect_first_axis(self) -> Transformation:
        return self._apply_isometry(
            "with the first coordinate negated", lambda size: np.diag([-1.0] + [1.0] * (size - 1))
        )

    def translate_points(self) -> Transformation:
        sizes = [port.value.shape[-1] for port in self.program.inputs if port.geometric_type == "point"]
        return self._apply_isometry(
            f"shifted by {format_array(np.arange(1, max(sizes, default=3) + 1))}", np.eye, translation_scale=1
        )

    @cached_property
    def _eigenvectors(self) -> dict[Value, np.ndarray]:
        sources = find_eigenvector_sources(self.program)
        return dict(zip(sources, evaluate_values(sources, self.feed), strict=True))

    def _transform_eigenvectors(self, description: str, source: Value, matrix: np.ndarray) -> Transformation:
        """Returns the transformation that right-multiplies the eigenvectors `source` by the orthogonal `matrix`."""

        def invert_output(port: Port, array: np.ndarray) -> np.ndarray:
            return (
                array @ matrix.T
                if port.geometric_type == "eigenvector" and _has_columns_of(port.value, source)
                else array
            )

        return Transformation(
            description, self.feed, {source: self._eigenvectors[source] @ matrix}, invert_output=invert_output
        )

    def flip_eigenvector_signs(self) -> list[Transformation]:
        """Returns one transformation that negates a column, for the first four columns of each eigenvector source."""
        return [
            self._transform_eigenvectors(
                f"with eigenvector {column} negated", x, np.diag(1 - 2 * np.eye(x.shape[-1])[column])
            )
            for x in self._eigenvectors
            for column in range(min(x.shape[-1], 4))
        ]

    def rotate_eigenspaces(self) -> list[Transformation]:
        """Returns transformations that each rotate two adjacent eigenvectors with the same eigenvalue by 30°.

        The inputs must hold one graph. Any two columns of an eigenvector input are assumed to share an eigenvalue.
        """
        transformations = []
        for x in self._eigenvectors:
            values, size = np.ones(x.shape[-1]), x.shape[-1]
            if x.op == "eigenvectors":
                values = evaluate_values([make("eigenvalues", x.args[0], b.graphs(), **x.attrs)], self.feed)[0][0]
            for i in [i for i in range(size - 1) if values[i] and abs(values[i] - values[i + 1]) < EIGEN_TOLERANCE][:2]:
                eigenvalue_clause = (
                    f"which share the eigenvalue {format_array(values[i])}"
                    if x.op != "input"
                    else "if they share an eigenvalue"
                )
                transformations.append(
                    self._transform_eigenvectors(
                        f"with eigenvectors {i} and {i + 1}, {eigenvalue_clause}, turned by 30°",
                        x,
                        _make_rotation_matrix(size, [i, i + 1], 30),
                    )
                )
        return transformations

    def evaluate_output(self, port: Port, transformation: Transformation) -> tuple[np.ndarray, np.ndarray]:
        """Returns (row ids, values) of output `port` under `transformation`, mapped back to the original input.

        A row id is the original row index, or the original endpoints for a derived edge set. Rows are sorted by id, and
        those that the transformation added are dropped.
        """
        y = port.value
        domain = y if y.dtype == "domain" else y.domain
        if domain is None:
            return np.zeros((1, 0), int), transformation.invert_output(
                port, evaluate_values([y], transformation.feed, transformation.overrides)[0]
            )[None]
        rows, result = evaluate_values([domain, y], transformation.feed, transformation.overrides)
        values = np.zeros(rows.size) if y is domain else transformation.invert_output(port, result)

        def get_original_rows(row_domain: Value, row_indices: np.ndarray) -> np.ndarray:
            return (
                transformation.original_rows[row_domain][row_indices]
                if row_domain in transformation.original_rows
                else row_indices
            )

        is_derived = domain.category == "edges" and not domain.info.is_input
        columns = (
            list(map(get_original_rows, domain.endpoints, rows.edges))
            if is_derived
            else [get_original_rows(domain, np.arange(rows.size))]
        )
        row_ids = np.stack(columns, 1)
        contents = np.asarray(values, float).reshape(rows.size, y.row_numel).round(5)
        order = [i for i in np.lexsort(np.hstack([row_ids, contents]).T[::-1]) if row_ids[i].min() >= 0]
        return row_ids[order], values[order]


def _has_columns_of(y: Value, source: Value) -> bool:
    """Returns whether `y` depends on the eigenvectors `source` and has the same number of columns."""
    return y.shape[-1:] == source.shape[-1:] and source in topological_sort([y])


def _make_rotation_matrix(size: int, plane: list[int], degrees: int) -> np.ndarray:
    """Returns the rotation by `degrees` in the two axes `plane`, or the identity if `size` has no such axes."""
    matrix = np.eye(size)
    cos, sin = np.cos(np.radians(degrees)).round(15), np.sin(np.radians(degrees)).round(15)
    if plane[1] < size:
        matrix[np.ix_(plane, plane)] = [[cos, -sin], [sin, cos]]
    return matrix
