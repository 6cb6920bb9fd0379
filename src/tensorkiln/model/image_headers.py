"""Reads what TensorFlow's decoders ignore in an image file. It uses TensorFlow's operations, so an export can too.

A place beyond the end of a file reads as zeros, so damaged metadata counts as absent.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_MOST_STEPS = 1 << 16
_EXIF = b"Exif\0\0"
_ORIENTATION_TAG, _LONG_TYPE = 0x0112, 4


def piece(content: Any, place: Any, count: Any) -> Any:
    length = tf.cast(tf.strings.length(content), tf.int64)
    return tf.strings.substr(content, tf.minimum(tf.cast(place, tf.int64), length), tf.cast(count, tf.int64))


def number(content: Any, place: Any, count: int, is_big: bool = False) -> Any:
    """The unsigned integer in `count` bytes."""
    digits = tf.io.decode_raw(piece(content, place, count), tf.uint8, fixed_length=count)
    weights = [256**power for power in range(count)]
    return tf.reduce_sum(tf.cast(digits, tf.int64) * (weights[::-1] if is_big else weights))


def require(holds: Any, problem: str, value: Any) -> Any:
    """`value`, which can be used only once the condition has been checked."""
    with tf.control_dependencies([tf.debugging.Assert(holds, [problem])]):
        return tf.identity(value)


def jpeg_exif(content: Any) -> Any:
    def is_exif(place: Any) -> Any:
        return (piece(content, place, 2) == b"\xff\xe1") & (piece(content, place + 4, 6) == _EXIF)

    def is_last(place: Any) -> Any:
        marker = number(content, place, 2, True)
        return (marker == 0xFFDA) | (marker < 0xFF00) | is_exif(place)

    def step(place: Any) -> list[Any]:
        is_filler = piece(content, place, 2) == b"\xff\xff"
        return [tf.where(is_filler, place + 1, place + 2 + number(content, place + 2, 2, True))]

    def find() -> Any:
        (place,) = _walk([tf.constant(2, tf.int64)], is_last, step)
        return tf.where(is_exif(place), piece(content, place + 4, number(content, place + 2, 2, True)), b"")

    return _if_mentioned(content, "Exif", find)


def png_chunk(content: Any, name: str) -> Any:
    """The content of the first chunk of that name, or an empty string."""
    return _chunk(content, name, 8, 4, lambda place: number(content, place, 4, True), lambda size: size + 12)


def webp_chunk(content: Any, name: str) -> Any:
    """As `png_chunk`."""
    return _chunk(
        content, name, 12, 0, lambda at: number(content, at + 4, 4), lambda size: size + 8 + size % 2
    )


def webp_pixels(content: Any) -> Any:
    kind, packed = piece(content, 12, 4), number(content, 21, 4)
    extended = (number(content, 24, 3) + 1) * (number(content, 27, 3) + 1)
    lossless = (packed % 2**14 + 1) * (packed // 2**14 % 2**14 + 1)
    lossy = (number(content, 26, 2) % 2**14) * (number(content, 28, 2) % 2**14)
    return tf.where(kind == b"VP8X", extended, tf.where(kind == b"VP8L", lossless, lossy))


def gif_first_frame(content: Any) -> tuple[Any, Any, Any]:
    """Whether the ground may show through it, and the place and the size of its palette."""

    def palette_size(flags: Any) -> Any:
        return flags // 128 * 6 * 2 ** (flags % 8)

    def is_frame(place: Any, in_extension: Any, _: Any) -> Any:
        return ~in_extension & (piece(content, place, 1) != b"!")

    def step(place: Any, in_extension: Any, is_clear: Any) -> list[Any]:
        size = number(content, place, 1)
        is_control = ~in_extension & (piece(content, place, 2) == b"!\xf9")
        is_clear = tf.where(is_control, number(content, place + 3, 1) % 2 == 1, is_clear)
        return [tf.where(in_extension, place + 1 + size, place + 2), size != 0, is_clear]

    shared = palette_size(number(content, 10, 1))
    place, _, is_clear = _walk([13 + shared, tf.constant(False), tf.constant(False)], is_frame, step)
    own, is_smaller = (
        palette_size(number(content, place + 9, 1)),
        piece(content, place + 5, 4) != piece(content, 6, 4),
    )
    return is_clear | is_smaller, tf.where(own > 0, place + 10, 13), tf.where(own > 0, own, shared)


def orientation(exif: Any) -> Any:
    """EXIF's number from 1 to 8, or 0 if it gives none."""
    tiff = tf.where(piece(exif, 0, 6) == _EXIF, piece(exif, 6, tf.strings.length(exif)), exif)
    is_big = piece(tiff, 0, 2) == b"MM"

    def read(place: Any, count: int) -> Any:
        return tf.where(is_big, number(tiff, place, count, True), number(tiff, place, count))

    directory = read(4, 4)
    places = directory + 2 + 12 * tf.range(read(directory, 2))
    places = places[places + 12 <= tf.cast(tf.strings.length(tiff), tf.int64)]
    tag = tf.where(is_big, _ORIENTATION_TAG.to_bytes(2, "big"), _ORIENTATION_TAG.to_bytes(2, "little"))
    found = places[tf.strings.substr(tiff, places, 2 * tf.ones_like(places)) == tag]
    entry = tf.reduce_sum(found[:1])
    value = tf.where(read(entry + 2, 2) == _LONG_TYPE, read(entry + 8, 4), read(entry + 8, 2))
    return tf.where((tf.size(found) > 0) & (value <= 8), value, 0)


def _chunk(
    content: Any,
    name: str,
    first: int,
    name_at: int,
    size_at: Callable[[Any], Any],
    span: Callable[[Any], Any],
) -> Any:
    def is_last(place: Any) -> Any:
        found = piece(content, place + name_at, 4)
        return (found == name) | (found == b"")

    def find() -> Any:
        (place,) = _walk([tf.constant(first, tf.int64)], is_last, lambda at: [at + span(size_at(at))])
        return piece(content, place + 8, size_at(place))

    return _if_mentioned(content, name, find)


def _if_mentioned(content: Any, word: str, find: Callable[[], Any]) -> Any:
    """One search through the bytes is much faster than a walk through the file's parts."""
    rest = tf.strings.regex_replace(content, word, "", replace_global=False)
    return tf.cond(tf.strings.length(rest) < tf.strings.length(content), find, lambda: tf.constant(b""))


def _walk(state: list[Any], is_last: Callable[..., Any], step: Callable[..., list[Any]]) -> list[Any]:
    """Steps through a file's parts. The first item of the state is the place."""
    shapes = [tf.TensorShape(())] * len(state)
    count, *state = tf.while_loop(
        lambda count, *now: (count < _MOST_STEPS) & ~is_last(*now),
        lambda count, *now: [count + 1, *step(*now)],
        [0, *state],
        [tf.TensorShape(()), *shapes],
    )
    return [require(count < _MOST_STEPS, f"it has over {_MOST_STEPS:,} parts", state[0]), *state[1:]]
