"""Turns what a node prints into lines for the driver."""

import time
from collections.abc import Callable, Iterable, Iterator

LONGEST_LINE = 1 << 16
_SECONDS_BETWEEN_BARS = 10.0


def lines_of(chunks: Iterable[bytes], clock: Callable[[], float] = time.monotonic) -> Iterator[str]:
    """A progress bar redraws one line for a whole epoch, so its state is shown now and then."""
    pending, shown_at = b"", 0.0
    for chunk in chunks:
        if not pending or b"\n" in chunk:
            shown_at = clock()
        *whole, pending = (pending + chunk).split(b"\n")
        yield from map(_as_seen, whole)
        drawn, redraw, drawing = pending.rpartition(b"\r")
        if drawn.strip(b"\r\b"):
            pending = drawn.rstrip(b"\r").rpartition(b"\r")[2] + redraw + drawing
            if drawing and clock() - shown_at > _SECONDS_BETWEEN_BARS:
                shown_at = clock()
                yield _as_seen(drawn)
        if len(pending) >= LONGEST_LINE:
            yield _as_seen(pending)
            pending = b""
    if pending:
        yield _as_seen(pending)


def _as_seen(line: bytes) -> str:
    return line.rstrip(b"\r\b").rpartition(b"\r")[2].decode(errors="replace")
