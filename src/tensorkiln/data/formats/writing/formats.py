"""Encodes batches as CSV, TSV, JSON Lines, TFRecords or Parquet, by a file's extension."""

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

from tensorkiln.data.columns.nesting import STRING, leaf_type, listed, value_dtype
from tensorkiln.data.formats.delimited.kinds import NUMBER
from tensorkiln.data.formats.pieces import grouped
from tensorkiln.data.formats.tfrecord.compression import CODECS
from tensorkiln.data.formats.tfrecord.encode import encode
from tensorkiln.data.formats.tfrecord.kinds import column_type
from tensorkiln.data.formats.writing.cells import TEXT, as_json, as_text, joined, key
from tensorkiln.errors import ArgumentError, DataError

Form: TypeAlias = Literal["text", "json", "typed"]
"""What a format holds: only text, JSON's values, or typed columns."""
Batches: TypeAlias = Iterable[pa.RecordBatch]

LITERAL = {b"json": b"value"}
"""The metadata of a text column whose values are JSON already."""
MEMBERS = {b"json": b"members"}
"""The same, for what stands between an object's braces. The column's own name is not written."""
NUMBERS = {b"csv": b"numbers"}
"""The metadata of a text column that holds numbers as they were written."""
UNTYPED = {b"csv": b"untyped"}
"""The same, for a column in which some fields may be numbers."""

_FORMULA = r"[\x00-\x20\pZ\x{feff}]*[-+=@\x{ff0d}\x{ff0b}\x{ff1d}\x{ff20}]"  # also in full width
_ROW_GROUP_BYTES = 32 << 20


@dataclass(frozen=True)
class Format:
    form: Form
    encode: Callable[[pa.Schema, Batches], Iterator[memoryview]]
    is_compressed: bool = False

    def blocks(self, schema: pa.Schema, batches: Batches) -> Iterator[memoryview]:
        blocks = self.encode(schema, (batch for batch in batches if batch.num_rows))
        return CODECS["gzip"].compress(blocks) if self.is_compressed else blocks


def _delimited(
    delimiter: str, is_verbatim: bool, schema: pa.Schema, batches: Batches
) -> Iterator[memoryview]:
    """Encodes CSV or TSV. Arrow's own writer quotes every string or none, and quotes do not stop a formula."""
    needs_quotes = f'[{delimiter}"\r\n]|^$'  # An empty string is quoted to tell it from a null.
    # A spreadsheet may cut at any of the usual separators.
    formula, hides_formula = rf"^([\t\r]|{_FORMULA})", rf"[,;\t]{_FORMULA}"

    def written(field: pa.Field, column: pa.Array) -> pa.Array:
        text, unsafe = as_text(column), needs_quotes
        if pa.types.is_primitive(column.type):
            return text
        if not is_verbatim and _is_text(field):
            unsafe = f"{needs_quotes}|{hides_formula}"
            if (is_formula := pc.match_substring_regex(text, formula)).true_count:
                if field.metadata == UNTYPED:
                    is_formula = pc.and_not(is_formula, pc.match_substring_regex(text, f"^ *({NUMBER}) *$"))
                text = pc.if_else(is_formula, joined("'", text), text)
        is_unsafe = pc.match_substring_regex(text, unsafe)
        if not is_unsafe.true_count:
            return text
        return pc.if_else(is_unsafe, joined('"', pc.replace_substring(text, '"', '""'), '"'), text)

    def lines(fields: Iterable[pa.Field], columns: list[pa.Array]) -> memoryview:
        return _lines(joined(*map(written, fields, columns), between=delimiter, nulls="replace"))

    # The header waits for the first rows, so that a model that takes none of them prints nothing.
    names = [pa.array([name], TEXT) for name in schema.names]
    header = [lines([pa.field("name", TEXT)] * len(names), names)]
    for batch in batches:
        yield from (*header, lines(schema, batch.columns))
        header = []
    yield from header


def _is_text(field: pa.Field) -> bool:
    """Returns whether a cell could start like a formula. Bytes count, since base64 may start with a plus."""
    kind = getattr(field.type, "storage_type", field.type)
    return field.metadata != NUMBERS and not pa.types.is_nested(kind) and value_dtype(kind) == STRING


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


def _parquet(schema: pa.Schema, batches: Batches) -> Iterator[memoryview]:
    # The writer counts its own offsets, so the buffer can be emptied after each row group.
    outlet = io.BytesIO()
    with pq.ParquetWriter(outlet, schema) as writer:
        for group in grouped(batches, lambda batch: batch.nbytes, _ROW_GROUP_BYTES):
            try:
                writer.write_table(pa.Table.from_batches(group, schema))
            except pa.ArrowException as error:
                raise DataError(f"The rows cannot be written as Parquet: {error}. Use .jsonl.") from None
            group.clear()
            yield memoryview(outlet.getvalue())
            outlet.seek(0)
            outlet.truncate()
    yield memoryview(outlet.getvalue())


def _tfrecord(schema: pa.Schema, batches: Batches) -> Iterator[memoryview]:
    stored = pa.schema([(field.name, column_type(field.name, field.type)) for field in schema])
    if doubles := [field.name for field in stored if leaf_type(field.type) == pa.float64()]:
        warnings.warn(
            f"TFRecords hold 32-bit floats, so the doubles in {listed(doubles)} are rounded to about 7 digits. "
            "Any other format keeps them.",
            stacklevel=2,
        )
    return (encode(batch, stored) for batch in batches)


def format_of(name: str, is_verbatim: bool = False) -> Format:
    """Chooses a format by extension. Unless `is_verbatim`, CSV and TSV put an apostrophe before a formula."""
    formats = {
        ".csv": Format("text", functools.partial(_delimited, ",", is_verbatim)),
        ".tsv": Format("text", functools.partial(_delimited, "\t", is_verbatim)),
        **dict.fromkeys([".jsonl", ".ndjson"], Format("json", _json_lines)),
        **dict.fromkeys([".tfrecord", ".tfrecords"], Format("typed", _tfrecord)),
    }
    formats |= {f"{end}.gz": dataclasses.replace(each, is_compressed=True) for end, each in formats.items()}
    formats[".parquet"] = Format("typed", _parquet)
    for extension, found in formats.items():
        if name.lower().endswith(extension):
            return found
    raise ArgumentError(
        f"The extension of {name!r} names no format that can be written. End it with .csv, .tsv, .jsonl or "
        ".tfrecord, each with an optional .gz, or with .parquet."
    )
