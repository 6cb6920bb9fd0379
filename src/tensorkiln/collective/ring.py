"""Sums and gathers over a ring of authenticated sockets. It needs no TensorFlow.

Every worker must make the same calls in the same order. Each gets the same bits back.
"""

import contextlib
import queue
import select
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorkiln.cluster.net.codec import decode, encode
from tensorkiln.cluster.net.wire import (
    FRAME,
    HANDSHAKE_SECONDS,
    Address,
    FrameKind,
    Listener,
    dial,
    keep_alive,
    read_exactly,
)
from tensorkiln.errors import PeerLostError, TensorkilnError, WorkerError

T = TypeVar("T")
_SMALL_BYTES = 1 << 15
_PIECE_BYTES = 1 << 20


class Ring:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.seconds = 0.0
        """Time spent exchanging, and waiting for the others to."""
        self.bytes_sent = 0
        self.failure: TensorkilnError | None = None
        """The last error raised here, which TensorFlow wraps beyond recognition inside a graph."""
        self._sockets: list[socket.socket] = []
        self._sentinels: list[socket.socket] = []
        self._host, self._secret = "", b""
        self._piece = np.empty(_PIECE_BYTES, np.uint8)

    def connect(
        self,
        host: str,
        secret: bytes,
        silence: float,
        meet: Callable[[Address], Sequence[Address]],
        port: int | None = None,
    ) -> None:
        """`meet` swaps the workers' addresses. A link that is silent for `silence` seconds counts as cut."""
        self._host, self._secret = host, secret
        incoming: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        listener = Listener(host, secret, incoming.put, range(port, port + 1) if port else None)
        try:
            following = meet((host, listener.port))[(self.rank + 1) % self.size]
            if self.size == 1:
                return
            outgoing = [dial(following, secret), dial(following, secret)]
            for number, connection in enumerate(outgoing):
                connection.sendall(bytes([number]))
            arrived = [incoming.get(timeout=silence + HANDSHAKE_SECONDS) for _ in outgoing]
            arrived.sort(key=lambda connection: read_exactly(connection, 1))
        except (queue.Empty, OSError):
            raise PeerLostError(f"worker {(self.rank - 1) % self.size} did not connect") from None
        finally:
            listener.close()
        # The second pair stays idle, so the kernel's probes tell a cut link from a peer that is merely slow.
        self._sockets, self._sentinels = [outgoing[0], arrived[0]], [outgoing[1], arrived[1]]
        for connection in self._sockets:
            connection.setblocking(False)
        for connection in self._sentinels:
            keep_alive(connection, silence)

    def callers(self, addresses: Sequence[Address]) -> set[str]:
        """Has every worker dial every other's free address, and returns those from which they reach this one.

        Behind NAT, or on a host with several networks, these are not the addresses at which they listen.
        """
        seen: queue.SimpleQueue[str] = queue.SimpleQueue()

        def note(connection: socket.socket) -> None:
            with connection:
                seen.put(connection.getpeername()[0])

        port = addresses[self.rank][1]
        with contextlib.closing(Listener(self._host, self._secret, note, range(port, port + 1))):
            self.gather(None)
            for address in addresses:
                with dial(address, self._secret) as connection, contextlib.suppress(OSError):
                    connection.settimeout(HANDSHAKE_SECONDS)
                    connection.recv(1)  # it closes once it has noted this one
            self.gather(None)
        self.gather(None)  # every port is free again
        return {seen.get() for _ in range(seen.qsize())}

    def close(self) -> None:
        for connection in self._sockets + self._sentinels:
            connection.close()

    def sum(self, values: np.ndarray) -> np.ndarray:
        """A new array with the sum of every worker's."""
        if self.size == 1:
            return values.copy()
        flat = np.ascontiguousarray(values).reshape(-1)
        if self.size == 2:
            total = self._sum_of_two(flat)
        elif flat.nbytes < _SMALL_BYTES:
            parts = [
                np.frombuffer(part, flat.dtype)
                for part in self._circulate(FrameKind.SUMMAND, _bytes_of(flat))
            ]
            total = np.sum(parts, axis=0, dtype=flat.dtype)
        else:
            total = self._sum_around(flat.copy())
        return total.reshape(values.shape)

    def gather(self, value: T) -> list[T]:
        """Every worker's value, by rank."""
        if self.size == 1:
            return [value]
        parts = self._circulate(FrameKind.MESSAGE, memoryview(encode(value)))
        return [value if rank == self.rank else decode(part) for rank, part in enumerate(parts)]

    def from_chief(self, value: T) -> T:
        parts: list[Any] = self.gather(value if self.rank == 0 else None)
        return parts[0]

    def _sum_of_two(self, own: np.ndarray) -> np.ndarray:
        """One swap: a + b and b + a are the same bits. Pieces are added while they are still in the cache."""
        total = np.empty_like(own)
        step = _PIECE_BYTES // own.itemsize
        for first in range(0, max(len(own), 1), step):
            piece = own[first : first + step]
            theirs = self._piece[: piece.nbytes]
            self._pass_on(FrameKind.SUMMAND, _bytes_of(piece), theirs.data)
            np.add(piece, theirs.view(own.dtype), out=total[first : first + step])
        return total

    def _sum_around(self, total: np.ndarray) -> np.ndarray:
        """Each slice is summed on one lap and handed out on a second, so traffic does not grow with the ring."""
        slices = np.array_split(total, self.size)
        theirs = np.empty_like(slices[0])
        for hop in range(2 * self.size - 2):
            sent, received = slices[(self.rank - hop) % self.size], slices[(self.rank - hop - 1) % self.size]
            if hop < self.size - 1:
                self._pass_on(FrameKind.SUMMAND, _bytes_of(sent), _bytes_of(theirs[: len(received)]))
                received += theirs[: len(received)]
            else:
                self._pass_on(FrameKind.SUMMAND, _bytes_of(sent), _bytes_of(received))
        return total

    def _circulate(self, kind: int, own: memoryview) -> list[memoryview]:
        parts = [own] * self.size
        for hop in range(self.size - 1):
            parts[(self.rank - hop - 1) % self.size] = self._pass_on(
                kind, parts[(self.rank - hop) % self.size]
            )
        return parts

    def _pass_on(self, kind: int, payload: memoryview, into: memoryview | None = None) -> memoryview:
        """Sends to the next worker while receiving from the previous one."""
        started = time.perf_counter()
        try:
            return self._swap(kind, payload, into)
        except OSError as error:
            self.failure = PeerLostError(f"the link to a neighbouring worker broke ({error})")
            raise self.failure from None
        finally:
            self.seconds += time.perf_counter() - started
            self.bytes_sent += len(payload)

    def _swap(self, kind: int, payload: memoryview, into: memoryview | None) -> memoryview:
        following, previous = self._sockets
        header = bytearray(FRAME.size)
        unsent = [memoryview(FRAME.pack(kind, len(payload))), payload]
        unread, received = memoryview(header), None
        while unsent or unread:
            moved = 0
            try:
                if unsent:
                    moved = following.sendmsg(unsent)
                    unsent = _after(unsent, moved)
            except BlockingIOError:
                pass
            try:
                if unread:
                    count = previous.recv_into(unread)
                    if not count:
                        raise ConnectionError("closed by the other end")
                    unread, moved = unread[count:], count
            except BlockingIOError:
                pass
            if not unread and received is None:
                their_kind, size = FRAME.unpack(header)
                unread = received = self._room_for(kind, their_kind, size, into)
            if not moved:
                self._wait(sending=bool(unsent), receiving=bool(unread))
        assert received is not None
        return received

    def _room_for(self, kind: int, their_kind: int, size: int, into: memoryview | None) -> memoryview:
        if their_kind != kind or (into is not None and size != len(into)):
            self.failure = WorkerError(
                "The workers are out of step: they made different exchanges. In a train_step, every worker "
                "must apply the same gradients, whatever its rows are."
            )
            raise self.failure
        return np.empty(size, np.uint8).data if into is None else into

    def _wait(self, sending: bool, receiving: bool) -> None:
        poll = select.poll()
        if sending:
            poll.register(self._sockets[0], select.POLLOUT)
        if receiving:
            poll.register(self._sockets[1], select.POLLIN)
        for sentinel in self._sentinels:
            poll.register(sentinel, select.POLLERR)
        events = dict(poll.poll())
        if any(sentinel.fileno() in events for sentinel in self._sentinels):
            raise TimeoutError("it stopped answering")


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.view(np.uint8).data


def _after(parts: list[memoryview], count: int) -> list[memoryview]:
    while parts and count >= len(parts[0]):
        count -= len(parts.pop(0))
    return [parts[0][count:], *parts[1:]] if parts else parts
