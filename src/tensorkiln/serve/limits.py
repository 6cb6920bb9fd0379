"""Limits the number and the size of the requests that the server takes on."""

from dataclasses import dataclass

from tensorkiln.serve.refusals import Code, Refusal

HEADER_BYTES = 64 << 10
MOST_AXES = 32
MOST_EXAMPLES = 20_000
_FULL_BODIES = 16


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 32 << 20
    requests: int = 1024
    """Arriving, waiting or running."""
    batch_rows: int = 256
    seconds: int = 30
    """For headers to arrive, for a body, for a call of the model, and for the last requests at a shutdown."""


class Load:
    """Counts the requests in the server, and their bytes. Only the event loop touches it."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.requests, self.size = limits, 0, 0


class Admission:
    """Holds one request's share of the load, and refuses the request if there is no room."""

    def __init__(self, load: Load) -> None:
        self._load, self._size = load, 0

    def __enter__(self) -> "Admission":
        if self._load.requests >= self._load.limits.requests:
            raise Refusal(f"The queue is full, with {self._load.requests:,} requests. Try again.", Code.BUSY)
        self._load.requests += 1
        return self

    def __exit__(self, *error: object) -> None:
        self._load.requests -= 1
        self._load.size -= self._size

    def add(self, size: int) -> None:
        self._size += size
        self._load.size += size
        if self._load.size > _FULL_BODIES * self._load.limits.body_bytes:
            raise Refusal("The queue is full, with large requests. Try again.", Code.BUSY)


def require_size(size: int, limits: Limits, what: str = "The request") -> None:
    if size > limits.body_bytes:
        raise Refusal(
            f"{what} is over the limit of {limits.body_bytes:,} bytes. Send fewer rows at once.",
            Code.TOO_LARGE,
        )
