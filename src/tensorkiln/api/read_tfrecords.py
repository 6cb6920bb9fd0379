"""`tk.read_tfrecords`: Examples or SequenceExamples as a table."""

from typing import Any

from tensorkiln.data.formats.tfrecord.tables import read_data
from tensorkiln.errors import ArgumentError
from tensorkiln.storage import Paths, is_paths


def read_tfrecords(path: Paths, spark: Any = None, *, schema: Any = None) -> Any:
    """Reads TFRecord files of Examples or SequenceExamples as a table, with a column for each feature.

    Args:
        path: A file, a folder, a glob or a list of those. Files may be plain, GZIP or ZLIB.
        spark: A SparkSession or a master's URL. With it, the executors read the files.
        schema: A `pyarrow.Schema` or `StructType` of all the columns to read, or a dict with the types of
            some. By default the schema that `write_tfrecords` stored, or one inferred from all records.

    Returns:
        A `pyarrow.Table` or, with `spark`, a lazy DataFrame.

    Raises:
        TensorkilnError: An argument is not valid, no file is found, or a record is damaged or does not fit
            the schema.

    Example:
        >>> table = tk.read_tfrecords("records/train", schema={"image": "binary"})
    """
    if not is_paths(path):
        raise ArgumentError(f"`path` is {path!r:.80}. Pass a path, a glob or a list of them.")
    return read_data(path, spark, schema)
