"""Brings the files that Keras's callbacks write on an executor to the caller's paths."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorkiln.errors import ArgumentError
from tensorkiln.storage import Folder
from tensorkiln.train.keras_settings import keras_3
from tensorkiln.train.messages import CallbackPath

_ATTRIBUTES = {"ModelCheckpoint": "filepath", "CSVLogger": "filename", "TensorBoard": "log_dir"}


def local_paths(callbacks: Sequence[Any]) -> list[CallbackPath]:
    """Finds where on this machine the callbacks are asked to write."""
    found = []
    for number, callback in enumerate(callbacks):
        for kind, attribute in _ATTRIBUTES.items():
            is_kind = isinstance(callback, getattr(keras_3().callbacks, kind))
            path = str(getattr(callback, attribute)).removeprefix("file://") if is_kind else None
            if path is None or "://" in path:
                continue
            # From its first placeholder on, a ModelCheckpoint's path differs from file to file.
            fixed = path.partition("{")[0] if attribute == "filepath" else path
            cut = len(path) if attribute == "log_dir" else fixed.rfind("/") + 1
            folder = Path(path[:cut]).absolute()
            probe = next(filter(os.path.isdir, (folder, *folder.parents))) / f".shared-{secrets.token_hex(8)}"
            found.append(CallbackPath(number, attribute, str(folder), path[cut:], str(probe)))
    return found


@contextlib.contextmanager
def probing(paths: Sequence[CallbackPath]) -> Iterator[None]:
    """Puts down the files by which a worker sees that it shares these folders."""
    with contextlib.ExitStack() as cleanup:
        for path in paths:
            try:
                Path(path.probe).touch()
            except OSError as error:
                raise ArgumentError(
                    f"A callback's `{path.attribute}` is in {path.folder}, where this process cannot write "
                    f"({error.strerror}). Its files are brought here from the executor, so choose another path."
                ) from None
            cleanup.callback(Path(path.probe).unlink, missing_ok=True)
        yield


def earlier_log(path: CallbackPath) -> bytes | None:
    """Returns what a CSVLogger may append to."""
    folder = Folder(path.folder)
    return folder.read(path.name) if path.attribute == "filename" and folder.has(path.name) else None


def receive(path: CallbackPath, name: str, content: Path, appends: bool) -> None:
    """Stores a file that a callback wrote on an executor, or what it added to one."""
    folder = Folder(path.folder)
    (folder.append if appends else folder.write)(name, content)
