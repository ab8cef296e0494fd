"""Tests of `mpcompile.lowering`."""
