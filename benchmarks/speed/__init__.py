"""Measures the speed of single layers on the CPU against the fastest mode of PyTorch Geometric."""
