"""A vocabulary keeps each token as it is, from adapting to the export."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tensorkiln as tk
from tensorkiln.data.vocabulary.tables import tokens_of

CODES = ["DE\0\0", "DE", "DE\0", "USA\0"]


def test_trailing_nuls_tell_tokens_apart_everywhere(tmp_path):
    def build():
        code = keras.Input((1,), dtype="string", name="code")
        lookups = [
            layers.StringLookup(name="adapted"),
            layers.StringLookup(vocabulary=CODES, name="given"),
            layers.TextVectorization(standardize=None, output_sequence_length=1, name="words"),
        ]
        parts = [layers.Embedding(8, 1, name=f"{each.name}_rows")(each(code)) for each in lookups]
        model = keras.Model(code, layers.Flatten()(layers.Add()(parts)))
        model.compile(keras.optimizers.SGD(0.3), "mse")
        return model

    data = {"code": CODES, "y": [1.0, 2, 3, 4]}
    given = {"label": "y", "verbose": False, "summaries": False, "model_dir": tmp_path}
    tk.fit(build, data, epochs=1, export=False, **given)
    resumed = tk.fit(build, data, epochs=15, **given)
    np.testing.assert_allclose(tk.predict(resumed, data)["prediction"], data["y"], atol=0.01)
    assert tk.evaluate(resumed.export_dir, data, verbose=False)["loss"] < 1e-4

    given["model_dir"] = None
    warm = tk.fit(build, {"code": ["DE"], "y": [2.0]}, warm_start=tmp_path, export=False, **given)
    np.testing.assert_allclose(warm.model(tf.constant(CODES)[:, None])[:, 0], data["y"], atol=0.01)
    for name in ("adapted", "given", "words"):
        assert sorted(tokens_of(warm.model.get_layer(name), False)) == sorted(CODES)
