"""Copy a model of the library to a new file, to edit.

Files that it imports from beside itself are copied too. No file is ever overwritten.

examples:
  mpcompile new mine --from gat
  mpcompile list
"""

import argparse
import os
from pathlib import Path

from mpcompile.diagnostics import format_name_suggestion
from mpcompile.elaborate import read_module
from mpcompile.tools.errors import DataError, UsageError
from mpcompile.utils.atomic_write import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the file to write; .mp is added if it is missing")
    help = "a model that `mpcompile list` shows (default: gcn)"
    parser.add_argument("--from", dest="origin", default="gcn", metavar="MODEL", help=help)


def run_command(options: argparse.Namespace) -> int:
    from mpcompile.tools.library import list_models

    model_paths, model_name = list_models(), options.origin.lower().removesuffix(".mp")
    if model_name not in model_paths:
        hint = format_name_suggestion(model_name, model_paths) or f"there are: {', '.join(model_paths)}"
        raise UsageError(f"the library has no model `{options.origin}`; {hint}")
    if not os.path.basename(options.name.removesuffix(".mp")).strip("."):
        raise UsageError(f"`{options.name}` is not the name of a file")
    target = Path(options.name.removesuffix(".mp") + ".mp")
    imported_files = {
        target.with_name(path.name): path.read_bytes()
        for path in map(Path, read_module(model_paths[model_name]).files[1:])
    }
    if target in imported_files:
        raise UsageError(f"`{model_name}` imports {target.name}, so it needs another name")
    copies = {path: text for path, text in imported_files.items() if not (path.is_file() and path.read_bytes() == text)}
    copies = {target: model_paths[model_name].read_bytes(), **copies}
    for path in filter(os.path.lexists, copies):
        reason = "" if path == target else f", and differs from the file that `{model_name}` imports"
        raise DataError(f"{path} already exists{reason}; nothing was written")
    for path, text in copies.items():
        write_atomically(path, text)
        print(f"wrote {path}")
    return 0
