"""Compiles tasks in parallel worker processes, and times them one at a time.

A group is the implementations of one case at one precision. Once a group has compiled, all other workers are suspended
while it is timed, so a slow compilation neither disturbs a measurement nor delays the other groups.
"""

import contextlib
import math
import multiprocessing
import signal
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any

from benchmarks.models.agreement import Snapshot, compute_errors
from benchmarks.models.measure import Measurement, Task
from benchmarks.workers import Worker, WorkerError

Record = dict[str, Any]
_ROUND_COUNT, _POLL_SECONDS = 5, 0.5
_BLOCK_TIMEOUT_SECONDS = {"cuda": 20, "cpu": 300}


@dataclass(eq=False)
class _Job:
    task: Task
    pending_methods: deque[str]
    """The calls to `Measurement` that remain before timing, the running one first. The constructor is "__init__"."""
    worker: Worker | None = None
    deadline: float = math.inf
    record: Record = field(default_factory=dict)
    snapshot: Snapshot | None = None
    reference: Snapshot | None = None

    def record_failure(self, message: str) -> None:
        self.record["failed"] = message
        self.pending_methods.clear()
        self.worker.close()

    def advance_to_next_call(self) -> None:
        """Receives the running call's result and starts the next call."""
        method = self.pending_methods.popleft()
        try:
            result = self.worker.receive()
        except WorkerError as error:
            self.record_failure(str(error))
            return
        if method == "warm_up":
            self.record, self.snapshot = result
        elif method == "compute_reference":
            self.reference = result
        if self.pending_methods:
            self.worker.submit(self.pending_methods[0])

    def call_worker(self, method: str, *arguments: Any) -> Any:
        """Returns the method's result, or None if this job fails or has failed."""
        if "failed" in self.record:
            return None
        timeout = _BLOCK_TIMEOUT_SECONDS[self.task.device.partition(":")[0]]
        try:
            return self.worker.call(method, *arguments, timeout=timeout)
        except WorkerError as error:
            self.record_failure(str(error))
            return None


def _create_jobs(group: Sequence[Task]) -> list[_Job]:
    """Returns the jobs of `group`. The first also computes the reference, after its own first step has been timed."""
    jobs = [_Job(task, deque(["__init__", "warm_up"])) for task in group]
    jobs[0].pending_methods.append("compute_reference")
    return jobs


def _time_jobs(jobs: Sequence[_Job], budget_seconds: float) -> None:
    """Times blocks of steps in interleaved rounds, so that a drift in the machine's speed affects all `jobs` alike."""
    block_seconds = budget_seconds / _ROUND_COUNT
    estimates = {job: estimate for job in jobs if (estimate := job.call_worker("time_block", 1, 1))}
    for _ in range(_ROUND_COUNT):
        for job, estimate in estimates.items():
            # The first step after an idle period is slow, which matters only if it is short.
            untimed_step_count = int(estimate < block_seconds)
            if seconds := job.call_worker("time_block", math.ceil(block_seconds / estimate), untimed_step_count):
                job.record.setdefault("block_seconds", []).append(seconds)
    for job in jobs:
        job.record |= job.call_worker("measure_memory") or {}
        if "failed" not in job.record:
            job.record["seconds"] = statistics.median(job.record["block_seconds"])


class Scheduler:
    def __init__(
        self, job_count: int, compile_timeout: float, budget_seconds: float, save_record: Callable[[Task, Record], None]
    ) -> None:
        self._job_count, self._compile_timeout, self._budget_seconds = job_count, compile_timeout, budget_seconds
        self._save_record = save_record
        self._suspended_seconds = multiprocessing.get_context("forkserver").Value("d", 0.0, lock=False)
        self._compiling: list[_Job] = []

    def _read_clock(self) -> float:
        return time.perf_counter() - self._suspended_seconds.value

    @contextlib.contextmanager
    def _suspend_compilation(self) -> Iterator[None]:
        start = time.perf_counter()
        for job in self._compiling:
            job.worker.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._suspended_seconds.value += time.perf_counter() - start
            for job in self._compiling:
                job.worker.send_signal(signal.SIGCONT)

    def _poll_workers(self) -> None:
        readable = wait([job.worker.connection for job in self._compiling], _POLL_SECONDS)
        for job in self._compiling:
            if job.worker.connection in readable:
                job.advance_to_next_call()
            elif self._read_clock() > job.deadline:
                job.record_failure(f"compilation exceeded the timeout of {self._compile_timeout:g} s")
        self._compiling = [job for job in self._compiling if job.pending_methods]

    def _finish_group(self, jobs: Sequence[_Job]) -> None:
        with self._suspend_compilation():
            _time_jobs(jobs, self._budget_seconds)
        for job in jobs:
            job.worker.send_signal(signal.SIGKILL)
        for job in jobs:
            if job.snapshot and jobs[0].reference:
                job.record |= compute_errors(job.snapshot, jobs[0].reference)
            self._save_record(job.task, job.record)
            job.worker.close()

    def _run_groups(self, groups: Sequence[Sequence[Task]]) -> dict[Task, Record]:
        unfinished = [_create_jobs(group) for group in groups]
        all_jobs = [job for jobs in unfinished for job in jobs]
        queue = deque(all_jobs)
        try:
            while unfinished:
                while queue and len(self._compiling) < self._job_count:
                    job = queue.popleft()
                    job.worker = Worker(Measurement, job.task, self._suspended_seconds)
                    job.deadline = self._read_clock() + self._compile_timeout
                    self._compiling.append(job)
                self._poll_workers()
                for jobs in [jobs for jobs in unfinished if not any(job.pending_methods for job in jobs)]:
                    unfinished.remove(jobs)
                    self._finish_group(jobs)
        finally:
            for job in all_jobs:
                if job.worker:
                    job.worker.close()
        return {job.task: job.record for job in all_jobs}

    def run_groups(self, groups: Sequence[Sequence[Task]]) -> None:
        """Measures every task, and then repeats alone each one that ran out of memory beside the others."""
        for task, record in self._run_groups(groups).items():
            if "out of memory" in record.get("failed", ""):
                self._run_groups([[task]])
