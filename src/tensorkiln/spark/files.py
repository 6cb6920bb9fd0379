"""Gets a model's files to executors that share no disk with the driver."""

import io
import os
import uuid
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensorkiln.spark.session import is_connect
from tensorkiln.storage import scratch_folder


def ship(spark: Any, files: Mapping[str, bytes]) -> Callable[[Path], None]:
    """Returns a function that, called in a task, writes the files into a folder."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    if not is_connect(spark):
        broadcast = spark.sparkContext.broadcast(packed.getvalue())
        return lambda folder: zipfile.ZipFile(io.BytesIO(broadcast.value)).extractall(folder)
    name = f"tensorkiln-{uuid.uuid4().hex}.model"
    path = scratch_folder() / name
    path.write_bytes(packed.getbuffer())
    try:
        spark.addArtifact(str(path), file=True)
    finally:
        path.unlink()
    return lambda folder: _unpack_artifact(name, folder)


def _unpack_artifact(name: str, folder: Path) -> None:
    from pyspark import SparkFiles

    with zipfile.ZipFile(name if os.path.exists(name) else SparkFiles.get(name)) as archive:
        archive.extractall(folder)
