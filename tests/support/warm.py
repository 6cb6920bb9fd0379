"""Runs `fit` and `evaluate` on worker processes that have already imported TensorFlow.

A fresh worker spends most of a small test on imports. These are real processes with a real ring, real shards
and the real run folder; only the `cluster` package is bypassed, and it has tests of its own.
"""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import secrets
import sys
import tempfile
from pathlib import Path

import pytest

from tensorkiln.cluster.job import SpilledShards
from tensorkiln.cluster.node import Node, _failure
from tensorkiln.cluster.policy import root_cause
from tensorkiln.driver import launch
from tensorkiln.errors import TensorkilnError

SECONDS = 240


class WarmNode:
    host = "127.0.0.1"
    meet_at_free_ports = Node.meet_at_free_ports

    def __init__(self, pipe, job, index, secret, scratch, paths, notes):
        self.job, self.index, self.secret, self.scratch = job, index, secret, scratch
        self._pipe, self._notes = pipe, notes
        self.descriptors = [os.open(path, os.O_RDONLY) for path in paths]

    def ask(self, *request):
        return self._request("ask", request)

    def meet(self, value):
        return self._request("meet", value)

    def shards(self):
        return SpilledShards(self.descriptors, self._notes)

    def _request(self, *message):
        self._pipe.send(message)
        answer, error = self._pipe.recv()
        if error:
            raise error
        return answer


def serve(pipe):
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="-1")
    import keras

    from tensorkiln.driver import keras_job as gang

    rings, join = [], gang.joined_ring
    gang.joined_ring = lambda node: rings.append(join(node)) or rings[-1]
    while (orders := pipe.recv()) is not None:
        keras.backend.clear_session(free_memory=False)
        node, importers = WarmNode(pipe, *orders), list(sys.meta_path)
        try:
            pipe.send(("returned", pickle.dumps(node.job.program.open()(node))))
        except BaseException as error:
            pipe.send(("failed", _failure(node.job.name(node.index), error)))
        sys.meta_path[:] = importers
        while rings:
            rings.pop().close()
        for descriptor in node.descriptors:
            os.close(descriptor)


class Pool:
    def __init__(self):
        self._members = []

    def run(self, job, service, loader_for):
        context = multiprocessing.get_context("spawn")
        while len(self._members) < job.nodes:
            ours, theirs = context.Pipe()
            self._members.append((context.Process(target=serve, args=(theirs,), daemon=True), ours))
            self._members[-1][0].start()
            theirs.close()
        pipes = [pipe for _, pipe in self._members[: job.nodes]]
        with tempfile.TemporaryDirectory() as folder:
            spilled = [self._spill(loader_for(index), Path(folder, str(index))) for index in range(job.nodes)]
            secret, notes = secrets.token_bytes(32), [note for _, note in spilled]
            for index, pipe in enumerate(pipes):
                pipe.send((job, index, secret, Path(folder, str(index)), spilled[index][0], notes))
            try:
                ends = self._serve(pipes, service)
            except BaseException:
                self.close()
                raise
        if failures := [value for kind, value in ends if kind == "failed"]:
            failure = root_cause(failures)
            raise failure.kind(failure.message)
        return [pickle.loads(value) for _, value in ends]

    def close(self):
        while self._members:
            process, _ = self._members.pop()
            process.kill()
            process.join()

    def _spill(self, loader, folder):
        folder.mkdir()
        paths = [folder / f"{number}.arrow" for number in range(loader.files)]
        files = [path.open("wb") for path in paths]
        note = loader.load(files, lambda: False)
        for file in files:
            file.close()
        return paths, note

    def _serve(self, pipes, service):
        ends, meeting = {}, {}
        while len(ends) < len(pipes):
            ready = multiprocessing.connection.wait([pipe for pipe in pipes if pipe not in ends], SECONDS)
            assert ready, "the workers hang"
            for pipe in ready:
                kind, value = pipe.recv()
                if kind == "ask":
                    try:
                        pipe.send((service.serve(*value), None))
                    except TensorkilnError as error:
                        pipe.send((None, error))
                elif kind == "meet":
                    meeting[pipe] = value
                else:
                    ends[pipe] = (kind, value)
            if meeting and (ends or len(meeting) == len(pipes)):
                for pipe in meeting:
                    pipe.send(
                        (None, RuntimeError("a peer failed")) if ends else ([meeting[p] for p in pipes], None)
                    )
                meeting = {}
        return [ends[pipe] for pipe in pipes]


@pytest.fixture(scope="session")
def pool():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture
def warm(pool, monkeypatch):
    """Local `fit` and `evaluate` calls of this test use the warm workers."""
    monkeypatch.setattr(launch, "run_locally", pool.run)
