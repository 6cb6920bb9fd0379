"""A list-wise ranking model that takes raw strings: a user's history and candidates in, a score for each out."""

import keras
from keras import layers, ops

CATEGORIES = ("id", "type", "year")
NO_RATING = -1.0
"""Pads the lists of ratings."""


def listwise_loss(ratings, scores):
    """Cross-entropy between a list's softmax of the scores and its shares of the gain."""
    is_real = ratings != NO_RATING
    gains = ops.where(is_real, 2**ratings - 1, 0)
    shares = ops.divide_no_nan(gains, ops.sum(gains, axis=1, keepdims=True))
    return -ops.sum(shares * ops.log_softmax(ops.where(is_real, scores, -1e9)), axis=1)


def ndcg_at_10(ratings, scores):
    is_real = ratings != NO_RATING
    gains = ops.where(is_real, 2**ratings - 1, 0)

    def dcg(keys):
        top = ops.take_along_axis(gains, ops.argsort(-keys, axis=1)[:, :10], axis=1)
        return ops.sum(top / ops.log2(1 + ops.cumsum(ops.ones_like(top), axis=1)), axis=1)

    return ops.divide_no_nan(dcg(ops.where(is_real, scores, -1e9)), dcg(gains))


class TitleEncoder(layers.Layer):
    """Word indices (lists, items, words) to a vector for each item."""

    def __init__(self, embedding: layers.Embedding, units: int, **keywords) -> None:
        super().__init__(**keywords)
        self.embedding, self.lstm = embedding, layers.LSTM(units)
        self.lstm.supports_masking = True  # it does use the mask, but Keras would warn that it drops it

    def build(self, shape) -> None:
        self.embedding.build()
        self.lstm.build((None, None, self.embedding.output_dim))

    def call(self, words):
        lists, items, width = ops.shape(words)
        titles = ops.reshape(words, (lists * items, width))
        encoded = self.lstm(self.embedding(titles), mask=titles != 0)
        return ops.reshape(encoded, (lists, items, self.lstm.units))

    def compute_output_shape(self, shape):
        return (*shape[:2], self.lstm.units)


class Match(layers.Layer):
    """Each candidate beside its product with the user's taste: the history, weighted by how much it pleased."""

    def call(self, candidates, history, ratings):
        is_real = ops.cast(ratings != NO_RATING, "float32")
        count = ops.maximum(ops.sum(is_real, axis=1, keepdims=True), 1)
        mean = ops.sum(ratings * is_real, axis=1, keepdims=True) / count
        weights = (ratings - mean) * is_real / ops.sqrt(count)
        taste = ops.sum(history * weights[:, :, None], axis=1, keepdims=True)
        return ops.concatenate([candidates, candidates * taste], axis=-1)


def build(
    vocabularies: dict[str, list[str]],
    embedding_file: str | None,
    embedding_size: int,
    lstm_size: int,
    hidden_sizes: list[int],
    dropout: float,
    learning_rate: float,
) -> keras.Model:
    # Index 0 is for padding, and 1 for whatever the vocabulary lacks.
    lookups = {
        name: layers.StringLookup(vocabulary=each, mask_token="") for name, each in vocabularies.items()
    }
    if embedding_file:
        vectors = vocabularies["title"].embeddings(embedding_file, lookups["title"])
        words = layers.Embedding(*vectors.shape, weights=vectors)
    else:
        words = layers.Embedding(lookups["title"].vocabulary_size(), embedding_size)
    encoders = {"title": TitleEncoder(words, lstm_size)}
    for name in CATEGORIES:
        encoders[name] = layers.Embedding(lookups[name].vocabulary_size(), embedding_size)

    inputs = {"history_item_relevance": keras.Input((None,), name="history_item_relevance")}

    def encoded(prefix: str) -> keras.KerasTensor:
        parts = []
        for name, encoder in encoders.items():
            shape = (None, None) if name == "title" else (None,)
            inputs[prefix + name] = keras.Input(shape, dtype="string", name=prefix + name)
            parts.append(encoder(lookups[name](inputs[prefix + name])))
        return layers.Concatenate()(parts)

    hidden = Match()(encoded("item_"), encoded("user_history_item_"), inputs["history_item_relevance"])
    for size in hidden_sizes:
        hidden = layers.Dropout(dropout)(layers.Dense(size, "relu")(hidden))
    # A bias would move all of a list's scores alike, which the loss cannot see.
    scores = ops.squeeze(layers.Dense(1, use_bias=False)(hidden), axis=-1)

    model = keras.Model(inputs, scores)
    model.compile(keras.optimizers.Adam(learning_rate), listwise_loss, metrics=[ndcg_at_10])
    return model
