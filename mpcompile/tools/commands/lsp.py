"""Serve editors over the Language Server Protocol, on standard input and output.

It needs one more package: pip install pygls
"""

import argparse
from importlib.util import find_spec

from mpcompile.tools.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stdio", action="store_true", help="the only transport; accepted because editors pass it")


def run_command(options: argparse.Namespace) -> int:
    if find_spec("pygls") is None:
        raise UsageError("the language server needs one more package: pip install pygls")
    from mpcompile.tools.lsp.server import server

    server.start_io()
    return 0
