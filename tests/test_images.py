import io
import struct
import zlib
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from PIL import Image

import tensorkiln as tk
from tensorkiln.data import image_files
from tensorkiln.errors import ArgumentError, DataError
from tensorkiln.model.pictures import decoded_rows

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


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *[("JPEG", mode) for mode in ("RGB", "L", "CMYK")],
        *[("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
        *[("BMP", mode) for mode in ("RGB", "RGBA", "L", "P")],
        ("GIF", "P"),
    ],
)
def test_every_format_decodes_to_the_colours_that_pillow_sees(kind, mode):
    content = encoded((255, 255, 255) if mode == "1" else ORANGE, kind, mode)
    assert image_files.is_image(content)
    expected = Image.open(io.BytesIO(content)).convert("RGB")
    np.testing.assert_allclose(decoded(content), np.asarray(expected.resize((6, 4))), atol=4)
    grey = np.asarray(expected.convert("L").resize((6, 4)))
    np.testing.assert_allclose(decoded(content, (4, 6, 1))[..., 0], grey, atol=4)


def test_an_animation_gives_its_first_frame():
    later = [Image.new("RGB", (12, 10), "blue")]
    assert tuple(decoded(encoded(kind="GIF", mode="P", save_all=True, append_images=later))[0, 0]) == ORANGE


def claiming_size(side):
    png = encoded()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not a JPEG"),
        (b"<html>", "not a JPEG"),
        (encoded(kind="JPEG", size=(300, 300))[:-400], "(?i:jpeg)"),
        (encoded()[:50], "PNG"),
        (claiming_size(20_000), "more than 100,000,000 pixels"),
    ],
    ids=range(5),
)
def test_a_corrupt_or_huge_image_is_named(content, reason):
    with pytest.raises(DataError, match=f"a.jpg cannot be decoded: .*{reason}"):
        decoded(content)


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["dog.1.jpg", "Cat.12.JPG", "cat.3"], ["cat", "dog"]),
        (["train/dog.1.jpg", "train/cat.1.jpg"], ["cat", "dog"]),
        (["Dog/IMG_1.png", "Cat/DSC_2.png"], ["Cat", "Dog"]),
        (["dogs/dog.1.jpg", "cats/cat.1.jpg"], ["cats", "dogs"]),
        (["10/a.png", "9/a.png"], ["9", "10"]),
        (["cat/a.png"], ["cat"]),
    ],
)
def test_labels_come_from_folders_or_prefixes(tmp_path, names, classes):
    assert tk.images(write(tmp_path, dict.fromkeys(names, encoded()))).classes == classes


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jpg", "cat.1.jpg"], "a.jpg is not named for a class"),
        (["train/cat.1.jpg", "train/dog.1.jpg", "test/cat.2.jpg"], "could be the folders"),
        (["train/cat/1.jpg", "test/cat/1.jpg"], "any of its folders"),
        (["cat/1.jpg", "2.jpg"], "in no class folder"),
    ],
)
def test_doubtful_labels_are_not_trained_on(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        tk.fit(classifier, write(tmp_path, dict.fromkeys(names, encoded())))


def test_stray_and_oversized_files(tmp_path, monkeypatch):
    write(tmp_path, {"cat.1.jpg": encoded(), "Thumbs.db": b"x", "notes.txt": b"x", ".DS_Store": b"x"})
    with pytest.warns(UserWarning, match="Skipped 2 of 3 files"):
        assert [name.rpartition("/")[2] for name in tk.images(tmp_path).skipped] == ["Thumbs.db", "notes.txt"]
    monkeypatch.setattr(image_files, "MOST_BYTES", 10)
    with pytest.raises(DataError, match=r"cat\.1\.jpg has .* the limit"):
        tk.images(tmp_path)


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
OPTIONS = {"epochs": 6, "batch_size": 12, "verbose": False}


@pytest.mark.usefixtures("warm")
def test_from_folders_to_an_export_that_takes_encoded_images(tmp_path):
    files = {f"{name}/{n}.png": encoded(c, size=(9 + n, 8)) for name, c in COLOURS.items() for n in range(4)}
    train = write(tmp_path / "train", files | {"red/broken.jpg": b"\xff\xd8\xff"})
    only_red = write(tmp_path / "test", {"red.1.bmp": encoded(COLOURS["red"], "BMP")})
    with pytest.raises(DataError, match=r"broken\.jpg cannot be decoded"):
        tk.fit(classifier, train, **OPTIONS)
    result = tk.fit(
        classifier, tk.images(train, (4, 6), corrupt="skip"), validation=only_red, workers=2, **OPTIONS
    )
    assert (result.classes, result.step, result.metrics["val_accuracy"]) == (list(COLOURS), 6, 1)

    pixels = np.repeat(np.float32(list(COLOURS.values())), 4, 0)[:, None, None] * np.ones((4, 6, 1))
    keras.utils.set_random_seed(0)
    plain = classifier()
    plain.fit(pixels, np.repeat(np.arange(3), 4), epochs=6, batch_size=12, verbose=0)
    with pytest.warns(UserWarning, match="Skipped 1 corrupt"):
        scored = tk.predict(result, tk.images(train, corrupt="skip"))
    assert scored.column_names == ["path", "label", "prediction"]
    np.testing.assert_allclose(scored["prediction"].to_pylist(), plain(pixels), atol=1e-5)
    with pytest.raises(DataError, match=r"broken\.jpg cannot be decoded"):
        tk.predict(result, train)
    assert tk.evaluate(result.export_dir, only_red)["loss"] == pytest.approx(result.metrics["val_loss"])

    loaded = tf.saved_model.load(result.export_dir)
    answer = loaded.signatures["serving_default"](image=tf.constant([encoded(COLOURS["green"], "JPEG")]))
    assert loaded.class_names[np.argmax(answer["prediction"])] == b"green"

    with pytest.raises(ArgumentError, match=r"size=\(4, 6\)"):
        tk.predict(result, tk.images(only_red, 8))
    with pytest.raises(DataError, match="class 'pink'"):
        tk.evaluate(result, write(tmp_path / "other", {"pink.1.png": encoded()}))


@pytest.mark.usefixtures("warm")
def test_a_binary_column_is_decoded_for_an_input_with_an_image_shape():
    table = pa.table({"photo": [encoded(c) for c in COLOURS.values()] * 4, "kind": list(COLOURS) * 4})
    result = tk.fit(classifier, table, label="kind", **OPTIONS)
    assert np.argmax(tk.predict(result, table)["prediction"].to_pylist(), 1).tolist() == [0, 1, 2] * 4

    def mirrored(columns):
        return {"photo": tf.image.flip_left_right(columns["photo"])}

    again = tk.fit(classifier, tk.images(table, column="photo"), label="kind", transform=mirrored, **OPTIONS)
    assert tk.evaluate(again.export_dir, table) == pytest.approx(tk.evaluate(result, table))


def test_an_export_of_format_2_still_scores(tmp_path):
    write(tmp_path, {f"{name}.1.png": encoded(colour) for name, colour in COLOURS.items()})
    scored = tk.predict(Path(__file__).parent / "fixtures/export-v2", tmp_path)
    assert np.argmax(scored["prediction"].to_pylist(), 1).tolist() == [0, 1, 2]
