"""`tk.predict`: the data, with the model's outputs as new columns."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tensorkiln.api.result import Location, Result, saved_model_of
from tensorkiln.data.convert import ColumnSpec, to_numpy
from tensorkiln.data.frames import FrameSource, frame_source
from tensorkiln.data.nesting import is_list, listed, single
from tensorkiln.data.profile import ColumnProfile, require_column
from tensorkiln.data.rdds import rdd_frame
from tensorkiln.data.sources import RowSource
from tensorkiln.data.tables import is_pandas, is_table, table_source
from tensorkiln.errors import ArgumentError, DataError
from tensorkiln.model.manifest import MANIFEST
from tensorkiln.model.scoring import Scorer
from tensorkiln.noise import import_tensorflow_quietly
from tensorkiln.spark.files import ship
from tensorkiln.spark.session import driver_python, is_frame, is_rdd, session_of, spark_type
from tensorkiln.train.settings import require_count


def predict(model: Result | Location, data: Any, *, batch_size: int | None = None) -> Any:
    """Scores `data` with any SavedModel, as it is at this call.

    Spark data gives a lazy DataFrame; pandas, an Arrow table or a dict of arrays gives the same kind back. One
    output becomes the column `prediction`, and several take their names.
    """
    require_count("batch_size", batch_size, optional=True)
    data = rdd_frame(data) if is_rdd(data) else data
    if not is_frame(data) and not is_table(data):
        raise ArgumentError(
            f"`data` is a {type(data).__name__}. Pass a Spark DataFrame or RDD, a pandas DataFrame, an Arrow "
            "table or a dict of arrays."
        )
    files, where = saved_model_of(model)
    source: RowSource = frame_source(data) if is_frame(data) else table_source(data)
    scorer = _fitted(Scorer.of(files, where, batch_size), source, is_ours=MANIFEST in files)
    if isinstance(source, FrameSource):
        return _on_spark(dataclasses.replace(scorer, unpack=ship(session_of(data), files)), data)
    for spec in scorer.inputs.values():
        if spec.fill is None and not spec.allow_nan:
            source.require_complete(spec.column)
    rows = pa.record_batch([single(source.table[name]) for name in scorer.columns], scorer.columns)
    return _joined(data, dict(zip(scorer.schema.names, scorer.score(rows), strict=True)))


def _fitted(scorer: Scorer, source: RowSource, is_ours: bool) -> Scorer:
    if not is_ours and len(scorer.inputs) == len(source.columns) == 1:
        inputs = {
            name: dataclasses.replace(spec, column=source.columns[0]) for name, spec in scorer.inputs.items()
        }
        scorer = dataclasses.replace(scorer, inputs=inputs)
    for name in scorer.columns:
        require_column(name, source.columns, source.unusable)
    # Spark does not tell names apart by case.
    taken = {name.lower() for name in (*source.columns, *source.unusable)}
    if clashes := [name for name in scorer.schema.names if name.lower() in taken]:
        raise DataError(
            f"The model's output {listed(clashes)} is already a column. Rename or drop that column."
        )
    return scorer


def _on_spark(scorer: Scorer, frame: Any) -> Any:
    from pyspark.sql.types import StructField, StructType

    added = [StructField(field.name, spark_type(field.type)) for field in scorer.schema]
    with driver_python(session_of(frame)):
        return frame.mapInArrow(
            lambda batches: _score_task(scorer, batches), StructType([*frame.schema.fields, *added])
        )


def _score_task(scorer: Scorer, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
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
        yield pa.record_batch(
            [*batch.columns, *scorer.score(batch)], schema=pa.schema([*batch.schema, *fields])
        )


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
