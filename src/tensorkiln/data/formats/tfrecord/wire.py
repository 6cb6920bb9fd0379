"""Reads and writes protobuf's wire format, thousands of messages at a time. Each is a span of one byte array."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# The tags of length-delimited fields, by field number. Examples need no others.
FIRST, SECOND, THIRD = 0x0A, 0x12, 0x1A
_FEW = 48  # below this many messages, a Python loop beats a round of NumPy calls


class Irregular(Exception):
    """Raised when bytes are not laid out as protobuf's own writers lay them out. They may still be valid."""


class Spans(NamedTuple):
    starts: np.ndarray
    ends: np.ndarray

    def pick(self, which: np.ndarray) -> "Spans":
        return Spans(self.starts[which], self.ends[which])


def require(holds: np.ndarray) -> None:
    if not holds.all():
        raise Irregular


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def binary(data: np.ndarray | pa.Buffer, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def contents(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bytes and the offsets of a binary array, as `binary` takes them."""
    _, offsets, data = values.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(values) + 1, 8 * values.offset)
    return np.frombuffer(data or b"", np.uint8)[: bounds[-1]], bounds


def gather(data: np.ndarray, spans: Spans) -> pa.Array:
    """Copies spans, which are in order and within `data`, into one array."""
    bounds = np.zeros(2 * len(spans.starts) + 1, np.int64)
    bounds[1::2], bounds[2::2] = spans
    return pc.take(binary(data, bounds), np.arange(1, len(bounds), 2), boundscheck=False)


def all_start_with(data: np.ndarray, places: np.ndarray, prefix: bytes) -> bool:
    count = len(data) - len(prefix) + 1
    if places.max() >= count:
        return False
    windows = np.ndarray((count,), f"V{len(prefix)}", data, strides=(1,))
    return windows[places].tobytes() == prefix * len(places)


def field_at(data: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, Spans]:
    """Returns the tag and the contents of the field at each place. The caller checks both."""
    starts = places + 1
    sizes = data.take(starts, mode="clip")
    starts += 1
    ends = starts + sizes
    if sizes.max(initial=0) > 127:
        longer = np.flatnonzero(sizes > 127)
        for shift in (7, 14, 21, 28):
            digits = data.take(starts[longer], mode="clip").astype(np.int64)
            starts[longer] += 1
            ends[longer] += 1 + ((digits - 1) << shift)  # The 1 takes back the last byte's high bit.
            longer = longer[digits > 127]
            if not len(longer):
                break
        else:
            raise Irregular
    return data.take(places, mode="clip"), Spans(starts, ends)


def pair(data: np.ndarray, messages: Spans) -> tuple[Spans, Spans]:
    """Finds fields 1 and 2 of messages that have each at most once, in that order. An absent field is empty."""
    first = _optional(data, messages, FIRST)
    second = _optional(data, Spans(first.ends, messages.ends), SECOND)
    require(second.ends == messages.ends)
    return first, second


def _optional(data: np.ndarray, rest: Spans, tag: int) -> Spans:
    there = (data.take(rest.starts, mode="clip") == tag) & (rest.starts < rest.ends)
    if there.all():
        return field_at(data, rest.starts)[1]
    found = Spans(rest.starts.copy(), rest.starts.copy())
    found.starts[there], found.ends[there] = field_at(data, rest.starts[there])[1]
    return found


def repeated(data: np.ndarray, messages: Spans) -> tuple[np.ndarray, Spans]:
    """Parses messages that only repeat field 1. Returns how many items each has, and all the items in order."""
    counts = np.zeros(len(messages.starts), np.int64)
    active = np.flatnonzero(messages.starts < messages.ends)
    places, limits = messages.pick(active)
    rounds = []
    while len(active) >= _FEW:
        tags, items = field_at(data, places)
        require(tags == FIRST)
        rounds.append((active, items))
        places = items.ends
        if not (more := places < limits).all():
            require(places <= limits)
            counts[active] = len(rounds)
            active, places, limits = active[more], places[more], limits[more]
    tails = [_walk(data.data, *span) for span in zip(places.tolist(), limits.tolist(), strict=True)]
    counts[active] = [len(rounds) + len(tail) // 2 for tail in tails]

    offsets = offsets_of(counts)
    starts, ends = np.empty((2, offsets[-1]), np.int64)
    for number, (owners, items) in enumerate(rounds):
        slots = offsets.take(owners) + number
        starts[slots], ends[slots] = items
    for owner, tail in zip(active.tolist(), tails, strict=True):
        rest = slice(offsets[owner] + len(rounds), offsets[owner + 1])
        starts[rest], ends[rest] = tail[::2], tail[1::2]
    return counts, Spans(starts, ends)


def _walk(data: memoryview, place: int, limit: int) -> list[int]:
    bounds: list[int] = []
    while place + 1 < limit and data[place] == FIRST:
        size, shift = data[place + 1], 7
        place += 2
        while size >> shift and place < limit and shift < 35:
            size += (data[place] - 1) << shift
            place, shift = place + 1, shift + 7
        if size >> shift:
            raise Irregular
        bounds += place, place + size
        place += size
    if place != limit:
        raise Irregular
    return bounds


def from_varints(packed: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Decodes non-empty strings of varints. Returns how many integers each holds, and all of them."""
    data, offsets = contents(packed)
    if data.max(initial=0) < 128:
        return np.diff(offsets), data.astype(np.int64)
    is_last = data < 128
    require(is_last[offsets[1:] - 1])
    lasts = np.flatnonzero(is_last)
    sizes = np.diff(lasts, prepend=-1)
    require(sizes <= 10)
    values = data.take(lasts).astype(np.int64)
    for back in range(1, sizes.max()):
        longer = sizes > back
        which = slice(None) if longer.all() else np.flatnonzero(longer)
        values[which] = (values[which] << 7) | (data.take(lasts[which] - back) & 127)
    if len(values) == len(packed):
        return np.ones(len(packed), np.int64), values
    return np.diff(np.searchsorted(lasts, offsets)), values


def to_varints(values: np.ndarray) -> pa.Array:
    rest = values.view(np.uint64)
    width = max(1, -(-int(rest.max(initial=0)).bit_length() // 7))
    if width == 1:
        return binary(rest.astype(np.uint8), np.arange(len(rest) + 1))
    digits = np.empty((len(rest), width), np.uint8)
    sizes = np.ones(len(rest), np.int64)
    for place in range(width):
        more = rest > 127
        digits[:, place] = rest.astype(np.uint8) | (more.view(np.uint8) << 7)
        sizes += more
        rest = rest >> np.uint64(7)
    return binary(digits[np.arange(width) < sizes[:, None]], offsets_of(sizes))


def joined(*parts: pa.Array | bytes, nulls: str = "emit_null") -> pa.Array:
    """Concatenates the parts row by row. With `nulls="replace"`, a null part is left out."""
    arrays = [
        pa.scalar(part, pa.large_binary()) if isinstance(part, bytes) else part for part in (*parts, b"")
    ]
    return pc.binary_join_element_wise(*arrays, null_handling=nulls)


def delimited(tag: int, messages: pa.Array, before: bytes = b"") -> pa.Array:
    """Wraps each message as a field with this tag. A null stays null."""
    return joined(before + bytes([tag]), to_varints(np.diff(contents(messages)[1])), messages)


def grouped(items: pa.Array, counts: np.ndarray) -> pa.Array:
    """Joins runs of neighbours, without copying them."""
    data, offsets = contents(items)
    return binary(data, offsets[offsets_of(counts)])
