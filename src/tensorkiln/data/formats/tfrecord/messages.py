"""Parses with protobuf's runtime what `wire` cannot: unusual encodings, and doubtful records."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa

from tensorkiln.data.formats.tfrecord.framing import BadRecord, Records
from tensorkiln.data.formats.tfrecord.wire import Spans, contents

NO_EXAMPLE = (
    "is neither an Example nor a SequenceExample. Name only the files of those, for example with a glob."
)
# Each message's fields, numbered from 1. An Example is a SequenceExample with only a context. Maps are spelled
# out as lists of entries, because protobuf's runtime drops a map entry that has an unknown field.
_MESSAGES = {
    "Record": ["Features", "FeatureLists"],
    "Features": ["repeated FeatureEntry"],
    "FeatureEntry": ["bytes", "Feature"],
    "FeatureLists": ["repeated FeatureListEntry"],
    "FeatureListEntry": ["bytes", "FeatureList"],
    "FeatureList": ["repeated Feature"],
    "Feature": ["BytesList", "FloatList", "Int64List"],
    "BytesList": ["repeated bytes"],
    "FloatList": ["repeated float"],
    "Int64List": ["repeated int64"],
}


def regular(records: Records) -> Records:
    from google.protobuf.message import DecodeError

    record_class, rewritten = _record_class(), []
    for row, (start, end) in enumerate(zip(*records.spans, strict=True)):
        try:
            record = record_class.FromString(records.data[start:end].tobytes())
        except DecodeError:
            raise BadRecord(row, NO_EXAMPLE) from None
        record.DiscardUnknownFields()
        rewritten.append(record.SerializeToString())
    data, offsets = contents(
        pa.array([*rewritten, b"\0"], pa.large_binary())
    )  # NumPy can't take from nothing.
    return Records(data, Spans(np.array(offsets[:-2]), np.array(offsets[1:-1])))


def is_example(message: bytes) -> bool:
    """Returns whether the bytes are an Example. Other messages parse too, so one with no value must have only keys."""
    from google.protobuf.message import DecodeError

    try:
        record = _record_class().FromString(message)
    except DecodeError:
        return False
    context, lists = record.field1.field1, record.field2.field1
    features = [
        *(entry.field2 for entry in context),
        *(step for entry in lists for step in entry.field2.field1),
    ]
    if any(feature.WhichOneof("kind") for feature in features):
        return True
    size = record.ByteSize()
    record.DiscardUnknownFields()
    # A key that starts with a control character is a message, as in a list of Examples.
    return record.ByteSize() == size and not any(b"" < entry.field1 < b" " for entry in (*context, *lists))


@functools.cache
def _record_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="record.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, words in enumerate(map(str.split, fields), 1):
            field = message.field.add(name=f"field{number}", number=number)
            field.label = field.LABEL_REPEATED if words[0] == "repeated" else field.LABEL_OPTIONAL
            if words[-1] in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{words[-1]}"
            else:
                field.type = getattr(field, f"TYPE_{words[-1].upper()}")
            if name == "Feature":
                field.oneof_index = 0
        if name == "Feature":
            message.oneof_decl.add(name="kind")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Record"))
