"""Tests that every back end must pass."""
