"""A connection between the chief and another node of a joined cluster. It carries bytes, and heartbeats."""

import contextlib
import queue
import socket
import struct
import threading

from tensorkiln.cluster.job import TICK_SECONDS
from tensorkiln.cluster.net.wire import read_exactly, shut

_SIZE = struct.Struct("!Q")
_PIECE_BYTES = 1 << 20


class Link:
    def __init__(self, connection: socket.socket, silence: float) -> None:
        """A peer that sends nothing, or takes nothing, for `silence` seconds is lost."""
        connection.settimeout(silence)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._sender.start()

    @property
    def is_open(self) -> bool:
        return self._sender.is_alive()

    def send(self, message: bytes) -> None:
        """Returns at once, so a signal handler may call it. A failure shows in `receive`."""
        self._outbox.put(message)

    def receive(self, most_bytes: int = 1 << 40) -> bytearray:
        """Raises OSError when the peer is lost."""
        size = 0
        while not size:
            (size,) = _SIZE.unpack(read_exactly(self._socket, _SIZE.size))
        if size > most_bytes:
            raise ConnectionError(f"it announced a message of {size} bytes")
        return read_exactly(self._socket, size)

    def finish(self) -> None:
        """Returns when all that was sent has left. The peer then sees the end."""
        self._outbox.put(None)
        self._sender.join()

    def close(self) -> None:
        self._outbox.put(None)
        shut(self._socket)

    def _send_all(self) -> None:
        with contextlib.suppress(OSError):
            while (message := self._next()) is not None:
                self._socket.sendall(_SIZE.pack(len(message)))
                # In pieces, because the timeout is for a whole call.
                for first in range(0, len(message), _PIECE_BYTES):
                    self._socket.sendall(memoryview(message)[first : first + _PIECE_BYTES])
            self._socket.shutdown(socket.SHUT_WR)

    def _next(self) -> bytes | None:
        try:
            return self._outbox.get(timeout=TICK_SECONDS)
        except queue.Empty:
            return b""
