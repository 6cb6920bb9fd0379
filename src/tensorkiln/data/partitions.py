"""The columns that folder names such as `day=2024-01-31` stand for."""

from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from tensorkiln.storage import InputFile

_NULL = "__HIVE_DEFAULT_PARTITION__"


class Partitions:
    def __init__(self, files: Sequence[InputFile]) -> None:
        found = [_written(file) for file in files]
        names = dict.fromkeys(name for values in found for name in values)
        self._types = {name: _type_of([values.get(name) for values in found]) for name in names}

    def added_to(self, schema: pa.Schema) -> pa.Schema:
        return pa.schema([*schema, *(pair for pair in self._types.items() if pair[0] not in schema.names)])

    def of(self, file: InputFile) -> dict[str, pa.Scalar]:
        values = _written(file)
        return {
            name: pa.scalar(values.get(name), pa.string()).cast(kind) for name, kind in self._types.items()
        }


def _written(file: InputFile) -> dict[str, str | None]:
    pairs = (part.split("=", 1) for part in file.name.split("/")[:-1] if "=" in part)
    return {unquote(name): None if value == _NULL else unquote(value) for name, value in pairs}


def _type_of(values: list[str | None]) -> pa.DataType:
    """As Spark infers it."""
    for kind in (pa.int64(), pa.float64(), pa.date32()):
        try:
            pa.array(values, pa.string()).cast(kind)
        except pa.ArrowInvalid:
            continue
        return kind
    return pa.large_string()
