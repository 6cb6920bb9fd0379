"""A stage's saved folder. Spark writes and reads all of it, so a path means what it does for any other stage.

`metadata/` is Spark's JSON, with our own under "tensorkiln". `data/` is Parquet: a SavedModel's files, end to
end, in numbered pieces.
"""

import gc
import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyspark.errors import AnalysisException
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)

from tensorkiln.errors import StorageError
from tensorkiln.spark.session import driver_python, is_connect
from tensorkiln.storage import CHUNK_BYTES, TemporaryFolder, pieces

FORMAT_VERSION = 1
_PIECE_BYTES = 1 << 20
# A job moves this many, which keeps it below Spark's limits on a message and on a result.
_PIECES_PER_JOB = 32
_SCHEMA = "piece int, content binary"


class Persistent(MLReadable, MLWritable):
    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader:
        return _StageReader(cls)

    def _stored(self) -> tuple[dict[str, Any], dict[str, Any], Mapping[str, Path]]:
        """The parameters that are set and any other state, both as JSON, and the files."""
        raise NotImplementedError

    @classmethod
    def _restored(cls, state: Mapping[str, Any], files: TemporaryFolder, path: str) -> Any:
        """The stage, with no parameter set but those in `state`."""
        raise NotImplementedError


class _Writer(MLWriter):
    def __init__(self, stage: Persistent) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str | os.PathLike[str]) -> None:
        if self.shouldOverwrite and is_connect(self.sparkSession):
            from pyspark.ml.connect.readwrite import RemoteMLWriter

            # MLWriter's own way needs a JVM in this process.
            RemoteMLWriter.handleOverwrite(os.fspath(path), True)
            self.saveImpl(os.fspath(path))
        else:
            super().save(os.fspath(path))

    def saveImpl(self, path: str) -> None:
        spark = self.sparkSession
        params, state, files = self._stage._stored()
        with tempfile.TemporaryFile() as content, driver_python(spark):
            content.writelines(piece for file in files.values() for piece in pieces(file))
            size = content.tell()
            own = {"version": FORMAT_VERSION, "state": state, "sha256": _digest(content)}
            own["files"] = [[name, file.stat().st_size] for name, file in files.items()]
            # First, because it refuses a folder that holds a stage. The digest exposes a save that was cut short.
            DefaultParamsWriter.saveMetadata(self._stage, path, _context(spark), {"tensorkiln": own}, params)
            for numbers in _jobs(size):
                rows = [(number, content.read(_PIECE_BYTES)) for number in numbers]
                writer = spark.createDataFrame(rows, _SCHEMA).coalesce(1).write
                # Or all the pieces make one page, which a reader must hold several times.
                writer = writer.option("parquet.page.size.row.check.min", 1)
                writer.parquet(os.path.join(path, "data"), "append" if numbers.start else "error")
                gc.collect()  # a DataFrame is in a cycle, and the JVM keeps its rows for as long as it lives


class _StageReader(MLReader):
    def __init__(self, kind: type[Persistent]) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str | os.PathLike[str]) -> Any:
        path, spark = os.fspath(path), self.sparkSession
        with driver_python(spark):
            metadata = DefaultParamsReader.loadMetadata(path, _context(spark))
        if metadata["class"] != f"{self._kind.__module__}.{self._kind.__name__}":
            raise StorageError(
                f"{path} holds a {metadata['class']}, not a {self._kind.__name__}. Load it with that class."
            )
        own = metadata["tensorkiln"]
        if own["version"] > FORMAT_VERSION:
            raise StorageError(
                f"The stage {path} has format version {own['version']}, and this tensorkiln reads up to version "
                f"{FORMAT_VERSION}. Upgrade tensorkiln."
            )
        stage = self._kind._restored(own["state"], _files(spark, path, own), path)
        DefaultParamsReader.getAndSetParams(stage._resetUid(metadata["uid"]), metadata)
        return stage


def _files(spark: Any, path: str, own: Mapping[str, Any]) -> TemporaryFolder:
    damaged = StorageError(f"The model in {path} is incomplete or damaged. Copy or save it again.")
    files = TemporaryFolder()
    with tempfile.TemporaryFile() as content:
        for numbers in _jobs(sum(size for _, size in own["files"])):
            try:
                frame = spark.read.schema(_SCHEMA).parquet(os.path.join(path, "data"))
                rows = frame.where(frame.piece.between(numbers[0], numbers[-1])).collect()
            except AnalysisException as error:
                raise damaged from error
            content.writelines(row.content for row in sorted(rows))
        if _digest(content) != own["sha256"]:
            raise damaged
        for name, size in own["files"]:
            files.write(name, (content.read(min(left, CHUNK_BYTES)) for left in range(size, 0, -CHUNK_BYTES)))
    return files


def _digest(content: Any) -> str:
    """Hashes a whole file, and leaves it at its start."""
    content.seek(0)
    digest = hashlib.file_digest(content, "sha256").hexdigest()
    content.seek(0)
    return digest


def _jobs(size: int) -> list[range]:
    numbers = range(-(-size // _PIECE_BYTES))
    return [numbers[first : first + _PIECES_PER_JOB] for first in numbers[::_PIECES_PER_JOB]]


def _context(spark: Any) -> Any:
    """PySpark 3.5 takes only a SparkContext, and Spark Connect has none."""
    return spark if is_connect(spark) else spark.sparkContext
