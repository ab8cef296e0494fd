"""The ONNX back end, which compiles a program and its weights to an ONNX model."""

from mpcompile.backends.onnx.inputs import get_eigen_inputs
from mpcompile.backends.onnx.metadata import Metadata
from mpcompile.backends.onnx.model import build_model

__all__ = ["Metadata", "build_model", "get_eigen_inputs"]
