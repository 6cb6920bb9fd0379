"""TFRecord files as one data set: its schema, and pieces of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypeVar

import pyarrow as pa

from tensorkiln.data.nesting import is_list, nearest
from tensorkiln.data.tfrecord.decode import decode
from tensorkiln.data.tfrecord.kinds import with_leaf
from tensorkiln.data.tfrecord.ranges import Range, divide
from tensorkiln.data.tfrecord.sidecar import stored_schemas
from tensorkiln.data.tfrecord.survey import Survey, merged, survey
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

    @property
    def size(self) -> int:
        return self.records.size

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self.records.map(partial(decode, pa.schema([self.schema.field(name) for name in columns])))


@dataclass(frozen=True)
class RecordSet:
    files: Sequence[InputFile]
    schema: pa.Schema

    def pieces(self, count: int) -> list[RecordPiece]:
        return [RecordPiece(part, self.schema) for part in divide(self.files, count)]

    def table(self) -> pa.Table:
        parts = _in_threads(lambda part: list(part.map(partial(decode, self.schema))), self.files)
        return pa.Table.from_batches([batch for part in parts for batch in part], self.schema)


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
    """A Schema names all the columns. A mapping corrects some of those that are stored or inferred.

    Inference reads every file that has no stored schema, through `surveys`.
    """
    stored = stored_schemas(files)
    if isinstance(schema, pa.Schema):
        return RecordSet(files, schema)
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
    for name, kind in given.items():
        if name not in types:
            raise DataError(f"`schema` names {name!r}, which no record has. {nearest(name, types)}")
        types[name] = kind if is_list(kind) else with_leaf(types[name], kind)
    return RecordSet(files, pa.schema(types))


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
