"""`tensorkiln serve`: puts a model behind TensorFlow Serving's REST and gRPC APIs."""

import argparse
import logging
from collections.abc import Callable

from tensorkiln.cli.options import at_least
from tensorkiln.serve.limits import Limits
from tensorkiln.storage import Folder


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("serve", help="serve a model as TensorFlow Serving would")
    parser.add_argument("path", metavar="PATH", help="a model_dir, a SavedModel or a folder of versions")
    parser.add_argument("--name", help="the model's name in requests (default: the folder's)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")

    def add(flag: str, kind: Callable[[str], int], default: int, meaning: str) -> None:
        parser.add_argument(
            flag, type=kind, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )

    limits, port, count = Limits(), at_least(0, most=65535), at_least(1)
    add("--port", port, 8501, "the port for REST; 0 takes a free one")
    add("--grpc-port", port, 8500, "the port for gRPC; 0 takes a free one")
    add("--max-body-mb", at_least(1, most=2047), limits.body_bytes >> 20, "the size of a request, in MiB")
    add("--max-queue", count, limits.requests, "the requests under way at once")
    add("--batch-size", count, limits.batch_rows, "the rows that may share a call; 1 turns batching off")
    waits = "seconds for headers, an upload, a call of the model, or draining"
    add("--timeout", at_least(1, most=86400), limits.seconds, waits)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from tensorkiln.serve.server import serve

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for name, level in (("tensorkiln.serve", logging.INFO), ("uvicorn", logging.WARNING)):
        log = logging.getLogger(name)
        log.addHandler(handler)
        log.setLevel(level)
        log.propagate = False
    limits = Limits(arguments.max_body_mb << 20, arguments.max_queue, arguments.batch_size, arguments.timeout)
    serve(Folder(arguments.path), arguments.name, arguments.host, arguments.port, arguments.grpc_port, limits)
