"""Fixtures, test cases and assertions that several test modules share. No test module imports another."""
