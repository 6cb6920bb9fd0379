"""`tk.read_tfrecords`: Examples or SequenceExamples as a table."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from tensorkiln.data.formats.tfrecord.dataset import Given, tfrecord_set
from tensorkiln.data.formats.tfrecord.kinds import column_type
from tensorkiln.data.formats.tfrecord.on_spark import read_frame
from tensorkiln.data.formats.tfrecord.spark_types import from_spark
from tensorkiln.data.sources.tables import require_unique
from tensorkiln.errors import ArgumentError
from tensorkiln.spark.session import session_from
from tensorkiln.storage import Paths, find_files, is_paths


def read_tfrecords(path: Paths, spark: Any = None, *, schema: Any = None) -> Any:
    """Reads a file, a folder, a glob or a list of them: as a `pyarrow.Table` or, with `spark`, a lazy DataFrame.

    The types are those stored by `write_tfrecords`, or else inferred from all the records. A `schema` that is a
    `pyarrow.Schema` or a `StructType` names all the columns to read; a dict gives the types of some.
    """
    if not is_paths(path):
        raise ArgumentError(f"`path` is {path!r:.80}. Pass a path, a glob or a list of them.")
    given, files = _given(schema), find_files(path)
    if spark is None:
        return tfrecord_set(files, given).table()
    return read_frame(session_from(spark), files, given)


def _given(schema: Any) -> Given:
    if schema is None:
        return None
    if isinstance(schema, Mapping):
        return {name: _type(name, kind) for name, kind in schema.items()}
    if isinstance(schema, pa.Schema):
        fields = [(field.name, field.type) for field in schema]
    elif hasattr(schema, "fieldNames"):
        fields = [(field.name, field.dataType) for field in schema]
    else:
        raise ArgumentError(
            f"`schema` is a {type(schema).__name__}. Pass a pyarrow.Schema, a Spark StructType, or a dict such "
            "as {'image': 'binary'}."
        )
    if not fields:
        raise ArgumentError("`schema` has no columns. Name some, or leave it out to read them all.")
    require_unique([name for name, _ in fields])
    return pa.schema([(name, _type(name, kind)) for name, kind in fields])


def _type(name: str, kind: Any) -> pa.DataType:
    if hasattr(kind, "simpleString") and not isinstance(kind, type):
        return from_spark(name, kind)
    try:
        found = kind if isinstance(kind, pa.DataType) else pa.type_for_alias(kind)
    except (ValueError, TypeError, AttributeError):
        raise ArgumentError(
            f"`schema` gives {kind!r} for {name!r}. Use an Arrow type such as pa.list_(pa.int64()), a Spark "
            "type, or a name such as 'binary', 'string', 'bool', 'int32' or 'float64'."
        ) from None
    return column_type(name, found)
