"""Infers the types of features from what all the records hold."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from tensorkiln.data.formats.tfrecord.features import FeatureLists, ParsedRecords, parsing
from tensorkiln.data.formats.tfrecord.kinds import FeatureKind
from tensorkiln.data.formats.tfrecord.ranges import Range
from tensorkiln.errors import DataError

_LEAVES = {
    None: pa.null(),
    FeatureKind.INT64: pa.int64(),
    FeatureKind.FLOAT: pa.float32(),
    FeatureKind.BYTES: pa.string(),
}
_REMEDY = "Read them apart, or give a whole `schema` that says which columns to read."


class Seen(NamedTuple):
    """Evidence of one feature's type, from some of the records."""

    file: str
    is_feature_list: bool
    kind: FeatureKind | None
    longest: int
    has_empty: bool
    is_text: bool

    @classmethod
    def of(cls, file: str, lists: FeatureLists, is_feature_list: bool) -> "Seen":
        longest, has_empty = int(lists.counts.max(initial=0)), not lists.counts.all()
        is_text = lists.kind is not FeatureKind.BYTES or _is_text(lists.values)
        return cls(file, is_feature_list, lists.kind, longest, has_empty, is_text)

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Seen":
        seen = cls(*fields)
        return seen._replace(kind=seen.kind and FeatureKind(seen.kind))

    def merged(self, other: "Seen", name: str) -> "Seen":
        if self.is_feature_list != other.is_feature_list:
            plain, nested = sorted((self, other), key=lambda seen: seen.is_feature_list)
            raise DataError(
                f"{name!r} is a plain feature in {plain.file}, and a feature list in {nested.file}. {_REMEDY}"
            )
        if self.kind and other.kind and self.longest and other.longest and self.kind is not other.kind:
            raise DataError(
                f"{name!r} has {self.kind.label} in {self.file}, and {other.kind.label} in {other.file}. {_REMEDY}"
            )
        surer = max(self, other, key=lambda seen: (seen.longest, seen.kind is not None))
        has_empty, is_text = self.has_empty or other.has_empty, self.is_text and other.is_text
        return Seen(surer.file, self.is_feature_list, surer.kind, surer.longest, has_empty, is_text)

    def type(self, leaf: pa.DataType | None = None) -> pa.DataType:
        """Returns the column's type. With the user's `leaf`, an empty list among single values is a missing value."""
        is_single = self.longest <= 1 and (leaf is not None or not self.has_empty)
        if leaf is None:
            leaf = _LEAVES[self.kind] if self.is_text else pa.binary()
        if self.is_feature_list:
            return pa.list_(pa.list_(leaf))
        return leaf if is_single else pa.list_(leaf)


Survey = dict[str, Seen]


def survey(part: Range) -> Survey:
    return merged(part.map(partial(parsing, partial(_survey, part.file.shown))))


def merged(surveys: Iterable[Survey]) -> Survey:
    total: Survey = {}
    for each in surveys:
        for name, seen in each.items():
            total[name] = total[name].merged(seen, name) if name in total else seen
    return total


def _survey(file: str, parsed: ParsedRecords) -> Survey:
    context = {name: Seen.of(file, each.lists(), False) for name, each in parsed.context.items()}
    lists = {
        name: Seen.of(file, each.steps()[1].lists(), True) for name, each in parsed.feature_lists.items()
    }
    return merged([context, lists])


def _is_text(values: pa.Array) -> bool:
    try:
        values.cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True
