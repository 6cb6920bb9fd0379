"""Fits that a validator starts at once take turns, where Spark has too few slots for them all."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from tensorkiln.spark.session import is_dynamic, most_slots, slots_now


class Turns:
    """Left to Spark's queue, a fit would give up on its slots while another still trains in them."""

    def __init__(self) -> None:
        self._taken = 0
        self._freed = threading.Condition()

    @contextlib.contextmanager
    def holding(self, wanted: int, slots: int | None) -> Iterator[None]:
        with self._freed:
            # One that can never fit goes ahead alone, and `fit` says why it cannot run.
            self._freed.wait_for(lambda: slots is None or not self._taken or self._taken + wanted <= slots)
            self._taken += wanted
        try:
            yield
        finally:
            with self._freed:
                self._taken -= wanted
                self._freed.notify_all()


def slots_of(spark: Any) -> int | None:
    return most_slots(spark) if is_dynamic(spark) else slots_now(spark)
