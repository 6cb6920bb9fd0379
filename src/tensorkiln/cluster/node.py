"""A node: the fresh process in which a job's function runs. Its agent starts it with `python -m`."""

import contextlib
import functools
import os
import pickle
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from tensorkiln.cluster.job import CUT_OFF, TICK_SECONDS, Job, SpilledShards
from tensorkiln.cluster.net.addresses import endpoint, node_host
from tensorkiln.cluster.net.wire import Channel, dial, keep_alive, listening_socket
from tensorkiln.cluster.policy import Cause, Failure, FailureError
from tensorkiln.cluster.process import Orders
from tensorkiln.errors import PeerLostError, TensorkilnError, WorkerError

_OUR_SOURCE = str(Path(__file__).parents[1]) + os.sep


class Node:
    def __init__(self, orders: Orders) -> None:
        self.index = orders.index
        self.secret = orders.ticket.secret
        self.scratch = Path(orders.scratch)
        """A private folder, removed when this process ends in any way."""
        self._descriptors = orders.descriptors
        connection = dial(orders.ticket.address, self.secret)
        # It may be idle for hours, and firewalls forget idle connections.
        keep_alive(connection, 4 * orders.ticket.timeouts.heartbeat)
        self._channel = Channel(connection)
        self._asking = threading.Lock()
        self.job: Job = self._request("node", orders.index, orders.attempt)

    @functools.cached_property
    def host(self) -> str:
        """This machine's address: the user's choice, or else on the network that leads to the supervisor."""
        return node_host(self._channel.local_host)

    def ask(self, request: str, *arguments: Any) -> Any:
        """Has the job's `Service` answer."""
        return self._request("ask", request, arguments)

    def meet(self, value: Any) -> list[Any]:
        """Waits for every node to call this, and returns their values by index."""
        return self._request("meet", value)

    def meet_at_free_ports(self) -> list[str]:
        """A "host:port" for each node, which is free for it to bind."""
        # Held until every node has one, so that no two nodes of a host get the same port.
        with listening_socket(self.host) as reserved:
            addresses = self.meet(endpoint(self.host, reserved.getsockname()[1]))
        self.meet(None)  # or a quick node could dial the reservation of a slow one
        return addresses

    def shards(self) -> SpilledShards:
        """Waits until every agent has spilled its rows."""
        return SpilledShards(self._descriptors, self._request("shards"))

    def run(self) -> None:
        try:
            value = self.job.program.open()(self)
            self._request("returned", _pickled(value))
        except BaseException as error:
            self._request("failed", _failure(self.job.name(self.index), error))
            _exit_at_once(1)
        if self.job.exits_at_once:
            _exit_at_once(0)

    def _request(self, *message: Any) -> Any:
        with self._asking:
            self._channel.send(*message)
            answer, error = self._channel.receive()
        if error:
            raise error
        return answer


def _pickled(value: Any) -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise WorkerError(
            f"The function returned a {type(value).__name__} that cannot be pickled ({error}). "
            "Return plain values, such as numbers and NumPy arrays."
        ) from None


def _failure(name: str, error: BaseException) -> Failure:
    if isinstance(error, FailureError):
        return error.failure
    if isinstance(error, PeerLostError):
        return Failure(Cause.PEER_SILENT, f"{name} lost touch with a peer: {error}")
    if isinstance(error, TensorkilnError) and type(error).__module__ == TensorkilnError.__module__:
        return Failure(Cause.ERROR, f"{error} [{name}]", type(error))
    trace = traceback.TracebackException.from_exception(error)
    # Our frames above the user's first one explain nothing, unless there are no others.
    first = next((n for n, frame in enumerate(trace.stack) if not frame.filename.startswith(_OUR_SOURCE)), 0)
    del trace.stack[:first]
    return Failure(
        Cause.ERROR, f"{name.capitalize()} failed:\n{''.join(trace.format()).rstrip()}", WorkerError
    )


def _exit_at_once(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code)


def _pulse(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        while os.write(descriptor, b"."):
            time.sleep(TICK_SECONDS)


def main() -> None:
    orders: Orders = pickle.load(sys.stdin.buffer)
    if orders.placement.pinned and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, orders.placement.pinned)
    sys.path[:] = dict.fromkeys([*orders.import_path, *sys.path])
    sys.argv[:] = ["tensorkiln"]
    threading.Thread(target=_pulse, args=(orders.pulse,), daemon=True).start()
    try:
        Node(orders).run()
    except PeerLostError:  # the supervisor has gone, or has moved on to another attempt
        _exit_at_once(CUT_OFF)


if __name__ == "__main__":
    main()
