"""Reads TFRecord files as one data set: finds its schema, and divides it into pieces."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypeVar

import pyarrow as pa

from tensorkiln.data.columns.nesting import is_list, nearest
from tensorkiln.data.formats.partitions import Partitions
from tensorkiln.data.formats.tfrecord.decode import decode
from tensorkiln.data.formats.tfrecord.kinds import column_type, with_leaf
from tensorkiln.data.formats.tfrecord.ranges import Range, divide
from tensorkiln.data.formats.tfrecord.sidecar import stored_schemas
from tensorkiln.data.formats.tfrecord.survey import Survey, merged, survey
from tensorkiln.errors import DataError
from tensorkiln.storage import InputFile

T = TypeVar("T")
Given: TypeAlias = pa.Schema | Mapping[str, pa.DataType] | None

_MOST_THREADS = 4  # finding the records holds the GIL, so more would only wait
_BYTES_PER_THREAD = 1 << 20


@dataclass(frozen=True)
class RecordPiece:
    records: Range
    schema: pa.Schema
    constants: Mapping[str, pa.Scalar]
    """What the folders' names give for columns that a record lacks."""

    @property
    def size(self) -> int:
        return self.records.size

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([self.schema.field(name) for name in columns])
        for batch in self.records.map(partial(decode, schema)):
            for name in self.constants.keys() & columns:
                filled = batch[name].fill_null(self.constants[name])
                batch = batch.set_column(schema.get_field_index(name), name, filled)
            yield batch


@dataclass(frozen=True)
class RecordSet:
    files: Sequence[InputFile]
    schema: pa.Schema
    constants: Mapping[InputFile, Mapping[str, pa.Scalar]]

    def pieces(self, count: int) -> list[RecordPiece]:
        return list(map(self._piece, divide(self.files, count)))

    def table(self) -> pa.Table:
        parts = _in_threads(lambda part: list(self._piece(part).read(self.schema.names)), self.files)
        return pa.Table.from_batches([batch for part in parts for batch in part], self.schema)

    def _piece(self, part: Range) -> RecordPiece:
        return RecordPiece(part, self.schema, self.constants.get(part.file, {}))


def _in_threads(work: Callable[[Range], T], files: Sequence[InputFile]) -> list[T]:
    threads = min(_MOST_THREADS, pa.cpu_count(), 1 + sum(file.size for file in files) // _BYTES_PER_THREAD)
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, divide(files, threads)))


def _surveys(files: Sequence[InputFile]) -> list[Survey]:
    return _in_threads(survey, files)


def tfrecord_set(
    files: Sequence[InputFile],
    schema: Given = None,
    surveys: Callable[[Sequence[InputFile]], list[Survey]] = _surveys,
) -> RecordSet:
    """Finds the files' schema. A given Schema names all the columns, and a mapping corrects some of the types.

    Inference reads every file that has no stored schema, through `surveys`.
    """
    stored, partitions = stored_schemas(files), Partitions(files)

    def with_schema(whole: pa.Schema, in_records: Collection[str]) -> RecordSet:
        constants = {
            file: _constants(file, partitions.of(file), whole, own, in_records)
            for file, own in zip(files, stored, strict=True)
        }
        return RecordSet(files, whole, constants)

    if isinstance(schema, pa.Schema):
        return with_schema(schema, ())
    given = schema or {}
    types = _agreed(files, stored, given)
    foreign = [file for file, each in zip(files, stored, strict=True) if each is None]
    for name, seen in sorted(merged(surveys(foreign) if foreign else []).items()):
        types.setdefault(name, seen.type(given.get(name)))
    if not types:
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        raise DataError(
            f"No record in {files[0].shown}{more} has a feature: the files are empty, or hold something other "
            "than Examples. Check the path, or give a whole `schema`."
        )
    in_records = set(types)
    for field in partitions.added_to(pa.schema([])):
        types.setdefault(field.name, column_type(field.name, field.type))
    for name, kind in given.items():
        if name not in types:
            raise DataError(f"`schema` names {name!r}, which no record has. {nearest(name, types)}")
        types[name] = kind if is_list(kind) else with_leaf(types[name], kind)
    return with_schema(pa.schema(types), in_records)


def _constants(
    file: InputFile,
    texts: Mapping[str, pa.Scalar],
    schema: pa.Schema,
    stored: pa.Schema | None,
    in_records: Collection[str],
) -> dict[str, pa.Scalar]:
    """Casts the values in a file's folder names. A stored column keeps its nulls, and a feature may differ in type."""
    found = {}
    for name, text in texts.items():
        if text.is_valid and name in schema.names and not (stored and name in stored.names):
            try:
                found[name] = text.cast(schema.field(name).type)
            except pa.ArrowException:
                if name not in in_records:
                    raise DataError(
                        f"The folder of {file.shown} gives {text.as_py()!r} for {name!r}, but the schema says "
                        f"{schema.field(name).type}. Pass a `schema` that fits."
                    ) from None
    return found


def _agreed(
    files: Sequence[InputFile], stored: Sequence[pa.Schema | None], given: Mapping[str, pa.DataType]
) -> dict[str, pa.DataType]:
    first: dict[str, tuple[pa.DataType, InputFile]] = {}
    previous = None
    for file, schema in zip(files, stored, strict=True):
        if schema is None or schema is previous:
            continue
        previous = schema
        for field in schema:
            kind, source = first.setdefault(field.name, (field.type, file))
            if kind != field.type and field.name not in given:
                raise DataError(
                    f"Column {field.name!r} was written as {kind} in {source.shown}, and as {field.type} in "
                    f"{file.shown}. Read them apart, or give its type in `schema`."
                )
    return {name: kind for name, (kind, _) in first.items()}
