"""Times one case in mpcompile and in each mode of PyG, for inference and for a training step."""

import contextlib
import ctypes
import gc
import itertools
import os
import re
import resource
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

import torch

import mpcompile
from benchmarks.speed import roofline
from benchmarks.speed.cases import CASES, Case
from mpcompile.api.backend_registry import get_program_runner
from mpcompile.backends.llvm import buffer_pool
from mpcompile.backends.torch import generate_standalone_source

Call = Callable[[int], torch.Tensor]
"""Runs an implementation on the sample with the given index."""

TASKS = ("inference", "training")
_MEMORY_FRACTION = 0.8
_ROUND_COUNT, _MIN_CALL_COUNT, _TIMEOUT_SECONDS = 5, 3, 1.2
MPCOMPILE, MPCOMPILE_PLAIN, MPCOMPILE_TORCH, MPCOMPILE_SOURCE = (
    f"mpcompile{x}" for x in ("", ", plain", ", torch", ", source")
)
KERNELS = "kernels"
TOLERANCE = 2e-3
"""The largest root-mean-square difference from PyG eager, relative to the size of the result."""


def _read_memory_status(field: str) -> int:
    """Returns `field` of /proc/self/status, such as VmRSS, in bytes."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure_peak_resident_memory(step: Callable[[], object]) -> int:
    """Returns the peak growth of the resident set during `step`, in bytes."""
    gc.collect()
    buffer_pool.clear_free_lists()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _read_memory_status("VmRSS")
    step()
    return _read_memory_status("VmHWM") - before


def add_times(times: list[float], step: Callable[[], object], budget_seconds: float, min_count: int) -> None:
    """Times calls of `step` and appends them to `times`, until they total `budget_seconds` and number `min_count`.

    `min_count` is not enforced once the total reaches `_TIMEOUT_SECONDS`.
    """
    total = sum(times)
    while total < budget_seconds or (len(times) < min_count and total < _TIMEOUT_SECONDS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
        total += times[-1]


def measure_median_time(
    step: Callable[[], object], budget_seconds: float = 0.4, min_count: int = _MIN_CALL_COUNT
) -> float:
    times: list[float] = []
    add_times(times, step, budget_seconds, min_count)
    return statistics.median(times)


@contextlib.contextmanager
def _record_failure(results: dict[str, Any], name: str) -> Iterator[None]:
    """Stores an error of the block in `results[name]`. mpcompile's errors propagate, except out-of-memory errors."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        out_of_memory = isinstance(error, MemoryError) or "alloc" in str(error)
        if name.startswith(MPCOMPILE) and not out_of_memory:
            raise
        results[name] = {"failed": "out of memory" if out_of_memory else str(error).strip().splitlines()[0][:120]}


def build_standalone_module(model: Any, width: int) -> torch.nn.Module:
    """Returns the module that the standalone source of `model` defines for inputs of `width`, with its weights."""
    shapes = {name: [width] for name, _ in model._blueprint.open_inputs if name == "x"}
    program, namespace = model._blueprint.specialize_program((), shapes), {}
    exec(generate_standalone_source(program, model._blueprint.enumerate_absent_input_variants(shapes)), namespace)
    module = namespace[program.name]()
    module.load_state_dict(model.state_dict())
    return module


def _call_module(module: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
    return module(*args, **kwargs)


class Comparison:
    """Checks and times all implementations of one case, in inference or in training."""

    budget_seconds = 0.4
    """The total timed duration for each implementation."""
    measure_memory = staticmethod(measure_peak_resident_memory)

    def __init__(self, case: Case, training: bool) -> None:
        self.case, self.training = case, training
        self.arguments = [case.make_arguments(g) for g in case.samples]
        for arguments in self.arguments:
            arguments["x"].requires_grad_(training)
        self.cotangents: dict[int, torch.Tensor] = {}
        self.reference: torch.Tensor | None = None
        self.has_varying_graph = len(case.samples) > 1

    def _make_call(
        self, module: Any, edges: list[Any], call: Any, get_extra_arguments: Callable[[int], dict[str, Any]]
    ) -> Call:
        """Returns a function that runs `module` through `call` on the sample with a given index.

        The function returns the output in inference, and the gradient of `x` in training.
        """
        module.train(self.training).requires_grad_(self.training)
        inputs = [{**arguments, **get_extra_arguments(i)} for i, arguments in enumerate(self.arguments)]
        kwargs = [{name: x for name, x in arguments.items() if name != "x" and x is not None} for arguments in inputs]
        parameters = list(module.parameters())

        def run_step(i: int) -> torch.Tensor:
            x = inputs[i]["x"]
            with torch.set_grad_enabled(self.training):
                out = call(module, x, edges[i], **kwargs[i])
            if not self.training:
                return out
            if i not in self.cotangents:
                self.cotangents[i] = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.device)
            return torch.autograd.grad(out, [x, *parameters], self.cotangents[i], allow_unused=True)[0]

        return run_step

    def make_mpcompile_call(self, plain: bool, module: torch.nn.Module | None = None) -> Call:
        """Returns a call of mpcompile's `module`, on a `Graph` unless `plain` is set or the graph varies."""
        samples, batched = self.case.samples, "batch" in self.case.model.inputs
        module, edges = module or self.case.build_mpcompile(), [g.edge_index for g in samples]
        if plain or self.has_varying_graph:
            return self._make_call(
                module, edges, _call_module, lambda i: {"num_graphs": samples[i].num_graphs} if batched else {}
            )
        g = samples[0]
        graph = mpcompile.Graph(g.edge_index, g.num_nodes, *((g.batch, g.num_graphs) if batched else ()))
        return self._make_call(module, [graph], _call_module, lambda i: {"batch": None})

    def make_baseline_call(self, mode: str, plain: bool) -> Call:
        """Returns a call of PyG in `mode`, on preprocessed edges unless `plain` is set or the graph varies."""
        case, module = self.case, self.case.build_baseline()
        edges = [g.edge_index for g in case.samples]
        if not (plain or self.has_varying_graph):
            edges = [case.prepare_edges(sparse=mode == "csr")]
            for name, setting in case.model.settings.items():
                setattr(module, name, setting)
        if mode == "compile":
            # PyG fills its cache in the first call, before it allocates any messages.
            with contextlib.suppress(torch.OutOfMemoryError):
                self._make_call(module, edges, case.model.call, lambda i: {})(0)
            module = torch.compile(module, dynamic=self.has_varying_graph)
        return self._make_call(module, edges, case.model.call, lambda i: {})

    def list_implementations(self) -> dict[str, Callable[[], Call]]:
        """Returns a builder of each implementation's call. PyG eager is first, since it is the reference."""
        model = self.case.model
        builders = {mode: lambda mode=mode: self.make_baseline_call(mode, False) for mode in ("eager", "compile")}
        if model.sparse and not self.has_varying_graph:
            builders["csr"] = lambda: self.make_baseline_call("csr", False)
        if model.settings and not self.has_varying_graph:
            builders |= {
                f"{mode}, plain": lambda mode=mode: self.make_baseline_call(mode, True) for mode in ("eager", "compile")
            }
        builders[MPCOMPILE] = lambda: self.make_mpcompile_call(False)
        if not self.has_varying_graph:
            builders[MPCOMPILE_PLAIN] = lambda: self.make_mpcompile_call(True)
        builders[MPCOMPILE_TORCH] = lambda: self.make_mpcompile_call(True, self.case.build_mpcompile("torch"))
        builders[MPCOMPILE_SOURCE] = lambda: self.make_mpcompile_call(
            True, build_standalone_module(self.case.build_mpcompile(), self.case.width)
        )
        return builders

    def _make_step(self, call: Call) -> Callable[[], object]:
        """Warms up `call` on the samples after the first, and returns a function that runs it on the next sample."""
        sample_indices = itertools.cycle(range(len(self.arguments)))
        for i in range(1, len(self.arguments)):
            call(i)
        return lambda: call(next(sample_indices))

    def _profile_kernels(self) -> list[dict[str, Any]]:
        """Returns the description, median time and roofline bound of each kernel that mpcompile launches repeatedly."""
        get_program_runner.cache_clear()
        with roofline.record_launches() as launches:
            call = self.make_mpcompile_call(False)
            call(0)
            measure_median_time(self._make_step(call), 0.1)
        get_program_runner.cache_clear()
        repeated = [x for x in launches if len(x.times) > 1]
        return [
            {"title": x.title, "seconds": statistics.median(x.times), "floor": x.roofline_seconds} for x in repeated
        ]

    def _check_first_call(self, call: Call) -> dict[str, Any]:
        """Returns the time of the first `call`, and its error relative to the first implementation's result."""
        start = time.perf_counter()
        out = call(0).detach()
        first_call_seconds = time.perf_counter() - start
        reference = self.reference = out if self.reference is None else self.reference
        row_errors = (out - reference).flatten(1).norm(dim=1) if out.dim() > 1 else out - reference
        row_errors = row_errors if self.case.model.exact else row_errors.median().expand_as(row_errors)
        return {"first": first_call_seconds, "error": float(row_errors.norm() / reference.norm())}

    def measure_implementations(self, names: Container[str] | None = None) -> dict[str, Any]:
        """Returns the measurements of the implementations in `names` (default: all), and the kernel profile.

        They are timed in interleaved rounds, so that drift in the machine's speed affects all of them equally.
        """
        results: dict[str, Any] = {}
        steps, times = {}, defaultdict(list)
        for name, build in self.list_implementations().items():
            if names is None or name in names:
                with _record_failure(results, name):
                    call = build()
                    results[name], steps[name] = self._check_first_call(call), self._make_step(call)
        for round_number, (name, step) in itertools.product(range(1, _ROUND_COUNT + 1), steps.items()):
            with _record_failure(results, name):
                if "failed" not in results[name]:
                    add_times(
                        times[name],
                        step,
                        self.budget_seconds * round_number / _ROUND_COUNT,
                        min(round_number, _MIN_CALL_COUNT),
                    )
                    results[name]["seconds"] = statistics.median(times[name])
        for name in {"eager", MPCOMPILE} & {name for name in steps if "failed" not in results[name]}:
            with _record_failure(results, name):
                results[name]["memory"] = self.measure_memory(steps[name])
        return results | {KERNELS: self._profile_kernels()}


def measure_case(key: str) -> dict[str, Any]:
    """Returns the measurements of the case `key` for each task. It must run in a new process.

    It uses an empty kernel cache, and sets a memory limit that turns memory exhaustion into an exception.
    """
    memory_limit = int(_MEMORY_FRACTION * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    resource.setrlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit))
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["MPCOMPILE_CACHE"] = cache_directory
        return {task: Comparison(CASES[key], task == "training").measure_implementations() for task in TASKS}
