"""Fuzzers that test the front end, the soundness of the analyses, and every back end against the interpreter."""
