"""Cuts a file into blocks of whole rows, and has Arrow parse a block into columns of text."""

import codecs
import functools
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tensorkiln.data.formats.delimited.layout import Layout, Record, records
from tensorkiln.data.formats.text import MOST_ROW_BYTES, Block, TextFile
from tensorkiln.errors import DataError

_SMALLEST, _LARGEST = 256 << 10, 4 << 20
_COLUMN_BYTES = 4 << 10  # Each column of a block has a fixed cost.


class QuoteError(DataError):
    """Raised when the quotes do not pair up, under the escaping that was tried."""


@dataclass(frozen=True)
class Table:
    """A delimited file with its layout, which parses any block of it."""

    text: TextFile
    layout: Layout
    start: int
    backslashes: bool
    """Whether a quote within quotes is written \\" as Spark does, and not doubled."""

    def blocks(self) -> Iterator[tuple[Block, bytes]]:
        step = min(
            _LARGEST, max(_SMALLEST, self.text.file.size // 64, _COLUMN_BYTES * len(self.layout.names))
        )
        start, line, waiting, more = self.start, self.layout.lines_above + 1, b"", b"?"
        with self.text.open() as stream:
            stream.read(start)
            while more:
                waiting += (more := stream.read(max(step, len(waiting))))
                if size := min(len(waiting), self._whole_rows(waiting if more else waiting + b"\n")):
                    content, waiting = waiting[:size], waiting[size:]
                    yield Block(start, size, line), content
                    start, line = start + size, line + (content.count(b"\n") or content.count(b"\r"))
                if len(waiting) > MOST_ROW_BYTES or (waiting and not more):
                    raise self._unfinished(waiting, f"Line {line:,} of {self.text.file.shown}")

    def parse(self, block: Block, content: bytes, trims: bool = True) -> list[pa.Array]:
        """Parses a block into columns of text, without blank rows and repeats of the header."""
        sep, names, header, _ = self.layout
        places, tidy = [str(place) for place in range(len(names))], self._tidy(content) + b"\n"
        padding = ' \t"\x1a' + sep
        parsing = csv.ParseOptions(delimiter=sep, newlines_in_values=True)
        parsing.invalid_row_handler = lambda row: "error" if row.text.strip(padding) else "skip"
        try:
            table = csv.read_csv(
                pa.BufferReader(tidy),
                csv.ReadOptions(column_names=places, use_threads=False, block_size=len(tidy) + 1),
                parsing,
                csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
            )
        except pa.ArrowInvalid as error:
            raise DataError(
                f"Line {self.line_of(block, content, lambda row: row.width != len(names))} does not fit the "
                f"table ({str(error).split(': ', 2)[-1]}). Quote values that hold {sep!r}, and remove notes below "
                "the rows. For another separator or a title, pass tk.csv(path, sep=..., skip=...)."
            ) from None
        written = [column.combine_chunks() for column in table.columns]
        trimmed = [pc.utf8_trim_whitespace(column) for column in written]
        columns = trimmed if trims else written
        if len(columns) == 1:  # Here "" is how pandas writes a null, and the name may well be a value.
            unwanted = pc.utf8_is_space(written[0])
        else:
            blank = [""] * len(columns)
            unwanted = pc.or_(_equal(trimmed, blank), _equal(trimmed, header or blank))
        return [column.filter(pc.invert(unwanted)) for column in columns] if unwanted.true_count else columns

    def line_of(self, block: Block, content: bytes, is_wanted: Callable[[Record], bool]) -> str:
        rows = records(
            io.StringIO(self._tidy(content).decode(errors="replace"), newline=""),
            self.layout.sep,
            block.line - 1,
        )
        return f"{next((row.line for row in rows if is_wanted(row)), block.line):,} of {self.text.file.shown}"

    def _whole_rows(self, content: bytes) -> int:
        if b'"' not in content:
            return (content.rfind(b"\n") + 1) or (content.rfind(b"\r") + 1)
        found = _patterns(self.layout.sep, self.backslashes)[0].match(content)
        return found.end() if found else 0

    def _tidy(self, content: bytes) -> bytes:
        """Rewrites the quoting that Arrow would misread: spaces around quotes, and backslashes."""
        # Files that were joined have marks within, and DOS ends a file with Ctrl-Z.
        content = (
            content.replace(b"\n" + codecs.BOM_UTF8, b"\n").removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a")
        )
        sep = self.layout.sep
        is_padded = b' "' in content and (f"{sep} ".encode() in content or re.search(rb'(?m)^ +"', content))
        if not is_padded and not (self.backslashes and b"\\" in content):
            return content

        def doubled(field: re.Match[bytes]) -> bytes:
            return re.sub(rb'\\(["\\])', lambda escaped: escaped[1].replace(b'"', b'""'), field[1])

        return _patterns(sep, self.backslashes)[1].sub(doubled if self.backslashes else rb"\1", content)

    def _unfinished(self, rest: bytes, place: str) -> DataError:
        if b'"' not in rest:
            return DataError(f"{place} is longer than {MOST_ROW_BYTES >> 20} MB, the limit.")
        return QuoteError(
            f"{place} opens a quote that does not close at the end of a field: "
            f"{rest[:80].decode(errors='replace')!r}. Put the whole value in quotes and double those inside it."
        )


@functools.cache
def _patterns(sep: str, backslashes: bool) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Compiles patterns for whole rows and for a quoted field. Arrow would let an open quote swallow rows."""
    ends, pad = re.escape(sep) + r"\r\n", "" if sep == " " else " *+"
    inside = r'[^"\\]++|\\.' if backslashes else r'[^"]++|""'
    quoted = rf'{pad}("(?:{inside})*+"){pad}(?=[{ends}]|\Z)'
    field = rf'(?:{quoted.replace("(", "(?:", 1)}|(?!{pad}")[^{ends}]*+)'
    rows = rf"(?:{field}(?:{re.escape(sep)}{field})*+[\r\n]++)*+"
    return re.compile(rows.encode(), re.S), re.compile(rf"(?<![^{ends}]){quoted}".encode(), re.S)


def _equal(columns: list[pa.Array], cells: list[str]) -> pa.Array:
    matches = pc.equal(columns[0], cells[0])
    for column, cell in zip(columns[1:], cells[1:], strict=True):
        if not matches.true_count:
            break
        matches = pc.and_(matches, pc.equal(column, cell))
    return matches
