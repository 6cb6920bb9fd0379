"""Finds a model's layers, and reads and sets their vocabularies and bin boundaries, which are not weights."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tensorkiln.data.vocabulary.tables import special_tokens, token_array, tokens_of
from tensorkiln.layers import ShardedEmbedding
from tensorkiln.model.keras_hooks import ADAPTABLE, LOOKUPS, hooked, is_hooked
from tensorkiln.model.vocabularies import set_tokens, set_vocabulary, vocabulary_of


def all_layers(model: Any) -> list[Any]:
    """The model and every layer within it, in an order that is the same in every process."""
    found: dict[int, Any] = {}

    def visit(value: Any) -> None:
        if isinstance(value, keras.layers.Layer):
            if id(value) not in found:
                found[id(value)] = value
                if not isinstance(value, ADAPTABLE):
                    visit(list(vars(value).values()))
        elif isinstance(value, Mapping):
            visit(list(value.values()))
        elif isinstance(value, list | tuple):
            for item in value:
                visit(item)

    visit(model)
    return list(found.values())


def sharded_layers(model: Any) -> list[Any]:
    return [layer for layer in all_layers(model) if isinstance(layer, ShardedEmbedding) and layer.built]


def optimizers_of(model: Any, with_tables: bool = True) -> dict[str, Any]:
    """The model's optimizer and those that it or its layers hold, such as a GAN's, as messages call them."""
    found = {} if model.optimizer is None else {"the optimizer": model.optimizer}
    for layer in all_layers(model):
        if isinstance(layer, ShardedEmbedding) and not with_tables:
            continue
        for name, value in vars(layer).items():
            if isinstance(value, keras.optimizers.Optimizer) and value not in found.values():
                found[f"the optimizer {name}" + ("" if layer is model else f" of {layer.name}")] = value
    return found


def table_layers(model: Any) -> list[Any]:
    return [
        layer for layer in all_layers(model) if isinstance(layer, (*LOOKUPS, keras.layers.Discretization))
    ]


def is_unadapted(layer: Any) -> bool:
    if isinstance(layer, keras.layers.Discretization):
        return layer.bin_boundaries is None
    if isinstance(layer, keras.layers.Normalization):
        if layer.get_config()["mean"] is not None:
            return False
        weights = layer.get_weights()
        return not weights or bool((weights[0] == 0).all() and (weights[1] == 1).all())
    return isinstance(layer, LOOKUPS) and layer.vocabulary_size() == len(special_tokens(layer))


def tables_of(model: Any, in_order_of_use: Sequence[Any]) -> list[dict[str, Any]]:
    use = {id(layer): number for number, layer in enumerate(in_order_of_use)}
    tables: list[dict[str, Any]] = []
    for layer in table_layers(model):
        table, config = table_of(layer), layer.get_config()
        table["use"] = use.get(id(layer), len(use))
        if "tokens" in table and config["output_mode"] != "int":
            table["width"] = config["max_tokens"] if config["pad_to_max_tokens"] else len(table["tokens"])
        tables.append(table)
    return tables


def table_of(layer: Any) -> dict[str, Any]:
    """A layer's vocabulary or bin boundaries. All but the Tokens is JSON."""
    if isinstance(layer, keras.layers.Discretization):
        return {"layer": layer.name, "boundaries": [float(edge) for edge in layer.bin_boundaries]}
    tokens = vocabulary_of(layer)
    table = {"layer": layer.name, "tokens": tokens, "special": len(special_tokens(layer))}
    if layer.get_config()["output_mode"] == "tf_idf":
        store: dict[str, Any] = {}
        layer.save_own_variables(store)
        table["idf"] = np.asarray(store["idf_weights"])[: len(tokens)].tolist()
    return table


def set_table(layer: Any, table: Mapping[str, Any]) -> None:
    if "boundaries" in table:
        layer.bin_boundaries = list(table["boundaries"])
    elif "idf" in table and table["tokens"].special == special_tokens(layer):
        set_tokens(
            layer, list(table["tokens"]), table["idf"]
        )  # or Keras would average the unknown's factor anew
    else:
        set_vocabulary(
            layer, table["tokens"].array, table["idf"][table["special"] :] if "idf" in table else None
        )


@contextlib.contextmanager
def whole_tokens() -> Iterator[None]:
    """Keeps vocabularies out of fixed-width strings while the user's code, or Keras, makes and saves layers."""

    def set_vocabulary(original: Any, layer: Any, vocabulary: Any, idf_weights: Any = None) -> None:
        is_list = isinstance(vocabulary, list | tuple)
        original(layer, token_array(vocabulary) if is_list else vocabulary, idf_weights)

    def get_vocabulary(original: Any, layer: Any, include_special_tokens: bool = True) -> list[Any]:
        return tokens_of(layer, include_special_tokens)

    with contextlib.ExitStack() as stack:
        if not is_hooked("set_vocabulary"):  # by another thread
            stack.enter_context(hooked("set_vocabulary", set_vocabulary))
            stack.enter_context(hooked("get_vocabulary", get_vocabulary))
        yield


def finalise(model: Any) -> None:
    """Renews the copies of its weights with which each Normalization layer computes."""
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


@contextlib.contextmanager
def watching_adaptables(hook: Callable[[Any, Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """Routes each call of an adaptable layer through `hook(layer, inputs, proceed)`."""
    is_inside = False

    def outermost(original: Any, layer: Any, inputs: Any, *rest: Any, **keywords: Any) -> Any:
        nonlocal is_inside
        if is_inside:  # a TextVectorization's own lookup
            return original(layer, inputs, *rest, **keywords)
        is_inside = True
        try:
            return hook(layer, inputs, lambda: original(layer, inputs, *rest, **keywords))
        finally:
            is_inside = False

    with hooked("adaptable", outermost):
        yield
