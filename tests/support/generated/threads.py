"""Runs the workers of `fit` as threads of the test's process, with a real ring, shards and run folder.

Hooks on Keras's classes and Python's random state belong to the whole process. So the workers take turns: one runs
until it must wait for another in the ring, which it never does in the middle of a trace.
"""

import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading

import pytest
import tensorflow as tf
from warm import SECONDS, Pool, WarmNode

from tensorkiln.cluster.node import _failure
from tensorkiln.collective.ring import Ring
from tensorkiln.driver import launch

# A worker that waits in the ring holds one of TensorFlow's threads, and by default there is only one for each core.
_TENSORFLOW_THREADS = 8
with contextlib.suppress(RuntimeError):  # an operation has run already
    tf.config.threading.set_inter_op_parallelism_threads(_TENSORFLOW_THREADS)


class Threads(Pool):
    def __init__(self):
        super().__init__()
        self._turn = threading.Lock()
        self._rings = {}

    def run(self, job, service, loader_for):
        importers = list(sys.meta_path)
        for _ in range(job.nodes):
            ours, theirs = multiprocessing.Pipe()
            self._members.append((threading.Thread(target=self._work, args=(theirs,), daemon=True), ours))
            self._members[-1][0].start()
        try:
            return super().run(job, service, loader_for)
        finally:
            self.close()
            sys.meta_path[:] = importers

    def close(self):
        members, self._members = self._members, []
        for _, pipe in members:
            pipe.close()
        for thread, _ in members:
            thread.join(SECONDS)

    def giving_way(self, method):
        """Wraps a method of the ring that blocks, so that another worker runs meanwhile."""

        def wrapper(ring, *arguments, **keywords):
            self._rings.setdefault(ring.rank, ring)
            state = random.getstate()
            self._turn.release()
            try:
                return method(ring, *arguments, **keywords)
            finally:
                self._turn.acquire()
                random.setstate(state)

        return wrapper

    def _work(self, pipe):
        with pipe, contextlib.suppress(EOFError, BrokenPipeError):
            node = WarmNode(pipe, *pipe.recv())
            with self._turn:
                try:
                    end = "returned", pickle.dumps(node.job.program.open()(node))
                except BaseException as error:
                    end = "failed", _failure(node.job.name(node.index), error)
                if ring := self._rings.pop(node.index, None):
                    ring.close()
            for descriptor in node.descriptors:
                os.close(descriptor)
            pipe.send(end)


@pytest.fixture
def threaded(request, monkeypatch):
    """Local `fit` calls of this test start no process, unless TensorFlow was started with too few threads."""
    if tf.config.threading.get_inter_op_parallelism_threads() != _TENSORFLOW_THREADS:
        request.getfixturevalue("warm")
        return
    threads, set_handler = Threads(), signal.signal

    def set_handler_if_main(*arguments):
        return set_handler(*arguments) if threading.current_thread() is threading.main_thread() else None

    monkeypatch.setattr(launch, "run_locally", threads.run)
    monkeypatch.setattr(signal, "signal", set_handler_if_main)
    monkeypatch.setenv("TENSORKILN_RANK", "")  # the workers set it, and this has it removed afterwards
    for name in ("connect", "_wait"):
        monkeypatch.setattr(Ring, name, threads.giving_way(getattr(Ring, name)))
