"""Tests of `mpcompile.export`."""
