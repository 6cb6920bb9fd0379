"""`tk.write_tfrecords`: a table as a folder of Examples or SequenceExamples."""

import os
import warnings
from typing import Any

import pyarrow as pa

from tensorkiln.data.columns.nesting import listed
from tensorkiln.data.formats.tfrecord.compression import CODECS, Compression
from tensorkiln.data.formats.tfrecord.kinds import FeatureKind, column_type, leaf_of, stored_kind, unfit
from tensorkiln.data.formats.tfrecord.on_spark import write_frame
from tensorkiln.data.formats.tfrecord.precision import Misfit, unfit_columns, with_kinds
from tensorkiln.data.formats.tfrecord.spark_types import from_spark
from tensorkiln.data.formats.tfrecord.writer import publish, write_parts
from tensorkiln.data.sources.rdds import rdd_frame
from tensorkiln.data.sources.tables import is_table, require_unique, table_source
from tensorkiln.errors import ArgumentError, DataError
from tensorkiln.spark.session import is_frame, is_rdd
from tensorkiln.storage import Draft, Folder, Part, drafting


def write_tfrecords(
    data: Any, path: str | os.PathLike[str], *, compression: str | None = None, overwrite: bool = False
) -> None:
    """Writes a record for each row into the folder `path`, with the schema beside them and `_SUCCESS` last.

    Spark data is written by the executors. `compression` is "gzip" or "zlib". With `overwrite`, all that the
    folder holds is replaced, once the new parts are complete.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"`path` is a {type(path).__name__}. Pass the data first, then a folder's path.")
    if not isinstance(overwrite, bool):
        raise ArgumentError(f"`overwrite` is {overwrite!r}. Pass True or False.")
    codec, folder = _codec(compression), Folder(path)
    data = rdd_frame(data) if is_rdd(data) else data
    if is_frame(data):
        fields = [(field.name, from_spark(field.name, field.dataType)) for field in data.schema]
    else:
        data = _table(data)
        fields = [(field.name, column_type(field.name, field.type)) for field in data.schema]
    if not fields:
        raise DataError("The data has no columns, so there is nothing to write.")
    require_unique([name for name, _ in fields])
    with drafting(folder, overwrite) as draft:
        parts, schema = _write(data, draft, pa.schema(fields), codec)
        _say_how_doubles_are_stored(schema)
        publish(draft, parts, schema, codec)


def _write(
    data: Any, draft: Draft, schema: pa.Schema, codec: Compression | None
) -> tuple[list[Part], pa.Schema]:
    """Writes a second time if the first showed that floats cannot hold a column."""
    found: set[Misfit] = set()
    for _ in range(2):
        schema = with_kinds(schema, found)
        if is_frame(data):
            parts, misfits = write_frame(data, draft, schema, codec)
        else:
            parts, misfits = write_parts(draft, data.to_batches(), schema, codec)
        if not (unfit_now := unfit_columns(schema, misfits)):
            return parts, schema
        found.update(misfits)
    raise DataError(f"Column {unfit_now[0]!r} had other values when it was read again. Cache the DataFrame.")


def _say_how_doubles_are_stored(schema: pa.Schema) -> None:
    doubles = [field for field in schema if leaf_of(field.type) == pa.float64()]
    outcomes = {
        FeatureKind.FLOAT: "are rounded to about 7 digits. Cast them to float32 to say that this is meant",
        FeatureKind.INT64: "are stored as int64_list, to stay exact. Cast them to int64 or float32 to choose",
        FeatureKind.BYTES: "are stored as text, to stay exact. Cast them to a timestamp, text or float32 to choose",
    }
    for kind, outcome in outcomes.items():
        if names := [field.name for field in doubles if stored_kind(field) is kind]:
            warnings.warn(
                f"TFRecords hold 32-bit floats, so the doubles in {listed(names)} {outcome}.", stacklevel=3
            )


def _codec(compression: Any) -> Compression | None:
    if compression is None or compression == "":  # TensorFlow's word for none.
        return None
    if not isinstance(compression, str) or compression.lower() not in CODECS:
        raise ArgumentError(f"`compression` is {compression!r}. Pass 'gzip', 'zlib' or None.")
    return CODECS[compression.lower()]


def _table(data: Any) -> pa.Table:
    if not is_table(data):
        raise ArgumentError(
            f"`data` is a {type(data).__name__}. Pass a Spark DataFrame or RDD, a pandas DataFrame, an Arrow "
            "table or a dict of arrays."
        )
    source = table_source(data)
    for name, kind in source.unusable.items():
        raise unfit(name, kind)
    return source.table
