"""Runs the front end and the analyses on a spec. Nothing here imports torch."""
