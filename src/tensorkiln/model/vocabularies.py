"""Sets and reads a lookup's vocabulary. A large one goes by way of a file, and is never made a list."""

import codecs
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from tensorkiln.data.vocabulary.arrays import MANY_TOKENS, Tokens
from tensorkiln.data.vocabulary.tables import lookup_in, special_tokens, token_array, tokens_of
from tensorkiln.storage import TemporaryFolder


class _Filed(NamedTuple):
    table: Any
    """TensorFlow's. If the layer has another by now, its vocabulary has been set anew."""
    tokens: pa.Array
    files: TemporaryFolder
    """An export copies the file, so it must last as long as the layer."""


_filed: "weakref.WeakKeyDictionary[Any, _Filed]" = weakref.WeakKeyDictionary()


def vocabulary_of(layer: Any) -> Tokens:
    if filed := _filed_in(layer):
        return Tokens(_plain(special_tokens(layer)), filed.tokens)
    tokens = _plain(tokens_of(layer, include_special_tokens=False))
    kind = pa.int64() if isinstance(layer, keras.layers.IntegerLookup) else pa.large_string()
    return Tokens(_plain(special_tokens(layer)), pa.array(tokens, kind))


def set_vocabulary(layer: Any, tokens: pa.Array, idf: list[float] | None = None) -> None:
    """Takes text or integers, without the special tokens."""
    if filed := _filed_in(layer):
        if filed.tokens.equals(tokens):
            return
        tf.raw_ops.DestroyResourceOp(resource=filed.table.resource_handle)  # it would stay for ever
        del _filed[layer]
    if len(tokens) < MANY_TOKENS or idf is not None or not _are_lines(layer, tokens):
        set_tokens(layer, tokens.to_pylist(), idf)
        return
    files = TemporaryFolder()
    for first in range(0, len(tokens), MANY_TOKENS):
        lines = "".join(f"{token}\n" for token in tokens[first : first + MANY_TOKENS].to_pylist())
        files.append("vocabulary.txt", lines.encode())
    pa.default_memory_pool().release_unused()
    layer.set_vocabulary(str(files["vocabulary.txt"]))
    _filed[layer] = _Filed(lookup_in(layer).lookup_table, tokens, files)


def set_tokens(layer: Any, tokens: list[Any], idf: list[float] | None = None) -> None:
    """Sets a lookup's vocabulary. The tokens may start with the special ones."""
    if isinstance(layer, keras.layers.IntegerLookup):
        layer.set_vocabulary(np.array(tokens, np.int64), idf_weights=idf)
        return
    special = special_tokens(layer)
    first = len(special) if tokens[: len(special)] == special else 0
    # Keras reads a table in the layer's encoding, but would write it in UTF-8.
    layer.set_vocabulary(token_array([*tokens[:first], *encoded(layer, tokens[first:])]), idf_weights=idf)


def encoded(layer: Any, tokens: Sequence[Any]) -> list[Any]:
    """Tokens as the layer's table holds them, and as they are counted."""
    lookup = lookup_in(layer)
    return [token.encode(lookup.encoding) if isinstance(token, str) else token for token in tokens]


def encoded_array(layer: Any, tokens: pa.Array) -> pa.Array:
    if tokens.type == pa.int64():
        return tokens
    kind = pa.large_binary()
    return tokens.cast(kind) if is_utf8(layer) else pa.array(encoded(layer, tokens.to_pylist()), kind)


def is_utf8(layer: Any) -> bool:
    return codecs.lookup(lookup_in(layer).encoding).name == "utf-8"


def _filed_in(layer: Any) -> _Filed | None:
    filed = _filed.get(layer)
    return filed if filed and filed.table is lookup_in(layer).lookup_table else None


def _are_lines(layer: Any, tokens: pa.Array) -> bool:
    """Whether TensorFlow reads each token back from a line of a UTF-8 file."""
    if tokens.type == pa.int64():
        return True
    return is_utf8(layer) and not pc.any(pc.match_substring_regex(tokens, r"^$|[\n\r\x00]")).as_py()


def _plain(tokens: Sequence[Any]) -> list[Any]:
    return [token.item() if isinstance(token, np.generic) else token for token in tokens]
