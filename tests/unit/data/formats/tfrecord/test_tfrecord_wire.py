"""We read any valid encoding as protobuf does, and protobuf reads ours."""

import itertools
import random
import re
import struct

import pyarrow as pa
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from records import example, feature_lists, field, framed, varint
from written_records import SCHEMA, by_protobuf

from tensorkiln.data.formats.tfrecord import framing
from tensorkiln.data.formats.tfrecord.decode import decode
from tensorkiln.data.formats.tfrecord.encode import encode


def decoded(messages, schema=SCHEMA):
    data = framed(*messages)
    return decode(schema, framing.checked(data, framing.boundaries(data))).to_pylist()


class Writer:
    """Takes each liberty that protobuf allows with the chance `odd`."""

    def __init__(self, seed, odd):
        self.random, self.odd = random.Random(seed), odd
        self.in_order = seed % 2

    def chance(self):
        return self.random.random() < self.odd

    def field(self, number, content):
        return field(number, content, padding=self.chance())

    def message(self, parts):
        unknown = [b"\x38\x05", field(9, b"\x0a\x01x"), b"\x4d1234", b"\x5112345678", b"\x5b\x08\x01\x5c"]
        return b"".join(part + self.random.choice(unknown) * self.chance() for part in parts)

    def merged(self, number, parts):
        """A message that comes twice is the two merged."""
        cut = self.random.randint(0, len(parts))
        halves = [parts[:cut], parts[cut:]] if self.chance() else [parts]
        return b"".join(self.field(number, self.message(half)) for half in halves)

    def feature(self, kind):
        draw, count = self.random, self.random.choice([None, 0, 1, 1, 2, 3, 40])
        if count is None:
            return b""
        if kind == "b":
            texts = [draw.randbytes(draw.choice([0, 1, 5, 5, 130])) for _ in range(count)]
            return self.merged(1, [self.field(1, text) for text in texts])
        if kind == "f":
            number, tag, items = 2, b"\x0d", [struct.pack("<f", draw.gauss()) for _ in range(count)]
        else:
            number, tag = 3, b"\x08"
            items = [varint(draw.getrandbits(draw.choice([1, 7, 8, 33, 64]))) for _ in range(count)]
        parts = [self.field(1, b"".join(items))] if items or self.chance() else []
        if self.chance():
            parts = [draw.choice([tag + item, self.field(1, item)]) for item in items]
        overruled = field(1, field(1, b"the last kind counts")) * self.chance()
        return overruled + self.merged(number, parts)

    def entry(self, name):
        if name.endswith("s"):
            value = self.message(
                [self.field(1, self.feature(name[0])) for _ in range(self.random.randrange(4))]
            )
        else:
            value = self.feature(name[0])
        parts = [self.field(1, name.encode()), self.field(2, value) if value or self.in_order else b""]
        return self.field(1, b"".join(parts[::-1] if self.chance() else parts))

    def record(self):
        names = SCHEMA.names[::2] if self.in_order else []
        names += self.random.choices(SCHEMA.names, k=self.random.choice([0, 0, 6]))  # Some twice.
        context = self.merged(1, [self.entry(name) for name in names if not name.endswith("s")])
        lists = self.merged(2, [self.entry(name) for name in names if name.endswith("s")])
        return self.message([lists, context] if self.chance() else [context, lists])


@pytest.mark.parametrize("odd", [0, 0.003, 0.3])
def test_any_valid_encoding_is_read_as_protobuf_reads_it(odd):
    for seed in range(30):
        writer = Writer(seed, odd)
        messages = [writer.record() for _ in range([1, 5, 120][seed % 3])]
        # With no value and an unknown field, a record is taken for another kind of message.
        messages = [
            each for each in messages if odd == 0 or re.search(r"[\d']", str([*by_protobuf(each).values()]))
        ]
        assert not messages or decoded(messages) == list(map(by_protobuf, messages)), seed


def test_an_entry_with_an_unknown_field_or_no_key_counts():
    value = field(2, field(3, b"\x08\x07"))
    message = field(1, field(1, field(1, b"i") + b"\x38\x05" + value) + field(1, value))
    schema = pa.schema({"i": pa.int64(), "": pa.int64()})
    assert decoded([message, b""], schema) == [{"i": 7, "": 7}, {"i": None, "": None}]


@pytest.mark.parametrize("copies", [1, 60])
def test_a_mangled_message_is_refused_or_read_as_protobuf_reads_it(copies):
    whole = example(i=[1, 300, -1], f=[0.5], b=[b"ab", b""]) + feature_lists(fs=[[1.0], [2.0, 3.0]])
    draw, compared = random.Random(copies), 0
    for _ in range(400):
        message = bytearray(whole)
        message[draw.randrange(len(whole))] = draw.choice([0, 1, 2, 8, 10, 18, 26, 127, 128, 255])
        message = bytes(message[: draw.choice([None, None, draw.randrange(len(whole))])])
        try:
            row = decoded([whole] * (copies - 1) + [message])[-1]
        except framing.BadRecord as bad:
            assert bad.row == copies - 1
            continue
        try:
            expected = by_protobuf(message)
        except DecodeError:  # Damage under a key that is not read goes unseen.
            assert None in (row["i"], row["f"], row["b"], row["fs"])
            continue
        # The runtime drops a whole entry that has an unknown field, and we keep what is known of it.
        kept = [name for name in SCHEMA.names if expected[name] is not None]
        assert repr([row[name] for name in kept]) == repr([expected[name] for name in kept])
        compared += 1
    assert compared > 50


VALUES = {
    "b": st.binary(max_size=200),
    "f": st.floats(width=32, allow_nan=False),
    "i": st.integers(-(2**63), 2**63 - 1),
}


def cells(name):
    lists = st.none() | st.lists(VALUES[name[0]], max_size=4)
    return st.none() | st.lists(lists, max_size=3) if name.endswith("s") else lists


@given(st.lists(st.fixed_dictionaries({name: cells(name) for name in SCHEMA.names}), min_size=2, max_size=5))
def test_protobuf_reads_what_we_write(rows):
    data = bytes(encode(pa.RecordBatch.from_pylist(rows, SCHEMA).slice(1), SCHEMA))
    bounds = framing.boundaries(data).tolist()
    messages = [data[start + 12 : end - 4] for start, end in itertools.pairwise(bounds)]
    assert framed(*messages) == data
    assert list(map(by_protobuf, messages)) == decoded(messages) == rows[1:]
