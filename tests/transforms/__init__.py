"""Tests of `mpcompile.transforms`."""
