"""The scripts of a joined cluster, for the length of one call: they pass values through the chief.

On loopback they may have no secret, so nothing but data travels. An error in one is raised in all.
"""

import hmac
import itertools
import secrets
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tensorkiln.cluster.job import Timeouts
from tensorkiln.cluster.launchers.joined.link import Link
from tensorkiln.cluster.launchers.joined.rendezvous import convene, own_port, patience
from tensorkiln.cluster.launchers.joined.secret import Secret
from tensorkiln.cluster.net.codec import encode
from tensorkiln.cluster.platforms import Platform
from tensorkiln.errors import ClusterError, PeerLostError, TensorkilnError
from tensorkiln.messages import message

T = TypeVar("T")
Mail = Mapping[int, Any]
"""What has come on one topic, by its sender's position, in order of arrival."""


@message
class _Post:
    topic: str
    value: Any


@message
class _Abort:
    kind: type[TensorkilnError]
    text: str


@message
class _StopRequest:
    """Asks the chief to save and stop."""


class PeerGroup:
    def __init__(self, platform: Platform, secret: Secret, request_stop: Callable[[], bool]) -> None:
        """Returns when every node has arrived. `request_stop` is called on the chief when another asks for it."""
        self.platform, self._request_stop = platform, request_stop
        self.is_chief, self._secret = platform.position == 0, secret
        self._silence = Timeouts().heartbeat
        self._topics = itertools.count()
        self._mail: dict[str, dict[int, Any]] = {}
        self._abandoned: tuple[str, ...] = ()
        self._trouble: TensorkilnError | None = None
        self._changed = threading.Condition()
        self.port = own_port(platform)
        """Held so that nothing else takes it. Whoever needs it closes this first."""
        self.host: str = self.port.getsockname()[0]
        try:
            self._links = convene(platform, secret, self.port, patience(), self._silence)
        except BaseException:
            self.port.close()
            raise
        self._readers = [
            threading.Thread(target=self._read, args=each, daemon=True) for each in self._links.items()
        ]
        for reader in self._readers:
            reader.start()

    def new_topic(self) -> str:
        """The same on every node, since all make the same calls."""
        return str(next(self._topics))

    def report(self, topic: str, value: Any) -> None:
        """To the chief, which may be this node."""
        if self.is_chief:
            self._deliver(0, topic, value)
        else:
            self._send(_Post(topic, value))

    def wait(self, topic: str, is_enough: Callable[[Mail], Any], seconds: float | None = None) -> Mail:
        with self._changed:
            mail = self._mail.setdefault(topic, {})
            self._changed.wait_for(
                lambda: is_enough(mail) or self._trouble or topic.startswith(self._abandoned), seconds
            )
            if not is_enough(mail) and (self._trouble or topic.startswith(self._abandoned)):
                raise self._trouble or PeerLostError("the attempt is over")
            return dict(mail)

    def from_chief(self, topic: str, make: Callable[[], T], among: int | None = None) -> T:
        """What `make` returns on the chief. `among` limits this to the first so many nodes."""
        if self.is_chief:
            value = make()
            self._send(_Post(topic, value), among)
            return value
        return self._take(topic, bool)[0]

    def gather(self, topic: str, value: T, among: int | None = None) -> list[T]:
        count = among or len(self.platform.tasks)

        def collect() -> list[T]:
            mail = self._take(topic, lambda mail: len(mail) == count)
            return [mail[position] for position in range(count)]

        self.report(topic, value)
        return self.from_chief(topic, collect, count)

    def new_secret(self, topic: str) -> bytes:
        """The same on every node. It is derived from the cluster's, and never crosses the network."""
        nonce = self.from_chief(topic, lambda: secrets.token_bytes(32))
        return hmac.digest(self._secret.value, b"derived" + nonce, "sha256")

    def abandon(self, prefix: str) -> None:
        """Ends the waiting, in any thread, on the topics that begin so."""
        with self._changed:
            self._abandoned += (prefix,)
            self._changed.notify_all()

    def ask_chief_to_stop(self) -> None:
        self._send(_StopRequest())

    def close(self, error: BaseException | None = None) -> None:
        """Returns when the others have all that was sent. With `error`, they raise it too."""
        self.port.close()
        own = self.platform.own
        if isinstance(error, TensorkilnError):
            self._send(_Abort(type(error), str(error) if error is self._trouble else f"{error} [{own}]"))
        elif error is not None:
            how = f"failed: {error!r}" if isinstance(error, Exception) else "was told to stop."
            self._send(_Abort(ClusterError, f"{str(own).capitalize()} {how}"))
        for link in self._links.values():
            link.finish()
        for reader, link in zip(self._readers, self._links.values(), strict=True):
            reader.join(self._silence)
            link.close()

    def _take(self, topic: str, is_enough: Callable[[Mail], Any]) -> Mail:
        """Waits for a topic's mail, and does not keep it: a model passes this way."""
        self.wait(topic, is_enough)
        with self._changed:
            return self._mail.pop(topic)

    def _send(self, item: _Post | _Abort | _StopRequest, among: int | None = None) -> None:
        payload = encode(item)
        for position, link in self._links.items():
            if among is None or position < among:
                link.send(payload)

    def _read(self, position: int, link: Link) -> None:
        task = self.platform.tasks[position]
        try:
            while True:
                match link.receive():
                    case _Post(topic, value):
                        self._deliver(position, topic, value)
                    case _Abort(kind, text):
                        self._fail(kind(text))
                    case _StopRequest() if not self._request_stop():
                        self._fail(
                            ClusterError(f"{str(task).capitalize()} got SIGTERM before training began.")
                        )
        except Exception as error:
            how = f"silent for {self._silence:g} s" if isinstance(error, TimeoutError) else error
            self._fail(
                ClusterError(
                    f"{str(task).capitalize()} at {task.endpoint} was lost ({how}); its own log may say why. "
                    "Start every node again: fit resumes from the last checkpoint in model_dir."
                )
            )
            link.close()

    def _deliver(self, position: int, topic: str, value: Any) -> None:
        with self._changed:
            self._mail.setdefault(topic, {})[position] = value
            self._changed.notify_all()

    def _fail(self, error: TensorkilnError) -> None:
        with self._changed:
            self._trouble = self._trouble or error
            self._changed.notify_all()
