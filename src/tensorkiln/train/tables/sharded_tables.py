"""A worker's shares of a model's sharded tables, with their optimizers' state."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tensorkiln.collective.tensors import Exchange
from tensorkiln.errors import ModelError
from tensorkiln.layers.sharded_embedding import layer_of
from tensorkiln.layers.sharding import LOOK_UP, outline_of_rows
from tensorkiln.model.keras_hooks import hooked
from tensorkiln.model.layers import sharded_layers
from tensorkiln.model.local_rows import LocalRows
from tensorkiln.model.weights import replicated
from tensorkiln.train.tables.averages import RowAverages
from tensorkiln.train.tables.checks import require_row_optimizer
from tensorkiln.train.tables.updates import RULES, RowGradient

SLOTS = "tables/"


class ShardedTables:
    def __init__(self, model: Any, exchange: Exchange) -> None:
        self._model, self.exchange, self.mesh = model, exchange, exchange.mesh
        self._slots: dict[Any, tuple[type, dict[str, Any]]] = {}
        self.averages = RowAverages()

    @property
    def layers(self) -> list[Any]:
        return sharded_layers(self._model)

    @property
    def variables(self) -> list[Any]:
        """All that hold a share of a table's rows."""
        slots = [slot for _, own in self._slots.values() for slot in own.values()]
        return [*(layer.table for layer in self.layers), *slots, *self.averages.variables]

    def optimizer_for(self, layer: Any, applier: Any) -> Any:
        """Returns the optimizer that updates a table when `applier` is given its gradient, and makes its slots."""
        optimizer = layer.optimizer or applier
        require_row_optimizer(layer, applier)
        firsts = RULES[type(optimizer)].slots(optimizer)
        kind, slots = self._slots.get(layer, (None, {}))
        if kind is not type(optimizer) or slots.keys() != firsts.keys():
            with tf.init_scope(), tf.device(layer.table.device):
                slots = {
                    name: tf.Variable(tf.fill(layer.table.shape, tf.cast(first, layer.table.dtype)), False)
                    for name, first in firsts.items()
                }
            self._slots[layer] = type(optimizer), slots
        return optimizer

    def update(self, layer: Any, optimizer: Any, gradient: RowGradient) -> None:
        self.averages.catch_up(layer, gradient.rows)
        rate = tf.cast(optimizer.learning_rate, layer.table.dtype)
        RULES[type(optimizer)].update(optimizer, layer.table, self._slots[layer][1], gradient, rate)

    def slots(self) -> dict[str, LocalRows]:
        """Returns the optimizers' state, by its names in a checkpoint."""
        return {
            f"{SLOTS}{number}/{self._slots[layer][0].__name__}/{name}": LocalRows.of(layer, slot)
            for number, layer in enumerate(self.layers)
            for name, slot in self._slots.get(layer, (None, {}))[1].items()
        }

    def non_finite(self) -> Any:
        """Returns a trainable layer whose rows here are not all finite, if there is one."""
        for layer in self.layers:
            if layer.trainable and not all(
                np.isfinite(rows).all() for _, rows in LocalRows.of(layer).own_blocks()
            ):
                return layer
        return None


def restore_rows(own: Mapping[str, LocalRows], stored: Mapping[str, Any]) -> bool:
    """Returns whether all were found. Every worker must call this."""
    found = {
        name: stored[name]
        for name, rows in own.items()
        if name in stored and stored[name].shape == rows.shape
    }
    for name, source in found.items():
        own[name].assign(source)
    return len(found) == len(own)


@contextlib.contextmanager
def optimizers_without_tables() -> Iterator[None]:
    """Keeps sharded tables from Keras's optimizers, which would make slots for them and pass over them."""

    def build(original: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        def kept(given: Any) -> Any:
            return replicated(given) if isinstance(given, Sequence) and any(map(layer_of, given)) else given

        return original(
            optimizer, *map(kept, arguments), **{name: kept(each) for name, each in keywords.items()}
        )

    def apply(original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        variables = None if trainable_variables is None else list(trainable_variables)
        if not (layer := next(filter(None, map(layer_of, variables or ())), None)):
            return original(optimizer, grads, variables)
        if LOOK_UP.get() is not outline_of_rows:
            raise ModelError(
                f"ShardedEmbedding {layer.name!r} is trained outside the steps of `fit`, in `build` or a callback. "
                "Call tk.fit once for each stage, with the last one's result as warm_start."
            )
        pairs = [pair for pair in zip(grads, variables or (), strict=True) if not layer_of(pair[1])]
        return original(optimizer, [g for g, _ in pairs], [v for _, v in pairs])

    with hooked("optimizer_build", build), hooked("optimizer_apply", apply):
        yield
