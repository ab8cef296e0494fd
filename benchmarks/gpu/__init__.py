"""Measures the speed of single layers on a GPU against PyTorch Geometric."""
