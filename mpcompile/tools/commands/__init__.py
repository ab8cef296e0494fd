"""Implements the subcommands.

Each module defines `add_arguments(parser)` and `run_command(options)`, which returns the exit status. The module's
docstring is the command's help text.
"""
