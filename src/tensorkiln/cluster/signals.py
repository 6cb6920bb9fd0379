"""SIGTERM: save, stop, and then do what the signal would have done. A second one does not wait for the save."""

import contextlib
import ctypes
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tensorkiln.errors import TensorkilnError

_DUPLICATE_SECONDS = 1.0
"""`timeout` and some schedulers signal a process and then its group, which is one request."""
_SAVE_SECONDS = 10.0
"""For the save after such a pair."""
_UNWIND_SECONDS = 5.0
_restorers: list[Callable[[], None]] = []


class _Unwind(BaseException):
    pass


@contextlib.contextmanager
def deferring_sigterm(request_stop: Callable[[], bool]) -> Iterator[None]:
    """Holds SIGTERM back until the block has ended.

    `request_stop` returns whether the block will end soon by itself. Otherwise it is unwound at once, as it is
    on a second SIGTERM.
    """
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous in (signal.SIG_IGN, None):
        yield
        return
    first: float | None = None

    def handle(*_: Any) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            if not request_stop():
                raise _Unwind
        elif time.monotonic() > first + _DUPLICATE_SECONDS:
            raise _Unwind

    with contextlib.suppress(_Unwind), _handling(handle):
        yield
    if first is not None:
        signal.raise_signal(signal.SIGTERM)
        raise TensorkilnError("Training was stopped by SIGTERM. Run it again with this model_dir to resume.")


@contextlib.contextmanager
def _handling(handler: Callable[..., None]) -> Iterator[None]:
    """Python runs no handler while the main thread is in C code, so a thread watches the signals too."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    previous, wakeup = signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(writer.fileno())
    done = threading.Event()

    def restore() -> None:
        done.set()
        signal.signal(signal.SIGTERM, previous)
        signal.set_wakeup_fd(wakeup)
        writer.close()

    _restorers.append(restore)
    try:
        threading.Thread(target=_watch, args=(reader, wakeup, done), daemon=True).start()
        signal.signal(signal.SIGTERM, handler)
        yield
    finally:
        if restore in _restorers:
            _restorers.remove(restore)
            restore()


def _watch(reader: socket.socket, wakeup: int, done: threading.Event) -> None:
    """Kills the process if a second SIGTERM does not end the block."""
    times: list[float] = []
    with reader:
        while number := reader.recv(1):
            if number[0] == signal.SIGTERM:
                times.append(time.monotonic())
            elif wakeup >= 0:  # an event loop's, which learns of its signals there
                with contextlib.suppress(OSError):
                    os.write(wakeup, number)
            if len(times) > 1 and times[-1] <= times[0] + _DUPLICATE_SECONDS:
                if not done.wait(_SAVE_SECONDS):
                    os.kill(os.getpid(), signal.SIGTERM)
            elif len(times) > 1 and not done.wait(_UNWIND_SECONDS):
                ctypes.CDLL(None).signal(signal.SIGTERM, None)  # signal.signal is for the main thread
                os.kill(os.getpid(), signal.SIGTERM)
                os._exit(128 + signal.SIGTERM)  # the first process of a container survives that


def _restore_in_child() -> None:
    """A pool of the user's ends its forked processes with SIGTERM, which is no request to us."""
    while _restorers:
        _restorers.pop()()


os.register_at_fork(after_in_child=_restore_in_child)
