"""File handling that any package may use."""
