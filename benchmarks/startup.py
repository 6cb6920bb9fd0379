"""Seconds from call to return of a trivial `tk.fit`: 256 rows of a DataFrame, two workers, with the export.

Spark (`local[2]`) is warmed by a `tk.run` that does nothing with those rows. The baseline is the whole life
of `python -c "import tensorflow, keras"`, which no process that trains can avoid.
"""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks import clock, rows


def ours(folder: Path) -> dict[str, float]:
    import tensorkiln as tk

    spark = rows.start_spark()
    features = ", ".join(f"float(rand({seed}))" for seed in range(rows.WIDTH))
    frame = spark.range(256).selectExpr(f"array({features}) AS features", "float(id / 256) AS label")

    tk.run(lambda ctx: None, workers=clock.WORKERS, data=frame)

    start = time.monotonic()
    tk.fit(rows.build, frame, label="label", workers=clock.WORKERS, verbose=False)
    figures = {"seconds": time.monotonic() - start}
    spark.stop()
    return figures


def imports(folder: Path) -> dict[str, float]:
    start = time.monotonic()
    subprocess.run([sys.executable, "-c", "import tensorflow, keras"], check=True)
    return {"seconds": time.monotonic() - start}
