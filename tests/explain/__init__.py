"""Tests of `mpcompile.explain`."""
