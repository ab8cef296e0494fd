"""Compares every back end with the reference interpreter on one fuzzed spec.

Every spec runs forward on every back end, on a batch with edges and on a degenerate one, and its outputs and updated
buffers are compared with the interpreter's. Options that would need another compilation are sampled from the seed: see
`FuzzSettings`.
"""

import contextlib
import random
import warnings
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnxruntime
import torch

from mpcompile.backends.common.runtime.heuristics import Heuristics
from mpcompile.backends.heuristics import GraphSizeLimit
from mpcompile.backends.llvm import heuristics, jit
from mpcompile.backends.onnx import build_model
from mpcompile.backends.torch import heuristics as torch_heuristics
from mpcompile.export.input_conversion import get_onnx_inputs, get_program_arguments
from mpcompile.export.sample_inputs import generate_sample_inputs
from mpcompile.ir.interpret import evaluate_values, interpret_program
from tests.fuzz.generator import ALLOWED_CODES, NUM_KEYS, generate_spec, is_wide
from tests.support.backends import BACKENDS, Backend, build_standalone_module
from tests.support.onnx_variants import VARIANTS

GRAPHS = (([6], 2.5), ([3, 1, 0, 5], 2), ([4, 4], 1), ([2], 9), ([9, 0], 3))
DEGENERATE_GRAPHS = (([3], 0), ([1], 2), ([0], 0), ([2, 1], 0))
LARGER_GRAPHS = (([40, 0, 23], 4), ([131], 2), ([24, 30], 40))
"""Each entry holds the node counts of the graphs of a batch, and their mean degree."""
FINITE_DIFFERENCE_STEP = 1e-6
TOLERANCES = {torch.float64: (1e-9, 1e-5), torch.float32: (2e-4, 2e-3)}
"""The tolerances for values and for directional derivatives, by dtype."""


class FuzzSettings(NamedTuple):
    """The options of one seed, sampled independently."""

    training: bool
    """True for half of the specs. ONNX always runs in evaluation mode."""
    use_defaults: bool
    """Whether to omit the inputs that have a default. True for a third of the specs."""
    derivative_order: int
    """The highest derivative to compare with finite differences: at least 1 for 1 spec in 8, and 2 for 1 in 40."""
    dtype: torch.dtype
    """The kernels' dtype: float32 or float64, and float64 for second derivatives. The eager back end runs in both."""
    use_large_plans: bool
    """Whether the kernels and the eager back end use their plans for large graphs. True for half of the specs."""
    cpu_features: str | None
    """The vector instruction set: the host's (None), AVX or NEON, each for a third of the specs."""
    onnx_variant: str
    """A key of `VARIANTS`."""
    has_large_batch: bool
    """Whether to add a batch of several tiles, with a sparse `x` half of the time. True for 1 in 8 and for wide specs.
    """
    unfuse_matmuls: bool
    """Whether the small-graph plan runs matmuls as extern kernels. True for half of the specs."""


def sample_settings(seed):
    rng = random.Random(f"settings {seed}")
    [order] = rng.choices((0, 1, 2), (35, 4, 1))
    return FuzzSettings(
        training=seed % 2 == 0,
        use_defaults=seed % 3 == 0,
        derivative_order=order,
        dtype=torch.float64 if order == 2 else rng.choice(list(TOLERANCES)),
        use_large_plans=rng.random() < 0.5,
        cpu_features=rng.choice((None, "+avx,+sse2", "+neon")),
        onnx_variant=rng.choice(list(VARIANTS)),
        has_large_batch=rng.random() < 1 / 8 or is_wide(seed),
        unfuse_matmuls=rng.random() < 0.5,
    )


def assert_close_scaled(actual, expected, tolerance, label):
    """Asserts that `actual` is within `tolerance` of `expected`, scaled by the largest finite magnitude if over 1."""
    actual = np.asarray(actual.detach() if isinstance(actual, torch.Tensor) else actual, float)
    expected = np.asarray(expected, float)
    assert actual.shape == expected.shape, f"{label}: shape {actual.shape}, not {expected.shape}"
    tolerance *= max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
    if not (np.isfinite(expected).all() and (np.abs(actual - expected) <= tolerance).all()):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=label)


class ReferenceRun:
    """The interpreter's results for `program` on the batch `feed`, and checks of a module against them."""

    def __init__(self, program, feed, seed):
        self.program, self.feed, self.seed = program, feed, seed
        self.trainable_keys = [p.key for p in program.parameters if p.trainable]
        leaves = feed.inputs | {key: feed.parameters[key] for key in self.trainable_keys}
        self.leaves = {name: np.asarray(x, float) for name, x in leaves.items() if x.dtype.kind == "f"}
        self.outputs, rng = interpret_program(program, feed), np.random.default_rng(seed)
        floats = [port.name for port in program.outputs if port.value.dtype == "float"]
        self.cotangents = {name: rng.normal(size=self.outputs[name].shape) for name in floats}
        self.direction = {name: rng.normal(size=x.shape) for name, x in self.leaves.items()}
        self.arguments = {**get_program_arguments(program, feed), **feed.parameters}

    @cached_property
    def buffers(self):
        """The expected values of the updated buffers after one call, by key."""
        updated = [p for p in self.program.specialize_mode(self.feed.training).parameters if p.update]
        return dict(zip([p.key for p in updated], evaluate_values([p.update for p in updated], self.feed), strict=True))

    def perturb_leaves(self, step, names):
        """Returns the differentiable arrays, with those in `names` moved by `step` along their random direction."""
        return {name: x + step * self.direction[name] * (name in names) for name, x in self.leaves.items()}

    def compute_loss(self, leaves):
        """Returns the interpreter's scalar test loss, with `leaves` replacing inputs and parameters by name."""
        feed = self.feed
        inputs, weights = (
            {k: leaves.get(k, x) for k, x in arrays.items()} for arrays in (feed.inputs, feed.parameters)
        )
        outputs = interpret_program(self.program, replace(feed, inputs=inputs, parameters=weights))
        return sum((np.sin(outputs[name]) * g).sum() for name, g in self.cotangents.items())

    @cached_property
    def directional_derivatives(self):
        """Leaf names with the loss's finite difference along them: per input, and for all parameters together."""
        groups = [[name] for name in self.leaves if name not in self.trainable_keys] + [self.trainable_keys]
        losses = (
            [
                self.compute_loss(self.perturb_leaves(step, names))
                for step in (FINITE_DIFFERENCE_STEP, -FINITE_DIFFERENCE_STEP)
            ]
            for names in groups
        )
        return [
            (names, (after - before) / (2 * FINITE_DIFFERENCE_STEP))
            for names, (after, before) in zip(groups, losses, strict=True)
        ]

    def call_module(self, module, dtype, leaves):
        """Calls `module` in `dtype`, and returns its outputs by name and its state after the call.

        `leaves` replace inputs and parameters by name.
        """
        arguments = {name: torch.tensor(x) if isinstance(x, np.ndarray) else x for name, x in self.arguments.items()}
        arguments |= {
            name: x.to(dtype) for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()
        }
        arguments |= leaves
        state = {key: arguments.pop(key) for key in self.feed.parameters}
        torch.default_generator.manual_seed(self.seed)
        outputs = torch.func.functional_call(module, state, (), arguments)
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        return dict(zip((port.name for port in self.program.outputs), outputs, strict=True)), state

    def check_values(self, module, dtype, requires_grad=False):
        """Asserts that the outputs and buffers of `module` match. `requires_grad` selects the training forward pass."""
        outputs, state = self.call_module(
            module, dtype, _make_leaf_tensors(self.leaves, dtype) if requires_grad else {}
        )
        for actual, expected in ((outputs, self.outputs), (state, self.buffers)):
            for name, y in expected.items():
                assert_close_scaled(actual[name], y, TOLERANCES[dtype][0], f"{name} in {dtype}")

    def compute_gradient(self, module, arrays, dtype=torch.float64, create_graph=False):
        """Returns `arrays` as leaf tensors, and the gradient of the test loss of `module` for each, both by name."""
        leaves = _make_leaf_tensors(arrays, dtype)
        outputs, _ = self.call_module(module, dtype, leaves)
        # The term in the leaves keeps the graph alive when no output depends on them. Its gradient is 0.
        loss = sum((outputs[name].sin() * torch.tensor(g)).sum() for name, g in self.cotangents.items())
        loss = loss + sum((0 * x * x).sum() for x in leaves.values())
        actual = torch.autograd.grad(loss, list(leaves.values()), create_graph=create_graph)
        return leaves, dict(zip(leaves, actual, strict=True))

    def project_gradient(self, gradient, names):
        """Returns the inner product of `gradient` with the random direction, over the leaves in `names`."""
        return sum((gradient[name] * torch.tensor(self.direction[name])).sum() for name in names)

    def check_gradient(self, module, dtype):
        gradient = self.compute_gradient(module, self.leaves, dtype)[1]
        for names, derivative in self.directional_derivatives:
            assert_close_scaled(
                self.project_gradient(gradient, names),
                derivative,
                TOLERANCES[dtype][1],
                f"the derivative by {names} in {dtype}",
            )

    def check_second_derivative(self, module):
        """Asserts that the Hessian-vector product of `module` matches finite differences of its gradient."""
        leaves, first = self.compute_gradient(module, self.leaves, create_graph=True)
        for name, actual in self.compute_gradient(module, self.leaves)[1].items():
            assert_close_scaled(actual, first[name].detach(), 1e-8, f"the plain gradient by {name}")
        second = torch.autograd.grad(self.project_gradient(first, leaves), list(leaves.values()))
        after, before = (
            self.compute_gradient(module, self.perturb_leaves(step, leaves))[1]
            for step in (FINITE_DIFFERENCE_STEP, -FINITE_DIFFERENCE_STEP)
        )
        for name, actual in zip(leaves, second, strict=True):
            assert_close_scaled(
                actual,
                (after[name] - before[name]) / (2 * FINITE_DIFFERENCE_STEP),
                1e-4,
                f"the second derivative by {name}",
            )

    def check_module(self, module, dtype, order):
        """Asserts that the values of `module` and its derivatives up to `order` match the reference."""
        self.check_values(module, dtype, requires_grad=order > 0)
        if order > 0:
            self.check_gradient(module, dtype)
        if order > 1 and dtype == torch.float64:
            self.check_second_derivative(module)


class LargeReferenceRun(ReferenceRun):
    """A reference run whose derivatives come from the eager module `eager`, and are compared in float64 only.

    In a large batch, some values lie too near a non-differentiable point for finite differences or a float32 gradient.
    """

    def __init__(self, program, feed, seed, eager):
        super().__init__(program, feed, seed)
        gradient = self.compute_gradient(eager, self.leaves)[1]
        self.directional_derivatives = [([name], self.project_gradient(gradient, [name])) for name in self.leaves]

    def check_module(self, module, dtype, order):
        self.check_values(module, dtype, requires_grad=order > 0)
        if order > 0 and dtype == torch.float64:
            self.check_gradient(module, dtype)


def _make_leaf_tensors(arrays, dtype):
    return {name: torch.tensor(x, dtype=dtype, requires_grad=True) for name, x in arrays.items()}


def _check_references(references, module, runs):
    """Checks `module` against each of `references`, for each `(dtype, derivative order)` in `runs`."""
    for reference in references:
        for dtype, order in runs:
            reference.check_module(module, dtype, order)


class FuzzCase:
    """A spec, generated from `seed` unless `text` is passed, with its model and its sampled settings."""

    def __init__(self, seed, text=None, **overrides):
        """`overrides` replace fields of the `FuzzSettings` that are sampled from `seed`."""
        self.seed, self.text, self.settings = (
            seed,
            text or generate_spec(seed),
            sample_settings(seed)._replace(**overrides),
        )
        torch.default_generator.manual_seed(seed)
        with warnings.catch_warnings(action="ignore"):
            self.model = Backend("torch").load(self.text, allow=ALLOWED_CODES).M().train(self.settings.training)
        self.weights = {key: x.numpy() for key, x in self.model.state_dict().items()}
        program = self.model._blueprint.program
        self.program = program.with_defaults(
            [x.name for x in program.inputs if x.default and self.settings.use_defaults]
        )

    def sample_inputs(self, graphs, rng):
        """Returns interpreter inputs on a random entry of `graphs`, with the dropout seed of a module call."""
        feed = generate_sample_inputs(self.program, *graphs[rng.integers(len(graphs))], rng, NUM_KEYS)
        seed = int(torch.randint(2**31, (), generator=torch.Generator().manual_seed(self.seed)))
        return replace(feed, parameters=self.weights, training=self.settings.training, seed=seed)

    @cached_property
    def references(self):
        rng = np.random.default_rng(self.seed)
        references = [
            ReferenceRun(self.program, self.sample_inputs(graphs, rng), self.seed)
            for graphs in (GRAPHS, DEGENERATE_GRAPHS)
        ]
        if self.settings.has_large_batch:
            feed = self.sample_inputs(LARGER_GRAPHS, rng)
            feed.inputs["x"][rng.random(feed.inputs["x"].shape) < rng.choice((0, 0.9))] = 0
            references.append(LargeReferenceRun(self.program, feed, self.seed, self.model))
        return references

    @contextlib.contextmanager
    def use_kernels(self):
        """Makes the model run on generated kernels within the context, without elaborating and analysing it again."""
        machine = (
            jit.parse_cpu_features(self.settings.cpu_features)
            if self.settings.cpu_features
            else jit.get_host_features()
        )
        blueprint = self.model._blueprint
        small_graph = GraphSizeLimit(nodes=-1) if self.settings.use_large_plans else heuristics.SMALL_GRAPH
        max_weights = 0 if self.settings.unfuse_matmuls else heuristics.MAX_TINY_GRAPH_WEIGHTS
        with (
            mock.patch.multiple(blueprint, backend="auto", fast_paths={}),
            mock.patch.object(heuristics, "SMALL_GRAPH", small_graph),
            mock.patch.object(heuristics, "MAX_TINY_GRAPH_WEIGHTS", max_weights),
            mock.patch.object(jit, "get_host_features", lambda: machine),
        ):
            yield

    @contextlib.contextmanager
    def use_eager_backend(self):
        """Lowers the size thresholds of the eager back end within the context, if the settings select large plans."""
        with contextlib.ExitStack() as patches:
            if self.settings.use_large_plans:
                patches.enter_context(mock.patch.object(torch_heuristics, "MAX_SMALL_GRAPH_EDGES", 0))
                patches.enter_context(
                    mock.patch.multiple(
                        Heuristics, MIN_THREADED_ROWS=0, MIN_SORTED_ROWS=1, MIN_USES_BEFORE_SORT=2, MAX_EDGE_ELEMENTS=32
                    )
                )
            yield

    def check_onnx(self):
        exported, options = (
            build_model(self.program, self.weights, **VARIANTS[self.settings.onnx_variant]),
            onnxruntime.SessionOptions(),
        )
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(exported.SerializeToString(), options, ["CPUExecutionProvider"])
        for reference in self.references:
            feed = replace(reference.feed, training=False)
            outputs = interpret_program(self.program, feed) if self.model._blueprint.has_modes else reference.outputs
            actual = session.run(None, get_onnx_inputs(exported, self.program, feed))
            for y, (name, expected) in zip(actual, outputs.items(), strict=True):
                assert_close_scaled(y, expected, TOLERANCES[torch.float32][0], name)

    def check_backends(self, backends=BACKENDS, thorough=False):
        """Asserts that each of `backends` matches the interpreter.

        `thorough` checks both float types, the inference forward pass and second derivatives, regardless of the
        settings.
        """
        references = self.references
        [other_dtype] = TOLERANCES.keys() - {self.settings.dtype}
        kernel_runs = [(self.settings.dtype, self.settings.derivative_order)]
        eager_runs = [*kernel_runs, (other_dtype, 0)]
        if thorough:
            kernel_runs = eager_runs = [(torch.float64, 0), (torch.float32, 0), (torch.float64, 2)]
        for name in backends:
            try:
                if name == "onnx":
                    self.check_onnx()
                elif name == "kernels":
                    with self.use_kernels():
                        _check_references(references, self.model, kernel_runs)
                else:
                    with self.use_eager_backend():
                        _check_references(
                            references,
                            build_standalone_module(self.model) if name == "standalone" else self.model,
                            eager_runs,
                        )
            except Exception as error:
                error.add_note(f"on the back end {name!r}, seed {self.seed}, {self.settings}")
                raise
