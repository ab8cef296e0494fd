"""Runs a compiled program: validates and casts its inputs, calls it, and applies its buffer updates."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mpcompile.ir import Program, Value
from mpcompile.ir.structure_requirements import find_structure_requirements
from mpcompile.runtime.index_validation import CPU
from mpcompile.runtime.input_conversion import (
    INTEGER_TYPES,
    as_tensor,
    cast_float_outputs,
    cast_input,
    select_float_types,
)
from mpcompile.runtime.storage import is_in_memory, materialize_tensor
from mpcompile.runtime.structure import Executable, GpuExecutable, GraphStructure


def _make_row_counter(domain: Value) -> Callable[[GraphStructure], int]:
    """Returns a function that reads the row count of `domain` from a `GraphStructure`."""
    name = domain.attrs.get("name", "")
    if domain.category == "nodes":
        return lambda structure: structure.num_nodes[name]
    if domain.category == "edges":
        return lambda structure: structure.edges[name].shape[1]
    return lambda structure: structure.num_graphs


def _make_shape_error(x: Tensor, value: Value, shape: Sequence[int | str]) -> ValueError:
    """Returns the error for a tensor `x` that was passed for `value` but does not have `shape`."""
    unit = f", one row per {value.domain.info.category[:-1]}" if value.domain else ""
    stacked = value.domain and value.shape and x.shape[2:] == value.shape
    hint = "; graphs are batched by joining their rows, as `Batch.from_data_list` does" if stacked else ""
    expected = ", ".join(map(str, shape))
    return ValueError(f"`{value.attrs['name']}` must have shape [{expected}]{unit}, not {list(x.shape)}{hint}")


def _validate_and_cast_tensor(
    x: Tensor, value: Value, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Returns `x`, the tensor for `value`, cast to `dtype`, after checking that it has `shape` and is on `device`.

    A scalar is broadcast to all graphs, and an edge input may omit a trailing axis of size 1.
    """
    name = value.attrs["name"]
    x = materialize_tensor(as_tensor(x, name), name)
    if value.domain and value.domain.category == "graphs" and not x.ndim and not value.shape:
        x = x.to(device).expand(shape).contiguous()
    elif value.domain and value.domain.category == "edges" and (*x.shape, 1) == shape:
        x = x[..., None]
    if x.shape != shape:
        raise _make_shape_error(x, value, shape)
    if x.device != device:
        raise ValueError(f"`{name}` is on {x.device}, but the other tensors are on {device}")
    return cast_input(x, name, dtype)


class ProgramRunner:
    """Validates the inputs of one program, whose mode and defaults are fixed, and calls its executable."""

    def __init__(self, program: Program, executable: Executable, device_type: str) -> None:
        self.executable, self.device_type, self.needs_seed = (
            executable,
            device_type,
            find_structure_requirements(program).seed,
        )
        self.gpu_executable = executable if isinstance(executable, GpuExecutable) else None
        self.program = program
        inputs = [program_input.value for program_input in program.inputs if program_input.value.dtype != "domain"]
        self.input_names = [x.attrs["name"] for x in inputs]
        self.tensor_specs = [
            (x, x.shape, _make_row_counter(x.domain) if x.domain else None, INTEGER_TYPES.get(x.dtype))
            for x in (*inputs, *(p.value for p in program.parameters))
        ]
        self.reads_floats = any(x.dtype == "float" for x, *_ in self.tensor_specs)
        self.float32_specs = [
            (feature_shape, get_row_count, dtype or torch.float32)
            for _, feature_shape, get_row_count, dtype in self.tensor_specs
        ]
        self.updated_indices = [i for i, p in enumerate(program.parameters) if p.update]
        self.output_count = len(program.outputs)
        updates = defaultdict(list)
        for n, i in enumerate(self.updated_indices, self.output_count):
            updates[program.parameters[i].value.dtype].append((i, n))
        self.updates_by_type = list(updates.values())
        """The state and result indices of each updated buffer, grouped by dtype so that one launch copies a group."""

    def accepts_unconverted(self, structure: GraphStructure, tensors: list[Tensor], device: torch.device) -> bool:
        """Returns whether all `tensors` already have the dtype, shape, device and storage for a float32 call."""
        on_cpu = device == CPU
        for i, (feature_shape, get_row_count, dtype) in enumerate(self.float32_specs):
            x = tensors[i]
            if x.dtype is not dtype or x.shape != (
                (get_row_count(structure), *feature_shape) if get_row_count else feature_shape
            ):
                return False
            if not (x.is_cpu if on_cpu else x.device == device) or not is_in_memory(x):
                return False
        return self.reads_floats

    def check_feature_shapes(self, inputs: Sequence[Tensor]) -> None:
        """Raises a ValueError if a node input in `inputs` has the wrong feature shape.

        Such an input also gives a wrong node count, so this error takes priority over errors in the structure.
        """
        for x, (value, *_) in zip(inputs, self.tensor_specs, strict=False):
            if value.domain and value.domain.category == "nodes" and (not x.ndim or x.shape[1:] != value.shape):
                raise _make_shape_error(x, value, ("nodes", *value.shape)) from None

    def validate_and_cast_inputs(
        self, structure: GraphStructure, inputs: list[Tensor], state: Sequence[Tensor], device: torch.device
    ) -> tuple[list[Tensor], torch.dtype]:
        """Returns `inputs` and `state` as one list of validated, cast tensors, and the float type of the results."""
        compute_type, result_type = select_float_types(inputs, state)
        tensors = [
            _validate_and_cast_tensor(
                x,
                value,
                (get_row_count(structure), *feature_shape) if get_row_count else feature_shape,
                dtype or compute_type,
                device,
            )
            for x, (value, feature_shape, get_row_count, dtype) in zip(
                [*inputs, *state], self.tensor_specs, strict=True
            )
        ]
        return tensors, result_type

    def run_validated(self, structure: GraphStructure, tensors: list[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
        """Returns the outputs for `tensors`, which must already be validated, and updates the buffers in `state`."""
        seed = int(torch.randint(2**31, (), device="cpu")) if self.needs_seed else 0
        autocast_type = (
            torch.get_autocast_dtype(self.device_type) if torch.is_autocast_enabled(self.device_type) else None
        )
        if autocast_type:
            with torch.autocast(self.device_type, enabled=False):
                results = self._call_executable(autocast_type, structure, seed, tensors, state)
        else:
            results = self._call_executable(None, structure, seed, tensors, state)
        return [y.contiguous() for y in results]

    def _call_executable(
        self,
        autocast_type: torch.dtype | None,
        structure: GraphStructure,
        seed: int,
        tensors: list[Tensor],
        state: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        if self.gpu_executable:
            results = self.gpu_executable.run_under_autocast(autocast_type, structure, seed, *tensors)
            for updates in self.updates_by_type:
                with torch.no_grad():
                    torch._foreach_copy_([state[i] for i, _ in updates], [results[n] for _, n in updates])
            return results[: self.output_count]
        if not self.updated_indices:
            return self.executable(structure, seed, *tensors)
        self.clone_updated_buffers(tensors)
        return self.apply_buffer_updates(self.executable(structure, seed, *tensors), state)

    def clone_updated_buffers(self, tensors: list[Tensor]) -> None:
        """Replaces each updated buffer in `tensors` with a clone, since the backward pass reads its old value."""
        for i in self.updated_indices:
            tensors[len(self.input_names) + i] = tensors[len(self.input_names) + i].clone()

    def apply_buffer_updates(self, results: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        """Copies the buffers' new values from `results` into `state`, and returns the outputs in `results`."""
        for n, i in enumerate(self.updated_indices, self.output_count):
            state[i].copy_(results[n].detach())
        return results[: self.output_count]

    def __call__(
        self, structure: GraphStructure, inputs: list[Tensor], state: Sequence[Tensor], device: torch.device
    ) -> list[Tensor]:
        """Returns the outputs for `inputs` and `state`, the parameters and buffers, and updates the buffers."""
        tensors = [*inputs, *state]
        if self.accepts_unconverted(structure, tensors, device):
            return self.run_validated(structure, tensors, state)
        tensors, result_type = self.validate_and_cast_inputs(structure, inputs, state, device)
        return cast_float_outputs(self.run_validated(structure, tensors, state), result_type)
