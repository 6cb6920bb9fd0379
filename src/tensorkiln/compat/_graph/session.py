"""A session that can always be closed."""

import contextlib
import sys
import threading

import tensorflow.compat.v1 as tf

_CLOSING_SECONDS = 3


class Session(tf.Session):
    _is_closing = False

    def close(self) -> None:
        """Closes without waiting long. TensorFlow tells every node that it used, and waits for ever for a dead one."""
        if not (self._is_closing or sys.is_finalizing()):
            self._is_closing = True
            closer = threading.Thread(target=self._close, daemon=True)
            with contextlib.suppress(
                RuntimeError
            ):  # from Python 3.12 on, an exit handler may start no thread
                closer.start()
                closer.join(_CLOSING_SECONDS)

    def _close(self) -> None:
        with contextlib.suppress(tf.errors.OpError):
            super().close()
