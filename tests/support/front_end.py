"""Helpers for language tests, which elaborate spec text and run it in the reference interpreter."""

import textwrap

import numpy as np
import pytest

from mpcompile.diagnostics import SpecError
from mpcompile.elaborate import Instance, Source, instantiate, load_module, read_imported_source
from mpcompile.ir import InterpreterInputs
from mpcompile.ir.interpret import interpret_program

# Two graphs and an empty third. Node 4 has no incoming edge; the edge 0 -> 1 and the self-loop at 2 are duplicated.
EDGES = np.array([[0, 0, 2, 3, 1, 2, 2, 4, 1, 5, 6, 3], [1, 1, 1, 1, 0, 2, 2, 0, 3, 6, 5, 0]])
SRC, DST = EDGES
BATCH = np.array([0, 0, 0, 0, 0, 1, 1])
NUM_NODES = len(BATCH)


def load_text_module(text, **files):
    """Returns the module of the spec `text`. `files` maps importable module names to their text."""

    def load_source(name, importer):
        return Source(f"{name}.mp", files[name]) if name in files else read_imported_source(name, importer)

    return load_module(Source("spec.mp", textwrap.dedent(text).lstrip("\n")), load_source)


def elaborate_text(text, *args, **kwargs):
    """Returns the IR program of the last declaration in `text`, with the hyperparameters `args` and `kwargs`."""
    module = load_text_module(text)
    return instantiate(Instance(module, list(module.declarations)[-1], args, kwargs))


def collect_diagnostics(text, *args, **kwargs):
    """Asserts that elaborating `text` raises `SpecError`, and returns the diagnostics of that error."""
    with pytest.raises(SpecError) as caught:
        elaborate_text(text, *args, **kwargs)
    return caught.value.diagnostics


def get_parameter_keys(program):
    return [parameter.key for parameter in program.parameters]


def make_interpreter_inputs(inputs, weights=None, edges=EDGES, **options):
    """Returns the interpreter inputs for `inputs` and `weights` on the batch of three graphs above."""
    return InterpreterInputs(
        {"node": NUM_NODES}, {"edges": edges}, inputs, weights or {}, {"node": BATCH}, 3, **options
    )


def interpret_text(text, weights=None, **inputs):
    """Interprets the last declaration in `text`, and returns its only output or a dict of its outputs."""
    outputs = interpret_program(elaborate_text(text), make_interpreter_inputs(inputs, weights))
    return next(iter(outputs.values())) if len(outputs) == 1 else outputs


def sample_normal(*shape, seed=0):
    """Returns a standard normal array of `shape` that depends only on `shape` and `seed`."""
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)
