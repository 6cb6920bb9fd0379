import functools

import keras
import linear
import numpy as np
import pytest

from tensorkiln.api.result import weights_of
from tensorkiln.errors import ModelError

pytestmark = pytest.mark.usefixtures("warm")
MONDAY = {"word": list("aaaabbbccd"), "y": np.arange(10.0)}
TUESDAY = {"word": list("ccccaaaeeb"), "y": np.arange(10.0)}


def embedding(rate=0.1, **options):
    layers = [keras.layers.StringLookup(max_tokens=5), keras.layers.Embedding(5, 2), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((), dtype="string"), *layers])
    model.compile(keras.optimizers.SGD(rate), "mse", **options)
    return model


def rows_by_token(result):
    snapshot = weights_of(result, "result")
    return dict(zip(snapshot.tables[0]["tokens"], snapshot.weights[0].tolist(), strict=True))


def test_rows_follow_their_tokens_from_every_kind_of_source(tmp_path, capsys):
    old = linear.fit(tmp_path / "exported", embedding, MONDAY, epochs=2, export="last")
    linear.fit(tmp_path / "unexported", embedding, MONDAY, epochs=2)
    before = rows_by_token(old)

    for source in (old, tmp_path / "exported", old.export_dir, tmp_path / "unexported"):
        new = linear.fit(
            None, functools.partial(embedding, 0.0), TUESDAY, warm_start=source, seed=1, workers=2
        )
        after = rows_by_token(new)
        assert list(after) == ["[UNK]", "c", "a", "e", "b"]
        assert after.pop("e") not in before.values()
        assert after == {token: before[token] for token in after}
        assert np.array_equal(linear.weights(new)[-3:], linear.weights(old)[-3:])
        assert new.step == 1
        assert "4 of 5 rows followed their tokens" in capsys.readouterr().err


def test_a_changed_vocabulary_that_the_weights_cannot_follow_is_refused():
    def one_hot():
        lookup = keras.layers.StringLookup(max_tokens=5, output_mode="one_hot", pad_to_max_tokens=True)
        model = keras.Sequential([keras.Input((), dtype="string"), lookup, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    def numbered():
        model = keras.Sequential(
            [keras.Input((), dtype="int64"), keras.layers.Embedding(5, 2), keras.layers.Dense(1)]
        )
        model.compile("sgd", "mse")
        return model

    with pytest.raises(ModelError, match="feeds more than Embedding"):
        linear.fit(None, one_hot, TUESDAY, warm_start=linear.fit(None, one_hot, MONDAY))
    with pytest.raises(ModelError, match="run_eagerly"):
        eager = functools.partial(embedding, run_eagerly=True)
        linear.fit(None, eager, TUESDAY, warm_start=linear.fit(None, embedding, MONDAY))
    with pytest.raises(ModelError, match="no vocabulary for it"):
        linear.fit(
            None, embedding, TUESDAY, warm_start=linear.fit(None, numbered, {"id": [1, 2], "y": [0.0, 1.0]})
        )


def test_what_does_not_match_is_reported_and_a_checkpoint_comes_first(tmp_path, capsys):
    old = linear.fit()
    deeper = functools.partial(linear.build, 0.0, layers=lambda: [keras.layers.Dense(2, name="extra")])
    new = linear.fit(tmp_path, deeper, warm_start=old)
    assert np.array_equal(linear.weights(new)[-3:], linear.weights(old))
    assert (
        "2 of 4 weights were copied. These start afresh: 'extra/kernel', 'extra/bias'"
        in capsys.readouterr().err
    )

    again = linear.fit(tmp_path, deeper, warm_start=linear.fit(seed=5), epochs=2)
    assert np.array_equal(linear.weights(again), linear.weights(new))
    assert "`warm_start` is not used" in capsys.readouterr().err
    with pytest.raises(ModelError, match="No weight of `warm_start` matches"):
        linear.fit(None, embedding, MONDAY, warm_start=old)
