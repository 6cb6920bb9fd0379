"""Fits a call of an export to the shapes that its model was trained with: list lengths and batch size."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.data.columns.convert import Shape
from tensorkiln.model.graphs import trace
from tensorkiln.model.inputs import declared_inputs
from tensorkiln.model.layers import all_layers
from tensorkiln.model.lists import Axis, Followed

Tensors = dict[str, Any]
Score = Callable[[Tensors], Tensors]
_ANY_LENGTH = 97


def at_lengths(
    score: Score,
    lengths: Mapping[str, Shape],
    pads: Mapping[str, Sequence[Any]],
    follows: Mapping[str, Followed],
) -> Score:
    """Pads shorter lists to `lengths`, and cuts per-item outputs back to the lengths that were given.

    `pads` has an input's pad value for each level of its lists.
    """

    def padded(given: Tensors) -> Tensors:
        wide = dict(given)
        for name, shape in lengths.items():
            tensor = given[name]
            for level, size in reversed(list(enumerate(shape))):
                amounts: list[Any] = [[0, 0]] * tensor.shape.rank
                amounts[level + 1] = [0, tf.maximum(size - tf.shape(tensor)[level + 1], 0)]
                tensor = tf.pad(tensor, amounts, constant_values=tf.constant(pads[name][level], tensor.dtype))
            wide[name] = tf.ensure_shape(tensor, given[name].shape)

        def kept(axes: Any) -> slice:
            widths = [tf.shape(given[name])[level + 1] for name, level in axes]
            return slice(tf.reduce_max(widths) if widths else None)

        return {
            name: result[:, *map(kept, follows[name])] if any(follows.get(name, ())) else result
            for name, result in score(wide).items()
        }

    return padded


def follows_by_shapes(
    score: Score, specs: Mapping[str, Any], known: Mapping[str, Followed], lengths: Mapping[str, Shape]
) -> dict[str, Followed]:
    """Adds to `known` the output axes that TensorFlow's shape inference gives the length of an input's list."""
    outputs = trace(score, specs).structured_outputs
    follows: dict[str, list[list[Axis]]] = {}
    for name, tensor in outputs.items():
        follows[name] = [list(axes) for axes in known.get(name) or [()] * (tensor.shape.rank - 1)]
    unknown = [
        (name, place)
        for name, levels in follows.items()
        for place, axes in enumerate(levels)
        if not axes and outputs[name].shape[place + 1] is None
    ]
    for name, spec in specs.items() if unknown else ():
        for level in (level for level, size in enumerate(spec.shape[1:]) if size is None):
            shape = spec.shape.as_list()
            shape[level + 1] = size = max(lengths[name][level] or 0, 2) if name in lengths else _ANY_LENGTH
            try:
                sized = trace(score, {**specs, name: tf.TensorSpec(shape, spec.dtype)}).structured_outputs
            except (ValueError, tf.errors.OpError):  # the model cannot take that length
                continue
            for output, place in unknown:
                if sized[output].shape[place + 1] == size:
                    follows[output][place].append((name, level))
    return {name: tuple(map(tuple, levels)) for name, levels in follows.items()}


def declared_size(model: Any) -> int | None:
    """The batch size that the model's inputs fix."""
    return next((each.shape[0] for each in (declared_inputs(model) or {}).values() if each.shape[0]), None)


def takes_rows(score: Score, specs: Mapping[str, Any], count: int) -> bool:
    """Whether shape inference lets a batch of `count` rows give as many results."""
    sized = {name: tf.TensorSpec([count, *spec.shape[1:]], spec.dtype) for name, spec in specs.items()}
    try:
        results = trace(score, sized).structured_outputs
    except (TypeError, ValueError):
        return False
    return all(each.shape[0] in (count, None) for each in results.values())


def in_batches_of(score: Score, size: int) -> Score:
    """Takes any number of rows for a model that takes only `size`: each row fills a batch by itself."""

    def one(row: Tensors) -> Tensors:
        batch = {
            name: tf.ensure_shape(tf.stack([tensor] * size), (size, *tensor.shape))
            for name, tensor in row.items()
        }
        return {name: result[0] for name, result in score(batch).items()}

    def each(given: Tensors) -> Tensors:
        row = {name: tf.TensorSpec(tensor.shape[1:], tensor.dtype) for name, tensor in given.items()}
        results = trace(one, row).structured_outputs
        kinds = {name: tf.TensorSpec(result.shape, result.dtype) for name, result in results.items()}
        return tf.map_fn(one, given, fn_output_signature=kinds)

    return each


def stateful_layers(model: Any) -> list[Any]:
    recurrent = (keras.layers.RNN, keras.layers.Bidirectional)
    return [layer for layer in all_layers(model) if isinstance(layer, recurrent) and layer.stateful]


@contextlib.contextmanager
def without_carried_state(model: Any) -> Iterator[None]:
    """Meanwhile stateful layers start each row from their initial state, and keep none."""
    layers = stateful_layers(model)
    try:
        for layer in layers:
            layer.stateful = False
        yield
    finally:
        for layer in layers:
            layer.stateful = True
