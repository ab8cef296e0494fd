"""Tests of `mpcompile.analysis`."""
