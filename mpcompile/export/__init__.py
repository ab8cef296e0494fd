"""Export of a model with its weights to a verified ONNX file."""
