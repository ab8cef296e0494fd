"""Lists the specs that ship with the package."""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from mpcompile.elaborate import Declaration, read_module


def _get_spec_directory(name: str) -> Path:
    return Path(str(files("mpcompile.specs").joinpath(name)))


def list_models() -> dict[str, Path]:
    """Returns the path of each model spec in the library, keyed by file stem."""
    return {path.stem: path for path in sorted(_get_spec_directory("models").glob("*.mp"))}


def list_standard_modules() -> Iterator[tuple[str, dict[str, Declaration]]]:
    """Yields the name of each `std` module with its declarations, except functions.

    For a module that declares nothing, these are the declarations that it imports.
    """
    for path in sorted(_get_spec_directory("std").glob("*.mp")):
        module = read_module(path)
        declarations = module.declarations or module.imports
        yield f"std.{path.stem}", {name: x for name, x in sorted(declarations.items()) if x.keyword != "fn"}
