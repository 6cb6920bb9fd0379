"""Passes tokens into and out of Keras's lookup layers unchanged.

Keras passes them through NumPy's fixed-width strings, which take tokens x the longest token, and drop trailing NULs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np


def token_array(tokens: Sequence[Any]) -> np.ndarray:
    """Makes an array that Keras's `set_vocabulary` takes as it is."""
    is_text = all(isinstance(token, str | bytes) for token in tokens)
    return np.array(list(tokens), object if is_text else None)


def lookup_in(layer: Any) -> Any:
    """Finds the layer that holds the table: a lookup itself, or the one within a TextVectorization. Else None."""
    members = (layer, *getattr(layer, "__dict__", {}).values())
    return next((member for member in members if hasattr(member, "lookup_table")), None)


def special_tokens(layer: Any) -> list[Any]:
    """Returns the mask and out-of-vocabulary tokens at the start of a lookup's vocabulary."""
    lookup = lookup_in(layer)
    has_mask = lookup.mask_token is not None and lookup.output_mode == "int"
    return [lookup.mask_token] * has_mask + [lookup.oov_token] * lookup.num_oov_indices


def raw_tokens_of(layer: Any) -> list[Any]:
    """Returns the token of each index after the special ones, as the table holds it: bytes or an integer."""
    lookup = lookup_in(layer)
    if not lookup.lookup_table.size():
        return []
    keys, values = (tensor.numpy() for tensor in lookup.lookup_table.export())
    tokens, indices = (values, keys) if lookup.invert else (keys, values)
    return tokens[np.argsort(indices)].tolist()


def tokens_of(layer: Any, include_special_tokens: bool = True) -> list[Any]:
    """Returns the vocabulary as `layer.get_vocabulary` would, but with every token whole."""
    lookup = lookup_in(layer)
    tokens = [t.decode(lookup.encoding) if isinstance(t, bytes) else t for t in raw_tokens_of(lookup)]
    return special_tokens(lookup) + tokens if include_special_tokens else tokens
