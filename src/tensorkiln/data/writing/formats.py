"""The formats that can be written, by extension."""

import dataclasses
import functools
import io
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tensorkiln.data.nesting import listed
from tensorkiln.data.tfrecord.compression import CODECS
from tensorkiln.data.tfrecord.encode import encode
from tensorkiln.data.tfrecord.kinds import column_type, leaf_of
from tensorkiln.data.writing.cells import TEXT, as_json, as_text, joined, key
from tensorkiln.errors import ArgumentError, DataError

Form: TypeAlias = Literal["text", "json", "typed"]
"""What a format holds: only text, JSON's values, or typed columns."""
Batches: TypeAlias = Iterable[pa.RecordBatch]

LITERAL = {b"json": b"value"}
"""The metadata of a text column whose values are JSON already."""
MEMBERS = {b"json": b"members"}
"""The same, for what stands between an object's braces. The column's own name is not written."""

_ROW_GROUP_BYTES = 32 << 20


@dataclass(frozen=True)
class Format:
    form: Form
    encode: Callable[[pa.Schema, Batches], Iterator[memoryview]]
    is_compressed: bool = False

    def blocks(self, schema: pa.Schema, batches: Batches) -> Iterator[memoryview]:
        blocks = self.encode(schema, (batch for batch in batches if batch.num_rows))
        return CODECS["gzip"].compress(blocks) if self.is_compressed else blocks


def _delimited(delimiter: str, schema: pa.Schema, batches: Batches) -> Iterator[memoryview]:
    """Arrow's own writer quotes every string or none."""

    def field(column: pa.Array) -> pa.Array:
        text = as_text(column)
        if pa.types.is_primitive(column.type):
            return text
        # An empty string is quoted to tell it from a null.
        is_unsafe = pc.match_substring_regex(text, f'[{delimiter}"\r\n]|^$')
        if not is_unsafe.true_count:
            return text
        return pc.if_else(is_unsafe, joined('"', pc.replace_substring(text, '"', '""'), '"'), text)

    def lines(columns: list[pa.Array]) -> memoryview:
        return _lines(joined(*map(field, columns), between=delimiter, nulls="replace"))

    # The header waits for the first rows, so that a model that takes none of them prints nothing.
    header = [lines([pa.array([name], TEXT) for name in schema.names])]
    for batch in batches:
        yield from (*header, lines(batch.columns))
        header = []
    yield from header


def _json_lines(schema: pa.Schema, batches: Batches) -> Iterator[memoryview]:
    def member(field: pa.Field, column: pa.Array) -> pa.Array:
        if field.metadata == MEMBERS:
            return column
        return joined(key(field.name), column if field.metadata == LITERAL else as_json(column))

    for batch in batches:
        members = joined(*map(member, schema, batch.columns), between=",", nulls="skip")
        yield _lines(joined("{", members, "}"))


def _lines(rows: pa.Array) -> memoryview:
    lines = pa.LargeListArray.from_arrays([0, len(rows)], joined(rows, "\n"))
    return memoryview(pc.binary_join(lines, pa.scalar("", TEXT))[0].as_buffer())


class _Outlet(io.RawIOBase):
    """A file that keeps what is written only until it is taken."""

    def __init__(self) -> None:
        self._waiting: list[memoryview] = []

    def writable(self) -> bool:
        return True

    def write(self, content: bytes) -> int:  # type: ignore[override]
        self._waiting.append(memoryview(bytes(content)))
        return len(content)

    def take(self) -> list[memoryview]:
        taken, self._waiting = self._waiting, []
        return taken


def _parquet(schema: pa.Schema, batches: Batches) -> Iterator[memoryview]:
    outlet = _Outlet()
    with pq.ParquetWriter(outlet, schema) as writer:
        for group in _row_groups(batches):
            try:
                writer.write_table(pa.Table.from_batches(group, schema))
            except pa.ArrowException as error:
                raise DataError(f"The rows cannot be written as Parquet: {error}. Use .jsonl.") from None
            group.clear()
            yield from outlet.take()
    yield from outlet.take()


def _row_groups(batches: Batches) -> Iterator[list[pa.RecordBatch]]:
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        size += batch.nbytes
        if size >= _ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _tfrecord(schema: pa.Schema, batches: Batches) -> Iterator[memoryview]:
    stored = pa.schema([(field.name, column_type(field.name, field.type)) for field in schema])
    if doubles := [field.name for field in stored if leaf_of(field.type) == pa.float64()]:
        warnings.warn(
            f"TFRecords hold 32-bit floats, so the doubles in {listed(doubles)} are rounded to about 7 digits. "
            "Any other format keeps them.",
            stacklevel=2,
        )
    return (encode(batch, stored) for batch in batches)


CSV = Format("text", functools.partial(_delimited, ","))
_FORMATS = {
    ".csv": CSV,
    ".tsv": Format("text", functools.partial(_delimited, "\t")),
    **dict.fromkeys([".jsonl", ".ndjson"], Format("json", _json_lines)),
    **dict.fromkeys([".tfrecord", ".tfrecords"], Format("typed", _tfrecord)),
}
_FORMATS |= {f"{end}.gz": dataclasses.replace(each, is_compressed=True) for end, each in _FORMATS.items()}
_FORMATS[".parquet"] = Format("typed", _parquet)


def format_of(name: str) -> Format:
    for extension, found in _FORMATS.items():
        if name.lower().endswith(extension):
            return found
    raise ArgumentError(
        f"The extension of {name!r} names no format that can be written. End it with .csv, .tsv, .jsonl or "
        ".tfrecord, each with an optional .gz, or with .parquet."
    )
