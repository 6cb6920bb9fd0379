"""Draws a table's first weights block by block, so that they do not depend on who keeps which rows."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import initializers

from tensorkiln.layers.sharding import RowShare

_BLOCK_VALUES = 1 << 22
"""A table up to this size is drawn at once, as by `Embedding`. Another number would give other tables."""
_BY_ITEM = (initializers.RandomUniform, initializers.RandomNormal, initializers.TruncatedNormal)
_SCALED = (
    *(initializers.VarianceScaling, initializers.GlorotUniform, initializers.GlorotNormal),
    *(initializers.HeUniform, initializers.HeNormal, initializers.LecunUniform, initializers.LecunNormal),
)


def first_rows(initializer: Any, shape: tuple[int, int], dtype: str, share: RowShare) -> Any:
    """Returns the rows of a share."""
    with tf.init_scope():
        own = tf.raw_ops.Empty(shape=(share.count(shape[0]), shape[1]), dtype=dtype)
        first = filled = 0
        for block in () if share.is_hollow else _blocks(initializer, shape, dtype):
            kept = tf.convert_to_tensor(block, dtype)[(share.rank - first) % share.size :: share.size]
            if len(kept) == len(own):
                return kept
            # In place, since joining the blocks would take twice the memory.
            own = tf.raw_ops.InplaceUpdate(x=own, i=tf.range(filled, filled + len(kept)), v=kept)
            first, filled = first + len(block), filled + len(kept)
        return own


def _blocks(initializer: Any, shape: tuple[int, int], dtype: str) -> Iterator[Any]:
    rows, width = shape
    step = max(1, _BLOCK_VALUES // width)
    seeded = _for_blocks(initializer, shape, step) if rows > step else None
    if seeded is None:
        yield initializer(shape, dtype=dtype)
        return
    seed = int(keras.random.randint((), 0, 2**30, seed=getattr(initializer, "seed", 0)))
    for number, first in enumerate(range(0, rows, step)):
        yield seeded(seed + number)((step, width), dtype=dtype)[: rows - first]


def _for_blocks(initializer: Any, shape: tuple[int, int], step: int) -> Callable[[int], Any] | None:
    """Returns what makes a block's initializer from a seed. None unless blocks have the whole's distribution."""
    kind = type(initializer)
    if kind in (initializers.Zeros, initializers.Ones) or (
        kind is initializers.Constant and np.ndim(initializer.value) == 0
    ):
        return lambda seed: initializer
    if kind in _BY_ITEM:
        return lambda seed: kind.from_config(initializer.get_config() | {"seed": seed})
    if kind not in _SCALED or getattr(initializer, "input_axes", None) is not None:
        return None
    rows, width = shape
    ratio = {"fan_in": step / rows, "fan_out": 1, "fan_avg": (step + width) / (rows + width)}[
        initializer.mode
    ]
    return lambda seed: initializers.VarianceScaling(
        initializer.scale * ratio, initializer.mode, initializer.distribution, seed
    )
