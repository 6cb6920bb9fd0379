"""What a client that never finishes its request can hold. The servers run in this process, around no model."""

import asyncio
import contextlib
import functools
import http.client
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import drivers
import grpc
import pytest
import uvicorn
import uvloop

from tensorkiln.serve.connections import LimitedProtocol
from tensorkiln.serve.limits import HEADER_BYTES, Limits
from tensorkiln.serve.rpc import rpc_server

SECONDS = 1
GET = b"GET / HTTP/1.1\r\nHost: a\r\n"
CHUNKED = b"POST /read HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n"


async def application(scope, receive, send):
    while scope["path"] == "/read" and (await receive()).get("more_body"):
        pass
    await asyncio.sleep(2.5 * SECONDS if scope["path"] == "/slow" else 0)
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
    await send({"type": "http.response.body"})


@pytest.fixture(scope="module")
def ports():
    protocol = functools.partial(LimitedProtocol, seconds=SECONDS)
    config = uvicorn.Config(
        application, http=protocol, lifespan="off", log_config=None, timeout_keep_alive=600
    )
    server, found = uvicorn.Server(config), SimpleNamespace()

    async def serve():
        rpc = rpc_server(SimpleNamespace(limits=Limits(seconds=SECONDS)))
        found.grpc = rpc.add_insecure_port("127.0.0.1:0")
        await rpc.start()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            found.rest = listener.getsockname()[1]
            await server.serve([listener])
        await rpc.stop(0)

    thread = threading.Thread(target=uvloop.run, args=(serve(),))
    thread.start()
    drivers.wait_until(lambda: server.started)
    yield found
    server.should_exit = True
    thread.join()


def until_closed(port, first, drip=b""):
    """All that the server sends, while the client goes on sending `drip`."""
    received = []

    def is_closed():
        try:
            connection.sendall(drip)
            received.append(connection.recv(1 << 16))
        except TimeoutError:
            return False
        except ConnectionError:
            return True
        return not received[-1]

    with socket.create_connection(("127.0.0.1", port), 60) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(first)
        connection.settimeout(0.05)
        drivers.wait_until(is_closed)
    return b"".join(received)


def statuses(port, first, drip=b""):
    return [int(each) for each in re.findall(rb"HTTP/1.1 (\d+)", until_closed(port, first, drip))]


def with_size(size):
    start = GET + b"Connection: close\r\nX: "
    return start + b"a" * (size - len(start) - 4) + b"\r\n\r\n"


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (with_size(HEADER_BYTES), [200]),
        (with_size(HEADER_BYTES + 1), [431]),
        (with_size(5 << 20), [431]),
        (b"GET /" + b"a" * HEADER_BYTES, [431]),
        (GET + b"A: b\r\n" * HEADER_BYTES, [431]),
        (CHUNKED + b"0\r\nTrailer: " + b"a" * (5 << 20), []),
        (
            b"POST /read HTTP/1.1\r\nConnection: close\r\nContent-Length: 900000\r\n\r\n" + bytes(900_000),
            [200],
        ),
        ((GET + b"\r\n") * 3000 + with_size(99), [200] * 3001),
    ],
)
def test_the_size_of_headers(ports, first, expected):
    assert statuses(ports.rest, first) == expected


def test_the_time_for_headers(ports):
    cases = {
        "silent": (b"", b"", []),
        "half": (GET + b"Ho", b"", [408]),
        "dripping": (GET + b"X: ", b"a", [408]),
        "second": (GET + b"\r\n" + GET, b"", [200, 408]),
        "behind a slow one": (b"GET /slow HTTP/1.1\r\n\r\n" + GET, b"", [200, 408]),
        "blank lines": (GET + b"\r\n", b"\r\n", [200, 408]),
        "a body after the answer": (GET + b"Content-Length: 9999999\r\n\r\n", b"a", [200]),
    }
    with ThreadPoolExecutor(len(cases)) as pool:
        found = pool.map(lambda case: statuses(ports.rest, *case[:2]), cases.values())
    assert dict(zip(cases, found, strict=True)) == {name: case[2] for name, case in cases.items()}


def test_a_connection_may_rest_between_requests_for_longer(ports):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", ports.rest, timeout=60)) as connection:
        for _ in range(2):
            connection.request("POST", "/read", b"x")
            with connection.getresponse() as response:
                assert response.status == 200
            until_closed(ports.rest, b"")


def test_grpc_limits_headers_too(ports):
    def frame(kind, stream, content=b""):
        return len(content).to_bytes(3) + bytes([kind, 0]) + stream.to_bytes(4) + content

    header = b"\x00\x01a\x01b"
    unfinished = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0) + frame(1, 1, header)
    with grpc.insecure_channel(f"127.0.0.1:{ports.grpc}", [("grpc.enable_http_proxy", 0)]) as channel:

        def code(size):
            with pytest.raises(grpc.RpcError) as caught:
                call = channel.unary_unary("/tensorflow.serving.PredictionService/MultiInference")
                call(b"", 60, [("x", "a" * size)])
            return caught.value.code().name

        assert [code(20_000), code(1)] == ["RESOURCE_EXHAUSTED", "UNIMPLEMENTED"]
        assert until_closed(ports.grpc, b"")
        assert until_closed(ports.grpc, unfinished, frame(9, 1, header))
        assert code(1) == "UNIMPLEMENTED"  # on a new connection
