"""Infers the type of a column of text from every value in it, and converts it."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

EMPTY, INTEGER, BOOLEAN, DATE, TIME, TEXT = "empty", "integer", "boolean", "date", "time", "text"
POINT, COMMA = ".", ","  # numbers with that decimal mark
GAPS = ("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "\\n")
_GAPS = pa.array(GAPS)
_SPACERS = "\u00a0\u202f'\u2019"
_SIGN = "[-+\u2212]?"
_LONG = rf"{_SIGN}[1-9](\d{{15}}|\d{{0,2}}(\D\d{{3}}){{5}}).*|.*[eE][-+]?(30[89]|3[1-9]\d|[4-9]\d\d|[1-9]\d{{3,}})"
_NO_LIST = rf".*(,0\d|[.eE{_SPACERS}].*,|,.*[.eE]).*"  # 3,12 and 101,205 may be lists of ids.
_DAY = r"\d{4}-\d\d-\d\d"


def _decimal(mark: str, spacers: str) -> str:
    whole = rf"\d+|[1-9]\d{{0,2}}([{spacers}{_SPACERS}]\d{{3}})+"
    return rf"{_SIGN}((({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?|(?i:inf|infinity))"


_PATTERNS = {
    INTEGER: rf"{_SIGN}\d+",
    POINT: _decimal(".", ","),
    COMMA: _decimal(",", "."),
    BOOLEAN: "(?i:true|false)",
    DATE: _DAY,
    TIME: rf"{_DAY}([T ]\d\d:\d\d(:\d\d(\.\d{{1,9}})?)?(Z|[-+]\d\d(:?\d\d)?)?)?",
}
NUMBER = "|".join([_PATTERNS[POINT], _PATTERNS[COMMA]])
TYPES = {EMPTY: pa.null(), INTEGER: pa.int64(), POINT: pa.float64(), COMMA: pa.float64(), BOOLEAN: pa.bool_()}
TYPES |= {DATE: pa.date32(), TIME: pa.timestamp("us", "UTC"), TEXT: pa.large_string()}


@dataclass
class Column:
    """Gathers evidence of the type of one column of one file."""

    place: int
    possible: list[str]
    kind: str = EMPTY
    has_gap_words: bool = False
    lengths: set[int] = field(default_factory=set)
    is_padded: bool = False  # A number starts with a needless zero, or an integer with a plus.
    is_long: bool = False  # A number has more whole digits, or a larger exponent, than a float keeps.
    rounded: str = ""  # a whole number that a float would change
    marks: dict[str, str] = field(default_factory=dict)  # for "." and ",", a number that has it, and where
    is_no_list: bool = False
    remark: str | None = None  # why it is text though it looks like numbers or dates
    is_ambiguous: bool = False

    @classmethod
    def at(cls, place: int, decimal: str | None) -> "Column":
        return cls(
            place, [kind for kind in _PATTERNS if kind not in (POINT, COMMA) or decimal in (None, kind)]
        )

    def see(self, column: pa.Array, where: Callable[[str], str]) -> None:
        if not self.possible:
            return
        distinct = pc.unique(column)
        values = distinct.filter(pc.invert(_is_gap(distinct)))
        self.has_gap_words |= len(distinct) - len(values) > pc.equal(distinct, "").true_count
        if not len(values):
            return
        # Arrow compiles a pattern at every call, so one value thins them out first.
        likely = [kind for kind in self.possible if re.fullmatch(_PATTERNS[kind], values[0].as_py(), re.A)]
        fitting = [kind for kind in likely if not _matches(values, _PATTERNS[kind]).false_count]
        if POINT in fitting or COMMA in fitting:
            self._see_numbers(values, INTEGER in fitting, where)
        before, self.possible = self.possible, [kind for kind in fitting if _converts(values, kind)]
        if INTEGER in fitting and INTEGER not in self.possible:
            self.possible = []
            self.remark = f"{where(max(values.to_pylist(), key=len))}, which is too large for int64"
        elif not self.possible:
            fewest = min((values.filter(pc.invert(_matches(values, _PATTERNS[k]))) for k in before), key=len)
            value = (fewest if len(fewest) else values)[0].as_py()
            if self.kind != EMPTY or len(fewest) < len(values) or any(map(str.isdigit, value)):
                self.remark = f"{where(value)}, which is no plain number or ISO date"
        self.kind = self.possible[0] if self.possible else TEXT

    def _see_numbers(self, values: pa.Array, are_integers: bool, where: Callable[[str], str]) -> None:
        if len(odd := values.filter(_matches(values, rf"-?0\d.*|{_LONG}"))):
            self.is_padded |= _matches(odd, r"-?0\d.*").true_count > 0
            self.is_long |= _matches(odd, _LONG).true_count > 0
            ids = [] if self.rounded else odd.filter(_matches(odd, r"-?\d{16,20}([.,]0*)?")).to_pylist()
            changed = next((each for each in ids if float(n := int(re.split("[.,]", each)[0])) != n), None)
            self.rounded = f"{where(changed)}, which a float would round" if changed else self.rounded
        if are_integers:
            self.lengths |= set(pc.unique(pc.binary_length(values)).to_pylist())
            self.is_padded |= _matches(values, r"(0|[+\x{2212}]|-0)\d+|-0").true_count > 0
            return
        for mark in sorted({POINT, COMMA} - self.marks.keys()):
            if len(marked := values.filter(pc.match_substring(values, mark))):
                self.marks[mark] = where(marked[0].as_py())
        self.is_no_list = self.is_no_list or (
            COMMA in self.marks and _matches(values, _NO_LIST).true_count > 0
        )

    @property
    def digits(self) -> int | None:
        """The width to which its integers were written, or None if no width gives their text back."""
        if self.has_gap_words or (self.is_padded and len(self.lengths) > 1):
            return None
        return max(self.lengths, default=0) if self.is_padded else 0


def settle_decimals(columns: list[Column], sep: str) -> None:
    """Chooses the file's one decimal mark. A column that can be read in two ways needs another to show it."""

    def shows_mark(column: Column) -> bool:
        is_plain = column.is_no_list or (COMMA not in column.marks if column.kind == POINT else sep == ";")
        return len(column.possible) == 1 and is_plain

    marked = [column for column in columns if column.kind in (POINT, COMMA) and column.marks]
    shown = {column.kind for column in marked if shows_mark(column)}
    has_commas = sep != "," and any(column.kind == COMMA and COMMA in column.marks for column in marked)
    marks = shown or ({COMMA} if has_commas else set() if sep == ";" else {POINT})
    for column in [column for column in marked if not shows_mark(column)]:
        if COMMA in column.marks:  # 3,12 or 1,234
            is_known = marks == {COMMA} or (shown == {POINT} and any(each.is_no_list for each in marked))
        else:  # 1.234
            is_known = marks == {POINT} or (shown == {COMMA} and sep != ",")
        if is_known and min(marks) in column.possible:
            column.kind = min(marks)
            continue
        # Among commas, what the file's mark rules out is text: a list, a version or an address.
        is_text = sep == "," and column.kind == COMMA and (POINT in shown or COMMA not in column.marks)
        column.kind, column.is_ambiguous = TEXT, not is_text
        column.remark = (
            f"{min(column.marks.values())}, where a mark may set off decimals, thousands or a list's items. For "
            "numbers, pass " + " or ".join(f'tk.csv(path, decimal="{mark}")' for mark in column.possible)
        )


def common_type(columns: list[Column]) -> pa.DataType:
    """Returns the type that holds one column of several files. An id never becomes a float that is another id."""
    types = {TYPES[column.kind] for column in columns} - {TYPES[EMPTY]}
    if TYPES[POINT] in types and any(column.rounded for column in columns):
        return TYPES[TEXT]
    for narrow, wide in ((INTEGER, POINT), (DATE, TIME)):
        if TYPES[wide] in types:
            types.discard(TYPES[narrow])
    return TYPES[TEXT] if len(types) > 1 else next(iter(types), TYPES[EMPTY])


def convert(column: pa.Array, kind: str, target: pa.DataType) -> pa.Array:
    """Converts a column of text to `target`. In text only an empty field is a null: NA is also a country."""
    if target == TYPES[TEXT]:
        return pc.if_else(pc.equal(column, ""), None, column).cast(target)
    if kind == EMPTY:
        return pa.nulls(len(column), target)
    if kind in (INTEGER, POINT):
        with contextlib.suppress(pa.ArrowInvalid):  # the usual case: no gap and no ornament
            numbers = column.cast(target)
            if not pc.is_nan(numbers).true_count:
                return numbers
    values = pc.if_else(_is_gap(column), None, column)
    if kind == TIME or (kind == DATE and target != TYPES[DATE]):
        values = pc.replace_substring_regex(values, rf"^({_DAY})$", r"\1T00:00")
        values = pc.replace_substring_regex(values, r"([T ][\d:.]+)$", r"\1Z")
        values = pc.replace_substring_regex(values, r"(\.\d{6})\d+", r"\1")
    elif kind in (INTEGER, POINT, COMMA):
        values = pc.replace_substring_regex(values, f"^[+]|[{'.' if kind == COMMA else ','}{_SPACERS}]", "")
        values = pc.replace_substring(pc.replace_substring(values, ",", "."), "\u2212", "-")
    return values.cast(target)


def _is_gap(values: pa.Array) -> pa.Array:
    return pc.is_in(pc.ascii_lower(values), _GAPS)


def _matches(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, f"^({pattern})$")


def _converts(values: pa.Array, kind: str) -> bool:
    """Tries the conversion, since a pattern cannot tell that an integer is too large or a day does not exist."""
    try:
        if kind in (INTEGER, DATE, TIME):
            convert(values, kind, TYPES[kind])
    except pa.ArrowInvalid:
        return False
    return True
