"""Derives columns from folder names such as `day=2024-01-31`."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from tensorkiln.storage import InputFile

_NULL = "__HIVE_DEFAULT_PARTITION__"
# Arrow alone would also take 0x10 and "nan" for numbers, and round a long identifier.
_PATTERNS = {pa.int64(): r"-?\d+", pa.float64(): r"-?(\d{1,15}|\d*\.\d+([eE][-+]?\d+)?)", pa.date32(): ".*"}


class Partitions:
    def __init__(self, files: Sequence[InputFile]) -> None:
        found = [_written(file) for file in files]
        names = dict.fromkeys(name for values in found for name in values)
        self._types = {name: _type_of([values.get(name) for values in found]) for name in names}

    def added_to(self, schema: pa.Schema) -> pa.Schema:
        return pa.schema([*schema, *(pair for pair in self._types.items() if pair[0] not in schema.names)])

    def of(self, file: InputFile) -> dict[str, pa.Scalar]:
        """Returns the file's value of each column as text, to be cast: a model may want 02134 as it is written."""
        values = _written(file)
        return {name: pa.scalar(values.get(name), pa.string()) for name in self._types}


def _written(file: InputFile) -> dict[str, str | None]:
    folders = file.name.encode(errors="backslashreplace").decode().split("/")[:-1]
    pairs = (part.split("=", 1) for part in folders if "=" in part)
    return {unquote(name): None if value in (_NULL, "") else unquote(value) for name, value in pairs}


def _type_of(values: list[str | None]) -> pa.DataType:
    """Infers a partition column's type as Spark does."""
    for kind, pattern in _PATTERNS.items():
        try:
            pa.array(values, pa.string()).cast(kind)
        except pa.ArrowInvalid:
            continue
        if all(re.fullmatch(pattern, value) for value in values if value):
            return kind
    return pa.large_string()
