"""Adapts lookup, normalisation and text layers over all training rows, identically in every worker."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from tensorkiln.data.columns.markers import marker
from tensorkiln.data.columns.nesting import STRING
from tensorkiln.data.vocabulary.tables import lookup_in, special_tokens
from tensorkiln.errors import TensorkilnError
from tensorkiln.model.building import with_open_or_fixed_batch
from tensorkiln.model.graphs import trace, upstream
from tensorkiln.model.keras_hooks import LOOKUPS
from tensorkiln.model.layers import all_layers, is_unadapted, sharded_layers, watching_adaptables
from tensorkiln.model.recipe import Recipe, feature_key
from tensorkiln.model.vocabularies import encoded, is_utf8, set_tokens, set_vocabulary
from tensorkiln.train.feeds.feed import Feed
from tensorkiln.train.setup.adapting.counting import refusal, tally
from tensorkiln.train.setup.adapting.token_counts import Ranking

Forward = Callable[[dict[str, Any]], Any]
Finish = Callable[[Any, Any], None]
"""Gives a layer its state, from the tally of its inputs."""


class _Stop(BaseException):
    """Ends a trace early. Keras would rewrap an Exception."""


@dataclass
class _Use:
    layer: Any
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)


def refuse_unadapted(model: Any, adapted: Mapping[int, Any]) -> None:
    for layer in all_layers(model):
        if id(layer) not in adapted and is_unadapted(layer):
            raise refusal(layer, "a trace of the model does not reach it")


class Adapter:
    """Builds a model and adapts its layers. `forward` calls it on tensors by `feature_key`."""

    def __init__(self, model: Any, forward: Forward, feed: Feed, recipe: Recipe) -> None:
        self._model, self._forward, self._feed, self._recipe = model, forward, feed, recipe
        self._pending: dict[int, bool] = {}
        self._rows: int | None = None
        """The batch size, if the model cannot be traced without."""
        self.adapted: dict[int, int] = {}
        """How many uses were counted, by the id of each adapted layer."""

    @property
    def signature(self) -> dict[str, Any]:
        features = self._recipe.features.items()
        return {feature_key(name): tf.TensorSpec((self._rows, *s.shape), s.dtype) for name, s in features}

    def adapt(self, finish: Finish) -> None:
        """Layers in series take a pass over the rows each."""
        members = all_layers(self._model)
        if self._model.run_eagerly and all(each.built and not is_unadapted(each) for each in members):
            return  # Keras would never trace it, and its Python may keep what it is called on
        while ready := self._ready():
            layers = [use.layer for use in ready]
            declared = getattr(self._model, "inputs", None) or ()
            is_fixed = bool(self._rows) or any(each.shape[0] for each in declared)
            totals = tally(layers, self._inputs_of(ready), self._feed, self._recipe, is_fixed)
            for use, total in zip(ready, totals, strict=True):
                finish(use.layer, total)
                self.adapted[id(use.layer)], self._pending[id(use.layer)] = len(use.inputs), False

    def _ready(self) -> list[_Use]:
        """The uses of the layers to adapt whose inputs wait for no other."""
        ready: list[_Use] = []

        def find(tensors: dict[str, Any]) -> None:
            ready.clear()
            uses = self._uses(tensors)
            for use in uses:
                behind = upstream(use.inputs)
                self._require_adaptable(use.layer, behind, tensors)
                if not any(out.op in behind for other in uses for out in other.outputs):
                    ready.append(use)
            if uses and not ready:
                raise refusal(uses[0].layer, "it reads its own output")

        # Apart from `find`, because Keras calls a layer once more to build it.
        if not all(layer.built for layer in all_layers(self._model)):
            self._trace(lambda tensors: self._uses(tensors, is_building=True))
        self._trace(find)
        return ready

    def _trace(self, function: Forward) -> None:
        def look(tensors: dict[str, Any]) -> None:
            function(tensors)

        def attempt(rows: int | None) -> None:
            self._rows = self._rows or rows
            trace(look, self.signature)

        with_open_or_fixed_batch(attempt, lambda: self._feed.read().take(1).rows)

    def _call(self, tensors: dict[str, Any]) -> None:
        try:
            self._forward(tensors)
        except Exception as error:
            # Such a model need not be traceable. Its first real call builds the rest.
            if isinstance(error, TensorkilnError) or not self._model.run_eagerly:
                raise

    def _inputs_of(self, ready: list[_Use]) -> Callable[[dict[str, Any]], list[tuple[Any, Any]]]:
        wanted = {id(use.layer): len(use.inputs) for use in ready}

        def inputs_of(tensors: dict[str, Any]) -> list[tuple[Any, Any]]:
            uses = [use for use in self._uses(tensors, wanted) if id(use.layer) in wanted]
            return [(use.layer, given) for use in uses for given in use.inputs]

        return inputs_of

    def _uses(
        self, tensors: dict[str, Any], wanted: Mapping[int, int] | None = None, is_building: bool = False
    ) -> list[_Use]:
        """Traces the model, with stand-in state in the layers to adapt, until it has seen the `wanted` uses."""
        uses: dict[int, _Use] = {}
        calls = {} if is_building else dict.fromkeys(self.adapted, 0)

        def record(layer: Any, inputs: Any, proceed: Any) -> Any:
            if id(layer) in calls:
                calls[id(layer)] += 1
                if calls[id(layer)] > self.adapted[id(layer)]:
                    raise refusal(layer, "it is used twice, and a width is open (set pad_to_max_tokens)")
            if id(layer) not in self._pending:
                with tf.init_scope():
                    self._pending[id(layer)] = is_unadapted(layer)
                    if self._pending[id(layer)] and not _is_unsized(layer):
                        give_stand_in(layer)
            if not self._pending[id(layer)]:
                return proceed()
            use = uses.setdefault(id(layer), _Use(layer))
            use.inputs.append(inputs)
            has_all = wanted and all(key in uses and len(uses[key].inputs) == n for key, n in wanted.items())
            if has_all or _is_unsized(layer):
                raise _Stop
            output = proceed()
            # A ragged output has its input's row lengths.
            given, made = (tf.nest.flatten(each, expand_composites=True) for each in (inputs, output))
            use.outputs += [part for part in made if not any(part is each for each in given)]
            return output

        with watching_adaptables(record), contextlib.suppress(_Stop):
            self._call(tensors)
        return list(uses.values())

    def _require_adaptable(self, layer: Any, behind: set[Any], tensors: dict[str, Any]) -> None:
        if not any(layer is member for member in all_layers(self._model)):
            raise refusal(layer, "it is not part of the model")
        if layer.get_config().get("invert"):
            raise refusal(layer, "it maps indices back to tokens")
        if not any(tensor.op in behind for tensor in tensors.values()):
            raise refusal(layer, "it reads no column")
        trainable = {id(weight.value.handle) for weight in self._model.trainable_weights}
        captures = next(iter(tensors.values())).graph.captures
        if any(id(outer) in trainable and inner.op in behind for outer, inner in captures):
            raise refusal(layer, "it reads the output of trainable weights, not a column")
        tables = {id(each.table.handle) for each in sharded_layers(self._model)}
        if any(id(outer) in tables and inner.op in behind for outer, inner in captures):
            raise refusal(layer, "it reads the output of a ShardedEmbedding, not a column")


def _is_unsized(layer: Any) -> bool:
    """Whether the layer's width is that of its vocabulary, so that nothing after it can be built yet."""
    config = layer.get_config() if isinstance(layer, LOOKUPS) else None
    return config is not None and config["output_mode"] != "int" and not config["pad_to_max_tokens"]


def give_stand_in(layer: Any) -> None:
    if isinstance(layer, keras.layers.Discretization):
        layer.bin_boundaries = [float(edge) for edge in range(layer.num_bins - 1)]
    elif isinstance(layer, LOOKUPS):
        token = 2**62 if isinstance(layer, keras.layers.IntegerLookup) else "stand-in"
        set_tokens(layer, [token], [1.0] if layer.get_config()["output_mode"] == "tf_idf" else None)


def finish_afresh(layer: Any, total: Any) -> None:
    """Gives a layer the state that Keras's own `adapt` would."""
    if isinstance(layer, keras.layers.Normalization):
        mean, _, *rest = layer.get_weights()
        layer.set_weights(
            [*(np.broadcast_to(each, mean.shape) for each in (total.mean, total.variance)), *rest]
        )
        layer.finalize_state()
    elif isinstance(layer, keras.layers.Discretization):
        if total.is_empty:
            raise refusal(layer, "the training rows hold no value for it")
        layer.bin_boundaries = total.boundaries(layer.num_bins)
    else:
        limit = layer.get_config()["max_tokens"]
        room = limit and max(limit - len(special_tokens(layer)), 0)
        finish_lookup(layer, total.ranking(reserved_tokens(layer), room))


def finish_lookup(layer: Any, ranking: Ranking) -> None:
    config, special = layer.get_config(), special_tokens(layer)
    tokens = ranking.tokens[: config["max_tokens"] and max(config["max_tokens"] - len(special), 0)]
    if not len(tokens):
        raise refusal(layer, "the training rows hold no token for it")
    idf = ranking.idf(slice(len(tokens))) if config["output_mode"] == "tf_idf" else None
    set_vocabulary(layer, decoded(layer, tokens), idf)


def reserved_tokens(layer: Any) -> list[Any]:
    """The mask, the out-of-vocabulary token and the marker of padding, as they are counted."""
    lookup = lookup_in(layer)
    padding = marker("int64" if isinstance(layer, keras.layers.IntegerLookup) else STRING)
    return encoded(layer, [lookup.mask_token, lookup.oov_token, padding])


def decoded(layer: Any, tokens: pa.Array) -> pa.Array:
    """Turns counted bytes into text."""
    encoding = lookup_in(layer).encoding if tokens.type != pa.int64() else None
    try:
        if encoding and not is_utf8(layer):
            return pa.array([token.decode(encoding) for token in tokens.to_pylist()], pa.large_string())
        return tokens.cast(pa.large_string()) if encoding else tokens
    except (UnicodeDecodeError, pa.ArrowInvalid):
        raise refusal(layer, f"its column holds bytes that are not {str(encoding).upper()}") from None
