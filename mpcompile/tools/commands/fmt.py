"""Rewrite specs in the standard layout.

Comments and line breaks inside brackets are kept. A file with a syntax error is reported and left as it is.

examples:
  mpcompile fmt specs/
  mpcompile fmt --check specs/
  mpcompile fmt - < gcn.mp
"""

import argparse
import sys

from mpcompile.diagnostics import SpecError
from mpcompile.elaborate.sources import decode_source, read_source
from mpcompile.syntax.formatter import format_text
from mpcompile.tools.colour import colourize_diagnostics
from mpcompile.tools.commands.lint import expand_spec_paths, format_count
from mpcompile.tools.errors import UsageError
from mpcompile.utils.atomic_write import write_atomically

STDIN = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = "a .mp file, a directory to search for them, or - to filter standard input"
    parser.add_argument("paths", nargs="+", metavar="PATH", help=help)
    parser.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if a file would change")


def _format_stdin(check: bool) -> int:
    """Writes standard input, formatted, to standard output and returns the exit status.

    With `check`, writes nothing and returns 1 if formatting would change the text.
    """
    source = decode_source(sys.stdin.buffer, "<stdin>")
    result = format_text(source.text, source.file)
    if not check:
        sys.stdout.buffer.write(result.encode())
    return check and result != source.text


def _format_file(file: str, check: bool) -> bool:
    """Returns whether formatting changes `file`, and rewrites the file unless `check` is set."""
    text = read_source(file).text
    if (result := format_text(text, file)) == text:
        return False
    if not check:
        write_atomically(file, result.encode())
    print(f"{'would reformat' if check else 'reformatted'} {file}")
    return True


def run_command(options: argparse.Namespace) -> int:
    if options.paths == [STDIN]:
        return _format_stdin(options.check)
    if STDIN in options.paths:
        raise UsageError("- cannot be combined with other paths")
    files, changed_count, failed_count = list(dict.fromkeys(expand_spec_paths(options.paths))), 0, 0
    for file in files:
        try:
            changed_count += _format_file(file, options.check)
        except (SpecError, OSError) as error:
            failed_count += 1
            report = f"error: {file}: {error.strerror}" if isinstance(error, OSError) else f"{error}\n"
            print(colourize_diagnostics(report, sys.stderr), file=sys.stderr)
    outcome = f"{changed_count} {'to reformat' if options.check else 'reformatted'}"
    failures = f", {failed_count} with errors" if failed_count else ""
    print(f"{format_count(len(files), 'file')} checked: {outcome}{failures}")
    return bool(failed_count or (changed_count and options.check))
