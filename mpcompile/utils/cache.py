"""Reads and writes the disk cache, tolerating a full or read-only disk and a missing home directory."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_CHECKSUM_SIZE = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    override = os.environ.get("MPCOMPILE_CACHE")
    return (
        Path(override) if override else Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mpcompile"
    )


def read_cache_file(name: str) -> bytes:
    """Returns the content of the file `name`, or no bytes if it cannot be read."""
    with contextlib.suppress(OSError, RuntimeError):
        return (get_cache_directory() / name).read_bytes()
    return b""


def write_cache_file(name: str, content: bytes) -> None:
    """Replaces the file `name` atomically, or does nothing if it cannot be written."""
    with contextlib.suppress(OSError, RuntimeError):
        get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=get_cache_directory()) as directory:
            temporary_path = Path(directory, name)
            temporary_path.write_bytes(content)
            temporary_path.replace(get_cache_directory() / name)


def _compute_checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def read_verified_cache_file(name: str) -> bytes:
    """Returns what `write_verified_cache_file` stored as `name`, or no bytes if the file is missing or damaged."""
    data = read_cache_file(name)
    checksum, content = data[:_CHECKSUM_SIZE], data[_CHECKSUM_SIZE:]
    return content if checksum == _compute_checksum(name, content) else b""


def write_verified_cache_file(name: str, content: bytes) -> None:
    """Stores `content` with a checksum that also covers `name`, for content that is unsafe to load if damaged."""
    write_cache_file(name, _compute_checksum(name, content) + content)
