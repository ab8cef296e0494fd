"""Runs the command line interface for `python -m mpcompile`."""

import sys

from mpcompile.tools.cli import main

sys.exit(main())
