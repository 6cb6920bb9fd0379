import enum
import pickle
import struct
from collections import Counter
from dataclasses import dataclass

import ml_dtypes
import msgpack
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tensorkiln.cluster.net.codec import decode, encode
from tensorkiln.cluster.policy import Cause, Failure, RestartsSpentError
from tensorkiln.errors import ClusterError, DataError, PeerLostError, WorkerError
from tensorkiln.messages import SENDABLE

ATOMS = st.integers() | st.text() | st.binary() | st.booleans() | st.none()
VALUES = st.recursive(
    ATOMS
    | st.floats()
    | st.complex_numbers()
    | arrays.arrays(
        arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
    ),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(ATOMS | st.tuples(ATOMS), inner)
    ),
    max_leaves=8,
)


@given(VALUES)
def test_data_comes_back_as_it_was_sent(value):
    with np.printoptions(floatmode="unique"):
        assert repr(decode(encode(value))) == repr(value)


def test_the_rarer_kinds_of_data():
    values = [
        np.array([[b"a"], [None]], object),
        *(np.ones(2, ml_dtypes.bfloat16), np.arange(6).reshape(2, 3).T, np.float64(0.1), np.dtype("int8")),
        *(
            Counter("aab"),
            {1},
            frozenset({2}),
            2**200,
            -(2**63) - 1,
            "\udc80",
            Failure(Cause.ERROR, "no", DataError),
        ),
    ]
    assert repr(decode(encode(values))) == repr(values)
    lists = pa.array([["a"], None, ["b", None]])[1:]
    assert decode(encode(lists)) == lists


def test_subclasses_arrive_as_their_plain_base():
    class Level(enum.IntEnum):
        HIGH = 3

    values = [Level.HIGH, np.str_("a"), np.bytes_(b"b"), bytearray(b"c"), RestartsSpentError("spent")]
    assert repr(decode(encode(values))) == repr([3, "a", b"b", b"c", ClusterError("spent")])


@dataclass
class Unlisted:
    value: int


def framed(items, raw=b""):
    head = msgpack.packb([msgpack.ExtType(0, items[0].encode()), *items[1:]])
    return struct.pack("!QQ", len(head), len(raw)) + head + raw


def test_only_listed_classes_travel_and_a_pickle_is_not_read(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(SENDABLE, f"{__name__}.Unlisted", Unlisted)
        unlisted = encode(Unlisted(3))
        assert decode(unlisted) == Unlisted(3)
    with pytest.raises(WorkerError, match="Unlisted cannot be sent"):
        encode([Unlisted(3)])
    assert decode(framed(["array", "<i8", [1], 0, 8, False], bytes(8))) == [0]
    pointers = framed(["array", "O", [1], 0, 8, False], bytes(8))
    code = framed(["tensorkiln.spark.code.PackagedFunction", {"pickled": b""}])
    for message in (unlisted, pickle.dumps([1]), encode(b"cut")[:-1], pointers, code, b""):
        with pytest.raises(PeerLostError, match="cannot be read"):
            decode(message)
