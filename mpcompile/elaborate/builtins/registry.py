"""Holds the registry of built-in functions."""

from collections.abc import Callable
from typing import Any, TypeVar

from mpcompile.elaborate.static_values import Builtin

BUILTINS: dict[str, Builtin] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


def register_builtin(name: str, implementation: Callable[..., Any], is_called_implicitly: bool = False) -> None:
    BUILTINS[name] = Builtin(name, implementation, is_called_implicitly)


def builtin(implementation: Function) -> Function:
    """Registers `implementation` under its Python name, without any trailing underscore."""
    register_builtin(implementation.__name__.rstrip("_"), implementation)
    return implementation
