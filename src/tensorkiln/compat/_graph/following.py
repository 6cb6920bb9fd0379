"""Lets an evaluator follow the training's checkpoints, until there will be no more."""

import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.compat._graph.mirror import download, mirror_of
from tensorkiln.compat._graph.run import has_finished
from tensorkiln.compat._graph.team import POLL_SECONDS, team
from tensorkiln.errors import StorageError
from tensorkiln.storage import MissingError, scratch_folder

followers: set[threading.Thread] = set()
"""The threads in `checkpoints_as_they_come`. They end by themselves, so a launcher should wait for them."""


def checkpoints_as_they_come(
    model_dir: Any, max_steps: int | None, delay: float, pause: float
) -> Iterator[tuple[str, int, bool]]:
    """Yields a private copy of each checkpoint, its step, and whether it is the last. No wait outlasts training."""
    nodes, mirror = team(), mirror_of(model_dir)
    assert nodes
    nodes.turns += 1
    followers.add(threading.current_thread())
    board = nodes.board(lambda: nodes.has_waited_long() and has_finished(model_dir, max_steps))
    not_before, seen = time.monotonic() + delay, None
    while True:
        is_last = board is None or board["saved"] >= nodes.turns
        if board and not is_last and (board.error or nodes.is_gone(board, nodes.chief)):
            raise nodes.lost(nodes.hosts[0] if board.error else nodes.chief)
        names = mirror.checkpoint_names() if is_last or time.monotonic() >= not_before else []
        if is_last and not names:
            raise StorageError(
                f"The evaluator finds no checkpoint in {mirror.folder.shown}. Use one that the chief shares."
            )
        if names and (is_last or names[-1] != seen) and (copy := _copied(model_dir, names[-1])):
            seen, not_before = names[-1], time.monotonic() + pause
            step = int(tf.train.load_variable(str(copy / seen), "global_step"))
            if is_last or step:
                yield str(copy / seen), step, is_last
            else:
                not_before = 0
            for file in copy.iterdir():
                file.unlink()
            if is_last:
                return
        time.sleep(10 * POLL_SECONDS)


def _copied(model_dir: Any, name: str) -> Path | None:
    """Copies a checkpoint, which the chief may drop while it is evaluated. None if it has done so already."""
    mirror, copy = mirror_of(model_dir), scratch_folder()
    try:
        for file in [
            *(each for each in mirror.folder.names() if each.startswith(f"{name}.data-")),
            f"{name}.index",
        ]:
            download(mirror.folder, file, copy / file)
    except MissingError:
        return None
    return copy
