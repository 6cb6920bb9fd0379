"""Weighting by share is right for a loss that is a mean over rows. These hooks put the others right."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.errors import ModelError
from tensorkiln.model.graphs import hooked, hooked_family, is_from_keras
from tensorkiln.train.part import Part
from tensorkiln.train.row_axis import may_mix_rows


class LossHooks:
    def __init__(self, part: Part) -> None:
        self._part = part
        self._is_in_loss = self._is_in_compute_loss = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            hooked_family(keras.Model, "compute_loss", self._compute_loss),
            hooked(keras.losses.Loss, "__call__", lambda *a, **k: self._part.settled(self._call(*a, **k))),
            hooked(keras.layers.Layer, "add_loss", self._add_loss),
            hooked(tf.GradientTape, "gradient", self._gradient),
        ):
            yield

    def _compute_loss(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        if not is_from_keras(original):
            return self._part.as_mean(original(*arguments, **keywords))
        self._is_in_compute_loss = True
        try:
            return self._part.settled(original(*arguments, **keywords))
        finally:
            self._is_in_compute_loss = False

    def _add_loss(self, original: Any, layer: Any, loss: Any) -> Any:
        if tf.executing_eagerly() and layer.activity_regularizer is None:
            raise ModelError(
                f"Layer {layer.name!r} calls add_loss, and with run_eagerly=True several workers cannot tell how "
                "that loss depends on the rows. Drop run_eagerly, or use workers=1."
            )

        def reduced(value: Any) -> Any:
            return self._part.as_mean(tf.reduce_sum(value)) if tf.is_symbolic_tensor(value) else value

        return original(layer, keras.tree.map_structure(reduced, loss))

    def _gradient(
        self,
        original: Any,
        tape: Any,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        *rest: Any,
        **keywords: Any,
    ) -> Any:
        """For the loss of a user's own step. A gradient by the inputs, or a link of a chain, is each row's own."""
        by_weights = all(isinstance(each, keras.Variable | tf.Variable) for each in tf.nest.flatten(sources))
        if by_weights and output_gradients is None:
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(ValueError):  # it is still recording
                    stack.enter_context(tape)
                target = tf.nest.map_structure(self._part.as_mean, target)
        return original(tape, target, sources, output_gradients, *rest, **keywords)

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
                or _mixes_rows(loss, tf.convert_to_tensor(recorded[0]), (y_true, y_pred))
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


def _mixes_rows(loss: Any, values: Any, arguments: Any) -> bool:
    """Whether a loss, such as Dice or a contrastive one, is a function of the whole batch."""
    if values.shape.rank == 0 or isinstance(loss, keras.losses.Circle):
        return True
    if is_from_keras(loss) and is_from_keras(getattr(loss, "fn", loss)):
        return False
    return not tf.is_symbolic_tensor(values) or may_mix_rows(
        values, filter(tf.is_symbolic_tensor, keras.tree.flatten(arguments))
    )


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
