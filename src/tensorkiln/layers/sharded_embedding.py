"""`tk.layers.ShardedEmbedding`."""

import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensorkiln.arguments import require
from tensorkiln.errors import ArgumentError, ModelError
from tensorkiln.layers.first_rows import first_rows
from tensorkiln.layers.sharding import LOOK_UP, PADDING, SHARDING, RowShare, rows_in

_COMBINERS = (None, "sum", "mean", "sqrtn")
_OF_THE_WHOLE_TABLE = ("embeddings_regularizer", "embeddings_constraint", "lora_rank", "quantization_config")
_by_table: "weakref.WeakValueDictionary[int, ShardedEmbedding]" = weakref.WeakValueDictionary()


@keras.saving.register_keras_serializable("tensorkiln")
class ShardedEmbedding(keras.layers.Embedding):
    """Turns ids into vectors, from a table that may be larger than a worker's memory.

    In `fit` and `evaluate` the rows are divided among the workers, and a step updates only those that it uses.
    Anywhere else this is an ordinary embedding with one weight.

    Args:
        input_dim: The number of rows. Ids run from 0 to `input_dim - 1`.
        output_dim: The length of a vector.
        optimizer: What updates the table in `fit`: a Keras optimizer or its name, by default the model's. It is
            SGD without momentum, Adagrad, Adam or Ftrl. The last two are lazy: they leave unused rows alone.
        combiner: "sum", "mean" or "sqrtn" pools the last axis of the ids into one vector, without the padding.
        **kwargs: Those of `keras.layers.Embedding`, such as `mask_zero`, `embeddings_initializer`, `weights` and
            `name`. Regularizers, constraints, LoRA and quantisation act on the whole table, and are refused.

    Raises:
        TensorkilnError: If an argument is not valid. When it is called, an id out of range is an error too.

    Example:
        >>> import numpy as np
        >>> import tensorkiln as tk
        >>> layer = tk.layers.ShardedEmbedding(1000, 8, combiner="mean", mask_zero=True)
        >>> tuple(layer(np.array([[3, 7, 0], [5, 0, 0]])).shape)
        (2, 8)
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        *,
        optimizer: Any = None,
        combiner: str | None = None,
        **kwargs: Any,
    ) -> None:
        require(combiner in _COMBINERS, "combiner", combiner, '"sum", "mean", "sqrtn" or None')
        for name in _OF_THE_WHOLE_TABLE:
            if kwargs.get(name):
                raise _whole_table(f"`{name}`")
        weights = kwargs.pop("weights", None)
        super().__init__(input_dim, output_dim, **kwargs)
        self.optimizer = None if optimizer is None else keras.optimizers.get(optimizer)
        self.combiner = combiner
        self.supports_masking = self.mask_zero or combiner is not None
        self._rank, self._size, self._is_hollow = RowShare()
        self._is_drawn = self.supports_jit = False
        if weights is not None:
            self.build(None)
            self.set_weights(weights if isinstance(weights, list) and len(weights) == 1 else [weights])

    @property
    def share(self) -> RowShare:
        """Which rows this process holds."""
        return RowShare(self._rank, self._size, self._is_hollow)

    @property
    def table(self) -> Any:
        """The TensorFlow variable with those rows."""
        return self.weights[0].value

    @property
    def embeddings(self) -> Any:
        self._require_whole("`embeddings`")
        return super().embeddings

    def add_weight(self, shape: Any = None, initializer: Any = None, **kwargs: Any) -> Any:
        if kwargs.get("name") != "embeddings":
            return super().add_weight(shape=shape, initializer=initializer, **kwargs)
        share, takes = SHARDING.get().share, SHARDING.get().takes
        if not takes(self, share.count(shape[0]) * shape[1] * tf.as_dtype(self.variable_dtype).size):
            share = share._replace(is_hollow=True)
        self._rank, self._size, self._is_hollow = share

        def draw(_: Any, dtype: str) -> Any:
            self._is_drawn = True
            return first_rows(initializer, shape, dtype, share)

        kwargs["autocast"] = False  # only the rows in use are cast
        weight = super().add_weight(shape=(share.count(shape[0]), shape[1]), initializer=draw, **kwargs)
        _by_table[id(weight)] = self
        return weight

    def call(self, inputs: Any, mask: Any = None) -> Any:
        if isinstance(inputs, tf.SparseTensor):
            raise ModelError(f"Layer {self.name!r} takes dense or ragged ids, but got sparse ones.")
        ids = tf.cast(inputs, tf.int64)
        if self.combiner is None:
            return tf.cast(tf.ragged.map_flat_values(self._rows, ids), self.compute_dtype)
        self._require_lists(ids.shape)
        is_item = tf.not_equal(ids, PADDING)
        if self.mask_zero:
            is_item &= tf.not_equal(ids, 0)
        if mask is not None:
            is_item &= tf.cast(mask, tf.bool)
        total = tf.reduce_sum(tf.ragged.map_flat_values(self._rows_or_zeros, ids, is_item), -2)
        if self.combiner != "sum":
            count = tf.maximum(tf.reduce_sum(tf.cast(is_item, total.dtype), -1), 1)
            total /= tf.expand_dims(count if self.combiner == "mean" else tf.sqrt(count), -1)
        return tf.cast(total, self.compute_dtype)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return None if self.combiner else super().compute_mask(inputs, mask)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        if self.combiner:
            self._require_lists(input_shape)
        return (*input_shape[: -1 if self.combiner else None], self.output_dim)

    def compute_output_spec(self, inputs: Any, mask: Any = None) -> Any:
        shape = self.compute_output_shape(inputs.shape)
        is_ragged = getattr(inputs, "ragged", False) and len(shape) > 2
        return keras.KerasTensor(shape, self.compute_dtype, ragged=is_ragged)

    def get_config(self) -> dict[str, Any]:
        optimizer = self.optimizer and keras.optimizers.serialize(self.optimizer)
        return {**super().get_config(), "optimizer": optimizer, "combiner": self.combiner}

    def get_weights(self) -> Any:
        self._require_whole("get_weights()")
        return super().get_weights()

    def set_weights(self, weights: Any) -> None:
        """Takes the whole table, and keeps this process's rows."""
        shapes = [np.shape(each) for each in weights]
        if shapes != [(self.input_dim, self.output_dim)]:
            raise ArgumentError(
                f"Layer {self.name!r} has one weight of shape {(self.input_dim, self.output_dim)}, but got {shapes}."
            )
        if not self._is_hollow:
            super().set_weights([np.asarray(weights[0])[self._rank :: self._size]])

    def save_own_variables(self, store: Any) -> None:
        self._require_whole("Saving the model")
        super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        self.set_weights([store["0"]])

    def enable_lora(self, *arguments: Any, **keywords: Any) -> None:
        raise _whole_table("LoRA")

    def quantize(self, *arguments: Any, **keywords: Any) -> None:
        raise NotImplementedError(str(_whole_table("Quantisation")))  # by this a model skips the layer

    def _rows(self, ids: Any) -> Any:
        # While Keras builds a model, only the shape counts. It would draw a whole table just to find that.
        if self._is_hollow if tf.executing_eagerly() else not self._is_drawn:
            return tf.zeros_like(ids, self.variable_dtype)[..., None] * tf.zeros(
                self.output_dim, self.variable_dtype
            )
        if look_up := LOOK_UP.get():
            return look_up(self, ids)
        self._require_whole("A call from another thread")
        return rows_in(self.table, self, ids)

    def _rows_or_zeros(self, ids: Any, is_item: Any) -> Any:
        rows = self._rows(tf.where(is_item, ids, tf.constant(PADDING, tf.int64)))
        return rows * tf.expand_dims(tf.cast(is_item, rows.dtype), -1)

    def _require_lists(self, shape: Any) -> None:
        if len(shape) < 2:
            raise ModelError(
                f"Layer {self.name!r} has a combiner, so it takes a list of ids in each row, but got the shape "
                f"{tuple(shape)}. Drop `combiner`, or give its Input the shape (None,)."
            )

    def _require_whole(self, what: str) -> None:
        if self._size > 1 or self._is_hollow:
            raise ModelError(
                f"{what} needs the whole table of layer {self.name!r}, but in `fit` each worker has a part. Call the "
                "layer on ids, or use result.model afterwards. To load first weights, call its set_weights()."
            )


def layer_of(weight: Any) -> ShardedEmbedding | None:
    """Returns the layer whose table a Keras or TensorFlow variable is."""
    if isinstance(weight, tf.Variable):
        return next((layer for layer in list(_by_table.values()) if layer.table is weight), None)
    return _by_table.get(id(weight))


def _whole_table(what: str) -> ArgumentError:
    return ArgumentError(
        f"{what} acts on the whole table in every step, which ShardedEmbedding never does. Use "
        "keras.layers.Embedding, or activity_regularizer= for a penalty on the rows that are used."
    )
