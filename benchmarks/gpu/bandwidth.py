"""Measures the device's memory bandwidth, and the time and memory traffic of each task.

A task's traffic counts each of its arrays once, which is a lower bound: rows that it gathers twice count once.
"""

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from mpcompile.backends.triton import driver
from mpcompile.backends.triton.task_batch import BatchWriter
from mpcompile.backends.triton.task_segment import TaskSegment
from mpcompile.backends.triton.tuning import choose_configurations


def measure_bandwidth() -> float:
    """Returns the bytes read and written per second in a device-to-device copy of 1 GB."""
    source, copy = torch.ones(2, 2**28, device="cuda")
    return 2 * source.nbytes / driver.cuda.measure_seconds(lambda: copy.copy_(source))


def _profile_segment(segment: TaskSegment, arguments: tuple[Any, ...]) -> Iterator[dict[str, Any]]:
    """Compiles and times each task of `segment` as a separate kernel, and yields its title, seconds and bytes."""
    values = segment.bind_arguments(arguments)
    configurations = choose_configurations(segment.tasks, values, segment.dtype, segment.allocator)
    for task, configuration in zip(segment.tasks, configurations, strict=True):
        run = BatchWriter([(task, configuration)], task.inputs, task.results, segment.dtype).compile_function(
            segment.allocator
        )
        inputs = [values[x] for x in task.inputs]
        results = run(*inputs)
        values.update(zip(task.results, results, strict=True))
        yield {
            "title": f"{task.name} {configuration or ''}".strip(),
            "seconds": driver.cuda.measure_seconds(lambda run=run, inputs=inputs: run(*inputs)),
            "bytes": sum(x.nbytes for x in (*inputs, *results) if isinstance(x, torch.Tensor)),
        }


def profile_tasks(step: Callable[[], object]) -> list[dict[str, Any]]:
    """Returns the time and the bytes of each task that `step` runs."""
    records, run_segment = [], TaskSegment.__call__

    def run_profiled(segment: TaskSegment, *arguments: Any) -> list[torch.Tensor]:
        records.extend(_profile_segment(segment, arguments))
        return run_segment(segment, *arguments)

    with mock.patch.object(TaskSegment, "__call__", run_profiled):
        step()
    return records
