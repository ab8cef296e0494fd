"""Tests of `mpcompile.backends`."""
