"""Tests of `mpcompile.tools`."""
