"""`tk.write_tfrecords`: a table as a folder of Examples or SequenceExamples."""

import os
from typing import Any

from tensorkiln.data.formats.tfrecord.compression import CODECS
from tensorkiln.data.formats.tfrecord.tables import write_data
from tensorkiln.errors import ArgumentError
from tensorkiln.storage import Folder


def write_tfrecords(
    data: Any, path: str | os.PathLike[str], *, compression: str | None = None, overwrite: bool = False
) -> None:
    """Writes a table as TFRecord files: an Example for each row, or a SequenceExample if lists are nested.

    Args:
        data: A Spark DataFrame or RDD, which the executors write; or a pandas DataFrame, an Arrow table or a
            dict of arrays.
        path: A folder. It gets `part-r-*.tfrecord`, the schema, and `_SUCCESS` last.
        compression: "gzip", "zlib" or None.
        overwrite: Whether to replace all that the folder holds, once the new parts are complete.

    Returns:
        None, once the folder is complete.

    Raises:
        TensorkilnError: An argument is not valid, no feature can hold a column, or the folder is in use or
            cannot be written.

    Example:
        >>> tk.write_tfrecords({"x": [0.5, 1.5], "y": [0, 1]}, "records/train", compression="gzip")
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"`path` is a {type(path).__name__}. Pass the data first, then a folder's path.")
    if not isinstance(overwrite, bool):
        raise ArgumentError(f"`overwrite` is {overwrite!r}. Pass True or False.")
    # "" is TensorFlow's word for none.
    if not (compression is None or (isinstance(compression, str) and compression.lower() in ("", *CODECS))):
        raise ArgumentError(f"`compression` is {compression!r}. Pass 'gzip', 'zlib' or None.")
    write_data(data, Folder(path), CODECS[compression.lower()] if compression else None, overwrite)
