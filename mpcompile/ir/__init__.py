"""The typed graph IR."""

from mpcompile.ir import ops
from mpcompile.ir.interpreter_inputs import InterpreterInputs
from mpcompile.ir.program import Binding, Init, Parameter, Port, Program, SourceLocation
from mpcompile.ir.value import OPS, IRError, Type, Value, make

__all__ = [
    "OPS",
    "Binding",
    "IRError",
    "Init",
    "InterpreterInputs",
    "Parameter",
    "Port",
    "Program",
    "SourceLocation",
    "Type",
    "Value",
    "make",
    "ops",
]
