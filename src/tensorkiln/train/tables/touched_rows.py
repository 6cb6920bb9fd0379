"""Makes a plain `Embedding` read and update only the rows that a step uses, where that changes no result."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.layers.sharded_embedding import ShardedEmbedding
from tensorkiln.model.keras_hooks import accumulator_of, hooked
from tensorkiln.model.layers import all_layers
from tensorkiln.train.tables.updates import (
    RULES,
    RowGradient,
    clipping_factor,
    obstacle_in,
    sum_of_squares,
)

_LARGE_BYTES = 32 << 20


def plain_tables(model: Any) -> list[Any]:
    return [
        layer
        for layer in all_layers(model)
        if isinstance(layer, keras.layers.Embedding) and not isinstance(layer, ShardedEmbedding)
    ]


def goes_by_row(optimizer: Any) -> bool:
    """Whether the optimizer leaves a row without a gradient as it is."""
    return not obstacle_in(optimizer) and not RULES[type(optimizer)].is_lazy


def cost_note(model: Any, optimizers: Sequence[Any], averages: bool) -> str | None:
    """Says what passes over large tables in every step, if anything does."""
    layers = [layer for layer in plain_tables(model) if layer.built and layer.trainable]
    size = sum(each.input_dim * each.output_dim * tf.as_dtype(each.variable_dtype).size for each in layers)
    causes = [obstacle_in(each) or type(each).__name__ for each in optimizers if not goes_by_row(each)]
    causes += [
        f"embeddings_{name}"
        for name in ("regularizer", "constraint")
        if any(getattr(layer, f"embeddings_{name}") for layer in layers)
    ]
    causes += ["ema_decay"] * averages + ["jit_compile"] * bool(model.jit_compile)
    if size < _LARGE_BYTES or not causes:
        return None
    return (
        f"Because of {causes[0]}, every step passes over all {sum(each.input_dim for each in layers):,} rows "
        f"({size / 1e6:,.0f} MB) of the Embedding layers, so its time grows with them. Only the rows in use are "
        "touched under plain SGD or Adagrad, or with tk.layers.ShardedEmbedding, which also has a lazy Adam."
    )


@contextlib.contextmanager
def touching_rows() -> Iterator[None]:
    """For a step whose optimizers all go by row. Any other would copy a table each time that it reads it."""
    with (
        hooked("embedding", _look_up),
        hooked("row_update", _update),
        hooked("optimizer_apply", _apply),
    ):
        yield


def global_factor(optimizer: Any, pairs: Sequence[tuple[Any, Any]], more_squares: Sequence[Any] = ()) -> Any:
    """Returns what global_clipnorm multiplies gradients by. `more_squares` belong to the norm too."""
    squares = sum_of_squares([gradient for gradient, variable in pairs if _is_clipped(gradient, variable)])
    unscaled = squares / (optimizer.loss_scale_factor or 1) ** 2
    return clipping_factor(sum(more_squares, unscaled), optimizer.global_clipnorm)


def apply_scaled(apply: Any, optimizer: Any, pairs: Sequence[tuple[Any, Any]], factor: Any) -> None:
    """Applies gradients under a global_clipnorm whose factor is known. Keras's own clipping makes them dense."""

    def scaled(gradient: Any) -> Any:
        if (
            isinstance(gradient, tf.IndexedSlices)
            and goes_by_row(optimizer)
            and not optimizer.loss_scale_factor
        ):
            summed = RowGradient.of(gradient, with_squares=False).scaled(factor)
            return tf.IndexedSlices(summed.sums, summed.rows, gradient.dense_shape)
        return tf.convert_to_tensor(gradient) * tf.cast(factor, gradient.dtype)

    gradients = [scaled(g) if _is_clipped(g, v) else g for g, v in pairs]
    limit, optimizer.global_clipnorm = optimizer.global_clipnorm, None
    try:
        apply(optimizer, gradients, [variable for _, variable in pairs])
    finally:
        optimizer.global_clipnorm = limit


def _is_clipped(gradient: Any, variable: Any) -> bool:
    return gradient is not None and not getattr(variable, "overwrite_with_gradient", False)


def _look_up(original: Any, layer: Any, inputs: Any) -> Any:
    table = getattr(layer.embeddings, "value", None)
    if not isinstance(table, tf.Variable) or not layer.trainable or isinstance(inputs, tf.SparseTensor):
        return original(layer, inputs)

    def rows(ids: Any) -> Any:
        return table.sparse_read(
            tf.where(ids < 0, ids + table.shape[0], ids)
        )  # Keras counts those from the end

    ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
    return tf.cast(tf.ragged.map_flat_values(rows, ids), layer.compute_dtype)


def _update(original: Any, optimizer: Any, gradient: Any, variable: Any, learning_rate: Any) -> None:
    if not isinstance(gradient, tf.IndexedSlices) or not goes_by_row(optimizer):
        original(optimizer, gradient, variable, learning_rate)
        return
    table = variable.value if isinstance(variable, keras.Variable) else variable
    is_adagrad = type(optimizer) is keras.optimizers.Adagrad
    slots = {"accumulator": accumulator_of(optimizer, variable).value} if is_adagrad else {}
    touched = RowGradient.of(tf.cast(gradient, table.dtype), with_squares=is_adagrad)
    RULES[type(optimizer)].update(optimizer, table, slots, touched, tf.cast(learning_rate, table.dtype))


def _apply(original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> None:
    grads = list(grads)
    is_sparse = any(isinstance(each, tf.IndexedSlices) for each in grads)
    if is_sparse and trainable_variables is not None and goes_by_row(optimizer) and optimizer.global_clipnorm:
        pairs = list(zip(grads, trainable_variables, strict=True))
        apply_scaled(original, optimizer, pairs, global_factor(optimizer, pairs))
    else:
        original(optimizer, grads, trainable_variables)
