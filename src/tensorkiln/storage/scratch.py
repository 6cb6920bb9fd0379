"""Temporary folders that live as long as the process."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tensorkiln.errors import StorageError

_SWEEPER = 'trap "" HUP INT TERM; exec 3<&0; { read -r line <&3; rm -rf -- "$1"; } &'


def scratch_folder() -> Path:
    """A fresh private directory, removed when this process ends in any way."""
    try:
        owner = os.getpid(), tempfile.gettempdir()
        if not _root(*owner).is_dir():
            _root.cache_clear()
        return Path(tempfile.mkdtemp(prefix="tensorkiln-", dir=_root(*owner)))
    except OSError as error:
        raise StorageError(
            f"Cannot make a temporary folder: {error}. Set TMPDIR to a writable folder with free space."
        ) from error


@functools.cache
def _root(process: int, parent: str) -> Path:
    path = Path(tempfile.mkdtemp(prefix="tensorkiln-", dir=parent))
    atexit.register(_remove, path, process)
    # A killed process runs no exit handler, and nor does a Spark worker. But its end of this pipe closes.
    watched, _held = os.pipe()
    command = ["/bin/sh", "-c", _SWEEPER, "tensorkiln-sweeper", str(path)]
    quiet = subprocess.DEVNULL
    subprocess.run(command, stdin=watched, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True)
    os.close(watched)
    return path


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the exit handlers.
        shutil.rmtree(path, ignore_errors=True)
