import io
import shutil
import struct
import zlib

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from paths import FIXTURES
from PIL import Image, ImageOps

import tensorkiln as tk
from tensorkiln.data.formats import image_files
from tensorkiln.data.sources.files import file_source
from tensorkiln.errors import ArgumentError, DataError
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


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *[("JPEG", mode) for mode in ("RGB", "L", "CMYK")],
        *[("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
        *[("BMP", mode) for mode in ("RGB", "RGBA", "L", "P")],
        ("GIF", "P"),
        *[("WEBP", mode) for mode in ("RGB", "RGBA")],
    ],
)
def test_every_format_decodes_to_the_colours_that_pillow_sees(kind, mode):
    content = encoded((255, 255, 255) if mode == "1" else ORANGE, kind, mode)
    assert image_files.is_image(content)
    expected = Image.open(io.BytesIO(content)).convert("RGB")
    np.testing.assert_allclose(decoded(content), np.asarray(expected.resize((6, 4))), atol=4)
    grey = np.asarray(expected.convert("L").resize((6, 4)))
    np.testing.assert_allclose(decoded(content, (4, 6, 1))[..., 0], grey, atol=4)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(kind):
    later = [Image.new("RGB", (12, 10), "blue")]
    content = encoded(kind=kind, mode="P", save_all=True, append_images=later, lossless=True)
    assert tuple(decoded(content)[0, 0]) == ORANGE


NOISE = np.random.default_rng(0).integers(0, 256, (4, 6, 4), np.uint8)


def saved(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def assert_as_shown(content, atol=1):
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGBA")
    expected = np.asarray(Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown))[..., :3]
    np.testing.assert_allclose(decoded(content, expected.shape).astype(int), expected, atol=atol)


def exif(orientation, order="<"):
    tags = Image.Exif()
    tags.endian, tags[0x010F], tags[0x0112] = order, "A camera", orientation
    return tags.tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("order", "<>")
def test_an_image_is_turned_as_pillow_turns_it(kind, order):
    for orientation in range(10):
        options = {"exif": exif(orientation, order), "lossless": True, "subsampling": 0}
        assert_as_shown(saved(Image.fromarray(NOISE[..., :3]), kind, **options), 8 if kind == "JPEG" else 0)


def chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


def segment(marker, content):
    return bytes([255, marker]) + struct.pack(">H", len(content) + 2) + content


def test_exif_counts_only_in_its_own_place_and_if_it_is_whole():
    jpeg, png = (saved(Image.fromarray(NOISE[..., :3]), kind) for kind in ("JPEG", "PNG"))
    turning = segment(0xE1, exif(3))
    upright, turned = decoded(jpeg), decoded(jpeg)[::-1, ::-1]
    for front, expected in [
        (
            segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0")
            + segment(0xE2, bytes(60_000))
            + b"\xff"
            + turning,
            turned,
        ),
        (segment(0xED, turning), upright),  # a thumbnail's
        *[(segment(0xE1, exif(3)[:size]), upright) for size in (6, 9, 16, 30)],
        (segment(0xE1, b"Exif\0\0II*\0" + b"\xff" * 40), upright),
    ]:
        np.testing.assert_array_equal(decoded(jpeg[:2] + front + jpeg[2:]), expected)
    np.testing.assert_array_equal(decoded(jpeg + jpeg[:2] + turning + jpeg[2:]), upright)
    after_the_pixels = png[:-12] + chunk(b"eXIf", exif(3)[6:]) + png[-12:]
    np.testing.assert_array_equal(decoded(after_the_pixels), NOISE[::-1, ::-1, :3])
    bits = saved(Image.fromarray(NOISE[..., 0] > 127), "PNG")
    assert_as_shown(bits[:33] + chunk(b"tEXt", b"Comment\0no tRNS or eXIf here") + bits[33:])


def bitmap(masks):
    """A BMP of 32 bits a pixel, whose header says which byte holds red, green, blue and alpha."""
    pixels = sum(NOISE[::-1, :, n].astype("<u4") * (mask // 255) for n, mask in enumerate(masks))
    header = struct.pack("<IiiHHI20x4I52x", 108, 6, 4, 1, 32, 3, *masks)
    return b"BM" + struct.pack("<I4xI", 122 + pixels.nbytes, 122) + header + pixels.tobytes()


def test_transparency_is_on_white():
    image = Image.fromarray(NOISE)
    colours, indexed = image.convert("RGB"), image.convert("RGB").quantize(5)
    for content in [
        *[saved(each, "PNG") for each in (image, image.convert("LA"), image.quantize())],
        saved(colours, "PNG", transparency=colours.getpixel((1, 1))),
        saved(colours.convert("L"), "PNG", transparency=colours.convert("L").getpixel((1, 1))),
        saved(image, "WEBP", lossless=True),
        saved(image, "WEBP", lossless=True, exif=exif(6)),
        saved(indexed, "GIF", transparency=2),
        saved(indexed, "GIF", transparency=1, comment=b"!," * 300, loop=0, include_color_table=True),
        saved(image, "BMP"),
        bitmap([0xFF0000, 0xFF00, 0xFF, 0xFF000000]),
        bitmap([0xFF000000, 0xFF0000, 0xFF00, 0xFF]),
        bitmap([0xFF000000, 0xFF0000, 0xFF00, 0]),
    ]:
        assert_as_shown(content)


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
        (encoded(kind="WEBP", lossless=True)[:21] + b"\xff\xff\xff\x0f", "more than 100,000,000 pixels"),
        (encoded(kind="TIFF"), "not a JPEG"),
    ],
    ids=range(7),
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
        (["cat/a.png", "_other/_a.webp", "__background__/a"], ["__background__", "_other", "cat"]),
        (["cat/a.png", ".ipynb_checkpoints/a.png", "__MACOSX/cat/._a.png", "cat/.small/a.png"], ["cat"]),
    ],
)
def test_labels_come_from_folders_or_prefixes(tmp_path, names, classes):
    write(tmp_path, dict.fromkeys(names, encoded()) | {"_SUCCESS": b"", "_labels.csv": b"a,b"})
    for path in (tmp_path, tmp_path / "*"):
        assert tk.images(path).classes == classes
        assert sorted(set(file_source(path).files.labels)) == sorted(classes)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("dog/1.tiff", encoded(kind="TIFF"), "1.tiff is not a JPEG"),
        ("dog/1", encoded(kind="TIFF"), "dog/1 is not a JPEG"),
        ("dog/1.ppm", encoded(kind="PPM"), "1.ppm is not a JPEG"),
        ("dog/1.sgi", encoded(kind="SGI"), "folder 'dog' has no JPEG"),
        (".net/1.png", encoded(), "hidden folder '.net' has images"),
    ],
)
@pytest.mark.parametrize("corrupt", ["raise", "skip"])
def test_no_class_is_left_out(tmp_path, name, content, message, corrupt):
    with pytest.raises(DataError, match=message):
        tk.images(write(tmp_path, {"cat/1.png": encoded(), name: content}), corrupt=corrupt)


def test_an_image_of_another_format_is_skipped_only_on_request(tmp_path):
    write(tmp_path, {"cat.1.png": encoded(), "dog.1.png": encoded(), "dog.2.tif": encoded(kind="TIFF")})
    with pytest.raises(DataError, match=r"dog\.2\.tif is not a JPEG.*Convert it"):
        file_source(tmp_path)
    with pytest.warns(UserWarning, match="Skipped 1 of 3"):
        assert tk.images(tmp_path, corrupt="skip").skipped == [str(tmp_path / "dog.2.tif")]
    (tmp_path / "dog.1.png").unlink()
    with pytest.raises(DataError, match="No image of the class 'dog'"):
        tk.images(tmp_path, corrupt="skip")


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
    clear = saved(Image.fromarray(NOISE), "PNG", exif=exif(6))
    answer = loaded.signatures["serving_default"](image=tf.constant([clear]))
    np.testing.assert_allclose(answer["prediction"], plain(decoded(clear)[None] * 1.0), atol=1e-5)

    with pytest.raises(ArgumentError, match=r"size=\(4, 6\)"):
        tk.predict(result, tk.images(only_red, 8))
    with pytest.raises(DataError, match="class 'pink'"):
        tk.evaluate(result, write(tmp_path / "other", {"pink.1.png": encoded()}))
    write(train, {"pink/1.bmp": encoded(kind="BMP", mode="1")})
    with pytest.raises(DataError, match="No image of the class 'pink' can be decoded"):
        tk.fit(classifier, tk.images(train, corrupt="skip"), workers=2, **OPTIONS)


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
    scored = tk.predict(FIXTURES / "export-v2", tmp_path)
    assert np.argmax(scored["prediction"].to_pylist(), 1).tolist() == [0, 1, 2]


def half_clear():
    """Images of each colour that are transparent, and the same as they are stored."""
    images = [Image.new("RGBA", (6, 4), (*colour, 100)) for colour in COLOURS.values()]
    return [
        pa.table(
            {"image": [saved(image.convert(mode), "BMP" if mode == "RGB" else "PNG") for image in images]}
        ).append_column("label", [list(COLOURS)])
        for mode in ("RGBA", "RGB")
    ]


def test_an_export_of_format_2_gets_images_as_they_are_stored():
    old, (clear, stored) = FIXTURES / "export-v2", half_clear()
    assert tk.predict(old, clear)["prediction"] == tk.predict(old, stored)["prediction"]
    assert tk.evaluate(old, clear, build=classifier) == tk.evaluate(old, stored, build=classifier)
    with pytest.raises(DataError, match="not a JPEG, PNG, BMP or GIF"):
        tk.predict(old, pa.table({"image": [encoded(kind="WEBP")]}))


def frozen_run(model_dir, data, steps, **options):
    return tk.fit(
        classifier, data, label="label", model_dir=model_dir, max_steps=steps, verbose=False, **options
    )


def test_a_run_that_began_on_stored_pixels_goes_on_with_them(tmp_path):
    """Never write this fixture anew: it stands for the runs that users have on their disks."""
    old = shutil.copytree(FIXTURES / "run-v1-images", tmp_path / "old")
    clear, stored = half_clear()
    result, expected = frozen_run(old, clear, 4), frozen_run(tmp_path / "new", stored, 4)
    assert result.history["loss"] == pytest.approx(expected.history["loss"], abs=1e-5)
    scores = [tk.predict(*pair)["prediction"].to_pylist() for pair in ((result, clear), (expected, stored))]
    np.testing.assert_allclose(*scores, atol=1e-5)
    adopted = frozen_run(old, clear, 5, resume=True)
    assert tk.predict(adopted, clear)["prediction"] != tk.predict(adopted, stored)["prediction"]
