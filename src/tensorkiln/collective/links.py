"""An authenticated connection from each worker to every other, over which all swap frames at once."""

import contextlib
import queue
import select
import socket
import struct
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tensorkiln.cluster.net.wire import (
    FRAME,
    HANDSHAKE_SECONDS,
    Address,
    Listener,
    dial,
    keep_alive,
    read_exactly,
)
from tensorkiln.errors import PeerLostError, WorkerError

Buffers = Sequence[memoryview]
_GREETING = struct.Struct("!I?")
_MOST_BUFFERS = 512
"""Of one system call. The kernel takes 1,024."""


class Links:
    def __init__(self) -> None:
        self._sockets: dict[int, socket.socket] = {}
        self._sentinels: list[socket.socket] = []

    def connect(
        self,
        rank: int,
        host: str,
        secret: bytes,
        silence: float,
        meet: Callable[[Address], Sequence[Address]],
        port: int | None,
    ) -> None:
        """Dials the workers before this one, and waits for those after it."""
        incoming: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        ports = range(port, port + 1) if port else None
        with contextlib.closing(Listener(host, secret, incoming.put, ports)) as listener:
            addresses = meet((host, listener.port))
            peers = [peer for peer in range(len(addresses)) if peer != rank]
            try:
                for peer in peers[:rank]:
                    for is_sentinel in (False, True):
                        connection = dial(addresses[peer], secret)
                        self._add(connection, peer, is_sentinel, silence)
                        connection.sendall(_GREETING.pack(rank, is_sentinel))
                for _ in peers[rank:] * 2:
                    connection = incoming.get(timeout=silence + HANDSHAKE_SECONDS)
                    connection.settimeout(HANDSHAKE_SECONDS)
                    peer, is_sentinel = _GREETING.unpack(read_exactly(connection, _GREETING.size))
                    self._add(connection, peer, is_sentinel, silence)
            except (queue.Empty, OSError):
                missing = next((peer for peer in peers if peer not in self._sockets), peers[-1])
                raise PeerLostError(f"worker {missing} did not connect") from None

    def close(self) -> None:
        for connection in (*self._sockets.values(), *self._sentinels):
            connection.close()

    def swap(
        self, kind: int, sent: Mapping[int, Buffers], into: Mapping[int, Buffers | None]
    ) -> dict[int, memoryview]:
        """Sends a frame to each worker of `sent`, while it receives one from each of `into`.

        Returns the payloads for which `into` has no room.
        """
        unsent = {peer: _framed(kind, buffers) for peer, buffers in sent.items()}
        frames = {peer: _Arrival(kind, room) for peer, room in into.items()}
        unread = dict(frames)
        while unsent or unread:
            has_moved = False
            for peer, buffers in list(unsent.items()):
                try:
                    _advance(buffers, self._sockets[peer].sendmsg(buffers[:_MOST_BUFFERS]))
                except BlockingIOError:
                    continue
                has_moved = True
                if not buffers:
                    del unsent[peer]
            for peer, frame in list(unread.items()):
                try:
                    frame.read(self._sockets[peer])
                except BlockingIOError:
                    continue
                has_moved = True
                if not frame.unread:
                    del unread[peer]
            if not has_moved:
                self._wait(list(unsent), list(unread))
        return {peer: frame.payload for peer, frame in frames.items()}

    def _add(self, connection: socket.socket, peer: int, is_sentinel: bool, silence: float) -> None:
        # A sentinel stays idle, so the kernel's probes tell a cut link from a peer that is merely slow.
        if is_sentinel:
            keep_alive(connection, silence)
            self._sentinels.append(connection)
        else:
            self._sockets[peer] = connection
        connection.setblocking(False)

    def _wait(self, sending: list[int], receiving: list[int]) -> None:
        poll = select.poll()
        for peer in {*sending, *receiving}:
            poll.register(
                self._sockets[peer], select.POLLOUT * (peer in sending) | select.POLLIN * (peer in receiving)
            )
        for sentinel in self._sentinels:
            poll.register(sentinel, select.POLLERR)
        events = dict(poll.poll())
        if any(sentinel.fileno() in events for sentinel in self._sentinels):
            raise TimeoutError("it stopped answering")


class _Arrival:
    """A frame that is being received."""

    def __init__(self, kind: int, room: Buffers | None) -> None:
        self._kind, self._room = kind, room
        self._header: bytearray | None = bytearray(FRAME.size)
        self.unread = [memoryview(self._header)]
        self.payload = memoryview(b"")

    def read(self, connection: socket.socket) -> None:
        count = connection.recvmsg_into(self.unread[:_MOST_BUFFERS])[0]
        if not count:
            raise ConnectionError("closed by the other end")
        _advance(self.unread, count)
        if self.unread or self._header is None:
            return
        (kind, size), self._header = FRAME.unpack(self._header), None
        if kind != self._kind or (self._room is not None and size != sum(map(len, self._room))):
            raise WorkerError(
                "The workers are out of step: they made different exchanges. In a train_step, every worker must "
                "apply the same gradients, whatever its rows are. With a ShardedEmbedding, a callback must call "
                "the model in every worker or in none."
            )
        if self._room is None:
            self.payload = np.empty(size, np.uint8).data
        self.unread = list(filter(len, [self.payload] if self._room is None else self._room))


def _framed(kind: int, buffers: Buffers) -> list[memoryview]:
    return [memoryview(FRAME.pack(kind, sum(map(len, buffers)))), *filter(len, buffers)]


def _advance(buffers: list[memoryview], count: int) -> None:
    while buffers and count >= len(buffers[0]):
        count -= len(buffers.pop(0))
    if count:
        buffers[0] = buffers[0][count:]
