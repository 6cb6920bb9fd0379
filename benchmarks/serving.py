"""Requests per second and latency of `:predict` over REST, for the 784-128-10 MLP of MNIST.

Each request has one image as JSON: a fifth of its pixels are lit, as in MNIST, and 256 images take turns. Each
connection sends its next request when it has its answer. The client is one process on the same two cores. It
warms up for 2 s, measures for 8 s, and checks the first answer for each image against NumPy.

The baseline is a plain FastAPI handler at its best: `async def`, with no pydantic model and no access log, on the
same uvicorn, uvloop and httptools as ours.
"""

import asyncio
import json
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np

ROUTE = "/v1/models/mnist:predict"
WARM_UP_SECONDS, SECONDS, START_SECONDS = 2, 8, 120


def ours(folder: Path) -> dict[str, float]:
    arguments = ["--name", "mnist", "--grpc-port", "0"]
    return _measure(folder, ["tensorkiln", "serve", str(folder.parent / "mnist"), *arguments])


def fastapi(folder: Path) -> dict[str, float]:
    return _measure(folder, ["uvicorn", "--factory", f"{__name__}:plain_app", "--no-access-log"])


def plain_app() -> Any:
    import tensorflow as tf
    from fastapi import FastAPI, Request
    from fastapi.responses import JSONResponse

    app = FastAPI()
    app.state.model = tf.saved_model.load("../mnist")
    signature = app.state.model.signatures["serving_default"]

    @app.post(ROUTE)
    async def predict(request: Request) -> JSONResponse:
        images = np.array((await request.json())["instances"], np.float32)
        (output,) = signature(pixels=tf.constant(images)).values()
        return JSONResponse({"predictions": output.numpy().tolist()})

    return app


def _measure(folder: Path, command: list[str]) -> dict[str, float]:
    import uvloop

    bodies, expected = _model_and_requests(folder.parent)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, "-m", *command, "--port", str(port)]) as server:
        try:
            _wait_for(port, bodies[0])
            figures = {}
            for connections in (1, 32):
                load = _Load(bodies)
                uvloop.run(load.run(port, connections))
                answers = [
                    json.loads(load.answers[number])["predictions"][0] for number in range(len(bodies))
                ]
                np.testing.assert_allclose(answers, expected, atol=1e-5)
                p50, p99 = 1000 * np.percentile(load.latencies, [50, 99])
                rate = len(load.latencies) / SECONDS
                figures |= {
                    f"per_s_{connections}": rate,
                    f"p50_{connections}": p50,
                    f"p99_{connections}": p99,
                }
            return figures
        finally:
            server.terminate()


def _model_and_requests(scratch: Path) -> tuple[list[bytes], np.ndarray]:
    random = np.random.default_rng(0)
    first, second = (random.normal(0, 0.05, shape).astype("float32") for shape in ((784, 128), (128, 10)))
    if not (scratch / "mnist").exists():
        import keras

        dense = [keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
        model = keras.Sequential([keras.Input((784,), name="pixels"), *dense])
        model.set_weights([first, np.zeros(128), second, np.zeros(10)])
        model.export(str(scratch / "mnist"), verbose=False)
    images = random.integers(1, 256, (256, 784)) * (random.random((256, 784)) < 0.2) / 255
    odds = np.exp(np.maximum(images @ first, 0) @ second)
    bodies = [json.dumps({"instances": [image]}).encode() for image in images.tolist()]
    return bodies, odds / odds.sum(1, keepdims=True)


def _wait_for(port: int, body: bytes) -> None:
    deadline = time.monotonic() + START_SECONDS
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        try:
            direct.open(f"http://127.0.0.1:{port}{ROUTE}", body, START_SECONDS).close()
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


class _Load:
    def __init__(self, bodies: list[bytes]) -> None:
        head = (
            f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: "
        )
        self._requests = [f"{head}{len(body)}\r\n\r\n".encode() + body for body in bodies]
        self._sent = 0
        self.latencies: list[float] = []
        self.answers: dict[int, bytes] = {}

    async def run(self, port: int, connections: int) -> None:
        start = time.perf_counter() + WARM_UP_SECONDS
        await asyncio.gather(*(self._connection(port, start) for _ in range(connections)))

    async def _connection(self, port: int, start: float) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (began := time.perf_counter()) < start + SECONDS:
            number, self._sent = self._sent % len(self._requests), self._sent + 1
            writer.write(self._requests[number])
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0]))
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(head + body)
            self.answers.setdefault(number, body)
            if began >= start:
                self.latencies.append(time.perf_counter() - began)
        writer.close()
