"""Finds the delimiter and the header in the first lines of a file."""

import collections
import contextlib
import csv
import io
import re
from dataclasses import dataclass

from tensorkiln.errors import DataError

_DELIMITERS = "\t;|,"  # The comma is last because it is also a decimal mark.
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Record:
    cells: list[str]
    """Trimmed."""
    line: int
    end: int
    """The offset of the next record, in characters."""

    @property
    def reach(self) -> int:
        """The number of cells up to the last that is filled."""
        return max((place + 1 for place, cell in enumerate(self.cells) if cell), default=0)


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]
    """One for each field of a row. A field with no name has an empty one."""
    start: int
    """The offset of the first row, in bytes."""
    first_line: int


def records(text: str, delimiter: str, most: int | None = None) -> list[Record]:
    """Those that are not blank. This is only for looking at a sample: Arrow parses the rows."""
    stream = io.StringIO(text, newline="")
    reader = csv.reader(iter(stream.readline, ""), delimiter=delimiter, skipinitialspace=True)
    found: list[Record] = []
    line = 1
    with contextlib.suppress(csv.Error):  # a field too long to look at
        for cells in reader:
            if "".join(cells).strip(" \t\r\n\x1a" + _DELIMITERS):
                found.append(Record([cell.strip() for cell in cells], line, stream.tell()))
            if len(found) == most:
                break
            line = reader.line_num + 1
    return found


def layout_of(sample: str, shown: str) -> Layout | None:
    """None for a file with nothing in it."""
    if re.match(r'\s*(\{\s*"|\[\s*[\[{]|<[?!a-zA-Z][^\n]*>)', sample):
        raise DataError(f"{shown} looks like JSON or XML. Pass Parquet, CSV, TSV, TFRecord or image files.")
    stated = re.match(r'"?sep=(.)"?\s*[\r\n]', sample)  # Excel's hint
    by_delimiter = {each: records(sample, each, _SAMPLE_ROWS) for each in stated[1] if each} if stated else {}
    by_delimiter = by_delimiter or {each: records(sample, each, _SAMPLE_ROWS) for each in _DELIMITERS}
    delimiter = max(by_delimiter, key=lambda each: _regularity(by_delimiter[each]))
    if not stated and not _regularity(by_delimiter[delimiter]):
        delimiter = ","
    rows = by_delimiter[delimiter][bool(stated) :]
    if not rows:
        return None
    place = _header_place(rows)
    header, below = rows[place], rows[place + 1 :]
    if _is_data(header, below):
        raise DataError(
            f"{shown} seems to have no header: line {header.line} ({delimiter.join(header.cells)[:60]!r}) has "
            "numbers where the rows have them. Put a line of names above the rows, with as many fields as "
            'they have. Spark writes one with .option("header", True).'
        )
    width = max(header.reach, _usual([len(row.cells) for row in below or [header]]))
    names = [*header.cells, *[""] * width][:width]
    above = sample[: header.end]
    return Layout(delimiter, names, len(above.encode()), count_lines(above.encode()) + 1)


def count_lines(text: bytes) -> int:
    return text.count(b"\n") or text.count(b"\r")


def _usual(counts: list[int]) -> int:
    """The most frequent, and of those the largest."""
    tally = collections.Counter(counts)
    return max(tally, key=lambda count: (tally[count], count), default=0)


def _regularity(rows: list[Record]) -> int:
    """How many rows this delimiter cuts into the usual number of fields, if that is more than one."""
    widths = [len(row.cells) for row in rows]
    usual = _usual(widths)
    return widths.count(usual) if usual > 1 else 0


def _header_place(rows: list[Record]) -> int:
    """The first row that spans the table. Titles and notes above it do not."""
    reach = _usual([row.reach for row in rows])
    filled = _usual([sum(map(bool, row.cells)) for row in rows])
    for place, row in enumerate(rows):
        if row.reach >= reach and 2 * sum(map(bool, row.cells)) >= filled and not _is_title(rows, place):
            return place
    return 0


def _is_title(rows: list[Record], place: int) -> bool:
    """A title as wide as the table shows by the blank line, or the '#', that sets it apart from a header."""
    if len(rows) < place + 3:
        return False
    row, following = rows[place], rows[place + 1]
    is_apart = following.line > row.line + 1 or row.cells[0].startswith("#") or row.reach == 1
    numeric = _numeric_places(rows[place + 2 :])
    names = [following.cells[at] if at < len(following.cells) else "" for at in numeric]
    # A row of gaps, such as NA, is no header: its cells would repeat or be few.
    is_header = len(set(names)) == len(names) > 1 and all(n and not _NUMBER.fullmatch(n) for n in names)
    return is_apart and (is_header or row.reach == 1 < len(row.cells))


def _numeric_places(rows: list[Record]) -> list[int]:
    places = []
    for place in range(_usual([len(row.cells) for row in rows])):
        cells = [row.cells[place] for row in rows[:20] if place < len(row.cells) and row.cells[place]]
        if cells and 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > len(cells):
            places.append(place)
    return places


def _is_data(header: Record, below: list[Record]) -> bool:
    places = _numeric_places(below or [header])
    cells = [header.cells[place] for place in places if place < len(header.cells) and header.cells[place]]
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    # pandas names columns by their position.
    counts_up = len(numbers) > 2 and numbers == [str(number) for number in range(len(numbers))]
    return 2 * len(numbers) > len(cells) and not counts_up
