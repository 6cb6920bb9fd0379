"""Makes a model's counting layers (multi_hot, count, tf_idf) skip the marker with which their lists are padded."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.data.columns.markers import MARKABLE, marker
from tensorkiln.layers import ShardedEmbedding
from tensorkiln.model.keras_hooks import hooked, own_method, set_own_method
from tensorkiln.model.layers import all_layers
from tensorkiln.model.vocabularies import encoded, vocabulary_of

TOKEN_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
ENCODERS = (*TOKEN_LOOKUPS, keras.layers.Hashing, keras.layers.CategoryEncoding)
_is_hooked = False


def counts(layer: Any) -> bool:
    """Whether the layer makes one result of a list's items, as a ShardedEmbedding with a combiner does too."""
    if isinstance(layer, ShardedEmbedding):
        return layer.combiner is not None
    return isinstance(layer, ENCODERS) and layer.output_mode in ("multi_hot", "count", "tf_idf")


def takes_markers(layer: Any, inputs: Any) -> bool:
    """Whether this call drops markers, or hands them on in the place of their indices."""
    is_list = isinstance(inputs, tf.Tensor) and (inputs.shape.rank or 0) > 1 and inputs.dtype.name in MARKABLE
    if isinstance(layer, ShardedEmbedding):
        return is_list and counts(layer)
    return is_list and layer.output_mode != "one_hot" and not getattr(layer, "invert", False)


def skip_markers(model: Any, skips: bool) -> None:
    """Turns the skipping on or off for this model alone. Its config and its weights stay as they are."""
    for layer in all_layers(model):
        call = own_method(layer, "call")
        if skips and not isinstance(call, _SkippingCall):
            set_own_method(layer, "call", _SkippingCall(layer, call))
        elif not skips and isinstance(call, _SkippingCall):
            set_own_method(layer, "call", call.replaced)


class _SkippingCall:
    """Wraps a layer's `call` so that Keras's encoders skip markers, even those that the layer has yet to make."""

    def __init__(self, layer: Any, replaced: Callable[..., Any] | None) -> None:
        functools.update_wrapper(self, layer.call, updated=())
        self._layer, self.replaced = layer, replaced

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        call = self.replaced or functools.partial(type(self._layer).call, self._layer)
        with contextlib.nullcontext() if _is_hooked else _skipping():
            return call(*arguments, **keywords)


@contextlib.contextmanager
def _skipping() -> Iterator[None]:
    global _is_hooked
    with hooked("lookup", _look_up), hooked("hashing", _hash), hooked("category_encoding", _encode):
        _is_hooked = True
        try:
            yield
        finally:
            _is_hooked = False


def _look_up(original: Any, layer: Any, inputs: Any) -> Any:
    if not takes_markers(layer, inputs):
        return original(layer, inputs)
    is_item, stand_in = _is_item(inputs), layer.mask_token
    if stand_in is None and not layer.num_oov_indices:  # it refuses what it does not know
        with tf.init_scope():
            stand_in = next(iter(encoded(layer, vocabulary_of(layer).array[:1].to_pylist())), None)
    tokens = inputs if stand_in is None else tf.where(is_item, inputs, tf.constant(stand_in, inputs.dtype))
    if not counts(layer):
        return _marked(is_item, original(layer, tokens))
    if layer.mask_token is not None:
        return original(layer, tokens)

    # With no mask token, a lookup has the same indices in every mode.
    mode, layer.output_mode = layer.output_mode, "int"
    try:
        indices = _marked(is_item, original(layer, tokens))
    finally:
        layer.output_mode = mode
    with tf.init_scope():
        width = layer.max_tokens if layer.pad_to_max_tokens else layer.vocabulary_size()
    counted = _counted(layer, indices, width, "int64")
    if mode != "tf_idf":
        return counted
    return keras.ops.multiply(keras.ops.cast(counted, layer.idf_weights_const.dtype), layer.idf_weights_const)


def _hash(original: Any, layer: Any, inputs: Any) -> Any:
    if not takes_markers(layer, inputs):
        return original(layer, inputs)
    if not counts(layer):
        return _marked(_is_item(inputs), original(layer, inputs))
    to_bins = keras.layers.Hashing(layer.num_bins, layer.mask_value, layer.salt, name="bins")
    return _counted(layer, _marked(_is_item(inputs), original(to_bins, inputs)), layer.num_bins, layer.dtype)


def _encode(original: Any, layer: Any, inputs: Any, *rest: Any, **keywords: Any) -> Any:
    if takes_markers(layer, inputs):
        # An index beyond the last is counted nowhere.
        inputs = tf.where(
            _is_item(inputs), tf.cast(inputs, tf.int64), tf.constant(layer.num_tokens, tf.int64)
        )
    return original(layer, inputs, *rest, **keywords)


def _counted(layer: Any, indices: Any, width: int, dtype: str) -> Any:
    mode = "multi_hot" if layer.output_mode == "multi_hot" else "count"
    return keras.layers.CategoryEncoding(width, mode, layer.sparse, dtype=dtype, name="counts").call(indices)


def _is_item(tensor: Any) -> Any:
    return tf.not_equal(tensor, tf.constant(marker(tensor.dtype.name), tensor.dtype))


def _marked(is_item: Any, indices: Any) -> Any:
    return tf.where(is_item, indices, tf.constant(marker(indices.dtype.name), indices.dtype))
