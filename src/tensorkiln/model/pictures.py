"""Decodes an image to a fixed shape. The same operations run before training and in the export."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tensorkiln.data.image_files import MOST_BYTES, PATH
from tensorkiln.errors import DataError
from tensorkiln.model.recipe import Picture

MOST_PIXELS = 100_000_000
_HEADER_BYTES = 64
_BMP_FILE_HEADER = 14


def decode_all(contents: Any, picture: Picture) -> Any:
    decoded = tf.map_fn(lambda one: decode(one, picture), contents, fn_output_signature=tf.uint8)
    return tf.ensure_shape(decoded, (None, *picture))


def decode(content: Any, picture: Picture) -> Any:
    header = tf.cast(
        tf.io.decode_raw(tf.strings.substr(content, 0, _HEADER_BYTES), tf.uint8, fixed_length=_HEADER_BYTES),
        tf.int64,
    )
    header = tf.reshape(header, [_HEADER_BYTES])

    def starts(magic: bytes) -> Any:
        return tf.strings.substr(content, 0, len(magic)) == magic

    def number(first: int, count: int, is_big: bool = False) -> Any:
        weights = [256**power for power in range(count)]
        return tf.reduce_sum(header[first : first + count] * (weights[::-1] if is_big else weights))

    is_jpeg, is_png, is_gif, is_bmp = map(starts, (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"BM"))
    bmp_sides = tf.abs(tf.cast(tf.stack([number(18, 4), number(22, 4)]), tf.int32))  # negative: top down
    sides = tf.case(
        [
            (is_jpeg, lambda: tf.io.extract_jpeg_shape(content, tf.int64)[:2]),
            (is_png, lambda: tf.stack([number(16, 4, True), number(20, 4, True)])),
            (is_gif, lambda: tf.stack([number(6, 2), number(8, 2)])),
        ],
        default=lambda: tf.cast(bmp_sides, tf.int64),
    )
    conditions = {
        "it is not a JPEG, PNG, BMP or GIF image": is_jpeg | is_png | is_gif | is_bmp,
        f"it has more than {MOST_BYTES >> 20} MB": tf.strings.length(content) <= MOST_BYTES,
        f"it has more than {MOST_PIXELS:,} pixels": tf.reduce_prod(tf.cast(sides, tf.float64)) <= MOST_PIXELS,
        "it is a compressed BMP": ~is_bmp | (number(30, 4) == 0) | (number(30, 4) == 3),
    }
    checks: list[Any] = []
    for problem, holds in conditions.items():
        with tf.control_dependencies(checks):
            checks = [tf.debugging.Assert(holds, [problem])]
    with tf.control_dependencies(checks):
        image = tf.io.decode_image(tf.identity(content), channels=3, expand_animations=False)
    image = tf.ensure_shape(image, (None, None, 3))
    # TensorFlow takes the palette indices of an 8-bit BMP for shades of grey.
    has_palette = is_bmp & (number(28, 2) == 8)
    image = tf.cond(has_palette, lambda: _from_palette(content, number(14, 4), image), lambda: image)
    resized = tf.image.resize(image, picture[:2])
    resized = tf.image.rgb_to_grayscale(resized) if picture[2] == 1 else resized
    return tf.saturate_cast(tf.round(resized), tf.uint8)


def _from_palette(content: Any, header_size: Any, indices: Any) -> Any:
    palette = tf.strings.substr(content, _BMP_FILE_HEADER + tf.cast(header_size, tf.int32), 1024)
    blue_first = tf.reshape(tf.io.decode_raw(palette, tf.uint8, fixed_length=1024), (256, 4))
    return tf.gather(blue_first[:, 2::-1], tf.cast(indices[..., 0], tf.int32))


def decoded_rows(
    rows: pa.RecordBatch, column: str, picture: Picture, skipped: list[str] | None
) -> Iterator[np.ndarray | None]:
    """Each row's pixels. A corrupt one is an error or, if there is a list of the skipped, None."""
    for number, content in enumerate(rows[column].to_pylist()):
        try:
            yield _decoder(picture)(tf.constant(content or b"")).numpy()
        except tf.errors.OpError as error:
            name = rows[PATH][number].as_py() if PATH in rows.schema.names else f"in column {column!r}"
            if skipped is None:
                raise DataError(
                    f"The image {name} cannot be decoded: {_reason(error)}. Remove it, or pass "
                    'corrupt="skip" to tk.images.'
                ) from None
            skipped.append(name)
            yield None


@functools.cache
def _decoder(picture: Picture) -> Callable[[Any], Any]:
    function = tf.function(lambda content: decode(content, picture), autograph=False)
    return function.get_concrete_function(tf.TensorSpec((), tf.string))


def _reason(error: Any) -> str:
    lines = [line.strip() for line in error.message.splitlines()]
    last = next((line for line in reversed(lines) if line and not line.startswith("[[")), "")
    return re.sub(r"^assertion failed: \[(.*)\]$", r"\1", last).rstrip(".")
