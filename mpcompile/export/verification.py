"""Verifies an exported file by comparing its outputs in onnxruntime with those of the original module."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

from mpcompile.api.module import Model
from mpcompile.backends import torch as eager_backend
from mpcompile.backends.onnx.targets import VARIANT_LIMIT_NAMES
from mpcompile.export.input_conversion import get_module_arguments, get_onnx_inputs
from mpcompile.export.sample_inputs import add_sample_inputs, generate_sample_inputs
from mpcompile.ir import InterpreterInputs, Program
from mpcompile.ir.structure_requirements import find_structure_requirements
from mpcompile.runtime.structure import Executable, GraphStructure

VERIFICATION_GRAPHS = (([7], 2.5), ([4, 1, 5], 2), ([3], 12), ([3], 0))
"""For each test batch, the node counts of its graphs and their mean degree."""
TOLERANCE, HALF_TOLERANCE = 1e-3, 3e-2
_GENERATOR_SEED = 0
_MAX_EXTRA_SET_EDGES = 20
_MAX_EAGER_EDGES = 100_000
"""A fixed graph with more edges runs on generated kernels, since eager operators would store every message."""


def compute_torch_outputs(
    program: Program, executable: Executable, feed: InterpreterInputs, dtype: torch.dtype
) -> list[np.ndarray]:
    """Runs `executable`, compiled from `program`, on `feed` in `dtype`, and returns its results as float64 arrays."""
    edges, batch = ({name: torch.tensor(x) for name, x in table.items()} for table in (feed.edges, feed.batch))
    arrays = [*(feed.inputs[x.name] for x in program.inputs if x.name in feed.inputs)]
    arrays += [feed.parameters[p.key] for p in program.parameters]
    tensors = [x.to(dtype) if x.is_floating_point() else x for x in map(torch.from_numpy, arrays)]
    with torch.autocast("cpu", enabled=False):
        results = executable(GraphStructure(dict(feed.num_nodes), edges, batch, feed.num_graphs), feed.seed, *tensors)
    return [y.detach().double().numpy() for y in results]


@contextmanager
def _evaluate_without_side_effects(model: Model) -> Iterator[None]:
    """Puts `model` in evaluation mode, and on exit restores its modes, `passed_inputs` and the CPU's RNG state."""
    modes = {module: module.training for module in model.modules()}
    record = model._blueprint.passed_inputs
    passed_inputs = dict(record)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            if model.training:  # Otherwise each submodule keeps its mode, as it does in the file.
                model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        record.clear()
        record.update(passed_inputs)


def _call_module(model: Model, feed: InterpreterInputs) -> list[np.ndarray]:
    """Returns the outputs of `model` for `feed`, with the seed that `_draw_seed` returns."""
    blueprint, device = model._blueprint, next((x.device for x in model.state_dict().values()), "cpu")
    kwargs = {
        name: torch.tensor(x, device=device) if isinstance(x, np.ndarray) else x
        for name, x in get_module_arguments(blueprint.binder, feed).items()
    }
    # A forward pre-hook receives only positional arguments.
    args = [kwargs.pop(name) for name in takewhile(kwargs.__contains__, blueprint.binder.names)]
    torch.default_generator.manual_seed(_GENERATOR_SEED)
    return [y.cpu().double().numpy() for y in tree_leaves(model(*args, **kwargs))]


def _draw_seed() -> int:
    """Returns the dropout seed that a module draws from a generator seeded with `_GENERATOR_SEED`."""
    return int(torch.randint(2**31, (), generator=torch.Generator().manual_seed(_GENERATOR_SEED), device="cpu"))


def _is_within_tolerance(
    actual: np.ndarray, expected: np.ndarray, result32: np.ndarray, result64: np.ndarray, tolerance: float
) -> bool:
    """Returns whether `actual` equals `expected` within `tolerance` plus the rounding error of float32.

    `result32` and `result64` are the exported program's results in float32 and float64. They only measure its rounding
    error.
    """
    if result32.shape != result64.shape:
        return {actual.shape, expected.shape} <= {result32.shape, result64.shape}
    if actual.shape != expected.shape:
        return False
    with np.errstate(invalid="ignore"):
        scale, rounding = (np.abs(x[np.isfinite(x)]).max(initial=0) for x in (expected, result32 - result64))
    is_close = np.isclose(actual, expected, rtol=0, atol=tolerance * max(scale, 1) + 10 * rounding, equal_nan=True)
    overflows = np.isfinite(result32) != np.isfinite(result64)
    return bool((is_close | overflows if overflows.shape == is_close.shape else is_close).all())


def _generate_test_inputs(program: Program, graph: InterpreterInputs | None) -> list[InterpreterInputs]:
    """Returns random inputs for `program` on each of `VERIFICATION_GRAPHS`, or on the fixed `graph` if it is set."""
    rng = np.random.default_rng(0)
    if graph is None:
        return [generate_sample_inputs(program, sizes, degree, rng) for sizes, degree in VERIFICATION_GRAPHS]
    edges, edge_sets = dict(graph.edges), find_structure_requirements(program).edge_sets
    for name in edge_sets.keys() - edges.keys():
        template_edges = edges["edges"] if edge_sets[name] == edge_sets.get("edges") else np.zeros((2, 0), np.int64)
        edges[name] = template_edges[:, :_MAX_EXTRA_SET_EDGES]
    return [add_sample_inputs(program, replace(graph, edges=edges), rng)]


@dataclass
class ExportVerifier:
    """Compares an ONNX file with `module`, from which `program` and `weights` were exported."""

    module: Model
    program: Program
    weights: Mapping[str, np.ndarray]
    graph: InterpreterInputs | None
    float16: bool

    def _compile_reference(self) -> Executable:
        """Compiles `program` with the eager back end, or with LLVM if the fixed graph is large."""
        if self.graph and sum(x.shape[1] for x in self.graph.edges.values()) > _MAX_EAGER_EDGES:
            from mpcompile.backends import llvm

            return llvm.compile_program(self.program)
        return eager_backend.compile_program(self.program)

    def _compute_references(
        self,
    ) -> Iterator[tuple[InterpreterInputs, list[np.ndarray], list[np.ndarray], list[np.ndarray]]]:
        """Yields each test input with the module's outputs, and the exported program's in float32 and float64."""
        executable = self._compile_reference()
        for feed in _generate_test_inputs(self.program, self.graph):
            feed = replace(feed, parameters=self.weights, seed=_draw_seed())
            try:
                result32, result64 = (
                    compute_torch_outputs(self.program, executable, feed, x) for x in (torch.float32, torch.float64)
                )
            except IndexError:
                continue  # These random inputs are out of range for one of the model's lookups.
            yield feed, _call_module(self.module, feed), result32, result64

    def _make_mismatch_error(self, output: str, feed: InterpreterInputs) -> Exception:
        node_count = sum(feed.num_nodes.values())
        problem = f"onnxruntime and the module disagree on `{output}` for a graph of {node_count} nodes"
        if self.module._forward_hooks or self.module._forward_pre_hooks:
            return ValueError(f"{problem}, so the file was not written; a hook that replaces values cannot be exported")
        if self.float16:
            return ValueError(f"{problem}, so the file was not written; this model needs float32")
        return RuntimeError(f"{problem}, so the file was not written; this is a fault in mpcompile")

    def verify_file(self, model: onnx.ModelProto, path: Path) -> None:
        """Raises an error unless `model`, saved at `path`, matches the module in each of its graph-size variants."""
        with _evaluate_without_side_effects(self.module):
            cases, tolerance = list(self._compute_references()), HALF_TOLERANCE if self.float16 else TOLERANCE
        limits = [name for name in VARIANT_LIMIT_NAMES if any(x.name == name for x in model.graph.initializer)]
        zero = onnxruntime.OrtValue.ortvalue_from_numpy(np.array(0, np.int64))
        for disabled_count in range(len(limits) + 1):
            options = onnxruntime.SessionOptions()
            options.log_severity_level = 3
            for name in limits[:disabled_count]:
                options.add_initializer(name, zero)
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            for feed, *references in cases:
                outputs = session.run(None, get_onnx_inputs(model, self.program, feed))
                for output_declaration, y, expected, result32, result64 in zip(
                    self.program.outputs, outputs, *references, strict=True
                ):
                    if not _is_within_tolerance(np.asarray(y, float), expected, result32, result64, tolerance):
                        raise self._make_mismatch_error(output_declaration.name, feed)
            del session
