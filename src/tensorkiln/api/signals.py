"""SIGTERM on the driver: save, stop, and then do what the signal would have done."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tensorkiln.errors import TensorkilnError


class _Unwind(BaseException):
    pass


@contextlib.contextmanager
def deferring_sigterm(request_stop: Callable[[], bool]) -> Iterator[None]:
    """`request_stop` returns whether the block will end soon by itself. Otherwise it is unwound at once."""
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous in (signal.SIG_IGN, None):
        yield
        return
    received = 0

    def handle(*_: Any) -> None:
        nonlocal received
        received += 1
        if received == 1 and not request_stop():
            raise _Unwind

    signal.signal(signal.SIGTERM, handle)
    try:
        with contextlib.suppress(_Unwind):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)
    if received:
        signal.raise_signal(signal.SIGTERM)
        raise TensorkilnError(
            "Training was stopped by SIGTERM. Call fit again with this model_dir to resume."
        )
