import contextlib
import queue
import socket

import numpy as np
import pytest

from tensorkiln.cluster.net.codec import encode
from tensorkiln.cluster.net.wire import (
    FRAME,
    Channel,
    FrameKind,
    Listener,
    dial,
    listening_socket,
    read_exactly,
)
from tensorkiln.errors import PeerLostError

SECRET = b"s" * 32


@pytest.fixture
def server():
    """An address that echoes one message a connection, and the queue of those that it admitted."""
    admitted = queue.SimpleQueue()

    def echo(connection):
        admitted.put(connection)
        with contextlib.closing(Channel(connection)) as channel, contextlib.suppress(PeerLostError):
            channel.send(channel.receive())

    with contextlib.closing(Listener("127.0.0.1", SECRET, echo)) as listener:
        yield ("127.0.0.1", listener.port), admitted


@pytest.mark.parametrize(
    "array", [np.zeros((0, 3)), np.arange(3), np.arange(3_000_000.0).reshape(-1, 3).T, np.arange(9)[::2]]
)
def test_arrays_round_trip(server, array):
    with contextlib.closing(Channel(dial(server[0], SECRET))) as channel:
        channel.send(("word", array))
        word, echoed = channel.receive()
        with pytest.raises(PeerLostError):
            channel.receive()
    assert word == "word"
    np.testing.assert_array_equal(echoed, array, strict=True)


def test_a_wrong_secret_is_dropped(server):
    address, admitted = server
    with pytest.raises(PeerLostError, match="secret"):
        dial(address, b"wrong")
    assert admitted.empty()


def test_a_message_without_the_handshake_is_dropped(server):
    address, admitted = server
    message = encode(("agent", 0, "x" * 100))
    with socket.create_connection(address, 60) as connection, pytest.raises(ConnectionError):
        connection.sendall(FRAME.pack(FrameKind.MESSAGE, len(message)) + message)
        read_exactly(connection, 65)  # one byte more than a handshake
    assert admitted.empty()


def test_a_silent_connection_holds_nobody_up(server):
    address, _ = server
    with socket.create_connection(address, 60), contextlib.closing(Channel(dial(address, SECRET))) as channel:
        channel.send(1)
        assert channel.receive() == 1


def test_dialling_a_silent_port_gives_up():
    with listening_socket("127.0.0.1") as silent, pytest.raises(PeerLostError, match="timed out"):
        dial(silent.getsockname(), SECRET, seconds=0.2)
