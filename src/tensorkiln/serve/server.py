"""Opens the ports, serves until a signal, and drains. It is the whole of a process's work."""

import asyncio
import functools
import gc
import importlib.util
import logging
import signal
import socket
from typing import Any

from tensorkiln.errors import ArgumentError, TensorkilnError
from tensorkiln.noise import import_tensorflow_quietly
from tensorkiln.runs import RunFolder
from tensorkiln.serve.limits import Limits
from tensorkiln.storage import Folder

_NEEDED = ("grpc", "httptools", "orjson", "tensorflow_serving", "uvicorn", "uvloop")
_log = logging.getLogger(__name__)


def serve(path: Folder, name: str | None, host: str, port: int, grpc_port: int, limits: Limits) -> None:
    if missing := [module for module in _NEEDED if not importlib.util.find_spec(module)]:
        raise TensorkilnError(f"Serving needs {', '.join(missing)}. Install tensorkiln's extra `serve`.")
    # What can be wrong at once is found before TensorFlow is imported.
    RunFolder(path).saved_model()
    name = default_name(path) if name is None else name
    if not name or "/" in name or ":" in name:
        raise ArgumentError(
            f"The name {name!r} cannot be part of a URL. Give --name one without '/' and ':'."
        )
    with _listener(host, port, "--port") as listener:
        _listener(host, grpc_port, "--grpc-port").close()
        import_tensorflow_quietly()
        import uvloop

        from tensorkiln.serve.service import ModelService
        from tensorkiln.serve.versions import Versions

        gc.freeze()  # Or each full collection would hold up requests while it walks TensorFlow's modules.
        service = ModelService(name, Versions(path), limits)
        uvloop.run(_run(service, listener, grpc_port))


def default_name(path: Folder) -> str:
    while path.name.isdigit() or path.name == "export":
        path = path.parent
    return path.name or "model"


async def _run(service: Any, listener: socket.socket, grpc_port: int) -> None:
    import uvicorn

    from tensorkiln.serve.connections import LimitedProtocol
    from tensorkiln.serve.rest import Rest
    from tensorkiln.serve.rpc import rpc_server

    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if ":" in host else host
    rpc, seconds = rpc_server(service), service.limits.seconds
    try:
        grpc_port = rpc.add_insecure_port(f"{host}:{grpc_port}")
    except RuntimeError:
        raise ArgumentError(f"Cannot listen on {host}:{grpc_port}. Choose another --grpc-port.") from None

    class ModelServer(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            _log.info("Stopping once the %d requests under way are answered", service.load.requests)
            await asyncio.gather(super().shutdown(sockets), rpc.stop(seconds))

    quiet: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
    bare: dict[str, Any] = {"ws": "none", "lifespan": "off", "proxy_headers": False}
    protocol: Any = functools.partial(LimitedProtocol, seconds=seconds)
    server = ModelServer(
        uvicorn.Config(
            Rest(service),
            http=protocol,
            timeout_graceful_shutdown=seconds,
            # Longer than load balancers keep an idle connection, so that they close it and not we.
            timeout_keep_alive=75,
            **quiet,
            **bare,
        )
    )
    # uvicorn raises the signal again when it has drained, which would end the process as if it were killed.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    await rpc.start()
    watcher, newest = asyncio.create_task(service.watch()), service.versions.newest
    _log.info("Serving version %d, from %s", newest.number, newest.folder.shown)
    _log.info("REST: http://%s:%d/v1/models/%s  gRPC: %s:%d", host, port, service.name, host, grpc_port)
    try:
        await server.serve([listener])
    finally:
        watcher.cancel()
        await rpc.stop(0)
        await asyncio.to_thread(service.close)


def _listener(host: str, port: int, flag: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(
            f"Cannot listen on {host}:{port}: {error}. Choose another {flag} or --host."
        ) from None
