"""One worker's part of a step's rows, as the hooks on losses and metrics see it."""

from typing import Any

import keras
import tensorflow as tf

from tensorkiln.collective.tensors import Exchange

# Keras carries these on a tensor: the mask, and the logits behind a softmax or a sigmoid.
_RIDERS = ("_keras_mask", "_keras_logits")


class NeedsExchange(BaseException):
    """XLA cannot compile an exchange. Keras would rewrap an Exception."""


class Part:
    def __init__(self, exchange: Exchange | None, share: Any) -> None:
        self._exchange = exchange
        self.share = share
        self._has_rows = share > 0

    @property
    def exchange(self) -> Exchange:
        if self._exchange is None:
            raise NeedsExchange
        return self._exchange

    def unshared(self, value: Any) -> Any:
        """For a sum over rows: weighting it by the share is to change nothing."""
        return tf.math.divide_no_nan(value, tf.cast(self.share, value.dtype))

    def whole(self, structure: Any) -> Any:
        """The same tensors for the global batch. Gradients flow to this worker's rows, unshared."""
        return keras.tree.map_structure(self._whole, structure)

    def _whole(self, tensor: Any) -> Any:
        if not isinstance(tensor, tf.Tensor):
            return tensor
        if tensor.shape.rank == 0:
            return self.exchange.sum([tensor], self.share)[0] if tensor.dtype.is_floating else tensor
        own = tensor[: tf.where(self._has_rows, tf.shape(tensor)[0], 0)]
        (whole,), start = self.exchange.gather([tf.stop_gradient(own)])
        if tensor.dtype.is_floating:
            nothing = self.unshared(own - tf.stop_gradient(own))
            after = tf.shape(whole)[0] - start - tf.shape(own)[0]
            whole = tf.stop_gradient(whole) + tf.pad(
                nothing, [[start, after]] + [[0, 0]] * (tensor.shape.rank - 1)
            )
            whole.set_shape([None, *tensor.shape[1:]])
        for name in _RIDERS:
            if getattr(tensor, name, None) is not None:
                setattr(whole, name, self._whole(getattr(tensor, name)))
        return whole
