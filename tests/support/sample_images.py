"""Small images in each format, and a model that takes them."""

import io

import keras
import numpy as np
import pyarrow as pa
from PIL import Image

from tensorkiln.model.images.decoding import decoded_rows

ORANGE = (250, 130, 20)


def encoded(colour=ORANGE, kind="PNG", mode="RGB", size=(12, 10), **options):
    image = Image.new("RGB", size, colour)
    stream = io.BytesIO()
    (image.quantize() if mode == "P" else image.convert(mode)).save(stream, kind, **options)
    return stream.getvalue()


def decoded(content, picture=(4, 6, 3)):
    return next(
        decoded_rows(pa.record_batch({"image": [content], "path": ["a.jpg"]}), "image", picture, None)
    )


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


NOISE = np.random.default_rng(0).integers(0, 256, (4, 6, 4), np.uint8)


def saved(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def exif(orientation, order="<"):
    tags = Image.Exif()
    tags.endian, tags[0x010F], tags[0x0112] = order, "A camera", orientation
    return tags.tobytes()


def classifier():
    layers = [
        keras.layers.Rescaling(1 / 255),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(3, "softmax"),
    ]
    model = keras.Sequential([keras.Input((4, 6, 3)), *layers])
    model.compile(keras.optimizers.SGD(2.0), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


COLOURS = {"blue": (0, 0, 250), "green": (0, 250, 0), "red": (250, 0, 0)}
