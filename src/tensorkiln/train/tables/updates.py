"""The optimizers' updates, for the touched rows of a table alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import optimizers


class RowSums:
    """Adds up rows by their places. Most places have one row, which is far quicker to copy than to add."""

    def __init__(self, places: Any, count: Any) -> None:
        """Each place below `count` must occur. Rows whose place is `count` are left out."""
        numbers = tf.range(tf.size(places))
        chosen = tf.math.unsorted_segment_min(numbers, places, count + 1)
        self._firsts = chosen[:count]
        self._repeats = tf.where((tf.gather(chosen, places) != numbers) & (places < count))[:, 0]
        self._places = tf.gather(places, self._repeats)[:, None]

    def of(self, rows: Any) -> Any:
        return self._added(tf.gather(rows, self._firsts), tf.gather(rows, self._repeats))

    def with_squares(self, rows: Any) -> tuple[Any, Any]:
        """Returns the sums of the rows, and of their squares."""
        firsts, repeats = tf.gather(rows, self._firsts), tf.gather(rows, self._repeats)
        return self._added(firsts, repeats), self._added(tf.square(firsts), tf.square(repeats))

    def _added(self, firsts: Any, repeats: Any) -> Any:
        return tf.tensor_scatter_nd_add(firsts, self._places, repeats)


class RowGradient(NamedTuple):
    rows: Any
    """Distinct. TensorFlow adds to a repeated row in any order, and so not to the same bits."""
    sums: Any
    squares: Any
    """Keras's Adagrad squares each use of a row by itself. None stands for the square of the sum."""

    @classmethod
    def of(cls, slices: Any, with_squares: bool) -> "RowGradient":
        rows, places = tf.unique(slices.indices)
        adding = RowSums(places, tf.size(rows))
        return cls(
            rows, *(adding.with_squares(slices.values) if with_squares else (adding.of(slices.values), None))
        )

    @classmethod
    def merged(cls, parts: Sequence["RowGradient"]) -> "RowGradient":
        rows, places = tf.unique(tf.concat([each.rows for each in parts], 0))
        adding, (_, sums, squares) = RowSums(places, tf.size(rows)), zip(*parts, strict=True)
        return cls(
            rows, *(None if each[0] is None else adding.of(tf.concat(each, 0)) for each in (sums, squares))
        )

    def scaled(self, factor: Any) -> "RowGradient":
        factor = tf.cast(factor, self.sums.dtype)
        return RowGradient(
            self.rows, self.sums * factor, None if self.squares is None else self.squares * factor**2
        )

    def slices(self, values: Any) -> Any:
        return tf.IndexedSlices(values, self.rows)

    def subtract(self, table: Any, steps: Any) -> None:
        """Takes a third of the time of `scatter_sub`."""
        table.scatter_update(self.slices(table.sparse_read(self.rows) - steps))


Slots = Mapping[str, Any]


class UpdateRule(NamedTuple):
    update: Callable[[Any, Any, Slots, RowGradient, Any], None]
    """Takes the optimizer, the table, its slots, the gradient and the learning rate."""
    slots: Callable[[Any], dict[str, float]]
    """Gives the first value of each, from the optimizer."""
    is_lazy: bool
    """Whether Keras's own would also move the rows that have no gradient."""


def _sgd(optimizer: Any, table: Any, slots: Slots, gradient: RowGradient, rate: Any) -> None:
    gradient.subtract(table, rate * gradient.sums)


def _adagrad(optimizer: Any, table: Any, slots: Slots, gradient: RowGradient, rate: Any) -> None:
    squares = tf.square(gradient.sums) if gradient.squares is None else gradient.squares
    total = slots["accumulator"].sparse_read(gradient.rows) + squares
    slots["accumulator"].scatter_update(gradient.slices(total))
    gradient.subtract(table, rate * gradient.sums / tf.sqrt(total + optimizer.epsilon))


def _adam(optimizer: Any, table: Any, slots: Slots, gradient: RowGradient, rate: Any) -> None:
    before = {name: slot.sparse_read(gradient.rows) for name, slot in slots.items()}
    now = {
        "momentum": before["momentum"] + (gradient.sums - before["momentum"]) * (1 - optimizer.beta_1),
        "velocity": before["velocity"]
        + (tf.square(gradient.sums) - before["velocity"]) * (1 - optimizer.beta_2),
    }
    if optimizer.amsgrad:
        now["peak_velocity"] = tf.maximum(before["peak_velocity"], now["velocity"])
    for name, slot in slots.items():
        slot.scatter_update(gradient.slices(now[name]))
    step = tf.cast(optimizer.iterations + 1, table.dtype)
    first, second = (1 - tf.cast(beta, table.dtype) ** step for beta in (optimizer.beta_1, optimizer.beta_2))
    spread = tf.sqrt(now.get("peak_velocity", now["velocity"])) + optimizer.epsilon
    gradient.subtract(table, rate * tf.sqrt(second) / first * now["momentum"] / spread)


def _ftrl(optimizer: Any, table: Any, slots: Slots, gradient: RowGradient, rate: Any) -> None:
    l2 = optimizer.l2_regularization_strength + optimizer.beta / (2 * rate)
    tf.raw_ops.ResourceSparseApplyFtrlV2(
        var=table.handle,
        accum=slots["accumulator"].handle,
        linear=slots["linear"].handle,
        grad=gradient.sums,
        indices=gradient.rows,
        lr=rate,
        l1=tf.cast(optimizer.l1_regularization_strength, table.dtype),
        l2=l2,
        l2_shrinkage=tf.cast(optimizer.l2_shrinkage_regularization_strength, table.dtype),
        lr_power=tf.cast(optimizer.learning_rate_power, table.dtype),
    )


RULES: dict[type, UpdateRule] = {
    optimizers.SGD: UpdateRule(_sgd, lambda _: {}, False),
    optimizers.Adagrad: UpdateRule(_adagrad, lambda o: {"accumulator": o.initial_accumulator_value}, False),
    optimizers.Adam: UpdateRule(
        _adam, lambda o: dict.fromkeys(("momentum", "velocity", *["peak_velocity"] * o.amsgrad), 0.0), True
    ),
    optimizers.Ftrl: UpdateRule(
        _ftrl, lambda o: {"accumulator": o.initial_accumulator_value, "linear": 0.0}, True
    ),
}
_MOVE_EVERY_ROW = ("momentum", "weight_decay", "use_ema", "gradient_accumulation_steps")


def obstacle_in(optimizer: Any) -> str | None:
    """Names what keeps an optimizer from having a rule here."""
    if type(optimizer) not in RULES:
        return type(optimizer).__name__
    setting = next((name for name in _MOVE_EVERY_ROW if getattr(optimizer, name, None)), None)
    return setting and f"{type(optimizer).__name__} with {setting}"


def squares_each_use(optimizer: Any) -> bool:
    """Under global_clipnorm Keras makes a gradient dense, and so squares each row's sum."""
    return type(optimizer) is optimizers.Adagrad and not optimizer.global_clipnorm


def clipping_factor(squares: Any, limit: float) -> Any:
    """Returns what brings a gradient with this sum of squares within a norm. It is NaN unless that is finite."""
    norm = tf.sqrt(squares)
    return limit / tf.maximum(norm, limit) + (norm - norm)


def sum_of_squares(gradients: Sequence[Any]) -> Any:
    """As in Keras, each use of a row counts by itself."""
    values = [each.values if isinstance(each, tf.IndexedSlices) else each for each in gradients]
    return sum((tf.reduce_sum(tf.square(tf.cast(each, keras.config.floatx()))) for each in values), 0.0)
