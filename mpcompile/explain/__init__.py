"""Presents a model's analysis results as data and as diagrams. No module in this package imports torch."""
