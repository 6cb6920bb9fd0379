"""Reads Parquet files as one data set. Planning reads only their footers."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from tensorkiln.data.formats.parquet_sizes import batch_rows
from tensorkiln.data.formats.partitions import Partitions
from tensorkiln.data.formats.pieces import batch_bytes, grouped
from tensorkiln.data.sources.tables import require_unique, roomy
from tensorkiln.errors import DataError
from tensorkiln.storage import InputFile

MAGIC = b"PAR1"


@dataclass(frozen=True)
class RowGroup:
    file: InputFile
    number: int
    rows: int
    size: int
    schema: pa.Schema
    constants: Mapping[str, pa.Scalar]

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        budget, fields = batch_bytes(len(columns)), [(name, self.schema.field(name).type) for name in columns]
        with _opened(self.file) as reopen:
            parquet = reopen()
            present = set(parquet.schema_arrow.names)
            stored = [name for name in columns if name in present]
            rows, safe_rows = batch_rows(parquet, self.number, set(stored), budget, reopen)
            batches = (self._typed(b, fields) for b in parquet.iter_batches(safe_rows, [self.number], stored))
            if safe_rows == rows:
                yield from batches
            else:  # Those that turn out small are joined.
                for group in grouped(batches, pa.RecordBatch.get_total_buffer_size, budget, rows):
                    yield from pa.Table.from_batches(group).combine_chunks().to_batches()

    def _typed(self, batch: pa.RecordBatch, fields: Sequence[tuple[str, pa.DataType]]) -> pa.RecordBatch:
        stored, rows = dict(zip(batch.schema.names, batch.columns, strict=True)), batch.num_rows
        arrays = [self._column(stored.get(name), name, kind, rows) for name, kind in fields]
        return pa.record_batch(arrays, [name for name, _ in fields])

    def _column(self, stored: pa.Array | None, name: str, kind: pa.DataType, rows: int) -> pa.Array:
        try:
            if stored is not None:
                return stored if stored.type == kind else stored.cast(kind)
            if name in self.constants:
                return pa.repeat(self.constants[name], rows).cast(kind)
        except pa.ArrowException as error:
            raise DataError(
                f"Column {name!r} of {self.file.shown} does not fit {kind}, the type that it has with the other "
                f"files: {error}. Write them with one schema."
            ) from None
        return pa.nulls(rows, kind)


@dataclass(frozen=True)
class ParquetSet:
    schema: pa.Schema
    groups: Sequence[RowGroup]
    stored: Sequence[pa.Schema]
    """The files' own schemas: one for each set of notes that Spark left in a footer."""

    def pieces(self, count: int) -> Sequence[RowGroup]:
        return self.groups


def parquet_set(files: Sequence[InputFile]) -> ParquetSet:
    with ThreadPoolExecutor(8) as pool:
        footers = list(pool.map(_footer, files))
    schema = footers[0][0]
    for file, (own, _) in zip(files, footers, strict=True):
        try:
            schema = pa.unify_schemas([schema, own], promote_options="permissive")
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise DataError(
                f"{file.shown} does not fit the files before it: {error}. Write them with one schema."
            ) from None
    partitions = Partitions(files)
    schema = partitions.added_to(schema)
    groups = [
        RowGroup(file, number, rows, size, schema, partitions.of(file))
        for file, (_, sizes) in zip(files, footers, strict=True)
        for number, (rows, size) in enumerate(sizes)
        if rows
    ]
    return ParquetSet(schema, groups, list({repr(own.metadata): own for own, _ in footers}.values()))


def _footer(file: InputFile) -> tuple[pa.Schema, list[tuple[int, int]]]:
    with _opened(file) as reopen:
        parquet = reopen()
        stored = parquet.schema_arrow
        groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
    require_unique(stored.names, file.shown)
    # pandas keeps an unnamed index under such a name.
    fields = [(f.name, roomy(f.type)) for f in stored if not f.name.startswith("__index_level_")]
    notes = {
        key: note for key, note in (stored.metadata or {}).items() if key.startswith(b"org.apache.spark.")
    }
    return pa.schema(fields, notes), [(group.num_rows, group.total_byte_size) for group in groups]


@contextmanager
def _opened(file: InputFile) -> Iterator[Callable[..., pq.ParquetFile]]:
    """Gives what makes a reader of the open file, with further options of `pq.ParquetFile`."""
    with file.open() as raw:
        try:
            # With a buffer, a large row group is not read whole.
            yield functools.partial(
                pq.ParquetFile,
                raw,
                buffer_size=1 << 20,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
            )
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise DataError(
                f"{file.shown} cannot be read as Parquet: {error} If it is cut off or damaged, copy it again."
            ) from None
