"""Takes a snapshot of a live model, and puts one back."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensorkiln.errors import ModelError
from tensorkiln.model.building import with_open_or_fixed_batch
from tensorkiln.model.graphs import trace
from tensorkiln.model.inputs import packed
from tensorkiln.model.layers import all_layers, finalise, set_table, table_layers, watching_adaptables
from tensorkiln.model.recipe import Recipe
from tensorkiln.model.snapshot import Snapshot


def read(variables: Iterable[Any]) -> list[np.ndarray]:
    return [np.array(variable.numpy(), copy=None) for variable in variables]


def write(variables: Iterable[Any], values: Iterable[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def weight_names(model: Any) -> list[str]:
    """Gives each weight a unique name that does not depend on the model's own name."""
    seen: Counter[str] = Counter()
    names = []
    for weight in model.weights:
        path = weight.path.removeprefix(f"{model.name}/")
        names.append(f"{path}#{seen[path]}" if seen[path] else path)
        seen[path] += 1
    return names


def restore_weights(model: Any, snapshot: Snapshot, remedy: str) -> None:
    have, stored = [tuple(w.shape) for w in model.weights], [w.shape for w in snapshot.weights]
    if have != stored:
        odd = next((n for n, pair in enumerate(zip(have, stored, strict=False)) if pair[0] != pair[1]), None)
        detail = f"it has {len(have)} weights, not {len(stored)}"
        if odd is not None:
            detail = f"{weight_names(model)[odd]!r} has shape {have[odd]}, not {stored[odd]}"
        raise ModelError(f"The model is not the one that was saved: {detail}. {remedy}")
    write(model.weights, snapshot.weights)
    finalise(model)


def restore_tables(model: Any, tables: Sequence[Mapping[str, Any]], build: Any, remedy: str) -> None:
    """Sets the vocabularies, then has `build()` run the model: a layer's width may depend on them."""
    waiting = [table for table in tables if "lora" not in table]
    layers = table_layers(model)
    if len(layers) == len(waiting):
        for layer, table in zip(layers, waiting, strict=True):
            _set_matching(layer, table, remedy)
        build()
        return

    # Some are made only when their parent is first called. They were saved with the order of their first use.
    by_use = sorted(waiting, key=lambda table: table["use"])
    done: set[int] = set()

    def on_call(layer: Any, inputs: Any, proceed: Any) -> Any:
        if id(layer) not in done and by_use and any(layer is member for member in table_layers(model)):
            done.add(id(layer))
            with tf.init_scope():
                _set_matching(layer, by_use.pop(0), remedy)
        return proceed()

    with watching_adaptables(on_call):
        build()
    if len(table_layers(model)) != len(waiting):
        raise ModelError(f"The model is not the one that was saved: its lookup layers differ. {remedy}")


def revive(model: Any, recipe: Recipe, snapshot: Snapshot, remedy: str, batch_size: int | None = None) -> Any:
    """Gives a newly made model the trained state. `batch_size` is for one that cannot be built without it."""

    def call(rows: int | None) -> None:
        given = [
            keras.Input(each.shape, rows, each.dtype, ragged=each.lists == "ragged") for each in recipe.inputs
        ]
        inputs = packed(model, recipe, given)
        if rows is None:
            model(inputs)
            return

        # Keras cannot build a stateful layer, or one that only runs eagerly, from its own symbolic tensors.
        def on_zeros() -> None:
            model(keras.tree.map_structure(_zeros, inputs))

        if model.run_eagerly:
            on_zeros()  # the weights that this changes are overwritten
        else:
            trace(on_zeros)

    def build() -> None:
        if all(layer.built for layer in all_layers(model)):
            return
        try:
            with_open_or_fixed_batch(call, lambda: batch_size)
        except (NotImplementedError, TypeError, ValueError):
            if not has_own_train_step(model):  # such a model may have no `call` for these inputs
                raise

    restore_tables(model, snapshot.tables, build, remedy)
    restore_weights(model, snapshot, remedy)
    return model


def has_own_train_step(model: Any) -> bool:
    return getattr(model.train_step, "__func__", None) is not keras.Model.train_step


def _zeros(like: Any) -> Any:
    zeros = tf.zeros([size or 1 for size in like.shape], like.dtype)
    return tf.RaggedTensor.from_tensor(zeros) if like.ragged else zeros


def _set_matching(layer: Any, table: Mapping[str, Any], remedy: str) -> None:
    if isinstance(layer, keras.layers.Discretization) != ("boundaries" in table):
        raise ModelError(f"The model is not the one that was saved: layer {layer.name!r} differs. {remedy}")
    set_table(layer, table)
