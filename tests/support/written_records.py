"""A table of every type that TFRecords hold, and protobuf's own reading of records."""

import datetime
import os
import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import tensorflow as tf
from paths import FIXTURES

FROZEN = FIXTURES / "tfrecords-v1"
EVERY_TYPE = pa.table(
    {
        "long": [-(2**63), None, 2**63 - 1],
        "byte": pa.array([-128, 0, None], pa.int8()),
        "unsigned": pa.array([2**64 - 1, None, 1], pa.uint64()),
        "flag": [True, None, False],
        "float": pa.array([0.1, None, float("-inf")], pa.float32()),
        "half": pa.array(np.array([0.5, 1, 2], np.float16)),
        "a.b é": ["né", "", None],
        "binary": [b"text", b"", None],
        "day": [datetime.date(1969, 12, 31), None, datetime.date(2024, 2, 29)],
        "instant": pa.array([1, None, 1_700_000_000_000_001], pa.timestamp("us", "Asia/Tokyo")),
        "clock": pa.array([-1, 2, None], pa.timestamp("ms")),
        "span": pa.array([5, None, -5], pa.duration("s")),
        "price": pa.array([Decimal("12345678901234567890.12"), None, Decimal("-0.01")], pa.decimal128(22, 2)),
        "nothing": [None, None, None],
        "one": [[1], [2], [3]],
        "some": [[], None, ["a", ""]],
        "pair": pa.array([[1, 2], None, [3, 4]], pa.list_(pa.float32(), 2)),
        "nested": [[[True], [], None], [], None],
    }
)


def names_in(folder):
    """All but those that spell the schema."""
    names = os.listdir(folder) if isinstance(folder, Path) else folder.sizes()
    return sorted(name for name in names if not re.match(r"_tensorkiln\.\d", name))


LEAVES = {"b": pa.binary(), "f": pa.float32(), "i": pa.int64()}
SCHEMA = pa.schema(
    [(name + end, pa.list_(leaf)) for name, leaf in LEAVES.items() for end in ("", "é" * 70)]
    + [(name + "s", pa.list_(pa.list_(leaf))) for name, leaf in LEAVES.items()]
)


def by_protobuf(message, names=SCHEMA.names):
    def values(feature):
        kind = feature.WhichOneof("kind")
        return kind and list(getattr(feature, kind).value)

    record = tf.train.SequenceExample.FromString(message)
    context = {name: values(each) for name, each in record.context.feature.items()}
    lists = {name: [*map(values, each.feature)] for name, each in record.feature_lists.feature_list.items()}
    return dict.fromkeys(names) | context | lists
