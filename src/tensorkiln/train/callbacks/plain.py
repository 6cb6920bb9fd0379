"""Writes plain Python values as JSON and arrays, and reads them back. Reading runs no code."""

import builtins
import collections
import hashlib
import json
import pathlib
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensorkiln.dtypes import dtype_name, dtype_named

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_FACTORIES = (list, set, dict, int, float)
_MUTABLE = (list, set, dict, collections.deque)
_VARIABLES = (keras.Variable, tf.Variable)
HOLDERS = (*_VARIABLES, random.Random, np.random.RandomState, np.random.Generator)
"""Only their content is encoded, so `overwrite` needs one to put it into."""


@dataclass(frozen=True)
class Encoded:
    text: str
    """JSON. It is equal for equal values."""
    arrays: Mapping[str, np.ndarray]
    """By the digest of their content. They are not copies."""


class _NotPlainError(Exception):
    pass


def encode(value: Any) -> Encoded | None:
    """Encodes a plain value, or what a variable or a random generator holds. Returns None for anything else."""
    arrays: dict[str, np.ndarray] = {}
    try:
        return Encoded(json.dumps(_outline(_content(value), arrays)), arrays)
    except (_NotPlainError, RecursionError):
        return None


def decode(text: str, arrays: Mapping[str, np.ndarray]) -> Any:
    return _value(json.loads(text), arrays)


def overwrite(target: Any, value: Any) -> bool:
    """Gives an object the content that was encoded from one like it. Returns False if it cannot take that."""
    if (
        isinstance(target, _VARIABLES)
        and isinstance(value, np.ndarray)
        and tuple(target.shape) == value.shape
    ):
        target.assign(value)
    elif isinstance(target, random.Random):
        target.setstate(value)
    elif isinstance(target, np.random.RandomState):
        target.set_state(value)
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = value
    elif type(target) is not type(value):
        return False
    elif isinstance(target, np.ndarray) and target.flags.writeable and target.shape == value.shape:
        target[...] = value
    elif isinstance(target, _MUTABLE):
        target.clear()
        (target.update if isinstance(target, set | dict) else target.extend)(value)
    else:
        return False
    return True


def _content(value: Any) -> Any:
    if isinstance(value, _VARIABLES):
        return np.asarray(value.numpy())
    if type(value) is random.Random:
        return value.getstate()
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    return value.bit_generator.state if isinstance(value, np.random.Generator) else value


def _outline(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    def each(items: Any) -> list[Any]:
        return [_outline(item, arrays) for item in items]

    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _SEQUENCES.values():
        items = each(value)
        return [kind.__name__, sorted(items, key=json.dumps) if kind in (set, frozenset) else items]
    if kind in _MAPPINGS.values():
        return [kind.__name__, each(value), each(value.values())]
    if kind is collections.defaultdict and value.default_factory in _FACTORIES:
        return ["defaultdict", each(value), each(value.values()), value.default_factory.__name__]
    if kind is collections.deque:
        return ["deque", each(value), value.maxlen]
    if kind is bytes:
        return ["bytes", value.hex()]
    if isinstance(value, pathlib.Path):
        return ["path", str(value)]
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value) and value.dtype.is_numpy_compatible:
        return ["tensor", _outline(np.asarray(value), arrays)]
    if isinstance(value, np.generic) and (name := dtype_name(value.dtype, "biufcSUmM")):
        return ["scalar", name, value.tobytes().hex()[: 2 * value.dtype.itemsize]]
    if kind is np.ndarray and value.dtype == object:
        return ["objects", each(value.flat), value.shape]
    if kind is np.ndarray and (name := dtype_name(value.dtype, "biufcSUmM")):
        raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        key = hashlib.sha256(raw.data).hexdigest()[:32]
        arrays[key] = raw
        return ["array", key, name, value.shape]
    raise _NotPlainError


def _value(outline: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    def each(items: list[Any]) -> list[Any]:
        return [_value(item, arrays) for item in items]

    match outline:
        case [kind, items] if kind in _SEQUENCES:
            return _SEQUENCES[kind](each(items))
        case [kind, keys, values] if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(zip(each(keys), each(values), strict=True)))
        case ["defaultdict", keys, values, factory] if getattr(builtins, factory) in _FACTORIES:
            pairs = zip(each(keys), each(values), strict=True)
            return collections.defaultdict(getattr(builtins, factory), pairs)
        case ["deque", items, most]:
            return collections.deque(each(items), most)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["path", text]:
            return pathlib.Path(text)
        case ["tensor", array]:
            return tf.constant(_value(array, arrays))
        case ["scalar", name, digits]:
            return np.ndarray((), dtype_named(name), bytes.fromhex(digits))[()]
        case ["objects", items, shape]:
            return np.fromiter(each(items), object, len(items)).reshape(shape)
        case ["array", key, name, shape]:
            return arrays[key].view(dtype_named(name)).reshape(shape).copy()
        case ["rows", key]:
            return arrays[key]
    return outline
