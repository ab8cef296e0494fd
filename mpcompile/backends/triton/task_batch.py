"""Runs a sequence of tasks with one allocation for their temporaries and one table for their launches."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from mpcompile.backends.triton import driver
from mpcompile.backends.triton.function import Function
from mpcompile.backends.triton.precision import ALIASING_OPS, get_storage_type
from mpcompile.backends.triton.task import Expression, Task
from mpcompile.ir import Value
from mpcompile.scheduling.buffer_packing import get_row_offset, map_members

_BUFFER_ALIGNMENT = 256


class Allocator(Protocol):
    def allocate_tensor(self, shape: tuple[int, ...], size: int, dtype: torch.dtype) -> Tensor: ...

    def allocate_arena(self, byte_counts: Sequence[int]) -> tuple[Tensor, Sequence[int]]:
        """Returns a tensor that owns one buffer for each of `byte_counts`, and the buffers' addresses."""


def view_member(array: Tensor, pack: Value, member: Value, dtype: torch.dtype) -> Tensor:
    """Returns the part of `array`, which holds `pack`, that holds `member`."""
    storage_type, shape = get_storage_type(member, dtype), (*array.shape[: pack.num_row_dims], *member.shape)
    start = math.prod(array.shape[: pack.num_row_dims]) * get_row_offset(pack, member) // storage_type.itemsize
    return array.view(-1).view(storage_type)[start : start + math.prod(shape)].view(shape)


class BatchWriter:
    """Writes `run(*inputs)`, which returns a tensor for each of `results`: a new one, unless it is an input."""

    def __init__(
        self,
        tasks: Sequence[tuple[Task, Hashable]],
        inputs: Sequence[Value],
        results: Sequence[Value],
        dtype: torch.dtype,
    ) -> None:
        self._dtype, self._input_count, self._result_count = dtype, len(inputs), len(results)
        self._names = {x: f"x{i}" for i, x in enumerate(inputs)}
        self._variables: dict[str, str] = {}
        self._table: dict[str, int] = {}
        self._buffers: dict[str, str] = {}
        """The byte count of each buffer in the arena."""
        self._free_buffers: dict[str, list[str]] = defaultdict(list)
        self._scratch: list[str] = []
        self.launches: list[driver.Launch] = []
        self._lines = [self._allocate_result(x, f"y{i}") for i, x in enumerate(results)]
        self._names |= {x: f"y{i}" for i, x in enumerate(results)}
        self._names |= {x: f"{name}.data_ptr()" for x, name in self._names.items() if x.dtype != "domain"}
        for member, pack in map_members(inputs).items():
            row_count = self._names[pack.row_domain] if pack.domain else 1
            address = self.define_size(self._names[pack])
            self._names[member] = f"{address} + {row_count} * {get_row_offset(pack, member)}"
        self._add_tasks(tasks)

    def _get_shape(self, x: Value) -> list[Expression]:
        return [*([self._names[x.row_domain]] if x.domain else []), *x.shape]

    def _allocate_result(self, x: Value, name: str) -> str:
        """Returns the line that binds `name` to the tensor of the result `x`: its input, or a new allocation."""
        if x in self._names:
            return f"{name} = {self._names[x]}"
        shape = "".join(f"{size}, " for size in self._get_shape(x))
        return f"{name} = allocate(({shape}), 0, {get_storage_type(x, self._dtype)})"

    def _acquire_buffer(self, byte_count: str) -> str:
        """Returns the variable of an arena buffer of `byte_count` bytes, and reuses a free buffer of that size."""
        byte_count = self.define_size(f"({byte_count}) + {_BUFFER_ALIGNMENT - 1} & -{_BUFFER_ALIGNMENT}")
        name = self._free_buffers[byte_count].pop() if self._free_buffers[byte_count] else f"b{len(self._buffers)}"
        self._buffers[name] = byte_count
        return name

    def _add_tasks(self, tasks: Sequence[tuple[Task, Hashable]]) -> None:
        """Assigns buffers to the results of `tasks`, and emits their launches.

        After its last reader, a buffer is reused for a value of the same size.
        """
        last_use = {x: task for task, _ in tasks for x in (*task.results, *task.inputs)}
        for task, configuration in tasks:
            for x in task.results:
                if x not in self._names:
                    row_bytes = x.row_numel * get_storage_type(x, self._dtype).itemsize
                    self._names[x] = self._acquire_buffer(
                        f"{self._names[x.row_domain] if x.domain else 1} * {row_bytes}"
                    )
            task.emit_launches(self, configuration)
            expired = [self._names[x] for x in dict.fromkeys([*task.results, *task.inputs]) if last_use[x] is task]
            for name in [*self._scratch, *filter(self._buffers.__contains__, expired)]:
                self._free_buffers[self._buffers[name]].append(name)
            self._scratch.clear()

    def get_name(self, x: Value) -> str:
        while x not in self._names and x.op in ALIASING_OPS:
            x = x.args[0]
        return self._names[x]

    def define_size(self, expression: str) -> str:
        return self._variables.setdefault(expression, f"s{len(self._variables)}")

    def allocate_scratch(self, byte_count: str) -> str:
        self._scratch.append(self._acquire_buffer(byte_count))
        return self._scratch[-1]

    def add_launch(self, function: Function, programs: Expression, arguments: Sequence[Expression]) -> None:
        grid, *indices = (self._table.setdefault(str(x), len(self._table)) for x in (programs, *arguments))
        self.launches.append(driver.Launch(function, grid, indices))

    def compile_function(self, allocator: Allocator) -> Callable[..., list[Tensor]]:
        """Returns the compiled `run(*inputs)`, which allocates its results and its arena with `allocator`."""
        lines = [*self._lines, *(f"{name} = {expression}" for expression, name in self._variables.items())]
        if self._buffers:
            lines.append(f"arena, [{', '.join(self._buffers)}] = allocate_arena([{', '.join(self._buffers.values())}])")
        lines.append(f"launch({', '.join(self._table)})")
        lines.append(f"return [{', '.join(f'y{i}' for i in range(self._result_count))}]")
        header = f"def run({', '.join(f'x{i}' for i in range(self._input_count))}):"
        namespace: dict[str, Any] = {"torch": torch, "allocate": allocator.allocate_tensor}
        namespace["allocate_arena"] = allocator.allocate_arena
        namespace["launch"] = driver.cuda.prepare_launches(self.launches, len(self._table))
        exec(compile("\n    ".join([header, *lines]), "<mpcompile launches>", "exec"), namespace)
        run: Callable[..., list[Tensor]] = namespace["run"]
        return run
