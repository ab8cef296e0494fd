"""Check, compile and run graph neural networks written as .mp specs."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from mpcompile import __version__
from mpcompile.diagnostics import SpecError
from mpcompile.driver.elaborate_and_check import SpecWarning
from mpcompile.tools.colour import colourize_diagnostics
from mpcompile.tools.commands import compile, explain, fmt, lint, listing, lsp, new, run
from mpcompile.tools.errors import DataError, UsageError

COMMANDS = {
    "lint": lint,
    "compile": compile,
    "run": run,
    "explain": explain,
    "list": listing,
    "new": new,
    "fmt": fmt,
    "lsp": lsp,
}
EPILOG = """\
Run `mpcompile COMMAND --help` for a command's options.
Exit status: 0 fine, 1 the spec or the data has errors, 2 wrong usage."""


def _build_parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    parser = argparse.ArgumentParser(prog="mpcompile", description=__doc__, epilog=EPILOG, **style)
    parser.add_argument("--version", action="version", version=f"mpcompile {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        summary, _, details = str(command.__doc__).partition("\n\n")
        subparser = commands.add_parser(name, help=summary, description=summary, epilog=details, **style)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run_command, parser=subparser)
    return parser


def _print_diagnostic(text: str) -> None:
    print(colourize_diagnostics(text, sys.stderr), file=sys.stderr)


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    """Prints `message` to standard error without Python's file and line prefix. Replaces `warnings.showwarning`."""
    _print_diagnostic(f"{message}\n" if category is SpecWarning else f"warning: {message}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command in `arguments` (default: `sys.argv`) and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Identifiers may hold any Unicode letter, and SVG redirected to a file must be UTF-8 in every locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    options = _build_parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return int(options.run(options))
    except UsageError as error:
        options.parser.error(str(error))
    except SpecError as error:
        _print_diagnostic(str(error))
    except DataError as error:
        _print_diagnostic(f"error: {error}")
    except BrokenPipeError:
        sys.stdout = sys.stderr  # Flushing the closed pipe at exit would raise again.
    except OSError as error:
        _print_diagnostic(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except MemoryError:
        _print_diagnostic("error: out of memory")
    except KeyboardInterrupt:
        return 130
    return 1
