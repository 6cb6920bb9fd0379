"""Sends the driver the files that Keras's callbacks write, where the chief does not share its disk."""

import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorkiln.cluster.node import Node
from tensorkiln.train.file_transfer import upload
from tensorkiln.train.messages import CallbackPath, GetCallbackLog, WriteCallbackFile

_SECONDS_BETWEEN_LOOKS = 1.0


class FileRelay:
    def __init__(self, node: Node, callbacks: Sequence[Any], paths: Sequence[CallbackPath]) -> None:
        """Points each callback at the caller's folder if this host has it, or else at a private one."""
        self._node, self._looked_at = node, -math.inf
        self._folders: dict[int, Path] = {}
        self._sent: dict[Path, tuple[int, int]] = {}
        for number, path in enumerate(paths):
            folder = path.folder
            if not (os.path.exists(path.probe) and os.access(os.path.dirname(path.probe), os.W_OK)):
                self._folders[number] = node.scratch / "callbacks" / str(number)
                self._folders[number].mkdir(parents=True, exist_ok=True)
                if path.attribute == "filename" and (earlier := node.ask(GetCallbackLog(number))) is not None:
                    (self._folders[number] / path.name).write_bytes(earlier)
                folder = str(self._folders[number])
            if path.attribute == "filepath":  # Keras formats it
                folder = folder.replace("{", "{{").replace("}", "}}")
            setattr(callbacks[path.callback], path.attribute, os.path.join(folder, path.name))

    def send(self, is_due: bool = True) -> None:
        """Sends what has changed. Unless it `is_due`, that happens at most once a second."""
        if not self._folders or not (is_due or time.monotonic() - self._looked_at > _SECONDS_BETWEEN_LOOKS):
            return
        for number, folder in self._folders.items():
            for file in sorted(filter(Path.is_file, folder.rglob("*"))):
                status, (size, changed_at) = file.stat(), self._sent.get(file, (0, None))
                if (status.st_size, status.st_mtime_ns) == (size, changed_at):
                    continue
                name, grows = str(file.relative_to(folder)), file.name.startswith("events.out.tfevents.")
                content = _part_of(file, size, status.st_size) if grows else file
                upload(self._node, {name: content}, WriteCallbackFile(number, name, grows and size > 0))
                self._sent[file] = status.st_size, status.st_mtime_ns
        self._looked_at = time.monotonic()


def _part_of(file: Path, start: int, end: int) -> bytes:
    with file.open("rb") as opened:
        opened.seek(start)
        return opened.read(end - start)
