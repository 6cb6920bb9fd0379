"""The nodes of a joined cluster find each other, in any order, and name those that never arrive."""

import contextlib
import ipaddress
import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tensorkiln.cluster.job import Timeouts
from tensorkiln.cluster.launchers.joined.link import Link
from tensorkiln.cluster.launchers.joined.secret import Secret
from tensorkiln.cluster.net.codec import encode
from tensorkiln.cluster.net.wire import WrongSecretError, handshake, read_exactly
from tensorkiln.cluster.platforms import JOIN, SECRET, Platform, Task
from tensorkiln.errors import ClusterError, PeerLostError
from tensorkiln.messages import message

logger = logging.getLogger("tensorkiln")
_START_TIMEOUT = "TENSORKILN_START_TIMEOUT"
_KNOCK, _ANSWER = b"tensorkiln joins, version 2\n", b"tensorkiln leads, version 2\n"
_LONGEST_GREETING = 1 << 16
_RETRY_SECONDS = 0.1
_DIAL_SECONDS = 5.0
_QUIET_SECONDS = 20.0
_SHARING_SECONDS = 10.0
"""For a network file system to show the chief's secret."""
_MOST_NAMED = 10


@message
class _Join:
    position: int
    cluster: str
    """The digest of the cluster that this node was given."""


@message
class _Admittance:
    refusal: str | None


def patience() -> float:
    """Longer than on Spark by default: a platform may still be fetching a peer's image."""
    return Timeouts().start if _START_TIMEOUT in os.environ else 300.0


def own_port(platform: Platform) -> socket.socket:
    """Listens on the one port that the platform grants this node."""
    assert platform.own.address
    host, port = platform.own.address
    try:
        family, bound = _interface(host)
        return socket.create_server((bound, port), family=family, backlog=1024)
    except OSError as error:
        raise ClusterError(
            f"{platform.source} gives this node, {platform.own}, the address {platform.own.endpoint}, but it "
            f"cannot listen there ({error}). Each process needs a rank and a port of its own, and the script "
            "must not start a tf.distribute strategy or server on that port."
        ) from None


def convene(
    platform: Platform, secret: Secret, port: socket.socket, seconds: float, silence: float
) -> dict[int, Link]:
    """Returns when every node has arrived: on the chief a link to each of the others, and on those one to it."""
    if platform.position:
        links = {0: _follow(platform, secret, seconds, silence)}
    else:
        with secret.offered():
            links = _Rendezvous(platform, secret.value, silence).fill(port, seconds)
    secret.keep()
    return links


def unreachable(tasks: Sequence[Task]) -> list[Task]:
    """Those on whose port nothing listens."""

    def answers(task: Task) -> bool:
        assert task.address
        with contextlib.suppress(OSError), socket.create_connection(task.address, _DIAL_SECONDS):
            return True
        return False

    with ThreadPoolExecutor(64) as pool:
        return [task for task, is_there in zip(tasks, pool.map(answers, tasks), strict=True) if not is_there]


def never_arrived(
    platform: Platform, missing: Sequence[Task], seconds: float, remark: str = ""
) -> ClusterError:
    return ClusterError(
        f"{platform.source} describes {len(platform.tasks)} nodes, but {_named(missing)} did not arrive within "
        f"{seconds:g} s.{remark} Every node must be running, make the same tensorkiln calls and reach the others' "
        f"ports. Raise {_START_TIMEOUT} to wait longer, or set {JOIN}=0 to run alone."
    )


class _Rendezvous:
    def __init__(self, platform: Platform, secret: bytes, silence: float) -> None:
        self._platform, self._secret, self._silence = platform, secret, silence
        self._knocks: queue.SimpleQueue[tuple[Link, int, str]] = queue.SimpleQueue()
        self._links: dict[int, Link] = {}
        self._remark = ""
        self._is_shut = False

    def fill(self, port: socket.socket, seconds: float) -> dict[int, Link]:
        clock = _Clock(seconds)
        port.settimeout(_RETRY_SECONDS / 5)
        try:
            while missing := self._missing():
                if clock.has_run_out(missing):
                    raise never_arrived(self._platform, missing, seconds, self._remark)
                with contextlib.suppress(TimeoutError, ConnectionError):
                    threading.Thread(target=self._greet, args=(port.accept()[0],), daemon=True).start()
                while not self._knocks.empty():
                    self._admit(*self._knocks.get())
        except BaseException as error:
            _dismiss(self._links.values(), str(error) if isinstance(error, ClusterError) else "")
            raise
        finally:
            self._is_shut = True
            self._drop_latecomers()
        for link in self._links.values():
            link.send(encode(_Admittance(None)))
        return self._links

    def _missing(self) -> list[Task]:
        """A node that has left again is missed, since the platform may start it anew."""
        for position in [position for position, link in self._links.items() if not link.is_open]:
            self._links.pop(position).close()
        return [task for n, task in enumerate(self._platform.tasks) if n and n not in self._links]

    def _greet(self, connection: socket.socket) -> None:
        """Whatever else connects, such as a health check, is dropped."""
        with contextlib.suppress(OSError, PeerLostError), contextlib.ExitStack() as unless_ours:
            unless_ours.enter_context(connection).settimeout(self._silence)
            if read_exactly(connection, len(_KNOCK)) == _KNOCK:
                connection.sendall(_ANSWER)
                self._require_secret(connection)
                link = Link(connection, self._silence)
                unless_ours.callback(link.close)
                match link.receive(_LONGEST_GREETING):
                    case _Join(int(position), str(cluster)):
                        self._knocks.put((link, position, cluster))
                        unless_ours.pop_all()
        self._drop_latecomers()

    def _require_secret(self, connection: socket.socket) -> None:
        """A stranger may have failed, so the wait goes on."""
        host = connection.getpeername()[0]
        try:
            handshake(connection, self._secret, b"leads", b"joins")
        except WrongSecretError:
            remark = (
                f" A process on {host} was turned away for lack of the secret. Give every node the same "
                f"{SECRET}, or a model_dir that all of them share."
            )
            if not self._remark:
                logger.warning(remark.strip())
            self._remark = remark
            raise

    def _drop_latecomers(self) -> None:
        with contextlib.suppress(queue.Empty):
            while self._is_shut:
                self._knocks.get_nowait()[0].close()

    def _admit(self, link: Link, position: int, cluster: str) -> None:
        platform = self._platform
        if cluster != platform.digest or not 0 < position < len(platform.tasks):
            self._remark = " A process that was given another cluster was turned away."
            refusal = (
                f"The chief at {platform.own.endpoint} was given another cluster than this node: "
                f"{_named(platform.tasks)}. {platform.source} must list the same nodes on all of them."
            )
        elif position in self._links:
            self._remark = f" Two processes came as {platform.tasks[position]}."
            refusal = f"Another process has joined as {platform.tasks[position]}. Give each its own rank."
        else:
            self._links[position] = link
            return
        _dismiss([link], refusal)


def _follow(platform: Platform, secret: Secret, seconds: float, silence: float) -> Link:
    chief, clock = platform.tasks[0], _Clock(seconds)
    refused_at: float | None = None
    assert chief.address
    while True:
        with contextlib.ExitStack() as unless_welcome:
            try:
                connection = unless_welcome.enter_context(
                    socket.create_connection(chief.address, _DIAL_SECONDS)
                )
                connection.sendall(_KNOCK)
                if read_exactly(connection, len(_ANSWER)) != _ANSWER:
                    raise ConnectionError("another program, or another version of tensorkiln, answers there")
                secret.refresh()
                handshake(connection, secret.value, b"joins", b"leads")
                link = Link(connection, silence)
                unless_welcome.callback(link.close)
                link.send(encode(_Join(platform.position, platform.digest)))
                # The chief answers when all have come, or when its own patience ends.
                if refusal := link.receive(_LONGEST_GREETING).refusal:
                    raise ClusterError(refusal)
                unless_welcome.pop_all()
                return link
            except WrongSecretError:
                refused_at = refused_at or time.monotonic()
                if not secret.is_late or time.monotonic() > refused_at + _SHARING_SECONDS:
                    raise secret.mismatch(chief.endpoint) from None
            except OSError as error:
                remark = f" The last attempt to reach it gave: {error}."
        if clock.has_run_out([chief]):
            if refused_at:
                raise secret.mismatch(chief.endpoint)
            if others := unreachable([task for task in platform.tasks[1:] if task != platform.own]):
                remark += f" Nothing answers for {_named(others)} either."
            raise never_arrived(platform, [chief], seconds, remark)
        time.sleep(_RETRY_SECONDS)


class _Clock:
    def __init__(self, seconds: float) -> None:
        self._deadline, self._speaks_at = time.monotonic() + seconds, time.monotonic() + _QUIET_SECONDS

    def has_run_out(self, missing: Sequence[Task]) -> bool:
        now = time.monotonic()
        if self._speaks_at < now < self._deadline:
            self._speaks_at = self._deadline
            logger.warning("Waiting for %s, for up to %.0f s more.", _named(missing), self._deadline - now)
        return now > self._deadline


def _dismiss(links: Iterable[Link], reason: str) -> None:
    """Without a reason, they try again."""
    for link in links:
        if reason:
            link.send(encode(_Admittance(reason)))
        link.finish()
        link.close()


def _named(tasks: Sequence[Task]) -> str:
    names = ", ".join(f"{task} at {task.endpoint}" for task in tasks[:_MOST_NAMED])
    return names + (f" and {len(tasks) - _MOST_NAMED} more" if len(tasks) > _MOST_NAMED else "")


def _interface(host: str) -> tuple[socket.AddressFamily, str]:
    """The address itself if it is this machine's, and otherwise every interface.

    A host often resolves its own name to loopback, where the others would not find it.
    """
    host = "127.0.0.1" if host == "localhost" else host
    try:
        families = {each[0] for each in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)}
    except OSError:  # a pod's name may not be published yet
        families = set()
    family = socket.AF_INET6 if families == {socket.AF_INET6} else socket.AF_INET
    with contextlib.suppress(ValueError, OSError), socket.socket(family) as trial:
        trial.bind((str(ipaddress.ip_address(host)), 0))
        return family, host
    return family, "::" if family == socket.AF_INET6 else "0.0.0.0"
