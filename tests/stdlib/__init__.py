"""Tests of the standard library and the model library in `specs/`."""
