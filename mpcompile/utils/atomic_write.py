"""Writes files atomically, so that a failed or interrupted write leaves the old file intact."""

import errno
import os
import stat
import uuid
from contextlib import suppress
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replaces the content of the file `path` with `data`.

    Symbolic links are followed, and an existing file keeps its permissions and, where the system allows it, its owner.
    """
    try:
        old_status = os.stat(path)
    except FileNotFoundError:
        old_status = None
    if (old_status and not stat.S_ISREG(old_status.st_mode)) or not os.path.basename(path):
        # A pipe or a device cannot be replaced, and a directory fails here with the appropriate error.
        with open(path, "wb") as stream:
            stream.write(data)
        return
    try:
        # Renaming a new file over the old one would bypass its write protection.
        if old_status and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        _replace_file(Path(os.path.realpath(path)), data, old_status)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _replace_file(target: Path, data: bytes, old_status: os.stat_result | None) -> None:
    """Writes `data` to a temporary file with the owner and mode in `old_status`, and renames it to `target`."""
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(
            temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if old_status else 0o666)
        ) as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        if old_status:
            _copy_owner_and_mode(temporary_path, old_status)
        os.replace(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_owner_and_mode(temporary_path: Path, old_status: os.stat_result) -> None:
    new_status = temporary_path.stat()
    with suppress(PermissionError):
        if new_status.st_gid != old_status.st_gid:
            os.chown(temporary_path, -1, old_status.st_gid)
        if new_status.st_uid != old_status.st_uid:
            os.chown(temporary_path, old_status.st_uid, -1)
    temporary_path.chmod(stat.S_IMODE(old_status.st_mode))
