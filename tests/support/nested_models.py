"""Models whose inputs and outputs are tuples and nested dicts."""

import keras
from keras import layers, ops
from oracle import rows

DATA = rows(14)


@keras.saving.register_keras_serializable("structures")
class Towers(keras.Model):
    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.wide, self.kinds, self.head = layers.Dense(1), layers.Embedding(3, 1), layers.Dense(1, "sigmoid")

    def call(self, inputs):
        wide, deep = inputs
        value = self.wide(wide) + self.kinds(deep["kind"])
        return value, {"class": self.head(value * deep["pair"][1] + deep["pair"][0])}


def towers():
    model = Towers()
    model.compile(keras.optimizers.SGD(0.05), ["mse", "binary_crossentropy"])
    return model


class Agreeing(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        assert y is None
        return ops.mean(ops.square(y_pred - x[1]))


def agreeing():
    inputs = [keras.Input((3,), name="x"), keras.Input((1,), name="y")]
    model = Agreeing(inputs, layers.Dense(1)(layers.Concatenate()(inputs)))
    model.compile("sgd")
    return model


def twins():
    inside, x = keras.Input((3,)), keras.Input((3,), name="x")
    heads = keras.Model(inside, [layers.Dense(1)(inside), layers.Dense(1)(inside)], name="heads")
    model = keras.Model(x, heads(layers.Rescaling(0.5)(x)))
    model.compile("sgd", ["mse", "mae"])
    return model
