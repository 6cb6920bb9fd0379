"""Delimited files as one data set. Planning reads them whole, since a column's type may show in the last row."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from tensorkiln.data.delimited import kinds
from tensorkiln.data.delimited.blocks import Block, QuoteError, Table, changed, read_blocks
from tensorkiln.data.delimited.layout import layout_of
from tensorkiln.data.nesting import listed
from tensorkiln.data.partitions import Partitions
from tensorkiln.data.tables import require_unique
from tensorkiln.data.text import TextFile
from tensorkiln.errors import DataError

_SAMPLE_BYTES = 256 << 10
_INDEX = "column_1"
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|合计|总计):?", re.I)


@dataclass(frozen=True)
class Column:
    place: int
    kind: str
    digits: int | None
    remark: str | None
    is_padded: bool
    is_long: bool


@dataclass(frozen=True)
class Scan:
    table: Table
    blocks: Sequence[Block]
    columns: Mapping[str, Column]
    index: Column | None
    """A first column with no name, as pandas and R write one."""
    rows: int


@dataclass(frozen=True)
class DelimitedPiece:
    table: Table
    blocks: Sequence[Block]
    columns: Mapping[str, Column]
    schema: pa.Schema
    constants: Mapping[str, pa.Scalar]

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self.map(
            lambda fields: pa.record_batch([self.column(n, fields) for n in columns], list(columns))
        )

    def map(
        self, convert: Callable[[list[pa.Array]], pa.RecordBatch], trims: bool = True
    ) -> Iterator[pa.RecordBatch]:
        for block, content in read_blocks(self.table.text, self.blocks):
            try:
                batch = convert(self.table.parse(block, content, trims))
            except pa.ArrowInvalid as error:
                raise changed(self.table.text, error) from None
            yield batch

    def column(self, name: str, fields: list[pa.Array]) -> pa.Array:
        if name not in self.columns:
            return pa.repeat(self.constants[name], len(fields[0])).cast(self.schema.field(name).type)
        column = self.columns[name]
        return kinds.convert(fields[column.place], column.kind, self.schema.field(name).type)


@dataclass(frozen=True)
class DelimitedSet:
    scans: Sequence[Scan]
    partitions: Partitions
    schema: pa.Schema

    def pieces(self, count: int) -> list[DelimitedPiece]:
        pieces = []
        for scan in self.scans:
            constants = self.partitions.of(scan.table.text.file)
            runs = [[block] for block in scan.blocks] if scan.table.text.can_seek else [list(scan.blocks)]
            pieces += [
                DelimitedPiece(scan.table, run, scan.columns, self.schema, constants) for run in runs if run
            ]
        return pieces

    def with_text(self, names: Iterable[str]) -> "DelimitedSet":
        """These columns as they are written, whatever they look like."""
        wanted = set(names)
        fields = [f.with_type(kinds.TYPES[kinds.TEXT]) if f.name in wanted else f for f in self.schema]
        return dataclasses.replace(self, schema=pa.schema(fields))

    def with_index(self) -> "DelimitedSet":
        """With the index as a column, if every file has one."""
        indexes = [scan.index for scan in self.scans if scan.index]
        if len(indexes) < len(self.scans) or _INDEX in self.schema.names:
            return self
        pairs = zip(self.scans, indexes, strict=True)
        scans = [dataclasses.replace(scan, columns={_INDEX: index, **scan.columns}) for scan, index in pairs]
        field = pa.field(_INDEX, kinds.common_type(index.kind for index in indexes))
        return DelimitedSet(scans, self.partitions, self.schema.insert(0, field))

    @property
    def rows(self) -> int:
        return sum(scan.rows for scan in self.scans)

    @property
    def remarks(self) -> dict[str, str]:
        """For the columns that are text against appearances, the reason."""
        pairs = (pair for scan in reversed(self.scans) for pair in scan.columns.items())
        return {name: column.remark for name, column in pairs if column.remark}

    @property
    def digits(self) -> dict[str, int]:
        """The integer columns whose text can be had back, by padding them with zeros to this width."""
        widths = {
            name: {scan.columns[name].digits for scan in self.scans}
            for name in self.scans[0].columns
            if self.schema.field(name).type == kinds.TYPES[kinds.INTEGER]
        }
        only = {name: next(iter(found)) for name, found in widths.items() if len(found) == 1}
        return {name: width for name, width in only.items() if width is not None}


def delimited_set(texts: Sequence[TextFile]) -> DelimitedSet:
    files = [text.file for text in texts]
    scans = [scan for text in texts if (scan := _scan_file(text))]
    if not scans:
        raise DataError(f"The data set is empty: {files[0].shown} has no header and no rows.")
    first = scans[0]
    for scan in scans:
        if different := sorted(scan.columns.keys() ^ first.columns.keys()):
            raise DataError(
                f"{first.table.shown} and {scan.table.shown} have different columns: only one has "
                f"{listed(different, 6)}. Name the files of one table, e.g. with a glob."
            )
    fields = [
        pa.field(name, kinds.common_type(scan.columns[name].kind for scan in scans)) for name in first.columns
    ]
    partitions = Partitions(files)
    return DelimitedSet(scans, partitions, partitions.added_to(pa.schema(fields)))


def _scan_file(text: TextFile) -> Scan | None:
    with text.open() as stream:
        sample = stream.read(_SAMPLE_BYTES) + stream.readline(16 * _SAMPLE_BYTES)
    head = sample.decode(errors="ignore")
    try:
        layout = layout_of(head, text.file.shown)
        return _scan(Table(text, layout, backslashes=False)) if layout else None
    except DataError as error:
        if not isinstance(error, QuoteError) and '\\"' not in head:
            raise
        with contextlib.suppress(DataError):
            layout = layout_of(re.sub(r'\\["\\]', "__", head), text.file.shown)
            return _scan(Table(text, layout, backslashes=True)) if layout else None
        raise DataError(str(error)) from None


def _scan(table: Table) -> Scan:
    names = table.layout.names
    evidence = [kinds.Evidence() for _ in names]
    blocks, rows = [], 0

    def where(block: Block, content: bytes, place: int, value: str) -> str:
        return f"line {table.line_of(block, content, place, value):,} of {table.shown} has {value[:40]!r}"

    for block, content in table.blocks():
        blocks.append(block)
        fields = table.parse(block, content)
        rows += len(fields[0])
        for place, column in enumerate(fields):
            evidence[place].see(column, functools.partial(where, block, content, place))
    *above, last = fields[0].to_pylist() or [""] if blocks else [""]
    if above and _TOTAL.fullmatch(last) and last not in above:
        raise DataError(f"The last row is a total: {where(block, content, 0, last)}. Remove that row.")
    settled = kinds.settle(evidence, table.layout.delimiter)
    found, index = [], None
    for place, (name, kind, seen) in enumerate(zip(names, settled, evidence, strict=True)):
        described = Column(place, kind, seen.digits, seen.remark, seen.is_padded, seen.is_long)
        if name or (place and kind != kinds.EMPTY):
            found.append((name or f"column_{place + 1}", described))
        elif kind != kinds.EMPTY:
            index = described
    require_unique([name for name, _ in found], table.shown)
    return Scan(table, blocks, dict(found), index, rows)
