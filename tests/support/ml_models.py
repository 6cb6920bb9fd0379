"""Models for the tests of Spark ML stages. A saved estimator imports them by name."""


def linear(width=1, loss="mse", rate=0.1, activation=None):
    """Starts from zeros, so that full batches train it the same way every time."""
    import keras

    if isinstance(loss, tuple):
        loss = getattr(keras.losses, loss[0])(from_logits=True)
    layer = keras.layers.Dense(width, activation, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile(keras.optimizers.SGD(rate), loss)
    return model
