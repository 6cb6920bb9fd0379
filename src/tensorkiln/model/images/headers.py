"""Reads what TensorFlow's decoders ignore in an image file. It uses TensorFlow's operations, so an export can too.

A place beyond the end of a file reads as zeros, so damaged metadata counts as absent.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

apart = tf.function(autograph=False, experimental_attributes={"_noinline": True})
"""Keeps a function out of its caller's graph, where even the branches that are not taken cost time."""

_MOST_STEPS = 1 << 16
_EXIF = b"Exif\0\0"
_ORIENTATION_TAG, _LONG_TYPE = 0x0112, 4


def piece(content: Any, place: Any, count: Any) -> Any:
    length = tf.cast(tf.strings.length(content), tf.int64)
    return tf.strings.substr(content, tf.minimum(_long(place), length), _long(count))


def numbers(content: Any, *fields: tuple[int, int], start: Any = None) -> list[Any]:
    """Reads an unsigned integer for each offset from `start` and count of bytes. A negative count is big-endian."""
    width = max(offset + abs(count) for offset, count in fields)
    weights = np.zeros((len(fields), width), np.int64)
    for row, (offset, count) in zip(weights, fields, strict=True):
        row[offset : offset + abs(count)] = 256 ** np.arange(abs(count))[:: 1 if count > 0 else -1]
    head = content if start is None else piece(content, start, width)
    digits = tf.cast(tf.io.decode_raw(head, tf.uint8, fixed_length=width), tf.int64)
    return tf.unstack(tf.reduce_sum(digits * weights, 1))


def require(holds: Any, problem: str, value: Any) -> Any:
    """Returns `value`, made to depend on a check of the condition."""
    with tf.control_dependencies([tf.debugging.Assert(holds, [problem])]):
        return tf.identity(value)


def if_mentioned(content: Any, word: str, find: Callable[[], Any]) -> Any:
    """Runs `find` only if the bytes contain `word`. One search is much faster than a walk through the file."""
    rest = tf.strings.regex_replace(content, word, "", replace_global=False)
    return tf.cond(rest == content, lambda: b"", find)


@apart
def jpeg_exif(content: Any) -> Any:
    def step(place: Any, *_: Any) -> tuple[Any, ...]:
        marker, size, name = numbers(content, (0, -2), (2, -2), (4, 6), start=place)
        is_exif = (marker == 0xFFE1) & (name == int.from_bytes(_EXIF, "little"))
        is_last = is_exif | (marker == 0xFFDA) | (marker < 0xFF00)
        following = place + tf.where(marker == 0xFFFF, _long(1), size + 2)
        return is_last, following, place + 4, size * tf.cast(is_exif, tf.int64)

    _, start, size = _walk(step, 2, 0, 0)
    return piece(content, start, size)


@apart
def _chunk(content: Any, wanted: Any, is_png: Any) -> Any:
    def step(place: Any, *_: Any) -> tuple[Any, ...]:
        png_size, first, second = numbers(content, (0, -4), (0, 4), (4, 4), start=place)
        name, size = tf.where(is_png, second, first), tf.where(is_png, png_size, second)
        following = place + 8 + size + tf.where(is_png, _long(4), size % 2)
        return (name == wanted) | (name == 0), following, place + 8, size * tf.cast(name == wanted, tf.int64)

    _, start, size = _walk(step, tf.where(is_png, _long(8), _long(12)), 0, 0)
    return piece(content, start, size)


def chunk(content: Any, name: str, is_png: bool) -> Any:
    """The content of a PNG's or a WebP's first chunk of that name, or an empty string."""
    wanted = int.from_bytes(name.encode(), "little")
    return if_mentioned(content, name, lambda: _chunk(content, _long(wanted), tf.constant(is_png)))


def webp_pixels(content: Any) -> Any:
    packed, width, height, lossy_width, lossy_height = numbers(
        content, (21, 4), (24, 3), (27, 3), (26, 2), (28, 2)
    )
    lossless = (packed % 2**14 + 1) * (packed // 2**14 % 2**14 + 1)
    lossy, kind = (lossy_width % 2**14) * (lossy_height % 2**14), piece(content, 12, 4)
    return tf.where(kind == b"VP8X", (width + 1) * (height + 1), tf.where(kind == b"VP8L", lossless, lossy))


def gif_first_frame(content: Any) -> tuple[Any, Any, Any]:
    """Whether the ground may show through it, and the place and the size of its palette."""

    def palette_size(flags: Any) -> Any:
        return flags // 128 * 6 * 2 ** (flags % 8)

    def step(place: Any, previous_size: Any, control: Any) -> tuple[Any, ...]:
        size, label, flags = numbers(content, (0, 1), (0, -2), (3, 1), start=place)
        is_between = previous_size == 0  # Extensions start with "!" and a label, and end with an empty block.
        is_last = is_between & (size != ord("!"))
        span = tf.where(is_between, 2 * tf.cast(~is_last, tf.int64), size + 1)
        return is_last, place + span, size, tf.where(is_between & (label == 0x21F9), flags, control)

    sides, flags = numbers(content, (6, 4), (10, 1))
    shared = palette_size(flags)
    place, _, control = _walk(step, 13 + shared, 0, 0)
    own_sides, flags = numbers(content, (5, 4), (9, 1), start=place)
    own, is_clear = palette_size(flags), (control % 2 == 1) | (own_sides != sides)
    return is_clear, tf.where(own > 0, place + 10, 13), tf.where(own > 0, own, shared)


def orientation(exif: Any) -> Any:
    """EXIF's number from 1 to 8, or 0 if it gives none."""
    tiff = tf.strings.regex_replace(exif, r"^Exif\x00\x00", "")
    order, *directories = numbers(tiff, (0, 1), (4, 4), (4, -4))
    is_big = tf.cast(order == ord("M"), tf.int32)
    directory = tf.gather(directories, is_big)
    count = tf.gather(numbers(tiff, (0, 2), (0, -2), start=directory), is_big)
    entries = piece(tiff, directory + 2, 12 * count)
    whole = piece(entries, 0, tf.strings.length(entries) // 12 * 12)
    # Each entry is a tag, a type, a count and a value, as six words.
    pairs = tf.reshape(tf.cast(tf.io.decode_raw(whole, tf.uint8), tf.int32), (-1, 6, 2))
    tag, kind, _, _, first, second = tf.unstack(
        tf.reduce_sum(pairs * tf.gather([[1, 256], [256, 1]], is_big), 2), axis=1
    )
    values = tf.where(kind == _LONG_TYPE, first + second, first)
    return tf.maximum(0, tf.reduce_max(tf.where((tag == _ORIENTATION_TAG) & (values <= 8), values, 0)))


def _walk(step: Callable[..., tuple[Any, ...]], *state: Any) -> list[Any]:
    """Steps through a file's parts. `step` returns whether it was the last, and the next state."""
    is_last, *found = tf.while_loop(
        lambda is_last, *_: ~is_last,
        lambda _, *now: step(*now),
        (False, *map(_long, state)),
        maximum_iterations=_MOST_STEPS,
    )
    return tf.unstack(require(is_last, f"it has over {_MOST_STEPS:,} parts", tf.stack(found)))


def _long(value: Any) -> Any:
    return tf.cast(value, tf.int64) if tf.is_tensor(value) else tf.constant(value, tf.int64)
