"""Chooses each task's configuration by timing the alternatives on the device, with the call's own data.

A choice is cached in the process and on disk, by the task's kernels, the device and the size class. Every configuration
is deterministic, so results repeat for as long as the choices do.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from mpcompile.backends.triton import driver, heuristics
from mpcompile.backends.triton.function import Function
from mpcompile.backends.triton.task import Task
from mpcompile.backends.triton.task_batch import Allocator, BatchWriter
from mpcompile.ir import Value
from mpcompile.utils.cache import read_cache_file, write_cache_file

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.bfloat16: 1e-2}
_choices: dict[str, int] = {}


def get_size_class(extent: Any) -> int:
    """Returns 0 for a small domain or `RowAssignment`, and otherwise a number that rises with each factor of 4."""
    size = extent if isinstance(extent, int) else extent.element_count
    return 0 if size < heuristics.MIN_TUNED_SIZE else size.bit_length() // 2


def _build_key(identity: object) -> str:
    """Returns the cache file name of the choice for `identity`, on the current device and Triton version."""
    return hashlib.sha256(repr((identity, driver.cuda.get_name(), triton.__version__)).encode()).hexdigest() + ".choice"


def _read_choice(key: str, count: int) -> int | None:
    """Returns the cached index among `count` alternatives. A missing or damaged file is a cache miss."""
    if key in _choices:
        return _choices[key]
    return {b"%d" % index: index for index in range(count)}.get(read_cache_file(key))


def _measure_choice(key: str, measure: Callable[[], int]) -> int:
    """Returns this process's choice for `key`. If it has none, calls `measure` and caches the result on disk."""
    if key not in _choices:
        write_cache_file(key, b"%d" % _choices.setdefault(key, measure()))
    return _choices[key]


def get_or_measure_choice(identity: str, count: int, measure: Callable[[], int]) -> int:
    """Returns the cached or else the measured index among `count` alternatives. The static choice is 0."""
    if torch.are_deterministic_algorithms_enabled():
        return 0
    key = _build_key(identity)
    index = _read_choice(key, count)
    if index is None and not driver.cuda.is_capturing():
        index = _measure_choice(key, measure)
    return _choices.setdefault(key, index or 0)


def _results_agree(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Returns whether `actual` equals `expected` within the tolerance of their float types.

    The tolerance is relative to the largest result, since a sum that cancels consists of rounding error.
    """
    pairs = [(x, y) for x, y in zip(actual, expected, strict=True) if y.numel()]
    floats = [(x, y) for x, y in pairs if y.is_floating_point()]
    scale = max([0.0, *(float(y.nan_to_num(0, 0, 0).abs().max()) for _, y in floats)])
    tolerance = scale * max([0.0, *(_TOLERANCES[y.dtype] for _, y in floats)])
    return all(
        torch.allclose(x, y, 0, tolerance, equal_nan=True) if y.is_floating_point() else torch.equal(x, y)
        for x, y in pairs
    )


class _Candidates:
    """The configurations of one task for one size class."""

    def __init__(self, task: Task, arguments: Mapping[Value, Any], dtype: torch.dtype) -> None:
        self.task, self.dtype = task, dtype
        size_classes = [get_size_class(arguments[x]) for x in task.extents]
        self.configurations = task.list_configurations(not any(size_classes))
        self.index: int | None = None
        self.is_tuned = any(size_classes) and len(self.configurations) > 1
        self.is_tuned &= not torch.are_deterministic_algorithms_enabled()
        if self.is_tuned:
            kernels = [function.describe() for function in self.list_functions(0)]
            self.key = _build_key((kernels, self.configurations, size_classes))
            self.index = _read_choice(self.key, len(self.configurations))

    @property
    def needs_timing(self) -> bool:
        return self.is_tuned and self.index is None and not driver.cuda.is_capturing()

    def write_batch(self, index: int) -> BatchWriter:
        """Returns the `BatchWriter` of the task alone, in the configuration at `index`."""
        return BatchWriter([(self.task, self.configurations[index])], self.task.inputs, self.task.results, self.dtype)

    def list_functions(self, index: int) -> list[Function]:
        return [launch.function for launch in self.write_batch(index).launches]

    def list_required_functions(self) -> list[Function]:
        """Returns the kernels to compile: those of all configurations if they need timing, else those of the choice."""
        indices = range(len(self.configurations)) if self.needs_timing else [self.index or 0]
        return [function for index in indices for function in self.list_functions(index)]

    def _fits_device(self, index: int, max_spilled_bytes: float = float("inf")) -> bool:
        """Returns whether the kernels of the configuration at `index` load, and spill at most `max_spilled_bytes`."""
        try:
            kernels = [driver.cuda.load_kernel(function) for function in self.list_functions(index)]
        except RuntimeError:
            return False
        return all(kernel and kernel.spilled_bytes <= max_spilled_bytes for kernel in kernels)

    def get_static_choice(self) -> int:
        """Returns the first configuration that compiles and fits. If none does, running the first reports why."""
        return next(filter(self._fits_device, range(len(self.configurations))), 0)

    def find_fastest_index(self, prepare_run: Callable[[int], Callable[[], list[Tensor]]]) -> int:
        """Returns the index of the fastest configuration whose results agree with those of the static choice.

        `prepare_run(index)` returns the function that runs one configuration.
        """
        static = self.get_static_choice()
        run_static = prepare_run(static)
        expected = run_static()
        seconds = {static: driver.cuda.measure_seconds(run_static) / heuristics.MIN_TUNED_SPEEDUP}
        for index in range(static + 1, len(self.configurations)):
            if self._fits_device(index, heuristics.MAX_SPILLED_BYTES) and _results_agree(
                (run := prepare_run(index))(), expected
            ):
                seconds[index] = driver.cuda.measure_seconds(run)
        return min(seconds, key=seconds.__getitem__)


def _time_candidates(sequence: Sequence[_Candidates], values: dict[Value, Any], allocator: Allocator) -> None:
    """Runs the tasks of `sequence` in order from `values`, and times the configurations of those that need it."""
    last_use = {x: candidates for candidates in sequence for x in (*candidates.task.results, *candidates.task.inputs)}
    for candidates in sequence:
        task = candidates.task

        def prepare_run(index: int, candidates: _Candidates = candidates) -> Callable[[], list[Tensor]]:
            run = candidates.write_batch(index).compile_function(allocator)
            return lambda: run(*[values[x] for x in candidates.task.inputs])

        if candidates.needs_timing:
            candidates.index = _measure_choice(
                candidates.key, functools.partial(candidates.find_fastest_index, prepare_run)
            )
        values.update(zip(task.results, prepare_run(candidates.index or candidates.get_static_choice())(), strict=True))
        for x in {*task.results, *task.inputs}:
            if last_use[x] is candidates:
                del values[x]


def choose_configurations(
    tasks: Sequence[Task], arguments: Mapping[Value, Any], dtype: torch.dtype, allocator: Allocator
) -> list[Hashable]:
    """Returns a configuration for each of `tasks`, which run in order on `arguments`, and compiles its kernels."""
    sequence = [_Candidates(task, arguments, dtype) for task in tasks]
    driver.cuda.compile_functions(x for candidates in sequence for x in candidates.list_required_functions())
    if untimed := [i for i, candidates in enumerate(sequence) if candidates.needs_timing]:
        # Comparing results takes extra memory, so a call that fits may still be too large to tune.
        with contextlib.suppress(torch.OutOfMemoryError):
            _time_candidates(sequence[: untimed[-1] + 1], dict(arguments), allocator)
    indices = [x.get_static_choice() if x.index is None else x.index for x in sequence]
    indices = [_choices.setdefault(x.key, i) if x.is_tuned else i for x, i in zip(sequence, indices, strict=True)]
    return [x.configurations[i] for x, i in zip(sequence, indices, strict=True)]
