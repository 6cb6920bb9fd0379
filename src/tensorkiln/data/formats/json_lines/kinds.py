"""Infers the type of a key from all of its values, and converts them."""

import collections
import decimal
import itertools
import json
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

import pyarrow as pa

from tensorkiln.data.formats.json_lines.lines import Written

TEXT = pa.large_string()
_MOST_KEYS = 1000  # An object with more is a map, and would make a struct that is nearly all nulls.
_MOST_DEPTH = 32
_QUOTED_FLOATS = {"NaN", "Infinity", "-Infinity"}  # as Spark writes them
_NAMES = {bool: "booleans", int: "numbers", float: "numbers", str: "text", list: "lists", dict: "objects"}


@dataclass
class Evidence:
    """Gathers evidence of the type at one place in the rows: under a key, or in the lists there."""

    depth: int = 0
    types: set[type] = field(default_factory=set)
    has_words: bool = False
    """Whether any string is more than a quoted NaN or infinity."""
    low: int = 0
    high: int = 0
    fits_floats: bool = True
    is_sprawling: bool = False
    items: "Evidence | None" = None
    members: dict[str, "Evidence"] = field(default_factory=dict)

    def see(self, values: list[Any]) -> None:
        types = set(map(type, values))
        self.types |= types - {NoneType}

        def only(kind: type) -> list[Any]:
            return values if len(types) == 1 else [value for value in values if type(value) is kind]

        if str in types and not self.has_words:
            self.has_words = not _QUOTED_FLOATS.issuperset(only(str))
        if int in types:
            self._see_integers(only(int))
        self.is_sprawling |= self.depth == _MOST_DEPTH
        if list in types and not self.is_sprawling:
            self.items = self.items or Evidence(self.depth + 1)
            self.items.see(list(itertools.chain.from_iterable(only(list))))
        if dict in types and not self.is_sprawling:
            for name, column in by_key(only(dict)).items():
                self.members.setdefault(name, Evidence(self.depth + 1)).see(column)
            self.is_sprawling = self.width > _MOST_KEYS

    @property
    def width(self) -> int:
        """The cells that one value takes, null or not."""
        return 1 if self.is_sprawling else max(1, sum(member.width for member in self.members.values()))

    def _see_integers(self, values: list[int]) -> None:
        self.low, self.high = min(self.low, min(values)), max(self.high, max(values))
        if self.fits_floats and max(-self.low, self.high) > 2**53:
            self.fits_floats = all(map(_fits_float, values))

    @property
    def _is_float(self) -> bool:
        return self.types <= {int, float, str} and self.types not in ({int}, {str}) and not self.has_words

    @property
    def _integer_type(self) -> pa.DataType | None:
        if self.low >= -(2**63) and self.high < 2**63:
            return pa.int64()
        return pa.uint64() if self.low >= 0 and self.high < 2**64 else None

    @property
    def fault(self) -> str | None:
        """Why only text can hold these values."""
        if self.types == {int}:
            return None if self._integer_type else "an integer that is too large for 64 bits"
        if self._is_float:
            return None if self.fits_floats else "both floats and an integer that a float would round"
        if len(self.types) > 1:
            return f"a mix of {' and '.join(sorted({_NAMES[kind] for kind in self.types}))}"
        return "too many keys or levels" if self.is_sprawling else None

    @property
    def remark(self) -> str | None:
        return self.fault or (self.items.remark if self.items else None)

    @property
    def kind(self) -> pa.DataType:
        if not self.types:
            return pa.null()
        if self.fault:
            return TEXT
        if self.items:
            return pa.large_list(self.items.kind)
        if self.members:
            return pa.struct([(name, member.kind) for name, member in self.members.items()])
        if self.types == {int}:
            return self._integer_type
        # Parquet has no struct without fields, so objects that are always empty are text too.
        return pa.float64() if self._is_float else pa.bool_() if self.types == {bool} else TEXT

    @property
    def is_plain(self) -> bool:
        """Whether Arrow takes the values as they are parsed."""
        if self.fault or (dict in self.types and not self.members):
            return False
        if self._is_float:
            return str not in self.types and max(-self.low, self.high) <= 2**53
        return all(inner.is_plain for inner in ([self.items] if self.items else self.members.values()))


def by_key(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Gathers each key's values from the rows that have it, with the keys in order of first appearance."""
    columns = collections.defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return columns


def coerced(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if kind == TEXT:
        return value if isinstance(value, str) else _spelled(value)
    if pa.types.is_large_list(kind):
        return [coerced(item, kind.value_type) for item in value]
    if pa.types.is_struct(kind):
        return {name: coerced(member, kind.field(name).type) for name, member in value.items()}
    return float(value) if pa.types.is_floating(kind) else value


def _spelled(value: Any) -> str:
    if isinstance(value, Written):
        return value.text
    if type(value) is int:
        return str(value)
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{_spelled(name)}:{_spelled(item)}" for name, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _fits_float(value: int) -> bool:
    """Returns whether a float holds the integer. JavaScript writes a large float's shortest digits, then zeros."""
    nearest = float(decimal.Decimal(value))
    return value in (nearest, decimal.Decimal(repr(nearest)))
