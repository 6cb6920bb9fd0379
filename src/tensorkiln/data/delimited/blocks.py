"""Cuts a file into blocks of whole rows, and has Arrow parse a block into columns of text."""

import codecs
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tensorkiln.data.delimited.layout import Layout, count_lines, records
from tensorkiln.data.text import TextFile
from tensorkiln.errors import DataError

MOST_ROW_BYTES = 64 << 20
_SMALLEST, _LARGEST = 256 << 10, 4 << 20
_COLUMN_BYTES = 4 << 10  # Each column of a block has a fixed cost.


class QuoteError(DataError):
    """The quotes do not pair up, under the escaping that was tried."""


@dataclass(frozen=True)
class Block:
    start: int
    size: int
    line: int


def changed(text: TextFile, cause: object) -> DataError:
    return DataError(f"{text.file.shown} changed while it was read ({cause}). Try again.")


def read_blocks(text: TextFile, blocks: Sequence[Block]) -> Iterator[tuple[Block, bytes]]:
    """Blocks that follow each other. In a file that cannot seek, the first is at or near its start."""
    start = blocks[0].start
    with text.open(start if text.can_seek else 0) as stream:
        stream.read(0 if text.can_seek else start)
        for block in blocks:
            content = stream.read(block.size)
            if len(content) < block.size:
                raise changed(text, "it is shorter now")
            yield block, content


@dataclass(frozen=True)
class Table:
    """A file, and all that it takes to parse any block of it."""

    text: TextFile
    layout: Layout
    backslashes: bool
    """Whether a quote within quotes is written \\" as Spark does, and not doubled."""

    @property
    def shown(self) -> str:
        return self.text.file.shown

    def blocks(self) -> Iterator[tuple[Block, bytes]]:
        step = min(
            _LARGEST, max(_SMALLEST, self.text.file.size // 64, _COLUMN_BYTES * len(self.layout.names))
        )
        start, line, waiting = self.layout.start, self.layout.first_line, b""
        with self.text.open() as stream:
            stream.read(start)
            while True:
                more = stream.read(max(step, len(waiting)))
                waiting += more
                size = (
                    self._whole_rows(waiting)
                    if more
                    else min(len(waiting), self._whole_rows(waiting + b"\n"))
                )
                if size:
                    content, waiting = waiting[:size], waiting[size:]
                    yield Block(start, size, line), content
                    start, line = start + size, line + count_lines(content)
                if len(waiting) > MOST_ROW_BYTES or (waiting and not more):
                    raise self._unfinished(waiting, line)
                if not more:
                    return

    def parse(self, block: Block, content: bytes, trims: bool = True) -> list[pa.Array]:
        """Every field's text, without blank rows and repeats of the header."""
        layout, odd_rows = self.layout, []

        def note(row: csv.InvalidRow) -> str:
            if row.text.strip(' \t"\x1a' + layout.delimiter):
                odd_rows.append(row)
                return "error"
            return "skip"

        places = [str(place) for place in range(len(layout.names))]
        tidy = self._tidy(content) + b"\n"
        try:
            table = csv.read_csv(
                pa.BufferReader(tidy),
                csv.ReadOptions(column_names=places, use_threads=False, block_size=len(tidy) + 1),
                csv.ParseOptions(
                    delimiter=layout.delimiter, newlines_in_values=True, invalid_row_handler=note
                ),
                csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
            )
        except pa.ArrowInvalid as error:
            if not odd_rows:
                raise DataError(f"{self.shown} cannot be read from line {block.line:,} on: {error}") from None
            row = odd_rows[0]
            line = block.line + count_lines(tidy[: _place_of(row.text.encode(), tidy)])
            raise DataError(
                f"Line {line:,} of {self.shown} has {row.actual_columns} fields, but the table has "
                f"{row.expected_columns}: {row.text[:80]!r}. Quote values that hold {layout.delimiter!r}, and "
                "remove notes and totals below the rows."
            ) from None
        written = [column.combine_chunks() for column in table.columns]
        trimmed = [pc.utf8_trim_whitespace(column) for column in written]
        columns = trimmed if trims else written
        if len(columns) == 1:  # Here "" is how pandas writes a null, and the name may well be a value.
            unwanted = pc.utf8_is_space(written[0])
        else:
            unwanted = pc.or_(_equal(trimmed, [""] * len(columns)), _equal(trimmed, layout.names))
        return [column.filter(pc.invert(unwanted)) for column in columns] if unwanted.true_count else columns

    def line_of(self, block: Block, content: bytes, place: int, value: str) -> int:
        rows = records(self._tidy(content).decode(), self.layout.delimiter)
        return block.line - 1 + next((row.line for row in rows if row.cells[place : place + 1] == [value]), 1)

    def _whole_rows(self, content: bytes) -> int:
        if b'"' not in content:
            return (content.rfind(b"\n") + 1) or (content.rfind(b"\r") + 1)
        found = _patterns(self.layout.delimiter, self.backslashes)[0].match(content)
        return found.end() if found else 0

    def _tidy(self, content: bytes) -> bytes:
        """Rewrites the quoting that Arrow would misread: spaces around quotes, and backslashes."""
        # Files that were joined have marks within, and DOS ends a file with Ctrl-Z.
        content = (
            content.replace(b"\n" + codecs.BOM_UTF8, b"\n").removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a")
        )
        delimiter = self.layout.delimiter.encode()
        is_padded = b' "' in content and (delimiter + b" " in content or re.search(rb'(?m)^ +"', content))
        if not is_padded and not (self.backslashes and b"\\" in content):
            return content

        def rewrite(field: re.Match[bytes]) -> bytes:
            if not self.backslashes:
                return field[1]
            return re.sub(rb'\\(["\\])', lambda escaped: escaped[1].replace(b'"', b'""'), field[1])

        return _patterns(self.layout.delimiter, self.backslashes)[1].sub(rewrite, content)

    def _unfinished(self, rest: bytes, line: int) -> DataError:
        if b'"' not in rest:
            return DataError(
                f"Line {line:,} of {self.shown} is longer than {MOST_ROW_BYTES >> 20} MB, the limit."
            )
        return QuoteError(
            f"Line {line:,} of {self.shown} opens a quote that does not close at the end of a field: "
            f"{rest[:80].decode(errors='replace')!r}. Put the whole value in quotes and double those inside it."
        )


@functools.cache
def _patterns(delimiter: str, backslashes: bool) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """A run of whole rows, and one quoted field."""
    ends = re.escape(delimiter) + r"\r\n"
    inside = r'[^"\\]++|\\.' if backslashes else r'[^"]++|""'
    quoted = rf' *+("(?:{inside})*+") *+(?=[{ends}]|\Z)'
    field = rf'(?:{quoted.replace("(", "(?:", 1)}|(?! *")[^{ends}]*+)'
    rows = rf"(?:{field}(?:{re.escape(delimiter)}{field})*+[\r\n]++)*+"
    return re.compile(rows.encode(), re.S), re.compile(rf"(?<![^{ends}]){quoted}".encode(), re.S)


def _place_of(row: bytes, content: bytes) -> int:
    found = re.search(rb"(?<![^\r\n])" + re.escape(row) + rb"[\r\n]", content)
    return found.start() if found else 0


def _equal(columns: list[pa.Array], cells: list[str]) -> pa.Array:
    matches = pc.equal(columns[0], cells[0])
    for column, cell in zip(columns[1:], cells[1:], strict=True):
        if not matches.true_count:
            break
        matches = pc.and_(matches, pc.equal(column, cell))
    return matches
