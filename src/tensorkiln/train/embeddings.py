"""Follows each lookup's indices through the traced model, to the Embedding layers that they select from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.errors import ModelError
from tensorkiln.model.graphs import hooked, trace, upstream
from tensorkiln.model.layers import LOOKUPS, watching_adaptables

_KEEPS_VALUES = {"Identity", "Reshape", "Squeeze", "ExpandDims", "Cast", "StridedSlice", "EnsureShape"}
_HIDES_VALUES = {"Shape", "NotEqual"}  # a mask is `indices != 0`


@dataclass(frozen=True)
class LookupUse:
    lookup: Any
    embeddings: list[Any]
    has_other_uses: bool


def lookup_uses(forward: Callable[[Any], Any], signature: Any) -> list[LookupUse]:
    uses: list[LookupUse] = []

    def look(arrays: Any) -> None:
        indices: dict[Any, Any] = {}
        embedded: list[tuple[Any, Any, Any]] = []

        def on_lookup(layer: Any, inputs: Any, proceed: Any) -> Any:
            output = proceed()
            if isinstance(layer, LOOKUPS):
                output = tf.nest.map_structure(tf.identity, output, expand_composites=True)
                indices[tf.nest.flatten(output, expand_composites=True)[0].op] = layer
            return output

        def on_embedding(original: Any, layer: Any, inputs: Any) -> Any:
            output = original(layer, inputs)
            source = tf.nest.flatten(inputs, expand_composites=True)[0].op
            while source not in indices and source.type in _KEEPS_VALUES:
                source = source.inputs[0].op
            if source in indices:
                embedded.append(
                    (indices[source], layer, tf.nest.flatten(output, expand_composites=True)[0].op)
                )
            return output

        with watching_adaptables(on_lookup), hooked(keras.layers.Embedding, "call", on_embedding):
            outputs = forward(arrays)
        ends = {operation for _, _, operation in embedded}
        behind = upstream([outputs], lambda operation: operation in ends or operation.type in _HIDES_VALUES)
        uses.clear()
        for lookup in {id(layer): layer for layer in indices.values()}.values():
            embeddings = list(
                {id(layer): layer for source, layer, _ in embedded if source is lookup}.values()
            )
            uses.append(
                LookupUse(lookup, embeddings, any(op in behind for op in indices if indices[op] is lookup))
            )

    trace(look, signature)
    return uses


def require_room(uses: list[LookupUse]) -> None:
    """On a GPU, an index beyond the table silently gives zeros."""
    for use in uses:
        for embedding in use.embeddings:
            size = use.lookup.vocabulary_size()
            if use.lookup.get_config()["output_mode"] == "int" and size > embedding.input_dim:
                raise ModelError(
                    f"Layer {use.lookup.name!r} has {size:,} tokens, but Embedding {embedding.name!r} has room "
                    f"for {embedding.input_dim:,}. Give the lookup max_tokens=N and the Embedding input_dim=N: "
                    "vocabulary_size() is not known yet when `build` runs."
                )
