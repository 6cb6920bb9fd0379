"""Frames and checks records. Each is a length of 8 bytes, its checksum, that many bytes, and their checksum."""

import struct
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa

from tensorkiln.data.formats.tfrecord.wire import Spans, binary, contents, joined

HEADER, FOOTER = 12, 4
MAX_RECORD_BYTES = 256 << 20
LIMIT = f"the limit is {MAX_RECORD_BYTES >> 20} MiB"
_MASK = 0xA282EAD8
_NEUTRAL = 0x9BE09BAB  # the four bytes whose CRC-32C is 0
_HEADER = struct.Struct("<QI")


class BadRecord(Exception):
    """Raised for a faulty record. `row` counts within those at hand, and the reader adds the file and offset."""

    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = int(row), problem


@dataclass(frozen=True)
class Records:
    data: np.ndarray
    spans: Spans

    def __len__(self) -> int:
        return len(self.spans.starts)


def _masked(crc: Any) -> Any:
    return (((crc >> 15) | (crc << 17)) + _MASK) & 0xFFFFFFFF


def length_at(data: Any, place: int = 0) -> int | None:
    """Returns the length that the header here gives, if this is one."""
    if len(data) < place + HEADER:
        return None
    length, checksum = _HEADER.unpack_from(data, place)
    return length if _masked(google_crc32c.value(bytes(data[place : place + 8]))) == checksum else None


def boundaries(data: bytes) -> np.ndarray:
    """Finds where each record that lies wholly in `data` starts, and where the last ends. Nothing is checked."""
    length, found, place = struct.Struct("<Q").unpack_from, [], 0
    try:
        while True:
            found.append(place)
            place += length(data, place)[0] + 16
    except (struct.error, OverflowError):
        return np.array(found if place <= len(data) else found[:-1], np.int64)


def checked(data: bytes, bounds: np.ndarray) -> Records:
    """Verifies the checksums of the records between these boundaries, and returns the records."""
    array = np.frombuffer(data, np.uint8)
    # Bytes followed by (their CRC xor _NEUTRAL) bring the CRC back to where it began. With every checksum
    # rewritten so, one call checks all the records.
    copy = array[: bounds[-1]].copy()
    words = np.ndarray((len(copy) - 3,), "<u4", copy, strides=(1,))
    for places in (bounds[:-1] + 8, bounds[1:] - FOOTER):
        rotated = words[places] - np.uint32(_MASK)
        words[places] = ((rotated >> 17) | (rotated << 15)) ^ np.uint32(_NEUTRAL)
    if google_crc32c.value(copy[bounds[0] :]):
        row = next(n for n in range(len(bounds) - 1) if google_crc32c.value(copy[bounds[n] : bounds[n + 1]]))
        part = "length" if length_at(data, bounds[row]) is None else "content"
        raise BadRecord(row, corrupt(part))
    return Records(array, Spans(bounds[:-1] + HEADER, bounds[1:] - FOOTER))


def corrupt(part: str) -> str:
    return f"is corrupt: its {part} does not match its checksum. Copy or write the file again."


def framed(messages: pa.Array) -> memoryview:
    lengths = np.diff(contents(messages)[1])
    distinct, which = np.unique(lengths, return_inverse=True)
    packed = _fixed(distinct.astype("<u8"))
    headers = joined(packed, _checksums(packed)).take(which)
    return contents(joined(headers, messages, _checksums(messages)))[0].data


def _checksums(values: pa.Array) -> pa.Array:
    crcs = np.fromiter(
        map(google_crc32c.value, values.to_numpy(zero_copy_only=False)), np.uint32, len(values)
    )
    return _fixed(_masked(crcs).astype("<u4"))


def _fixed(numbers: np.ndarray) -> pa.Array:
    return binary(numbers, np.arange(len(numbers) + 1) * numbers.itemsize)
