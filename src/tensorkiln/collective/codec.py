"""Messages that hold only data, for peers that cannot prove who they are. Reading one runs none of their code."""

import json
import math
import struct
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tensorkiln.data.columns.dtypes import dtype_name, dtype_named
from tensorkiln.data.sources.tables import pack, unpack
from tensorkiln.errors import PeerLostError, WorkerError

_SIZE = struct.Struct("!Q")
_KINDS = "biufcSUmM"
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


class DataCodec:
    """A message is JSON, followed by the bytes of its arrays."""

    def __init__(self, records: Iterable[type] = ()) -> None:
        """`records` are the only classes whose instances may travel. They go as their attributes."""
        self._records = {record.__name__: record for record in records}

    def dumps(self, value: Any) -> bytes:
        blobs: list[Any] = []
        outline = self._outline(value, blobs)
        head = json.dumps([outline, [len(blob) for blob in blobs]]).encode()
        return b"".join([_SIZE.pack(len(head)), head, *blobs])

    def loads(self, message: Any) -> Any:
        try:
            view = memoryview(message)
            end = _SIZE.size + _SIZE.unpack_from(view)[0]
            outline, sizes = json.loads(bytes(view[_SIZE.size : end]))
            blobs = []
            for size in sizes:
                blobs.append(view[end : end + size])
                end += size
            if end != len(view):
                raise ValueError("its length is wrong")
            return self._value(outline, blobs)
        except Exception as error:  # whatever the bytes make a parser raise
            raise PeerLostError(f"a peer's message cannot be read ({repr(error)[:200]})") from None

    def _outline(self, value: Any, blobs: list[Any]) -> Any:
        def blob(content: Any) -> int:
            blobs.append(content)
            return len(blobs) - 1

        def each(items: Iterable[Any]) -> list[Any]:
            return [self._outline(item, blobs) for item in items]

        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
            if value.dtype == object:
                return {"objects": [value.shape, each(value.flat)]}
            name, raw = _dtype_name(value.dtype), np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return {
                "array" if isinstance(value, np.ndarray) else "scalar": [name, value.shape, blob(raw.data)]
            }
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list):
            return each(value)
        if self._records.get(type(value).__name__) is type(value):
            return {"record": [type(value).__name__, list(vars(value)), each(vars(value).values())]}
        if isinstance(value, Mapping):
            return {"counter" if isinstance(value, Counter) else "dict": [each(value), each(value.values())]}
        for tag, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                return {tag: each(value)}
        if isinstance(value, bytes | bytearray | memoryview):
            return {"bytes": blob(bytes(value))}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, np.dtype):
            return {"dtype": _dtype_name(value)}
        if isinstance(value, pa.Array):
            return {"arrow": blob(pack(pa.record_batch([value], ["values"])))}
        raise _refusal(f"A {type(value).__name__}")

    def _value(self, outline: Any, blobs: list[memoryview]) -> Any:
        if isinstance(outline, list):
            return [self._value(item, blobs) for item in outline]
        if not isinstance(outline, dict):
            return outline
        ((tag, content),) = outline.items()
        match tag:
            case "array" | "scalar":
                name, shape, number = content
                array = np.frombuffer(blobs[number], _dtype(name)).reshape(shape).copy()
                return array if tag == "array" else array[()]
            case "objects":
                shape, items = content
                return np.fromiter(self._value(items, blobs), object, math.prod(shape)).reshape(shape)
            case "record":
                name, fields, values = content
                record: Any = object.__new__(self._records[name])
                vars(record).update(zip(fields, self._value(values, blobs), strict=True))
                return record
            case "dict" | "counter":
                pairs = dict(zip(*self._value(content, blobs), strict=True))
                return pairs if tag == "dict" else Counter(pairs)
            case "bytes":
                return bytes(blobs[content])
            case "complex":
                return complex(*content)
            case "dtype":
                return _dtype(content)
            case "arrow":
                batch = unpack(bytes(blobs[content]))
                batch.validate(full=True)
                return batch.column(0)
        return _COLLECTIONS[tag](self._value(content, blobs))


def _dtype_name(dtype: np.dtype) -> str:
    if name := dtype_name(dtype, _KINDS):
        return name
    raise _refusal(f"An array of {dtype}")


def _dtype(name: str) -> np.dtype:
    dtype = dtype_named(name)
    if not dtype_name(dtype, _KINDS):
        raise ValueError(f"{name} is no type of plain values")
    return dtype


def _refusal(what: str) -> WorkerError:
    return WorkerError(
        f"{what} cannot be sent to the other nodes: on a joined cluster only data travels. Use numbers, "
        "strings, bytes, NumPy arrays, and lists, tuples, sets and dicts of those."
    )
