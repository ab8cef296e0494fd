"""Tests of `mpcompile.elaborate`."""
