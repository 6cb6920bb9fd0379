"""Copies rows from one file to another as they were written. A model gets 7 for `007`, but the copy keeps it."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.data.formats.delimited import DelimitedSet, kinds
from tensorkiln.data.formats.delimited.reader import DelimitedPiece
from tensorkiln.data.formats.json_lines import JsonSet
from tensorkiln.data.formats.pieces import FileSet
from tensorkiln.data.formats.writing.cells import TEXT, as_json
from tensorkiln.data.formats.writing.formats import LITERAL, MEMBERS, NUMBERS, UNTYPED, Form

_JSON_NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$"


@dataclass(frozen=True)
class Copy:
    schema: pa.Schema
    batches: Iterator[pa.RecordBatch]
    """Cut at the same rows as those that the data set itself gives."""


def copy_of(files: FileSet, form: Form) -> Copy | None:
    """Returns the rows as written, for output in this form. None where the typed columns are all there is to keep."""
    if isinstance(files, DelimitedSet):
        return _of_delimited(files.with_index(), form)
    if isinstance(files, JsonSet) and form != "typed":
        return _json_as_text(files) if form == "text" else _json_as_it_is(files)
    return None


def _of_delimited(files: DelimitedSet, form: Form) -> Copy:
    schema = pa.schema([_kept_field(files, field, form) for field in files.schema])

    def batch(piece: DelimitedPiece, fields: list[pa.Array]) -> pa.RecordBatch:
        return pa.record_batch([_kept_column(piece, fields, field) for field in schema], schema=schema)

    parts = (piece.map(functools.partial(batch, piece), trims=False) for piece in files.pieces(1))
    return Copy(schema, (each for part in parts for each in part))


def _kept_field(files: DelimitedSet, field: pa.Field, form: Form) -> pa.Field:
    if field.name not in files.scans[0].columns:
        return field
    columns = [scan.columns[field.name] for scan in files.scans]
    is_float = pa.types.is_floating(field.type)
    is_lossy = any(column.is_padded or (is_float and column.is_long) for column in columns)
    if form == "text":
        return _as_written(field, is_mixed=True)
    # A timestamp would forget the zone, or that there was none.
    if is_lossy or pa.types.is_timestamp(field.type):
        return field.with_type(TEXT)
    return pa.field(field.name, TEXT, metadata=LITERAL) if is_float and form == "json" else field


def _as_written(field: pa.Field, is_mixed: bool) -> pa.Field:
    are_numbers = pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
    return pa.field(field.name, TEXT, metadata=NUMBERS if are_numbers else UNTYPED if is_mixed else None)


def _kept_column(piece: DelimitedPiece, fields: list[pa.Array], field: pa.Field) -> pa.Array:
    if field.name not in piece.columns:
        return piece.column(field.name, fields)
    column = piece.columns[field.name]
    if field.type == TEXT and field.metadata != LITERAL:
        return kinds.convert(fields[column.place], column.kind, TEXT)
    text = pc.utf8_trim_whitespace(fields[column.place])
    values = kinds.convert(text, column.kind, piece.schema.field(field.name).type)
    if field.metadata != LITERAL:
        return values
    if column.kind == kinds.COMMA:  # Here 1.234 is a thousand and more.
        return as_json(values)
    return pc.if_else(pc.match_substring_regex(text, _JSON_NUMBER), text.cast(TEXT), as_json(values))


def _json_as_text(files: JsonSet) -> Copy:
    keys = frozenset(files.keys)
    schema = pa.schema(
        [_as_written(f, f.name in files.coerced) if f.name in keys else f for f in files.schema]
    )
    odd = keys - {field.name for field in files.schema if field.type == TEXT} | files.coerced
    pieces = dataclasses.replace(files, schema=schema, coerced=odd).pieces(1)
    return Copy(schema, (batch for piece in pieces for batch in piece.read(schema.names)))


def _json_as_it_is(files: JsonSet) -> Copy:
    from_folders = list(files.schema)[len(files.keys) :]
    schema = pa.schema([pa.field("{...}", TEXT, metadata=MEMBERS), *from_folders])

    def batches() -> Iterator[pa.RecordBatch]:
        for piece in files.pieces(1):
            for lines in piece.lines():
                members = [line[1:-1].strip() or None for line in lines.values()]
                constants = [piece.column(field.name, members) for field in from_folders]
                yield pa.record_batch([pa.array(members, TEXT), *constants], schema=schema)

    return Copy(schema, batches())
