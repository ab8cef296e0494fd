"""Tests of `mpcompile.backends.triton`."""
