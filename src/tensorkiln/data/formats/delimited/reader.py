"""Reads delimited files as one data set. Planning reads them whole, since a type may show in the last row."""

import contextlib
import dataclasses
import functools
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.data.columns.nesting import listed
from tensorkiln.data.formats.delimited import kinds
from tensorkiln.data.formats.delimited.blocks import QuoteError, Table
from tensorkiln.data.formats.delimited.kinds import Column
from tensorkiln.data.formats.delimited.layout import CsvOptions, layout_of
from tensorkiln.data.formats.partitions import Partitions
from tensorkiln.data.formats.text import Block, TextFile
from tensorkiln.data.sources.tables import require_unique
from tensorkiln.errors import DataError

_SAMPLE_BYTES = 256 << 10
_INDEX = "column_1"
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|合计|总计):?", re.I)
_ENCODING = 'Name its encoding: for Western text from Windows, pass tk.csv(path, encoding="cp1252").'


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
        for block, content in self.table.text.read(self.blocks):
            try:
                batch = convert(self.table.parse(block, content, trims))
            except pa.ArrowInvalid as error:
                raise self.table.text.changed(error) from None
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
            for run in scan.table.text.runs(scan.blocks):
                pieces.append(DelimitedPiece(scan.table, run, scan.columns, self.schema, constants))
        return pieces

    def with_text(self, names: Iterable[str]) -> "DelimitedSet":
        """Returns a data set that reads these columns as text, whatever they look like."""
        wanted = set(names)
        fields = [f.with_type(kinds.TYPES[kinds.TEXT]) if f.name in wanted else f for f in self.schema]
        return dataclasses.replace(self, schema=pa.schema(fields))

    def with_index(self) -> "DelimitedSet":
        """Returns a data set that has the index as a column, if every file has one."""
        indexes = [scan.index for scan in self.scans if scan.index]
        if len(indexes) < len(self.scans) or _INDEX in self.schema.names:
            return self
        pairs = zip(self.scans, indexes, strict=True)
        scans = [dataclasses.replace(scan, columns={_INDEX: index, **scan.columns}) for scan, index in pairs]
        field = pa.field(_INDEX, kinds.common_type(indexes))
        return DelimitedSet(scans, self.partitions, self.schema.insert(0, field))

    @property
    def rows(self) -> int:
        return sum(scan.rows for scan in self.scans)

    @property
    def remarks(self) -> dict[str, str]:
        """For the columns that are text against appearances, the reason."""
        pairs = (pair for scan in reversed(self.scans) for pair in scan.columns.items())
        texts = {field.name for field in self.schema if field.type == kinds.TYPES[kinds.TEXT]}
        return {
            name: remark
            for name, column in pairs
            if name in texts and (remark := column.remark or column.rounded)
        }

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


def delimited_set(texts: Sequence[TextFile], options: CsvOptions) -> DelimitedSet:
    every = [_scan_file(dataclasses.replace(text, remedy=_ENCODING), options) for text in texts]
    if not (scans := [scan for scan in every if scan.rows or scan.table.layout.header]):
        raise DataError(f"The data set is empty: {texts[0].file.shown} has no header and no rows.")
    first = scans[0]
    for scan in scans:
        if different := sorted(scan.columns.keys() ^ first.columns.keys()):
            raise DataError(
                f"{first.table.text.file.shown} and {scan.table.text.file.shown} have different columns: only "
                f"one has {listed(different, 6)}. Name the files of one table, e.g. with a glob."
            )
    fields = [(name, kinds.common_type([scan.columns[name] for scan in scans])) for name in first.columns]
    partitions = Partitions([text.file for text in texts])
    return DelimitedSet(scans, partitions, partitions.added_to(pa.schema(fields)))


def _scan_file(text: TextFile, options: CsvOptions) -> Scan:
    with text.open() as stream:
        decoded = io.TextIOWrapper(stream, "utf-8", newline="")
        lines = iter(functools.partial(decoded.readline, 16 * _SAMPLE_BYTES), "")
        skipped = sum(len(line.encode()) for line in itertools.islice(lines, options.skip or 0))
        head = io.StringIO(decoded.read(_SAMPLE_BYTES) + next(lines, ""), newline="").readlines()

    def scan(backslashes: bool) -> Scan:
        sample = [re.sub(r'\\["\\]', "__", line) for line in head] if backslashes else head
        layout = layout_of(sample, options, text.file.shown)
        above = "".join(head[: layout.lines_above - (options.skip or 0)])
        return _scan(Table(text, layout, skipped + len(above.encode()), backslashes), options)

    try:
        return scan(backslashes=False)
    except DataError as error:
        if isinstance(error, QuoteError) or '\\"' in "".join(head):
            with contextlib.suppress(DataError):
                return scan(backslashes=True)
        raise DataError(str(error)) from None


def _scan(table: Table, options: CsvOptions) -> Scan:
    columns = [Column.at(place, options.decimal) for place in range(len(table.layout.names))]
    blocks, rows = [], 0
    last: list[pa.Array] = []

    def where(place: int, value: str) -> str:
        return f"line {table.line_of(block, content, lambda row: row.cells.get(place) == value)} has {value[:40]!r}"

    for block, content in table.blocks():
        blocks.append(block)
        fields = table.parse(block, content)
        rows, last = rows + len(fields[0]), [each[-1:] for each in fields] if len(fields[0]) else last
        for column, values in zip(columns, fields, strict=True):
            column.see(values, functools.partial(where, column.place))
    if not options.decimal:
        kinds.settle_decimals(columns, table.layout.sep)
    found, index = [], None
    for name, column in zip(table.layout.names, columns, strict=True):
        if name or (column.place and column.kind != kinds.EMPTY):
            found.append((name or f"column_{column.place + 1}", column))
        elif column.kind != kinds.EMPTY:
            index = column
    require_unique([name for name, _ in found], table.text.file.shown)
    scan = Scan(table, blocks, dict(found), index, rows)
    label = next((cell for each in last if _TOTAL.fullmatch(cell := each[0].as_py())), None)
    # Two numbers may add up to a third by chance, and "sum" is a word like any other.
    if label and options.skip is None and rows > (3 if label.islower() else 2) and _adds_up(scan, last):
        raise DataError(
            f"The last row of {table.text.file.shown} may be a total: it has {label!r} and a column's sum. Remove "
            f"it or, if it is data, pass tk.csv(path, skip={table.layout.lines_above - options.header})."
        )
    return scan


def _adds_up(scan: Scan, last: list[pa.Array]) -> bool:
    numeric = [
        column for column in scan.columns.values() if column.kind in (kinds.INTEGER, kinds.POINT, kinds.COMMA)
    ]

    def sums(fields: list[pa.Array]) -> list[float]:
        return [pc.sum(kinds.convert(fields[c.place], c.kind, pa.float64())).as_py() or 0 for c in numeric]

    blocks = [sums(scan.table.parse(*each)) for each in scan.table.text.read(scan.blocks)]
    pairs = zip(sums(last), map(sum, zip(*blocks, strict=True)), strict=True)
    return any(own and math.isclose(own, whole - own, rel_tol=0.01) for own, whole in pairs)
