"""A worker's peak anonymous memory in one shuffled epoch of `tk.fit`, at 0.8 M rows and at 8 M.

The larger run gives each of the two local workers 272 MB of rows. The driver reads `RssAnon` of every process
below it each 20 ms, from their start to their end; the figure is the highest reading of either worker. Pages
of a mapped file are not anonymous, and do not count: the kernel can drop them.
"""

import os
import re
import threading
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks import clock, rows

ROWS = 800_000


def ours(folder: Path, count: int = ROWS) -> dict[str, float]:
    import tensorkiln as tk

    peaks: dict[int, int] = defaultdict(int)
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            for process in psutil.Process().children(recursive=True):
                peaks[process.pid] = max(peaks[process.pid], anonymous_bytes(process.pid))

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    tk.fit(
        partial(_build, folder),
        rows.arrays(count),
        label="label",
        workers=clock.WORKERS,
        batch_size=4096,
        export=False,
        verbose=False,
    )
    done.set()
    sampler.join()
    return {"peak_mb": max(peaks[int(path.stem)] for path in folder.glob("*.worker")) / 1e6}


def ours_tenfold(folder: Path) -> dict[str, float]:
    return ours(folder, 10 * ROWS)


def _build(folder: Path) -> Any:
    if "TENSORKILN_RANK" in os.environ:
        (folder / f"{os.getpid()}.worker").touch()
    return rows.build()


def anonymous_bytes(pid: int | str) -> int:
    try:
        found = re.search(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    except OSError:  # it has just ended
        return 0
    return 1024 * int(found[1]) if found else 0
