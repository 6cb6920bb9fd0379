"""A real `tensorkiln serve` on free loopback ports, and plain clients of it."""

import contextlib
import http.client
import json
import re
import subprocess
import sys

import drivers
import grpc
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

SECONDS = 120


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        drivers.wait_until(lambda: "gRPC:" in self.log or process.poll() is not None, SECONDS)
        found = re.search(r"REST: http://127.0.0.1:(\d+)/v1/models/(\S+)  gRPC: (\S+)", self.log)
        assert found, self.log
        self.port, self.name = int(found[1]), found[2]
        self.channel = grpc.insecure_channel(found[3], [("grpc.enable_http_proxy", 0)])
        self.stub = prediction_service_pb2_grpc.PredictionServiceStub(self.channel)

    @property
    def log(self):
        return self._log.read_text()

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=SECONDS)

    def ask(self, path, body=None, headers=None):
        """The status and the parsed answer. A path that does not start at the root is below the model's."""
        path = path if path.startswith(("/v", "/h")) and "/versions" not in path[:9] else self.path + path
        body = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            assert response.getheader("content-type") == "application/json"
            return response.status, json.loads(response.read())

    @property
    def path(self):
        return f"/v1/models/{self.name}"

    def request(self, inputs, outputs=(), **spec):
        tensors = {name: tf.make_tensor_proto(values) for name, values in inputs.items()}
        return predict_pb2.PredictRequest(
            model_spec={"name": self.name} | spec, inputs=tensors, output_filter=outputs
        )

    def predict(self, inputs, outputs=(), **spec):
        return self.stub.Predict(self.request(inputs, outputs, **spec), SECONDS)


@contextlib.contextmanager
def serving(path, folder, *flags):
    command = [sys.executable, "-m", "tensorkiln", "serve", path, "--port", "0", "--grpc-port", "0", *flags]
    log = folder / "server.log"
    with log.open("w") as file, subprocess.Popen(command, stderr=file, env=drivers.environment()) as process:
        try:
            server = Server(process, log)
            with server.channel:
                yield server
        finally:
            process.kill()
