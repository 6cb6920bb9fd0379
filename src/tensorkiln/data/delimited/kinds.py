"""What a column of text holds, judged by every value in it, and its conversion."""

import contextlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

EMPTY, INTEGER, POINT, COMMA, BOOLEAN, DATE, TIME, TEXT = (
    *("empty", "integer", "point", "comma", "boolean", "date", "time", "text"),
)
GAPS = ("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "\\n")
_GAPS = pa.array(GAPS)
_SPACERS = "\u00a0\u202f'\u2019"
_SIGN = "[-+\u2212]?"
_LONG = rf"{_SIGN}[1-9](\d{{15}}|\d{{0,2}}(\D\d{{3}}){{5}}).*|.*[eE][-+]?(30[89]|3[1-9]\d|[4-9]\d\d|[1-9]\d{{3,}})"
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
TYPES = {
    EMPTY: pa.null(),
    INTEGER: pa.int64(),
    POINT: pa.float64(),
    COMMA: pa.float64(),
    BOOLEAN: pa.bool_(),
    DATE: pa.date32(),
    TIME: pa.timestamp("us", "UTC"),
    TEXT: pa.large_string(),
}


@dataclass
class Evidence:
    """What has been seen of one column of one file."""

    possible: list[str] = field(default_factory=lambda: list(_PATTERNS))
    has_values: bool = False
    has_gap_words: bool = False
    lengths: set[int] = field(default_factory=set)
    is_padded: bool = False
    """Whether a number starts with a needless zero, or an integer with a plus."""
    is_long: bool = False
    """Whether a number has more digits before its point, or a larger exponent, than a float is sure to keep."""
    remark: str | None = None
    """Why it is text though it looks like numbers or dates."""
    marked: str | None = None
    """A value with a point or a comma, and where it is, while both may be the decimal mark."""
    mark: str = ""

    def see(self, column: pa.Array, where: Callable[[str], str]) -> None:
        if not self.possible:
            return
        distinct = pc.unique(column)
        values = distinct.filter(pc.invert(_is_gap(distinct)))
        self.has_gap_words |= len(distinct) - len(values) > pc.equal(distinct, "").true_count
        if not len(values):
            return
        had_values, self.has_values = self.has_values, True
        # Arrow compiles a pattern at every call, so one value thins them out first.
        first, before = values[0].as_py(), self.possible
        fitting = [
            kind
            for kind in before
            if re.fullmatch(_PATTERNS[kind], first, re.A)
            and not _matches(values, _PATTERNS[kind]).false_count
        ]
        if POINT in fitting or COMMA in fitting:
            odd = values.filter(_matches(values, rf"-?0\d.*|{_LONG}"))
            if len(odd):
                self.is_padded |= _matches(odd, r"-?0\d.*").true_count > 0
                self.is_long |= _matches(odd, _LONG).true_count > 0
        if INTEGER in fitting:
            self._see_integers(values, where)
            return
        self.possible = [kind for kind in fitting if _converts(values, kind)]
        if {POINT, COMMA} <= set(self.possible) and not self.marked:
            for value in values.filter(pc.match_substring_regex(values, "[.,]"))[:1].to_pylist():
                self.marked, self.mark = where(value), "." if "." in value else ","
        if not self.possible:
            fewest = min((values.filter(pc.invert(_matches(values, _PATTERNS[k]))) for k in before), key=len)
            value = (fewest if len(fewest) else values)[0].as_py()
            if had_values or len(fewest) < len(values) or any(map(str.isdigit, value)):
                self.remark = f"{where(value)}, which is no plain number or ISO date"

    def _see_integers(self, values: pa.Array, where: Callable[[str], str]) -> None:
        self.possible = [kind for kind in self.possible if kind in (INTEGER, POINT, COMMA)]
        self.lengths |= set(pc.unique(pc.binary_length(values)).to_pylist())
        self.is_padded |= _matches(values, r"(0|[+\x{2212}]|-0)\d+|-0").true_count > 0
        if not _converts(values, INTEGER):
            self.possible = []
            self.remark = f"{where(max(values.to_pylist(), key=len))}, which is too large for int64"

    @property
    def digits(self) -> int | None:
        """The width to which its integers were written, or None if no width gives their text back."""
        if self.has_gap_words or (self.is_padded and len(self.lengths) > 1):
            return None
        return max(self.lengths, default=0) if self.is_padded else 0


def settle(columns: list[Evidence], delimiter: str) -> list[str]:
    """The kinds of one file's columns. A file has one decimal mark, which any column may reveal."""
    numeric = [{POINT, COMMA} & set(column.possible) for column in columns]
    shown = {kind for kinds in numeric if len(kinds) == 1 for kind in kinds}
    kinds = []
    for column, readings in zip(columns, numeric, strict=True):
        kind = EMPTY if not column.has_values else column.possible[0] if column.possible else TEXT
        if kind != INTEGER and len(readings) == 2 and column.mark:
            is_usual = not shown and column.mark == "." and delimiter != ";"
            kind = POINT if is_usual else next(iter(shown)) if len(shown) == 1 else TEXT
            # Among commas, "1,5" may as well be a list, and is too little to make a thousand of 1.234.
            if kind == TEXT or (kind, column.mark, delimiter) == (COMMA, ".", ","):
                kind = TEXT
                column.remark = (
                    f"{column.marked}, where {column.mark!r} may mark either decimals or thousands. "
                    "Write the numbers with a decimal point and no grouping, and separate fields with commas"
                )
        elif kind == COMMA and POINT in shown and delimiter == ",":
            kind, column.remark = TEXT, "it has commas in it, while other columns have decimal points"
        kinds.append(kind)
    return kinds


def common_type(kinds: Iterable[str]) -> pa.DataType:
    """Of one column in several files."""
    types = {TYPES[kind] for kind in kinds} - {TYPES[EMPTY]}
    for narrow, wide in ((INTEGER, POINT), (DATE, TIME)):
        if TYPES[wide] in types:
            types.discard(TYPES[narrow])
    return TYPES[TEXT] if len(types) > 1 else next(iter(types), TYPES[EMPTY])


def convert(column: pa.Array, kind: str, target: pa.DataType) -> pa.Array:
    """In text only an empty field is a null: NA is also a country."""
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
    """A pattern cannot tell that an integer is too large, or that a day does not exist."""
    try:
        if kind in (INTEGER, DATE, TIME):
            convert(values, kind, TYPES[kind])
    except pa.ArrowInvalid:
        return False
    return True
