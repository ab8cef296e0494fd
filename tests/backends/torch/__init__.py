"""Tests of `mpcompile.backends.torch`."""
