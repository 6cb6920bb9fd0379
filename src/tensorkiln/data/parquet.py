"""Parquet files as one data set. Planning reads only their footers."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from tensorkiln.data.partitions import Partitions
from tensorkiln.data.tables import require_unique, roomy
from tensorkiln.errors import DataError
from tensorkiln.storage import InputFile

MAGIC = b"PAR1"
_BATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class RowGroup:
    file: InputFile
    number: int
    rows: int
    size: int
    schema: pa.Schema
    constants: Mapping[str, pa.Scalar]

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        step = max(1, min(1 << 17, _BATCH_BYTES * self.rows // max(self.size, 1)))
        with _opened(self.file) as parquet:
            stored = [name for name in columns if name in parquet.schema_arrow.names]
            for batch in parquet.iter_batches(step, [self.number], stored):
                yield pa.record_batch([self._column(batch, name) for name in columns], list(columns))

    def _column(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        kind = self.schema.field(name).type
        try:
            if name in batch.schema.names:
                return batch[name].cast(kind)
            if name in self.constants:
                return pa.repeat(self.constants[name], batch.num_rows).cast(kind)
        except pa.ArrowException as error:
            raise DataError(
                f"Column {name!r} of {self.file.shown} does not fit {kind}, the type that it has with the other "
                f"files: {error}. Write them with one schema."
            ) from None
        return pa.nulls(batch.num_rows, kind)


@dataclass(frozen=True)
class ParquetSet:
    schema: pa.Schema
    groups: Sequence[RowGroup]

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
    return ParquetSet(schema, groups)


def _footer(file: InputFile) -> tuple[pa.Schema, list[tuple[int, int]]]:
    with _opened(file) as parquet:
        stored = parquet.schema_arrow
        groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
    require_unique(stored.names, file.shown)
    # pandas keeps an unnamed index under such a name.
    fields = [(f.name, roomy(f.type)) for f in stored if not f.name.startswith("__index_level_")]
    return pa.schema(fields), [(group.num_rows, group.total_byte_size) for group in groups]


@contextmanager
def _opened(file: InputFile) -> Iterator[pq.ParquetFile]:
    with file.open() as raw:
        try:
            # With a buffer, a large row group is not read whole.
            yield pq.ParquetFile(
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
