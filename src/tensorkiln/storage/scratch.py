"""Temporary folders that live as long as the process."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from tensorkiln.errors import StorageError


def scratch_folder() -> Path:
    """A fresh private directory, removed when this process exits."""
    try:
        path = Path(tempfile.mkdtemp(prefix="tensorkiln-"))
    except OSError as error:
        raise StorageError(
            f"Cannot make a temporary folder: {error}. Set TMPDIR to a writable folder with free space."
        ) from error
    atexit.register(_remove, path, os.getpid())
    return path


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the exit handlers.
        shutil.rmtree(path, ignore_errors=True)
