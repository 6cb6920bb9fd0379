"""`tk.predict`: the data, with the model's outputs as new columns."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tensorkiln.api.result import Location, Result
from tensorkiln.data.columns.convert import ColumnSpec, to_numpy
from tensorkiln.data.columns.nesting import is_list, listed, single
from tensorkiln.data.columns.profile import ColumnProfile
from tensorkiln.data.formats.image_files import IMAGE
from tensorkiln.data.sources.files import FileSource, image_set_of
from tensorkiln.data.sources.frames import FrameSource, frame_source
from tensorkiln.data.sources.rdds import rdd_frame
from tensorkiln.data.sources.reading import Reading, reading_of, rows_of
from tensorkiln.data.sources.remarks import with_remarks
from tensorkiln.data.sources.source import FunctionSource, is_data, source_of
from tensorkiln.data.sources.tables import TableSource, is_pandas, table_source
from tensorkiln.errors import ArgumentError
from tensorkiln.noise import import_tensorflow_quietly
from tensorkiln.scoring.images import score_images
from tensorkiln.scoring.plan import Features, Outputs, plan_scoring
from tensorkiln.scoring.scorer import Scorer
from tensorkiln.spark.files import ship
from tensorkiln.spark.session import driver_python, is_frame, is_rdd, session_of, spark_type


def predict(
    model: Result | Location,
    data: Any,
    *,
    signature: str | None = None,
    features: Features = None,
    outputs: Outputs = None,
    batch_size: int | None = None,
) -> Any:
    """Scores `data` with any SavedModel, as it is at this call.

    Spark data gives a lazy DataFrame; pandas, an Arrow table or a dict of arrays gives the same kind back; files
    give an Arrow table. One output becomes the column `prediction`, and several take their names. Inputs match
    columns by name, unless `features` says otherwise.
    """
    rows = rows_of(data)
    rows = rdd_frame(rows) if is_rdd(rows) else rows
    if callable(rows) or not (is_data(rows) or isinstance(rows, FileSource)):
        raise ArgumentError(
            f"`data` is a {type(data).__name__}. Pass a Spark DataFrame or RDD, a pandas DataFrame, an Arrow "
            "table, a dict of arrays or a path."
        )
    source = source_of(rows) if not is_frame(rows) else frame_source(rows)
    assert not isinstance(source, FunctionSource)
    scorer, files = plan_scoring(
        model, source, batch_size=batch_size, signature=signature, features=features, outputs=outputs
    )
    reading = reading_of(data, source)
    reading.require_like(scorer.pictures)
    if isinstance(source, FrameSource):
        return score_frame(scorer, files, rows, reading.skips_corrupt)
    with with_remarks([source]):
        if isinstance(source, FileSource):
            source = source.with_text(scorer.text_columns)
            if image_set_of(source):
                return _on_image_files(scorer, source, reading)
            rows = pa.Table.from_batches(source.read(source.files.schema.names), source.files.schema)
            source = table_source(rows)
        return _on_table(scorer, source, rows, reading)


def _on_table(scorer: Scorer, source: TableSource, data: Any, reading: Reading) -> Any:
    if reading.skips_corrupt:
        raise ArgumentError(
            'corrupt="skip" in tk.predict is for image files and Spark. Drop those rows first.'
        )
    for spec in scorer.specs:
        if spec.fill is None and not spec.allow_nan:
            source.require_complete(spec.column)
    names = reading.with_path(scorer.columns, source.columns)
    rows = pa.record_batch([single(source.table[name]) for name in names], names)
    return _joined(data, dict(zip(scorer.schema.names, score_images(scorer, rows, None)[1], strict=True)))


def _on_image_files(scorer: Scorer, source: FileSource, reading: Reading) -> pa.Table:
    """Without the images themselves, which may not fit in memory."""
    skipped: list[str] = []
    schema = pa.schema([*(field for field in source.files.schema if field.name != IMAGE), *scorer.schema])
    batches = []
    for batch in source.read(source.columns):
        kept, added = score_images(scorer, batch, skipped if reading.skips_corrupt else None)
        batches.append(pa.record_batch([*kept.drop_columns(IMAGE).columns, *added], schema=schema))
    if skipped:
        warnings.warn(f"Skipped {len(skipped):,} corrupt images: {listed(skipped, 3)}.", stacklevel=3)
    return pa.Table.from_batches(batches, schema)


def score_frame(scorer: Scorer, files: Mapping[str, bytes], frame: Any, skips_corrupt: bool = False) -> Any:
    from pyspark.sql.types import StructField, StructType

    scorer = dataclasses.replace(scorer, unpack=ship(session_of(frame), files))
    added = [StructField(field.name, spark_type(field.type)) for field in scorer.schema]
    names, schema = frame.columns, StructType([*frame.schema.fields, *added])
    # mapInArrow would read a dot in a name as a path.
    numbered = frame.toDF(*(f"c{number}" for number in range(len(names))))
    with driver_python(session_of(frame)):
        return numbered.mapInArrow(
            lambda batches: _score_task(scorer, skips_corrupt, (b.rename_columns(names) for b in batches)),
            schema,
        )


def _score_task(
    scorer: Scorer, skips_corrupt: bool, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    from pyspark import TaskContext

    context = TaskContext.get()
    gpus = context.resources().get("gpu")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.addresses) if gpus else "-1"
    import_tensorflow_quietly()
    import tensorflow as tf

    # The executor's other cores run other tasks. Not set in the environment, which a later fit would inherit.
    with contextlib.suppress(RuntimeError):  # this process has already run TensorFlow
        threads = os.environ.get("TF_NUM_INTRAOP_THREADS", max(1, context.cpus()))
        tf.config.threading.set_intra_op_parallelism_threads(int(threads))
        tf.config.threading.set_inter_op_parallelism_threads(1)
    fields = list(scorer.schema)
    for batch in batches:
        kept, added = score_images(scorer, batch, [] if skips_corrupt else None)
        yield pa.record_batch([*kept.columns, *added], schema=pa.schema([*batch.schema, *fields]))


def _joined(data: Any, added: dict[str, pa.Array]) -> Any:
    if is_pandas(data):
        joined = data.copy(deep=False)
        for name, column in added.items():
            values = _as_array(column)
            joined[name] = values if values.ndim == 1 else _cells(values)
        return joined
    if isinstance(data, pa.Table | pa.RecordBatch):
        return functools.reduce(lambda table, pair: table.append_column(*pair), added.items(), data)
    return {**data, **{name: _as_array(column) for name, column in added.items()}}


def _as_array(column: pa.Array) -> np.ndarray:
    """Rows of one shape make one array. Others are an array of arrays."""
    profile = ColumnProfile.of(column)
    if not is_list(column.type) or None in profile.shape:
        return column.to_numpy(zero_copy_only=False, writable=True)
    return to_numpy(column, ColumnSpec("", profile.dtype, profile.shape, allow_nan=True)).copy()


def _cells(values: np.ndarray) -> np.ndarray:
    return np.fromiter(values, object, len(values))
