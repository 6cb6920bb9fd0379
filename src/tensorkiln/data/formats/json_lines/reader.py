"""Reads JSON Lines files as one data set. Planning reads them whole, since a key may show in the last row."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tensorkiln.data.formats.json_lines.kinds import Evidence, by_key, coerced
from tensorkiln.data.formats.json_lines.lines import CHECKING, PLAIN, SPELLING, blocks_of, lines_of, parse
from tensorkiln.data.formats.partitions import Partitions
from tensorkiln.data.formats.text import Block, TextFile
from tensorkiln.errors import DataError

_MOST_COLUMNS = 10_000
_CELLS_PER_BATCH = 1 << 20  # A short line may stand for a row of thousands of nulls.


@dataclass(frozen=True)
class JsonPiece:
    text: TextFile
    blocks: Sequence[Block]
    schema: pa.Schema
    coerced: frozenset[str]
    constants: Mapping[str, pa.Scalar]
    width: int

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    def lines(self) -> Iterator[dict[int, bytes]]:
        """Yields the lines of each batch, by number."""
        step = max(1, _CELLS_PER_BATCH // self.width)
        for block, content in self.text.read(self.blocks):
            lines = list(lines_of(block, content).items())
            for first in range(0, len(lines), step):
                yield dict(lines[first : first + step])

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        decoder = PLAIN if self.coerced.isdisjoint(columns) else SPELLING
        for lines in self.lines():
            rows = parse(lines, self.text.file.shown, decoder)
            try:
                arrays = [self.column(name, rows) for name in columns]
            except RecursionError:
                raise DataError(f"{self.text.file.shown} has a value that is nested too deeply.") from None
            except (pa.ArrowException, TypeError, ValueError, KeyError, OverflowError) as error:
                raise self.text.changed(error) from None
            yield pa.record_batch(arrays, list(columns))

    def column(self, name: str, rows: Sequence[Any]) -> pa.Array:
        kind = self.schema.field(name).type
        if name in self.constants:
            return pa.repeat(self.constants[name], len(rows)).cast(kind)
        values = [row.get(name) for row in rows]
        return pa.array([coerced(value, kind) for value in values] if name in self.coerced else values, kind)


@dataclass(frozen=True)
class JsonSet:
    blocks: Mapping[TextFile, Sequence[Block]]
    keys: Sequence[str]
    partitions: Partitions
    schema: pa.Schema
    coerced: frozenset[str]
    """The columns whose values must be converted one by one."""
    remarks: Mapping[str, str]
    """For the columns that are text against appearances, the reason."""
    rows: int
    width: int
    """The cells in a row, with those of its objects."""

    def pieces(self, count: int) -> list[JsonPiece]:
        pieces = []
        for text, blocks in self.blocks.items():
            found = self.partitions.of(text.file)
            constants = {name: value for name, value in found.items() if name not in self.keys}
            for run in text.runs(blocks):
                pieces.append(JsonPiece(text, run, self.schema, self.coerced, constants, self.width))
        return pieces


def json_set(texts: Sequence[TextFile]) -> JsonSet:
    columns: dict[str, Evidence] = {}
    places: dict[str, str] = {}
    blocks: dict[TextFile, list[Block]] = {text: [] for text in texts}
    count = 0
    for text in texts:
        for block, content in blocks_of(text):
            blocks[text].append(block)
            lines = lines_of(block, content)
            count += len(lines)
            _see(columns, places, lines, text.file.shown)
    if not columns:
        raise DataError(f"The data set is empty: no line of {texts[0].file.shown} has a key.")
    partitions = Partitions([text.file for text in texts])
    schema = partitions.added_to(pa.schema([(name, column.kind) for name, column in columns.items()]))
    odd = frozenset(name for name, column in columns.items() if not column.is_plain)
    remarks = {
        name: f"{place} gives it {remark}"
        for name, place in places.items()
        if (remark := columns[name].remark)
    }
    width = sum(column.width for column in columns.values())
    return JsonSet(blocks, list(columns), partitions, schema, odd, remarks, count, width)


def _see(columns: dict[str, Evidence], places: dict[str, str], lines: dict[int, bytes], shown: str) -> None:
    """Adds a block to what is known, and notes the line at which a column turns to text."""
    rows = parse(lines, shown, CHECKING)
    for name, values in by_key(rows).items():
        column = columns.setdefault(name, Evidence())
        before = None if name in places else copy.deepcopy(column)
        column.see(values)
        if before and column.remark:
            places[name] = f"line {_turning_line(before, name, zip(lines, rows, strict=True)):,} of {shown}"
    if len(columns) > _MOST_COLUMNS:
        raise DataError(
            f"By line {max(lines):,} of {shown}, the rows have more than {_MOST_COLUMNS:,} different keys, the "
            "limit. Give the rows the same keys, and put what varies into lists."
        )


def _turning_line(column: Evidence, name: str, rows: Iterable[tuple[int, dict[str, Any]]]) -> int:
    for number, row in rows:
        column.see([row.get(name)])
        if column.remark:
            return number
    raise AssertionError("The rows together gave a remark, so one of them does.")
