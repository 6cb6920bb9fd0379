"""A connection between the chief and another node of a joined cluster. It notices silence."""

import contextlib
import queue
import socket
import threading
from typing import Any

from tensorkiln.cluster.job import TICK_SECONDS
from tensorkiln.cluster.net.codec import decode
from tensorkiln.cluster.net.wire import FrameKind, receive_payload, send_frame, shut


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

    def send(self, payload: bytes) -> None:
        """Queues an encoded message, so a signal handler may call it. A failure shows in `receive`."""
        self._outbox.put(payload)

    def receive(self, most_bytes: int = 1 << 40) -> Any:
        """Raises OSError when the peer is lost."""
        return decode(receive_payload(self._socket, most_bytes))

    def finish(self) -> None:
        """Returns when all that was sent has left. The peer then sees the end."""
        self._outbox.put(None)
        self._sender.join()

    def close(self) -> None:
        self._outbox.put(None)
        shut(self._socket)

    def _send_all(self) -> None:
        with contextlib.suppress(OSError):
            while (payload := self._next()) is not None:
                send_frame(self._socket, FrameKind.MESSAGE if payload else FrameKind.KEEP_ALIVE, payload)
            self._socket.shutdown(socket.SHUT_WR)

    def _next(self) -> bytes | None:
        try:
            return self._outbox.get(timeout=TICK_SECONDS)
        except queue.Empty:
            return b""
