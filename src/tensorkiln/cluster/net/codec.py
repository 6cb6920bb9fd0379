"""Encodes messages as MessagePack. They hold only data, so reading one runs none of its sender's code."""

import enum
import importlib
import math
import struct
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from tensorkiln import errors
from tensorkiln.dtypes import dtype_name, dtype_named
from tensorkiln.errors import PeerLostError, TensorkilnError, WorkerError
from tensorkiln.messages import SENDABLE

_SIZES = struct.Struct("!QQ")
_PLAIN_KINDS = "biufcSUmM"
_ERRORS = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type)}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_ANY_TEXT = {"unicode_errors": "surrogatepass"}


def encode(value: Any) -> bytes:
    """Arrays follow the MessagePack as raw bytes, which saves copies and lifts its limit of 4 GiB."""
    arrays: list[np.ndarray] = []
    size = 0

    def place(raw: np.ndarray) -> list[int]:
        nonlocal size
        arrays.append(raw)
        size += raw.size
        return [size - raw.size, size]

    head = msgpack.packb(value, default=lambda each: _lowered(each, place), strict_types=True, **_ANY_TEXT)
    return b"".join([_SIZES.pack(len(head), size), head, *(raw.data for raw in arrays)])


def decode(message: Any, may_import: bool = False) -> Any:
    """`may_import` is for a peer that has proved itself, whose classes of ours may be new to this process."""
    try:
        view = memoryview(message)
        head_size, size = _SIZES.unpack_from(view)
        head, arrays = view[_SIZES.size :][:head_size], view[_SIZES.size + head_size :]
        if len(arrays) != size:
            raise ValueError("its length is wrong")
        return msgpack.unpackb(
            head,
            list_hook=lambda items: _raised(items, arrays, may_import),
            strict_map_key=False,
            **_ANY_TEXT,
        )
    except Exception as error:  # whatever the bytes make a parser raise
        raise PeerLostError(f"a peer's message cannot be read ({repr(error)[:200]})") from None


def _tagged(tag: str, *content: Any) -> list[Any]:
    return [msgpack.ExtType(0, tag.encode()), *content]


def _lowered(value: Any, place: Any) -> Any:
    """Turns a value that MessagePack lacks into one that it has."""
    kind = type(value)
    if SENDABLE.get(name := f"{kind.__module__}.{kind.__qualname__}") is kind:
        return _tagged(name, value.value if isinstance(value, enum.Enum) else vars(value))
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
        if value.dtype == object:
            return _tagged("objects", list(value.shape), value.ravel().tolist())
        dtype, raw = _dtype_name(value.dtype), np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return _tagged("array", dtype, list(value.shape), *place(raw), isinstance(value, np.generic))
    for tag, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return _tagged(tag, *value)
    if isinstance(value, Mapping):
        return _tagged("counter", dict(value)) if isinstance(value, Counter) else dict(value)
    if isinstance(value, int):
        return _tagged("integer", hex(value))
    if isinstance(value, str):
        return str.__str__(value)
    base: Any
    for base in (list, bytes, float):
        if isinstance(value, base):
            return base(value)
    if isinstance(value, complex):
        return _tagged("complex", value.real, value.imag)
    if isinstance(value, np.dtype):
        return _tagged("dtype", _dtype_name(value))
    if isinstance(value, TensorkilnError):
        return _tagged("error", kind, str(value))
    if isinstance(value, type) and issubclass(value, TensorkilnError):
        return _tagged(
            "error class", next(base.__name__ for base in value.__mro__ if base in _ERRORS.values())
        )
    if kind.__module__.startswith("pyarrow"):
        import pyarrow as pa  # not at the top: a node that has no rows starts without it

        if isinstance(value, pa.Array):
            batch, sink = pa.record_batch([value], ["values"]), pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            return _tagged("arrow", np.frombuffer(sink.getvalue(), np.uint8))
    raise _refusal(f"A {kind.__name__}")


def _raised(items: list[Any], arrays: memoryview, may_import: bool) -> Any:
    """The reverse of `_lowered`, for each list that is read."""
    if not items or not isinstance(items[0], msgpack.ExtType):
        return items
    tag, content = items[0].data.decode(), items[1:]
    match tag, content:
        case "array", [dtype, shape, start, end, is_scalar]:
            array = np.frombuffer(arrays[start:end], _dtype(dtype)).reshape(shape).copy()
            return array[()] if is_scalar else array
        case "objects", [shape, values]:
            return np.fromiter(values, object, math.prod(shape)).reshape(shape)
        case "counter", [counts]:
            return Counter(counts)
        case "integer", [digits]:
            return int(digits, 16)
        case "complex", [real, imaginary]:
            return complex(real, imaginary)
        case "dtype", [dtype]:
            return _dtype(dtype)
        case "error", [kind, text] if kind in _ERRORS.values():
            return kind(text)
        case "error class", [name]:
            return _ERRORS[name]
        case "arrow", [stream]:
            import pyarrow as pa

            batch = pa.ipc.open_stream(pa.py_buffer(stream)).read_next_batch()
            batch.validate(full=True)
            return batch.column(0)
        case _, _ if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](content)
    if may_import and tag not in SENDABLE and tag.startswith("tensorkiln."):
        importlib.import_module(tag.rpartition(".")[0])
    kind, (state,) = SENDABLE[tag], content
    if issubclass(kind, enum.Enum):
        return kind(state)
    record: Any = object.__new__(kind)
    vars(record).update(state)
    return record


def _dtype_name(dtype: np.dtype) -> str:
    if name := dtype_name(dtype, _PLAIN_KINDS):
        return name
    raise _refusal(f"An array of {dtype}")


def _dtype(name: str) -> np.dtype:
    dtype = dtype_named(name)
    if not dtype_name(dtype, _PLAIN_KINDS):
        raise ValueError(f"{name} is no type of plain values")
    return dtype


def _refusal(what: str) -> WorkerError:
    return WorkerError(
        f"{what} cannot be sent to the other nodes: only data travels between them. Use numbers, "
        "strings, bytes, NumPy arrays, and lists, tuples, sets and dicts of those."
    )
