"""Keeps TensorFlow's start-up messages from the user, and nothing else."""

import contextlib
import importlib
import logging
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator

_NOISE = re.compile(
    r"WARNING: All log messages before absl::InitializeLog"
    r"|I\d{4} \d\d:\d\d:\d+\.\d+ +\d+ \S+\.cc:\d+\]"
    r"|To enable the following instructions"
    r"|E\d{4} .*(failed call to cuInit|Unable to register cu\w+ factory)"
    r"|=== Source Location Trace|external/xla/\S+\.cc:\d+$"
)


def without_noise(lines: Iterable[str]) -> Iterator[str]:
    follows_noise = False
    for line in lines:
        follows_noise = _NOISE.match(line) is not None or (follows_noise and not line.strip())
        if not follows_noise:
            yield line


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """TensorFlow calls deprecated what the program did not ask for."""
    logger, thread = logging.getLogger("tensorflow"), threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(is_from_elsewhere)


def import_tensorflow_quietly() -> None:
    """Some of the messages ignore every log level, so standard error is filtered while they are written."""
    if "tensorflow" in sys.modules:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as captured:
        os.dup2(captured.fileno(), 2)
        try:
            importlib.import_module("tensorflow").config.list_physical_devices()
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            sys.stderr.writelines(without_noise(captured))
