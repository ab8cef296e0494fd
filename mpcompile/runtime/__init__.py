"""Binds and validates the arguments of a call, caches graph structures, and runs compiled programs."""
