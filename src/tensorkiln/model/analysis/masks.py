"""Keras's own users of masks, for which no single operation shows that padding is ignored.

A loop is known to keep the rows apart from its operations. That it skips masked steps is known from the layer.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.model.analysis.axes import Length, Symbol, leaks_of, lengths_in
from tensorkiln.model.analysis.interpreter import Scope
from tensorkiln.model.analysis.rules.elementwise import is_zero
from tensorkiln.model.analysis.values import Kind, Value
from tensorkiln.model.keras_hooks import MASK, RECURRENT, hooked, is_from_keras

_CELLS = (keras.layers.LSTMCell, keras.layers.GRUCell, keras.layers.SimpleRNNCell)
_CONVOLUTIONAL = (keras.layers.ConvLSTM1D, keras.layers.ConvLSTM2D, keras.layers.ConvLSTM3D)


class MaskHooks:
    def __init__(self, graph: Any, scope: Scope) -> None:
        self._graph, self._scope = graph, scope

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            hooked("recurrent", self._recurrent),
            hooked("convolution", self._convolution),
            hooked("loss", self._loss),
        ):
            yield

    def _is_here(self, *tensors: Any) -> bool:
        return all(tf.is_symbolic_tensor(each) and each.graph is self._graph for each in tensors)

    def _recurrent(
        self,
        original: Any,
        layer: Any,
        sequences: Any,
        initial_state: Any = None,
        mask: Any = None,
        **rest: Any,
    ) -> Any:
        outputs = original(layer, sequences, initial_state=initial_state, mask=mask, **rest)
        inputs = [each for each in keras.tree.flatten([sequences, mask, initial_state]) if each is not None]
        flat = keras.tree.flatten(outputs)
        if keras.tree.is_nested(sequences) or keras.tree.is_nested(mask) or not self._is_here(*inputs, *flat):
            return outputs
        is_twofold = isinstance(layer, keras.layers.Bidirectional)
        parts = [layer.forward_layer, layer.backward_layer] if is_twofold else [layer]
        if not all(map(_is_stock, parts)):
            return outputs
        is_forward = not is_twofold and not layer.go_backwards
        for tensor in flat:
            is_sequence = tensor.shape.rank == sequences.shape.rank
            if is_sequence and is_forward:  # the real items come first
                self._pass_on(tensor, inputs, None)
            elif mask is not None and (is_twofold if is_sequence else not _ends_in_zeros(parts)):
                self._pass_on(tensor, inputs, mask)
        return outputs

    def _convolution(self, original: Any, layer: Any, inputs: Any) -> Any:
        """Notes that a causal convolution ignores padding: it looks only back, and the real items come first."""
        output = original(layer, inputs)
        is_causal = (
            layer.padding == "causal" and layer.strides == (1,) and layer.data_format == "channels_last"
        )
        is_stock = type(layer) is keras.layers.Conv1D and is_from_keras(layer.activation)
        if is_causal and is_stock and self._is_here(inputs, output):
            self._pass_on(output, [inputs], None)
        return output

    def _pass_on(self, output: Any, inputs: Sequence[Any], mask: Any) -> None:
        """Notes that the output depends on padding only as the inputs do, if the mask is off in the padding."""

        def revise(value: Value) -> Value:
            given = [self._scope.value(each.name) for each in inputs]
            if value.kind is not Kind.ROWS or any(each.axes is None for each in given):
                return value
            rows, steps, *features = given[0].shape
            if len(steps) != 1 or not isinstance(steps[0], Length) or any(lengths_in(features)):
                return value
            if mask is not None and not _is_off(self._scope.value(mask.name), steps[0]):
                return value
            axes = value.shape
            if value.rank == given[0].rank:
                axes = (axes[0], (Length(steps[0].symbol),), *axes[2:])
            # Lists that were merged into the rows must have come through as they were.
            return replace(value, axes=axes, leaks=_leaks(given)) if value.shape[0] == rows else value

        self._scope.revisions[output.name] = revise

    def _loss(self, original: Any, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """Notes that a masked loss ignores padding: its mean is scaled up and down by the padded size."""
        recorded: list[Any] = []

        def call(inner: Any, called: Any, *arguments: Any, **keywords: Any) -> Any:
            values = inner(called, *arguments, **keywords)
            if called is loss:
                recorded.insert(0, values)
            return values

        with hooked("unreduced_loss", call, within=type(loss)):
            result = original(loss, y_true, y_pred, sample_weight)
        masks = [m for each in (y_pred, *recorded[:1]) if (m := getattr(each, MASK, None)) is not None]
        inputs = [*recorded[:1], *masks, *([] if sample_weight is None else [sample_weight])]
        if not masks or not recorded or not self._is_here(result, *inputs) or result.shape.rank:
            return result

        def revise(value: Value) -> Value:
            given = [self._scope.value(each.name) for each in inputs]
            values, found = given[0], given[1 : 1 + len(masks)]
            if any(each.kind is not Kind.ROWS for each in given) or any(m.rank != values.rank for m in found):
                return value
            padded = [each for each in lengths_in(values.axes) if leaks_of([(each,)], "")]
            is_masked = all(any(_is_off(mask, length) for mask in found) for length in padded)
            return replace(value, leaks=_leaks(given)) if is_masked else value

        self._scope.revisions[result.name] = revise
        return result


def _is_stock(layer: Any) -> bool:
    if type(layer) not in (*RECURRENT, keras.layers.RNN):
        return type(layer) in _CONVOLUTIONAL and not layer.stateful
    cells = layer.cell.cells if type(layer.cell) is keras.layers.StackedRNNCells else [layer.cell]
    return all(type(cell) in _CELLS for cell in cells) and not layer.stateful


def _ends_in_zeros(layers: Sequence[Any]) -> bool:
    return any(layer.zero_output_for_mask and not layer.return_sequences for layer in layers)


def _is_off(mask: Value, length: Length) -> bool:
    found = [each for each in lengths_in(mask.axes) if each == length]
    return len(found) == 1 and is_zero(found[0].fill)


def _leaks(values: Sequence[Value]) -> dict[Symbol, str]:
    return {symbol: reason for value in values for symbol, reason in value.leaks.items()}
