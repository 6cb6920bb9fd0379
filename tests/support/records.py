"""TFRecord files made by hand, with none of the code under test."""

import struct

import google_crc32c


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def header(length):
    packed = struct.pack("<Q", length)
    return packed + checksum(packed)


def framed(*messages):
    return b"".join(header(len(message)) + message + checksum(message) for message in messages)


def varint(number, padding=0):
    number %= 2**64
    digits = [number >> shift & 127 for shift in range(0, max(1, number.bit_length()), 7)] + [0] * padding
    return bytes([digit | 128 for digit in digits[:-1]] + digits[-1:])


def field(number, content, padding=0):
    return varint(number << 3 | 2) + varint(len(content), padding) + content


def feature(values, kind=None):
    """None is a feature with no kind. An empty list needs its `kind`: bytes, float or int."""
    if values is None:
        return b""
    kind = kind or type(values[0])
    if kind is bytes:
        return field(1, b"".join(field(1, value) for value in values))
    packed = struct.pack(f"<{len(values)}f", *values) if kind is float else b"".join(map(varint, values))
    return field(2 if kind is float else 3, field(1, packed) if values else b"")


def entry(name, value):
    return field(1, field(1, name.encode()) + field(2, value))


def example(**features):
    """A feature is given by its values, or already encoded."""
    encoded = {name: each if isinstance(each, bytes) else feature(each) for name, each in features.items()}
    return field(1, b"".join(entry(name, each) for name, each in encoded.items()))


def feature_lists(**lists):
    """What follows an Example to make it a SequenceExample."""
    steps = {name: b"".join(field(1, feature(step)) for step in each) for name, each in lists.items()}
    return field(2, b"".join(entry(name, each) for name, each in steps.items()))
