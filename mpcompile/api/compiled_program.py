"""A callable IR program: binds arguments, and compiles a variant per mode, device and set of input shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mpcompile.api.backend_registry import get_program_runner
from mpcompile.api.outputs import OutputPacker, get_output_packer
from mpcompile.driver.elaborate_and_check import Shapes
from mpcompile.ir import Program
from mpcompile.runtime.binding import Binder, BoundArguments
from mpcompile.runtime.call_fast_path import CallFastPath, create_fast_path
from mpcompile.runtime.dispatch_modes import count_dispatch_modes
from mpcompile.runtime.index_validation import is_func_transform_active
from mpcompile.runtime.program_runner import ProgramRunner
from mpcompile.runtime.pyg_aliases import convert_aggregation_call
from mpcompile.runtime.signature import derive_signature
from mpcompile.runtime.storage import is_wrapper

COMPILED_PROGRAMS: "WeakValueDictionary[str, CompiledProgram]" = WeakValueDictionary()
"""Maps `CompiledProgram.key` to the object, since a traced graph can hold a string but not an object."""


class CompiledVariant(NamedTuple):
    """A program compiled for one back end, mode, device, set of absent inputs and set of open shapes."""

    runner: ProgramRunner
    state_indices: list[int] | None
    """The indices of the model's parameters and buffers that it reads, or None if it reads all of them in order."""
    output_packer: OutputPacker

    def select_state(self, state: list[Tensor]) -> list[Tensor]:
        """Returns the tensors of `state`, the model's parameters and buffers, that this variant reads."""
        return state if self.state_indices is None else [state[i] for i in self.state_indices]


class CompiledProgram:
    """An IR program with its argument binder and its cache of compiled variants. It holds no weights.

    `Blueprint` extends it with the variants for which the spec must be elaborated again.
    """

    has_observers = False
    """Whether a call also returns the values that the hooks of submodules read."""

    def __init__(
        self, program: Program, backend: str, open_names: Sequence[str] = (), is_aggregator: bool = False
    ) -> None:
        """Prepares `program` for calls. The feature shapes of the inputs `open_names` may differ between calls."""
        self.program, self.backend = program, backend
        self.binder = Binder(program.name, derive_signature(program))
        self.accepts_aggregation_call = is_aggregator and self.binder.names[1:] == ["batch", "num_graphs"]
        inputs_by_name = {program_input.name: program_input for program_input in program.inputs}
        self.open_inputs = [
            (name, inputs_by_name[name].value.num_row_dims) for name in open_names if name in inputs_by_name
        ]
        self.optional_input_names = [name for name in self.binder.inputs if name not in self.binder.required]
        self.variants: dict[tuple[Any, ...], CompiledVariant] = {}
        self.fast_paths: dict[tuple[Any, ...], tuple[CallFastPath | None, CompiledVariant]] = {}
        self.output_packer = self._get_output_packer(program)
        self.passed_inputs: dict[str, tuple[int, ...]] = {}
        """The feature shape of each optional input that a call has passed. `export_onnx` keeps these inputs."""
        self.key = uuid4().hex
        COMPILED_PROGRAMS[self.key] = self

    def __deepcopy__(self, memo: Any) -> "CompiledProgram":
        return self

    def _specialize_call(self, training: bool, absent: Sequence[str], shapes: Shapes) -> tuple[Program, OutputPacker]:
        """Returns the program and output packer for calls that omit the inputs `absent` and have the open `shapes`."""
        for program_input in self.program.inputs:
            if program_input.name in absent and not program_input.default:
                raise TypeError(
                    f"{self.binder.format_usage()} needs `{program_input.name}`, which has no default in the IR program"
                )
        return self.program.with_defaults(absent).specialize_mode(training), self.output_packer

    def _compile_variant(
        self, backend: str, training: bool, device: torch.device, absent: tuple[str, ...], shapes: Any
    ) -> CompiledVariant:
        program, outputs = self._specialize_call(training, absent, {name: tuple(shape) for name, shape in shapes})
        indices = {p.key: i for i, p in enumerate(self.program.parameters)}
        state_indices = [indices[p.key] for p in program.parameters]
        runner = get_program_runner(program, backend, device.type)
        return CompiledVariant(runner, None if state_indices == list(indices.values()) else state_indices, outputs)

    def _get_output_packer(self, program: Program) -> OutputPacker:
        return get_output_packer(self.program.name, tuple(x.name for x in program.outputs))

    def bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BoundArguments:
        """Returns `args` and `kwargs` by name. An aggregator also accepts the arguments of PyG's `Aggregation`."""
        return self.binder.bind_arguments(
            *(convert_aggregation_call(args, kwargs) if self.accepts_aggregation_call else (args, kwargs))
        )

    def get_open_input_shapes(self, arguments: BoundArguments) -> dict[str, tuple[int, ...]]:
        """Returns the feature shape of each input in `arguments` whose shape may differ between calls."""
        return {
            name: tuple(map(int, arguments[name].shape[num_row_dims:]))
            for name, num_row_dims in self.open_inputs
            if name in arguments
        }

    def get_variant(
        self, training: bool, arguments: BoundArguments, device: torch.device, use_eager: bool = False
    ) -> CompiledVariant:
        """Returns the variant for a call with `arguments`, compiling it on first use, and updates `passed_inputs`.

        `use_eager` selects the `torch` back end regardless of `self.backend`.
        """
        key = (
            "torch" if use_eager else self.backend,
            training,
            device,
            tuple([name for name in self.optional_input_names if name not in arguments])
            if self.optional_input_names
            else (),
            tuple(self.get_open_input_shapes(arguments).items()) if self.open_inputs else (),
        )
        variant = self.variants.get(key) or self.variants.setdefault(key, self._compile_variant(*key))
        self.passed_inputs.update(self.binder.get_optional_input_shapes(arguments))
        return variant

    def run(self, training: bool, state: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the program on `args`, `kwargs` and the parameters and buffers `state`, and returns its outputs.

        A call whose argument names and types match an earlier call's tries that call's `CallFastPath` first.
        """
        if self.accepts_aggregation_call:
            args, kwargs = convert_aggregation_call(args, kwargs)
        values = (*args, *kwargs.values())
        # Generated kernels cannot read `torch.func` tensors or propagate tangents, and dispatch modes do not see them.
        use_eager = is_func_transform_active() or forward_ad._current_level >= 0 or count_dispatch_modes() > 0
        call_key = (training, use_eager, *kwargs, *map(type, values))
        cached = self.fast_paths.get(call_key)
        if cached and cached[0]:
            outputs = cached[0](values, cached[1].select_state(state))
            if outputs is not None:
                return cached[1].output_packer.pack_outputs(outputs)
        binder = self.binder
        arguments = binder.bind_arguments(args, kwargs)
        device = state[0].device if state else binder.get_device(arguments)
        use_eager = use_eager or any(
            map(is_wrapper, [*state, *[arguments[name] for name in binder.inputs if name in arguments]])
        )
        variant = self.get_variant(training, arguments, device, use_eager)
        inputs = [arguments[name] for name in variant.runner.input_names]
        try:
            structure = binder.get_structure(arguments, device)
        except (IndexError, ValueError):
            variant.runner.check_feature_shapes(inputs)
            raise
        outputs = variant.runner(structure, inputs, variant.select_state(state), device)
        if not (use_eager or (cached and cached[1] is variant)):
            self.fast_paths[call_key] = create_fast_path(binder, variant.runner, args, kwargs, device), variant
        return variant.output_packer.pack_outputs(outputs)
