"""Finds the separator and the header in the first lines of a file, where the options leave them open."""

import contextlib
import csv
import re
import statistics
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from tensorkiln.data.formats.delimited.kinds import GAPS
from tensorkiln.errors import DataError

_SEPARATORS = "\t;|,"
_QUOTED = re.compile(r'(?<![^\t;|, \r\n])"(?:[^"]++|"")*+"')
_VALUE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d.*)?|(?P<number>[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?)")
_YEAR = re.compile(r"(19|20)\d\d")
_SAMPLE_ROWS = 200


class CsvOptions(NamedTuple):
    """The arguments of `tk.csv`."""

    sep: str | None = None
    decimal: str | None = None
    header: bool = True
    names: tuple[str, ...] | None = None
    skip: int | None = None
    encoding: str | None = None


class Layout(NamedTuple):
    sep: str
    names: list[str]  # one for each field of a row, and empty if the field has none
    header: list[str]
    lines_above: int


class Record(NamedTuple):
    cells: dict[int, str]  # by place: those that are filled, trimmed
    width: int
    line: int
    last_line: int

    @property
    def reach(self) -> int:
        return max(self.cells) + 1

    @property
    def is_comment(self) -> bool:
        return self.cells.get(0, "").startswith("#")


def records(lines: Iterable[str], sep: str, above: int) -> Iterator[Record]:
    """Yields the rows that are not blank. This is only for a sample, or to find a line: Arrow parses the data."""
    lines = (text.removeprefix("\ufeff") for text in lines)
    reader, line = csv.reader(lines, delimiter=sep, skipinitialspace=sep != " "), above + 1
    with contextlib.suppress(csv.Error):  # a field too long to look at
        for row in reader:
            if "".join(row).strip(" \t\r\n\x1a" + _SEPARATORS).strip():
                cells = {place: cell.strip() for place, cell in enumerate(row) if cell.strip()}
                yield Record(cells, len(row), line, above + reader.line_num)
            line = above + reader.line_num + 1


def layout_of(lines: list[str], options: CsvOptions, shown: str) -> Layout:
    """Finds the separator, the header and the names. `lines` are the first below those that `skip` passes over."""
    sample, above = "".join(lines), options.skip or 0
    if not options.sep and re.match(r"\s*<[?!a-zA-Z][^\n>]*>(?![,;|\t])", sample):
        raise DataError(f"{shown} looks like XML. If it is delimited text, pass tk.csv(path, sep=...).")
    if stated := re.match(r'"?sep=(.)"?\s*[\r\n]', sample):  # Excel's hint
        lines, above = lines[1:], above + 1
    sep = options.sep or (stated[1] if stated else _separator(sample, options, shown))
    if not sep.isascii() or sep in '"\r':
        raise DataError(f"{shown} has the delimiter {sep!r}. Save it with commas, semicolons or tabs.")
    rows = list(islice(records(lines, sep, above), _SAMPLE_ROWS))
    if rows and options.header and options.skip is None:
        place = _header_place(rows)
        if doubt := _doubt(rows[:place], rows[place], rows[place + 1 :], sep, options):
            raise DataError(
                f"It is not clear where the rows of {shown} start: {doubt}. If line {rows[place].line} is the "
                f"header, pass tk.csv(path, skip={rows[place].line - 1}). With no header, or units below it, count "
                "the lines above the first row, and pass tk.csv(path, skip=..., header=False, names=...)."
            )
        rows = rows[place:]
    reach = rows[0].reach if rows else len(options.names or "?")
    width = max(reach, _usual(row.width for row in rows[options.header :] or rows))
    header, names = [], [f"column_{place + 1}" for place in range(width)]
    if rows and options.header:
        header = names = [rows[0].cells.get(place, "") for place in range(width)]
    if options.names and not reach <= len(options.names) <= width:
        raise DataError(
            f"`names` has {len(options.names)} names, but {sep!r} cuts {shown} into {width} columns."
        )
    names = [*(options.names or names), *[""] * width][:width]
    return Layout(sep, names, header, rows[0].last_line if header else above)


def _usual(counts: Iterable[int]) -> int:
    return max(statistics.multimode(counts), default=0)


def _separator(sample: str, options: CsvOptions, shown: str) -> str:
    """Chooses the separator that cuts the most lines into the same number of fields."""
    written = re.split(r"\r*\n|\r", _QUOTED.sub("q", sample).strip("\r\n"))
    lines = [line for line in written if line.strip()][:_SAMPLE_ROWS] or [""]
    body = "\n".join([*lines[options.header :], ""])
    may_be_one = "," not in lines[0] if options.header else options.decimal == ","
    if may_be_one and "," in body and re.fullmatch(r"(-?(0|[1-9][\d.]*)(,\d+)?\n)*", body):
        return ";"  # one column of decimal commas
    regular = {}
    for sep in _SEPARATORS:
        counts = [line.count(sep) for line in lines]
        is_one_column = (
            sep in ";|" and not counts[0] and all(written[:2]) and len(set(counts[-len(counts) // 2 :])) > 1
        )
        if _usual(counts) and not is_one_column:
            regular[sep] = counts.count(_usual(counts))
    best, *tied = [sep for sep in regular if regular[sep] == max(regular.values())] or [","]
    has_bare_commas = re.search(r",\S", re.sub(r"\d,\d", "", body) if best == ";" else body)
    if tied and best != "\t" and (tied != [","] or has_bare_commas):  # Prose and decimals have commas too.
        remedy = f'Pass tk.csv(path, sep="{best}") or tk.csv(path, sep="{tied[0]}")'
        raise DataError(f"Both {best!r} and {tied[0]!r} cut {shown} into regular rows. {remedy}.")
    return best


def _header_place(rows: list[Record]) -> int:
    """Finds the header below any title, which is narrower, or set apart from names above numbers or dates."""
    reach = max(_usual(row.reach for row in rows), 1 + any(row.reach > 1 for row in rows[:-1]))
    filled = _usual(len(row.cells) for row in rows) / 2
    place = next((at for at, row in enumerate(rows) if row.reach >= reach and len(row.cells) >= filled), 0)
    typed = _typed(rows[place + 2 :][-20:])
    for at, (above, row) in enumerate(pairwise(rows[place:-1][:20]), place + 1):
        if not typed or _is_data(row, typed):
            break
        is_apart = _gap(above, row) > _gap(row, rows[at + 1]) or above.is_comment or above.reach < row.reach
        if is_apart and row.cells != above.cells and all(_is_name(row.cells.get(n, "")) for n in typed):
            place = at
    return place


def _doubt(titles: list[Record], header: Record, rows: list[Record], sep: str, options: CsvOptions) -> str:
    """Says why the rows may start elsewhere. Only a name above numbers or dates shows that a line is the header."""
    rows = [row for row in rows if row.cells != header.cells]
    typed = _typed(rows[-20:] or [header])
    if rows[1:]:
        is_apart = not (typed or titles) and _gap(header, rows[0]) > _gap(rows[0], rows[1])
        if is_apart or _is_units(rows[0], rows[1:]):
            return f"lines {header.line} and {rows[0].line} both look like a header"
    if any(_is_name(header.cells.get(at, "")) for at in _typed(rows[:20], only=True)):
        return ""
    for title in [title for title in titles[-1:] if not (_gap(title, header) or title.is_comment)]:
        if title.width == len(titles) == 1 and sep in ";|":
            return f'line {title.line} may name one column of lists, which tk.csv(path, sep=",") reads'
        if not typed and title.reach >= max(2, header.reach - 1) and all(map(_is_name, title.cells.values())):
            return f"lines {title.line} and {header.line} both look like a header"
    is_renamed = options.names and list(options.names) != list(header.cells.values())
    is_data = is_renamed or (_is_data(header, typed) and not _is_numbered(header, rows))
    return f"it may have no header, since line {header.line} looks like the rows below it" if is_data else ""


def _gap(above: Record, row: Record) -> int:
    return row.line - above.last_line - 1


def _is_name(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not _VALUE.fullmatch(cell) and cell.lower() not in GAPS


def _shapes(row: Record) -> dict[int, str]:
    found = {at: _VALUE.fullmatch(cell) for at, cell in row.cells.items() if cell.lower() not in GAPS}
    return {at: (value.lastgroup or "date") if value else "text" for at, value in found.items()}


def _typed(rows: list[Record], only: bool = False) -> dict[int, str]:
    """Returns, by place, the columns that hold mostly, or `only`, numbers or dates."""
    seen = list(map(_shapes, rows))
    columns = {at: [row[at] for row in seen if at in row] for at in set().union(*seen)}
    usual = {at: statistics.multimode(set(shapes) if only else shapes) for at, shapes in columns.items()}
    return {at: shapes[0] for at, shapes in usual.items() if shapes in (["number"], ["date"])}


def _is_data(row: Record, typed: dict[int, str]) -> bool:
    fits = [shape == typed[at] for at, shape in _shapes(row).items() if at in typed]
    return 2 * sum(fits) > len(fits)


def _is_units(row: Record, below: list[Record]) -> bool:
    """Returns whether the row holds units: text wherever the others have values, in more than one odd cell."""
    shapes = _shapes(row)
    if any(shapes.get(at, "text") != "text" for at in _typed(below[:20])):
        return False
    typed = _typed(below, only=True)
    odd = [row.cells[at] for at in shapes if at in typed]
    is_bare = (
        row.width > 1 and bool(odd) and not any(_is_name(row.cells[at]) for at in shapes if at not in typed)
    )
    return is_bare or sum(map(_is_name, odd)) > (len(below) < 10)


def _is_numbered(header: Record, below: list[Record]) -> bool:
    """Returns whether the header's numbers are names: years, or positions as pandas writes them."""
    names = {place: cell for place, cell in header.cells.items() if _VALUE.fullmatch(cell)}
    values = [row.cells.get(place, "") for row in below[:20] for place in names]
    if len(set(names.values())) == len(names) > 1 and all(map(_YEAR.fullmatch, names.values())):
        return 2 * sum(bool(_YEAR.fullmatch(value)) for value in values) < len(values)
    has_index = 0 not in header.cells and bool(below) and below[0].cells.get(0) == "0"
    is_telling = len(names) > 2 or has_index or (len(names) > 1 and all("." in value for value in values))
    return is_telling and list(names.values()) == [str(number) for number in range(len(names))]
