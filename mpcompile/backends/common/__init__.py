"""Generates Python that calls PyTorch operators, for the `torch` back end and the host code of fused kernels."""
