"""Defines the exceptions that the command line reports without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(Exception):
    """The command-line arguments are invalid. The exit status is 2."""


class DataError(Exception):
    """A file, such as a graph or weights file, is invalid or missing. The exit status is 1."""


@contextmanager
def attribute_errors_to(file: str) -> Iterator[None]:
    """Converts the API's input validation errors inside the block to a `DataError` that names `file`."""
    try:
        yield
    except (ValueError, TypeError, IndexError) as error:
        raise DataError(f"{file}: {error}") from None
