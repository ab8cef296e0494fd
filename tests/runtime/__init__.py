"""Tests of `mpcompile.runtime`."""
