"""Locations of the repository and of the data sets."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def require_data_file(name):
    """Returns the path of `name` under `MPCOMPILE_DATA`, or skips the test if that file does not exist."""
    path = Path(os.environ.get("MPCOMPILE_DATA", "/nonexistent")) / name
    if not path.is_file():
        pytest.skip(f"set MPCOMPILE_DATA to a directory that contains {name}")
    return path
