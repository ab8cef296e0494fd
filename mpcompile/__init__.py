"""A compiler for graph neural networks. Public names are imported lazily, so that linting never imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpcompile.api.module import Model
    from mpcompile.api.program_module import from_program
    from mpcompile.api.spec import Spec, load, loads
    from mpcompile.diagnostics import Diagnostic, SpecError
    from mpcompile.driver.elaborate_and_check import SpecWarning
    from mpcompile.driver.lint import lint
    from mpcompile.export.onnx import export_onnx
    from mpcompile.runtime.graph import Graph

__version__ = "0.1.0"
__all__ = [
    "Diagnostic",
    "Graph",
    "Model",
    "Spec",
    "SpecError",
    "SpecWarning",
    "export_onnx",
    "from_program",
    "lint",
    "load",
    "loads",
]

_DEFINING_MODULES = {
    "Diagnostic": "diagnostics",
    "Graph": "runtime.graph",
    "Model": "api.module",
    "Spec": "api.spec",
    "SpecError": "diagnostics",
    "SpecWarning": "driver.elaborate_and_check",
    "export_onnx": "export.onnx",
    "from_program": "api.program_module",
    "lint": "driver.lint",
    "load": "api.spec",
    "loads": "api.spec",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'mpcompile' has no attribute {name!r}")
    attribute = globals()[name] = getattr(import_module(f"mpcompile.{_DEFINING_MODULES[name]}"), name)
    return attribute


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
