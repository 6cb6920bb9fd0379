"""The call that left fixtures/run-v1."""

import keras
import linear


def frozen_run(model_dir, steps):
    def build():
        layers = [
            keras.layers.StringLookup(max_tokens=4),
            keras.layers.Embedding(4, 2),
            keras.layers.Dropout(0.2),
        ]
        model = keras.Sequential([keras.Input((), dtype="string"), *layers, keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    data = {"word": list("abcabcaabbab"), "y": [n / 4 for n in range(12)]}
    callbacks = [keras.callbacks.ReduceLROnPlateau()]
    return linear.fit(
        model_dir,
        build,
        data,
        validation=data,
        batch_size=4,
        max_steps=steps,
        ema_decay=0.5,
        callbacks=callbacks,
        summaries=False,
    )
