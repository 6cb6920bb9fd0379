"""Drives a SyncReplicasOptimizer so that it stops at the last step exactly, and leaves no worker waiting."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

_POLL_SECONDS = 0.0005


class Synchroniser:
    def __init__(self, optimizer: Any, step: Any, workers: int) -> None:
        """Adds operations, so it is made before the graph is finalised."""
        self._optimizer, self._step = optimizer, tf.identity(step)
        try:
            # With no spare tokens, no worker runs ahead to compute a gradient that is then dropped.
            self._first_tokens = optimizer.get_init_tokens_op(0)
        except ValueError:  # it aggregates more gradients than there are workers
            self._first_tokens = optimizer.get_init_tokens_op()
        self._release = None
        for count in (workers, -1):
            with contextlib.suppress(ValueError):
                self._release = self._release or optimizer.get_init_tokens_op(count)
        self._tokens_left = None
        if workers > 1 and getattr(optimizer, "counts", None) == {workers}:
            queue = optimizer.get_init_tokens_op(workers).inputs[0]
            size = tf.raw_ops.QueueSizeV2 if queue.dtype == tf.resource else tf.raw_ops.QueueSize
            with tf.device(queue.device):
                self._tokens_left = size(handle=queue)
        self._updating: Any = None
        self._session: Any = None
        self.error: Exception | None = None

    def join(self, session: Any) -> None:
        self._session = session
        session.run(self._optimizer.local_step_init_op)

    def lead(self, session: Any, open_another: Callable[[], Any], last_step: int | None) -> None:
        self._session = session
        session.run(self._optimizer.chief_init_op)
        session.run(self._first_tokens)
        # A session of its own, because only closing one ends a wait for gradients.
        self._updating = open_another()
        threading.Thread(target=self._update, args=(self._updating, last_step), daemon=True).start()

    def await_the_others(self, is_done: Callable[[], bool]) -> None:
        """Waits until each worker has its token, or a quick one would take two and its gradient would count twice."""
        while self._tokens_left is not None and not is_done() and self._session.run(self._tokens_left):
            time.sleep(_POLL_SECONDS)

    def release(self) -> None:
        """Ends the updates, and lets any worker that waits for one go on."""
        updating, self._updating = self._updating, None
        if updating is not None:
            updating.close()
        with contextlib.suppress(tf.errors.OpError, RuntimeError):
            if self._session is not None:
                self._session.run(self._release)

    def _update(self, session: Any, last_step: int | None) -> None:
        update = self._optimizer.get_chief_queue_runner().enqueue_ops[0]
        try:
            while last_step is None or session.run(self._step) < last_step:
                session.run(update)
        except (tf.errors.OpError, RuntimeError) as error:
            if self._updating is not None:
                self.error = error
                self.release()
