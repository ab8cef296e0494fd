"""The `torch.nn.Module` of an IR program that has no spec."""

from typing import Any

from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_compiling

from mpcompile.api.backend_registry import validate_backend
from mpcompile.api.compiled_program import CompiledProgram
from mpcompile.api.hooks import run_weight_hooks
from mpcompile.api.state import Scope, get_tensor
from mpcompile.ir import Program
from mpcompile.ir.serial import from_json, to_json
from mpcompile.ir.verify import verify_program
from mpcompile.runtime.dispatch_modes import is_recording_mode_active


class ProgramModule(Scope):
    """Runs a fixed program. Its submodules only hold the parameters and buffers.

    Pickles store this class's path and the names of its instance attributes, so these must not change.
    """

    _compiled: CompiledProgram
    _paths: list[tuple[str, ...]]

    def __init__(self, program: Program, backend: str) -> None:
        super().__init__()
        self._compiled = CompiledProgram(program, backend)
        for parameter in program.parameters:
            self._declare_parameter(parameter)
        self._paths = [tuple(parameter.key.split(".")) for parameter in program.parameters]
        scopes = dict(self.named_modules())
        for alias, source in program.aliases:
            if source in scopes:
                scope, name = self._get_parent_module(alias)
                scope._modules[name] = scopes[source]

    def __getstate__(self) -> dict[str, Any]:
        """Returns the module's state with the program as IR JSON, which later releases can read."""
        return vars(self) | {"_compiled": (to_json(self._compiled.program), self._compiled.backend)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        text, backend = state["_compiled"]
        super().__setstate__(state | {"_compiled": CompiledProgram(from_json(text), backend)})

    def _get_name(self) -> str:
        return self._compiled.program.name

    def _read_state(self) -> list[Tensor]:
        """Returns the tensor of each of the program's parameters. Raises an error for an edit that it would ignore."""
        owners: dict[tuple[str, ...], Any] = {(): self}
        for path in self._paths:
            for length in range(1, len(path)):
                if (prefix := path[:length]) not in owners:
                    owner = owners[prefix] = owners[prefix[:-1]]._modules.get(prefix[-1])
                    if not isinstance(owner, Scope) or hasattr(owner, "_definition"):
                        raise TypeError(f"`{'.'.join(prefix)}` was replaced, but an IR program cannot be edited")
                    run_weight_hooks(owner)
        return [get_tensor(owners[path[:-1]], path[-1]) for path in self._paths]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or _is_tracing() or is_recording_mode_active():
            from mpcompile.api.tracing import trace_call  # Deferred, since it imports Dynamo.

            return trace_call(self._compiled, self.training, self._read_state(), args, kwargs)
        return self._compiled.run(self.training, self._read_state(), args, kwargs)


def from_program(program: Program, *, backend: str = "auto") -> ProgramModule:
    """Returns a module that runs `program`, with newly initialised weights.

    It raises `IRError` if `program` is malformed. The symmetry of `program` is not checked.
    """
    if not isinstance(program, Program):
        raise TypeError(f"`program` must be an mpcompile.ir.Program, not {type(program).__name__}")
    validate_backend(backend)
    return ProgramModule(verify_program(program), backend)
