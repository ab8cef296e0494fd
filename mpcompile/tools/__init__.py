"""Implements the command line, the language server and syntax highlighting."""
