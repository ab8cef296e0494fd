"""Tests of `mpcompile.syntax`."""
