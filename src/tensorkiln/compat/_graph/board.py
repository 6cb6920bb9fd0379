"""Shares the nodes' status, as a table of names and numbers on the node that holds the variables.

It lives in TensorFlow's own server, so a node needs no second port.
"""

import threading
import time
from collections.abc import Callable, Mapping

import tensorflow.compat.v1 as tf

from tensorkiln.cluster.platforms import Task
from tensorkiln.compat._graph.session import Session

TICK_SECONDS = 0.2


def device_of(task: Task) -> str:
    return f"/job:{task.role}/task:{task.index}"


class Board:
    def __init__(self, host: Task, own: Task, target: str, silence: float) -> None:
        with tf.Graph().as_default() as graph, tf.device(f"{device_of(host)}/cpu:0"):
            table = tf.raw_ops.MutableHashTableV2(
                key_dtype=tf.string, value_dtype=tf.int64, container="tensorkiln", shared_name="board"
            )
            self._names, self._numbers = tf.placeholder(tf.string, [None]), tf.placeholder(tf.int64, [None])
            write = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=self._names, values=self._numbers)
            with tf.control_dependencies([write]):
                self._read = tf.raw_ops.LookupTableExportV2(
                    table_handle=table, Tkeys=tf.string, Tvalues=tf.int64
                )
        config = tf.ConfigProto(device_filters=[device_of(host)], operation_timeout_in_ms=int(1000 * silence))
        self._session = Session(target, graph, config)
        self._limit = tf.RunOptions(timeout_in_ms=config.operation_timeout_in_ms)
        self._own, self._lock, self._closed = own, threading.RLock(), threading.Event()
        self._seen: dict[str, int] = {}
        self._changed: dict[str, float] = {}
        self._standing: dict[str, int] = {}
        self.error: Exception | None = None
        """Set once the host has stopped answering."""
        self.on_change: Callable[[], None] = lambda: None
        self.post({f"left {own}": 0, f"beat {own}": time.time_ns()})
        self._beater = threading.Thread(target=self._beat, daemon=True)
        self._beater.start()

    def __getitem__(self, name: str) -> int:
        return self._seen.get(name, 0)

    def post(self, numbers: Mapping[str, int]) -> None:
        """Writes, and then reads everything, so of two nodes that post at once at least one sees the other."""
        with self._lock:
            if self.error:
                return
            try:
                feed = {self._names: list(numbers), self._numbers: list(numbers.values())}
                names, values = self._session.run(self._read, feed, self._limit)
            except tf.errors.OpError as error:
                self.error = error
                return
            seen = {name.decode(): int(value) for name, value in zip(names, values, strict=True)}
            self._changed |= {name: time.monotonic() for name in seen if seen[name] != self[name]}
            self._seen = seen

    def ask_chief_to_stop(self) -> bool:
        """Asks for a stop with the next heartbeat, as a signal handler may. Returns whether training is under way."""
        if self.is_training:
            self._standing = {"stop": self["ready"]}
        return self.is_training

    @property
    def is_training(self) -> bool:
        return not self.error and self["ready"] > max(self["saved"], self["stopped"])

    def has_arrived(self, task: Task) -> bool:
        return bool(self[f"beat {task}"])

    def has_left(self, task: Task) -> bool:
        return bool(self[f"left {task}"])

    def silence_of(self, task: Task) -> float:
        return time.monotonic() - self._changed.get(f"beat {task}", time.monotonic())

    def leave(self) -> None:
        self._closed.set()
        self._beater.join()
        self.post({f"left {self._own}": 1})
        self._session.close()

    def _beat(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            self.post({f"beat {self._own}": time.time_ns(), **self._standing})
            self.on_change()
