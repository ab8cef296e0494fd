"""Implements the language server. Only `server` depends on the protocol's types."""
