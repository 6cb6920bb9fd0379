"""TensorFlowOnSpark's `dfutil`, on tensorkiln's TFRecord code, with no jar."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorkiln.api.read_tfrecords import read_tfrecords
from tensorkiln.api.write_tfrecords import write_tfrecords
from tensorkiln.data.formats.tfrecord.messages import is_example
from tensorkiln.data.formats.tfrecord.precision import rounded_double
from tensorkiln.errors import DataError
from tensorkiln.spark.extra import no_pyspark
from tensorkiln.spark.plans import quoted

try:
    from pyspark.sql import Row, types
except ModuleNotFoundError as error:
    raise no_pyspark(__name__) from error

__all__ = ["fromTFExample", "infer_schema", "isLoadedDF", "loadTFRecords", "saveAsTFRecords", "toTFExample"]
loadedDF: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
_LISTS = {
    **dict.fromkeys(("boolean", "tinyint", "smallint", "int", "bigint"), "int64_list"),
    **dict.fromkeys(("float", "double"), "float_list"),
    **dict.fromkeys(("string", "binary"), "bytes_list"),
}


def saveAsTFRecords(df: Any, output_dir: str) -> None:
    write_tfrecords(df, output_dir)


def loadTFRecords(sc: Any, input_dir: str, binary_features: Sequence[str] = ()) -> Any:
    """Reads TFRecords as a DataFrame, with the columns in the order of their names, as of old."""
    frame = read_tfrecords(input_dir, sc, schema=dict.fromkeys(binary_features, "binary") or None)
    frame = frame.select([quoted(name) for name in sorted(frame.columns)])
    loadedDF[frame] = input_dir
    return frame


def isLoadedDF(df: Any) -> bool:
    return df in loadedDF


def toTFExample(dtypes: Sequence[tuple[str, str]]) -> Callable[[Iterable[Any]], list[tuple[bytearray, None]]]:
    """Makes a function for `mapPartitions` that serialises rows of `df.dtypes`. `saveAsTFRecords` is much faster."""
    fields = {name: _LISTS.get(kind.removeprefix("array<").removesuffix(">")) for name, kind in dtypes}
    for name, kind in dtypes:
        if fields[name] is None:
            raise DataError(
                f"Column {name!r} has type {kind}, which an Example cannot hold. Cast or drop it."
            )

    def serialised(row: Any) -> bytearray:
        import tensorflow as tf

        example = tf.train.Example()
        for name, field in fields.items():
            feature, value = example.features.feature[name], row[name]
            values = [] if value is None else value if isinstance(value, list) else [value]
            if field == "float_list" and (whole := rounded_double(np.array(values, np.float64))):
                raise DataError(
                    f"Column {name!r} holds {whole}, which a 32-bit float would change. Cast it to long or "
                    "float, or use saveAsTFRecords."
                )
            plain = tf.compat.as_bytes if field == "bytes_list" else int if field == "int64_list" else float
            getattr(feature, field or "").value.extend(map(plain, values))
        return bytearray(example.SerializeToString())

    return lambda rows: [(serialised(row), None) for row in rows]


def fromTFExample(iter: Iterable[Any], binary_features: Sequence[str] = ()) -> list[Any]:
    """Makes Rows from pairs whose first item is a serialised Example. A list of one becomes its value."""
    import tensorflow as tf

    def row_of(record: Any) -> Any:
        found = _values(tf.train.Example.FromString(bytes(record[0])), binary_features)
        if not any(found.values()) and not is_example(bytes(record[0])):
            raise DataError(
                f"The record {bytes(record[0])[:40]!r} is no Example. Read only the files of those."
            )
        return Row(
            **{name: values if len(values) > 1 else [*values, None][0] for name, values in found.items()}
        )

    return [row_of(record) for record in iter]


def infer_schema(example: Any, binary_features: Sequence[str] = ()) -> Any:
    kinds = {int: types.LongType(), float: types.DoubleType(), str: types.StringType()}
    schema = types.StructType()
    for name, values in _values(example, binary_features).items():
        kind = types.BinaryType() if name in binary_features else kinds[type(values[0]) if values else str]
        schema.add(name, types.ArrayType(kind) if len(values) > 1 else kind)
    return schema


def _values(example: Any, binary_features: Sequence[str]) -> dict[str, list[Any]]:
    found = {}
    for name, feature in sorted(example.features.feature.items()):
        field = feature.WhichOneof("kind")
        values = list(getattr(feature, field).value) if field else []
        try:
            read = bytearray if name in binary_features else bytes.decode
            found[name] = list(map(read, values)) if field == "bytes_list" else values
        except UnicodeDecodeError:
            raise DataError(f"The feature {name!r} is not UTF-8. Name it in `binary_features`.") from None
    return found
