"""Check specs for mistakes and for broken symmetry.

Hyperparameters take their defaults, then --set, then sample sizes. What no sample fits is reported as `unchecked`.

examples:
  mpcompile lint specs/
  mpcompile lint gat.mp --set heads=4 --format json
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from mpcompile.diagnostics import Diagnostic, SpecError, render_diagnostic
from mpcompile.driver.lint import lint_module
from mpcompile.elaborate import read_module
from mpcompile.tools.colour import colourize_diagnostics
from mpcompile.tools.errors import DataError
from mpcompile.tools.options import add_set_option, check_setting_names, parse_settings
from mpcompile.tools.sarif import format_sarif

_PACKAGE_DIRECTORIES = ("site-packages", "dist-packages", "node_modules")


def format_count(count: int, noun: str) -> str:
    """Returns `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count} {noun}{'s' * (count != 1)}"


def _format_text(diagnostics: list[Diagnostic], file_count: int) -> str:
    counts = [
        format_count(sum(x.severity == severity for x in diagnostics), severity) for severity in ("error", "warning")
    ]
    summary = f"{format_count(file_count, 'file')} checked: {', '.join(counts) if diagnostics else 'no problems'}"
    return colourize_diagnostics("\n\n".join([*map(render_diagnostic, diagnostics), summary]), sys.stdout)


def _format_json(diagnostics: list[Diagnostic], file_count: int) -> str:
    records = [
        {"code": x.code, "severity": x.severity, "message": x.message}
        | {name: getattr(x.span, name) for name in ("file", "line", "column", "end_line", "end_column")}
        | {"notes": [f"{title}: {text}" for title, text in x.notes]}
        for x in diagnostics
    ]
    return json.dumps(records, indent=2)


FORMATS = {"text": _format_text, "json": _format_json, "sarif": lambda diagnostics, files: format_sarif(diagnostics)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a .mp file, or a directory to search for them")
    add_set_option(parser)
    parser.add_argument("--format", choices=FORMATS, default="text", help="how to print the findings (default: text)")


def _is_skipped_directory(directory: Path) -> bool:
    """Returns whether `directory` is hidden or holds installed packages, as a virtual or conda environment does."""
    is_environment = any(os.path.exists(directory / marker) for marker in ("pyvenv.cfg", "conda-meta"))
    return is_environment or directory.name.startswith(".") or directory.name in _PACKAGE_DIRECTORIES


def _find_spec_files(root: str) -> Iterator[Path]:
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = [name for name in subdirectories if not _is_skipped_directory(Path(directory, name))]
        files = (Path(directory, name) for name in names if name.endswith(".mp") and not name.startswith("."))
        yield from filter(Path.is_file, files)


def expand_spec_paths(paths: list[str]) -> Iterator[str]:
    """Yields each file in `paths`, and the .mp files under each directory in `paths`."""
    for path in paths:
        files = [str(x) for x in sorted(_find_spec_files(path))] if Path(path).is_dir() else [path]
        if not files:
            raise DataError(f"there is no .mp file in {path}")
        yield from files


def run_command(options: argparse.Namespace) -> int:
    files, modules = list(dict.fromkeys(expand_spec_paths(options.paths))), []
    diagnostics: list[Diagnostic] = []
    for file in files:
        try:
            modules.append(read_module(file))
        except SpecError as error:
            diagnostics += error.diagnostics
    if not diagnostics:
        hyperparameters = {
            x.name: x
            for module in modules
            for declaration in module.declarations.values()
            for x in declaration.hyperparameters
        }
        check_setting_names(dict(options.set), hyperparameters, "the spec")
    diagnostics += [x for module in modules for x in lint_module(module, parse_settings(module, options.set))]
    diagnostics = list(dict.fromkeys(diagnostics))
    print(FORMATS[options.format](diagnostics, len(files)))
    return any(x.severity == "error" for x in diagnostics)
