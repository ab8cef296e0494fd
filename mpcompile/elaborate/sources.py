"""Reads the text of specs. This is the only part of the front end that reads spec files."""

import codecs
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import BinaryIO

from mpcompile.diagnostics import Span
from mpcompile.syntax.error_hints import MAX_FILE_SIZE, make_error, make_span

LIBRARY_DIRECTORY = str(files("mpcompile.specs") / "std")


@dataclass(frozen=True)
class Source:
    file: str
    text: str = field(repr=False)


Loader = Callable[[str, Source], Source | None]
"""`loader(dotted_name, importer)` returns the source that an import names, or None if there is none."""


def read_source(path: str | os.PathLike[str]) -> Source:
    """Returns the contents of the UTF-8 file at `path`, or raises `SpecError`."""
    file = os.fspath(path)
    try:
        with open(file, "rb") as stream:
            return decode_source(stream, file)
    except OSError as error:
        fix = f"did you mean `{file}.mp`?" if os.path.isfile(f"{file}.mp") else ""
        if "\n" in file:
            file, fix = f"{file.strip()[:30]}...", "this looks like the text of a spec, which `mpcompile.loads` takes"
        raise make_error(Span(file, 1, 1, 1, 1), f"cannot read `{file}`: {error.strerror}", fix, "file") from None


def decode_source(stream: BinaryIO, file: str) -> Source:
    """Returns the UTF-8 text of `stream` as a source named `file`, or raises `SpecError`."""
    # A character takes at most four bytes, so this is enough for the parser to see that a file is too long.
    data = stream.read(4 * MAX_FILE_SIZE + 8)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise make_error(Span(file, 1, 1, 1, 1), "the file is UTF-16 text", "save it as UTF-8", "file")
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        return Source(file, codecs.utf_8_decode(data, "strict", len(data) < 4 * MAX_FILE_SIZE)[0])
    except UnicodeDecodeError as error:
        span = make_span(data.decode(errors="replace"), file, len(data[: error.start].decode()))
        message = f"the file is not UTF-8 text: it holds the byte 0x{data[error.start]:02X} here"
        raise make_error(span, message, "save it as UTF-8", "file") from None


def read_library_source(name: str) -> Source | None:
    """Returns the source of the standard library module `name`, such as `std.aggr`, or None."""
    path = str(files("mpcompile.specs").joinpath(name.replace(".", "/") + ".mp"))
    return read_source(path) if os.path.isfile(path) else None


def is_library(source: Source) -> bool:
    """Returns whether `source` is a file of the installed standard library, with the text that it has on disk."""
    path = Path(source.file)
    return path.is_relative_to(LIBRARY_DIRECTORY) and path.is_file() and read_source(path) == source


def get_library_name(source: Source) -> str | None:
    """Returns the dotted name of a file of the installed standard library, or None for any other source."""
    if not is_library(source):
        return None
    return ".".join(["std", *Path(source.file).relative_to(LIBRARY_DIRECTORY).with_suffix("").parts])


def strip_directory(source: Source) -> Source:
    """Returns `source` under its base name, or under its path from `std` if it is a file of the standard library."""
    name = get_library_name(source)
    return Source(f"{name.replace('.', '/')}.mp" if name else os.path.basename(source.file), source.text)


def restore_source(source: Source) -> Source:
    """Returns the installed library file that a pickled `source` names and equals, or else `source`."""
    match = re.search(r"(?:^|/)(std(?:/\w+)+)\.mp$", source.file)
    installed = read_library_source(match[1].replace("/", ".")) if match else None
    return installed if installed and installed.text == source.text else source


def read_imported_source(name: str, importer: Source) -> Source | None:
    """Reads `std.name` from the standard library, and `package.name` from `package/name.mp` beside `importer`."""
    if name.startswith("std."):
        return read_library_source(name)
    path = Path(importer.file).parent / (name.replace(".", "/") + ".mp")
    return read_source(path) if os.path.isfile(path) else None
