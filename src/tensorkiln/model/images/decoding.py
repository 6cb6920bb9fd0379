"""Decodes an image to a fixed shape. The same operations run before training and in the export."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tensorkiln.data.formats.image_files import FORMATS, MOST_BYTES, PATH
from tensorkiln.errors import DataError
from tensorkiln.model.images import headers as headers
from tensorkiln.model.images.headers import apart, numbers, piece, require
from tensorkiln.model.recipe import Picture

MOST_PIXELS = 100_000_000
_BMP_FILE_HEADER = 14
_BYTE_MASKS = [
    0xFF0000,
    0xFF00,
    0xFF,
    0xFF000000,
]  # the bytes of a BMP's pixel that become TensorFlow's channels


def decode_all(contents: Any, picture: Picture, as_shown: bool) -> Any:
    decoded = tf.map_fn(lambda one: decode(one, picture, as_shown), contents, fn_output_signature=tf.uint8)
    return tf.ensure_shape(decoded, (None, *picture))


def decode(content: Any, picture: Picture, as_shown: bool) -> Any:
    """Returns the pixels as a viewer shows them: turned by EXIF, and on a white ground.

    Without `as_shown` they are as the file stores them, which is what an export of format 2 was trained on.
    """
    formats = [(b"\xff\xd8\xff", 0, _jpeg), (b"\x89PNG", 0, _png), (b"GIF8", 0, _gif), (b"BM", 0, _bmp)]
    formats += [(b"WEBP", 8, _webp)] if as_shown else []
    starts = tf.stack(numbers(content, *((place, len(magic)) for magic, place, _ in formats)))
    matches = starts == [int.from_bytes(magic, "little") for magic, *_ in formats]
    names = FORMATS if as_shown else "JPEG, PNG, BMP or GIF"
    content = require(tf.reduce_any(matches), f"it is not a {names} image", content)
    content = require(
        tf.strings.length(content) <= MOST_BYTES, f"it has more than {MOST_BYTES >> 20} MB", content
    )
    readers = [functools.partial(read, content, as_shown) for *_, read in formats]
    stored, exif = tf.switch_case(tf.argmax(matches, output_type=tf.int32), readers)
    image = stored
    if as_shown:
        opaque = tf.cond(tf.shape(stored)[2] == 4, lambda: _on_white(stored), lambda: stored)
        image = tf.cond(exif == b"", lambda: opaque, lambda: _upright(opaque, exif))
    resized = tf.image.resize(tf.ensure_shape(image, (None, None, 3)), picture[:2])
    resized = tf.image.rgb_to_grayscale(resized) if picture[2] == 1 else resized
    return tf.saturate_cast(tf.round(resized), tf.uint8)


def _jpeg(content: Any, as_shown: bool) -> tuple[Any, Any]:
    """Like the other formats' functions, returns the stored RGB or RGBA pixels, and the EXIF block."""
    content = _bounded(content, tf.reduce_prod(tf.io.extract_jpeg_shape(content, tf.int64)[:2]))
    if not as_shown:
        return _pixels(content, 3), b""
    return _pixels(content, 3), headers.if_mentioned(content, "Exif", lambda: headers.jpeg_exif(content))


def _png(content: Any, as_shown: bool) -> tuple[Any, Any]:
    width, height, colour_type = numbers(content, (16, -4), (20, -4), (25, 1))
    content = _bounded(content, tf.cast(width, tf.float64) * tf.cast(height, tf.float64))
    if not as_shown:
        return _pixels(content, 3), b""
    has_alpha = (colour_type >= 4) | (headers.chunk(content, "tRNS", is_png=True) != b"")
    image = tf.cond(has_alpha, lambda: _pixels(content, 4), lambda: _pixels(content, 3))
    return image, headers.chunk(content, "eXIf", is_png=True)


@apart
def _webp(content: Any, as_shown: bool) -> tuple[Any, Any]:
    content = _bounded(content, headers.webp_pixels(content))
    return _pixels(content, 0), headers.chunk(content, "EXIF", is_png=False)


@apart
def _gif(content: Any, as_shown: bool) -> tuple[Any, Any]:
    width, height = numbers(content, (6, 2), (8, 2))
    content = _bounded(content, width * height)
    image = _pixels(content, 3)
    if not as_shown:
        return image, b""
    is_clear, place, size = headers.gif_first_frame(content)

    def with_alpha() -> Any:
        # TensorFlow makes transparent pixels black, so with a palette that is all white it gives the alpha.
        parts = (
            piece(content, 0, place),
            piece(b"\xff" * 768, 0, size),
            piece(content, place + size, MOST_BYTES),
        )
        return tf.concat([image, _pixels(tf.strings.join(parts), 3)[..., :1]], 2)

    return tf.cond(is_clear, with_alpha, lambda: image), b""


@apart
def _bmp(content: Any, as_shown: bool) -> tuple[Any, Any]:
    header_size, width, height, bits, compression, *masks = numbers(
        content, (14, 4), (18, 4), (22, 4), (28, 2), (30, 4), (54, 4), (58, 4), (62, 4), (66, 4)
    )
    sides = tf.cast(tf.stack([width, height]), tf.int32)  # negative: top down
    content = _bounded(content, tf.reduce_prod(tf.abs(tf.cast(sides, tf.int64))))
    content = require((compression == 0) | (compression == 3), "it is a compressed BMP", content)

    def from_palette() -> Any:  # TensorFlow takes the indices for shades of grey.
        palette = tf.io.decode_raw(
            piece(content, _BMP_FILE_HEADER + header_size, 1024), tf.uint8, fixed_length=1024
        )
        indices = tf.cast(_pixels(content, 3)[..., 0], tf.int32)
        return tf.gather(tf.reshape(palette, (256, 4))[:, 2::-1], indices)

    def by_masks() -> Any:
        usual = tf.constant(_BYTE_MASKS, tf.int64)
        matches = tf.where((compression == 3) | [False, False, False, True], masks, usual)[:, None] == usual
        is_known = tf.reduce_any(matches, 1)
        order = require(
            tf.reduce_all(is_known[:3]), "it is a BMP whose colours are not bytes", tf.argmax(matches, 1)
        )
        image = tf.gather(_pixels(content, 4), order, axis=2)
        # Many programs declare an alpha and leave it at zero, which viewers take for none.
        has_alpha = (header_size >= 56) & is_known[3] & (tf.reduce_max(image[..., 3]) > 0)
        return image[..., : 3 + tf.cast(has_alpha, tf.int32)]

    special = [(bits == 8, from_palette), *([(bits == 32, by_masks)] if as_shown else [])]
    return tf.case(special, default=lambda: _pixels(content, 3)), b""


def _bounded(content: Any, pixels: Any) -> Any:
    return require(pixels <= MOST_PIXELS, f"it has more than {MOST_PIXELS:,} pixels", content)


def _pixels(content: Any, channels: int) -> Any:
    image = tf.io.decode_image(content, channels=channels, expand_animations=False)
    return tf.ensure_shape(image, (None, None, channels or None))


@apart
def _on_white(image: Any) -> Any:
    colours, alpha = tf.split(image, [3, 1], 2)

    def blended() -> Any:
        ink = tf.cast(255 - colours, tf.uint16) * tf.cast(alpha, tf.uint16)
        return 255 - tf.cast((ink + 127) // 255, tf.uint8)

    return tf.cond(tf.reduce_min(alpha) == 255, lambda: colours, blended)


@apart
def _upright(image: Any, exif: Any) -> Any:
    orientation = headers.orientation(exif)
    across = tf.transpose(image, tf.where(orientation >= 5, [1, 0, 2], [0, 1, 2]))
    flips = tf.gather([[0, 0], [0, 0], [0, 1], [1, 1], [1, 0], [0, 0], [0, 1], [1, 1], [1, 0]], orientation)
    return tf.cond(orientation > 1, lambda: tf.reverse(across, tf.where(flips)[:, 0]), lambda: image)


def decoded_rows(
    rows: pa.RecordBatch, column: str, picture: Picture, skipped: list[str] | None, as_shown: bool = True
) -> Iterator[np.ndarray | None]:
    """Decodes each row's image. A corrupt one raises or, if there is a list of the skipped, gives None."""
    for row, content in enumerate(rows[column].to_pylist()):
        try:
            yield _decoder(picture, as_shown)(tf.constant(content or b"")).numpy()
        except tf.errors.OpError as error:
            name = rows[PATH][row].as_py() if PATH in rows.schema.names else f"in column {column!r}"
            if skipped is None:
                raise DataError(
                    f"The image {name} cannot be decoded: {_reason(error)}. Convert or remove it, or pass "
                    'corrupt="skip" to tk.images.'
                ) from None
            skipped.append(name)
            yield None


@functools.cache
def _decoder(picture: Picture, as_shown: bool) -> Callable[[Any], Any]:
    function = tf.function(lambda content: decode(content, picture, as_shown), autograph=False)
    return function.get_concrete_function(tf.TensorSpec((), tf.string))


def _reason(error: Any) -> str:
    lines = [line.strip() for line in error.message.splitlines()]
    last = next((line for line in reversed(lines) if line and not line.startswith("[[")), "")
    return re.sub(r"^assertion failed: \[(.*)\]$", r"\1", last).rstrip(".")
