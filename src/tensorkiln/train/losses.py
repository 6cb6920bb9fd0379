"""Weighting by share is right for a loss that is a mean over rows. These hooks put the others right."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.errors import ModelError
from tensorkiln.model.graphs import hooked
from tensorkiln.train.part import Part


class LossHooks:
    def __init__(self, part: Part) -> None:
        self._part = part
        self._is_in_loss = self._is_in_compute_loss = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            hooked(keras.Model, "compute_loss", self._compute_loss),
            hooked(keras.losses.Loss, "__call__", self._call),
            hooked(keras.layers.Layer, "add_loss", self._add_loss),
        ):
            yield

    def _compute_loss(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        self._is_in_compute_loss = True
        try:
            return original(*arguments, **keywords)
        finally:
            self._is_in_compute_loss = False

    def _add_loss(self, original: Any, layer: Any, loss: Any) -> Any:
        def unshared(value: Any) -> Any:
            return self._part.unshared(value) if _sums_rows(value) else value

        return original(layer, keras.tree.map_structure(unshared, loss))

    def _call(self, original: Any, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        is_unreduced = loss.reduction in (None, "none")
        if self._is_in_loss or (is_unreduced and not self._is_in_compute_loss):
            return original(loss, y_true, y_pred, sample_weight)
        if loss.reduction == "sum" and not self._is_in_compute_loss:
            raise ModelError(
                f"The model's own step calls the loss {loss.name!r} with reduction='sum', and what it then "
                "divides by cannot be known. Use the default reduction, or pass the loss to compile()."
            )
        self._is_in_loss = True
        try:
            with _recording(loss) as recorded:
                value = original(loss, y_true, y_pred, sample_weight)
            needs_all_rows = (
                is_unreduced
                or (loss.reduction == "mean_with_sample_weight" and sample_weight is not None)
                or isinstance(loss, keras.losses.Circle)
                or tf.convert_to_tensor(recorded[0]).shape.rank
                == 0  # Dice, or any function of the whole batch
            )
            if needs_all_rows:
                return original(loss, *self._part.whole((y_true, y_pred, sample_weight)))
        finally:
            self._is_in_loss = False
        if loss.reduction == "sum":
            return self._part.unshared(value)
        masks = [mask for t in (y_pred, recorded[0]) if (mask := getattr(t, "_keras_mask", None)) is not None]
        if not masks:
            return value
        # A masked mean divides by the items that count, and the workers have different numbers of those.
        own = tf.math.count_nonzero(masks[0] & masks[-1], dtype=tf.float32) * tf.sign(self._part.share)
        (total,) = self._part.exchange.sum([own])
        return self._part.unshared(value * tf.cast(tf.math.divide_no_nan(own, total), value.dtype))


@contextlib.contextmanager
def _recording(loss: Any) -> Iterator[list[Any]]:
    """Collects the values that a loss computes, before it reduces them."""
    recorded: list[Any] = []

    def call(original: Any, called: Any, *arguments: Any, **keywords: Any) -> Any:
        values = original(called, *arguments, **keywords)
        if called is loss:
            recorded.insert(0, values)
        return values

    with hooked(type(loss), "call", call):
        yield recorded


def _sums_rows(value: Any) -> bool:
    """Whether an added loss grows with the batch: a value per row, which Keras sums, or a multiple of a sum."""
    if not tf.is_symbolic_tensor(value):
        return False
    if value.shape.rank:
        return value.shape[0] is None
    operation = value.op
    varying = [tensor for tensor in operation.inputs if tf.get_static_value(tensor) is None]
    if operation.type == "Sum":
        return any(tensor.shape.rank and tensor.shape[0] is None for tensor in varying)
    if operation.type in ("AddV2", "Sub"):
        return bool(varying) and all(map(_sums_rows, varying))
    is_scaling = operation.type in ("Mul", "RealDiv", "Neg", "Cast", "Identity")
    return is_scaling and len(varying) == 1 and _sums_rows(varying[0])
