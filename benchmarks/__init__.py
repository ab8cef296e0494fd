"""Benchmarks of speed and accuracy against PyTorch Geometric, and of compile time."""
