"""Finds the delimiter and the header in the first lines of a file."""

import collections
import contextlib
import csv
import functools
import io
import re
from dataclasses import dataclass

from tensorkiln.data.delimited.kinds import GAPS
from tensorkiln.errors import DataError

_DELIMITERS = "\t;|,"  # The comma is last because it is also a decimal mark.
_VALUE = re.compile(r"(?P<date>\d{4}-\d\d-\d\d([T ]\d.*)?)|(?P<number>[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?)")
_YEAR = re.compile(r"(19|20)\d\d")
_DECIMAL_COMMA = re.compile(r"-?(0|[1-9][\d.]*)(,\d+)?")
_SAMPLE_ROWS = 200
_MOST_TITLE_ROWS = 20


@dataclass(frozen=True)
class Record:
    cells: list[str]
    """Trimmed."""
    line: int
    end: int
    """The offset of the next record, in characters."""

    def cell(self, place: int) -> str:
        return self.cells[place] if place < len(self.cells) else ""

    @functools.cached_property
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
    if re.match(r"\s*<[?!a-zA-Z][^\n>]*>(?![,;|\t])", sample):
        raise DataError(
            f"{shown} looks like XML. Pass Parquet, CSV, TSV, JSON Lines, TFRecord or image files."
        )
    stated = re.match(r'"?sep=(.)"?\s*[\r\n]', sample)  # Excel's hint
    delimiter = stated[1] if stated else _delimiter_of(sample)
    if not delimiter.isascii() or delimiter in '"\r':
        raise DataError(f"{shown} has the delimiter {delimiter!r}. Save it with commas, semicolons or tabs.")
    rows = records(sample, delimiter, _SAMPLE_ROWS)[bool(stated) :]
    if not rows:
        return None
    place = _header_place(rows, shown)
    header, below = rows[place], rows[place + 1 :]
    if _is_data(header, _shapes(below or [header])) and not _is_numbered(header, below):
        raise DataError(
            f"{shown} seems to have no header: line {header.line} ({delimiter.join(header.cells)[:60]!r}) has "
            "values where the rows have them. Put a line of names above the rows, with as many fields as "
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


def _delimiter_of(sample: str) -> str:
    rows = {each: records(sample, each, _SAMPLE_ROWS) for each in _DELIMITERS}
    best = max(rows, key=lambda each: _regularity(rows[each]))
    names, *lines = [";".join(row.cells) for row in rows[";"]] or [""]
    if "," not in names and "," in "".join(lines) and all(map(_DECIMAL_COMMA.fullmatch, lines)):
        return ";"  # one column of decimal commas
    return best if _regularity(rows[best]) else ","


def _regularity(rows: list[Record]) -> int:
    """How many rows this delimiter cuts into the usual number of fields, if that is more than one."""
    widths = [len(row.cells) for row in rows]
    usual = _usual(widths)
    return widths.count(usual) if usual > 1 else 0


def _header_place(rows: list[Record], shown: str) -> int:
    """A title as wide as the table shows by the names below it, and by what sets it apart from them."""
    first = _first_to_span(rows)
    shapes = _shapes(rows[first + 2 :])
    for place, row in enumerate(rows[first + 1 : -1][:_MOST_TITLE_ROWS], first + 1):
        if not shapes or _is_data(row, shapes):
            break
        names = {row.cell(at) for at in shapes if _is_name(row.cell(at))}
        above, below = rows[place - 1], rows[place + 1]
        if len(names) < len(shapes) or row.cells == rows[first].cells or not _is_data(below, shapes):
            continue
        is_apart = row.line - above.line > below.line - row.line and "\n" not in "".join(above.cells)
        if is_apart or rows[first].cells[0].startswith("#") or rows[first].reach < row.reach:
            return place
        if len(shapes) > 1:
            raise DataError(
                f"Lines {rows[first].line} and {row.line} of {shown} both look like a header. Remove one, or "
                "put a blank line below a title."
            )
    return first


def _first_to_span(rows: list[Record]) -> int:
    """Titles and notes above the table are narrower than it."""
    reach = _usual([row.reach for row in rows])
    filled = _usual([sum(map(bool, row.cells)) for row in rows])
    for place, row in enumerate(rows):
        is_padded_title = row.reach == 1 < len(row.cells) and any(
            r.reach > 1 for r in rows[place + 1 : -1][:1]
        )
        if row.reach >= reach and 2 * sum(map(bool, row.cells)) >= filled and not is_padded_title:
            return place
    return 0


def _shape(cell: str) -> str | None:
    found = _VALUE.fullmatch(cell)
    return found.lastgroup if found else None


def _is_name(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not _shape(cell) and cell.lower() not in GAPS


def _shapes(rows: list[Record]) -> dict[int, str]:
    """By place, the columns that hold mostly numbers or mostly dates."""
    found = {}
    for place in range(_usual([len(row.cells) for row in rows])):
        shapes = [_shape(row.cell(place)) for row in rows[-20:] if row.cell(place).lower() not in GAPS]
        for shape in set(shapes):
            if shape and 2 * shapes.count(shape) > len(shapes):
                found[place] = shape
    return found


def _is_data(row: Record, shapes: dict[int, str]) -> bool:
    fits = [_shape(row.cell(at)) == shape for at, shape in shapes.items() if row.cell(at).lower() not in GAPS]
    return 2 * sum(fits) > len(fits)


def _is_numbered(header: Record, below: list[Record]) -> bool:
    """Whether its numbers are names: years, or positions as pandas writes them."""
    places = [place for place, cell in enumerate(header.cells) if _shape(cell)]
    names = [header.cells[place] for place in places]
    values = [row.cell(place) for row in below[:20] for place in places]
    if len(names) > 1 and all(map(_YEAR.fullmatch, names)):
        return len(set(names)) == len(names) and 2 * sum(map(bool, map(_YEAR.fullmatch, values))) < len(
            values
        )
    has_name = any(_is_name(header.cell(place)) for place in _shapes(below))
    start = int(has_name and names[0] == "1")
    has_index = not header.cells[0] and bool(below) and below[0].cells[0] == "0"
    is_telling = len(names) > 2 or has_index or (len(names) > 1 and all("." in value for value in values))
    return is_telling and names == [str(start + number) for number in range(len(names))]
