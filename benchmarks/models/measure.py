"""Measures one implementation of one case, in a worker process."""

import ctypes
import gc
import itertools
import time
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch._functorch.config

from benchmarks.gpu.memory import measure_peak_memory
from benchmarks.models.agreement import Snapshot, take_snapshot
from benchmarks.models.cases import CASES, COMPILE_MODES
from benchmarks.speed.measure import measure_peak_resident_memory

_CPU_WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Task:
    case: str
    precision: str
    implementation: str
    device: str
    scale: str


class Measurement:
    """The state of one `Task` in its worker. The scheduler calls the public methods.

    `suspended_seconds` is the total time for which the scheduler has suspended the compiling workers.
    """

    def __init__(self, task: Task, suspended_seconds: ctypes.c_double) -> None:
        warnings.simplefilter("ignore")
        torch.set_float32_matmul_precision("highest")
        # Otherwise the activations stay allocated while the backward pass compiles.
        torch._functorch.config.force_non_lazy_backward_lowering = True
        self._task, self._case, self._suspended_seconds = task, CASES[task.case], suspended_seconds
        self._is_cuda = torch.device(task.device).type == "cuda"
        if self._is_cuda:
            torch.set_num_threads(1)
            torch.cuda.set_device(torch.device(task.device).index or 0)
        self._batches = self._case.load_batches(task.device, task.scale)

    def _read_clock(self) -> float:
        """Waits for the device, and returns the time in seconds without the suspensions."""
        if self._is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - self._suspended_seconds.value

    def _release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def _run_step(self) -> tuple[torch.Tensor, ...]:
        return self._training.run_step(next(self._batch_cycle))

    def _snapshot_without_dropout(self, implementation: str, precision: str) -> Snapshot:
        module, batches, run_step = self._case.disable_dropout().build_training(
            implementation, self._task.device, precision, batches=self._batches
        )
        return take_snapshot(module, run_step(batches[0]))

    def compute_reference(self) -> Snapshot:
        """Returns the first step of PyG eager in float32."""
        try:
            return self._snapshot_without_dropout("eager", "float32")
        finally:
            self._release_memory()

    def _count_warm_up_steps(self) -> int:
        if not self._is_cuda:
            return _CPU_WARM_UP_STEPS
        # For each shape, a CUDA graph's first call is a warm-up and its second is the recording.
        pass_count = 1 if self._task.implementation in ("eager", "compile", "csr") else 2
        return pass_count * len(self._batches) + 2

    def warm_up(self) -> tuple[dict[str, Any], Snapshot | None]:
        """Compiles, and returns the first step's time and snapshot.

        With dropout the snapshot needs a second compilation, so `torch.compile` has none.
        """
        task = self._task
        self._training = self._case.build_training(
            task.implementation, task.device, task.precision, batches=self._batches
        )
        self._batch_cycle = itertools.cycle(self._training.batches)
        start = self._read_clock()
        outputs = self._run_step()
        record = {
            "device": torch.cuda.get_device_name() if self._is_cuda else f"CPU, {torch.get_num_threads()} threads",
            "scale": task.scale,
            "first_step_seconds": self._read_clock() - start,
        }
        snapshot = take_snapshot(self._training.module, outputs)
        del outputs
        for _ in range(self._count_warm_up_steps()):
            self._run_step()
        record["warm_up_seconds"] = self._read_clock() - start
        if self._case.has_dropout:
            is_compiled = task.implementation in COMPILE_MODES
            snapshot = None if is_compiled else self._snapshot_without_dropout(task.implementation, task.precision)
        self._release_memory()
        # A full collection in a timed block would otherwise traverse the compilers' objects.
        gc.freeze()
        return record, snapshot

    def time_block(self, step_count: int, untimed_step_count: int = 0) -> float:
        """Returns the seconds per step of `step_count` consecutive steps, with one synchronisation at the end."""
        for _ in range(untimed_step_count):
            self._run_step()
        start = self._read_clock()
        for _ in range(step_count):
            self._run_step()
        return (self._read_clock() - start) / step_count

    def measure_memory(self) -> dict[str, int]:
        """Returns a step's peak allocation, and on CUDA the reserved memory, which includes CUDA graphs' pools."""
        if not self._is_cuda:
            return {"peak_bytes": measure_peak_resident_memory(self._run_step)}
        return {"peak_bytes": measure_peak_memory(self._run_step), "reserved_bytes": torch.cuda.memory_reserved()}
