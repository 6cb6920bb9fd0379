"""Keras's own layers, activations and losses keep the fast path, unless they do mix rows."""

import inspect

import keras
import pytest
import tensorflow as tf

from tensorkiln.model.analysis.verdict import judge_function

L = keras.layers
SERIES, IMAGE, VOLUME = (6, 4), (6, 6, 3), (4, 4, 4, 2)
ARGUMENTS = {
    **dict.fromkeys(["units", "filters", "kernel_size", "pool_size", "num_heads", "key_dim", "head_dim"], 2),
    **dict.fromkeys(["n", "num_query_heads", "num_key_value_heads", "output_size", "output_dim", "axes"], 2),
    **dict.fromkeys(["height", "width"], 4),
    **dict.fromkeys(["input_dim", "num_bins", "num_tokens"], 5),
    **dict.fromkeys(["rate", "stddev", "factor", "height_factor", "width_factor", "scale"], 0.3),
    **{"activation": "relu", "value_range": (0, 255), "dims": (2, 1), "target_shape": (-1, 2)},
    **{"equation": "abc,cd->abd", "output_shape": (6, 2), "function": abs},
}
OPTIONS = {
    "Bidirectional": lambda: {"layer": L.GRU(2)},
    "CategoryEncoding": lambda: {"num_tokens": 5},
    "Discretization": lambda: {"bin_boundaries": [0.0]},
    "GroupNormalization": lambda: {"groups": 2},
    "IntegerLookup": lambda: {"vocabulary": [1]},
    "MelSpectrogram": lambda: {"fft_length": 4, "sequence_stride": 2, "num_mel_bins": 2},
    "Normalization": lambda: {"mean": 1.0, "variance": 2.0},
    "Pipeline": lambda: {"layers": [L.Rescaling(2)]},
    "RNN": lambda: {"cell": [L.LSTMCell(2), L.GRUCell(2)]},
    "RandomColorJitter": lambda: {
        f"{name}_factor": 0.2 for name in ("brightness", "contrast", "saturation", "hue")
    },
    "RandomPosterization": lambda: {"factor": 4},
    "RandomShear": lambda: {"x_factor": 0.2},
    "STFTSpectrogram": lambda: {"frame_length": 4, "frame_step": 2},
    "SpectralNormalization": lambda: {"layer": L.Dense(2)},
    "StringLookup": lambda: {"vocabulary": ["a"]},
    "TextVectorization": lambda: {"vocabulary": ["a"], "output_sequence_length": 3},
    "TimeDistributed": lambda: {"layer": L.Dense(2)},
    **dict.fromkeys(["Cropping1D", "Cropping2D", "Cropping3D"], lambda: {"cropping": 1}),
}
INPUTS = {
    **dict.fromkeys(["CategoryEncoding", "Embedding", "Hashing", "IntegerLookup"], ((3,), "int64")),
    **dict.fromkeys(["StringLookup", "TextVectorization", "HashedCrossing"], ((1,), "string")),
    "ReversibleEmbedding": ((3,), "int64"),
    "RepeatVector": ((4,), "float32"),
    "MelSpectrogram": ((16,), "float32"),
}
OF_A_PAIR = (
    "Add AdditiveAttention Attention Average Concatenate Dot HashedCrossing Maximum Minimum Multiply Subtract"
)
NOT_CALLED_ALONE = """
    FlaxLayer GRUCell InputLayer InputSpec JaxLayer LSTMCell Layer MaxNumBoundingBoxes SimpleRNNCell StackedRNNCells
    TFSMLayer TorchModuleWrapper Wrapper
"""
SLOW_TO_TRACE = "AugMix RandAugment"
COMMON = (
    "BatchNormalization Conv2D Dense Dropout Embedding LSTM LayerNormalization MultiHeadAttention RandomFlip"
)
LAYERS = [
    name
    for name, kind in vars(L).items()
    if inspect.isclass(kind)
    and kind.__name__ == name
    and name not in (NOT_CALLED_ALONE + SLOW_TO_TRACE).split()
]
MIXING = {"MelSpectrogram"}  # its decibels are relative to the batch's loudest
MIXING_IN_TRAINING = {
    "BatchNormalization",
    "CutMix",
    "Equalization",
    "MixUp",
    "Mosaic",
    "RandomElasticTransform",
}
BEYOND_THE_RULES = {
    "ContrastLimitedAdaptiveHistogramEqualization"
}  # it computes places in the flattened batch


def mixing(function, shape, dtype="float32"):
    return judge_function(
        lambda d: {"y": function(d["x"])}, {"x": tf.TensorSpec((None, *shape), dtype)}, {}
    ).mixing


def call_of(name):
    """A function that calls a new layer, and the shape and the type of its rows."""
    kind = getattr(L, name)
    needed = [p.name for p in inspect.signature(kind).parameters.values() if p.default is p.empty]
    layer = kind(**{key: ARGUMENTS[key] for key in needed if key in ARGUMENTS} | OPTIONS.get(name, dict)())
    is_for_images = "image_preprocessing" in kind.__module__
    shape = IMAGE if "2D" in name or is_for_images else VOLUME if "3D" in name else SERIES
    shape, dtype = INPUTS.get(name, ((2, *shape) if "ConvLSTM" in name else shape, "float32"))

    def call(x, **mode):
        is_attention = name in ("MultiHeadAttention", "GroupedQueryAttention")
        return (
            layer(x, x, **mode) if is_attention else layer([x, x] if name in OF_A_PAIR.split() else x, **mode)
        )

    call(keras.Input(shape, dtype=dtype))
    return call, shape, dtype


@pytest.mark.parametrize(
    "name",
    [name if name in COMMON.split() else pytest.param(name, marks=pytest.mark.slow) for name in LAYERS],
)
def test_a_layer_is_proven_unless_it_mixes_rows(name):
    call, *rows = call_of(name)
    reason = mixing(lambda x: call(x, training=False), *rows)
    assert bool(reason) == (name in MIXING | BEYOND_THE_RULES), reason
    later = mixing(lambda x: call(x, training=True), *rows)
    assert bool(later) == bool(reason or name in MIXING_IN_TRAINING), later


def test_every_activation_is_proven():
    names = set(dir(keras.activations)) - {"get", "serialize", "deserialize"}
    functions = {name: getattr(keras.activations, name) for name in names if name[0] != "_"}
    functions["threshold"] = lambda x: keras.activations.threshold(x, 0.5, 0.0)
    assert len(functions) > 25
    assert {name: why for name, function in functions.items() if (why := mixing(function, SERIES))} == {}


def test_every_loss_is_proven_unless_it_compares_rows():
    found = {}
    for name, kind in vars(keras.losses).items():
        if inspect.isclass(kind) and name != "Loss":
            loss = kind(reduction=None, **({"axis": 1} if name in ("Dice", "Tversky") else {}))
            takes_classes = name.startswith(("Sparse", "Circle", "CategoricalGeneralized"))

            def of_rows(x, loss=loss, name=name, takes_classes=takes_classes):
                return loss(x[:, 0] if takes_classes else x, x[:, :, None] * [1, 2] if name == "CTC" else x)

            found[name] = mixing(of_rows, (4,))
    assert len(found) > 20
    # The hinge losses ask whether all of the batch's labels are 0 or 1. CTC is beyond the rules.
    assert {name for name, why in found.items() if why} == {"Circle", "Hinge", "SquaredHinge", "CTC"}


def test_every_metric_function_is_proven_unless_it_compares_rows():
    functions = {name: each for name, each in vars(keras.metrics).items() if inspect.isfunction(each)}
    found = {
        name: mixing(lambda x, name=name: functions[name](x[:, 0] if "sparse" in name else x, x), (4,))
        for name in functions.keys() - {"get", "serialize", "deserialize"}
    }
    assert "sparse_categorical_accuracy" in found
    assert {name for name, why in found.items() if why} == {"hinge", "squared_hinge"}
