"""Checks the symmetries of a spec, statically with the analyses and empirically in the reference interpreter."""

from dataclasses import replace
from textwrap import dedent

import numpy as np

from mpcompile.analysis import analyze_program
from mpcompile.analysis.equivariance.abstract_interpreter import find_eigenvector_sources, get_spatial_ports
from mpcompile.analysis.input_transformations import TestInput, Transformation, generate_random_inputs
from mpcompile.elaborate import Instance, Source, instantiate, load_module, read_imported_source


def elaborate_last_model(text, file="spec.mp"):
    """Returns the IR program of the last model in `text`."""
    module = load_module(Source(file, dedent(text)), read_imported_source)
    return instantiate(Instance(module, [name for name, x in module.declarations.items() if x.keyword == "model"][-1]))


def lint_text(text):
    return analyze_program(elaborate_last_model(text)).diagnostics


def list_analysis_errors(program):
    return [d for d in analyze_program(program).diagnostics if d.severity == "error"]


def get_counterexample(diagnostic):
    """Returns the text of the counterexample note of `diagnostic`, or None."""
    return dict(diagnostic.notes).get("counterexample")


def _make_undirected_edges(*pairs):
    return np.array([edge for u, v in pairs for edge in ((u, v), (v, u))]).T


def generate_test_inputs(program, seed, jitter=False):
    """Yields test inputs for `program`: a multigraph with self-loops and isolated nodes, then a symmetric graph.

    The features have ties in both, unless `jitter` adds noise to them.
    """
    rng = np.random.default_rng(seed)
    symmetric = [
        (4, _make_undirected_edges((0, 1), (1, 2), (2, 3), (3, 0))),
        (4, _make_undirected_edges((0, 1), (0, 2), (0, 3))),
        (3, _make_undirected_edges((0, 1), (1, 2), (2, 0))),
    ]
    for node_count, edges in [(6, rng.integers(0, 5, (2, 9))), symmetric[seed % 3]]:
        feed = generate_random_inputs(program, node_count, edges, rng)
        if jitter:
            feed.inputs.update(
                {name: x + rng.normal(size=x.shape) for name, x in feed.inputs.items() if x.dtype == float}
            )
        for port in get_spatial_ports(program):
            if port in program.inputs:
                # Noise prevents equal lengths, whose comparison rounding would decide. Two rows still coincide.
                feed.inputs[port.name] = feed.inputs[port.name] + rng.normal(size=feed.inputs[port.name].shape)
                feed.inputs[port.name][1] = feed.inputs[port.name][0]
        yield TestInput(program, feed, rng)


def _generate_transformations(test_input):
    """Yields the symmetry name and the transformation for each symmetry that applies to `test_input`."""
    yield "renumbering", test_input.permute_randomly()
    yield "batch", test_input.append_graph()
    if get_spatial_ports(test_input.program):
        yield "rotation", test_input.rotate_randomly()
        yield "reflection", test_input.reflect_first_axis()
        yield "translation", test_input.translate_points()
    if find_eigenvector_sources(test_input.program):
        yield from (("eigenvector-sign", transformation) for transformation in test_input.flip_eigenvector_signs())
        yield from (("eigenvector-basis", transformation) for transformation in test_input.rotate_eigenspaces())


def _is_output_changed(test_input, port, before, transformation):
    """Returns whether the output `port` under `transformation` differs from `before`, ignoring non-finite elements."""
    (rows, old), (new_rows, new) = before, test_input.evaluate_output(port, transformation)
    if not np.array_equal(rows, new_rows):
        return True
    old, new = np.asarray(old, float), np.asarray(new, float)
    defined = np.isfinite(old) & np.isfinite(new)
    scale = 1 + np.abs(old[defined]).max(initial=0)
    return bool((np.abs(old[defined] - new[defined]) > 1e-5 * scale).any())


def find_broken_symmetries(program, seeds=(0,), training=False, jitter=False):
    """Returns the names of the symmetries whose transformations change an output of `program` in the interpreter."""
    broken = set()
    for test_input in (test_input for seed in seeds for test_input in generate_test_inputs(program, seed, jitter)):
        test_input = replace(test_input, feed=replace(test_input.feed, training=training))
        before = [test_input.evaluate_output(port, Transformation("", test_input.feed)) for port in program.outputs]
        for symmetry, transformation in _generate_transformations(test_input):
            # In training, random samples depend on row indices, and batch statistics depend on the batch.
            if symmetry not in broken and not (training and symmetry in ("renumbering", "batch")):
                pairs = zip(program.outputs, before, strict=True)
                broken |= {
                    symmetry
                    for port, original in pairs
                    if _is_output_changed(test_input, port, original, transformation)
                }
    return broken
