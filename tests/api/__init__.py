"""Tests of `mpcompile.api`."""
