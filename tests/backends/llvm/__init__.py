"""Tests of `mpcompile.backends.llvm`."""
