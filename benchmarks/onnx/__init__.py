"""Times exported models in onnxruntime against PyTorch Geometric's exports."""
