"""Tests of `mpcompile.backends.onnx`."""
