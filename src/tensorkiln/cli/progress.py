"""Shows how far scoring has come, on stderr: a bar on a terminal, and elsewhere a plain line now and then."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30.0


class ScoringProgress:
    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._bar: tqdm | None = None

    def say(self, text: str) -> None:
        tqdm.write(f"tensorkiln: {text}", file=sys.stderr)

    def wait(self, what: str) -> None:
        self._start(bar_format=what, leave=False)

    def over(self, batches: Iterable[pa.RecordBatch], total: int | None) -> Iterator[pa.RecordBatch]:
        self._start(total=total, unit=" rows", unit_scale=total is None or total > 9999)
        done, line_at = 0, time.monotonic()
        for batch in batches:
            yield batch
            done += batch.num_rows
            if self._bar is not None:
                self._bar.update(batch.num_rows)
            elif self._is_shown and time.monotonic() - line_at >= _SECONDS_BETWEEN_LINES:
                line_at = time.monotonic()
                self.say(f"scored {done:,}{f' of {total:,}' if total else ''} rows")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _start(self, **looks: Any) -> None:
        self.close()
        if self._is_shown and sys.stderr.isatty():
            # A container's terminal may report no size, and tqdm would then draw nothing.
            width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
            self._bar = tqdm(file=sys.stderr, ncols=width, nrows=20, **looks)
