"""Tests of `mpcompile.ir`."""
