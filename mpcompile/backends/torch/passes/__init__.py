"""The passes that only the `torch` back end runs."""
