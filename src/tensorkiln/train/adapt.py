"""Adapts lookup, normalisation and text layers over all training rows, identically in every worker."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensorkiln.data.convert import ColumnSpec, to_numpy
from tensorkiln.data.nesting import longest_lists
from tensorkiln.errors import ModelError
from tensorkiln.model.graphs import tensor_spec, trace, upstream
from tensorkiln.model.layers import LOOKUPS, all_layers, is_unadapted, set_tokens, watching_adaptables
from tensorkiln.train.feed import Feed, Rows
from tensorkiln.train.statistics import Moments, Quantiles, TokenCounts

Forward = Callable[[dict[str, Any]], Any]
_OURSELVES = "Adapt it in `build`, or give it its vocabulary, mean or boundaries."


class _Unsized(BaseException):
    """Ends a trace at a layer whose width depends on its vocabulary. Keras would rewrap an Exception."""


@dataclass
class _Use:
    layer: Any
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)


def adapt(model: Any, forward: Forward, feed: Feed, specs: Mapping[str, ColumnSpec]) -> None:
    """`forward` calls the model on arrays by the keys of `specs`. Layers in series take a pass each."""
    adapter = _Adapter(model, forward, feed, specs)
    while adapter.adapt_next():
        pass
    adapter.verify()


def refuse_unadapted(model: Any, adapted: Mapping[int, Any] | None = None) -> None:
    for layer in all_layers(model):
        if id(layer) not in (adapted or {}) and is_unadapted(layer):
            raise _refusal(layer, "calling the model on a row does not reach it")


class _Adapter:
    def __init__(self, model: Any, forward: Forward, feed: Feed, specs: Mapping[str, ColumnSpec]) -> None:
        self._model, self._forward, self._feed, self._specs = model, forward, feed, specs
        self._sample = {key: tf.constant(values) for key, values in feed.sample().items() if key in specs}
        self._pending: dict[int, bool] = {}
        self._adapted: dict[int, int] = {}
        """How many of each adapted layer's uses were counted."""

    def adapt_next(self) -> bool:
        if not self._uses(self._sample):  # run eagerly first, which also builds the model
            return False
        ready: list[tuple[Any, int, tuple[str, ...]]] = []

        def find(tensors: dict[str, Any]) -> None:
            uses = self._uses(tensors)
            placeholders = {key: tensor.op for key, tensor in tensors.items()}
            for use in uses:
                behind = upstream(use.inputs)
                self._require_adaptable(use.layer, behind, tensors)
                if not any(out.op in behind for other in uses for out in other.outputs):
                    padded = tuple(
                        key for key, op in placeholders.items() if op in behind and self._specs[key].varies
                    )
                    ready.append((use.layer, len(use.inputs), padded))
            if not ready:
                raise _refusal(uses[0].layer, "it reads its own output")

        trace(find, self._signature())
        for padded in dict.fromkeys(padded for _, _, padded in ready):
            self._count([layer for layer, _, keys in ready if keys == padded], padded)
        self._adapted |= {id(layer): count for layer, count, _ in ready}
        self._pending |= {id(layer): False for layer, _, _ in ready}
        return True

    def verify(self) -> None:
        refuse_unadapted(self._model, self._adapted)
        calls = dict.fromkeys(self._adapted, 0)

        def count(layer: Any, inputs: Any, proceed: Any) -> Any:
            if id(layer) in calls:
                calls[id(layer)] += 1
                if calls[id(layer)] > self._adapted[id(layer)]:
                    raise _refusal(layer, "it is used twice, and its width is open (set pad_to_max_tokens)")
            return proceed()

        if calls:
            with watching_adaptables(count):
                self._forward(self._sample)

    def _signature(self) -> dict[str, Any]:
        return {key: tensor_spec(spec) for key, spec in self._specs.items()}

    def _uses(self, tensors: dict[str, Any]) -> list[_Use]:
        """Calls the model, with stand-in state in the layers that are still to be adapted."""
        uses: dict[int, _Use] = {}

        def record(layer: Any, inputs: Any, proceed: Any) -> Any:
            if id(layer) not in self._pending:
                with tf.init_scope():
                    self._pending[id(layer)] = is_unadapted(layer)
                    if self._pending[id(layer)] and not _is_unsized(layer):
                        give_stand_in(layer)
            if not self._pending[id(layer)]:
                return proceed()
            use = uses.setdefault(id(layer), _Use(layer))
            use.inputs.append(inputs)
            if _is_unsized(layer):
                raise _Unsized
            if isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup) and _is_index(layer):
                output = tf.zeros(tf.shape(inputs), tf.int64)  # num_oov_indices=0 would refuse every token
                output = tf.ensure_shape(output, inputs.shape)
            else:
                output = proceed()
            use.outputs += tf.nest.flatten(output, expand_composites=True)
            return output

        with watching_adaptables(record), contextlib.suppress(_Unsized):
            self._forward(tensors)
        return list(uses.values())

    def _require_adaptable(self, layer: Any, behind: set[Any], tensors: dict[str, Any]) -> None:
        if not any(layer is member for member in all_layers(self._model)):
            raise _refusal(layer, "it is not part of the model")
        if layer.get_config().get("invert"):
            raise _refusal(layer, "it maps indices back to tokens")
        if not any(tensor.op in behind for tensor in tensors.values()):
            raise _refusal(layer, "it reads no column")
        trainable = {id(weight.value.handle) for weight in self._model.trainable_weights}
        captures = next(iter(tensors.values())).graph.captures
        if any(id(outer) in trainable and inner.op in behind for outer, inner in captures):
            raise _refusal(layer, "it reads the output of trainable weights, not a column")

    def _count(self, layers: list[Any], padded: tuple[str, ...]) -> None:
        def inputs_of(tensors: dict[str, Any]) -> list[list[Any]]:
            uses = {id(use.layer): use.inputs for use in self._uses(tensors)}
            return [uses[id(layer)] for layer in layers]

        capture = trace(inputs_of, self._signature())
        tallies = [_tally_for(layer) for layer in layers]
        for rows in self._feed.own_rows():
            for group in self._unpadded(rows, padded):
                arrays = {
                    key: tf.constant(to_numpy(group[spec.column], spec)) for key, spec in self._specs.items()
                }
                for layer, tally, tensors in zip(layers, tallies, capture(arrays), strict=True):
                    for tensor in tensors:
                        _add(layer, tally, tensor)
        for layer, everyone in zip(layers, zip(*self._feed.ring.gather(tallies), strict=True), strict=True):
            total = _tally_for(layer)
            for tally in everyone:
                total.merge(tally)
            _finish(layer, total)

    def _unpadded(self, rows: Rows, padded: tuple[str, ...]) -> Iterator[Rows]:
        """Groups rows whose lists have the same lengths, so that padding is not counted as data."""
        if not padded:
            yield rows
            return
        count = len(next(iter(rows.values())))
        columns = [rows[self._specs[key].column] for key in padded]
        lengths = np.concatenate(
            [longest_lists(column, np.arange(count), count) for column in columns], axis=1
        )
        kinds, members = np.unique(lengths, axis=0, return_inverse=True)
        for number, kind in enumerate(kinds):
            if kind.any() or not kind.size:
                chosen = np.flatnonzero(members.reshape(-1) == number)
                yield {name: array.take(chosen) for name, array in rows.items()}


def _is_index(layer: Any) -> bool:
    config = layer.get_config()
    return config["output_mode"] == "int" and not config.get("invert")


def _is_unsized(layer: Any) -> bool:
    return isinstance(layer, LOOKUPS) and not _is_index(layer) and not layer.get_config()["pad_to_max_tokens"]


def give_stand_in(layer: Any) -> None:
    if isinstance(layer, keras.layers.Discretization):
        layer.bin_boundaries = [float(edge) for edge in range(layer.num_bins - 1)]
    elif isinstance(layer, LOOKUPS):
        token = 2**62 if isinstance(layer, keras.layers.IntegerLookup) else "stand-in"
        set_tokens(layer, [token], [1.0] if layer.get_config()["output_mode"] == "tf_idf" else None)


def _tally_for(layer: Any) -> Any:
    if isinstance(layer, keras.layers.Normalization):
        return Moments(layer.axis)
    if isinstance(layer, keras.layers.Discretization):
        return Quantiles()
    return TokenCounts(counts_rows=layer.get_config()["output_mode"] == "tf_idf")


def _add(layer: Any, tally: Any, tensor: Any) -> None:
    if isinstance(layer, keras.layers.TextVectorization):
        tensor = _tokenised(layer, tensor)
    if isinstance(tensor, tf.RaggedTensor):
        flat = tensor.merge_dims(1, -1) if tensor.shape.rank > 2 else tensor
        if isinstance(tally, TokenCounts):
            tally.add_tokens(flat.values.numpy(), flat.value_rowids().numpy(), int(flat.nrows()))
        else:
            tally.add(tensor.flat_values.numpy())
    else:
        values = tensor.numpy()
        tally.add(values.astype(np.int64) if isinstance(layer, keras.layers.IntegerLookup) else values)


def _tokenised(layer: Any, texts: Any) -> Any:
    """The tokens that the layer makes of texts, by way of a twin that is adapted on just those."""
    overrides = {"max_tokens": None, "output_mode": "int", "output_sequence_length": None, "ragged": True}
    kept = ("standardize", "split", "ngrams", "encoding")
    twin = keras.layers.TextVectorization(**{key: layer.get_config()[key] for key in kept}, **overrides)
    twin.adapt(tf.data.Dataset.from_tensors(texts))
    vocabulary = tf.constant([str(token) for token in twin.get_vocabulary()])
    indices = twin(texts) if len(vocabulary) > 2 else tf.zeros([len(texts), 0], tf.int64)
    return tf.gather(vocabulary, indices)


def _finish(layer: Any, tally: Any) -> None:
    if isinstance(layer, keras.layers.Normalization):
        layer.set_weights([np.asarray(tally.mean), np.asarray(tally.variance), *layer.get_weights()[2:]])
        layer.finalize_state()
        return
    if isinstance(layer, keras.layers.Discretization):
        layer.bin_boundaries = tally.boundaries(layer.num_bins)
        return
    config = layer.get_config()
    special = layer.get_vocabulary()[: layer.vocabulary_size() - len(layer.get_vocabulary(False))]
    marks = [*special, config.get("mask_token", ""), config.get("oov_token", "[UNK]")]
    tokens = tally.ranked([mark.encode() if isinstance(mark, str) else mark for mark in marks])
    tokens = tokens[: config["max_tokens"] - len(special)] if config["max_tokens"] else tokens
    if not tokens:
        raise _refusal(layer, "the training rows hold no token for it")
    idf = tally.idf(tokens) if config["output_mode"] == "tf_idf" else None
    try:
        set_tokens(layer, [token.decode() if isinstance(token, bytes) else token for token in tokens], idf)
    except UnicodeDecodeError:
        raise _refusal(layer, "its column holds bytes that are not UTF-8") from None


def _refusal(layer: Any, reason: str) -> ModelError:
    return ModelError(
        f"{type(layer).__name__} layer {layer.name!r} cannot be adapted: {reason}. {_OURSELVES}"
    )
