"""Times cases by the CPU benchmark's method, synchronising the device after each step.

Compilation takes far longer than timing, so several cases compile at once in separate processes. When all are ready,
they are timed one at a time.
"""

import contextlib
import functools
import gc
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config

from benchmarks.gpu import bandwidth
from benchmarks.gpu.cases import DeviceCase
from benchmarks.gpu.memory import measure_peak_memory
from benchmarks.speed import measure as cpu
from benchmarks.workers import Worker, WorkerError
from mpcompile.runtime import structure_cache

IMPLEMENTATIONS = ("eager", "compile", "csr", cpu.MPCOMPILE, cpu.MPCOMPILE_PLAIN)
Timer = Callable[[], object]


def _release_memory() -> None:
    structure_cache._cache_entries.clear()
    gc.collect()
    torch.cuda.empty_cache()


class DeviceComparison(cpu.Comparison):
    budget_seconds = 0.05
    measure_memory = staticmethod(measure_peak_memory)

    @functools.cached_property
    def _compiled_baseline_call(self) -> cpu.Call:
        return self.make_baseline_call("compile", False)

    def list_implementations(self) -> dict[str, Callable[[], cpu.Call]]:
        return super().list_implementations() | {"compile": lambda: self._compiled_baseline_call}

    def _make_step(self, call: cpu.Call) -> Callable[[], object]:
        step = super()._make_step(call)
        return lambda: (step(), torch.cuda.synchronize())

    def _profile_kernels(self) -> list[dict[str, Any]]:
        call = self.make_mpcompile_call(False)
        call(0)
        return bandwidth.profile_tasks(lambda: call(0))

    def warm_up(self, names: Sequence[str]) -> None:
        """Builds and runs the implementations in `names`, so that they are compiled before timing.

        A failure here, such as exceeding the process's memory fraction, is ignored: timing retries the implementation.
        """
        for build in (build for name, build in self.list_implementations().items() if name in names):
            with contextlib.suppress(RuntimeError):
                call = build()
                call(0)
                self._make_step(call)


def prepare_timer(
    case: DeviceCase, tasks: Sequence[str], tf32: bool, memory_fraction: float, names: Sequence[str] = IMPLEMENTATIONS
) -> Timer:
    """Compiles `case` within `memory_fraction` of the device's memory, and returns a function that times it."""
    warnings.simplefilter("ignore")
    torch.backends.cuda.matmul.allow_tf32 = tf32
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch.cuda.set_device(torch.empty(0, device=case.device).device)
    comparisons = {task: DeviceComparison(case, task == "training") for task in tasks}
    torch.cuda.set_per_process_memory_fraction(memory_fraction)
    for comparison in comparisons.values():
        comparison.warm_up(names)
        _release_memory()

    def run_comparisons() -> dict[str, Any]:
        torch.cuda.set_per_process_memory_fraction(1.0)
        return {
            "card": torch.cuda.get_device_name(),
            **{task: x.measure_implementations(names) for task, x in comparisons.items()},
        }

    return run_comparisons


class _Job:
    """The object in a worker process. It compiles on construction, and `measure` times once and frees the memory."""

    def __init__(self, prepare: Callable[[], Timer]) -> None:
        self._timer = prepare()

    def measure(self) -> object:
        result = self._timer()
        del self._timer
        _release_memory()
        return result


def run_jobs(jobs: Mapping[Path, Callable[[], Timer]]) -> None:
    """Prepares `jobs` in parallel workers, times them one at a time, and writes each result to the job's path.

    A job that fails prints its traceback and writes no file.
    """
    with contextlib.ExitStack() as stack:
        workers = {path: stack.enter_context(Worker(_Job, job)) for path, job in jobs.items()}
        ready = {}
        for path, worker in workers.items():
            with contextlib.suppress(WorkerError):
                worker.receive()
                ready[path] = worker
        for path, worker in ready.items():
            with contextlib.suppress(WorkerError):
                path.write_text(json.dumps(worker.call("measure"), indent=1))
