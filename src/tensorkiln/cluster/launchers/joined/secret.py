"""The secret that the nodes of a joined cluster prove to each other before any message is read."""

import contextlib
import os
import secrets
from collections.abc import Iterator

from tensorkiln.cluster.net.addresses import is_loopback
from tensorkiln.cluster.platforms import SECRET, Platform
from tensorkiln.errors import ClusterError, StorageError
from tensorkiln.storage import Folder

_PRIVATE = ".tensorkiln"
_REMEDY = (
    f"Give every node the same random {SECRET}, such as the output of `openssl rand -hex 32`, or give tk.fit "
    "a `model_dir` that all of them share."
)
_proved: dict[Platform, bytes] = {}
"""So that a call with no model_dir can follow one that had it."""


class Secret:
    """One that this node knows already."""

    is_late = False
    """Whether a mismatch may only mean that this node does not see the chief's secret yet."""

    def __init__(self, value: bytes) -> None:
        self.value = value

    @contextlib.contextmanager
    def offered(self) -> Iterator[None]:
        """On the chief, for as long as the nodes take to meet."""
        yield

    def refresh(self) -> None:
        """On another node, once the chief has answered."""

    def keep(self) -> None:
        """Once the nodes have met."""

    def mismatch(self, chief: str) -> ClusterError:
        return ClusterError(
            f"The chief at {chief} has another {SECRET} than this node. Give all the same one."
        )


class FolderSecret(Secret):
    """A new one, which the chief leaves in model_dir for the others to read."""

    is_late = True

    def __init__(self, platform: Platform, model_dir: Folder) -> None:
        super().__init__(secrets.token_bytes(32))
        self._platform, self._folder = platform, model_dir
        self._name = f"{_PRIVATE}/secret-{platform.digest[:16]}"
        self._fault = "it holds another"

    @contextlib.contextmanager
    def offered(self) -> Iterator[None]:
        try:
            self._folder.write(self._name, self.value, private=True)
        except StorageError as error:
            raise StorageError(
                f"{error} Without {SECRET}, the chief leaves the nodes' secret there."
            ) from None
        try:
            yield
        finally:
            with contextlib.suppress(StorageError):
                self._folder.remove(self._name)

    def refresh(self) -> None:
        try:
            # A file that was cut short must not stand for a secret that anyone can guess.
            if len(found := self._folder.read(self._name)) == len(self.value):
                self.value = found
        except StorageError as error:
            self._fault = str(error).rstrip(".")

    def keep(self) -> None:
        _proved[self._platform] = self.value

    def mismatch(self, chief: str) -> ClusterError:
        return ClusterError(
            f"The chief at {chief} asks for a secret, and this node does not find it in {self._folder.shown} "
            f"({self._fault}). {_REMEDY}"
        )


def secret_for(
    platform: Platform, model_dir: str | os.PathLike[str] | None, begins_run: bool = True
) -> Secret:
    """Raises if the nodes would meet beyond loopback with none.

    Without `begins_run`, only a folder that holds a run is written to, and so never an export.
    """
    given = os.environ.get(SECRET, "")
    if given.strip() or all(task.address and is_loopback(task.address[0]) for task in platform.tasks):
        return Secret(os.fsencode(given))
    if platform in _proved:
        return Secret(_proved[platform])
    if model_dir is None or not (begins_run or Folder(model_dir).has(_PRIVATE)):
        raise ClusterError(
            f"The nodes that {platform.source} describes meet over the network, where any host could pose as "
            f"one, and they have no secret to prove. {_REMEDY}"
        )
    return FolderSecret(platform, Folder(model_dir))
