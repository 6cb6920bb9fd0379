"""Finds the features in a run of records, and decodes each for all the records at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa

from tensorkiln.data.formats.tfrecord import wire
from tensorkiln.data.formats.tfrecord.framing import BadRecord, Records
from tensorkiln.data.formats.tfrecord.kinds import FeatureKind
from tensorkiln.data.formats.tfrecord.messages import regular
from tensorkiln.data.formats.tfrecord.wire import Spans

T = TypeVar("T")


@dataclass(frozen=True)
class FeatureLists:
    """The decoded values of some features. Each feature that has a kind is one list."""

    rows: np.ndarray
    """The record that each list is in."""
    has_kind: np.ndarray
    """For each feature."""
    counts: np.ndarray
    """For each list."""
    kind: FeatureKind | None
    values: pa.Array

    def row_of(self, value: int) -> int:
        return self.rows[np.searchsorted(np.cumsum(self.counts), value, side="right")]


@dataclass(frozen=True)
class MapEntries:
    """What one key maps to, in the records that have it."""

    name: str
    data: np.ndarray
    rows: np.ndarray
    spans: Spans

    def pick(self, which: np.ndarray) -> "MapEntries":
        return MapEntries(self.name, self.data, self.rows[which], self.spans.pick(which))

    def steps(self) -> tuple[np.ndarray, "MapEntries"]:
        """Splits feature lists into steps. Returns how many features each has, and all of those."""
        counts, spans = wire.repeated(self.data, self.spans)
        return counts, MapEntries(self.name, self.data, np.repeat(self.rows, counts), spans)

    def lists(self) -> FeatureLists:
        has_kind, rows, features = _not_empty(self.rows, self.spans)
        tags, lists = wire.field_at(self.data, features.starts)
        wire.require((lists.ends == features.ends) & ((tags == 0x0A) | (tags == 0x12) | (tags == 0x1A)))
        # An empty list says little: some writers give every missing value the same kind.
        filled, filled_tags, lists = _not_empty(tags, lists)
        counts = np.zeros(len(rows), np.int64)
        if not len(filled_tags):
            return FeatureLists(
                rows, has_kind, counts, FeatureKind(tags[0]) if len(tags) else None, pa.nulls(0)
            )
        kind = FeatureKind(filled_tags[0])
        which = slice(None) if len(filled_tags) == len(rows) else filled
        counts[which], values = self._values(kind, lists, filled_tags, rows[which])
        return FeatureLists(rows, has_kind, counts, kind, values)

    def _values(
        self, kind: FeatureKind, lists: Spans, tags: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, pa.Array]:
        if (other := tags != tags[0]).any():
            raise _MixedKinds(
                rows[other.argmax()],
                f"has {FeatureKind(tags[other.argmax()]).label} for {self.name!r}, where others have {kind.label}. "
                "Read them apart, or give a whole `schema` without that column.",
            )
        if kind is FeatureKind.BYTES:
            counts, items = wire.repeated(self.data, lists)
            return counts, wire.gather(self.data, items)
        tags, packed = wire.field_at(self.data, lists.starts)
        wire.require((tags == wire.FIRST) & (packed.ends == lists.ends) & (packed.starts < packed.ends))
        if kind is FeatureKind.INT64:
            counts, integers = wire.from_varints(wire.gather(self.data, packed))
            return counts, pa.array(integers)
        sizes = packed.ends - packed.starts
        wire.require(sizes & 3 == 0)
        return sizes >> 2, pa.array(wire.contents(wire.gather(self.data, packed))[0].view("<f4"))


class _MixedKinds(BadRecord):
    """Raised when a feature's kinds differ, which may be just an empty list in an unusual encoding."""


def _not_empty(labels: np.ndarray, spans: Spans) -> tuple[np.ndarray, np.ndarray, Spans]:
    keep = spans.starts < spans.ends
    return (keep, labels, spans) if keep.all() else (keep, labels[keep], spans.pick(keep))


@dataclass(frozen=True)
class ParsedRecords:
    count: int
    context: dict[str, MapEntries]
    feature_lists: dict[str, MapEntries]


def parsing(work: Callable[[ParsedRecords], T], records: Records) -> T:
    try:
        return work(_parse(records))
    except (wire.Irregular, _MixedKinds):
        return work(_parse(regular(records)))


def _parse(records: Records) -> ParsedRecords:
    context, feature_lists = wire.pair(records.data, records.spans)
    return ParsedRecords(len(records), _by_key(records.data, context), _by_key(records.data, feature_lists))


def _by_key(data: np.ndarray, maps: Spans) -> dict[str, MapEntries]:
    leading, rest = _leading(data, maps)
    others = _in_any_order(data, rest)
    return _in_any_order(data, maps) if leading.keys() & others.keys() else leading | others


def _leading(data: np.ndarray, maps: Spans) -> tuple[dict[str, MapEntries], Spans]:
    """Parses the first entries, for as long as all the records have the same key next. Most writers keep an order."""
    found, rows, places = {}, np.arange(len(maps.starts)), maps.starts
    while (places < maps.ends).all():
        tags, entries = wire.field_at(data, places)
        wire.require((tags == wire.FIRST) & (entries.ends <= maps.ends))
        head = data[entries.starts[0] : entries.ends[0]][:130].tobytes()
        if len(head) < 3 or head[0] != wire.FIRST or head[1] > 127:
            break
        key = head[: 2 + head[1]]
        if not wire.all_start_with(data, entries.starts, key):
            break
        tags, values = wire.field_at(data, entries.starts + len(key))
        if not ((tags == wire.SECOND) & (values.ends == entries.ends)).all():
            break
        name = _name(key[2:], 0)
        found[name], places = MapEntries(name, data, rows, values), entries.ends
    return found, Spans(places, maps.ends)


def _in_any_order(data: np.ndarray, maps: Spans) -> dict[str, MapEntries]:
    counts, entries = wire.repeated(data, maps)
    if not len(entries.starts):
        return {}
    keys, values = wire.pair(data, entries)
    encoded = wire.gather(data, keys).dictionary_encode()
    codes = encoded.indices.to_numpy().astype(np.min_scalar_type(len(encoded.dictionary)))
    order = np.argsort(codes, kind="stable")
    rows = np.repeat(np.arange(len(counts)), counts)
    bounds = wire.offsets_of(np.bincount(codes))
    found = {}
    for code, key in enumerate(encoded.dictionary.to_pylist()):
        which = order[bounds[code] : bounds[code + 1]]
        owners = rows.take(which)
        if (again := owners[:-1] == owners[1:]).any():  # Of a key that a record repeats, the last counts.
            which = which[np.append(~again, True)]
            owners = rows.take(which)
        name = _name(key, owners[0])
        found[name] = MapEntries(name, data, owners, values.pick(which))
    return found


def _name(key: bytes, row: int) -> str:
    try:
        return key.decode()
    except UnicodeDecodeError:
        raise BadRecord(row, f"is no valid Example: its key {key[:50]!r} is not UTF-8.") from None
