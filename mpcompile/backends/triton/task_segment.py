"""Runs consecutive tasks with no extern kernel between them as one step of the wrapper."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mpcompile.backends.triton import driver
from mpcompile.backends.triton.task import Task
from mpcompile.backends.triton.task_batch import Allocator, BatchWriter, view_member
from mpcompile.backends.triton.tuning import choose_configurations, get_size_class
from mpcompile.ir import Value
from mpcompile.scheduling.buffer_packing import map_members


class TaskSegment:
    """A callable from a tensor, size or `RowAssignment` for each of `inputs` to a tensor for each of `results`."""

    def __init__(
        self,
        tasks: Sequence[Task],
        exported: Container[Value],
        packs: Mapping[Value, Value],
        dtype: torch.dtype,
        allocator: Allocator,
    ) -> None:
        """Creates the segment of `tasks`, whose results are the `exported` values that later steps read.

        `packs` maps values to their packed buffers, which are inputs even if the segment writes to them.
        """
        self.tasks, self.dtype, self.allocator = tasks, dtype, allocator
        produced = dict.fromkeys(x for task in tasks for x in task.results)
        self.results = list(dict.fromkeys(packs.get(x, x) for x in produced if x in exported))
        read = [x for task in tasks for x in task.inputs if x not in produced]
        used_packs = [packs[x] for x in (*read, *produced) if x in packs]
        domains = [x.row_domain for x in used_packs if x.domain]
        self.inputs = list(dict.fromkeys([*(x for x in read if x not in packs), *domains, *used_packs]))
        extents = {x for task in tasks for x in task.extents}
        self._extent_indices = [i for i, x in enumerate(self.inputs) if x in extents]
        self._batches: dict[tuple[int, ...], Callable[..., list[Tensor]]] = {}

    def bind_arguments(self, arguments: Sequence[Any]) -> dict[Value, Any]:
        """Returns the argument of each input, and a view of each member of a pack."""
        values = dict(zip(self.inputs, arguments, strict=True))
        return values | {x: view_member(values[pack], pack, x, self.dtype) for x, pack in map_members(values).items()}

    def _compile_batch(self, arguments: Sequence[Any]) -> Callable[..., list[Tensor]]:
        """Returns the compiled function that runs the tasks, with configurations tuned on `arguments`."""
        configurations = choose_configurations(self.tasks, self.bind_arguments(arguments), self.dtype, self.allocator)
        configured = list(zip(self.tasks, configurations, strict=True))
        return BatchWriter(configured, self.inputs, self.results, self.dtype).compile_function(self.allocator)

    def __call__(self, *arguments: Any) -> list[Tensor]:
        size_classes = [get_size_class(arguments[i]) for i in self._extent_indices]
        key = driver.cuda.get_index(), torch.are_deterministic_algorithms_enabled(), *size_classes
        run = self._batches.get(key) or self._batches.setdefault(key, self._compile_batch(arguments))
        return run(*arguments)
