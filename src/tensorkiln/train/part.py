"""One worker's part of a step's rows, as the hooks on losses and metrics see it."""

from typing import Any

import keras
import tensorflow as tf

from tensorkiln.collective.tensors import Exchange
from tensorkiln.train.row_axis import growth, has_rows, replayed

# Keras carries these on a tensor: the mask, and the logits behind a softmax or a sigmoid.
_RIDERS = ("_keras_mask", "_keras_logits")


class NeedsExchange(BaseException):
    """XLA cannot compile an exchange. Keras would rewrap an Exception."""


class Part:
    def __init__(self, exchange: Exchange | None, share: Any) -> None:
        self._exchange = exchange
        self.share = share
        self._has_rows = share > 0
        self._means: set[Any] = set()

    @property
    def exchange(self) -> Exchange:
        if self._exchange is None:
            raise NeedsExchange
        return self._exchange

    def unshared(self, value: Any) -> Any:
        """For a sum over rows: weighting it by the share is to change nothing."""
        return tf.math.divide_no_nan(value, tf.cast(self.share, value.dtype))

    def settled(self, value: Any) -> Any:
        """Notes that a value is right to be weighted by the share as it is."""
        if tf.is_symbolic_tensor(value):
            self._means.add(value.op)
        return value

    def as_mean(self, value: Any) -> Any:
        """For any function of the rows, a value whose weighted sum over the workers is that of the global batch."""
        if not tf.is_symbolic_tensor(value) or not value.dtype.is_floating:
            return value
        power = growth(value, self._means)
        if power is None:
            return self.settled(replayed(value, self._means, self._global))
        return self.settled(self.unshared(value)) if power else value

    def _global(self, tensor: Any) -> Any:
        if has_rows(tensor):
            return tensor if tensor.op in self._means else self._whole(tensor)
        if not tensor.dtype.is_floating:
            return tensor
        (mean,) = self.exchange.sum([tf.stop_gradient(tensor)], self.share)
        return tf.stop_gradient(mean) + (tensor - tf.stop_gradient(tensor))

    def whole(self, structure: Any) -> Any:
        """The same tensors for the global batch. Gradients flow to this worker's rows, unshared."""
        return keras.tree.map_structure(self._whole, structure)

    def _whole(self, tensor: Any) -> Any:
        if not isinstance(tensor, tf.Tensor):
            return tensor
        if tensor.shape.rank == 0:
            return self._global(self.as_mean(tensor))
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
