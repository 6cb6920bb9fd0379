"""The log of restarts: a JSON object on each line."""

import json
from contextlib import suppress

from tensorkiln.runs.checkpoint import timestamp
from tensorkiln.storage import Folder, MissingError

_LOG = "restarts.jsonl"


def record(private: Folder, run: str, reason: str) -> None:
    entry = json.dumps({"run": run, "time": timestamp(), "reason": reason})
    private.append(_LOG, f"\n{entry}".encode())  # The break goes first, in case the last line is torn.


def read(private: Folder) -> list[dict[str, str]]:
    entries = []
    with suppress(MissingError):
        for line in private.read(_LOG).splitlines():
            with suppress(ValueError):
                entries.append(json.loads(line))
    return entries
