"""Opens a listening socket, within the range of ports that the user allows."""

import errno
import os
import random
import socket
import time
from collections.abc import Iterator

from tensorkiln.cluster.net.addresses import PORTS, allowed_ports
from tensorkiln.errors import ClusterError

_PAUSES = (0.05, 0.2, 0.5)


def listening_socket(host: str, ports: range | None = None) -> socket.socket:
    """`ports` defaults to this process's TENSORKILN_PORTS, and that to any."""
    ports = ports or allowed_ports(os.environ)
    try:
        family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
        for port in _candidates(ports, family) if ports else [0]:
            try:
                return socket.create_server((host, port), family=family, backlog=1024)
            except OSError as error:
                if not ports or error.errno not in (errno.EADDRINUSE, errno.EACCES):
                    raise
    except OSError as error:
        raise ClusterError(f"Cannot listen on {host} ({error}). Give an address of this machine.") from None
    assert ports
    raise ClusterError(
        f"No port of {PORTS}={ports[0]}-{ports[-1]} is free on {socket.gethostname()} ({host}). Widen the "
        "range: a host needs a port for each of its nodes, and the driver needs one."
    )


def _candidates(ports: range, family: int) -> Iterator[int]:
    # In a random order, because a port for TF_CONFIG looks free to other jobs until TensorFlow has started.
    shuffled = random.SystemRandom().sample(ports, len(ports))
    yield from (port for port in shuffled if _is_untouched(port, family))
    # A port with lingering connections will do. One that a neighbour was just trying is free a moment later.
    for seconds in _PAUSES:
        time.sleep(seconds)
        yield from shuffled


def _is_untouched(port: int, family: int) -> bool:
    """Whether a program could take it on every interface, as TensorFlow does. This socket never listens."""
    with socket.socket(family) as trial:
        try:
            trial.bind(("", port))
        except OSError:
            return False
    return True
