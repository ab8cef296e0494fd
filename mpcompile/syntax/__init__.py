"""Parses the text of a spec into a syntax tree."""

from mpcompile.syntax.parser import parse

__all__ = ["parse"]
